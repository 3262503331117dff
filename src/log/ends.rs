//! The two ends of a log, readable without a lock. Raft asks for them many times for each entry.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::GroupLog;

/// A sequence lock: `version` is odd while the other fields change, and differs afterwards.
#[derive(Debug, Default)]
pub struct Ends {
    version: AtomicU64,
    first: AtomicU64,
    last: AtomicU64,
    /// The entries from here to `last` have `last_term`.
    last_term_from: AtomicU64,
    last_term: AtomicU64,
}

impl Ends {
    /// There is one caller at a time, who holds the log's lock.
    pub fn publish(&self, log: &GroupLog) {
        let compacted = (log.state.compacted, log.state.compacted_term);
        let (from, term) =
            log.spans.last().map_or(compacted, |span| (span.indexes.start, span.term));
        let version = self.version.load(Relaxed);
        self.version.store(version + 1, Relaxed);
        fence(Release);
        // In this order, a reader that asks for `first` and then `last` never finds them crossed.
        self.last.store(log.last, Release);
        self.first.store(log.state.compacted + 1, Release);
        self.last_term_from.store(from, Relaxed);
        self.last_term.store(term, Relaxed);
        self.version.store(version + 2, Release);
    }

    #[inline]
    pub fn first(&self) -> u64 {
        self.first.load(Acquire)
    }

    #[inline]
    pub fn last(&self) -> u64 {
        self.last.load(Acquire)
    }

    /// The term of one of the newest entries. For any other, or during a change, ask the log.
    #[inline]
    pub fn term(&self, index: u64) -> Option<u64> {
        let version = self.version.load(Acquire);
        let newest = self.last_term_from.load(Relaxed)..=self.last.load(Relaxed);
        let term = self.last_term.load(Relaxed);
        fence(Acquire);
        let is_steady = version.is_multiple_of(2) && self.version.load(Relaxed) == version;
        (is_steady && newest.contains(&index)).then_some(term)
    }
}
