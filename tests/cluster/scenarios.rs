//! Particular stories about joining, and about snapshots in transit.

use raft::Storage;
use raft::eraftpb::{ConfChangeType, Message, MessageType};
use raft_disk::{Error, NodeOptions};

use crate::world::{FOUNDERS, World};

fn founded(durable: bool, adjust: impl FnOnce(&mut World)) -> (World, u64) {
    let mut world = World::new(1, 4, durable);
    adjust(&mut world);
    world.ids().into_iter().for_each(|id| world.start(id));
    world.run_until("a leader", |world| world.leader().is_some());
    let leader = world.leader().unwrap();
    (world, leader)
}

fn write(world: &mut World, commands: usize) {
    let wanted = world.history.borrow().len() + commands;
    (0..commands).for_each(|_| world.propose());
    world.run_until("the writes are applied", |world| world.history.borrow().len() >= wanted);
}

fn add_learner(world: &mut World) {
    world.change_membership(&[(ConfChangeType::AddLearnerNode, 4)], |_| ());
}

fn wait_for_node_4(world: &mut World) {
    world.run_until("node 4 has caught up", |world| {
        let history = world.history.borrow().clone();
        world.node(4).machine().state.commands == history
    });
}

fn received(world: &mut World) -> u64 {
    world.node(4).transfers().first().map_or(0, |transfer| transfer.bytes)
}

fn is_packet(message: &Message) -> bool {
    message.get_msg_type() == MessageType::MsgSnapStatus
}

/// A cluster that is a third of the way through sending node 4 a snapshot of about 100 KB.
fn in_mid_transfer(durable: bool) -> (World, u64) {
    let (mut world, leader) = founded(durable, |_| ());
    write(&mut world, 1600);
    add_learner(&mut world);
    world.run_until("a third has arrived", |world| received(world) > 30_000);
    (world, leader)
}

fn snapshot_size(world: &mut World) -> u64 {
    let disk = &world.host(4).disk;
    let snapshot =
        disk.files().into_iter().find(|path| path.extension().is_some_and(|end| end == "snap"));
    disk.read(snapshot.unwrap()).unwrap().len() as u64
}

#[test]
fn an_empty_node_learns_the_true_membership_and_never_elects_itself() {
    let (mut world, _) = founded(false, |world| world.node_options = NodeOptions::new());
    write(&mut world, 5);
    world.change_membership(&[(ConfChangeType::AddNode, 4)], |_| ());
    wait_for_node_4(&mut world);
    let mut voters = world.membership(4).voters;
    voters.sort();
    assert_eq!(voters, [1, 2, 3, 4]);
    for _ in 0..200 {
        world.round(|message| message.from != 4 && message.to != 4);
        assert!(!world.node(4).is_leader());
    }
}

#[test]
fn a_slow_follower_under_heavy_writes_and_compaction_needs_no_second_snapshot() {
    for durable in [false, true] {
        let (mut world, leader) = in_mid_transfer(durable);
        let index = world.node(4).transfers()[0].index;
        let mut held = std::collections::VecDeque::new();
        while world.snapshots_delivered == 0 {
            (0..3).for_each(|_| world.propose());
            world.round(|message| {
                let is_slow = is_packet(message) && message.to == 4;
                held.extend(is_slow.then(|| message.clone()));
                !is_slow
            });
            held.drain(..held.len().min(16)).for_each(|message| world.deliver(message));
        }
        let bystander = FOUNDERS.into_iter().find(|&id| id != leader).unwrap();
        assert!(
            world.node(bystander).storage().first_index().unwrap() > index + 1,
            "nobody compacted"
        );
        wait_for_node_4(&mut world);
        assert_eq!(world.snapshots_delivered, 1);
        world.run_until("the log is let go", |world| {
            world.node(leader).storage().first_index().unwrap() > index + 1
        });
    }
}

#[test]
fn a_transfer_stalls_on_a_broken_link_and_resumes_where_it_was() {
    let (mut world, leader) = in_mid_transfer(false);
    for _ in 0..150 {
        world.round(|message| message.from != 4 && message.to != 4);
    }
    assert_eq!(world.node(leader).transfers(), []);
    let peer = world.node(leader).raw().raft.prs().get(4).unwrap().state;
    assert_eq!(peer, raft::ProgressState::Probe, "raft was not told");
    wait_for_node_4(&mut world);
    assert_eq!(world.node(4).storage().stats().snapshot_bytes_received, snapshot_size(&mut world));
}

#[test]
fn a_transfer_resumes_after_the_receiver_restarts() {
    let (mut world, _) = in_mid_transfer(false);
    let before = received(&mut world);
    world.host(4).node = None;
    world.start(4);
    wait_for_node_4(&mut world);
    assert_eq!(
        world.node(4).storage().stats().snapshot_bytes_received,
        snapshot_size(&mut world) - before
    );
}

#[test]
fn a_transfer_resumes_after_the_sender_restarts() {
    let (mut world, leader) = in_mid_transfer(false);
    world.crash(leader, true);
    world.network.clear();
    world.start(leader);
    // Only the old leader's campaigns are heard, so that the same snapshot is offered again.
    while world.leader().is_none() {
        world.round(|message| {
            message.get_msg_type() != MessageType::MsgRequestPreVote || message.from == leader
        });
    }
    wait_for_node_4(&mut world);
    assert_eq!(world.node(4).storage().stats().snapshot_bytes_received, snapshot_size(&mut world));
}

#[test]
fn a_live_transfer_needs_no_file_and_starts_over_if_its_view_is_lost() {
    let (mut world, leader) = in_mid_transfer(true);
    world.crash(leader, true);
    world.start(leader);
    wait_for_node_4(&mut world);
    assert!(world.node(4).storage().stats().snapshot_bytes_received > snapshot_size(&mut world));
    for id in FOUNDERS {
        assert!(world.node(id).storage().first_index().unwrap() > 1000);
        assert!(world.node(id).storage().open_snapshot().unwrap().is_none());
    }
}

#[test]
fn a_live_snapshot_is_not_streamed_again_when_only_rafts_message_is_lost() {
    for receiver_restarts in [false, true] {
        let (mut world, _) = in_mid_transfer(true);
        let mut is_lost = false;
        while !is_lost {
            world.round(|message| {
                is_lost |= message.get_msg_type() == MessageType::MsgSnapshot;
                !is_lost
            });
        }
        // A restart forgets the body too, and then only a new view will do.
        if receiver_restarts {
            world.crash(4, true);
            world.start(4);
        }
        wait_for_node_4(&mut world);
        let received = world.node(4).storage().stats().snapshot_bytes_received;
        assert_eq!(received, snapshot_size(&mut world));
    }
}

#[test]
fn a_view_that_is_slow_to_begin_is_not_a_stall() {
    let (mut world, leader) = founded(true, |_| ());
    write(&mut world, 100);
    add_learner(&mut world);
    for _ in 0..400 {
        for id in world.ids() {
            world.tick(id);
            world.poll(id, true);
        }
        std::mem::take(&mut world.network).into_iter().for_each(|message| world.deliver(message));
    }
    assert_eq!(world.node(leader).storage().stats().snapshots_in_progress, 1);
    assert_eq!(world.node(leader).transfers().len(), 1);
    wait_for_node_4(&mut world);
}

#[test]
fn a_leader_on_a_full_disk_gives_up_the_log_that_a_transfer_holds() {
    let (mut world, leader) = in_mid_transfer(true);
    let is_slow = |message: &Message| !is_packet(message) || message.context.len() < 100;
    let disk = world.host(leader).disk.clone();
    disk.set_capacity(Some(disk.used_bytes() + (32 << 10)));
    world.faulty = true;
    for _ in 0..80 {
        (0..30).for_each(|_| world.propose());
        world.round(is_slow);
    }
    assert!(world.node(leader).raw_mut().is_ok(), "it is stuck on its own pin");
    assert!(world.node(leader).applied() > 3600);
}

#[test]
fn a_node_does_not_start_under_another_id_than_its_stores() {
    let dir = tempfile::tempdir().unwrap();
    let storage = raft_disk::Options::new().identity(1, 4).create(&dir).unwrap();
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    let started = raft_disk::Node::new(
        storage,
        &raft::Config::new(1),
        crate::kv::KeyValues::default(),
        &logger,
    );
    assert!(matches!(started, Err(Error::WrongIdentity { .. })));
}

#[test]
fn a_transfer_survives_loss_repeats_garbling_and_reordering() {
    let (mut world, _) = in_mid_transfer(false);
    let mut rng = fastrand::Rng::with_seed(5);
    while world.snapshots_delivered == 0 {
        let mut packets = Vec::new();
        world.round(|message| {
            packets.extend(
                std::iter::repeat_n(message, if is_packet(message) { rng.usize(..3) } else { 0 })
                    .cloned(),
            );
            !is_packet(message)
        });
        rng.shuffle(&mut packets);
        for mut packet in packets {
            let mut context = packet.context.to_vec();
            if context.len() > 100 && rng.u8(..10) == 0 {
                context[60] ^= 1;
            }
            packet.context = context.into_iter().collect();
            world.deliver(packet);
        }
    }
    wait_for_node_4(&mut world);
    assert_eq!(world.node(4).storage().stats().snapshot_bytes_received, snapshot_size(&mut world));
}

#[test]
fn a_node_on_a_full_disk_takes_no_input_and_goes_on_when_there_is_room() {
    let (mut world, leader) = founded(false, |world| world.faulty = true);
    let follower = FOUNDERS.into_iter().find(|&id| id != leader).unwrap();
    let disk = world.host(follower).disk.clone();
    disk.set_capacity(Some(disk.used_bytes()));
    write(&mut world, 2000);
    assert!(matches!(world.node(follower).raw_mut().err(), Some(Error::NoSpace { .. })));
    disk.set_capacity(None);
    world.run_until("it has caught up", |world| {
        world.node(follower).machine().state.commands.len() == 2000
    });
}
