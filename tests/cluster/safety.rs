//! Stories that must end with one history. The machines and the network check that throughout.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use raft::eraftpb::{ConfChange, ConfChangeType, Message, MessageType};
use raft_disk::{Error, NodeOptions, Options, ProblemKind, Standing};

use crate::sim::{ELECTION_TICKS, Setup, World};

fn uncompacted() -> Setup {
    Setup { node_options: NodeOptions::new(), ..Setup::default() }
}

#[test]
fn a_founder_that_comes_back_empty_as_a_learner_is_sent_no_snapshot_of_its_former_life() {
    let mut world = World::founded(Setup { founders: 1, ..uncompacted() });
    world.write(1, 5);
    world.ask(1, |node| node.add_voter(2, "")).unwrap();
    world.ask(1, |node| node.add_voter(3, "")).unwrap();
    world.ask(2, |node| node.remove(1)).unwrap();
    world.run_until("it may stop", 100, |world| world.status(1).standing == Standing::Removed);
    world.wipe(1, false);
    world.start(1);

    world.ask(2, |node| node.add_learner(1, "")).unwrap();
    world.run_until("it has a snapshot", 100, |world| world.probe(1).restores == 1);
    world.network.split(&[1]);
    assert_eq!(world.status(1).membership, (vec![2, 3], vec![1]).into());
    world.assert_never_leads(&[1]);
    assert_eq!(world.probe(1).changes, [], "it was told of its former removal");
}

#[test]
fn a_group_that_is_created_again_does_not_vote_for_a_member_that_was_cut_off() {
    for founds in [false, true] {
        let mut world = World::founded(Setup { hosts: true, ..uncompacted() });
        world.lead(3);
        world.network.split(&[1]);
        world.ask(3, |node| node.add_voter(4, "")).unwrap();
        world.ask(3, |node| node.remove(2)).unwrap();
        world.write(3, 3);

        let host = world.host(2).handle().clone();
        world.outcome(host.remove_group(0)).unwrap();
        world.reset_machine(2, 0);
        let created = if founds { host.found_group(0, (1..=3, [])) } else { host.join_group(0) };
        world.outcome(created).unwrap();
        world.network.split(&[1, 2]);
        world.assert_never_leads(&[1, 2]);
        world.write(3, 3);
    }
}

#[test]
fn a_new_replica_may_have_another_id_than_its_stores_but_keeps_it() {
    let dir = tempfile::tempdir().unwrap();
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    let storage = Options::new().identity(1, 4).create(&dir).unwrap();
    let start = |storage, id| {
        let mut driver = raft_disk::Driver::new(storage, &raft::Config::new(id), &logger)?;
        driver.drive(drop).map(drop)
    };
    assert!(matches!(start(storage.clone(), 1), Err(Error::WrongIdentity { .. })));
    let shard = storage.store().create_group(7).unwrap();
    start(shard.clone(), 9).unwrap();
    assert!(matches!(start(shard, 4), Err(Error::WrongIdentity { .. })));
}

#[test]
fn a_voter_that_comes_back_on_an_empty_disk_elects_nobody() {
    for case in 0..8 {
        let [founds, hears_leader, lags_from_founding] = [1, 2, 4].map(|bit| case & bit != 0);
        let mut world = World::new(uncompacted());
        // Node 2 then takes part in the founding, and never learns its outcome.
        let passes = move |it: &mut Message| {
            !(lags_from_founding && it.to == 2 && it.deprecated_priority >> 8 & 0xffff_ffff != 0)
        };
        world.network.filter = Some(Box::new(passes));
        (1..=3).for_each(|id| world.start(id));
        world.lead(1);
        assert_eq!(world.status(2).standing == Standing::Founding, lags_from_founding);
        world.network.split(&[2]);
        world.write(1, 5);

        world.wipe(3, founds);
        world.start(3);
        if hears_leader {
            world.rounds(3);
            assert_eq!(world.status(3).standing, Standing::Unrecognised);
            assert_eq!(world.problems(1), [(ProblemKind::LostDisk, Some(3))]);
        }
        world.crash(1, true);
        (world.network.cuts, world.network.filter) = Default::default();
        world.assert_never_leads(&[2, 3]);

        world.start(1);
        world.write(2, 1);
        world.ask(2, |node| node.add_voter(3, "")).unwrap();
        world.catch_up(3);
        world.crash(1, true);
        world.rounds(5 * ELECTION_TICKS);
        world.write(3, 1);
    }
}

#[test]
fn a_voter_that_is_put_back_from_a_copy_notices_and_does_not_vote() {
    let mut world = World::founded(uncompacted());
    world.write(1, 3);
    let copy = world.server(3).disk.fork(0);
    world.network.split(&[2]);
    world.write(1, 5);
    world.crash(3, true);
    copy.power_cut();
    world.server(3).disk = copy;
    world.start(3);
    world.rounds(3);
    assert_eq!(world.status(3).standing, Standing::Unrecognised);

    world.crash(1, true);
    world.crash(3, true);
    world.start(3);
    world.network.cuts.clear();
    world.assert_never_leads(&[2, 3]);
}

#[test]
fn a_cluster_is_founded_by_all_its_voters_and_says_who_is_missing() {
    let mut world = World::new(Setup::default());
    (1..=2).for_each(|id| world.start(id));
    world.assert_never_leads(&[1, 2]);
    assert_eq!(world.problems(1), [(ProblemKind::AwaitingFounder, Some(3))]);
    world.start(3);
    world.write(2, 1);
    assert_eq!(world.problems(1), []);
}

/// Holds back the messages that `is_held` picks.
fn hold(
    world: &mut World,
    is_held: impl Fn(&Message) -> bool + 'static,
) -> Rc<RefCell<Vec<Message>>> {
    let held = Rc::new(RefCell::new(Vec::new()));
    let kept = held.clone();
    world.network.filter = Some(Box::new(move |message| {
        kept.borrow_mut().extend(is_held(message).then(|| message.clone()));
        true
    }));
    held
}

#[test]
fn a_late_answer_to_an_earlier_read_does_not_let_a_deposed_leader_serve_one() {
    let mut world = World::founded(Setup::default());
    let kinds = [MessageType::MsgHeartbeatResponse, MessageType::MsgReadIndex];
    let seen = hold(&mut world, move |it| it.to == 1 && kinds.contains(&it.get_msg_type()));
    for id in 1..=3 {
        world.ask(id, |node| node.read(|machine| machine.get(0))).unwrap();
    }
    world.network.split(&[1]);
    world.server(1).stalled_until = u64::MAX;
    world.rounds(4 * ELECTION_TICKS);
    world.write(2, 1);

    world.server(1).stalled_until = 0;
    let mut read = world.handle(1).read(|machine| machine.get(0));
    for _ in 0..2 {
        world.poll(1, true);
        seen.borrow().iter().for_each(|late| world.node(1).step(late.clone()).unwrap());
    }
    world.poll(1, true);
    assert!(world.node(1).is_leader() && read.try_take().is_none());
}

#[test]
fn a_leader_that_has_missed_ticks_has_no_lease() {
    let usual = Setup::default();
    let config = raft::Config {
        read_only_option: raft::ReadOnlyOption::LeaseBased,
        check_quorum: true,
        ..usual.config.clone()
    };
    let mut world = World::founded(Setup { config, ..usual });
    world.server(1).stalled_until = u64::MAX;
    world.network.split(&[1]);
    world.rounds(4 * ELECTION_TICKS);
    world.write(2, 1);
    world.server(1).stalled_until = 0;
    assert!(matches!(
        world.ask(1, |node| node.read(|machine| machine.get(0))),
        Err(Error::Refused { .. })
    ));
}

#[test]
fn a_message_for_another_node_or_from_another_cluster_changes_nothing() {
    let mut world = World::founded(Setup::default());
    let before = world.status(2).term;
    let mut stray = Message { from: 1, to: 99, term: 50, ..Default::default() };
    stray.set_msg_type(MessageType::MsgHeartbeat);
    assert!(matches!(world.node(2).step(stray), Err(Error::BadMessage { from: 1, .. })));

    // An empty node can tell only by its identity, and a member also by the founding.
    for (cluster, victim) in [(2, 4), (1, 2)] {
        let mut other = World::founded(Setup { seed: 9, cluster, ..Setup::default() });
        [2, 3, 1].into_iter().for_each(|id| other.lead(id));
        let heard = hold(&mut other, move |message| message.to == victim);
        other.ask(1, |node| node.add_learner(4, "")).unwrap();
        other.rounds(2);
        assert!(!heard.borrow().is_empty());
        for message in heard.take() {
            assert!(matches!(world.node(victim).step(message), Err(Error::BadMessage { .. })));
        }
        assert_eq!(world.problems(victim), [(ProblemKind::ForeignMessage, None)]);
    }
    assert_eq!((world.status(2).term, world.status(4).term), (before, 0));
}

#[test]
fn the_machine_is_given_the_context_of_a_membership_change() {
    let mut world = World::founded(Setup::default());
    let mut change = ConfChange { node_id: 4, ..Default::default() };
    change.set_change_type(ConfChangeType::AddNode);
    world.ask(2, |node| node.propose_conf_change(b"10.0.0.4".to_vec(), change)).unwrap();
    world.rounds(2);
    for id in 1..=3 {
        let contexts = Vec::from_iter(world.probe(id).changes.iter().map(|it| it.context.to_vec()));
        assert_eq!(contexts, [b"10.0.0.4"; 2], "as a learner, and as a voter");
    }
}

#[test]
fn a_node_that_is_added_again_on_its_old_disk_is_not_told_to_stop() {
    let mut world = World::founded(uncompacted());
    world.network.split(&[3]);
    world.ask(1, |node| node.remove(3)).unwrap();
    world.ask(1, |node| node.add_learner(3, "")).unwrap();
    world.network.cuts.clear();
    world.write(1, 1);
    world.catch_up(3);
    world.rounds(5 * ELECTION_TICKS);
    assert_eq!(world.status(3).standing, Standing::Learner);
    assert!(!world.server(3).events.lock().contains(&(0, raft_disk::Event::Removed)));
}

#[test]
fn nothing_is_applied_before_it_is_durable_here() {
    let mut world = World::founded(Setup { durable: true, ..Setup::default() });
    let committed = Rc::new(Cell::new(0));
    let (seen, _request) = (committed.clone(), world.propose(1, 100));
    world.network.filter = Some(Box::new(move |message| {
        seen.set(seen.get().max(message.commit));
        true
    }));
    // The followers write, and the leader's own write stays in flight.
    let before = world.status(1).applied;
    while committed.get() <= before {
        world.now += 100;
        world.deliver();
        (1..=3).for_each(|id| _ = world.poll(id, id != 1));
    }
    assert_eq!(world.status(1).applied, before);
}
