//! Writes to many groups from one thread.

use std::sync::Arc;

use raft::Ready;
use raft::eraftpb::{ConfState, Entry, HardState};

use super::{DiskStorage, Pending, Store, checked};
use crate::error::{Error, Result};
use crate::log::Ticket;

/// Writes to any groups of one store, which wait for the disk once, at [`finish`](Self::finish).
///
/// Each call is checked and takes effect at once, like the [`DiskStorage`] method of its name, and
/// one that is refused does not affect the others. A batch is not a transaction: a crash before it
/// has finished may keep any group's part of it. Save for all groups before you compact any: a
/// change that follows its own group's entries starts another flush.
#[derive(Debug)]
#[must_use = "nothing is known to be durable until `finish` returns"]
pub struct Batch<'a> {
    store: &'a Store,
    ticket: Ticket,
}

impl<'a> Batch<'a> {
    pub(super) fn new(store: &'a Store) -> Self {
        Batch { store, ticket: 0 }
    }

    fn add(&mut self, to: &DiskStorage, queue: impl FnOnce() -> Result<Ticket>) -> Result<()> {
        if !Arc::ptr_eq(to.engine(), self.store.engine()) {
            return Err(Error::Invalid { what: "batch", reason: "the group is in another store" });
        }
        self.ticket = self.ticket.max(queue()?);
        Ok(())
    }

    /// See [`Store::create_group`].
    pub fn create_group(&mut self, id: u64) -> Result<DiskStorage> {
        let group;
        (group, self.ticket) = self.store.engine().create_group(id, false)?;
        Ok(self.store.handle(group))
    }

    /// Creates a group and bootstraps it, or else does neither.
    pub(crate) fn create_founded_group(
        &mut self,
        id: u64,
        founders: Option<ConfState>,
    ) -> Result<DiskStorage> {
        founders.as_ref().map(checked).transpose()?;
        let storage = self.create_group(id)?;
        let founded = founders.map_or(Ok(()), |founders| self.bootstrap(&storage, founders));
        founded.or_else(|error| self.store.remove_group(id).and(Err(error))).map(|()| storage)
    }

    /// See [`DiskStorage::bootstrap`].
    pub fn bootstrap(
        &mut self,
        storage: &DiskStorage,
        membership: impl Into<ConfState>,
    ) -> Result<()> {
        self.add(storage, || storage.queue_bootstrap(&membership.into()))
    }

    /// See [`DiskStorage::persist`].
    pub fn persist(&mut self, storage: &DiskStorage, ready: &Ready) -> Result<()> {
        self.add(storage, || storage.queue_ready(ready))
    }

    /// See [`DiskStorage::save`].
    pub fn save(
        &mut self,
        storage: &DiskStorage,
        entries: &[Entry],
        hard_state: Option<&HardState>,
    ) -> Result<()> {
        self.add(storage, || storage.queue_save(None, entries, hard_state))
    }

    /// See [`DiskStorage::mark_applied`].
    pub fn mark_applied(&mut self, storage: &DiskStorage, index: u64) -> Result<()> {
        self.add(storage, || storage.queue(|rules| rules.mark_applied(index)))
    }

    /// See [`DiskStorage::compact`].
    pub fn compact(&mut self, storage: &DiskStorage, index: u64) -> Result<()> {
        self.add(storage, || storage.queue(|rules| rules.compact(index)))
    }

    /// Returns once all the writes are durable.
    pub fn finish(mut self) -> Result<()> {
        self.store.engine().wait(std::mem::take(&mut self.ticket))
    }

    /// Leaves the writes to the store's own thread.
    pub fn submit(mut self) -> Pending {
        Pending::new(self.store.engine(), std::mem::take(&mut self.ticket))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if self.ticket > 0 {
            self.store.engine().leave(self.ticket);
        }
    }
}
