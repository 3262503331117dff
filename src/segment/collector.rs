//! Gathering the answer to one call of `entries`.

use std::ops::Range;

use bytes::Bytes;
use raft::eraftpb::Entry;

use crate::format::entry::Packed;
use crate::format::wire::Reader;
use crate::format::{Decoded, ensure};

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

    /// Takes what is wanted of `indexes`, which `packed` begins with.
    pub fn take(&mut self, indexes: Range<u64>, term: u64, packed: &Bytes) -> Decoded<()> {
        let taken = self.wanted.start..indexes.end.min(self.wanted.end);
        if taken.is_empty() {
            return Ok(());
        }
        ensure(indexes.start <= taken.start, "entries are missing")?;
        let mut rest = Reader(packed);
        for _ in indexes.start..taken.start {
            Packed::next(&mut rest)?;
        }
        self.entries.reserve(rest.0.len().min((taken.end - taken.start) as usize));
        for index in taken.clone() {
            let entry = Packed::next(&mut rest)?;
            if !self.admits(|| entry.message_len(index, term)) {
                self.wanted = index..index;
                return Ok(());
            }
            self.entries.push(entry.to_entry(index, term, packed));
        }
        // With no room at all, the next block need not be read to learn that it does not fit.
        self.wanted = taken.end..if self.room == Some(0) { taken.end } else { self.wanted.end };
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
