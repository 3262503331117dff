//! Writing and restoring snapshots.

use std::io::{self, BufRead, Write};
use std::time::{Duration, Instant};

use raft_disk::testing::SimFileSystem;
use raft_disk::{Error, Options};

use crate::kit::*;

#[test]
fn bytes_come_back_whatever_their_length_and_pieces() {
    for compress in [false, true] {
        let sim = SimFileSystem::new(0);
        let storage = found(sim.options().snapshot_chunk_bytes(1000).compress_snapshots(compress));
        for len in [0, 1, 999, 1000, 1001, 3000, 600_000] {
            let state = [noise(0, len / 2), vec![7; len - len / 2]].concat();
            for piece in [7, 1000, 1 << 20] {
                let mut writer = storage.create_snapshot(1).unwrap();
                state.chunks(piece).for_each(|piece| writer.write_all(piece).unwrap());
                writer.finish().unwrap();
                assert!(read_snapshot(&storage).unwrap() == Some((1, state.clone())), "{len}");
            }
        }
    }
}

#[test]
fn records_come_back_whole_and_lz4_needs_no_option_to_be_read() {
    let records = [0, 1, 127, 128, 0, 3 << 20, 9].map(|len| b"text ".repeat(len)[..len].to_vec());
    let [plain, compressed] = [false, true].map(|compress| {
        let sim = SimFileSystem::new(0);
        let mut writer =
            found(sim.options().compress_snapshots(compress)).create_snapshot(1).unwrap();
        records.iter().for_each(|record| writer.write_record(record).unwrap());
        writer.finish().unwrap();

        let mut reader = sim.open().unwrap().open_snapshot().unwrap().unwrap();
        assert_eq!(
            (reader.index(), reader.term(), reader.membership()),
            (1, 1, voters(&[1, 2, 3]))
        );
        assert!(Vec::from_iter(std::iter::from_fn(|| reader.read_record().unwrap())) == records);
        sim.read(&sim.files_ending("snap")[0]).unwrap().len()
    });
    assert!(compressed * 20 < plain, "{compressed} of {plain}");
}

#[test]
fn bytes_that_are_not_records_are_refused_as_records() {
    let storage = SimFileSystem::new(0).found();
    let first_record = |state: &[u8]| {
        write_snapshot(&storage, 1, state).unwrap();
        storage.open_snapshot().unwrap().unwrap().read_record()
    };
    for state in [&b"\x09short"[..], b"\x80", &[0xff; 20]] {
        assert_err!(first_record(state), Error::Invalid { what: "record", .. });
    }
    assert_err!(first_record(b"\xff\xff\xff\xff\x7f"), Error::TooLarge { .. });
}

#[test]
fn consuming_more_than_was_offered_skips_only_that() {
    let storage = found(SimFileSystem::new(0).options().snapshot_chunk_bytes(3));
    write_snapshot(&storage, 1, b"abcdef").unwrap();
    let mut reader = storage.open_snapshot().unwrap().unwrap();
    assert_eq!(reader.fill_buf().unwrap(), b"abc");
    reader.consume(1);
    reader.consume(usize::MAX);
    assert_eq!(reader.fill_buf().unwrap(), b"def");
}

#[test]
fn a_snapshot_is_written_on_another_thread_while_appends_go_on_and_drops_no_entry() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=5, 1);
    let (mut writer, state) = (storage.create_snapshot(5).unwrap(), noise(5, 4 << 20));
    std::thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&state).unwrap());
        append(&storage, 6..=50, 1);
    });
    assert_eq!(read_snapshot(&storage).unwrap(), None);
    writer.finish().unwrap();
    assert!(read_snapshot(&storage).unwrap() == Some((5, state)));
    assert_eq!(span(&storage), 2..=50);
}

#[test]
fn a_dropped_writer_leaves_no_trace() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    let (files, mut writer) = (sim.files(), storage.create_snapshot(1).unwrap());
    writer.write_all(&noise(0, 1 << 20)).unwrap();
    drop(writer);
    assert_eq!((sim.files(), read_snapshot(&storage).unwrap()), (files, None));
}

#[test]
fn a_snapshot_that_is_overtaken_is_discarded() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=9, 1);
    let [first, second, third] = [3, 5, 7].map(|index| storage.create_snapshot(index).unwrap());
    second.finish().unwrap();
    assert_err!(first.finish(), Error::SnapshotOutOfDate { index: 3, reached: 5 });
    let (snapshot, body) = offer_of(20, 2, b"installed");
    receive(&storage, &snapshot, &body).unwrap();
    install(&storage, &snapshot).unwrap();
    assert_err!(third.finish(), Error::SnapshotOutOfDate { index: 7, reached: 20 });
    settle(&storage);
    assert_eq!((sim.files_ending("snap").len(), sim.files_ending("tmp").len()), (1, 0));
}

#[test]
fn a_snapshot_needs_the_membership_at_its_index() {
    let storage = SimFileSystem::new(0).options().create(DIR).unwrap();
    append(&storage, 1..=5, 1);
    assert_err!(storage.create_snapshot(3), Error::Invalid { what: "snapshot", .. });
    storage.set_membership(1, &voters(&[1])).unwrap();
    let writer = storage.create_snapshot(3).unwrap();
    storage.set_membership(2, &voters(&[1, 2])).unwrap();
    assert_err!(writer.finish(), Error::Invalid { what: "snapshot", .. });
}

#[test]
fn as_many_snapshots_are_kept_as_the_options_say() {
    let sim = SimFileSystem::new(0);
    append(&sim.found(), 2..=9, 1);
    let kept_after = |index, count| {
        write_snapshot(&sim.options().snapshots_kept(count).open(DIR).unwrap(), index, b"")
            .unwrap();
        let index =
            |path: std::path::PathBuf| path.to_str()?.split('-').nth(1)?.parse::<u64>().ok();
        Vec::from_iter(sim.files_ending("snap").into_iter().filter_map(index))
    };
    assert_eq!([2, 3, 4].map(|index| kept_after(index, 3).len()), [1, 2, 3]);
    assert_eq!(kept_after(5, 3), [3, 4, 5]);
    assert_eq!(kept_after(6, 1), [6]);
}

/// A lower bound only, which no slow machine can break.
#[test]
fn the_rate_limit_covers_writing_and_sending() {
    let started = Instant::now();
    let options = SimFileSystem::new(0).options().snapshot_chunk_bytes(10_000);
    let storage = found(options.snapshot_bytes_per_second(1_000_000));
    write_snapshot(&storage, 1, &noise(0, 300_000)).unwrap();
    assert!(started.elapsed() > Duration::from_millis(280));
    offer(&storage);
    assert!(started.elapsed() > Duration::from_millis(580));
}

#[test]
fn a_writer_that_has_used_up_the_rate_for_an_hour_holds_up_no_transfer() {
    let options = SimFileSystem::new(0).options().snapshot_chunk_bytes(1 << 20);
    let storage = found(options.snapshot_bytes_per_second(300));
    write_snapshot(&storage, 1, b"state").unwrap();
    storage.create_snapshot(1).unwrap().write_all(&vec![0; 1 << 20]).unwrap();
    let sender = std::thread::spawn(move || offer(&storage));
    eventually("it was sent", || sender.is_finished());
    sender.join().unwrap();
}

#[test]
fn a_large_snapshot_is_written_sent_and_restored_in_a_few_chunks_of_memory() {
    const LEN: u64 = 48 << 20;
    let dir = tempfile::tempdir().unwrap();
    let create = |name| Options::new().without_threads().create(dir.path().join(name)).unwrap();
    let (leader, follower) = (create("leader"), create("follower"));
    leader.bootstrap(voters(&[1, 2])).unwrap();
    let used = allocation_counter::measure(|| {
        let mut writer = leader.create_snapshot(1).unwrap();
        io::copy(&mut io::Read::take(io::repeat(7), LEN), &mut writer).unwrap();
        writer.finish().unwrap();
        let snapshot = raft::Storage::snapshot(&leader, 0, 2).unwrap();
        let mut incoming = follower.receive_snapshot(&snapshot).unwrap();
        io::copy(&mut leader.send_snapshot(&snapshot).unwrap(), &mut incoming).unwrap();
        incoming.finish().unwrap();
        install(&follower, &snapshot).unwrap();
        let mut reader = follower.open_snapshot().unwrap().unwrap();
        assert_eq!(io::copy(&mut reader, &mut io::sink()).unwrap(), LEN);
    });
    assert!(used.bytes_max < 12 << 20, "{} bytes", used.bytes_max);
}
