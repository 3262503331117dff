//! The vote, the membership, and the file that holds them.

use std::path::PathBuf;

use raft::Storage;
use raft::eraftpb::MessageType;
use raft_disk::Error;
use raft_disk::testing::{Failure, Fault, SimFileSystem};

use crate::kit::*;

#[test]
fn a_restart_between_two_membership_changes_gets_the_earlier() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=10, 1);
    storage.set_membership(4, &voters(&[1, 2, 3, 4])).unwrap();
    storage.set_membership(8, &voters(&[1, 2, 4])).unwrap();
    storage.mark_applied(6).unwrap();
    sim.power_cut();

    let storage = sim.open().unwrap();
    let membership = || storage.initial_state().unwrap().conf_state;
    assert_eq!(membership(), voters(&[1, 2, 3, 4]));
    for (applied, ids) in
        [(3, &[1, 2, 3][..]), (4, &[1, 2, 3, 4]), (7, &[1, 2, 3, 4]), (8, &[1, 2, 4])]
    {
        assert_eq!(storage.restart_at(applied).unwrap().applied, applied);
        assert_eq!(membership(), voters(ids), "at {applied}");
    }
}

#[test]
fn a_vote_that_cannot_be_written_is_an_error() {
    for failure in [Failure::Io, Failure::NoSpace, Failure::ShortWrite, Failure::SyncLosesPages] {
        for copy in ["state.0", "state.1"] {
            let sim = SimFileSystem::new(0);
            let storage = sim.found();
            let mut node = start(1, &storage);
            let mut request = message(MessageType::MsgRequestVote, 2, 1, 5);
            (request.index, request.log_term) = (1, 1);
            node.step(request).unwrap();
            sim.inject(Fault::new(failure).path(copy));
            assert_err!(storage.persist(&node.ready()), Error::Stopped { .. });
            // Asked again, the store must not answer from memory that it has the vote.
            assert_err!(storage.save(&[], Some(&hard(5, 2, 1))), Error::Stopped { .. });
            sim.power_cut();
            let found = hard_state(&sim.open().unwrap());
            assert!([hard(1, 0, 1), hard(5, 2, 1)].contains(&found), "{found:?}");
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Loss {
    Emptied,
    Zeroed,
    Deleted,
}

const LOSSES: [Loss; 3] = [Loss::Emptied, Loss::Zeroed, Loss::Deleted];

fn lose(sim: &SimFileSystem, copy: usize, loss: Loss) -> PathBuf {
    let path = PathBuf::from(format!("{DIR}/state.{copy}"));
    match loss {
        Loss::Emptied => sim.put(&path, &[]),
        Loss::Zeroed => sim.put(&path, &vec![0; sim.read(&path).unwrap().len()]),
        Loss::Deleted => sim.remove(&path),
    }
    .unwrap();
    path
}

/// A store that has voted, as a crash leaves it and as closing does.
fn voted() -> [SimFileSystem; 2] {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    storage.save(&[], Some(&hard(7, 2, 1))).unwrap();
    [sim.fork(0), sim]
}

#[test]
fn one_lost_copy_of_the_state_file_is_healed() {
    for base in voted() {
        for (first, loss) in [0, 1].into_iter().flat_map(|copy| LOSSES.map(|loss| (copy, loss))) {
            let sim = base.fork(0);
            // Only a copy that was truly healed can heal the other in turn.
            for copy in [first, 1 - first] {
                let path = lose(&sim, copy, loss);
                let storage = sim.open().unwrap();
                assert_eq!(storage.recovery().healed, [path]);
                assert_eq!(hard_state(&storage), hard(7, 2, 1), "{loss:?}");
                sim.power_cut();
            }
        }
    }
}

#[test]
fn with_both_copies_lost_nothing_starts_again_at_term_zero() {
    for base in voted() {
        for losses in LOSSES.into_iter().flat_map(|first| LOSSES.map(|second| [first, second])) {
            let _note = Note(format!("{losses:?}"));
            let sim = base.fork(0);
            let copies = [0, 1].map(|copy| lose(&sim, copy, losses[copy]));
            let image = sim.image();
            assert!(copies.contains(&damage(&sim.open().unwrap_err()).path));
            assert_err!(sim.options().open_or_create(DIR), Error::Damaged(_));
            assert_err!(sim.options().create(DIR), Error::StoreExists { .. });
            assert!(sim.image() == image);
        }
    }
}
