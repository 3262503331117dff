//! Real `RawNode`s, and what must hold of their Readys after any crash.

use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2, EntryType, MessageType};
use raft::{RawNode, Storage};
use raft_disk::testing::{CutStyle, SimFileSystem};
use raft_disk::{DiskStorage, Error};

use crate::kit::*;

/// Node 1, leading a cluster of itself alone, with its first entry not yet stored.
fn sole_leader(sim: &SimFileSystem) -> (DiskStorage, RawNode<DiskStorage>) {
    let storage = sim.options().create(DIR).unwrap();
    storage.bootstrap(voters(&[1])).unwrap();
    let mut node = start(1, &storage);
    node.campaign().unwrap();
    (storage, node)
}

/// Stores one Ready, and returns the entries that became committed.
fn turn(storage: &DiskStorage, node: &mut RawNode<DiskStorage>) -> Vec<raft::eraftpb::Entry> {
    let mut ready = node.ready();
    storage.persist(&ready).unwrap();
    let mut committed = ready.take_committed_entries();
    let mut light = node.advance(ready);
    storage.set_commit(light.commit_index().unwrap_or(0)).unwrap();
    committed.extend(light.take_committed_entries());
    committed
}

#[test]
fn an_ordinary_ready_costs_one_flush_and_a_commit_alone_costs_none() {
    let sim = SimFileSystem::new(0);
    let (storage, mut node) = sole_leader(&sim);
    turn(&storage, &mut node);
    let before = sim.stats();
    (0..3).for_each(|_| node.propose(vec![], b"put".to_vec()).unwrap());
    assert_eq!(turn(&storage, &mut node).len(), 3);
    storage.save(&[], Some(&hard(2, 1, 5))).unwrap();
    assert_eq!((sim.stats().syncs, sim.stats().calls), (before.syncs + 1, before.calls + 2));
}

#[test]
fn a_light_readys_commit_is_stored_by_the_next_write() {
    let sim = SimFileSystem::new(0);
    let (storage, mut node) = sole_leader(&sim);
    turn(&storage, &mut node);
    node.propose(vec![], b"put".to_vec()).unwrap();
    let ready = node.ready();
    assert_eq!(ready.hs(), None, "raft does not repeat it");
    storage.persist(&ready).unwrap();
    sim.power_cut_with(CutStyle::LoseAll);
    assert_eq!(hard_state(&sim.open().unwrap()), hard(2, 1, 2));
}

#[test]
fn a_commit_is_never_stored_ahead_of_the_entries_that_replace_stale_ones() {
    let base = SimFileSystem::new(0);
    append(&base.found(), 2..=9, 1);
    let (old, new) = (entries(2..=9, 1, 1000), entries(5..=7, 2, 1000));
    base.crash_everywhere(
        |sim| sim.open()?.save(&new, Some(&hard(2, 3, 6))),
        |sim, saved| {
            let storage = sim.open().unwrap();
            let (found, state) = (log(&storage), hard_state(&storage));
            if found == old && saved.is_err() {
                assert!([hard(1, 0, 1), hard(2, 3, 1)].contains(&state), "{state:?}");
            } else {
                assert!(found == [&old[..3], &new].concat());
                assert_eq!(state, hard(2, 3, 6));
            }
            assert_eq!(start(1, &storage).raft.raft_log.persisted, *span(&storage).end());
        },
    );
}

#[test]
fn whatever_names_an_index_makes_it_committed() {
    let calls: [fn(&DiskStorage) -> raft_disk::Result<()>; 3] = [
        |storage| storage.mark_applied(6),
        |storage| write_snapshot(storage, 6, b""),
        |storage| storage.set_membership(6, &voters(&[1, 2])),
    ];
    for call in calls {
        let sim = SimFileSystem::new(0);
        let storage = sim.found();
        storage.submit_save(&entries(2..=9, 1, 10), None).unwrap();
        call(&storage).unwrap();
        sim.power_cut_with(CutStyle::LoseAll);
        let storage = sim.open().unwrap();
        assert_eq!((hard_state(&storage).commit, span(&storage)), (6, 2..=9));
    }
}

#[test]
fn an_empty_entry_leaves_a_joint_configuration_and_each_change_implies_the_one_before() {
    let sim = SimFileSystem::new(0);
    let (storage, mut node) = sole_leader(&sim);
    turn(&storage, &mut node);
    let mut single = ConfChangeSingle { node_id: 2, ..Default::default() };
    single.set_change_type(ConfChangeType::AddLearnerNode);
    let mut enter = ConfChangeV2::default();
    enter.set_transition(raft::eraftpb::ConfChangeTransition::Implicit);
    enter.changes.push(single);
    node.propose_conf_change(vec![], enter.clone()).unwrap();

    let ready = node.ready();
    storage.persist(&ready).unwrap();
    assert_eq!(node.advance_append(ready).commit_index(), Some(3));
    storage.set_membership(3, &node.apply_conf_change(&enter).unwrap()).unwrap();
    node.advance_apply();
    storage.persist(&node.ready()).unwrap();
    sim.power_cut_with(CutStyle::LoseAll);

    let storage = sim.open().unwrap();
    let leave = log(&storage).pop().unwrap();
    assert_eq!((leave.index, leave.get_entry_type()), (4, EntryType::EntryConfChangeV2));
    assert!(leave.data.is_empty());
    assert_eq!(hard_state(&storage).commit, 3);
}

#[test]
fn readys_can_be_read_before_they_are_durable() {
    let sim = SimFileSystem::new(0);
    let (storage, mut node) = sole_leader(&sim);
    let submitted = Vec::from_iter((3..=6).map(|index| {
        node.propose(vec![], noise(index, 10)).unwrap();
        let ready = node.ready();
        let (number, pending) = (ready.number(), storage.submit(&ready).unwrap());
        node.advance_append_async(ready);
        assert_eq!(read(&storage, index..=index).unwrap()[0].data, noise(index, 10));
        assert!(!pending.is_durable().unwrap());
        (number, pending)
    }));
    let (number, newest) = submitted.last().unwrap();
    newest.wait().unwrap();
    assert!(submitted.iter().all(|(_, pending)| pending.is_durable().unwrap()));
    node.on_persist_ready(*number);
    assert_eq!(turn(&storage, &mut node).len(), 5);
    assert_eq!(storage.stats().saves_per_flush.max, 4);
}

#[test]
fn a_snapshot_can_be_installed_at_the_index_before_the_first() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    storage.save(&entries(2..=8, 1, 0), None).unwrap();
    compact_through(&storage, 8);
    let (snapshot, body) = offer_of(8, 1, b"asked for");
    receive(&storage, &snapshot, &body).unwrap();
    let mut node = start(2, &storage);
    node.step(message(MessageType::MsgHeartbeat, 1, 2, 1)).unwrap();
    node.request_snapshot().unwrap();
    let mut sent = message(MessageType::MsgSnapshot, 1, 2, 1);
    sent.set_snapshot(snapshot);
    node.step(sent).unwrap();
    let ready = node.ready();
    assert!(!ready.snapshot().is_empty());
    storage.persist(&ready).unwrap();
    assert_eq!((storage.first_index(), storage.term(8)), (Ok(9), Ok(1)));
    assert_eq!(read_snapshot(&storage).unwrap(), Some((8, b"asked for".to_vec())));
}

#[test]
fn a_snapshot_that_raft_ignores_is_cleared_away() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=9, 1);
    let (snapshot, body) = offer_of(5, 1, b"needless");
    receive(&storage, &snapshot, &body).unwrap();
    let ready = sent_snapshot(&storage, &snapshot).ready();
    assert!(ready.snapshot().is_empty(), "the log has that entry");
    storage.persist(&ready).unwrap();
    storage.set_commit(6).unwrap();
    settle(&storage);
    assert_eq!((sim.files_ending("snap"), span(&storage)), (vec![], 2..=9));
}

#[test]
fn a_snapshot_message_without_its_body_is_an_error_and_not_an_empty_state() {
    let storage = SimFileSystem::new(0).found();
    append(&storage, 2..=4, 1);
    let (before, (described, _)) = (view(&storage), offer_of(9, 2, b"never sent"));
    let mut inline = described.clone();
    inline.data = b"a state sent in the message".as_slice().into();
    for snapshot in [described, inline] {
        assert!(!storage.has_snapshot(&snapshot));
        assert_err!(install(&storage, &snapshot), Error::SnapshotMissing { index: 9 });
        assert_eq!(view(&storage), before);
    }
}
