//! Moving in from another `raft::Storage`.

use std::io::{self, Read};

use raft::eraftpb::Snapshot;
use raft::storage::MemStorage;
use raft_disk::testing::{Failure, Fault, SimFileSystem};
use raft_disk::{DiskStorage, Error, Import, Result};

use crate::kit::*;

/// Entries 11 to 40 after a snapshot, with commit 30.
fn source() -> MemStorage {
    let (source, mut snapshot) = (MemStorage::new(), Snapshot::default());
    (snapshot.mut_metadata().index, snapshot.mut_metadata().term) = (10, 2);
    snapshot.mut_metadata().set_conf_state(voters(&[1, 2, 3]));
    source.wl().apply_snapshot(snapshot).unwrap();
    source.wl().append(&entries(11..=40, 3, 1000)).unwrap();
    source.wl().set_hardstate(hard(4, 2, 30));
    source
}

fn import(sim: &SimFileSystem) -> Result<DiskStorage> {
    sim.options().import(DIR, Import::new(&source(), 20).with_state(&b"at 20"[..]))
}

fn imported() -> View {
    View {
        span: 11..=40,
        term_before: 2,
        hard_state: hard(4, 2, 30),
        membership: voters(&[1, 2, 3]),
        entries: entries(11..=40, 3, 1000),
        snapshot: Some((20, b"at 20".to_vec())),
        metadata: vec![],
    }
}

/// There is the whole copy, or nothing that a node could start from and room for another try.
fn assert_all_or_nothing(sim: &SimFileSystem, succeeded: bool) {
    let storage = match sim.open() {
        Err(Error::NoStore { .. }) if !succeeded => import(sim),
        opened => opened,
    };
    assert_eq!(view(&storage.unwrap()), imported());
    assert_eq!(sim.files_ending("snap").len() + sim.files_ending("tmp").len(), 1);
}

#[test]
fn an_import_is_a_node_that_raft_starts_from() {
    let sim = SimFileSystem::new(0);
    let storage = import(&sim).unwrap();
    assert_eq!(view(&storage), imported());
    assert_eq!(start(1, &storage).ready().committed_entries()[0].index, 21);
    drop(storage);
    assert_err!(import(&sim), Error::StoreExists { .. });
}

#[test]
fn a_state_machine_that_is_durable_by_itself_needs_no_state_and_may_be_ahead_of_the_commit() {
    let storage = SimFileSystem::new(0).options().import(DIR, Import::new(&source(), 35)).unwrap();
    assert_eq!(view(&storage), View { hard_state: hard(4, 2, 35), snapshot: None, ..imported() });
    assert_eq!(storage.restart().unwrap().applied, 35);
}

#[test]
fn a_log_from_index_one_or_one_that_forgot_a_term_leaves_its_first_entry_behind() {
    let source = MemStorage::new_with_conf_state(voters(&[1]));
    source.wl().append(&entries(1..=20_000, 1, 300)).unwrap();
    source.wl().set_hardstate(hard(1, 1, 20_000));
    for first in [1, 19_000] {
        source.wl().compact(first).unwrap();
        let options = SimFileSystem::new(0).options();
        let storage = options.import(DIR, Import::new(&source, 19_500)).unwrap();
        assert!(log(&storage) == entries(first + 1..=20_000, 1, 300));
    }
}

#[test]
fn a_crash_at_any_operation_leaves_all_or_nothing() {
    SimFileSystem::new(0).crash_everywhere(
        |sim| import(sim).is_ok(),
        |sim, &succeeded| assert_all_or_nothing(sim, succeeded),
    );
}

#[test]
fn a_failure_of_any_call_leaves_all_or_nothing() {
    for call in 0.. {
        let _note = Note(format!("a failure of call {call}"));
        let sim = SimFileSystem::new(call);
        sim.inject(Fault::new(Failure::Io).skip(call));
        let succeeded = import(&sim).is_ok();
        if sim.pending_faults() > 0 {
            return assert!(succeeded && call > 50);
        }
        assert_all_or_nothing(&sim, succeeded);
    }
}

#[test]
fn a_bad_source_or_state_is_refused_and_leaves_no_group() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("the old database is locked"))
        }
    }
    let sim = SimFileSystem::new(0);
    let (store, source) = (sim.options().create_store(DIR).unwrap(), source());
    for applied in [0, 9, 41] {
        assert_err!(store.import(7, Import::new(&source, applied)), Error::OutsideLog { .. });
    }
    assert_err!(
        store.import(7, Import::new(&source, 20).with_state(Broken)),
        Error::Application(_)
    );
    assert_err!(store.import(7, Import::new(&MemStorage::new(), 1)), Error::Invalid { .. });
    source.wl().set_hardstate(hard(4, 2, 41));
    assert_err!(store.import(7, Import::new(&source, 20)), Error::OutsideLog { index: 41, .. });
    assert_eq!((store.groups(), store.stats().live_bytes), (vec![], 0));

    source.wl().set_hardstate(hard(4, 2, 30));
    let first = store.import(7, Import::new(&source, 20)).unwrap();
    assert_err!(store.import(7, Import::new(&source, 20)), Error::GroupExists { group: 7 });
    assert_eq!(view(&store.import(8, Import::new(&first, 20)).unwrap()), view(&first));
}

#[test]
fn an_empty_state_machine_is_not_taken_to_hold_an_imported_first_entry() {
    let source = MemStorage::new_with_conf_state(voters(&[1]));
    source.wl().append(&entries(1..=3, 1, 10)).unwrap();
    source.wl().set_hardstate(hard(1, 1, 3));
    let import = Import::new(&source, 1).with_state(&b"at 1"[..]);
    let storage = SimFileSystem::new(0).options().import(DIR, import).unwrap();
    assert!(storage.restart_at(0).unwrap().snapshot.is_some());
}
