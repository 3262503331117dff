//! What the application brings.

use std::io;

use raft::eraftpb::{ConfChangeV2, ConfState, Entry};

use crate::snapshot::SnapshotReader;
use crate::store::SnapshotWriter;

/// The state as of one moment, which writes itself out later and on another thread.
pub type View = Box<dyn FnOnce(&mut SnapshotWriter) -> io::Result<()> + Send>;

/// The application's replicated state, as a [`Node`](crate::Node) drives it.
///
/// An error from `apply` or `restore` stops the node. So a command that is merely bad must be
/// passed over, in the same way on every node.
pub trait StateMachine {
    /// Applies a committed proposal. Raft's own entries, which have neither data nor context or
    /// else change the membership, do not come here.
    fn apply(&mut self, entry: &Entry) -> io::Result<()>;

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

    /// Hears that the entry at `index` has changed the membership. Keep what its context says, such
    /// as a new node's address, in the state, so that snapshots carry it.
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
