//! An open directory of a simulated process.

use std::any::Any;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::MutexGuard;

use super::errno;
use super::fault::Op;
use super::file::SimFile;
use super::machine::Machine;
use super::names::{self, Name, Node};
use super::process::SimProcess;
use crate::fs::{Access, Directory, File, FileSystem, Lock, Metadata, Mode, Owner};

/// A handle, which also serves as a lock.
#[derive(Debug)]
pub struct SimDirectory {
    process: SimProcess,
    /// Its key in [`Machine::open_dirs`].
    number: u64,
}

impl SimDirectory {
    pub fn new(process: SimProcess, number: u64) -> Self {
        SimDirectory { process, number }
    }

    /// Where a name in the directory is now.
    fn path_of(&self, name: impl AsRef<Path>) -> io::Result<Name> {
        let dir = self.process.machine()?.open_dirs[&self.number].name.clone();
        Ok(names::name(&dir.ok_or(errno::NotFound)?.join(name)))
    }

    fn begin(&self, op: Op, name: impl AsRef<Path>) -> io::Result<(MutexGuard<'_, Machine>, Name)> {
        let path = self.path_of(name)?;
        Ok((self.process.begin(op, &[&path])?, path))
    }

    fn begin_with_target(
        &self,
        op: Op,
        from: &str,
        (to_dir, to): (&dyn Directory, &str),
    ) -> io::Result<(MutexGuard<'_, Machine>, Name, Name)> {
        let to_dir: &Self = (to_dir as &dyn Any).downcast_ref().ok_or(errno::CrossesDevices)?;
        let (from, to) = (self.path_of(from)?, to_dir.path_of(to)?);
        let machine = self.process.begin(op, &[&from, &to])?;
        if machine.disk.separates_directories && from.parent() != to.parent() {
            return Err(errno::CrossesDevices.into());
        }
        Ok((machine, from, to))
    }
}

impl Directory for SimDirectory {
    fn create(&self, name: &str, _: Option<Owner>) -> io::Result<()> {
        let (mut machine, name) = self.begin(Op::Create, name)?;
        machine.disk.check_creation(&name)?;
        machine.disk.add_file(&name);
        Ok(())
    }

    fn create_dir(&self, name: &Path, _: Option<Owner>) -> io::Result<()> {
        let (mut machine, name) = self.begin(Op::CreateDir, name)?;
        machine.disk.check_creation(&name)?;
        machine.disk.add_dir(&name);
        Ok(())
    }

    fn open(&self, name: &str, mode: Mode) -> io::Result<Box<dyn File>> {
        let (mut machine, name) = self.begin(Op::Open, name)?;
        let id = machine.disk.names().file(&name)?;
        Ok(Box::new(SimFile::open(self.process.clone(), &mut machine, id, mode)))
    }

    fn open_dir(&self, name: &Path) -> io::Result<Box<dyn Directory>> {
        self.process.open_dir(&self.path_of(name)?)
    }

    fn metadata(&self, name: &str) -> io::Result<Metadata> {
        let (machine, name) = self.begin(Op::Metadata, name)?;
        let (is_file, len, id) = match machine.disk.names().node(&name)? {
            Node::File(id) => (true, machine.disk.content(id).len(), id),
            Node::Dir => (false, 0, 0),
        };
        Ok(Metadata { is_file, len, id, owner: None })
    }

    fn rename(&self, from: &str, to_dir: &dyn Directory, to: &str) -> io::Result<()> {
        let (mut machine, from, to) = self.begin_with_target(Op::Rename, from, (to_dir, to))?;
        machine.disk.rename(&from, &to)
    }

    fn link(&self, from: &str, to_dir: &dyn Directory, to: &str) -> io::Result<()> {
        let (mut machine, from, to) = self.begin_with_target(Op::Link, from, (to_dir, to))?;
        machine.disk.link(&from, &to)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let (mut machine, name) = self.begin(Op::Remove, name)?;
        machine.disk.remove(&name)
    }

    fn list(&self) -> io::Result<Vec<OsString>> {
        let (mut machine, dir) = self.begin(Op::List, ".")?;
        let mut names = machine.disk.names().list(&dir)?;
        // The trait promises no order, so nobody should get to rely on one.
        machine.rng.shuffle(&mut names);
        Ok(names)
    }

    fn sync(&self) -> io::Result<()> {
        let (mut machine, dir) = self.begin(Op::SyncDir, ".")?;
        machine.disk.sync_dir(&dir)?;
        machine.stats.dir_syncs += 1;
        Ok(())
    }

    fn lock(&self, access: Access) -> io::Result<Lock> {
        let (mut machine, dir) = self.begin(Op::Lock, ".")?;
        let others = machine.open_dirs.values().filter(|open| open.name.as_ref() == Some(&dir));
        let mut held = others.filter_map(|open| open.lock);
        if held.any(|held| [held, access].contains(&Access::Exclusive)) {
            return Err(errno::WouldBlock.into());
        }
        Ok(Box::new(SimDirectory::new(self.process.clone(), machine.hold(dir, Some(access)))))
    }

    fn free_bytes(&self) -> io::Result<u64> {
        Ok(self.begin(Op::Metadata, ".")?.0.disk.free_bytes())
    }
}

impl Drop for SimDirectory {
    fn drop(&mut self) {
        if let Ok(mut machine) = self.process.machine() {
            machine.open_dirs.remove(&self.number);
        }
    }
}
