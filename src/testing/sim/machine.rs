//! Everything behind the one mutex: the disk, and the life of the process that uses it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io};

use fastrand::Rng;

use super::disk::Disk;
use super::fault::{self, Failure, Fault, Op};
use super::names::Name;
use crate::fs::Access;

pub type Hook = Arc<dyn Fn(Op, &Path) + Send + Sync>;

/// What the processes on a simulated disk have done since it was made or forked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimStats {
    /// Calls of every kind, failed ones too.
    pub calls: u64,
    /// The calls that [mutate](Op::mutates), failed ones too.
    pub operations: u64,
    /// File syncs that succeeded, durable writes included.
    pub syncs: u64,
    /// Directory syncs that succeeded.
    pub dir_syncs: u64,
    /// Bytes that reads returned.
    pub bytes_read: u64,
    /// Bytes written, synced or not.
    pub bytes_written: u64,
    /// Files open now. Directories do not count.
    pub open_handles: usize,
    /// The most files that were open at once.
    pub peak_open_handles: usize,
}

/// Why a call will not run to its end.
#[derive(Clone, Copy, PartialEq)]
pub enum Mishap {
    Crash,
    Fault(Failure),
}

impl From<Mishap> for io::Error {
    fn from(mishap: Mishap) -> Self {
        match mishap {
            Mishap::Crash => io::Error::other("the simulated process is dead"),
            Mishap::Fault(failure) => failure.error(),
        }
    }
}

pub struct OpenDir {
    /// Where the directory is now, unless it has been removed.
    pub name: Option<Name>,
    pub lock: Option<Access>,
}

pub struct Machine {
    pub disk: Disk,
    pub rng: Rng,
    pub stats: SimStats,
    pub hook: Option<Hook>,
    /// The number of the current process. The fields below end with it.
    pub process: u64,
    pub crashed: bool,
    pub crash_at: Option<u64>,
    pub faults: Vec<Fault>,
    pub descriptor_limit: Option<usize>,
    pub refuses_threads: bool,
    pub open_dirs: BTreeMap<u64, OpenDir>,
}

impl Machine {
    pub fn is_alive(&self, process: u64) -> bool {
        self.process == process && !self.crashed
    }

    pub fn kill(&mut self) {
        self.process += 1;
        self.crashed = false;
        self.crash_at = None;
        self.faults.clear();
        (self.descriptor_limit, self.refuses_threads) = (None, false);
        self.open_dirs.clear();
        self.disk.close_all();
        self.stats.open_handles = 0;
    }

    /// Notes a handle on a directory, and gives its key.
    pub fn hold(&mut self, dir: Name, lock: Option<Access>) -> u64 {
        let key = self.open_dirs.keys().next_back().map_or(0, |last| last + 1);
        self.open_dirs.insert(key, OpenDir { name: Some(dir), lock });
        key
    }

    /// Counts a call of the living process, and decides whether it runs to its end.
    pub fn admit(&mut self, op: Op, paths: &[&Path]) -> Result<(), Mishap> {
        self.stats.calls += 1;
        if op.mutates() {
            self.crashed = self.crash_at.is_some_and(|at| at <= self.stats.operations);
            self.stats.operations += 1;
        }
        if self.crashed {
            return Err(Mishap::Crash);
        }
        let open = self.stats.open_handles;
        if op.needs_descriptor() && self.descriptor_limit.is_some_and(|limit| open >= limit) {
            return Err(Mishap::Fault(Failure::NoDescriptors));
        }
        fault::strike(&mut self.faults, op, paths).map(Mishap::Fault).map_or(Ok(()), Err)
    }
}

#[derive(Clone)]
pub struct SharedMachine(Arc<Mutex<Machine>>);

impl SharedMachine {
    pub fn new(disk: Disk, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Machine {
            disk,
            rng: Rng::with_seed(seed),
            stats: SimStats::default(),
            hook: None,
            process: 0,
            crashed: false,
            crash_at: None,
            faults: Vec::new(),
            descriptor_limit: None,
            refuses_threads: false,
            open_dirs: BTreeMap::new(),
        })))
    }

    /// Ignores poison, because handles take the lock when a failing test drops them.
    pub fn lock(&self) -> MutexGuard<'_, Machine> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for SharedMachine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Machine").finish_non_exhaustive()
    }
}
