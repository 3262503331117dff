//! A store on a simulated disk beside its model: opening, closing, and crashing at every operation.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use raft::StorageError;
use raft_disk::fs::SECTOR;
use raft_disk::testing::{Failure, Fault, SimFileSystem};
use raft_disk::{Error, Options, Pending, Result, Store};

use super::dice::Dice;
use super::model::History;
use super::observe::observe;
use super::snapshots::{Draft, Parcel};
use super::{Plan, Tally};

pub const DIR: &str = "/srv/node/store";
pub const ARCHIVE: &str = "/srv/archive";

/// Groups, and a version of each one's history.
pub type Marks = Vec<(u64, usize)>;

pub struct World {
    pub dice: Dice,
    pub plan: Plan,
    pub tally: Tally,
    pub sim: SimFileSystem,
    options: Options,
    store: Option<Store>,
    /// Whether the store's creation has been acknowledged.
    exists: bool,
    pub histories: BTreeMap<u64, History>,
    pub pending: Vec<(Pending, Marks)>,
    pub draft: Option<Draft>,
    pub parcel: Option<Rc<Parcel>>,
    /// The group and first index of a read that went to the background.
    pub fetch: Option<(u64, u64)>,
    /// This process has been given a fault or a crash, so its calls may fail.
    is_faulty: bool,
    /// It has been given one that is more than a passing shortage, so the store may stop.
    may_stop: bool,
    is_cramped: bool,
    /// The disk as it was before each operation, not yet examined.
    forks: Arc<Mutex<Vec<SimFileSystem>>>,
    pub diary: Vec<String>,
}

impl World {
    pub fn new(mut dice: Dice, plan: Plan) -> Self {
        let mut world = World::on(SimFileSystem::new(dice.seed()), dice, plan);
        world.change_machine();
        world.open();
        world
    }

    fn on(sim: SimFileSystem, mut dice: Dice, plan: Plan) -> Self {
        let forks = Arc::<Mutex<Vec<_>>>::default();
        if plan.depth > 0 {
            let (disk, forks, seed) = (sim.clone(), forks.clone(), dice.seed());
            sim.set_hook(move |op, _| {
                if op.mutates() {
                    let fork = disk.fork(seed << 32 | disk.stats().operations);
                    forks.lock().unwrap().push(fork);
                }
            });
        }
        World {
            dice,
            plan,
            tally: Tally::default(),
            sim,
            options: Options::new(),
            store: None,
            exists: false,
            histories: BTreeMap::new(),
            pending: Vec::new(),
            draft: None,
            parcel: None,
            fetch: None,
            is_faulty: false,
            may_stop: false,
            is_cramped: false,
            forks,
            diary: Vec::new(),
        }
    }

    pub fn store(&self) -> Store {
        self.store.clone().expect("the store is open between steps")
    }

    pub fn options(&self, sim: &SimFileSystem) -> Options {
        self.options.clone().file_system(sim.process()).without_threads()
    }

    /// Draws another disk and other options. Only for a disk whose cache holds nothing.
    fn change_machine(&mut self) {
        let dice = &mut self.dice;
        let (sector, direct) = (dice.pick(&[512, 512, 512, 4096]), dice.one_in(2));
        self.sim.set_sector_size(sector).unwrap();
        self.sim.set_direct_io(direct);
        self.sim.set_allocate(dice.one_in(2));
        let segment_bytes = dice.pick(&[8, 64, 64, 64, 68, 100, 512]) << 10;
        self.options = Options::new()
            .segment_bytes(segment_bytes)
            .segment_entries(dice.pick(&[None, None, None, Some(1), Some(5), Some(12)]))
            .cache_bytes(dice.pick(&[0, 600, 8 << 10, 1 << 20]))
            .queue_bytes(dice.pick(&[0, 4 << 10, 1 << 20, 1 << 20]))
            .compress_log(dice.one_in(2))
            .compress_snapshots(dice.one_in(2))
            .snapshot_chunk_bytes(dice.pick(&[200, 4 << 10]))
            .snapshots_kept(dice.pick(&[1, 1, 2]));
        if dice.pick(&[false, true]) {
            self.options = self.options.clone().as_if_many_groups();
        }
        if dice.one_in(6) {
            self.options = self.options.clone().archive(ARCHIVE);
        }
        self.diary.push(format!("sector {sector}, direct {direct}, segment {segment_bytes}"));
    }

    /// Makes a sector of one copy unreadable. Only while both copies are whole and equal.
    fn spoil_a_state_copy(&mut self) {
        let path = format!("{DIR}/state.{}", self.dice.within(0..=1));
        let most = self.dice.pick(&[16 << 10, 128 << 10]);
        let offset = self.dice.within(0..=most - 1);
        self.diary.push(format!("{path} is unreadable at {offset}"));
        self.tally.unreadable += u64::from(self.sim.make_unreadable(path, offset).is_ok());
    }

    /// Has the files share their blocks with a copy, or makes an empty sector of the log unreadable.
    fn wear_the_disk(&mut self) {
        // A copy of a store that is only half created could not be given its second state file.
        if self.exists && self.dice.one_in(3) {
            self.diary.push("blocks are shared".into());
            return self.sim.share_blocks();
        }
        let mut files = self.sim.files();
        files
            .retain(|path| path.starts_with(DIR) && path.extension().is_some_and(|it| it == "log"));
        let Some(path) = files.get(self.dice.within(0..=files.len() as u64) as usize) else {
            return;
        };
        let bytes = self.sim.read(path).unwrap();
        let mut empty =
            (0..).step_by(SECTOR).zip(bytes.chunks(SECTOR)).filter(|it| it.1 == [0; SECTOR]);
        if let Some((offset, _)) = empty.nth(self.dice.pick(&[0, 0, 1, 3])) {
            self.diary.push(format!("{path:?} is unreadable at {offset}"));
            self.sim.make_unreadable(path, offset).unwrap();
            self.tally.unreadable += 1;
        }
    }

    /// Has a call fail soon, or the process die in one.
    pub fn inject_fault(&mut self) {
        use Failure::*;
        if !self.plan.faults {
            return;
        }
        let failures = [
            Io,
            NoSpace,
            ShortWrite,
            SyncLosesPages,
            SyncKeepsPagesClean,
            OutOfMemory,
            NoDescriptors,
        ];
        let (failure, skip) = (self.dice.pick(&failures), self.dice.within(0..=8));
        let failure = self.dice.pick(&[failure, failure, SyncKeepsPagesClean]);
        let fault = match self.dice.within(0..=5) {
            0 => None,
            1 => Some(Fault::new(failure).path(self.dice.pick(&[".log", "state", ".part"]))),
            _ => Some(Fault::new(failure).skip(if matches!(failure, Io | OutOfMemory) {
                4 * skip
            } else {
                skip
            })),
        };
        self.diary.push(format!("inject {fault:?}"));
        self.may_stop |= fault.is_none() || !matches!(failure, OutOfMemory | NoDescriptors);
        fault.map_or_else(|| self.sim.crash_after(skip), |fault| self.sim.inject(fault));
        self.is_faulty = true;
        self.tally.faults += 1;
    }

    /// Leaves the disk nearly full, or makes room again.
    pub fn change_capacity(&mut self) {
        self.is_cramped = self.plan.faults && !self.is_cramped;
        let most = self.dice.pick(&[0, 16 << 10, 300 << 10]);
        let capacity = self.sim.used_bytes() + self.dice.within(0..=most);
        self.sim.set_capacity(self.is_cramped.then_some(capacity));
    }

    /// Panics unless what was done to the disk explains `error`. Nothing excuses a report of damage.
    pub fn excuse(&mut self, error: &Error) {
        let is_explained = match root_cause(error) {
            _ if matches!(error, Error::Stopped { .. }) && !self.may_stop => false,
            Error::Io { .. } | Error::Exhausted { .. } => self.is_faulty,
            Error::NoSpace { .. } => self.is_faulty || self.is_cramped,
            _ => false,
        };
        assert!(is_explained, "unexpected: {error}");
        self.diary.push(format!("failed: {error}"));
    }

    /// Opens the store, and panics if it reads back as anything that the model does not admit.
    pub fn try_open(&mut self) -> Result<()> {
        let options = self.options(&self.sim);
        let store =
            if self.exists { options.open_store(DIR) } else { options.open_or_create_store(DIR) };
        let store = self.store.insert(store?).clone();
        self.examine_forks();
        self.exists = true;
        // A node acts on what it finds, so that counts as acknowledged from now on.
        let mut found = BTreeMap::new();
        for id in store.groups() {
            found.insert(id, Rc::new(observe(&store.group(id)?)?));
            assert!(self.histories.contains_key(&id), "group {id} is invented");
        }
        for (id, history) in &mut self.histories {
            let group = found.remove(id);
            if let Err(report) = history.admits(group.as_deref()) {
                panic!("group {id}: {report}");
            }
            *history = History::of(group);
        }
        Ok(())
    }

    /// Opens the store, as often as it takes, and checks it against the model.
    pub fn open(&mut self) {
        if !self.dice.is_spent() && self.dice.one_in(12) {
            self.inject_fault();
        }
        if let Err(error) = self.try_open() {
            assert!(self.is_faulty, "cannot open: {error}");
            self.excuse(&error);
            self.crash();
        }
        // Only a full disk keeps an index from being written.
        assert!(self.plan.faults || self.store().recovery().rescanned.is_empty());
    }

    fn drop_handles(&mut self) {
        self.tally.bytes_moved += self.store.as_ref().map_or(0, |store| store.stats().bytes_moved);
        (self.draft, self.store, self.fetch) = (None, None, None);
        self.pending.clear();
    }

    /// Closes the store, and tells whether nothing can have got in the way.
    pub fn close(&mut self) -> bool {
        self.drop_handles();
        self.examine_forks();
        let is_clean = !self.is_faulty && !self.is_cramped;
        if is_clean {
            let marks = self.submit_commits();
            self.acknowledge(&marks);
        }
        is_clean
    }

    pub fn reopen(&mut self) {
        let is_clean = self.close();
        let crashes = self.tally.crash_states;
        if is_clean && self.dice.one_in(3) {
            self.sim.power_cut();
            self.change_machine();
            self.spoil_a_state_copy();
        }
        self.open();
        if is_clean && !self.is_faulty && self.tally.crash_states == crashes {
            assert!(self.store().recovery().clean);
        }
    }

    fn end_process(&mut self, cuts_power: bool) {
        self.sim.kill();
        self.drop_handles();
        self.examine_forks();
        (self.is_faulty, self.may_stop) = (false, false);
        let style = cuts_power.then(|| self.sim.power_cut());
        self.diary.push(format!("crash, power cut {style:?}"));
        self.tally.crash_states += 1;
    }

    /// Kills the process or cuts the power, and recovers. Tells whether the power was cut.
    pub fn crash(&mut self) -> bool {
        let cuts_power = !self.dice.one_in(4);
        self.end_process(cuts_power);
        if cuts_power && self.dice.one_in(16) {
            self.change_machine();
        }
        if cuts_power && self.plan.faults && self.dice.one_in(8) {
            self.wear_the_disk();
        }
        self.open();
        cuts_power
    }

    /// The same model over a copy of the disk, with the store not yet opened.
    pub fn continued_on(&mut self, fork: SimFileSystem, depth: u32) -> World {
        let mut child =
            World::on(fork, Dice::seeded(self.dice.seed()), Plan { depth, ..self.plan });
        (child.options, child.exists) = (self.options.clone(), self.exists);
        (child.histories, child.parcel) = (self.histories.clone(), self.parcel.clone());
        child.is_cramped = self.is_cramped;
        child
    }

    /// Crashes the store at each operation since the last call, and checks what it recovers.
    pub fn examine_forks(&mut self) {
        let forks = std::mem::take(&mut *self.forks.lock().unwrap());
        for fork in forks {
            if !self.dice.one_in(self.plan.one_fork_in) {
                continue;
            }
            let depth = if self.dice.one_in(24) { self.plan.depth - 1 } else { 0 };
            let mut child = self.continued_on(fork, depth);
            child.live_after_crash();
            self.tally += child.tally;
        }
    }

    /// What a killed process left in the cache is put to the test by a later power cut.
    fn live_after_crash(&mut self) {
        if !self.crash() || self.dice.one_in(8) {
            if self.parcel.is_some() && self.dice.one_in(2) {
                self.perform(World::receive_snapshot);
            }
            for _ in 0..self.dice.pick(&[0, 0, 1, 2, 6]) {
                self.step();
            }
            self.end_process(true);
            self.open();
        }
    }

    /// Runs one step, and starts the store again if it cannot go on.
    pub fn perform(&mut self, step: fn(&mut World) -> Result<()>) {
        let outcome = step(self).and_then(|()| self.notice_completions());
        self.examine_forks();
        let Err(error) = outcome else { return };
        self.excuse(&error);
        match error {
            _ if self.sim.has_crashed() => _ = self.crash(),
            Error::Stopped { .. } if self.dice.one_in(2) => _ = self.crash(),
            Error::Stopped { .. } => self.reopen(),
            _ => {}
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.sim.clear_hook();
        self.sim.kill();
        if std::thread::panicking() {
            eprintln!("in a world where:\n  {}", self.diary.join("\n  "));
            // Its locks may be poisoned.
            std::mem::forget((self.store.take(), self.draft.take()));
        }
    }
}

/// The error behind a stopped store, or behind one that went through raft.
pub fn root_cause(error: &Error) -> &Error {
    let cause = match error {
        Error::Stopped { cause } => Some(&**cause),
        Error::Raft(raft::Error::Store(StorageError::Other(fault))) => {
            fault.source().and_then(|source| source.downcast_ref())
        }
        _ => None,
    };
    cause.map_or(error, root_cause)
}
