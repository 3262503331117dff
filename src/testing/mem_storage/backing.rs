//! The store behind a `MemStorage`, and how each of its writes is done there.
//!
//! The state machine is empty, and so durable at any index. The applied mark is moved wherever the
//! engine needs it: to a membership, for `initial_state` to give that one, and ahead of compaction.

use std::io::Write;
use std::path::Path;

use raft::eraftpb::{ConfState, Entry, HardState, SnapshotMetadata};
use raft::{GetEntriesContext, RaftState, Storage};
use tempfile::TempDir;

use crate::format::record::Change;
use crate::format::snapshot::{Header, Stream};
use crate::log::rules::Rules;
use crate::{DiskStorage, Error, Result};

#[derive(Debug)]
pub struct Backing {
    /// `None` only while it is reopened. It comes first, to close before its directory goes.
    disk: Option<DiskStorage>,
    dir: TempDir,
    reopens: bool,
    /// A commit index that the log does not reach yet.
    commit_ahead: Option<u64>,
}

fn or_panic<T>(result: std::result::Result<T, impl std::fmt::Display>) -> T {
    result.unwrap_or_else(|error| panic!("the store behind a MemStorage failed: {error}"))
}

impl Backing {
    pub fn create(reopens: bool) -> Self {
        let dir = or_panic(TempDir::with_prefix("raft-disk-"));
        let disk = Some(or_panic(DiskStorage::create(dir.path())));
        Backing { disk, dir, reopens, commit_ahead: None }
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    pub fn disk(&self) -> &DiskStorage {
        self.disk.as_ref().expect("the store behind a MemStorage could not be reopened")
    }

    /// The first and the last index.
    pub fn bounds(&self) -> (u64, u64) {
        (or_panic(self.disk().first_index()), or_panic(self.disk().last_index()))
    }

    pub fn state(&self) -> RaftState {
        let mut state = self.stored();
        state.hard_state.commit = self.commit_ahead.unwrap_or(state.hard_state.commit);
        state
    }

    fn stored(&self) -> RaftState {
        or_panic(self.disk().initial_state())
    }

    /// Runs one of the writes below.
    pub fn write(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) {
        or_panic(write(self));
        if self.reopens {
            self.disk = None;
            self.disk = Some(or_panic(DiskStorage::open(self.dir.path())));
        }
    }

    pub fn set_hard_state(&mut self, mut hard_state: HardState) -> Result<()> {
        let ((first, last), stored) = (self.bounds(), self.stored().hard_state);
        self.commit_ahead = Some(hard_state.commit).filter(|&commit| commit > last);
        if self.commit_ahead.is_some() {
            hard_state.commit = stored.commit;
        } else if hard_state.commit.max(first - 1) < stored.commit {
            self.uncommit()?;
        }
        match self.disk().save(&[], Some(&hard_state)) {
            Err(Error::TermWentBack { .. } | Error::VoteChanged { .. }) => {
                let HardState { term, vote, commit, .. } = hard_state;
                self.write_unchecked(&[], |_| vec![Change::Vote { term, vote }])?;
                self.disk().set_commit(commit)
            }
            saved => saved,
        }
    }

    pub fn append(&mut self, entries: &[Entry]) -> Result<()> {
        let hard_state = self.state().hard_state;
        if entries[0].index <= self.stored().hard_state.commit {
            self.uncommit()?;
        }
        self.save(entries)?;
        self.set_hard_state(hard_state)
    }

    /// Saves entries past the commit index, and leaves the hard state as it is.
    fn save(&self, entries: &[Entry]) -> Result<()> {
        let hard_state = self.stored().hard_state;
        entries.chunk_by(|entry, next| entry.term <= next.term).try_for_each(|rising| {
            match self.disk().save(rising, Some(&hard_state)) {
                Err(Error::TermWentBack { .. }) => self.write_unchecked(rising, |_| Vec::new()),
                saved => saved,
            }
        })
    }

    /// Takes the commit index back to the log's start. Blocks carry the commit of their time, which
    /// recovery would bring back, so the entries are written again under a new epoch.
    fn uncommit(&self) -> Result<()> {
        let ((first, last), membership) = (self.bounds(), self.stored().conf_state);
        let entries =
            self.disk().entries(first, last + 1, None, GetEntriesContext::empty(false))?;
        self.write_unchecked(&[], |rules| {
            let mut changes = applied_with(rules, first - 1, &membership);
            changes.push(Change::Epoch(rules.next_epoch));
            changes
        })?;
        self.save(&entries)
    }

    pub fn set_membership(&self, membership: &ConfState) -> Result<()> {
        let index = self.stored().hard_state.commit;
        match self.disk().set_membership(index, membership) {
            Err(Error::Invalid { .. } | Error::OutsideLog { .. }) => {
                self.write_unchecked(&[], |rules| applied_with(rules, index, membership))
            }
            set => set.and_then(|()| self.disk().mark_applied(index)),
        }
    }

    pub fn compact(&self, first: u64) -> Result<()> {
        self.disk().mark_applied(first - 1)?;
        self.disk().compact(first)
    }

    /// Does nothing if the snapshot is there already, or if the log has no place for it.
    pub fn take_snapshot(&self, least_index: u64) -> Result<()> {
        let (disk, stored) = (self.disk(), self.stored());
        let index = stored.hard_state.commit.max(least_index);
        if !(1..=self.bounds().1).contains(&index) || disk.snapshot(index, 0).is_ok() {
            return Ok(());
        }
        if !stored.initialized() {
            self.set_membership(&stored.conf_state)?;
        }
        disk.create_snapshot(index)?.finish()
    }

    pub fn install(&mut self, metadata: &SnapshotMetadata) -> Result<()> {
        let (index, term, membership) = (metadata.index, metadata.term, metadata.get_conf_state());
        let mut hard_state = self.stored().hard_state;
        (hard_state.term, hard_state.commit) = (hard_state.term.max(term), index);
        let id = self.disk().engine().snapshot_dir().random();
        let header = Header { id, index, term, membership: membership.into() };
        match self.receive(&header, &hard_state) {
            Err(Error::Invalid { .. } | Error::OverwritesCommitted { .. }) => {
                self.write_unchecked(&[], |rules| {
                    let mut changes = rules.restart_log(index, term, membership.into());
                    changes.extend(applied_with(rules, index, membership));
                    changes
                })?;
                self.disk().create_snapshot(index)?.finish()?;
            }
            received => received?,
        }
        self.set_hard_state(hard_state)
    }

    /// Installs a snapshot as a follower does. Tests pass no body along, so an empty one is made.
    fn receive(&self, header: &Header, hard_state: &HardState) -> Result<()> {
        let (mut stream, mut body) = (Stream::default(), Vec::new());
        stream.put_header(&mut body, header);
        stream.put_trailer(&mut body);
        let (disk, snapshot) = (self.disk(), header.describe(Some(stream.offset)));
        let mut incoming = disk.receive_snapshot(&snapshot)?;
        incoming.write_all(&body)?;
        incoming.finish()?;
        disk.engine().wait(disk.queue_save(Some(&snapshot), &[], Some(hard_state))?)
    }

    /// The one way round the engine's rules.
    fn write_unchecked(
        &self,
        entries: &[Entry],
        changes: impl Fn(Rules) -> Vec<Change>,
    ) -> Result<()> {
        let (engine, group) = (self.disk().engine(), &self.disk().group);
        engine.wait(engine.submit(group, entries, |rules| Ok(changes(rules).into()))?)
    }
}

/// Makes `index` the commit and the applied mark, with `membership` in force from there on. The
/// snapshots that would contradict that are dropped.
fn applied_with(rules: Rules, index: u64, membership: &ConfState) -> Vec<Change> {
    let contradicting = rules.log.state.snapshots.iter().filter(|info| info.index >= index);
    let membership = std::sync::Arc::new(membership.into());
    contradicting
        .map(|info| Change::DropSnapshot { file: info.file })
        .chain([Change::Membership { index, membership }])
        .chain([Change::Applied(index), Change::Commit(index)])
        .collect()
}
