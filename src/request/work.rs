//! The state machine that the application brings, and what it is given to do.

use std::io;

use raft::eraftpb::{ConfChangeV2, ConfState, Entry};

use super::Reply;
use super::handle::Query;
use crate::driver::{Job, MembershipChange};
use crate::error::Result;
use crate::snapshot::SnapshotReader;
use crate::store::SnapshotWriter;

/// The state as of one moment, which writes itself out later and on another thread.
pub type View = Box<dyn FnOnce(&mut SnapshotWriter) -> io::Result<()> + Send>;

/// The application's replicated state, as a [`Node`](crate::Node) or a [`Host`](crate::Host) drives it.
///
/// `Output` is what a proposal returns to whoever made it: implement `StateMachine<u64>` for a
/// number, say, and plain `StateMachine` for nothing.
///
/// An error from `apply` or `restore` stops the node. So a command that is merely bad must be
/// passed over, in the same way on every node.
pub trait StateMachine<Output = ()> {
    /// Applies a committed proposal. Raft's own entries, which have neither data nor context or
    /// else change the membership, do not come here.
    fn apply(&mut self, entry: &Entry) -> io::Result<Output>;

    /// Freezes the state as it is now. It should be quick: clone a persistent map, or take a
    /// database's read snapshot.
    fn freeze(&mut self) -> io::Result<View>;

    /// Replaces the whole state with what a [`View`] wrote.
    fn restore(&mut self, snapshot: &mut SnapshotReader) -> io::Result<()>;

    /// For a state that is durable by itself: the index of the last entry, or of the last restored
    /// snapshot, that it would still hold after a power cut; 0 if it is empty.
    ///
    /// Such a state is never copied into a local snapshot. The log is compacted up to this index,
    /// and a follower that needs a snapshot gets it straight from a [`View`].
    fn durable_index(&mut self) -> Option<u64> {
        None
    }

    /// Hears that the entry at `index` has changed the membership. `change.context` is the context
    /// that it was proposed with. Keep what that says in the state, so that snapshots carry it.
    ///
    /// Every replica hears of the same changes, so one that has been added again may hear of its
    /// earlier removal. Stop it only on [`Event::Removed`](crate::Event::Removed).
    fn membership_changed(
        &mut self,
        index: u64,
        change: &ConfChangeV2,
        membership: &ConfState,
    ) -> io::Result<()> {
        let _ = (index, change, membership);
        Ok(())
    }
}

/// A task of the driver's, with those who wait for it.
pub enum Work<M, O> {
    Restore(Box<SnapshotReader>),
    /// Each reply has the position of its entry.
    Apply(Vec<Entry>, Vec<(usize, Reply<O>)>),
    Membership(Box<MembershipChange>),
    Snapshot(Box<SnapshotWriter>),
    Read(Vec<Query<M>>),
}

impl<M, O> Work<M, O> {
    /// About how much memory it holds.
    pub fn bytes(&self) -> u64 {
        let entry = |entry: &Entry| size_of::<Entry>() + entry.data.len() + entry.context.len();
        match self {
            Work::Apply(entries, _) => entries.iter().map(entry).sum::<usize>() as u64,
            _ => 0,
        }
    }
}

impl<M: StateMachine<O>, O> Work<M, O> {
    /// Returns the writing of a snapshot, which is for another thread. An error stops the replica.
    pub fn perform(self, machine: &mut M) -> Result<Option<Job>> {
        match self {
            Work::Restore(mut snapshot) => machine.restore(&mut snapshot)?,
            Work::Apply(entries, replies) => {
                let mut replies = replies.into_iter().peekable();
                for (at, entry) in entries.iter().enumerate() {
                    let output = machine.apply(entry)?;
                    if let Some((_, reply)) = replies.next_if(|(own, _)| *own == at) {
                        reply.send(Ok(output));
                    }
                }
            }
            Work::Membership(made) => {
                machine.membership_changed(made.index, &made.change, &made.membership)?;
            }
            // The writer tells the driver how it has ended.
            Work::Snapshot(writer) => match machine.freeze() {
                Ok(view) => return Ok(Some(Box::new(move || _ = writer.write_with(view)))),
                Err(error) => _ = writer.write_with(|_| Err(error)),
            },
            Work::Read(queries) => queries.into_iter().for_each(|query| query(Ok(machine))),
        }
        Ok(None)
    }
}
