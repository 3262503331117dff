//! The writing side, with the original's errors and panics.

use std::sync::MutexGuard;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, Storage, StorageError};

use super::{Backing, Shared};

/// A [`MemStorage`](super::MemStorage) that is locked for writing.
#[derive(Debug)]
pub struct MemStorageCore<'a> {
    shared: MutexGuard<'a, Shared>,
    /// A copy to lend out. What the borrower changes is stored before the next write, or on drop.
    hard_state: HardState,
}

impl<'a> MemStorageCore<'a> {
    pub(super) fn new(shared: MutexGuard<'a, Shared>) -> Self {
        MemStorageCore { hard_state: shared.backing.state().hard_state, shared }
    }

    /// Stores the hard state.
    pub fn set_hardstate(&mut self, hard_state: HardState) {
        self.hard_state = hard_state;
        self.store_hard_state();
    }

    /// The hard state.
    pub fn hard_state(&self) -> &HardState {
        &self.hard_state
    }

    /// The hard state, to change in place.
    pub fn mut_hard_state(&mut self) -> &mut HardState {
        &mut self.hard_state
    }

    /// Sets the commit index, and the term to that entry's. It panics if there is no such entry.
    pub fn commit_to(&mut self, index: u64) -> raft::Result<()> {
        let (first, last) = self.shared.backing.bounds();
        assert!((first..=last).contains(&index), "there is no entry {index} to commit");
        self.hard_state.term = self.shared.backing.disk().term(index)?;
        self.hard_state.commit = index;
        self.store_hard_state();
        Ok(())
    }

    /// Stores the membership, as of the commit index.
    pub fn set_conf_state(&mut self, conf_state: ConfState) {
        self.write(|backing| backing.set_membership(&conf_state));
    }

    /// [`commit_to`](Self::commit_to), then [`set_conf_state`](Self::set_conf_state) if one is given.
    pub fn commit_to_and_set_conf_states(
        &mut self,
        index: u64,
        conf_state: Option<ConfState>,
    ) -> raft::Result<()> {
        self.commit_to(index)?;
        conf_state.into_iter().for_each(|conf_state| self.set_conf_state(conf_state));
        Ok(())
    }

    /// Replaces the log with a snapshot, unless that is from before the first index. As in the
    /// original, its data is dropped.
    pub fn apply_snapshot(&mut self, snapshot: Snapshot) -> raft::Result<()> {
        if snapshot.get_metadata().index < self.shared.backing.bounds().0 {
            return Err(StorageError::SnapshotOutOfDate.into());
        }
        self.write(|backing| backing.install(snapshot.get_metadata()));
        Ok(())
    }

    /// Drops the entries before `index`. It panics if the log does not reach that far.
    pub fn compact(&mut self, index: u64) -> raft::Result<()> {
        let (first, last) = self.shared.backing.bounds();
        assert!(index <= last + 1, "a log that ends at {last} cannot be compacted to {index}");
        if index > first {
            self.write(|backing| backing.compact(index));
        }
        Ok(())
    }

    /// Appends entries, in place of any from their first index on. It panics if they would replace
    /// compacted ones, or leave a gap.
    pub fn append(&mut self, entries: &[Entry]) -> raft::Result<()> {
        for run in entries.chunk_by(|entry, next| entry.index + 1 == next.index) {
            let (index, (first, last)) = (run[0].index, self.shared.backing.bounds());
            assert!(index >= first, "entry {index} is compacted: the log begins at {first}");
            assert!(index <= last + 1, "entry {index} leaves a gap: the log ends at {last}");
            self.write(|backing| backing.append(run));
        }
        Ok(())
    }

    /// Makes the next `snapshot` temporarily unavailable.
    pub fn trigger_snap_unavailable(&mut self) {
        self.shared.snapshot_unavailable = true;
    }

    /// Sets whether entries are temporarily unavailable to the reads that allow it.
    pub fn trigger_log_unavailable(&mut self, unavailable: bool) {
        self.shared.log_unavailable = unavailable;
    }

    /// The context of the last read that was refused in that way.
    pub fn take_get_entries_context(&mut self) -> Option<GetEntriesContext> {
        self.shared.refused_read.take()
    }

    fn write(&mut self, write: impl FnOnce(&mut Backing) -> crate::Result<()>) {
        self.store_hard_state();
        self.shared.backing.write(write);
        self.hard_state = self.shared.backing.state().hard_state;
    }

    fn store_hard_state(&mut self) {
        let backing = &mut self.shared.backing;
        if self.hard_state != backing.state().hard_state {
            backing.write(|backing| backing.set_hard_state(self.hard_state.clone()));
            self.hard_state = backing.state().hard_state;
        }
    }
}

impl Drop for MemStorageCore<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.store_hard_state();
        }
    }
}
