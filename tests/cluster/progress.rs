//! Stories in which a cluster must get somewhere: catching up, compacting, and going on when it is
//! short of something.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use raft::Storage;
use raft::eraftpb::MessageType;
use raft_disk::testing::{Failure, Fault, Op};
use raft_disk::{Error, Event, NodeOptions, Options, ProblemKind, Refusal, Standing};

use crate::sim::{ELECTION_TICKS, Setup, World};

const MIB: usize = 1 << 20;

/// One node, with no setting changed.
fn lone(durable: bool, ballast: usize) -> Setup {
    let (options, node_options) = (Options::new(), NodeOptions::new());
    Setup { servers: 1, founders: 1, durable, ballast, options, node_options, ..Setup::default() }
}

#[test]
fn by_default_a_node_that_is_cut_off_neither_leads_on_nor_disturbs_the_others() {
    let mut world = World::founded(Setup::default());
    let term = world.status(1).term;
    world.network.split(&[1]);
    world.rounds(10 * ELECTION_TICKS);
    assert_eq!((world.status(1).leader, world.status(1).term), (None, term));
}

#[test]
fn by_default_a_message_carries_many_entries_but_not_the_whole_log() {
    let mut world = World::founded(Setup { node_options: NodeOptions::new(), ..Setup::default() });
    world.crash(3, true);
    world.write_sized(1, 1000, 1000);
    let most = Rc::new(Cell::new(0));
    let seen = most.clone();
    world.network.filter = Some(Box::new(move |message| {
        seen.set(seen.get().max(message.entries.len()));
        true
    }));
    world.start(3);
    world.catch_up(3);
    assert!((200..300).contains(&most.get()), "{most:?}");
}

#[test]
fn a_restore_of_many_election_timeouts_is_needed_once() {
    for durable in [false, true] {
        let mut world = World::founded(Setup { durable, ..Setup::default() });
        world.write(1, 50);
        world.server(4).restore_ticks = 30 * ELECTION_TICKS;
        world.ask(1, |node| node.add_learner(4, "")).unwrap();
        for _ in 0..35 * ELECTION_TICKS {
            world.write(1, 1);
        }
        world.catch_up(4);
        assert_eq!(world.probe(4).restores, 1);
        world.run_until("the log is let go", 10, |world| world.first_index(1) > 300);
    }
}

#[test]
fn a_follower_that_is_behind_at_a_compaction_is_sent_the_log() {
    let node_options = NodeOptions::new().compact_after(2000, u64::MAX);
    let mut world = World::founded(Setup { node_options, ..Setup::default() });
    world.network.filter =
        Some(Box::new(|it| it.to != 3 || it.get_msg_type() != MessageType::MsgAppend));
    world.write(1, 2500);
    assert!(world.first_index(2) > 1000, "nobody compacted");
    world.network.filter = None;
    world.catch_up(3);
    assert_eq!(world.probe(3).restores, 0);
    world.run_until("the log is let go", 10, |world| world.first_index(1) > 1000);
}

#[test]
fn a_durable_machine_that_restarts_before_each_threshold_is_compacted() {
    let node_options = NodeOptions::new().compact_after(100, u64::MAX).keep_entries(10);
    let mut world = World::founded(Setup { node_options, ..lone(true, 0) });
    for _ in 0..10 {
        world.write(1, 60);
        world.rounds(2);
        world.crash(1, true);
        world.start(1);
    }
    assert!(world.first_index(1) > 450, "{}", world.first_index(1));
}

#[test]
fn large_entries_are_compacted() {
    let mut world = World::founded(lone(false, 0));
    (0..34).for_each(|_| world.write_sized(1, 1, 8 * MIB));
    assert!(world.storage(1).stats().live_bytes < 100 << 20);
}

#[test]
fn a_lone_node_runs_for_ever_on_a_volume_of_a_few_times_its_state() {
    for (state, volume, entry) in
        [(0, 16, 50_000), (0, 16, 3 * MIB), (4 * MIB, 16, 50_000), (10 * MIB, 32, 5000)]
    {
        let mut world = World::new(lone(false, state));
        world.server(1).disk.set_capacity(Some((volume * MIB) as u64));
        for round in 0..5 * volume / 3 {
            world.start(1);
            world.write_sized(1, 3 * MIB / entry, entry);
            if round % 7 == 6 {
                world.crash(1, true);
            }
        }
    }
}

#[test]
fn small_writes_one_at_a_time_do_not_fill_a_small_volume_for_good() {
    let mut world = World::new(lone(false, 0));
    world.server(1).disk.set_capacity(Some(16 << 20));
    world.start(1);
    (0..20_000).for_each(|_| world.write_sized(1, 1, 1000));
}

#[test]
fn a_log_that_outruns_its_snapshot_leaves_the_room_for_it() {
    let mut world = World::new(lone(false, 8 * MIB));
    world.server(1).disk.set_capacity(Some(32 << 20));
    world.start(1);
    world.write(1, 1);
    world.node(1).compact();
    world.rounds(2);
    world.server(1).holds_jobs = true;
    for _ in 0..100 {
        drop(world.propose(1, MIB / 4));
        world.round();
    }
    assert!(world.server(1).warnings.lock().contains(&ProblemKind::NoRoom.to_string()));
    world.server(1).holds_jobs = false;
    world.write_sized(1, 20, MIB);
}

#[test]
fn a_leader_that_is_out_of_space_hands_over_and_comes_back_when_there_is_room() {
    let mut world = World::founded(Setup::default());
    let disk = world.server(1).disk.clone();
    disk.set_capacity(Some(0));
    let lost = world.propose(1, MIB);
    let ticks =
        world.run_until("another leads", 100, |world| world.leader_of(0).is_some_and(|id| id != 1));
    assert!(ticks < ELECTION_TICKS, "{ticks}");
    assert!(matches!(world.outcome(lost), Ok(_) | Err(Error::OutcomeUnknown)));

    let (leader, before) = (world.leader_of(0).unwrap(), world.bytes_to(1));
    (0..100).for_each(|_| world.write_sized(leader, 1, 100_000));
    assert!(world.bytes_to(1) - before < MIB as u64, "it is sent what it cannot keep");
    assert!(world.status(leader).followers[0].is_full);
    assert!(world.problems(1).contains(&(ProblemKind::NoRoom, None)));
    disk.set_capacity(None);
    world.catch_up(1);
}

#[test]
fn a_passing_shortage_of_descriptors_costs_no_leadership() {
    let mut world = World::founded(Setup { node_options: NodeOptions::new(), ..Setup::default() });
    let term = world.status(1).term;
    world.network.split(&[3]);
    for round in 0..60 {
        if round == 30 {
            world.network.cuts.clear();
        }
        for id in 1..=2 {
            let op = if round % 2 == 0 { Op::Open } else { Op::Create };
            world.server(id).disk.inject(Fault::new(Failure::NoDescriptors).on(op));
        }
        world.write_sized(1, 1, 70_000);
    }
    world.catch_up(3);
    assert!(world.node(1).is_leader() && world.status(1).term == term);
}

#[test]
fn a_leader_that_is_removed_hands_over_and_is_told_when_it_may_stop() {
    for (founders, removed, asked) in [(2, 1, 1), (2, 1, 2), (2, 2, 1), (3, 1, 3), (4, 1, 1)] {
        let mut world = World::founded(Setup { founders, ..Setup::default() });
        // Nothing more leaves it from the poll in which it is told.
        let events = world.server(removed).events.clone();
        world.network.filter = Some(Box::new(move |message| {
            message.from != removed || !events.lock().contains(&(0, Event::Removed))
        }));
        let request = world.handle(asked).remove(removed);
        let ticks = world.run_until("it may stop", 100, |world| {
            world.server(removed).events.lock().contains(&(0, Event::Removed))
        });
        assert!(ticks < ELECTION_TICKS, "{ticks} to remove {removed} of {founders}");
        assert_eq!(world.status(removed).standing, Standing::Removed);
        assert!(world.leader_of(0).is_some_and(|leader| leader != removed));
        world.outcome(request).unwrap();

        world.ids().into_iter().for_each(|id| world.crash(id, true));
        (1..=founders).filter(|&id| id != removed).for_each(|id| world.start(id));
        world.write(3 - removed, 1);
    }
}

#[test]
fn a_leader_that_is_shut_down_hands_over_and_closes_its_store() {
    let mut world = World::founded(Setup::default());
    let (write, stop, late) =
        (world.propose(1, 100), world.handle(1).shutdown(), world.propose(1, 100));
    let ticks = world.run_until("it has stopped", 100, |world| world.running(1).is_none());
    assert!(ticks < ELECTION_TICKS / 2 && world.leader_of(0).is_some(), "{ticks}");
    assert!(write.wait().is_ok() && stop.wait().is_ok());
    assert!(matches!(late.wait(), Err(Error::Refused { reason: Refusal::Stopped, .. })));
    world.start(1);
    assert!(world.storage(1).recovery().clean);
}

#[test]
fn a_follower_that_asks_for_a_snapshot_of_an_uncommitted_entry_stops_no_commit() {
    for leader_changes in [false, true] {
        let mut world = World::founded(Setup::default());
        world.crash(3, true);
        world.network.filter = Some(Box::new(|it| {
            it.from != 2 || it.get_msg_type() != MessageType::MsgAppendResponse
        }));
        let write = world.propose(1, 100);
        world.rounds(2);
        assert!(world.storage(2).last_index().unwrap() > world.status(1).commit);
        world.ask(2, |node| node.request_snapshot()).unwrap();
        if leader_changes {
            world.crash(1, true);
            world.start(1);
        }
        world.network.filter = None;
        assert_eq!(world.outcome(write).is_ok(), !leader_changes);
        world.write(1, 1);
        assert!(leader_changes || world.probe(2).restores == 1);
    }
}

#[test]
fn a_bare_voter_that_has_campaigned_its_term_up_is_not_shut_out() {
    let mut world = World::founded(Setup::default());
    world.crash(3, true);
    let mut campaign = raft::eraftpb::Message { from: 3, to: 1, term: 50, ..Default::default() };
    campaign.set_msg_type(MessageType::MsgRequestVote);
    world.node(1).step(campaign).unwrap();
    world.write(1, 1);
    assert!(world.status(1).term > 50);
}

#[test]
fn a_view_that_fails_or_panics_is_reported_and_tried_again() {
    let spoilers: [fn() -> io::Result<()>; 2] =
        [|| Err(io::Error::other("spoiled")), || panic!("spoiled")];
    for (durable, spoil) in
        [false, true].into_iter().flat_map(|it| spoilers.map(|spoil| (it, spoil)))
    {
        let mut world = World::founded(Setup { durable, ..Setup::default() });
        world.probe(1).spoil_view = Some(spoil);
        world.ask(1, |node| node.add_learner(4, "")).unwrap();
        world.rounds(12 * ELECTION_TICKS);
        let problems = world.status(1).problems;
        assert!(
            problems
                .iter()
                .any(|it| it.kind == ProblemKind::SnapshotFailed && it.detail.contains("spoiled"))
        );
        assert!(world.server(1).warnings.lock().contains(&ProblemKind::SnapshotFailed.to_string()));
        assert!(durable || world.problems(1).contains(&(ProblemKind::SnapshotUnanswered, Some(4))));
        assert!(world.probe(1).freezes <= 5);

        world.probe(1).spoil_view = None;
        world.run_until("all is well", 200, |world| {
            world.probe(4).restores == 1 && world.problems(1).is_empty()
        });
    }
}

#[test]
fn a_machine_that_fails_stops_its_node_with_the_cause() {
    let mut world = World::founded(lone(false, 0));
    world.probe(1).refuses_entries = true;
    let write = world.propose(1, 100);
    assert!(matches!(world.node(1).drive(drop), Err(Error::Application(_))));
    assert!(matches!(write.wait(), Err(Error::OutcomeUnknown)));
    assert!(
        matches!(world.node(1).tick(), Err(Error::NodeFailed { cause }) if cause.contains("refuses"))
    );
    assert!(matches!(world.server(1).events.lock().last(), Some((0, Event::Failed(_)))));
}

#[test]
fn a_proposal_that_is_larger_than_the_volume_holds_up_no_other() {
    let mut world = World::new(lone(false, 0));
    world.server(1).disk.set_capacity(Some(16 << 20));
    world.start(1);
    world.write(1, 1);
    let (mut large, mut small) = (world.propose(1, 20 * MIB), world.propose(1, 0));
    world.rounds(2);
    assert!(matches!(small.try_take(), Some(Ok(_))));
    assert!(matches!(large.try_take(), Some(Err(Error::Refused { reason: Refusal::NoSpace, .. }))));
}
