//! Reading entries out of segments, at a cost in proportion to what is returned.
//!
//! The disk is read an extent at a time. What a call leaves of its last extent is kept for the next,
//! so a caller that asks for one entry after another has each byte read once.
//!
//! Direct writes and buffered reads must not meet on one file, so a segment is read directly until it
//! is sealed, and through the kernel's cache only after that.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::blocks::{Blocks, Others, WORTH_SHARING};
use super::descriptors::Descriptors;
use super::recent::Recent;
use super::{Collector, Contents, Scan, Segment, load_runs};
use crate::damage::Damage;
use crate::disk::{BufferPool, Dir, Handle};
use crate::error::{Error, Result};
use crate::format::index::{self, Extent};
use crate::format::{block, frame};
use crate::fs::Mode;
use crate::sync::Mutex;

/// One call reads no more than this, unless one block is larger. No entry keeps a buffer of up to this
/// length, so it can be used again.
const LONGEST_READ: u64 = WORTH_SHARING as u64;
/// Below this length, the allocator has memory at hand that was used before.
const POOLED_READ: u64 = 64 << 10;
/// From this length up, filling the kernel's cache takes longer than reading the device.
const LONG_READ: u64 = 256 << 10;
/// Reading over a gap this short is cheaper than a second read.
const SHORT_GAP: u64 = 8 << 10;
/// About what protobuf adds to a packed entry.
const MESSAGE_OVERHEAD: u64 = 8;
const KEPT_LISTS_BYTES: usize = 2 << 20;
const KEPT_EXTENTS_BYTES: usize = 8 << 20;
/// A longer extent is one entry, which is read only if it fits.
const LONGEST_KEPT: u32 = 2 * block::TARGET_LEN as u32;

/// Consecutive entries of one group and term, in one run of one segment.
#[derive(Clone, Debug)]
pub struct Location {
    pub indexes: Range<u64>,
    pub term: u64,
    pub segment: Arc<Segment>,
    pub run: u32,
}

/// A run's first index, and its extents.
type List = (u64, Vec<Extent>);

#[derive(Debug)]
pub struct SegmentReader {
    descriptors: Descriptors,
    /// How sealed segments are read.
    mode: Mode,
    buffers: BufferPool,
    /// By segment and run.
    lists: Mutex<Recent<(u64, u32), List>>,
    /// By segment and offset.
    leftovers: Mutex<Recent<(u64, u32), Blocks>>,
}

/// The extents that hold a collector's next entries, each with the index after its last.
type Wanted = Vec<(Extent, u64)>;

fn select(first: u64, extents: &[Extent], until: u64, wants: &Collector) -> Wanted {
    let end = |extent: &Extent| first + u64::from(extent.before) + u64::from(extent.count);
    let from = extents.partition_point(|extent| end(extent) <= wants.wanted.start);
    let (mut selected, mut bytes, mut size) = (Wanted::new(), 0, 0);
    for extent in &extents[from..] {
        let (len, count) = (u64::from(extent.len), u64::from(extent.count));
        let wanted = (end(extent) - wants.wanted.start).min(count);
        size += len * wanted / count + MESSAGE_OVERHEAD * wanted;
        bytes += len + selected.last().map_or(0, |(last, _)| extent.gap_after(last).min(SHORT_GAP));
        let is_full = bytes > LONGEST_READ || wants.room.is_some_and(|room| size > room);
        if is_full && !selected.is_empty() {
            break;
        }
        selected.push((*extent, end(extent)));
        if end(extent) >= until.min(wants.wanted.end) {
            break;
        }
    }
    selected
}

impl SegmentReader {
    pub fn new(dir: Dir) -> Self {
        SegmentReader {
            descriptors: Descriptors::new(dir),
            mode: Mode::Read,
            buffers: BufferPool::default(),
            lists: Mutex::new(Recent::new(KEPT_LISTS_BYTES)),
            leftovers: Mutex::new(Recent::new(KEPT_EXTENTS_BYTES)),
        }
    }

    /// One that sees what the device holds, and not what the kernel remembers.
    pub fn past_the_cache(dir: Dir) -> Self {
        SegmentReader { mode: Mode::ReadDirect, ..Self::new(dir) }
    }

    pub fn dir(&self) -> &Dir {
        self.descriptors.dir()
    }

    /// Gives `into` at least its next entry, which is in `location`, or tells it that this does not
    /// fit. Damage names the entries from there up to the next that can be read.
    pub fn read(&self, group: u64, location: &Location, into: &mut Collector) -> Result<()> {
        self.read_some(group, location, into).map_err(|error| match error {
            Error::Damaged(damage) if damage.entries.is_none() => {
                damage.affecting(group, into.wanted.start..=location.indexes.end - 1).into()
            }
            error => error,
        })
    }

    fn read_some(&self, group: u64, location: &Location, into: &mut Collector) -> Result<()> {
        let (segment, start) = (&location.segment, into.wanted.start);
        let (wanted, mode) = self.locate(location, into)?;
        let Some(&(first, end)) = wanted.first() else {
            let path = self.dir().path_of(*segment.name);
            return Err(Damage::at(path, segment.written(), "the index is wrong").into());
        };
        if first.count == 1 && into.refuses(block::least_message_len(first.len.into())) {
            return Ok(());
        }
        let kept = self.leftovers.lock().take(&(segment.number, first.offset));
        if let Some(mut blocks) = kept {
            blocks.give(end.min(location.indexes.end), into);
            // The extent may have grown since it was read.
            if into.is_done() || into.wanted.start > start {
                self.keep(segment, (first, end), blocks, into);
                return Ok(());
            }
        }
        into.expect(wanted[wanted.len() - 1].1);
        for near in wanted.chunk_by(|(last, _), (next, _)| next.gap_after(last) <= SHORT_GAP) {
            // Later blocks of an open segment may still be on their way to the disk.
            let start = u64::from(near[0].0.offset);
            let range = start..near[near.len() - 1].0.end().min(segment.written()).max(start);
            let file = self.file_for(segment, mode, &range)?;
            let all = match range.end - range.start {
                POOLED_READ..=LONGEST_READ => file.read_pooled(range, &self.buffers)?,
                _ => file.read(range)?,
            };
            for &(extent, end) in near {
                let within = |offset: u64| all.len().min((offset - start) as usize);
                let bytes = all.slice(within(extent.offset.into())..within(extent.end()));
                let mut blocks = give(&file, bytes, (extent, end), group, location, into)?;
                if into.is_done() {
                    if into.wanted.start < end && extent.len <= LONGEST_KEPT {
                        blocks.detach();
                        self.keep(segment, (extent, end), blocks, into);
                    }
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn file_for(&self, segment: &Segment, mode: Mode, range: &Range<u64>) -> Result<Arc<Handle>> {
        let file = self.descriptors.get(segment.number, mode)?;
        let is_long = mode == Mode::Read && range.end - range.start >= LONG_READ;
        if is_long && !file.is_cached(range.start.midpoint(range.end)) {
            return self.descriptors.get(segment.number, Mode::ReadDirect).or(Ok(file));
        }
        Ok(file)
    }

    fn keep(
        &self,
        segment: &Segment,
        (extent, end): (Extent, u64),
        blocks: Blocks,
        of: &Collector,
    ) {
        if of.wanted.start < end {
            let bytes = blocks.heap_bytes();
            self.leftovers.lock().put((segment.number, extent.offset), blocks, bytes);
        }
    }

    fn locate(&self, location: &Location, wants: &Collector) -> Result<(Wanted, Mode)> {
        let Location { indexes: Range { end: until, .. }, ref segment, run, .. } = *location;
        let (start, len) = match &*segment.contents.lock() {
            Contents::Sealed(lists) => lists.of(run as usize),
            contents @ (Contents::Open(index) | Contents::Held(index)) => {
                let is_open = matches!(contents, Contents::Open(_));
                let found = index.runs.get(run as usize).zip(index.extents.get(run as usize));
                let wanted =
                    found.map(|(run, extents)| select(run.head.first, extents, until, wants));
                return Ok((
                    wanted.unwrap_or_default(),
                    if is_open { Mode::ReadDirect } else { self.mode },
                ));
            }
        };
        let kept = self.lists.lock().take(&(segment.number, run));
        let list = match kept {
            Some(list) => list,
            None => {
                let bytes =
                    self.descriptors.get(segment.number, self.mode)?.read(start..start + len)?;
                let body = frame::open_block(&bytes, segment.salt, start);
                let Ok(list) = body.and_then(|(_, body)| index::decode_extents(body)) else {
                    self.rebuild_index(segment)?;
                    return self.locate(location, wants);
                };
                list
            }
        };
        let (wanted, bytes) = (select(list.0, &list.1, until, wants), size_of_val(&list.1[..]));
        self.lists.lock().put((segment.number, run), list, bytes);
        Ok((wanted, self.mode))
    }

    /// The index holds nothing that the frames do not, so damage to it loses nothing.
    fn rebuild_index(&self, segment: &Segment) -> Result<()> {
        let open = || self.dir().open_required(*segment.name, self.mode);
        let scan = Scan::of(open()?, segment.salt, Some(segment.written()))?;
        let broken = scan.breaks().next().map(|broken| broken.damage.clone());
        // Runs are known by their numbers, which a break shifts. A break also hides sound blocks, which
        // the lists that are whole still lead to.
        let index = match broken {
            None => scan.index,
            Some(damage) => {
                let runs = load_runs(&open()?, segment.salt, segment.written())?;
                scan.index.complete(runs.ok_or(damage)?)
            }
        };
        *segment.contents.lock() = Contents::Held(index);
        segment.condemn();
        Ok(())
    }

    /// Draws a sealed segment into the kernel's cache, ahead of many small reads.
    pub fn prefetch(&self, segment: &Segment) -> Result<()> {
        let file = self.descriptors.get(segment.number, Mode::Read)?;
        let mut piece = vec![0; segment.written().min(LONGEST_READ) as usize];
        let mut offsets = (0..segment.written()).step_by(piece.len());
        offsets.try_for_each(|offset| file.read_at(&mut piece, offset).map(drop))
    }

    /// Lets go of a segment whose file is about to be reused or deleted.
    pub fn forget(&self, segment: u64) {
        self.descriptors.close(segment);
    }

    /// Frees the buffers that no read is using.
    pub fn trim_buffers(&self) {
        self.buffers.clear();
    }

    /// Lets go of all descriptors and buffers.
    pub fn close(&self) {
        self.descriptors.close_all();
        self.trim_buffers();
    }
}

/// Gives `into` all that it wants of one extent, whose entries end before `end`.
fn give(
    file: &Handle,
    bytes: Bytes,
    (extent, end): (Extent, u64),
    group: u64,
    location: &Location,
    into: &mut Collector,
) -> Result<Blocks> {
    let until = end.min(location.indexes.end);
    let attempt = |others, into: &mut Collector| {
        let mut blocks =
            Blocks::find(bytes.clone(), extent.offset.into(), location.segment.salt, group, others);
        blocks.give(until, into);
        if into.wants_before(until) { Err(Box::new(blocks)) } else { Ok(blocks) }
    };
    attempt(Others::Skip, into).or_else(|_| attempt(Others::Verify, into)).map_err(|blocks| {
        let first = into.wanted.start;
        let (bytes, why, next) = blocks.explain(first);
        let end = next.filter(|&next| next > first).map_or(until, |next| next.min(until));
        file.damage_in(bytes, why).affecting(group, first..=end - 1).into()
    })
}
