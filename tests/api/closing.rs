//! Closing a store and being told how that went, and what errors carry.

use std::error::Error as _;
use std::io::Write;

use raft_disk::testing::{CutStyle, Failure, Fault, Op, SimFileSystem};
use raft_disk::{Error, Health};

use crate::kit::*;

#[test]
fn closing_makes_all_durable_and_frees_the_directory_while_other_handles_live() {
    let sim = SimFileSystem::new(0);
    let storage = found(sim.options().cache_bytes(0));
    let (other, mut writer) = (storage.clone(), storage.create_snapshot(1).unwrap());
    let pending = storage.submit_save(&entries(2..=5, 1, 10), None).unwrap();
    storage.set_commit(4).unwrap();
    storage.close().unwrap();
    other.close().unwrap();
    assert!(pending.is_durable().unwrap());

    let reopened = sim.open().unwrap();
    let operations = sim.stats().operations;
    assert_err!(other.save(&entries(6..=6, 1, 10), None), Error::Closed);
    assert_err!(other.store().create_group(1), Error::Closed);
    assert_err!(other.create_snapshot(4), Error::Closed);
    assert_err!(writer.write_all(b"late").map_err(Error::from).and(writer.finish()), Error::Closed);
    assert!(read(&other, 2..=2).is_err() && other.stats().health == Health::Stopped);
    drop((storage, other));
    assert_eq!(sim.stats().operations, operations);
    assert!(reopened.recovery().clean);
    sim.power_cut_with(CutStyle::LoseAll);
    assert_eq!(hard_state(&sim.open().unwrap()), hard(1, 0, 4));
}

#[test]
fn closing_reports_the_failure_of_a_write_that_nobody_waited_for_down_to_the_systems_error() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    storage.submit_save(&entries(2..=2, 1, 10), None).unwrap();
    sim.inject(Fault::new(Failure::Io).on(Op::Write));
    let error = storage.close().unwrap_err();
    assert!(matches!(error, Error::Stopped { .. }), "{error}");
    let root = std::iter::successors(error.source(), |&cause| cause.source()).last().unwrap();
    assert!(root.downcast_ref::<std::io::Error>().unwrap().raw_os_error().is_some());
    assert!(storage.stats().last_failure.unwrap().contains("000000000001.log"));
    assert_err!(storage.close(), Error::Stopped { .. });
    assert!(!sim.open().unwrap().recovery().clean);
}

#[test]
fn background_work_that_fails_is_counted_holds_up_no_other_and_is_tried_again() {
    let sim = SimFileSystem::new(0);
    sim.put("/archive", b"a file in the way").unwrap();
    let storage = found(sim.options().archive("/archive"));
    append(&storage, 2..=20, 1);
    write_snapshot(&storage, 10, b"old").unwrap();
    write_snapshot(&storage, 20, b"new").unwrap();
    storage.compact(21).unwrap();
    settle(&storage);
    let stats = storage.stats();
    assert_eq!((stats.health, sim.files_ending("snap").len()), (Health::Degraded, 1));
    assert!(stats.background_failures > 0 && stats.last_failure.unwrap().contains("archive"));

    sim.remove("/archive").unwrap();
    settle(&storage);
    assert_eq!((storage.stats().health, sim.list("/archive").unwrap().len()), (Health::Healthy, 1));
}
