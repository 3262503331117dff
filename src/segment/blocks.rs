//! One group's verified blocks out of an extent.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;

use super::Collector;
use crate::format::block::{self, BlockHead};
use crate::format::frame::{self, FrameHeader, HEADER_LEN, PREFIX_LEN, Prefix, Salt};
use crate::format::wire::Reader;
use crate::format::{Decoded, Malformed};

/// An entry that is this long is most of the buffer that it was read into, and may keep that.
pub const WORTH_SHARING: usize = 1 << 20;

#[derive(Debug)]
pub struct Blocks {
    /// The extent, and where it is in the file.
    bytes: Bytes,
    offset: u64,
    sound: Vec<(BlockHead, Range<usize>)>,
    faults: Vec<(Range<u64>, Malformed)>,
    cursor: Option<Cursor>,
}

/// Where the last read ended, so that the next need not unpack or pass the same entries again.
#[derive(Debug)]
struct Cursor {
    block: usize,
    index: u64,
    rest: Bytes,
    /// The length of the decompressed block that `rest` holds on to, or 0.
    held: usize,
}

/// How to treat the blocks of other groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Others {
    /// Their heads are believed. If one lies, entries are missed, and that is noticed.
    Skip,
    Verify,
}

impl Blocks {
    pub fn find(bytes: Bytes, offset: u64, salt: Salt, group: u64, others: Others) -> Self {
        let (mut sound, mut faults, mut at) = (Vec::new(), Vec::new(), 0);
        let open =
            |at: usize| frame::open_block(bytes.get(at..).unwrap_or(&[]), salt, offset + at as u64);
        while at < bytes.len() {
            let prefix = Prefix::decode(&bytes[at..]);
            let len = prefix.map_or(0, |prefix| prefix.block_len() as usize);
            let next = prefix.map_or(bytes.len(), |prefix| at + len + usize::from(prefix.gap));
            let head =
                prefix.and_then(|_| BlockHead::decode(&mut Reader(&bytes[at + PREFIX_LEN..])));
            at = match head {
                Ok(head) if head.group != group && others == Others::Skip => next,
                _ => match open(at).and(head) {
                    Ok(head) => {
                        sound.extend(
                            (head.group == group).then_some((head, at + PREFIX_LEN..at + len)),
                        );
                        next
                    }
                    Err(why) => {
                        // Its length may be wrong too. The next frame can be found without it.
                        let frame = FrameHeader::find(salt, offset + at as u64, &bytes[at..]);
                        let frame = frame.map(|(start, _)| (start - offset) as usize + HEADER_LEN);
                        let next = open(next).map_or(frame.unwrap_or(bytes.len()), |_| next);
                        faults.push((offset + at as u64..offset + next as u64, why));
                        next
                    }
                },
            };
        }
        Blocks { bytes, offset, sound, faults, cursor: None }
    }

    /// Gives `into` what it wants before `until`, up to the first entry that no sound block has.
    pub fn give(&mut self, until: u64, into: &mut Collector) {
        let mut block = self.position(into.wanted.start);
        while into.wants_before(until)
            && self.sound.get(block).is_some_and(|(head, _)| head.first <= into.wanted.start)
        {
            if let Err(why) = self.give_block(block, until, into) {
                let (_, body) = self.sound.remove(block);
                let start = self.offset + (body.start - PREFIX_LEN) as u64;
                return self.faults.push((start..self.offset + body.end as u64, why));
            }
            block += 1;
        }
    }

    fn give_block(&mut self, block: usize, until: u64, into: &mut Collector) -> Decoded<()> {
        let (head, body) = &self.sound[block];
        let Cursor { index, rest, held, .. } = match self.cursor.take() {
            Some(cursor) if cursor.block == block && cursor.index <= into.wanted.start => cursor,
            _ => {
                let (held, rest) = match block::decode(&self.bytes[body.clone()])?.1 {
                    Cow::Borrowed(packed) => (0, self.bytes.slice_ref(packed)),
                    Cow::Owned(packed) => (packed.len(), packed.into()),
                };
                Cursor { block, index: head.first, rest, held }
            }
        };
        let indexes = index..head.end().min(until);
        let shared = Some(&rest).filter(|rest| rest.len() >= WORTH_SHARING);
        let passed = into.take(indexes, head.term, &rest, shared)?;
        self.cursor =
            Some(Cursor { block, index: into.wanted.start, rest: rest.slice(passed..), held });
        Ok(())
    }

    fn position(&self, index: u64) -> usize {
        self.sound.partition_point(|(head, _)| head.end() <= index)
    }

    /// Where and why no block has entry `index`, and the next entry that one has.
    pub fn explain(&self, index: u64) -> (Range<u64>, Malformed, Option<u64>) {
        let next = self.position(index);
        let after = self.sound[..next].last().map_or(0, |(_, body)| body.end) as u64 + self.offset;
        let end = self.offset + self.bytes.len() as u64;
        let unexplained = (after..end, Malformed("entries are missing"));
        let fault = self
            .faults
            .iter()
            .filter(|(bytes, _)| bytes.start >= after)
            .min_by_key(|it| it.0.start);
        let (bytes, why) = fault.cloned().unwrap_or(unexplained);
        (bytes, why, self.sound.get(next).map(|(head, _)| head.first))
    }

    /// Lets go of the buffer that the extent was read into.
    pub fn detach(&mut self) {
        self.bytes = Bytes::copy_from_slice(&self.bytes);
        self.cursor.take_if(|cursor| cursor.held == 0);
    }

    pub fn heap_bytes(&self) -> usize {
        let held = self.cursor.as_ref().map_or(0, |cursor| cursor.held);
        self.bytes.len() + held + size_of_val(&self.sound[..])
    }
}
