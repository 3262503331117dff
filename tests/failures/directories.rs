//! Directories that are renamed, deleted or copied, and names that are not files.

use raft::Storage;
use raft_disk::Options;
use raft_disk::inspect::Inspector;
use raft_disk::testing::SimFileSystem;
use raft_disk::{DamageKind, Error, Health};

use crate::kit::*;

#[test]
fn a_store_stays_with_its_directory_and_never_touches_the_one_that_takes_its_path() {
    let sim = SimFileSystem::new(0);
    let moved = sim.found();
    sim.rename_dir(DIR, "/moved").unwrap();
    let newcomer = sim.found();
    for index in 2..=80 {
        append(&moved, index..=index, 1);
        append(&newcomer, index..=index, 2);
        if index % 20 == 0 {
            write_snapshot(&moved, index - 1, b"state").unwrap();
            moved.compact(index).unwrap();
        }
        [&moved, &newcomer].into_iter().for_each(settle);
    }
    sim.power_cut();
    assert!(log(&sim.open().unwrap()) == entries(2..=80, 2, 1000));
    assert!(log(&sim.options().open("/moved").unwrap()) == entries(80..=80, 1, 1000));
}

#[test]
fn a_store_whose_files_are_gone_stops_at_the_next_tick_or_when_it_is_closed() {
    let harms: [fn(&SimFileSystem); 4] = [
        |sim| sim.remove_dir_all(DIR).unwrap(),
        |sim| sim.remove("/store/000000000001.log").unwrap(),
        |sim| ["/store/state.0", "/store/state.1"].iter().for_each(|it| sim.remove(it).unwrap()),
        |sim| {
            for (path, bytes) in sim.image() {
                sim.remove(&path).and_then(|()| sim.put(&path, &bytes)).unwrap();
            }
        },
    ];
    for (harm, ticks) in harms.into_iter().flat_map(|harm| [(harm, false), (harm, true)]) {
        let sim = SimFileSystem::new(0);
        let storage = sim.found();
        append(&storage, 2..=3, 1);
        harm(&sim);
        let is_vanished = |cause: &Error| matches!(cause, Error::Vanished { .. });
        if ticks {
            settle(&storage);
            assert_eq!(storage.stats().health, Health::Stopped);
            assert_err!(storage.save(&entries(4..=4, 1, 1), None), Error::Stopped { cause } if is_vanished(&cause));
        }
        assert_err!(storage.close(), Error::Stopped { cause } if is_vanished(&cause));
    }
}

#[test]
fn one_deleted_state_copy_stops_nothing() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    sim.remove("/store/state.0").unwrap();
    settle(&storage);
    storage.save(&[], Some(&hard(5, 2, 1))).unwrap();
    storage.close().unwrap();
    assert_eq!(hard_state(&sim.open().unwrap()), hard(5, 2, 1));
}

/// Windows does not let the directory go in the first place.
#[cfg(unix)]
#[test]
fn a_real_store_stops_soon_after_its_directory_is_deleted_and_spares_its_successor() {
    let root = tempfile::tempdir().unwrap();
    let (path, options) = (root.path().join("store"), Options::new().segment_bytes(SEGMENT));
    let doomed = options.create(&path).unwrap();
    eventually("it was deleted", || std::fs::remove_dir_all(&path).is_ok());
    let successor = options.create(&path).unwrap();
    append(&successor, 1..=50, 2);
    eventually("it stopped", || {
        let next = doomed.last_index().unwrap() + 1;
        matches!(doomed.save(&entries(next..=next, 1, 1000), None), Err(Error::Stopped { .. }))
    });
    drop((doomed, successor));
    assert!(log(&options.open(&path).unwrap()) == entries(1..=50, 2, 1000));
}

/// A closed and a killed store, each sharing its blocks with a copy.
fn copied() -> [SimFileSystem; 2] {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=40, 1);
    write_snapshot(&storage, 10, b"state").unwrap();
    let killed = sim.fork(0);
    drop(storage);
    [sim, killed].map(|sim| {
        sim.share_blocks();
        sim
    })
}

#[test]
fn a_copy_that_shares_its_blocks_opens_and_reads_on_a_full_disk_and_writes_once_there_is_room() {
    for (sim, free) in
        [0, 4096, 50_000, 140_000].into_iter().flat_map(|free| copied().map(|it| (it, free)))
    {
        let _note = Note(format!("{free} bytes free"));
        sim.set_capacity(Some(sim.used_bytes() + free));
        let storage = sim.open().unwrap();
        assert!(log(&storage) == entries(2..=40, 1, 1000));
        assert_eq!(
            (start(1, &storage).raft.raft_log.applied, storage.stats().health),
            (10, Health::OutOfSpace)
        );
        assert_err!(storage.save(&[], Some(&hard(2, 1, 10))), Error::NoSpace { .. });
        assert_err!(storage.save(&entries(41..=41, 1, 1), None), Error::NoSpace { .. });
        settle(&storage);

        sim.set_capacity(None);
        append(&storage, 41..=60, 1);
        assert_eq!(storage.stats().health, Health::Healthy);
        sim.power_cut();
        assert!(log(&sim.open().unwrap()) == entries(2..=60, 1, 1000));
    }
}

#[test]
fn once_such_a_copy_has_opened_with_room_a_full_disk_does_not_stop_it() {
    for sim in copied() {
        let storage = sim.open().unwrap();
        sim.set_capacity(Some(sim.used_bytes()));
        for term in 2..=100 {
            storage.save(&[], Some(&hard(term, 1, 10))).unwrap();
            let next = storage.last_index().unwrap() + 1;
            match storage.save(&entries(next..=next, term, 1000), None) {
                Err(Error::NoSpace { .. }) => compact_through(&storage, next - 1),
                saved => saved.unwrap(),
            }
            settle(&storage);
        }
        storage.close().unwrap();
    }
}

#[test]
fn something_else_under_the_name_of_a_file_is_passed_by_or_reported() {
    let base = SimFileSystem::new(0);
    append(&base.found(), 2..=5, 1);
    let verify = |sim: &SimFileSystem| Inspector::new(DIR).options(sim.options()).verify().unwrap();

    let stray = base.fork(0);
    stray.create_dir_all("/store/000000000002.log").unwrap();
    assert!(verify(&stray).is_sound());
    append(&stray.open().unwrap(), 6..=40, 1);

    let replaced = base.fork(0);
    replaced.remove("/store/000000000001.log").unwrap();
    replaced.create_dir_all("/store/000000000001.log").unwrap();
    assert!(!verify(&replaced).is_sound());
    assert_eq!(damage(&replaced.open().unwrap_err()).kind, DamageKind::Missing);
}

#[cfg(unix)]
#[test]
fn a_pipe_under_the_name_of_any_file_hangs_nothing() {
    let names = [
        "state.0",
        "000000000001.log",
        "000000000009.log",
        "0-1-0000000000000001.snap",
        "0-9-0000000000000001.part",
    ];
    for name in names {
        let work = std::thread::spawn(move || {
            let dir = tempfile::tempdir().unwrap();
            append(&Options::new().create(&dir).unwrap(), 1..=2, 1);
            _ = std::fs::remove_file(dir.path().join(name));
            let made = std::process::Command::new("mkfifo").arg(dir.path().join(name)).status();
            assert!(made.unwrap().success());
            let inspector = Inspector::new(dir.path());
            let is_sound = inspector.verify().unwrap().is_sound();
            assert_eq!(is_sound, name != "000000000001.log");
            assert_eq!(inspector.entries(None, 0..=9, |_, _| Ok(())).is_ok(), is_sound);
            assert_eq!(Options::new().open(&dir).is_ok(), is_sound);
            inspector.repair().unwrap().apply().unwrap();
            inspector.rejoin(7, None).unwrap().apply().unwrap();
            Options::new().open(&dir).unwrap().close().unwrap();
        });
        eventually(&format!("all calls with a pipe as {name} returned"), || work.is_finished());
        work.join().unwrap();
    }
}

#[test]
fn a_store_that_opened_only_for_reading_repeats_its_bootstrap_and_notices_its_deletion() {
    for sim in copied() {
        sim.set_capacity(Some(0));
        let storage = sim.open().unwrap();
        assert_err!(storage.save(&[], Some(&hard(9, 2, 1))), Error::NoSpace { .. });
        let repeated = storage.bootstrap(voters(&[1, 2, 3]));
        sim.files().iter().for_each(|path| sim.remove(path).unwrap());
        settle(&storage);
        assert_eq!((repeated.is_ok(), storage.stats().health), (true, Health::Stopped));
    }
}

#[test]
fn a_directory_under_a_name_that_opening_clears_is_moved_aside() {
    let snapshots = ["tmp", "part", "snap"].map(|stage| format!("7-9-0000000000000001.{stage}"));
    let others = ["state.tmp", "state.0", "state.1", "000000000001.tmp"].map(String::from);
    for (name, repairs) in snapshots.iter().chain(&others).flat_map(|it| [(it, false), (it, true)])
    {
        let _note = Note(format!("{name}, with a repair: {repairs}"));
        let dir = tempfile::tempdir().unwrap();
        append(&Options::new().create(&dir).unwrap(), 1..=2, 1);
        let path = dir.path().join(name);
        _ = std::fs::remove_file(&path);
        std::fs::create_dir(&path).and_then(|()| std::fs::write(path.join("kept"), "")).unwrap();

        let inspector = Inspector::new(dir.path());
        assert!(inspector.verify().unwrap().is_sound());
        if repairs {
            inspector.repair().unwrap().apply().unwrap();
        }
        assert!(log(&Options::new().open(&dir).unwrap()) == entries(1..=2, 1, 1000));
        assert_eq!(inspector.verify().unwrap().findings, []);
        let mut found = std::fs::read_dir(&dir).unwrap();
        assert!(found.any(|it| it.unwrap().path().join("kept").exists()));
    }
}

#[test]
fn any_deleted_segment_or_newest_snapshot_stops_the_store_when_its_turn_comes() {
    let base = SimFileSystem::new(0);
    let storage = base.found();
    storage.save(&entries(2..=2, 1, 10), None).unwrap();
    for id in 1..100 {
        let group = storage.store().create_group(id).unwrap();
        group.bootstrap(voters(&[1])).unwrap();
        group.save(&entries(2..=2, 1, 50_000), None).unwrap();
        write_snapshot(&group, 2, b"state").unwrap();
    }
    drop(storage);
    for path in [base.files_ending("log"), base.files_ending("snap")].concat() {
        let _note = Note(format!("{path:?}"));
        let sim = base.fork(0);
        let storage = sim.open().unwrap();
        settle(&storage);
        let calls = sim.stats().calls;
        storage.store().run_background();
        assert!(sim.stats().calls - calls < 140, "one tick looks at too much");
        sim.remove(&path).unwrap();
        (0..2).for_each(|_| settle(&storage));
        assert_err!(storage.sync(), Error::Stopped { cause }
            if matches!(&*cause, Error::Vanished { path: gone } if *gone == path));
    }
}
