//! What raft asks of the store.

use std::sync::Weak;
use std::task::Waker;

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, Storage, StorageError};

use super::DiskStorage;
use crate::error::Error;
use crate::format::snapshot::Header;
use crate::log::Fetches;
use crate::snapshot::{Request, SnapshotRequest};

/// Raft panics on such an error and prints it with `Debug`, so that must be the readable form.
fn fault(error: Error) -> raft::Error {
    struct Fault(Error);

    impl std::fmt::Debug for Fault {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            std::fmt::Display::fmt(&self.0, f)
        }
    }

    impl std::fmt::Display for Fault {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            std::fmt::Display::fmt(&self.0, f)
        }
    }

    impl std::error::Error for Fault {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }

    StorageError::Other(Box::new(Fault(error))).into()
}

impl Storage for DiskStorage {
    /// The membership is the one in force at the applied index that [`DiskStorage::restart`] gives.
    fn initial_state(&self) -> raft::Result<RaftState> {
        // A node that starts takes all that it finds for durable.
        self.change(|_| Ok(Default::default())).map_err(fault)?;
        let log = self.group.lock();
        let mut hard_state = HardState::default();
        let state = &log.state;
        (hard_state.term, hard_state.vote, hard_state.commit) =
            (state.term, state.vote, state.commit);
        let membership = state.membership_at(log.restarts_at.unwrap_or(state.recovery_point()));
        Ok(RaftState::new(
            hard_state,
            membership.map_or_else(ConfState::default, |m| (&**m).into()),
        ))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let range = low..high.max(low);
        match self.engine().read_or_fetch(&self.group, range, max_size.into(), context) {
            Ok(Some(entries)) => Ok(entries),
            Ok(None) => Err(StorageError::LogTemporarilyUnavailable.into()),
            Err(Error::OutsideLog { index, oldest, .. }) if index <= oldest => {
                Err(StorageError::Compacted.into())
            }
            Err(Error::OutsideLog { .. }) => Err(StorageError::Unavailable.into()),
            Err(error) => Err(fault(error)),
        }
    }

    #[inline]
    fn term(&self, index: u64) -> raft::Result<u64> {
        if let Some(term) = self.group.ends.term(index) {
            return Ok(term);
        }
        let log = self.group.lock();
        log.term(index).ok_or_else(|| match index < log.state.compacted {
            true => StorageError::Compacted.into(),
            false => StorageError::Unavailable.into(),
        })
    }

    #[inline]
    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.group.ends.first())
    }

    #[inline]
    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.group.ends.last())
    }

    /// Gives the metadata and a small descriptor; [`DiskStorage::send_snapshot`] gives the body. If
    /// no snapshot will do, [`DiskStorage::take_snapshot_request`] says so.
    fn snapshot(&self, request_index: u64, to: u64) -> raft::Result<Snapshot> {
        let mut log = self.group.lock();
        let min_index = request_index.max(log.state.compacted).max(1);
        // 0 is no node: a caller that only wants to see the snapshot.
        let will_do = |header: &Header| {
            header.index >= min_index && (to == 0 || header.membership.contains(to))
        };
        let mut offers = log.snapshots.offers.iter().filter_map(Weak::upgrade);
        if let Some(offer) = offers.find(|offer| offer.to == to && will_do(&offer.header)) {
            return Ok(offer.header.describe(None));
        }
        if let Some((header, info)) = log.current_snapshot().filter(|(header, _)| will_do(header)) {
            return Ok(header.describe(Some(info.len)));
        }
        if log.snapshots.request == Request::None {
            let with_recipient =
                log.state.memberships.iter().rev().take_while(|(_, m)| m.contains(to));
            let joined = with_recipient.last().map_or(0, |(index, _)| *index);
            let min_index = min_index.max(joined).max(log.state.snapshot_index());
            log.snapshots.request = Request::Made(SnapshotRequest { to, min_index });
        }
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}

impl DiskStorage {
    /// From now on, entries that a leader must read from disk for a lagging follower are read on
    /// another thread. When `waker` is woken, pass each of [`take_fetched`](Self::take_fetched) to
    /// `RawNode::on_entries_fetched`.
    pub fn fetch_in_background(&self, waker: Waker) {
        let mut log = self.group.lock();
        log.fetches.get_or_insert_with(|| Box::new(Fetches::new(waker.clone()))).waker =
            waker.clone();
    }

    /// Raft's reads that can be answered now. Their entries are kept until the next call.
    pub fn take_fetched(&self) -> Vec<GetEntriesContext> {
        self.group.lock().fetches.as_mut().map_or_else(Vec::new, |fetches| fetches.announce())
    }
}
