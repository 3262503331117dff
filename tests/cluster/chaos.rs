//! Everything at once, by seed: a network that drops, repeats, reorders and partitions, power cuts
//! in the middle of any write, failing and full disks, joint membership changes and snapshots.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use raft::eraftpb::{ConfChangeTransition, ConfChangeType};
use raft_disk::testing::{Failure, Fault, Op};

use crate::world::World;

const STEPS: usize = 6000;

#[test]
fn a_cluster_keeps_its_invariants_under_chaos() {
    let number = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let seeds = number("CLUSTER_SEED")
        .map_or(0..number("CLUSTER_SEEDS").unwrap_or(24), |seed| seed..seed + 1);
    let mut totals = Totals::default();
    for seed in seeds.clone() {
        let outcome = catch_unwind(AssertUnwindSafe(|| run(seed, &mut totals)));
        assert!(outcome.is_ok(), "replay with CLUSTER_SEED={seed}");
    }
    println!("seeds {seeds:?}: {totals:?}");
    let Totals { commands, restarts, snapshots, joint_steps } = totals;
    assert!(
        seeds.count() == 1
            || [commands, restarts, snapshots, joint_steps].iter().all(|&count| count > 20)
    );
}

#[derive(Debug, Default)]
struct Totals {
    commands: u64,
    restarts: u64,
    snapshots: u64,
    joint_steps: u64,
}

fn run(seed: u64, totals: &mut Totals) {
    let mut world = World::new(seed, 5, seed % 3 == 2);
    world.options = world.options.clone().compress_snapshots(seed % 2 == 1);
    world.faulty = true;
    for id in world.ids() {
        world.host(id).disk.set_direct_io(seed % 4 < 2);
        world.start(id);
    }
    let mut cut_off = BTreeSet::new();
    for _ in 0..STEPS {
        step(&mut world, &mut cut_off, totals);
    }
    heal(&mut world);
    totals.commands += world.history.borrow().len() as u64;
    totals.snapshots += world.snapshots_delivered;
}

fn step(world: &mut World, cut_off: &mut BTreeSet<u64>, totals: &mut Totals) {
    let id = world.rng.u64(1..=5);
    match world.rng.u32(..1000) {
        0..400 => deliver_some(world, cut_off),
        400..550 => world.tick(id),
        550..800 => world.background(id),
        800..900 => world.propose(),
        900..940 => world.host(id).node.iter().for_each(|node| node.machine().flush()),
        940..970 if world.host(id).node.is_none() => {
            world.start(id);
            totals.restarts += 1;
        }
        970..976 => change_membership(world, totals),
        976..978 => world.crash(id, world.rng.clone().bool()),
        978..980 => world.hosts[&id].disk.crash_after(world.rng.u64(..20)),
        980 => {
            let failures = [Failure::Io, Failure::SyncLosesPages, Failure::SyncKeepsPagesClean];
            world.hosts[&id]
                .disk
                .inject(Fault::new(world.rng.choice(failures).unwrap()).on(Op::Sync));
        }
        981 => {
            let disk = &world.hosts[&id].disk;
            disk.set_capacity(world.rng.bool().then(|| disk.used_bytes()));
        }
        982..984 => *cut_off = (1..=5).filter(|_| world.rng.u8(..3) == 0).collect(),
        984..988 => cut_off.clear(),
        988 if world.rng.u8(..4) == 0 => {
            world.ids().into_iter().for_each(|id| world.crash(id, true))
        }
        989..992 => world.host(id).node.iter_mut().for_each(|node| node.compact()),
        _ => {}
    }
    if !has_crashed(world, id) {
        let blocking = world.rng.u8(..4) == 0;
        world.poll(id, blocking);
    }
}

/// A dead process reads nothing more. Raft would panic on the error.
fn has_crashed(world: &mut World, id: u64) -> bool {
    let has_crashed = world.hosts[&id].disk.has_crashed();
    if has_crashed {
        world.crash(id, true);
    }
    has_crashed
}

fn deliver_some(world: &mut World, cut_off: &BTreeSet<u64>) {
    for _ in 0..world.network.len().min(12) {
        let reach = if world.rng.u8(..8) == 0 { world.network.len() } else { 1 };
        let message = world.network.remove(world.rng.usize(..reach)).unwrap();
        match world.rng.u8(..40) {
            _ if cut_off.contains(&message.from) != cut_off.contains(&message.to) => continue,
            0 | 1 => continue,
            2 | 3 => world.network.push_back(message.clone()),
            _ => {}
        }
        if !has_crashed(world, message.to) {
            world.deliver(message);
        }
    }
}

/// Leaves a joint membership, or changes up to two nodes and keeps three voters.
fn change_membership(world: &mut World, totals: &mut Totals) {
    let Some(leader) = world.leader() else { return };
    let membership = world.membership(leader);
    if !membership.voters_outgoing.is_empty() {
        totals.joint_steps += 1;
        return world.change_membership(&[], |_| ());
    }
    let mut voters: BTreeSet<u64> = membership.voters.into_iter().collect();
    let mut changes = Vec::new();
    for id in world.rng.choose_multiple(1..=5, 2) {
        let kinds =
            [ConfChangeType::AddNode, ConfChangeType::AddLearnerNode, ConfChangeType::RemoveNode];
        let kind = if voters.len() > 3 || !voters.contains(&id) {
            world.rng.choice(kinds).unwrap()
        } else {
            continue;
        };
        _ = if kind == ConfChangeType::AddNode { voters.insert(id) } else { voters.remove(&id) };
        changes.push((kind, id));
    }
    let transitions = [ConfChangeTransition::Implicit, ConfChangeTransition::Explicit];
    let transition = world.rng.choice(transitions).unwrap();
    if !changes.is_empty() {
        world.change_membership(&changes, |change| change.set_transition(transition));
    }
}

/// With the faults gone, every member comes to hold all that any node ever applied.
fn heal(world: &mut World) {
    world.faulty = false;
    for id in world.ids() {
        world.crash(id, true);
        world.host(id).disk.set_capacity(None);
        world.start(id);
    }
    world.check_logs_match();
    let applied = world.history.borrow().len();
    world.run_until("all members have all commands", |world| {
        let Some(leader) = world.leader() else { return false };
        let membership = world.membership(leader);
        let history = world.history.borrow().clone();
        if history.len() == applied {
            world.propose();
            return false;
        }
        let mut members =
            membership.voters.iter().chain(&membership.learners).chain(&membership.voters_outgoing);
        members.all(|&id| world.node(id).machine().state.commands == history)
    });
    world.check_logs_match();
}
