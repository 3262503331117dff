//! Snapshots in transit.

use raft::eraftpb::{Message, MessageType};
use raft_disk::{Options, ProblemKind};

use crate::sim::{ELECTION_TICKS, Link, Setup, TICK, World};

const MIB: usize = 1 << 20;

/// Node 4 has just been added, and needs a snapshot of `ballast` bytes over `link`.
fn joining(durable: bool, ballast: usize, link: Link) -> World {
    let has_threads = durable && ballast > MIB;
    let mut world = World::founded(Setup { durable, ballast, has_threads, ..Setup::default() });
    world.write(1, 1);
    world.network.links.insert(4, link);
    world.ask(1, |node| node.add_learner(4, "")).unwrap();
    world
}

fn received(world: &World) -> u64 {
    world.status(4).transfers.first().map_or(0, |transfer| transfer.bytes)
}

/// A third of a MiB has arrived.
fn in_mid_transfer(durable: bool) -> World {
    let mut world = joining(durable, MIB, Link { bytes_per_tick: 30_000, ..Link::default() });
    world.run_until("a third has arrived", 100, |world| received(world) > 300_000);
    world
}

#[track_caller]
fn assert_sent_once(world: &World, ballast: usize) {
    let sent = world.bytes_to(4) as usize;
    assert!(sent < ballast / 100 * 105 + 100_000, "{sent} bytes for {ballast}");
}

#[test]
fn a_slow_or_distant_link_is_filled_once_and_causes_no_election() {
    for (bytes_per_tick, delay) in
        [(40_000, TICK / 100), (40_000, 2 * TICK), (200_000, TICK), (100_000, TICK / 3)]
    {
        let mut world = joining(false, 8 * MIB, Link { bytes_per_tick, delay, ..Link::default() });
        let (request, term) = (world.handle(1).add_voter(4, ""), world.status(1).term);
        let (ticks, least) = (world.catch_up(4), 8 * MIB as u64 / bytes_per_tick);
        assert!(ticks < least * 5 / 4 + 10 * delay / TICK, "{ticks} ticks for {least}");
        assert_sent_once(&world, 8 * MIB);
        world.outcome(request).unwrap();
        assert_eq!(world.status(1).term, term);
    }
}

#[test]
fn a_voter_that_the_quorum_needs_gets_its_snapshot_over_a_slow_link() {
    let mut world = World::founded(Setup { ballast: 8 * MIB, ..Setup::default() });
    world.crash(3, true);
    world.write(1, 10);
    world.node(1).compact();
    world.rounds(3 * ELECTION_TICKS);
    world.crash(2, true);
    world.network.links.insert(3, Link { bytes_per_tick: 40_000, ..Link::default() });
    world.start(3);
    let term = world.status(1).term;
    assert!(world.catch_up(3) < 260);
    assert_eq!((world.status(1).term, world.probe(3).restores), (term, 1));
}

#[test]
fn a_follower_with_no_room_is_not_flooded_and_gets_its_snapshot_once_it_has() {
    for durable in [false, true] {
        let mut world = joining(durable, 12 * MIB, Link::default());
        world.server(4).disk.set_capacity(Some(4 << 20));
        world.rounds(10 * ELECTION_TICKS);
        // The length of a snapshot that is streamed shows only as the disk fills.
        assert!(
            world.bytes_to(4) < if durable { 12 << 20 } else { 100_000 },
            "{}",
            world.bytes_to(4)
        );
        assert_eq!(world.probe(1).freezes, 1);
        assert_eq!(world.problems(4), [(ProblemKind::TransferFailed, Some(1))]);
        assert_eq!(world.problems(1), [(ProblemKind::FollowerFull, Some(4))]);
        assert!([1, 4].iter().all(|id| !world.servers[id].warnings.lock().is_empty()));

        world.server(4).disk.set_capacity(None);
        assert!(world.catch_up(4) < ELECTION_TICKS || durable);
    }
}

#[test]
fn a_transfer_stalls_on_a_broken_link_and_resumes_where_it_was() {
    let mut world = in_mid_transfer(false);
    world.network.split(&[4]);
    world.rounds(15 * ELECTION_TICKS);
    assert_eq!(world.status(1).transfers, []);
    assert_eq!(world.problems(1), [(ProblemKind::TransferFailed, Some(4))]);
    world.network.cuts.clear();
    world.catch_up(4);
    assert!(world.storage(4).stats().snapshot_bytes_received < MIB as u64 + 1000);
}

#[test]
fn a_transfer_resumes_after_the_receiver_restarts() {
    let mut world = in_mid_transfer(false);
    let before = received(&world);
    world.server(4).stop();
    world.start(4);
    world.catch_up(4);
    assert!(world.storage(4).stats().snapshot_bytes_received < MIB as u64 + 1000 - before);
}

#[test]
fn a_transfer_resumes_after_the_sender_restarts() {
    let mut world = in_mid_transfer(false);
    world.crash(1, true);
    world.start(1);
    // Only the old leader's campaigns are heard, so that the same snapshot is offered again.
    world.network.filter =
        Some(Box::new(|it| it.get_msg_type() != MessageType::MsgRequestPreVote || it.from == 1));
    world.catch_up(4);
    assert!(world.storage(4).stats().snapshot_bytes_received < MIB as u64 + 1000);
}

#[test]
fn a_live_transfer_needs_no_file_and_starts_over_if_its_view_is_lost() {
    let mut world = in_mid_transfer(true);
    world.crash(1, true);
    world.start(1);
    world.catch_up(4);
    assert!(world.storage(4).stats().snapshot_bytes_received > MIB as u64 + 200_000);
    assert!((1..=3).all(|id| world.storage(id).open_snapshot().unwrap().is_none()));
}

#[test]
fn a_live_snapshot_is_not_streamed_again_when_only_rafts_message_is_lost() {
    let mut world = in_mid_transfer(true);
    let mut is_first = true;
    let mut is_lost = move |it: &mut Message| {
        it.get_msg_type() == MessageType::MsgSnapshot && std::mem::take(&mut is_first)
    };
    world.network.filter = Some(Box::new(move |message| !is_lost(message)));
    world.catch_up(4);
    assert_sent_once(&world, MIB);
}

#[test]
fn a_view_that_is_slow_to_begin_is_not_a_stall() {
    let mut world = joining(true, 1000, Link { delay: 2 * TICK, ..Link::default() });
    world.server(1).holds_jobs = true;
    world.rounds(40 * ELECTION_TICKS);
    assert_eq!((world.status(1).transfers.len(), world.probe(1).freezes), (1, 1));
    world.server(1).holds_jobs = false;
    world.catch_up(4);
}

#[test]
fn a_leader_on_a_small_disk_gives_up_the_log_that_a_transfer_holds() {
    let mut world = in_mid_transfer(true);
    world.network.links.insert(4, Link { bytes_per_tick: 1000, ..Link::default() });
    world.server(1).disk.set_capacity(Some(4 << 20));
    (0..200).for_each(|_| world.write_sized(2, 1, 50_000));
    world.catch_up(1);
}

#[test]
fn a_transfer_survives_loss_repeats_garbling_and_reordering() {
    for (durable, chunk) in [(false, 300), (false, 50_000), (true, 20_000)] {
        let options = Options::new().snapshot_chunk_bytes(chunk);
        let mut world =
            World::founded(Setup { durable, options, ballast: MIB, ..Setup::default() });
        world.write(1, 1);
        world
            .network
            .links
            .insert(4, Link { loss: 0.2, repeats: 0.2, lateness: 0.1, ..Link::default() });
        let mut rng = fastrand::Rng::with_seed(5);
        world.network.filter = Some(Box::new(move |message| {
            let mut context = message.context.to_vec();
            if context.len() > 200 && rng.u8(..50) == 0 {
                context[160] ^= 1;
            }
            message.context = context.into();
            true
        }));
        world.ask(1, |node| node.add_learner(4, "")).unwrap();
        world.catch_up(4);
        assert_eq!((world.probe(4).restores, world.probe(1).freezes), (1, 1));
    }
}

#[test]
fn answers_with_wrong_offsets_do_not_stop_the_sender() {
    for seed in 0..24 {
        let options = Options::new().snapshot_chunk_bytes(if seed < 12 { 5000 } else { 100_000 });
        let mut world = World::founded(Setup { seed, options, ballast: MIB, ..Setup::default() });
        let link = Link { loss: 0.2, bytes_per_tick: 100_000, ..Link::default() };
        world.network.links.insert(4, link);
        let mut rng = fastrand::Rng::with_seed(seed);
        world.network.filter = Some(Box::new(move |message| {
            let Some(fields @ [4 | 5, ..]) = message.context.strip_prefix(b"raft-disk/1") else {
                return true;
            };
            // They are the kind, the snapshot, the verified end, the received end and the piece.
            let mut fields = Vec::from_iter(fields.split_inclusive(|byte| *byte < 0x80));
            let forged = [&[0][..], fields[2], fields[3]];
            (2..=3).for_each(|at| fields[at] = forged[rng.usize(..3)]);
            message.context = [b"raft-disk/1", &fields.concat()[..]].concat().into();
            true
        }));
        world.write(1, 1);
        world.ask(1, |node| node.add_learner(4, "")).unwrap();
        world.rounds(10 * ELECTION_TICKS);
        world.network.filter = None;
        world.catch_up(4);
    }
}
