//! One group as it was at one moment. Its files stay on disk while this exists.

use std::ops::Range;
use std::sync::Arc;

use super::Spans;
use crate::damage::Damage;
use crate::disk::Name;
use crate::segment::Place;
use crate::state::GroupState;

#[derive(Debug)]
pub struct GroupView {
    pub state: GroupState,
    pub last: u64,
    /// In order. What they leave out is in `lost`.
    pub places: Vec<Place>,
    /// In order, each with its entries. The last may say that the log's end is unknown.
    pub lost: Vec<Damage>,
    /// About how much disk the entries take.
    pub bytes: u64,
    _snapshots: Vec<Arc<Name>>,
}

impl GroupView {
    pub fn new(state: GroupState, last: u64, spans: &Spans, snapshots: &[Arc<Name>]) -> Self {
        GroupView {
            last: last.max(state.commit),
            state,
            places: spans.iter().map(|span| span.place()).collect(),
            lost: Vec::new(),
            bytes: spans.bytes_from(0),
            _snapshots: snapshots.to_vec(),
        }
    }

    pub fn indexes(&self) -> Range<u64> {
        self.state.compacted + 1..self.last + 1
    }

    pub fn place(&self, index: u64) -> Option<&Place> {
        let at = self.places.partition_point(|place| place.indexes.end <= index);
        self.places.get(at).filter(|place| place.indexes.start <= index)
    }
}
