//! A random workload of every operation, checked against a model, on a disk that crashes and fails.
//!
//! The fuzzer includes this folder by path. It needs `fastrand`, `raft` and `slog`.

mod dice;
mod model;
mod observe;
mod reads;
mod snapshots;
pub mod world;
mod writes;

pub use dice::Dice;
use raft_disk::Result;
use world::World;

/// How hard a run is on the store.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub steps: u64,
    /// Whether the workload's own process is killed and loses power.
    pub crashes: bool,
    /// Whether calls fail and the disk fills up.
    pub faults: bool,
    /// 1 crashes a copy of the disk at each operation, and 2 again during some of those recoveries.
    pub depth: u32,
    /// Above 1, only a sample of those copies is examined.
    pub one_fork_in: u64,
}

impl Plan {
    pub const CALM: Plan =
        Plan { steps: 150, crashes: false, faults: false, depth: 0, one_fork_in: 1 };
    pub const CRASHES: Plan = Plan { crashes: true, depth: 2, ..Plan::CALM };
    pub const FAULTS: Plan = Plan { faults: true, ..Plan::CRASHES };
}

/// What a run has done, to show that it reaches what it is meant to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Kills and power cuts that the store was opened after.
    pub crash_states: u64,
    pub faults: u64,
    /// Sectors that were made unreadable, beside those that power cuts have spoiled.
    pub unreadable: u64,
    pub bytes_moved: u64,
    pub installs: u64,
    pub resumes: u64,
    pub fetches: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Tally) {
        self.crash_states += other.crash_states;
        self.faults += other.faults;
        self.unreadable += other.unreadable;
        self.bytes_moved += other.bytes_moved;
        self.installs += other.installs;
        self.resumes += other.resumes;
        self.fetches += other.fetches;
    }
}

type Step = fn(&mut World) -> Result<()>;

/// Each step, with how often it is drawn.
const STEPS: [(u64, &str, Step); 21] = [
    (56, "save", World::save),
    (26, "submit a save", World::submit_save),
    (4, "wait", World::wait),
    (16, "batch", World::batch),
    (6, "set the commit", World::set_commit),
    (4, "sync", World::sync),
    (5, "set a membership", World::set_membership),
    (5, "set the metadata", World::set_metadata),
    (20, "compact", World::compact),
    (3, "leave stragglers", World::leave_stragglers),
    (7, "create a snapshot", World::create_snapshot),
    (7, "receive a snapshot", World::receive_snapshot),
    (2, "remove a group", World::remove_group),
    (34, "run the background", World::run_background),
    (24, "read", World::read),
    (3, "compare", World::compare),
    (6, "misuse", World::misuse),
    (4, "reopen", |world| world.disturb(true, World::reopen)),
    (3, "crash", |world| world.disturb(world.plan.crashes, World::crash)),
    (8, "inject a fault", |world| world.disturb(world.plan.faults, World::inject_fault)),
    (2, "fill or free the disk", |world| world.disturb(world.plan.faults, World::change_capacity)),
];

impl World {
    fn disturb<T>(&mut self, is_planned: bool, act: fn(&mut World) -> T) -> Result<()> {
        is_planned.then(|| act(self));
        Ok(())
    }

    fn step(&mut self) {
        let mut draw = self.dice.within(0..=STEPS.iter().map(|step| step.0).sum::<u64>() - 1);
        for (weight, name, step) in STEPS {
            if draw < weight {
                self.diary.push(name.into());
                return self.perform(step);
            }
            draw -= weight;
        }
    }
}

/// Panics if the store ever differs from the model. It is left open.
pub fn run(dice: Dice, plan: Plan) -> World {
    let mut world = World::new(dice, plan);
    for _ in 0..plan.steps {
        if !world.dice.is_spent() {
            world.step();
        }
    }
    world.reopen();
    world
}

/// Lets a fuzzer make the choices.
pub fn run_bytes(data: &[u8]) {
    let plan = Plan { steps: 400, one_fork_in: 32, ..Plan::FAULTS };
    run(Dice::Bytes(Vec::from(data).into_iter()), plan);
}
