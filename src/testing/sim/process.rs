//! The disk as one process sees it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::MutexGuard;

use super::directory::SimDirectory;
use super::errno;
use super::fault::Op;
use super::machine::{Machine, Mishap, SharedMachine};
use super::names::name;
use crate::fs::{Directory, FileSystem};

/// The [`FileSystem`] of one simulated process, from
/// [`SimFileSystem::process`](super::SimFileSystem::process).
///
/// Once the process is dead, every call on it and on its files fails and changes nothing.
#[derive(Clone, Debug)]
pub struct SimProcess {
    machine: SharedMachine,
    number: u64,
}

impl SimProcess {
    pub(super) fn current(machine: &SharedMachine) -> Self {
        Self { machine: machine.clone(), number: machine.lock().process }
    }

    /// The machine, as long as this process lives.
    pub(super) fn machine(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.machine.lock();
        if machine.is_alive(self.number) { Ok(machine) } else { Err(Mishap::Crash.into()) }
    }

    /// Runs the hook, outside the mutex. The process may die meanwhile.
    pub(super) fn announce(&self, op: Op, path: &Path) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.machine()?;
        let Some(hook) = machine.hook.clone() else { return Ok(machine) };
        drop(machine);
        hook(op, path);
        drop(hook);
        self.machine()
    }

    /// Begins a call that either happens whole or not at all.
    pub(super) fn begin(&self, op: Op, paths: &[&Path]) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.announce(op, paths[0])?;
        machine.admit(op, paths)?;
        Ok(machine)
    }
}

impl FileSystem for SimProcess {
    fn open_dir(&self, path: &Path) -> io::Result<Box<dyn Directory>> {
        let dir = name(path);
        let mut machine = self.begin(Op::Open, &[&dir])?;
        machine.disk.names().dir(&dir)?;
        Ok(Box::new(SimDirectory::new(self.clone(), machine.hold(dir, None))))
    }

    fn absolute(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(name(path).to_path_buf())
    }

    fn random(&self) -> u64 {
        // A dead process draws from elsewhere, or its lingering threads would disturb a replay.
        self.machine().map_or_else(|_| fastrand::u64(..), |mut machine| machine.rng.u64(..))
    }

    fn admit_thread(&self) -> io::Result<()> {
        if self.machine.lock().refuses_threads { Err(errno::WouldBlock.into()) } else { Ok(()) }
    }
}
