//! Coincidences that a random workload would not meet, each of which one sync or checksum is for.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use raft::eraftpb::Entry;
use raft::{GetEntriesContext, Storage};
use raft_disk::testing::{CutStyle, Failure, Fault, Op, SimFileSystem};
use raft_disk::{DiskStorage, Error, Options};

const DIR: &str = "/store";
const SEGMENT: &str = "/store/000000000001.log";
const FIRST_FRAME: usize = 4096;

fn options(sim: &SimFileSystem) -> Options {
    Options::new().file_system(sim.process()).without_threads()
}

fn entry(index: u64, term: u64, data: &[u8]) -> Entry {
    let mut entry = Entry::default();
    (entry.index, entry.term, entry.data) = (index, term, data.to_vec().into());
    entry
}

/// An empty store at term 2, and its segment as saving each of `saves` to it would leave that.
fn segment_after<const N: usize>(saves: [&[Entry]; N]) -> (SimFileSystem, [Vec<u8>; N]) {
    let sim = SimFileSystem::new(0);
    let hard_state = raft::eraftpb::HardState { term: 2, ..Default::default() };
    options(&sim).create(DIR).unwrap().save(&[], Some(&hard_state)).unwrap();
    let images = saves.map(|entries| {
        let sim = sim.fork(0);
        let storage = options(&sim).open(DIR).unwrap();
        storage.save(entries, None).unwrap();
        sim.read(SEGMENT).unwrap()
    });
    (sim, images)
}

/// What a store holds when it is opened and then loses power.
fn recovered(sim: &SimFileSystem) -> Vec<Entry> {
    let storage = options(sim).open(DIR).unwrap();
    let end = storage.last_index().unwrap() + 1;
    let entries = storage.entries(1, end, None, GetEntriesContext::empty(false)).unwrap();
    sim.power_cut_with(CutStyle::LoseAll);
    entries
}

#[test]
fn sound_blocks_of_two_torn_writes_do_not_make_a_frame() {
    let save = |byte| [entry(1, 1, &[byte; 700]), entry(2, 2, &[byte; 700])];
    let (sim, [old, new]) = segment_after([&save(b'a'), &save(b'b')]);
    let first_block_end = new.windows(700).position(|data| data == [b'b'; 700]).unwrap() + 700;
    sim.put(SEGMENT, &[&new[..first_block_end], &old[first_block_end..]].concat()).unwrap();
    assert_eq!(recovered(&sim), []);
}

#[test]
fn a_later_torn_write_cannot_complete_one_that_was_dropped() {
    let (sim, [whole]) = segment_after([&[entry(1, 2, &[7; 1200])]]);
    let lost = FIRST_FRAME + 1024;
    sim.overwrite(SEGMENT, 0, &whole[..lost]).unwrap();
    assert_eq!(recovered(&sim), []);
    // The next save ends with the same bytes, and only its last sector reaches the disk.
    sim.overwrite(SEGMENT, lost as u64, &whole[lost..]).unwrap();
    assert_eq!(recovered(&sim), []);
}

#[test]
fn no_flipped_bit_in_a_frame_header_ends_the_log_early() {
    let sim = SimFileSystem::new(0);
    let storage = options(&sim).create(DIR).unwrap();
    (1..=3).for_each(|index| storage.save(&[entry(index, 1, b"data")], None).unwrap());
    sim.kill();
    let bytes = sim.read(SEGMENT).unwrap();
    for bit in 0..32 * 8 {
        let (sim, offset) = (sim.fork(0), FIRST_FRAME + 4096 + bit / 8);
        sim.overwrite(SEGMENT, offset as u64, &[bytes[offset] ^ 1 << (bit % 8)]).unwrap();
        let opened = options(&sim).open(DIR);
        assert!(matches!(opened, Err(Error::Damaged(_))), "bit {bit}: {opened:?}");
    }
}

#[test]
fn creation_can_be_retried_after_a_kill_and_then_a_power_cut() {
    let dies_in = |sim: &SimFileSystem, operation| {
        sim.crash_at(operation);
        options(sim).open_or_create(DIR).is_err()
    };
    for first in 0.. {
        let killed = SimFileSystem::new(0);
        if !dies_in(&killed, first) {
            return;
        }
        for second in 0.. {
            let sim = killed.fork(0);
            if !dies_in(&sim, second) {
                break;
            }
            for seed in 0..32 {
                let sim = sim.fork(seed);
                sim.power_cut();
                if let Err(error) = options(&sim).open_or_create(DIR) {
                    panic!("operations {first} and {second}, seed {seed}: {error}");
                }
            }
        }
    }
}

#[test]
fn a_state_file_that_was_made_again_stays_through_a_power_cut() {
    let (damaged, []) = segment_after([]);
    damaged.remove("/store/state.1").unwrap();
    for operation in 0.. {
        let sim = damaged.fork(0);
        sim.crash_at(operation);
        let has_opened = options(&sim).open(DIR).is_ok();
        sim.kill();
        recovered(&sim);
        let healed = options(&sim).open(DIR).unwrap().recovery().healed.clone();
        assert!(healed.is_empty(), "killed in operation {operation}: {healed:?}");
        if has_opened {
            return;
        }
    }
}

/// A resumed transfer must not believe what a failed sync has left in the cache.
#[test]
fn a_large_snapshot_survives_failed_syncs_and_kills_in_transit() {
    let leader = options(&SimFileSystem::new(0)).create(DIR).unwrap();
    leader.bootstrap((vec![1], vec![])).unwrap();
    let mut writer = leader.create_snapshot(1).unwrap();
    io::copy(&mut io::repeat(7).take(34 << 20), &mut writer).unwrap();
    writer.finish().unwrap();
    let (snapshot, mut stream) = (leader.snapshot(0, 1).unwrap(), Vec::new());
    leader.send_snapshot(&snapshot).unwrap().read_to_end(&mut stream).unwrap();
    let receive = |sim: &SimFileSystem, fault: Option<Fault>| -> raft_disk::Result<DiskStorage> {
        let storage = options(sim).open_or_create(DIR)?;
        let mut incoming = storage.resume_snapshot(&snapshot)?;
        fault.into_iter().for_each(|fault| sim.inject(fault));
        incoming.write_all(&stream[incoming.offset() as usize..])?;
        incoming.finish().map(|()| storage)
    };

    let mut sim = SimFileSystem::new(0);
    sim.set_direct_io(false);
    for _ in 0..2 {
        // The process dies after a failed sync, before it can remove the file.
        let (disk, killed) = (sim.clone(), Arc::new(Mutex::new(None)));
        let slot = killed.clone();
        sim.set_hook(move |op, path| {
            if op == Op::Remove && path.extension().is_some_and(|it| it == "part") {
                *slot.lock().unwrap() = Some(disk.fork(0));
            }
        });
        receive(&sim, Some(Fault::new(Failure::SyncKeepsPagesClean).path(".part"))).unwrap_err();
        sim.clear_hook();
        sim = killed.lock().unwrap().take().unwrap();
    }
    let _storage = receive(&sim, None).unwrap();
    sim.power_cut_with(CutStyle::LoseAll);
    let (_, file) = contents(&sim).into_iter().find(|(_, bytes)| bytes.len() > 1 << 20).unwrap();
    assert!(file == stream, "the snapshot has a hole");
}

fn contents(sim: &SimFileSystem) -> Vec<(PathBuf, Vec<u8>)> {
    sim.files().into_iter().map(|path| (path.clone(), sim.read(path).unwrap())).collect()
}

/// Archived files must last. Room that is prepared must be on the disk too, or the save that
/// first uses it pays for that.
#[test]
fn background_work_leaves_nothing_unsynced() {
    for crosses_devices in [false, true] {
        let sim = SimFileSystem::new(0);
        let options = options(&sim).segment_bytes(256 << 10).archive("/archive");
        if crosses_devices {
            sim.separate_directories();
        }
        let storage = options.create(DIR).unwrap();
        for index in 1..=16 {
            storage.save(&[entry(index, 1, &[7; 40 << 10])], None).unwrap();
            storage.mark_applied(index).unwrap();
            storage.compact(index).unwrap();
            while storage.store().run_background() {}
            let cut = sim.fork(0);
            cut.power_cut_with(CutStyle::LoseAll);
            let kept = contents(&cut);
            for file in contents(&sim) {
                assert!(kept.contains(&file), "{:?} is not durable after save {index}", file.0);
            }
        }
        assert_eq!(sim.list("/archive").unwrap().len(), 3);
    }
}
