//! Moving a node from another `raft::Storage`.

use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;

use raft::eraftpb::Entry;
use raft::{GetEntriesContext, Storage};

use super::open::ONLY_GROUP;
use super::storage::checked;
use super::{DiskStorage, Store};
use crate::error::{Error, Result};
use crate::format::record::Change;
use crate::options::Options;

const COPIED_AT_ONCE: u64 = 4 << 20;

/// A stopped node's storage, and what `raft::Storage` cannot tell of it.
///
/// ```
/// # use raft::{Storage, storage::MemStorage};
/// # let dir = tempfile::tempdir()?;
/// # let old = MemStorage::new();
/// # let mut snapshot = raft::eraftpb::Snapshot::default();
/// # (snapshot.mut_metadata().index, snapshot.mut_metadata().term) = (9, 2);
/// # snapshot.mut_metadata().mut_conf_state().voters = vec![1];
/// # old.wl().apply_snapshot(snapshot)?;
/// let import = raft_disk::Import::new(&old, 9).with_state(&b"the state at 9"[..]);
/// let storage = raft_disk::Options::new().import(dir.path(), import)?;
/// assert_eq!(storage.restart()?.applied, 9);
/// # Ok::<(), raft_disk::Error>(())
/// ```
pub struct Import<'a, S> {
    source: &'a S,
    applied: u64,
    state: Option<Box<dyn Read + 'a>>,
}

impl<'a, S: Storage> Import<'a, S> {
    /// `applied` is the state machine's index, and the source's membership must be the one in force
    /// there. Without [`with_state`](Self::with_state), the state machine is durable by itself.
    pub fn new(source: &'a S, applied: u64) -> Self {
        Import { source, applied, state: None }
    }

    /// The state as of the applied index, which becomes the first snapshot.
    pub fn with_state(self, state: impl Read + 'a) -> Self {
        Import { state: Some(Box::new(state)), ..self }
    }

    fn copy_to(self, storage: &DiskStorage) -> Result<()> {
        let Import { source, applied, state } = self;
        let raft::RaftState { mut hard_state, conf_state } = source.initial_state()?;
        let membership = checked(&conf_state)?;
        let (first, last) = (source.first_index()?, source.last_index()?);
        let oldest = first.saturating_sub(1);
        if !(oldest.max(1)..=last).contains(&applied) {
            return Err(Error::OutsideLog {
                what: "the applied index",
                index: applied,
                oldest,
                last,
            });
        }
        crate::limits::check("an entry's index", last, crate::limits::INDEX)?;
        // Entry 1 stays behind, so that joiners start from a snapshot. So does the first entry of a
        // source that has forgotten the term before it.
        let start = if oldest < applied && (oldest == 0 || source.term(oldest).is_err()) {
            first
        } else {
            oldest
        };
        let term = source.term(start)?;
        storage.change(|rules| Ok(rules.begin_import((start, term), applied, &membership)))?;
        let range = start + 1..last + 1;
        for_each_piece(source, range.clone(), |entries| {
            storage.submit_save(entries, None).map(drop)
        })?;
        hard_state.commit = hard_state.commit.max(applied);
        storage.save(&[], Some(&hard_state))?;
        storage.group.drop_cache();
        for_each_piece(source, range, |entries| {
            let indexes = entries[0].index..entries[0].index + entries.len() as u64;
            same(storage.engine().read(&storage.group, indexes, None)? == entries)
        })?;
        match state {
            Some(state) => copy_state(state, storage, applied),
            None => storage.mark_applied(applied),
        }
    }
}

fn same(is_same: bool) -> Result<()> {
    let reason = "the copy differs from the source, which must not change meanwhile";
    if is_same { Ok(()) } else { Err(Error::Invalid { what: "import", reason }) }
}

fn for_each_piece(
    source: &impl Storage,
    mut range: Range<u64>,
    mut visit: impl FnMut(&[Entry]) -> Result<()>,
) -> Result<()> {
    while !range.is_empty() {
        // A bound on the count too: some storages copy the whole range before they cut it.
        let end = range.end.min(range.start + (16 << 10));
        let entries =
            source.entries(range.start, end, COPIED_AT_ONCE, GetEntriesContext::empty(false))?;
        same(entries.first().is_some_and(|entry| entry.index == range.start))?;
        visit(&entries)?;
        range.start += entries.len() as u64;
    }
    Ok(())
}

fn copy_state(mut state: impl Read, storage: &DiskStorage, applied: u64) -> Result<()> {
    let mut writer = storage.create_snapshot(applied)?;
    let len = io::copy(&mut state, &mut writer)?;
    writer.finish()?;
    let mut reader = storage.open_snapshot()?.expect("it was just published");
    same(io::copy(&mut reader, &mut io::sink())? == len)
}

impl Store {
    /// Creates group `id` as a copy of another storage, and reads it back to verify it.
    ///
    /// It is all or nothing: after an error or a crash there is no such group.
    pub fn import(&self, id: u64, import: Import<impl Storage>) -> Result<DiskStorage> {
        let storage = self.handle(self.engine().create_group(id, true)?.0);
        let copied = import.copy_to(&storage);
        let change = if copied.is_ok() { Change::Provisional(false) } else { Change::Remove };
        let ended =
            storage.sync().and_then(|()| storage.change(|_| Ok(vec![change.clone()].into())));
        copied.and(ended).map(|()| storage)
    }
}

impl Options {
    /// [`Store::import`] for a store of one group, in a directory that is missing, empty, or left
    /// by an import that did not finish.
    pub fn import(
        &self,
        dir: impl AsRef<Path>,
        import: Import<impl Storage>,
    ) -> Result<DiskStorage> {
        let store = self.open_or_create_store(&dir)?;
        if !store.groups().is_empty() {
            return Err(Error::StoreExists { path: dir.as_ref().into() });
        }
        store.import(ONLY_GROUP, import)
    }
}
