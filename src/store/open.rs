//! Creating and opening.

use std::path::Path;
use std::sync::Arc;

use super::{DiskStorage, Owner, Store};
use crate::disk::Dir;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::format::record::{Change, Record};
use crate::fs::{Access, Lock};
use crate::options::Options;
use crate::recovery::{self, RecoveryReport};
use crate::state::{State, StateFile};

/// The group of a store whose user never meets groups.
pub const ONLY_GROUP: u64 = 0;

/// What to do about a store that is there already.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfExists {
    Refuse,
    Open,
}

impl Options {
    /// [`DiskStorage::create`] with these options.
    pub fn create(&self, dir: impl AsRef<Path>) -> Result<DiskStorage> {
        self.establish(dir.as_ref(), Some(ONLY_GROUP), IfExists::Refuse)?.only_group()
    }

    /// [`DiskStorage::open`] with these options.
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<DiskStorage> {
        self.open_store(dir)?.only_group()
    }

    /// [`DiskStorage::open_or_create`] with these options.
    pub fn open_or_create(&self, dir: impl AsRef<Path>) -> Result<DiskStorage> {
        self.establish(dir.as_ref(), Some(ONLY_GROUP), IfExists::Open)?.only_group()
    }

    /// [`Store::create`] with these options.
    pub fn create_store(&self, dir: impl AsRef<Path>) -> Result<Store> {
        self.establish(dir.as_ref(), None, IfExists::Refuse)
    }

    /// [`Store::open`] with these options.
    pub fn open_store(&self, dir: impl AsRef<Path>) -> Result<Store> {
        let dir = self.dir(dir.as_ref())?;
        let lock = dir.lock(Access::Exclusive)?;
        self.start(dir, lock, false)
    }

    /// Opens the store of many groups in `dir`, or creates one if the directory is missing or empty.
    pub fn open_or_create_store(&self, dir: impl AsRef<Path>) -> Result<Store> {
        self.establish(dir.as_ref(), None, IfExists::Open)
    }

    pub(crate) fn dir(&self, path: &Path) -> Result<Dir> {
        self.validate()?;
        let dir = Dir::new(self.file_system.clone(), path)?;
        if self
            .archive
            .as_ref()
            .is_some_and(|archive| dir.other(archive).is_ok_and(|other| other.path() == dir.path()))
        {
            return Err(Error::Invalid {
                what: "option",
                reason: "the archive is the store's own directory",
            });
        }
        Ok(dir)
    }

    fn establish(&self, path: &Path, group: Option<u64>, if_exists: IfExists) -> Result<Store> {
        let dir = self.dir(path)?;
        dir.establish()?;
        let lock = dir.lock(Access::Exclusive)?;
        match dir.check_empty() {
            Err(Error::StoreExists { .. }) if if_exists == IfExists::Open => {
                return self.start(dir, lock, false);
            }
            empty => empty?,
        }
        let mut state = State::new(dir.random(), self.identity);
        for change in [Change::Create, Change::Epoch(0)] {
            if let Some(id) = group {
                state.apply(&Record::Group(id, change)).expect("a group can be created");
            }
        }
        StateFile::create(&dir, &state)?;
        let store = self.start(dir, lock, true)?;
        store.engine().add_first_segment()?;
        Ok(store)
    }

    fn start(&self, dir: Dir, lock: Lock, is_new: bool) -> Result<Store> {
        let survey = recovery::survey(&dir)?;
        if let Some(reason) = survey.state.quarantine {
            return Err(Error::Quarantined { path: dir.path().into(), reason });
        }
        if let Some(expected) =
            self.identity.filter(|&expected| Some(expected) != survey.state.identity)
        {
            return Err(Error::WrongIdentity { expected, found: survey.state.identity });
        }
        let mut recovered = recovery::apply(&dir, recovery::plan(&dir, survey))?;
        if is_new {
            recovered.report = RecoveryReport { clean: true, ..Default::default() };
        }
        // Resolved now, because the process may change its working directory.
        let archive = self.archive.as_ref().map(|archive| dir.other(archive)).transpose()?;
        let options = Options { archive: archive.map(|dir| dir.path().into()), ..self.clone() };
        Ok(Store(Arc::new(Owner(Engine::start(dir, options, lock, recovered)?))))
    }
}

impl Store {
    fn only_group(&self) -> Result<DiskStorage> {
        self.group(ONLY_GROUP).map_err(|_| Error::NoStore {
            path: self.engine().dir.path().into(),
            reason: "the directory holds an import that did not finish, or a `Store` of groups",
        })
    }
}
