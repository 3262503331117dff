//! A hand-written loop around the driver of a lone voter.

use std::task::Waker;

use raft::Config;
use raft_disk::testing::SimFileSystem;
use raft_disk::{Driver, Error, ProblemKind, Refusal, Task, limits};

use crate::kit::*;

fn leader(sim: &SimFileSystem, config: &Config) -> Driver {
    let storage = sim.options().create(DIR).unwrap();
    storage.bootstrap(voters(&[1])).unwrap();
    let mut driver = Driver::new(storage, config, &logger(|_| ())).unwrap();
    while driver.drive(drop).unwrap().is_some() {}
    driver
}

/// Each round's entry is committed in the next, so the Ready that finds no room has one to apply.
#[test]
fn a_full_disk_makes_it_skip_no_committed_entry() {
    let sim = SimFileSystem::new(0);
    let mut driver = leader(&sim, &Config::new(1));
    let (mut applied, mut was_full) = (Vec::new(), false);
    for round in 0..40 {
        sim.set_capacity((5..15).contains(&round).then_some(0));
        if round < 30 {
            _ = driver.propose(Vec::new(), vec![round; 100_000]);
        }
        driver.tick().unwrap();
        while let Some(task) = driver.poll(Waker::noop(), drop).unwrap() {
            if let Task::Apply(entries) = task {
                applied.extend(entries.iter().map(|entry| entry.data[0]));
            }
        }
        was_full |= driver.status().problems.iter().any(|it| it.kind == ProblemKind::NoRoom);
        driver.storage().sync().unwrap();
    }
    let logged = log(driver.storage()).into_iter().filter_map(|entry| entry.data.first().copied());
    assert_eq!(applied, Vec::from_iter(logged));
    assert!(was_full && applied.contains(&4) && applied.contains(&29), "{applied:?}");
}

#[test]
fn huge_proposals_are_refused_before_they_outgrow_one_save() {
    const LEN: u64 = 420 << 20;
    for config in [Config::new(1), Config { max_uncommitted_size: 1 << 40, ..Config::new(1) }] {
        let mut driver = leader(&SimFileSystem::new(0), &config);
        let outcomes = (0..5).map(|_| driver.propose(Vec::new(), vec![0; LEN as usize]));
        let (accepted, refusal) = (0..)
            .zip(outcomes)
            .find_map(|(accepted, outcome)| Some((accepted, outcome.err()?)))
            .expect("all were accepted");
        assert!((LEN..limits::SAVE_BYTES).contains(&(accepted * LEN)));
        assert!(matches!(refusal, Error::Refused { reason: Refusal::Busy, .. }), "{refusal}");
    }
}
