//! Restarting, and finding the snapshot to restore.

use raft::eraftpb::Snapshot;

use super::DiskStorage;
use crate::error::{Error, Result};
use crate::format::Malformed;
use crate::format::snapshot::Header;
use crate::snapshot::{Request, SnapshotReader, SnapshotRequest};

/// Where an application starts from.
#[derive(Debug)]
#[must_use = "restore the snapshot, and give `applied` to `raft::Config`"]
#[non_exhaustive]
pub struct Restart {
    /// The value for `raft::Config::applied`.
    pub applied: u64,
    /// What the state machine must restore to be at that index.
    pub snapshot: Option<SnapshotReader>,
}

impl DiskStorage {
    /// Where to start from, by the store's own knowledge: the newest snapshot or the applied mark,
    /// whichever is further. Call it before `RawNode::new`.
    pub fn restart(&self) -> Result<Restart> {
        let marked = self.group.lock().state.applied;
        self.restart_at(marked)
    }

    /// The same for a state machine that knows its own durable applied index: 0 if it has nothing.
    ///
    /// The commit index rises to `applied`. It is an error if the log does not reach that far, or
    /// if the state machine is behind the log's start and no snapshot bridges the gap.
    pub fn restart_at(&self, applied: u64) -> Result<Restart> {
        let log = self.group.lock_existing()?;
        let state = &log.state;
        let restores =
            state.snapshot_index() > applied && state.snapshot_index() >= state.compacted;
        // The index of the founding membership holds nothing to apply.
        let founding =
            u64::from(state.compacted == 1 && matches!(state.memberships[..], [(1, _), ..]));
        let applied = if restores { state.snapshot_index() } else { applied.max(founding) };
        log.term_of("the applied index", applied)?;
        if applied > 0 && state.memberships.first().is_some_and(|(first, _)| *first > applied) {
            return Err(Error::Invalid {
                what: "applied index",
                reason: "the membership at it is not known",
            });
        }
        // Raft panics on a membership that it cannot restore.
        if let Some(Err(Malformed(reason))) = state.membership_at(applied).map(|m| m.validate()) {
            return Err(Error::Invalid { what: "stored membership", reason });
        }
        drop(log);
        let snapshot = if restores { self.open_snapshot()? } else { None };
        let applied = snapshot.as_ref().map_or(applied, SnapshotReader::index);
        self.set_commit(applied)?;
        let mut log = self.group.lock();
        // Whoever took a request before this restart will not answer it.
        (log.restarts_at, log.snapshots.request) = (Some(applied), Request::None);
        Ok(Restart { applied, snapshot })
    }

    /// Opens the newest snapshot, if there is one.
    pub fn open_snapshot(&self) -> Result<Option<SnapshotReader>> {
        let log = self.group.lock_existing()?;
        let Some(&info) = log.state.snapshot() else { return Ok(None) };
        let file = log.snapshots.file(self.group.id, &info);
        drop(log);
        SnapshotReader::open(&self.engine().dir, file, &info).map(Some)
    }

    /// Raft's need for a snapshot that is missing, too old, or lacks the recipient.
    ///
    /// It is given out once. Answer it with [`create_snapshot`](Self::create_snapshot) or
    /// [`stream_snapshot`](Self::stream_snapshot); only after that can raft ask again.
    pub fn take_snapshot_request(&self) -> Option<SnapshotRequest> {
        let request = &mut self.group.lock().snapshots.request;
        let Request::Made(made) = *request else { return None };
        *request = Request::Taken;
        Some(made)
    }

    /// Whether a `MsgSnapshot` with this snapshot may be given to raft: its body is here, or it is
    /// so old that raft will ignore it. Drop the message otherwise; the leader tries again.
    pub fn has_snapshot(&self, snapshot: &Snapshot) -> bool {
        let log = self.group.lock();
        Header::described_by(snapshot).is_ok_and(|(header, _)| {
            header.index < log.state.commit
                || log.snapshots.staged.iter().any(|staged| staged.header == header)
                || log.current_snapshot().is_some_and(|(current, _)| current == header)
        })
    }
}
