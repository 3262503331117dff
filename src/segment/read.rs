//! Reading entries out of a segment.
//!
//! Direct and buffered I/O must not meet on one file, so a segment is read directly until it is
//! sealed, and through the kernel's cache only after that.

use std::ops::Range;

use super::{Collector, Contents, Descriptors, Scan, Segment};
use crate::disk::Scanner;
use crate::error::{Damage, Result};
use crate::format::block::{self, Stretch};
use crate::format::frame::{self, PREFIX_LEN, Prefix};
use crate::format::index::{self, Extent};
use crate::format::wire::Reader;
use crate::format::{Malformed, ensure};
use crate::fs::Mode;

/// One read takes no more than this, unless one block is larger.
const LONGEST_READ: u64 = 4 << 20;
/// Reading over a gap this short is cheaper than a second read.
const SHORT_GAP: u64 = 8 << 10;
/// About what protobuf adds to a packed entry.
const MESSAGE_OVERHEAD: u64 = 8;

/// The reads that fetch a collector's next entries.
#[derive(Debug)]
pub struct Reads {
    ranges: Vec<Range<u64>>,
    entries: u64,
    mode: Mode,
}

impl Reads {
    /// For the entries before `until`, of a run that begins at `first`.
    fn plan(first: u64, extents: &[Extent], until: u64, wants: &Collector, mode: Mode) -> Self {
        let mut reads = Reads { ranges: Vec::new(), entries: 0, mode };
        let (mut next, mut bytes, mut size) = (first, 0, 0);
        for extent in extents {
            let count = u64::from(extent.count);
            next = next.saturating_add(count);
            let wanted = next.saturating_sub(wants.wanted.start).min(count);
            if wanted == 0 {
                continue;
            }
            let mut start = u64::from(extent.offset);
            if let Some(last) = reads.ranges.pop_if(|last| start <= last.end + SHORT_GAP) {
                (start, bytes) = (last.start, bytes - (last.end - last.start));
            }
            reads.ranges.push(start..extent.end());
            reads.entries += wanted;
            bytes += extent.end() - start;
            size += u64::from(extent.len) * wanted / count + MESSAGE_OVERHEAD * wanted;
            let is_enough =
                next >= until.min(wants.wanted.end) || wants.room.is_some_and(|room| size > room);
            if is_enough || bytes >= LONGEST_READ {
                break;
            }
        }
        reads
    }
}

impl Segment {
    /// Finds the next entries that `wants` lacks, in one run and before `until`.
    pub fn locate(
        &self,
        files: &Descriptors,
        run: u32,
        until: u64,
        wants: &Collector,
    ) -> Result<Reads> {
        let run = run as usize;
        let (start, len) = match &*self.contents.lock() {
            Contents::Sealed(lists) => lists.of(run),
            contents @ (Contents::Open(index) | Contents::Held(index)) => {
                let is_open = matches!(contents, Contents::Open(_));
                let mode = if is_open { Mode::ReadDirect } else { Mode::Read };
                let (Some(found), Some(extents)) = (index.runs.get(run), index.extents.get(run))
                else {
                    let path = files.dir.path_of(*self.name);
                    return Err(Damage::at(path, self.written(), "the index is wrong").into());
                };
                return Ok(Reads::plan(found.stretch.first, extents, until, wants, mode));
            }
        };
        let list = files.get(self.number, Mode::Read)?.read(start..start + len)?;
        match frame::open_block(&list, self.salt, start)
            .and_then(|(_, body)| index::decode_extents(body))
        {
            Ok((first, extents)) => Ok(Reads::plan(first, &extents, until, wants, Mode::Read)),
            Err(_) => {
                self.rebuild_index(files)?;
                self.locate(files, run as u32, until, wants)
            }
        }
    }

    /// The index holds nothing that the frames do not, so damage to it loses nothing.
    fn rebuild_index(&self, files: &Descriptors) -> Result<()> {
        let mut scanner = Scanner::new(files.dir.open_required(*self.name, Mode::Read)?, self.salt);
        let scan = Scan::of(&mut scanner)?;
        if scan.last_frame.end != self.written() {
            return Err(scanner.file().damage(scan.last_frame.end, scan.fault()).into());
        }
        *self.contents.lock() = Contents::Held(scan.index);
        Ok(())
    }

    /// Gives `into` at least one entry of `group` before `until`, or tells it that none fits.
    pub fn read(
        &self,
        files: &Descriptors,
        reads: &Reads,
        group: u64,
        until: u64,
        into: &mut Collector,
    ) -> Result<()> {
        let file = files.get(self.number, reads.mode)?;
        let wanted = into.wanted.clone();
        let mut offset = 0;
        for range in &reads.ranges {
            let bytes = file.read(range.clone())?;
            into.entries
                .reserve(bytes.len().min(reads.entries.min(wanted.end - wanted.start) as usize));
            offset = range.start;
            while offset < range.end && !into.is_done() && into.wanted.start < until {
                let rest = bytes.get((offset - range.start) as usize..).unwrap_or_default();
                let mut take = || {
                    let prefix = Prefix::decode(rest)?;
                    // An unverified head is good enough to pass a block by: if it lies, the
                    // entries that it hides are missed, and that is noticed.
                    let head = Stretch::decode(&mut Reader(&rest[PREFIX_LEN..]))?;
                    if head.group == group && head.end() > into.wanted.start {
                        let (_, body) = frame::open_block(rest, self.salt, offset)?;
                        let (stretch, packed) = block::decode(&bytes, body)?;
                        into.take(stretch.first..stretch.end().min(until), stretch.term, &packed)?;
                    }
                    Ok(prefix.block_len() + u64::from(prefix.gap))
                };
                offset += take().map_err(|why: Malformed| {
                    let (offset, why) =
                        self.first_bad_block(&bytes, range.start..offset).unwrap_or((offset, why));
                    file.damage(offset, why)
                })?;
            }
        }
        let progress = ensure(into.wanted != wanted, "entries are missing");
        Ok(progress
            .map_err(|why| file.damage(reads.ranges.first().map_or(offset, |r| r.start), why))?)
    }

    /// A block that was passed by unverified may be what led a read astray. `bytes` begin `range`.
    fn first_bad_block(&self, bytes: &[u8], range: Range<u64>) -> Option<(u64, Malformed)> {
        let mut offset = range.start;
        while offset < range.end {
            let rest = bytes.get((offset - range.start) as usize..).unwrap_or_default();
            match frame::open_block(rest, self.salt, offset) {
                Ok((prefix, _)) => offset += prefix.block_len() + u64::from(prefix.gap),
                Err(why) => return Some((offset, why)),
            }
        }
        None
    }

    /// Draws a sealed segment into the kernel's cache, ahead of many small reads.
    pub fn prefetch(&self, files: &Descriptors) -> Result<()> {
        let file = files.get(self.number, Mode::Read)?;
        let mut piece = vec![0; 1 << 20];
        (0..self.written())
            .step_by(1 << 20)
            .try_for_each(|at| file.read_at(&mut piece, at).map(drop))
    }
}
