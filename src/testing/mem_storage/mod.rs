//! `raft::storage::MemStorage`'s methods, on a real store. This file has the reading side.

mod backing;
mod guard;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

pub use guard::MemStorageCore;

use backing::Backing;

/// Stands in for `raft::storage::MemStorage`, so that tests written for it run on the real engine
/// by changing an import. The store is in a temporary directory that goes with the last clone.
///
/// ```
/// use raft::{Storage, eraftpb::Entry};
/// use raft_disk::testing::MemStorage;
///
/// let storage = MemStorage::new_with_conf_state((vec![1, 2, 3], vec![]));
/// storage.wl().append(&[Entry { index: 1, term: 4, ..Default::default() }])?;
/// assert_eq!(storage.term(1)?, 4);
/// # Ok::<(), raft::Error>(())
/// ```
///
/// With `RAFT_DISK_REOPEN=1` in the environment, or from [`reopening`](Self::reopening), the store
/// is closed and opened from disk after every write.
///
/// It is for tests only: it takes states that are not safe, and panics if the disk fails.
///
/// # What is held in memory
///
/// - The flags of the two `trigger_` methods, and the context of the read that one of them refused.
/// - A commit index ahead of the log, until the log reaches it.
///
/// Entries, terms, indexes, the vote, the membership and snapshots all come from the engine.
///
/// # What is written unchecked
///
/// A write takes [`DiskStorage`](crate::DiskStorage)'s checked path first. In these cases, which
/// that refuses, the same records are written without the check:
///
/// | case | from |
/// |---|---|
/// | entries of a later term than the hard state's, or of an earlier one than the entry before | `append` |
/// | entries that replace committed ones | `append` |
/// | a term or commit index that falls, or a second vote in a term | `set_hardstate`, `mut_hard_state`, `commit_to` |
/// | a membership at index 0, a second one at an index, or one that raft would not accept | `initialize_with_conf_state`, `set_conf_state` |
/// | a snapshot behind the commit index | `apply_snapshot` |
/// | a snapshot with a membership that raft would not accept | `apply_snapshot`, `snapshot` |
///
/// # Where it differs from the original
///
/// - `compact` keeps the term of the entry before the first, and the last index of an emptied log.
/// - The commit index rises to what has been compacted or put into a snapshot.
/// - `snapshot` makes up no index. For 0, or one past the log, it is temporarily unavailable.
/// - Within one `append` too, an index that repeats replaces the earlier entry, and a gap panics.
#[derive(Clone, Debug)]
pub struct MemStorage(Arc<Mutex<Shared>>);

#[derive(Debug)]
struct Shared {
    backing: Backing,
    snapshot_unavailable: bool,
    log_unavailable: bool,
    refused_read: Option<GetEntriesContext>,
}

/// What [`MemStorage::rl`] saw.
#[derive(Debug)]
pub struct MemStorageView(HardState);

impl MemStorageView {
    /// The hard state.
    pub fn hard_state(&self) -> &HardState {
        &self.0
    }
}

impl Default for MemStorage {
    fn default() -> Self {
        Self::new()
    }
}

impl MemStorage {
    /// An empty storage.
    pub fn new() -> Self {
        let reopens = std::env::var_os("RAFT_DISK_REOPEN").is_some_and(|value| value == "1");
        Self::on(Backing::create(reopens))
    }

    /// An empty storage that is closed and opened from disk after every write.
    pub fn reopening() -> Self {
        Self::on(Backing::create(true))
    }

    fn on(backing: Backing) -> Self {
        let shared = Shared {
            backing,
            snapshot_unavailable: false,
            log_unavailable: false,
            refused_read: None,
        };
        MemStorage(Arc::new(Mutex::new(shared)))
    }

    /// A storage with a membership and an empty log.
    pub fn new_with_conf_state<T>(conf_state: T) -> Self
    where
        ConfState: From<T>,
    {
        let storage = Self::new();
        storage.initialize_with_conf_state(conf_state);
        storage
    }

    /// Sets the first membership, and panics if there is one already.
    pub fn initialize_with_conf_state<T>(&self, conf_state: T)
    where
        ConfState: From<T>,
    {
        assert!(!self.lock().backing.state().initialized(), "the storage has a membership already");
        self.wl().set_conf_state(conf_state.into());
    }

    /// Reads the hard state.
    pub fn rl(&self) -> MemStorageView {
        MemStorageView(self.lock().backing.state().hard_state)
    }

    /// Locks the storage for writing.
    pub fn wl(&self) -> MemStorageCore<'_> {
        MemStorageCore::new(self.lock())
    }

    /// The store's directory.
    pub fn path(&self) -> PathBuf {
        self.lock().backing.path().into()
    }

    /// Misuse panics between writes, so a poisoned lock guards a sound store.
    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Storage for MemStorage {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.lock().backing.state())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let mut shared = self.lock();
        let (first, last) = shared.backing.bounds();
        if low >= first {
            assert!(
                high <= last + 1,
                "entries up to {high} were asked of a log that ends at {last}"
            );
            if shared.log_unavailable && context.can_async() {
                shared.refused_read = Some(context);
                return Err(StorageError::LogTemporarilyUnavailable.into());
            }
        }
        shared.backing.disk().entries(low, high, max_size, context)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        self.lock().backing.disk().term(index)
    }

    fn first_index(&self) -> raft::Result<u64> {
        self.lock().backing.disk().first_index()
    }

    fn last_index(&self) -> raft::Result<u64> {
        self.lock().backing.disk().last_index()
    }

    /// Has the engine take a snapshot of an empty state machine, at the commit index or at
    /// `request_index` if that is further. As in the original, it has no data and ignores `to`.
    fn snapshot(&self, request_index: u64, _to: u64) -> raft::Result<Snapshot> {
        let mut shared = self.lock();
        if std::mem::take(&mut shared.snapshot_unavailable) {
            return Err(StorageError::SnapshotTemporarilyUnavailable.into());
        }
        shared.backing.write(|backing| backing.take_snapshot(request_index));
        let mut snapshot = shared.backing.disk().snapshot(request_index, 0)?;
        snapshot.mut_data().clear();
        Ok(snapshot)
    }
}
