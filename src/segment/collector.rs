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
        if shared.is_some() || cfg!(not(feature = "protobuf-codec")) {
            self.push(&mut rest, end, term, shared.unwrap_or(&Bytes::new()))?;
        }
        while self.wants_before(end) {
            let (mut ahead, mut next, mut room) = (rest, self.wanted.start, self.room);
            loop {
                let entry = Packed::next(&mut ahead)?;
                room = room.map(|room| room.saturating_sub(entry.message_len(next, term)));
                next += 1;
                if next == end || room == Some(0) || rest.0.len() - ahead.0.len() >= SHARED_LEN {
                    break;
                }
            }
            let copy = Bytes::copy_from_slice(&rest.0[..rest.0.len() - ahead.0.len()]);
            let mut copied = Reader(&copy);
            self.push(&mut copied, next, term, &copy)?;
            rest.take((copy.len() - copied.0.len()) as u64)?;
        }
        Ok(packed.len() - rest.0.len())
    }

    /// Takes the entries before `end` off `rest`, which is a part of `source`, while they fit.
    #[inline]
    fn push(&mut self, rest: &mut Reader, end: u64, term: u64, source: &Bytes) -> Decoded<()> {
        for index in self.wanted.start..end {
            let mut after = *rest;
            let entry = Packed::next(&mut after)?;
            if !self.admits(|| entry.message_len(index, term)) {
                self.wanted.end = index;
                return Ok(());
            }
            entry.append_to(&mut self.entries, index, term, source);
            (*rest, self.wanted.start) = (after, index + 1);
        }
        // With no room at all, the next block need not be read to learn that it does not fit.
        self.refuses(1);
        Ok(())
    }

    /// Takes what is wanted of entries that were read earlier, from the first wanted on.
    pub fn adopt(&mut self, entries: Vec<Entry>) {
        for entry in entries {
            if self.is_done()
                || !self.admits(|| Packed::of(&entry).message_len(entry.index, entry.term))
            {
                self.wanted.end = self.wanted.start;
                return;
            }
            self.entries.push(entry);
            self.wanted.start += 1;
        }
    }

    #[inline]
    fn admits(&mut self, len: impl FnOnce() -> u64) -> bool {
        let Some(room) = &mut self.room else { return true };
        let len = len();
        let fits = len <= *room || self.entries.is_empty();
        *room = room.saturating_sub(len);
        fits
    }
}
