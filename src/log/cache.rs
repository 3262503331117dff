//! The newest entries of each group, within one budget for the store.
//!
//! The cache owns its bytes. An entry's own `Bytes` may be a slice of a network buffer of any size,
//! which holding it would keep alive unseen; and under prost there is nothing to share.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::{Group, Ticket};
use crate::format::block;
use crate::segment::Collector;

/// What a cached block costs beside its bytes.
const OVERHEAD: u64 = 160;

#[derive(Debug)]
struct Block {
    indexes: Range<u64>,
    term: u64,
    packed: Bytes,
    serial: u64,
}

/// Packed blocks that reach to the log's end without a gap.
#[derive(Debug, Default)]
pub struct Cache(VecDeque<Block>);

impl Cache {
    /// Forgets the entries from `index` on.
    pub fn truncate(&mut self, index: u64) {
        while self.0.back().is_some_and(|block| block.indexes.start >= index) {
            self.0.pop_back();
        }
        if let Some(block) = self.0.back_mut() {
            block.indexes.end = block.indexes.end.min(index);
        }
    }

    /// Forgets the blocks that end before `index`.
    pub fn compact(&mut self, index: u64) {
        self.drop_front(|block| block.indexes.end <= index);
    }

    fn drop_front(&mut self, is_dropped: impl Fn(&Block) -> bool) {
        while self.0.front().is_some_and(&is_dropped) {
            self.0.pop_front();
        }
        if self.0.len() <= self.0.capacity() / 8 {
            self.0.shrink_to(2 * self.0.len());
        }
    }

    /// The first cached index, or one beyond any log.
    pub fn start(&self) -> u64 {
        self.0.front().map_or(u64::MAX, |block| block.indexes.start)
    }

    /// Gives `into` all that it still wants, which is from [`start`](Self::start) on.
    pub fn read(&self, into: &mut Collector) {
        if into.is_done() {
            return;
        }
        if into.room.is_none() {
            into.entries.reserve((into.wanted.end - into.wanted.start) as usize);
        }
        let from = self.0.partition_point(|block| block.indexes.end <= into.wanted.start);
        for block in self.0.range(from..) {
            let Block { indexes, term, packed, .. } = block;
            // Entries keep the whole block alive only if they are a good part of it.
            let wanted = indexes.end.min(into.wanted.end) - into.wanted.start;
            let shares = 4 * wanted >= indexes.end - indexes.start
                && into.room.is_none_or(|room| room >= packed.len() as u64 / 4);
            into.take(indexes.clone(), *term, packed, shares).expect("we packed them");
            if into.is_done() {
                break;
            }
        }
    }
}

/// The order in which cached blocks of all groups are evicted: oldest first. A block stays until it
/// is durable, whatever the budget, so that what was submitted can be read without waiting.
#[derive(Debug)]
pub struct CacheBudget {
    limit: u64,
    used: u64,
    /// A block that its group drops early is still paid for until its turn.
    charges: VecDeque<Charge>,
    evicted: u64,
}

#[derive(Debug)]
struct Charge {
    group: Arc<Group>,
    bytes: u64,
    ticket: Ticket,
}

impl CacheBudget {
    pub fn new(limit: u64) -> Self {
        CacheBudget { limit, used: 0, charges: VecDeque::new(), evicted: 0 }
    }

    /// Adds a block of batch `ticket` at the end of `group`'s `cache`.
    pub fn add(
        &mut self,
        group: &Arc<Group>,
        cache: &mut Cache,
        ticket: Ticket,
        block: block::Block,
    ) {
        let block::Block { indexes, term, packed, .. } = block;
        let bytes = packed.len() as u64 + OVERHEAD;
        cache.truncate(indexes.start);
        let serial = self.evicted + self.charges.len() as u64;
        cache.0.push_back(Block { indexes, term, packed, serial });
        self.charges.push_back(Charge { group: group.clone(), bytes, ticket });
        self.used += bytes;
    }

    /// Gets back within the budget. The caller holds no group's lock.
    pub fn evict(&mut self, durable: Ticket) {
        while self.used > self.limit && self.charges[0].ticket <= durable {
            let Charge { group, bytes, .. } = self.charges.pop_front().expect("it was just seen");
            (self.used, self.evicted) = (self.used - bytes, self.evicted + 1);
            group.lock().cache.drop_front(|block| block.serial < self.evicted);
        }
    }
}
