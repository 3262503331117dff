//! Reading all frames of a segment, past any damage. Recovery stops at the first.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use super::progress::Meter;
use crate::disk::{Found, Handle, Scanner};
use crate::error::{Damage, Result};
use crate::format::block::Stretch;
use crate::format::entry::Packed;
use crate::format::frame::{PREFIX_LEN, Salt};
use crate::format::index::{Index, Run};
use crate::format::wire::{Reader, decompress};
use crate::format::{Decoded, Malformed, ensure};
use crate::segment::{Contents, Segment};

/// A longer block holds one entry. Its checksum is verified, but it is not unpacked in memory.
const LONGEST_UNPACKED: u64 = 4 << 20;
const REPORT_INTERVAL: u64 = 1 << 20;

/// Whole frames that follow each other.
#[derive(Debug)]
pub struct Piece {
    pub index: Index,
    pub numbers: RangeInclusive<u64>,
    pub bytes: Range<u64>,
}

impl Piece {
    /// A segment that consists of this piece alone, so that no read of it meets the damage.
    pub fn into_segment(self, number: u64, salt: Salt) -> (Arc<Segment>, Vec<Run>) {
        let (runs, end) = (self.index.runs.clone(), self.bytes.end);
        (Segment::new(number, salt, end, end, Contents::Held(self.index)), runs)
    }
}

/// Bytes that should be frames and are not.
#[derive(Debug)]
pub struct Break {
    pub damage: Damage,
    /// Where the next whole frame begins.
    pub end: u64,
}

#[derive(Debug)]
pub struct Frames {
    pub pieces: Vec<Piece>,
    pub breaks: Vec<Break>,
    /// What stands after the last of them, and where.
    pub stop: (Found, u64),
}

impl Frames {
    /// Reads up to `end` if that is known, and otherwise to an end mark or the last frame.
    pub fn scan(file: Handle, salt: Salt, end: Option<u64>, meter: &Meter) -> Result<Self> {
        let mut scanner = Scanner::new(file, salt);
        let (mut pieces, mut breaks) = (Vec::<Piece>::new(), Vec::<Break>::new());
        let (mut blocks, mut reported) = (Vec::new(), 0);
        let stop = loop {
            let start = scanner.offset;
            if start >= reported + REPORT_INTERVAL {
                meter.add(start - std::mem::replace(&mut reported, start));
            }
            let found = next_frame(&mut scanner, &mut blocks)?;
            if end.map_or(found == Found::EndMark, |end| start >= end) {
                break (found, start);
            }
            let why = match found {
                Found::Frame { number } => {
                    let before = pieces.last().filter(|piece| piece.bytes.end == start);
                    if before.is_none_or(|piece| piece.numbers.end() + 1 == number) {
                        extend(&mut pieces, number, start..scanner.offset, &blocks);
                        continue;
                    }
                    Malformed("a frame is out of order")
                }
                Found::Broken(why) => why,
                Found::EndMark | Found::Nothing => Malformed("a frame is missing"),
            };
            scanner.offset = start;
            let goes_on = scanner.skip_to_later_frame()?.is_some();
            let resumes = if goes_on { Some(scanner.offset) } else { end };
            match (resumes, breaks.last_mut()) {
                (None, _) => {}
                (Some(end), Some(last)) if last.end == start => last.end = end,
                (Some(end), _) => {
                    breaks.push(Break { damage: scanner.file().damage(start, why), end });
                }
            }
            if !goes_on {
                break (found, start);
            }
        };
        meter.add(end.unwrap_or(stop.1).saturating_sub(reported));
        Ok(Frames { pieces, breaks, stop })
    }
}

type Block = (Stretch, Range<u64>);

fn extend(pieces: &mut Vec<Piece>, number: u64, bytes: Range<u64>, blocks: &[Block]) {
    if pieces.last().is_none_or(|piece| piece.bytes.end != bytes.start) {
        pieces.push(Piece {
            index: Index::default(),
            numbers: number..=number,
            bytes: bytes.clone(),
        });
    }
    let piece = pieces.last_mut().expect("there is one by now");
    (piece.numbers, piece.bytes.end) = (*piece.numbers.start()..=number, bytes.end);
    for (stretch, block) in blocks {
        piece.index.add_block(*stretch, block.start as u32, (block.end - block.start) as u32);
    }
}

/// [`Scanner::next`], but a frame whose entries do not unpack counts as broken.
fn next_frame(scanner: &mut Scanner, blocks: &mut Vec<Block>) -> Result<Found> {
    blocks.clear();
    let (mut sound, mut unseen) = (Ok(()), Vec::new());
    let found = scanner.next(|block, shown| {
        let len = block.end - block.start - PREFIX_LEN as u64;
        if shown.len() as u64 == len {
            sound = sound.and(unpack(shown));
        } else if len <= LONGEST_UNPACKED {
            unseen.push(block.end - len..block.end);
        }
        let stretch = Stretch::decode(&mut Reader(shown));
        sound = sound.and(stretch.map(|stretch| blocks.push((stretch, block))));
    })?;
    if !matches!(found, Found::Frame { .. }) {
        return Ok(found);
    }
    for body in unseen {
        sound = sound.and(unpack(&scanner.file().read(body)?));
    }
    Ok(sound.map_or_else(Found::Broken, |()| found))
}

fn unpack(body: &[u8]) -> Decoded<()> {
    let mut fields = Reader(body);
    let count = Stretch::decode(&mut fields)?.count;
    let plain;
    let mut packed = match fields.varint()? {
        0 => fields,
        len if len > LONGEST_UNPACKED => return Ok(()),
        len => {
            plain = decompress(fields.0, len)?;
            Reader(&plain)
        }
    };
    (0..count).try_for_each(|_| Packed::next(&mut packed).map(drop))?;
    ensure(packed.is_empty(), "a block has bytes after its entries")
}
