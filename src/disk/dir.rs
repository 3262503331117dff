//! A store's directory. It is opened once, so the store stays with it wherever it is moved.

use std::ffi::OsString;
use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use super::failure::outlast_shortage;
use super::{FileName, Handle, Name, Usage};
use crate::damage::{Damage, DamageKind};
use crate::error::{Error, Result};
use crate::fs::{Access, Directory, FileSystem, Lock, Metadata, Mode, Owner};
use crate::stats::Meters;
use crate::sync::RwLock;

/// Something that holds disk space which it can do without.
pub trait Reclaim: Debug + Send + Sync {
    /// Called before a file takes up to `bytes` more.
    fn anticipate(&self, bytes: u64) -> Result<()>;
    /// Called after a call that needs `bytes` has found the disk full.
    fn reclaim(&self, bytes: u64);
}

#[derive(Clone, Debug)]
pub struct Dir {
    shared: Arc<Shared>,
    meters: Arc<Meters>,
    /// Who gets the files that root creates.
    owner: Option<Owner>,
    /// Asked for space before a call fails for lack of it.
    reclaim: Option<Weak<dyn Reclaim>>,
    /// Whether large files may be written on threads of their own.
    has_threads: bool,
}

#[derive(Debug)]
struct Shared {
    fs: Arc<dyn FileSystem>,
    handle: Box<dyn Directory>,
    /// Where it was when it was opened. This serves only to name it to people.
    path: PathBuf,
    usage: Usage,
    /// Each call holds this for reading, so that none is under way once it is set.
    is_closed: RwLock<bool>,
}

pub fn absolute(fs: &dyn FileSystem, path: &Path) -> Result<PathBuf> {
    fs.absolute(path).map_err(|cause| Error::io("resolve", path, cause))
}

impl Dir {
    /// Opens a directory that exists.
    pub fn new(fs: &Arc<dyn FileSystem>, path: &Path) -> Result<Self> {
        let path = absolute(&**fs, path)?;
        let handle = fs.open_dir(&path).map_err(|cause| {
            let is_ours = path.file_name().and_then(Name::parse).is_some();
            let reason = match cause.kind() {
                ErrorKind::NotFound => "the directory does not exist",
                ErrorKind::NotADirectory if is_ours => {
                    "this is one of its files; give the directory"
                }
                ErrorKind::NotADirectory => "this is not a directory",
                _ => return Error::io("open", &path, cause),
            };
            Error::NoStore { path: path.clone(), reason }
        })?;
        Ok(Dir::of(fs, handle, path, None))
    }

    fn of(
        fs: &Arc<dyn FileSystem>,
        handle: Box<dyn Directory>,
        path: PathBuf,
        owner: Option<Owner>,
    ) -> Self {
        let (meters, usage) = (Meters::new(&path.to_string_lossy()).into(), Usage::default());
        let shared = Shared { fs: fs.clone(), handle, path, usage, is_closed: RwLock::default() };
        Dir { shared: Arc::new(shared), meters, owner, reclaim: None, has_threads: false }
    }

    pub fn with_threads(self, has_threads: bool) -> Self {
        Dir { has_threads, ..self }
    }

    pub(super) fn admits_thread(&self) -> bool {
        self.has_threads && self.shared.fs.admit_thread().is_ok()
    }

    /// How often the log or the state file has been written.
    pub(super) fn flushes(&self) -> u64 {
        self.meters.flush_micros.read().count
    }

    /// Opens a directory, which is created first if need be, durably and with any missing parent.
    pub fn establish(fs: &Arc<dyn FileSystem>, path: &Path, owner: Option<Owner>) -> Result<Self> {
        let path = absolute(&**fs, path)?;
        let Some((parent, name)) = path.parent().zip(path.file_name()) else {
            return Dir::new(fs, &path);
        };
        let dir = match Dir::new(fs, &path) {
            Err(Error::NoStore { .. }) => {
                return Dir::establish(fs, parent, owner)?.subdirectory(name.as_ref(), owner);
            }
            opened => opened?,
        };
        // An earlier attempt may have died before it synced. A parent that cannot be synced at all
        // was not written by one.
        match Dir::new(fs, parent).and_then(|parent| parent.sync()) {
            Err(Error::Io { cause, .. }) if is_not_ours_to_sync(&cause) => {}
            synced => synced?,
        }
        Ok(dir)
    }

    /// Opens a directory within this one, which is created first if need be, durably.
    pub fn subdirectory(&self, name: &Path, owner: Option<Owner>) -> Result<Self> {
        let (Shared { fs, handle, .. }, path) = (&*self.shared, self.path().join(name));
        match handle.create_dir(name, owner) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => return Dir::new(fs, &path),
            created => created.map_err(|cause| Error::io("create", &path, cause))?,
        }
        self.sync()?;
        let handle = handle.open_dir(name).map_err(|cause| Error::io("open", &path, cause))?;
        Ok(Dir::of(fs, handle, path, owner))
    }

    /// Opens or creates another directory for copies of this one's files. They get the owner of that
    /// directory, unless it is root, and otherwise the owner of the originals.
    pub fn establish_other(&self, path: &Path) -> Result<Self> {
        let dir = Dir::establish(&self.shared.fs, path, self.owner)?;
        let found = dir.call("measure", None, |dir| dir.metadata("."))?.owner;
        let owner = found.filter(|owner| owner.user != 0).or(self.owner);
        // Not under its own path, because each backup would add figures that stay for ever.
        let meters = Meters::new("elsewhere").into();
        Ok(Dir { owner, meters, reclaim: self.reclaim.clone(), ..dir })
    }

    /// Opens a directory of the application's, to read its files.
    pub fn open_other(&self, path: &Path) -> Result<Self> {
        let (fs, path) = (&self.shared.fs, absolute(&*self.shared.fs, path)?);
        let handle = fs.open_dir(&path).map_err(|cause| Error::io("open", &path, cause))?;
        Ok(Dir { meters: self.meters.clone(), ..Dir::of(fs, handle, path, None) })
    }

    /// Has new files belong to whoever the store's files belong to.
    pub fn keeping_owner(self) -> Result<Self> {
        let mut files = self.list()?.0.into_iter().map(|name| self.metadata(name));
        let first = files.find_map(Result::transpose).transpose()?;
        Ok(Dir { owner: first.and_then(|file| file.owner), ..self })
    }

    /// The same directory, for files that matter more than the space which `holder` keeps in hand.
    pub fn reclaiming_from(&self, holder: Weak<dyn Reclaim>) -> Self {
        Dir { reclaim: Some(holder), ..self.clone() }
    }

    /// Makes every later call fail, because the lock is given up. Open files can still be read.
    pub fn close(&self) {
        *self.shared.is_closed.write() = true;
    }

    pub fn path(&self) -> &Path {
        &self.shared.path
    }

    pub fn path_of(&self, name: impl FileName) -> PathBuf {
        self.path().join(name.to_string())
    }

    pub fn is_same(&self, other: &Dir) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    pub fn owner(&self) -> Option<Owner> {
        self.owner
    }

    pub fn meters(&self) -> &Meters {
        &self.meters
    }

    pub fn usage(&self) -> &Usage {
        &self.shared.usage
    }

    pub fn random(&self) -> u64 {
        self.shared.fs.random()
    }

    /// Makes one call to the system, about a file or else about the directory itself.
    pub(super) fn call<T>(
        &self,
        action: &'static str,
        about: Option<&str>,
        call: impl FnOnce(&dyn Directory) -> io::Result<T>,
    ) -> Result<T> {
        let is_closed = self.shared.is_closed.read();
        if *is_closed {
            return Err(Error::Closed);
        }
        call(&*self.shared.handle).map_err(|cause| match about {
            Some(name) => Error::io(action, &self.path_of(name), cause),
            None => Error::io(action, self.path(), cause),
        })
    }

    /// Makes a call that needs a name or `bytes` of free space, and can be repeated if it finds none.
    pub(super) fn with_space<T>(
        &self,
        bytes: u64,
        mut call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let Some(holder) = self.reclaim.as_ref().and_then(Weak::upgrade) else { return call() };
        if bytes > 0 {
            outlast_shortage(|| holder.anticipate(bytes))?;
        }
        match call() {
            Err(Error::NoSpace { .. }) => holder.reclaim(bytes),
            result => return result,
        }
        call()
    }

    /// Fails unless `len` bytes are free, or can be made so.
    pub fn check_room(&self, name: impl FileName, len: u64) -> Result<()> {
        self.with_space(len, || match self.free_bytes()? < len {
            true => Err(Error::NoSpace { path: self.path_of(name) }),
            false => Ok(()),
        })
    }

    pub fn lock(&self, access: Access) -> Result<Lock> {
        self.call("lock", None, |dir| dir.lock(access)).map_err(|error| {
            let is_held = error.is_io(ErrorKind::WouldBlock);
            if is_held { Error::Locked { path: self.path().into() } } else { error }
        })
    }

    pub fn list_all(&self) -> Result<Vec<OsString>> {
        self.call("list", None, |dir| dir.list())
    }

    /// The store's own names, sorted, and all others.
    pub fn list(&self) -> Result<(Vec<Name>, Vec<OsString>)> {
        let (mut names, mut others) = (Vec::new(), self.list_all()?);
        others.retain(|text| Name::parse(text).map(|name| names.push(name)).is_none());
        names.sort();
        Ok((names, others))
    }

    /// Checks that a new store may be made here. What a fresh mount point holds, hidden files and
    /// the remains of an unfinished creation do not count.
    pub fn check_empty(&self) -> Result<()> {
        let (names, others) = self.list()?;
        if names.iter().any(|&name| name != Name::NewState) {
            return Err(Error::StoreExists { path: self.path().into() });
        }
        let is_hidden = |name: &OsString| name.as_encoded_bytes().starts_with(b".");
        match others.iter().filter(|&name| name != "lost+found" && !is_hidden(name)).min() {
            Some(name) => Err(Error::NotEmpty { path: self.path().join(name) }),
            None => Ok(()),
        }
    }

    /// `None` unless the name is that of a regular file.
    pub fn metadata(&self, name: impl FileName) -> Result<Option<Metadata>> {
        let name = name.to_string();
        match self.call("measure", Some(&name), |dir| dir.metadata(&name)) {
            Err(error) if error.is_io(ErrorKind::NotFound) => Ok(None),
            found => Ok(Some(found?).filter(|found| found.is_file)),
        }
    }

    pub fn free_bytes(&self) -> Result<u64> {
        self.call("measure", None, |dir| dir.free_bytes())
    }

    pub fn create(&self, name: impl FileName, mode: Mode) -> Result<Handle> {
        let text = name.to_string();
        self.with_space(0, || {
            self.call("create", Some(&text), |dir| dir.create(&text, self.owner))
        })?;
        self.open(name, mode)
    }

    pub fn open(&self, name: impl FileName, mode: Mode) -> Result<Handle> {
        Handle::open(self, name, mode)
    }

    /// Opens a file that the state file says is there.
    pub fn open_required(&self, name: Name, mode: Mode) -> Result<Handle> {
        match self.open(name, mode) {
            Err(error) if error.is_io(ErrorKind::NotFound) => {
                Err(Damage::missing(self.path_of(name)).into())
            }
            Err(Error::Io { .. }) if self.metadata(name)?.is_none() => {
                let reason = "something other than a file has its name";
                Err(Damage::new(DamageKind::Missing, self.path_of(name), 0, reason).into())
            }
            opened => opened,
        }
    }

    pub fn rename(&self, from: Name, to_dir: &Dir, to: Name) -> Result<()> {
        let (old, target, new) = (from.to_string(), &*to_dir.shared.handle, to.to_string());
        self.with_space(0, || {
            self.call("rename", Some(&old), |dir| dir.rename(&old, target, &new))
        })?;
        self.usage().moved(from, self.is_same(to_dir).then_some(to));
        Ok(())
    }

    /// Gives a file a second name.
    pub fn link(&self, from: impl FileName, to_dir: &Dir, to: impl FileName) -> Result<()> {
        let (old, new) = (from.to_string(), to.to_string());
        self.call("link", Some(&old), |dir| dir.link(&old, &*to_dir.shared.handle, &new))
    }

    /// Frees a name. A directory that has it is not the store's to delete, and is renamed.
    pub fn remove(&self, name: impl FileName) -> Result<()> {
        let text = name.to_string();
        let remove = |dir: &dyn Directory| match dir.remove(&text) {
            Err(cause)
                if cause.kind() != ErrorKind::NotFound
                    && dir.metadata(&text).is_ok_and(|found| !found.is_file) =>
            {
                dir.rename(&text, dir, &format!("{text}.aside-{:016x}", self.random()))
            }
            removed => removed,
        };
        match self.call("remove", Some(&text), remove) {
            Err(error) if error.is_io(ErrorKind::NotFound) => {}
            removed => removed?,
        }
        name.own().into_iter().for_each(|name| self.usage().moved(name, None));
        Ok(())
    }

    /// Unlike a file's sync, it is repeated after a shortage. That assumes that the failed one has given
    /// up no name, as opening the store again would.
    pub fn sync(&self) -> Result<()> {
        outlast_shortage(|| self.call("sync", None, |dir| dir.sync()))
    }
}

fn is_not_ours_to_sync(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | InvalidInput)
}
