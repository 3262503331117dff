//! Syncs that fail, and syncs that were never made.

use std::sync::{Arc, Mutex};

use raft_disk::Error;
use raft_disk::testing::{CutStyle, Failure, Fault, Op, SimFileSystem};

use crate::kit::*;
use crate::rolling::{assert_rolled, roll};

#[test]
fn after_a_failed_sync_no_write_is_acknowledged() {
    for file in [".log", "state.0", "state.1"] {
        let sim = SimFileSystem::new(0);
        let storage = sim.found();
        append(&storage, 2..=4, 1);
        sim.inject(Fault::new(Failure::SyncLosesPages).path(file));
        let earlier = storage.submit_save(&entries(5..=5, 2, 10), Some(&hard(2, 1, 4))).unwrap();
        let names_file = |cause: &Error| cause.to_string().contains(file);
        assert_err!(storage.save(&entries(6..=6, 2, 10), None), Error::Stopped { cause } if names_file(&cause));

        let operations = sim.stats().operations;
        assert_err!(earlier.wait(), Error::Stopped { .. });
        assert_err!(storage.save(&entries(7..=7, 2, 10), None), Error::Stopped { .. });
        assert_err!(storage.save(&[], Some(&hard(3, 1, 4))), Error::Stopped { .. });
        assert_err!(storage.mark_applied(3), Error::Stopped { .. });
        assert_err!(storage.sync(), Error::Stopped { .. });
        assert_err!(storage.store().sync(), Error::Stopped { .. });
        settle(&storage);
        drop(storage);
        assert_eq!(sim.stats().operations, operations, "the write was tried again");

        let storage = sim.open().unwrap();
        assert!(!storage.recovery().clean);
        assert!(log(&storage) == entries(2..=4, 1, 1000));
        append(&storage, 5..=5, 2);
    }
}

/// Fails each call in turn that `failure` can strike. The store is then opened again on the same
/// cache, and what it shows and takes from then on must outlast a power cut.
fn assert_no_hole_after(failure: Failure, direct_io: bool) {
    let base = SimFileSystem::new(0);
    base.set_direct_io(direct_io);
    drop(base.found());
    for call in 0.. {
        let _note = Note(format!("{failure:?} at call {call}, direct I/O {direct_io}"));
        let sim = base.fork(call);
        sim.inject(Fault::new(failure).skip(call));
        let acknowledged = roll(&sim);
        if sim.pending_faults() > 0 {
            return assert!(call > 50);
        }
        let storage = assert_rolled(&sim, acknowledged);
        let next = span(&storage).end() + 1;
        storage.save(&entries(next..=next, 2, 10), Some(&hard(2, 3, next))).unwrap();
        let expected = view(&storage);
        sim.power_cut_with(CutStyle::LoseAll);
        assert_eq!(view(&sim.open().unwrap()), expected);
    }
}

#[test]
fn pages_that_a_failed_sync_left_clean_in_the_cache_make_no_hole() {
    assert_no_hole_after(Failure::SyncKeepsPagesClean, false);
    assert_no_hole_after(Failure::SyncKeepsPagesClean, true);
}

#[test]
fn any_one_call_may_fail_and_nothing_acknowledged_is_lost() {
    for failure in [Failure::SyncLosesPages, Failure::ShortWrite, Failure::NoSpace, Failure::Io] {
        assert_no_hole_after(failure, false);
    }
}

#[test]
fn a_sync_with_nothing_new_covers_what_was_submitted() {
    for sync_the_store in [false, true] {
        let sim = SimFileSystem::new(0);
        let storage = sim.found();
        for entry in entries(2..=40, 1, 1000) {
            storage.submit_save(&[entry], None).unwrap();
        }
        storage.set_commit(33).unwrap();
        if sync_the_store { storage.store().sync() } else { storage.sync() }.unwrap();
        sim.power_cut_with(CutStyle::LoseAll);
        let storage = sim.open().unwrap();
        assert!(log(&storage) == entries(2..=40, 1, 1000));
        assert_eq!(hard_state(&storage).commit, 33);
    }
}

#[test]
fn acknowledged_state_survives_the_undoing_of_every_unsynced_name() {
    let sim = SimFileSystem::new(0);
    let seen = Arc::new(Mutex::new(Vec::new()));
    let ops = seen.clone();
    sim.set_hook(move |op, _| ops.lock().unwrap().push(op));
    let storage = sim.found();
    let assert_survives = || {
        let cut = sim.fork(0);
        cut.power_cut_with(CutStyle::LoseAll);
        assert_eq!(view(&cut.open().unwrap()), view(&storage));
    };
    assert_survives();
    for index in 2..=60 {
        append(&storage, index..=index, 1);
        assert_survives();
        if index % 15 == 0 {
            write_snapshot(&storage, index, &noise(index, 100)).unwrap();
            assert_survives();
            storage.compact(index).unwrap();
            settle(&storage);
            assert_survives();
        }
    }
    let (snapshot, body) = offer_of(99, 2, b"installed");
    receive(&storage, &snapshot, &body).unwrap();
    install(&storage, &snapshot).unwrap();
    assert_survives();
    let seen = seen.lock().unwrap();
    assert!([Op::CreateDir, Op::Create, Op::Rename].iter().all(|op| seen.contains(op)));
}

#[test]
fn what_opening_shows_is_durable_even_if_a_call_in_it_found_no_space() {
    let base = SimFileSystem::new(0);
    base.set_direct_io(false);
    drop(base.found());
    // The process dies at each step of a vote, which may then be in the cache alone.
    for (step, call) in (0..5).flat_map(|step| (0..8).map(move |call| (step, call))) {
        let _note = Note(format!("killed at step {step}, no space at call {call}"));
        let sim = base.fork(0);
        let storage = sim.open().unwrap();
        sim.crash_after(step);
        _ = storage.save(&[], Some(&hard(2, 3, 1)));
        sim.kill();
        drop(storage);
        sim.inject(Fault::new(Failure::NoSpace).skip(call));
        let Ok(storage) = sim.open() else { continue };
        let shown = hard_state(&storage);
        sim.clear_faults();
        sim.power_cut_with(CutStyle::LoseAll);
        assert_eq!(hard_state(&sim.open().unwrap()), shown);
    }
}
