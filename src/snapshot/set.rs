//! One group's snapshots: published, arrived, arriving, on offer and asked for.

use std::sync::{Arc, Weak};

use crate::disk::{Name, SnapshotName, Stage};
use crate::format::record::SnapshotInfo;
use crate::format::snapshot::{Header, Stream};

/// Raft installs the snapshot that it was given last, so two cover one arriving meanwhile.
const MOST_STAGED: usize = 2;

/// Raft's need for a snapshot that the store does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SnapshotRequest {
    /// The node that it is for.
    pub to: u64,
    /// The lowest applied index at which a snapshot will do.
    pub min_index: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Request {
    #[default]
    None,
    Made(SnapshotRequest),
    /// The application knows, and is not asked again until it has made or given up a snapshot.
    Taken,
}

/// A received snapshot that is whole and durable, and waits for raft to install it.
#[derive(Debug)]
pub struct Staged {
    pub header: Header,
    pub info: SnapshotInfo,
}

/// A snapshot that is streamed from a live view to one node.
#[derive(Debug)]
pub struct Offer {
    pub header: Header,
    pub to: u64,
}

#[derive(Debug, Default)]
pub enum Arrival {
    #[default]
    None,
    /// An `IncomingSnapshot` owns the file.
    Receiving,
    /// After a restart it is not known what the file holds.
    Paused { name: SnapshotName, verified: Option<Box<(Header, Stream)>> },
}

#[derive(Debug, Default)]
pub struct SnapshotSet {
    /// The files of the snapshots in the group's state. Readers hold them to keep them.
    pub published: Vec<Arc<Name>>,
    pub staged: Vec<Staged>,
    pub arrival: Arrival,
    pub offers: Vec<Weak<Offer>>,
    /// The indexes after which transfers want the log kept.
    pub pins: Vec<Weak<u64>>,
    pub request: Request,
    /// The file of a snapshot that was found damaged, and is not to be sent again.
    pub damaged: Option<u64>,
}

pub fn file_name(group: u64, info: &SnapshotInfo) -> Name {
    Name::Snapshot(SnapshotName { group, index: info.index, file: info.file }, Stage::Whole)
}

impl SnapshotSet {
    pub fn file(&self, group: u64, info: &SnapshotInfo) -> Arc<Name> {
        let name = file_name(group, info);
        self.published.iter().find(|held| ***held == name).expect("it is published").clone()
    }

    /// Forgets the received snapshots that raft can no longer install, and returns their files.
    pub fn discard_before(&mut self, group: u64, commit: u64) -> Vec<Name> {
        let mut surplus = self.staged.len().saturating_sub(MOST_STAGED);
        let stale = self.staged.extract_if(.., |staged| {
            let is_surplus = surplus > 0;
            surplus = surplus.saturating_sub(1);
            is_surplus || staged.info.index < commit
        });
        let mut files: Vec<Name> = stale.map(|staged| file_name(group, &staged.info)).collect();
        if let Arrival::Paused { name, .. } = self.arrival
            && name.index < commit
        {
            self.arrival = Arrival::None;
            files.push(Name::Snapshot(name, Stage::Arriving));
        }
        files
    }

    /// Keeps the log after `index` from compaction, while the pin is held.
    pub fn pin(&mut self, index: u64) -> Arc<u64> {
        let pin = Arc::new(index);
        self.pins.retain(|pin| pin.strong_count() > 0);
        self.pins.push(Arc::downgrade(&pin));
        pin
    }

    pub fn pinned(&self) -> impl Iterator<Item = u64> {
        self.pins.iter().filter_map(Weak::upgrade).map(|index| *index)
    }
}
