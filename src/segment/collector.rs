//! Gathering the answer to one call of `entries`.

use std::ops::Range;

use bytes::Bytes;
use raft::eraftpb::Entry;

use crate::format::entry::Packed;
use crate::format::wire::Reader;
use crate::format::{Decoded, ensure};

/// Copied entries share buffers of about this size, so one that the caller keeps pins little else.
const SHARED_LEN: usize = 4 << 10;

/// Takes entries in order: the first one always, then while their protobuf sizes fit.
#[derive(Debug)]
pub struct Collector {
    pub entries: Vec<Entry>,
    /// The entries still wanted.
    pub wanted: Range<u64>,
    /// What is left of the size limit.
    pub room: Option<u64>,
}

impl Collector {
    pub fn new(wanted: Range<u64>, max_size: Option<u64>) -> Self {
        Collector { entries: Vec::new(), wanted, room: max_size.filter(|&max| max != u64::MAX) }
    }

    pub fn is_done(&self) -> bool {
        self.wanted.is_empty()
    }

    pub fn wants_before(&self, index: u64) -> bool {
        self.wanted.start < self.wanted.end.min(index)
    }

    /// Makes room for the wanted entries before `end`, which may come from a forged index.
    pub fn expect(&mut self, end: u64) {
        let count = end.min(self.wanted.end).saturating_sub(self.wanted.start);
        self.entries.reserve(count.min(if self.room.is_some() { 0 } else { 1 << 16 }) as usize);
    }

    /// Ends the answer if the next entry, which has at least `len`, cannot fit.
    pub fn refuses(&mut self, len: u64) -> bool {
        let refuses = !self.entries.is_empty() && self.room.is_some_and(|room| len > room);
        if refuses {
            self.wanted.end = self.wanted.start;
        }
        refuses
    }

    /// Takes what is wanted of `indexes`, which `packed` begins with, and returns how many of its
    /// bytes come before the next wanted entry. They are copies, unless `shared` holds `packed`.
    pub fn take(
        &mut self,
        indexes: Range<u64>,
        term: u64,
        packed: &[u8],
        shared: Option<&Bytes>,
    ) -> Decoded<usize> {
        let end = indexes.end.min(self.wanted.end);
        ensure(indexes.start <= self.wanted.start, "entries are missing")?;
        let mut rest = Reader(packed);
        for _ in indexes.start..self.wanted.start.min(end) {
            Packed::next(&mut rest)?;
        }
        self.entries.reserve(rest.0.len().min(end.saturating_sub(self.wanted.start) as usize));
        // Under prost an entry owns its bytes anyway.
        let copies = shared.is_none() && cfg!(feature = "protobuf-codec");
        while self.wants_before(end) {
            let first = self.wanted.start;
            let taken =
                self.pass(&mut rest, end, term, if copies { SHARED_LEN } else { usize::MAX })?;
            let copy = Bytes::copy_from_slice(if copies { taken } else { &[] });
            let mut taken = Reader(if copies { &copy } else { taken });
            // With their number known, entries are built where they stay. Pushing each is a third slower.
            self.entries.extend((first..self.wanted.start).map(|index| {
                let entry = Packed::next(&mut taken).expect("it has been passed");
                entry.to_entry(index, term, shared.unwrap_or(&copy))
            }));
        }
        // With no room at all, the next block need not be read to learn that it does not fit.
        self.refuses(1);
        Ok(packed.len() - rest.0.len())
    }

    /// Takes entries before `end` off `rest`, while they fit and are less than `enough` bytes. They
    /// count as given from then on.
    fn pass<'a>(
        &mut self,
        rest: &mut Reader<'a>,
        end: u64,
        term: u64,
        enough: usize,
    ) -> Decoded<&'a [u8]> {
        let (all, mut left, mut next, mut room) = (rest.0, *rest, self.wanted.start, self.room);
        while next < end && all.len() - left.0.len() < enough {
            let mut after = left;
            let entry = Packed::next(&mut after)?;
            let is_first = self.entries.is_empty() && next == self.wanted.start;
            if !spend(&mut room, || entry.message_len(next, term)) && !is_first {
                self.wanted.end = next;
                break;
            }
            (left, next) = (after, next + 1);
        }
        (*rest, self.wanted.start, self.room) = (left, next, room);
        Ok(&all[..all.len() - left.0.len()])
    }

    /// Takes what is wanted of entries that were read earlier, from the first wanted on.
    pub fn adopt(&mut self, entries: Vec<Entry>) {
        for entry in entries {
            let len = || Packed::of(&entry).message_len(entry.index, entry.term);
            if self.is_done() || !spend(&mut self.room, len) && !self.entries.is_empty() {
                self.wanted.end = self.wanted.start;
                return;
            }
            self.entries.push(entry);
            self.wanted.start += 1;
        }
    }
}

/// Takes an entry's length from what is left of a size limit, and tells whether that had so much.
#[inline]
fn spend(room: &mut Option<u64>, len: impl FnOnce() -> u64) -> bool {
    let Some(room) = room else { return true };
    let left = room.checked_sub(len());
    *room = left.unwrap_or(0);
    left.is_some()
}
