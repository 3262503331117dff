//! The groups of a store at one moment, and the reading of their entries.
//!
//! Entries are read by the engine's own code, so a tool fails exactly where a node would.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use raft::eraftpb::Entry;

use super::progress::Meter;
use crate::disk::{Dir, Name};
use crate::error::{Damage, Error, Result};
use crate::log::Group;
use crate::segment::{Collector, Descriptors, Segment};
use crate::state::GroupState;

const READ_AT_ONCE: u64 = 1 << 20;
const ENTRIES_AT_ONCE: u64 = 16 << 10;

#[derive(Debug)]
pub struct StoreView {
    pub files: Descriptors,
    pub groups: BTreeMap<u64, GroupView>,
}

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
    /// A running store keeps these files, as it does the places' segments.
    _snapshots: Vec<Arc<Name>>,
}

/// Consecutive entries of one term, in one run of one segment.
#[derive(Debug)]
pub struct Place {
    pub indexes: Range<u64>,
    pub term: u64,
    pub segment: Arc<Segment>,
    pub run: u32,
}

impl StoreView {
    pub fn new<'a>(dir: &Dir, groups: impl IntoIterator<Item = &'a Arc<Group>>) -> Self {
        let groups = groups.into_iter().map(|group| (group.id, GroupView::of(group)));
        let groups = groups.filter(|(_, group)| !group.state.provisional).collect();
        StoreView { files: Descriptors::new(dir.clone()), groups }
    }

    pub fn group(&self, group: u64) -> Result<&GroupView> {
        self.groups.get(&group).ok_or(Error::NoSuchGroup { group })
    }

    /// Passes the entries of `range` to `visit`, up to the first that is damaged.
    pub fn read(
        &self,
        id: u64,
        range: Range<u64>,
        meter: &Meter,
        mut visit: impl FnMut(&mut [Entry]) -> Result<()>,
    ) -> Result<()> {
        let group = self.group(id)?;
        let mut next = range.start;
        while next < range.end {
            let Some(place) = group.place(next) else {
                let lost = group.lost.iter().find(|damage| entries(damage).contains(&next));
                return Err(lost.expect("what has no place is lost").clone().into());
            };
            let wanted = next..place.indexes.end.min(range.end);
            next = wanted.end;
            place.read(&self.files, id, wanted, |entries| {
                let bytes = entries.iter().map(|entry| entry.data.len() + entry.context.len() + 1);
                meter.add(bytes.sum::<usize>() as u64);
                visit(entries)
            })?;
        }
        Ok(())
    }
}

/// The entries that some damage costs.
pub fn entries(damage: &Damage) -> Range<u64> {
    damage.entries.as_ref().map_or(0..0, |lost| *lost.start()..lost.end().saturating_add(1))
}

impl GroupView {
    fn of(group: &Group) -> Self {
        let log = group.lock();
        let places = log.spans.iter().map(|span| Place {
            indexes: span.indexes.clone(),
            term: span.term,
            segment: span.segment.clone(),
            run: span.run,
        });
        GroupView {
            state: log.state.clone(),
            last: log.last.max(log.state.commit),
            places: places.collect(),
            lost: Vec::new(),
            bytes: log.spans.bytes_from(0),
            _snapshots: log.snapshots.published.clone(),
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

impl Place {
    /// Passes on all of `wanted` that comes before any damage, which names the rest.
    pub fn read(
        &self,
        files: &Descriptors,
        group: u64,
        mut wanted: Range<u64>,
        mut visit: impl FnMut(&mut [Entry]) -> Result<()>,
    ) -> Result<()> {
        let Place { segment, run, .. } = self;
        while !wanted.is_empty() {
            let until = wanted.end.min(wanted.start + ENTRIES_AT_ONCE);
            let mut wants = Collector::new(wanted.start..until, Some(READ_AT_ONCE));
            let read = segment
                .locate(files, *run, until, &wants)
                .and_then(|reads| segment.read(files, &reads, group, until, &mut wants));
            wanted.start += wants.entries.len() as u64;
            visit(&mut wants.entries)?;
            if let Err(Error::Damaged(damage)) = read {
                return Err(damage.affecting(group, wanted.start..=wanted.end - 1).into());
            }
            read?;
        }
        Ok(())
    }
}
