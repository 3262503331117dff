//! The Ready loop of raft-rs's documentation, on any contender. Like raft-disk, it does no I/O for a
//! new commit index alone, and has the log's bounds and terms in memory.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use raft::eraftpb::{Entry, HardState, Message, Snapshot};
use raft::{GetEntriesContext, RaftState, RawNode, StateRole, Storage, StorageError};

use super::{Bench, KEPT_ENTRIES, Replica, VOTERS, silent};
use crate::contenders::{self, Contender, FIRST_INDEX, Save, TUNED};

/// Group 0 is the one that has aged the store.
const GROUP: usize = 1;

pub struct Log {
    store: Arc<dyn Contender>,
    group: usize,
    indexes: Range<u64>,
    /// The first index of each term, with that term.
    terms: Vec<(u64, u64)>,
    state: HardState,
}

impl Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.state.clone(), (VOTERS, []).into()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low < self.indexes.start {
            return Err(StorageError::Compacted.into());
        }
        let entries = self.store.entries(self.group, low..high, max_size.into());
        entries.map_err(|error| StorageError::Other(error.into()).into())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        let run = self.terms.iter().rfind(|(first, _)| *first <= index);
        Ok(run.ok_or(StorageError::Compacted)?.1)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.indexes.start)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.indexes.end - 1)
    }

    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}

impl Log {
    pub fn new(store: Arc<dyn Contender>, group: usize) -> Self {
        let state = HardState { term: 1, commit: FIRST_INDEX - 1, ..HardState::default() };
        Log {
            store,
            group,
            indexes: FIRST_INDEX..FIRST_INDEX,
            terms: vec![(state.commit, 1)],
            state,
        }
    }

    /// Notes what is about to be stored. There is one leader throughout, so no entry is replaced.
    pub fn accept(&mut self, entries: Vec<Entry>, state: Option<&HardState>) -> Save {
        for entry in &entries {
            if self.terms.last().is_none_or(|run| run.1 != entry.term) {
                self.terms.push((entry.index, entry.term));
            }
            self.indexes.end = entry.index + 1;
        }
        state.into_iter().for_each(|state| self.state.clone_from(state));
        Save { group: self.group, entries, state: self.state.clone() }
    }

    fn compact_if_due(&mut self, applied: u64) -> Result<()> {
        if applied >= self.indexes.start + 2 * KEPT_ENTRIES {
            self.indexes.start = applied - KEPT_ENTRIES;
            self.store.compact(&[(self.group, self.indexes.start)])?;
        }
        Ok(())
    }
}

struct Documented {
    raw: RawNode<Log>,
    proposals: u64,
}

pub fn start(
    bench: &Bench,
    dir: &Path,
    config: &raft::Config,
    name: &str,
) -> Result<Box<dyn Replica>> {
    let store = contenders::open(name, dir, 2)?;
    if name == TUNED {
        bench.age(store.clone())?;
        store.compact(&[(0, store.next_index(0))])?;
    }
    let log = Log::new(store, GROUP);
    Ok(Box::new(Documented { raw: RawNode::new(config, log, &silent())?, proposals: 0 }))
}

impl Documented {
    fn apply(&mut self, entries: Vec<Entry>) {
        self.proposals += entries.iter().filter(|entry| !entry.data.is_empty()).count() as u64;
    }
}

impl Replica for Documented {
    fn step(&mut self, message: Message) -> Result<()> {
        Ok(self.raw.step(message)?)
    }

    fn propose(&mut self, data: Vec<u8>) -> Result<()> {
        Ok(self.raw.propose(Vec::new(), data)?)
    }

    fn tick(&mut self) -> Result<()> {
        self.raw.tick();
        Ok(())
    }

    fn campaign(&mut self) -> Result<()> {
        Ok(self.raw.campaign()?)
    }

    fn work(&mut self, send: &mut dyn FnMut(Message)) -> Result<u64> {
        while self.raw.has_ready() {
            let mut ready = self.raw.ready();
            ready.take_messages().into_iter().for_each(&mut *send);
            self.apply(ready.take_committed_entries());
            let save = self.raw.mut_store().accept(ready.take_entries(), ready.hs());
            if ready.must_sync() {
                self.raw.store().store.save(&[save])?;
            }
            ready.take_persisted_messages().into_iter().for_each(&mut *send);

            let mut light = self.raw.advance(ready);
            if let Some(commit) = light.commit_index() {
                self.raw.mut_store().state.commit = commit;
            }
            light.take_messages().into_iter().for_each(&mut *send);
            self.apply(light.take_committed_entries());
            self.raw.advance_apply();
        }
        let applied = self.raw.raft.raft_log.applied;
        self.raw.mut_store().compact_if_due(applied)?;
        Ok(self.proposals)
    }

    fn is_leader(&self) -> bool {
        self.raw.raft.state == StateRole::Leader
    }
}
