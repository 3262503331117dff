//! The disk as one process sees it.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::MutexGuard;

use rustix::io::Errno;

use super::fault::Op;
use super::file::SimFile;
use super::machine::{Machine, Mishap, SharedMachine};
use super::names::{Name, name};
use crate::fs::{Access, File, FileSystem, Lock, Mode};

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
    fn begin(&self, op: Op, path: &Path) -> io::Result<(MutexGuard<'_, Machine>, Name)> {
        let name = name(path);
        let mut machine = self.announce(op, &name)?;
        machine.admit(op, &[&name])?;
        Ok((machine, name))
    }
}

impl FileSystem for SimProcess {
    fn create(&self, path: &Path) -> io::Result<()> {
        let (mut machine, name) = self.begin(Op::Create, path)?;
        machine.disk.check_creation(&name)?;
        machine.disk.add_file(&name);
        Ok(())
    }

    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn File>> {
        let (mut machine, name) = self.begin(Op::Open, path)?;
        let id = machine.disk.names().file(&name)?;
        Ok(Box::new(SimFile::open(self.clone(), &mut machine, id, mode)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (from, to) = (name(from), name(to));
        let mut machine = self.announce(Op::Rename, &from)?;
        machine.admit(Op::Rename, &[&from, &to])?;
        machine.disk.rename(&from, &to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        let (mut machine, name) = self.begin(Op::Remove, path)?;
        machine.disk.remove(&name)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        let (mut machine, name) = self.begin(Op::CreateDir, path)?;
        machine.disk.check_creation(&name)?;
        machine.disk.add_dir(&name);
        Ok(())
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        let (mut machine, dir) = self.begin(Op::List, dir)?;
        let mut names = machine.disk.names().list(&dir)?;
        // The trait promises no order, so nobody should get to rely on one.
        machine.rng.shuffle(&mut names);
        Ok(names)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        let (mut machine, dir) = self.begin(Op::SyncDir, dir)?;
        machine.disk.sync_dir(&dir)?;
        machine.stats.dir_syncs += 1;
        Ok(())
    }

    fn lock(&self, dir: &Path, access: Access) -> io::Result<Lock> {
        let (mut machine, dir) = self.begin(Op::Lock, dir)?;
        machine.disk.names().node(&dir)?;
        let (held, holders) = machine.locks.entry(dir.clone()).or_insert((access, 0));
        if *holders > 0 && [*held, access].contains(&Access::Exclusive) {
            return Err(Errno::WOULDBLOCK.into());
        }
        *held = access;
        *holders += 1;
        Ok(Box::new(SimLock { process: self.clone(), dir }))
    }

    fn random(&self) -> u64 {
        // A dead process draws from elsewhere, or its lingering threads would disturb a replay.
        self.machine().map_or_else(|_| fastrand::u64(..), |mut machine| machine.rng.u64(..))
    }
}

#[derive(Debug)]
struct SimLock {
    process: SimProcess,
    dir: Name,
}

impl Drop for SimLock {
    fn drop(&mut self) {
        if let Ok(mut machine) = self.process.machine() {
            machine.locks.entry(self.dir.clone()).and_modify(|(_, holders)| *holders -= 1);
        }
    }
}
