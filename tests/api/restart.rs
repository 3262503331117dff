//! Where an application starts from.

use raft_disk::testing::SimFileSystem;
use raft_disk::{DiskStorage, Error, Restart};

use crate::kit::*;

/// The applied index, and that of the snapshot to restore.
fn summary(restart: raft_disk::Result<Restart>) -> (u64, Option<u64>) {
    let Restart { applied, snapshot, .. } = restart.unwrap();
    (applied, snapshot.map(|snapshot| snapshot.index()))
}

/// Entries 2 to 20 and whatever `prepare` does, after a power cut.
fn reopened(prepare: impl FnOnce(&DiskStorage)) -> DiskStorage {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=20, 1);
    prepare(&storage);
    sim.power_cut();
    sim.open().unwrap()
}

#[test]
fn a_joiner_starts_from_nothing_and_a_founder_after_its_membership() {
    let joiner = SimFileSystem::new(0).options().create(DIR).unwrap();
    assert_eq!([summary(joiner.restart()), summary(joiner.restart_at(0))], [(0, None); 2]);
    let founder = reopened(|_| ());
    assert_eq!([summary(founder.restart()), summary(founder.restart_at(0))], [(1, None); 2]);
}

#[test]
fn a_restart_goes_on_from_the_snapshot_or_the_mark_whichever_is_further() {
    for (mark, expected) in [(5, (10, Some(10))), (10, (10, None)), (15, (15, None))] {
        let storage = reopened(|storage| {
            write_snapshot(storage, 10, b"state").unwrap();
            storage.mark_applied(mark).unwrap();
        });
        assert_eq!(summary(storage.restart()), expected);
        assert_eq!(summary(storage.restart_at(0)), (10, Some(10)));
        assert_eq!(summary(storage.restart_at(12)), (12, None));
    }
}

#[test]
fn raft_gives_out_exactly_the_committed_entries_after_the_applied_index() {
    let storage = reopened(|storage| {
        write_snapshot(storage, 10, b"state").unwrap();
        storage.compact(6).unwrap();
        storage.set_commit(12).unwrap();
        storage.sync().unwrap();
    });
    assert!(*start(1, &storage).ready().committed_entries() == entries(11..=12, 1, 1000));
}

#[test]
fn an_applied_index_ahead_of_the_stored_commit_raises_it() {
    let storage = reopened(|storage| storage.set_commit(17).unwrap());
    assert_eq!(hard_state(&storage).commit, 1);
    assert_eq!(summary(storage.restart_at(17)), (17, None));
    assert_eq!(start_at(1, &storage, 17).raft.raft_log.committed, 17);
}

#[test]
fn a_state_machine_behind_the_log_with_no_snapshot_to_bridge_it_is_refused() {
    let storage = reopened(|storage| {
        write_snapshot(storage, 4, b"too old").unwrap();
        compact_through(storage, 10);
    });
    for applied in [0, 4, 9] {
        assert_err!(storage.restart_at(applied), Error::OutsideLog { oldest: 10, .. });
    }
    assert_eq!(summary(storage.restart_at(10)), (10, None));
}

#[test]
fn a_crash_between_an_install_and_its_restore_restores_again() {
    let storage = reopened(|storage| {
        storage.mark_applied(8).unwrap();
        let (snapshot, body) = offer_of(30, 2, b"installed");
        receive(storage, &snapshot, &body).unwrap();
        install(storage, &snapshot).unwrap();
    });
    assert_eq!([summary(storage.restart()), summary(storage.restart_at(8))], [(30, Some(30)); 2]);
}

#[test]
fn bootstrap_can_be_repeated_for_ever_but_not_with_another_membership() {
    let storage = reopened(|storage| {
        storage.set_membership(5, &voters(&[4, 5])).unwrap();
        compact_through(storage, 15);
    });
    let before = view(&storage);
    storage.bootstrap(voters(&[3, 1, 2])).unwrap();
    assert_err!(storage.bootstrap(voters(&[4, 5])), Error::AlreadyBegun { group: 0 });
    assert_eq!(view(&storage), before);
}
