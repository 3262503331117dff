//! The newest entries of each group, within one budget for the store.
//!
//! The cache owns its bytes. An entry's own `Bytes` may be a slice of a network buffer of any size,
//! which holding it would keep alive unseen; and under prost there is nothing to share.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::Group;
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
        if into.room.is_none() {
            into.entries.reserve((into.wanted.end - into.wanted.start) as usize);
        }
        let from = self.0.partition_point(|block| block.indexes.end <= into.wanted.start);
        for block in self.0.range(from..) {
            into.take(block.indexes.clone(), block.term, &block.packed).expect("we packed them");
            if into.is_done() {
                break;
            }
        }
    }
}

/// The order in which cached blocks of all groups are evicted: oldest first.
#[derive(Debug)]
pub struct CacheBudget {
    limit: u64,
    used: u64,
    /// Group and cost. A block that its group drops early is still paid for until its turn.
    blocks: VecDeque<(Arc<Group>, u64)>,
    evicted: u64,
}

impl CacheBudget {
    pub fn new(limit: u64) -> Self {
        CacheBudget { limit, used: 0, blocks: VecDeque::new(), evicted: 0 }
    }

    /// Adds a block at the end of `group`'s `cache`. [`evict`](Self::evict) must follow.
    pub fn add(
        &mut self,
        group: &Arc<Group>,
        cache: &mut Cache,
        indexes: Range<u64>,
        term: u64,
        packed: &[u8],
    ) {
        let cost = packed.len() as u64 + OVERHEAD;
        if cost > self.limit {
            return cache.compact(u64::MAX);
        }
        cache.truncate(indexes.start);
        let serial = self.evicted + self.blocks.len() as u64;
        cache.0.push_back(Block { indexes, term, packed: Bytes::copy_from_slice(packed), serial });
        self.blocks.push_back((group.clone(), cost));
        self.used += cost;
    }

    /// Gets back within the budget. The caller holds no group's lock.
    pub fn evict(&mut self) {
        while self.used > self.limit {
            let (group, cost) = self.blocks.pop_front().expect("something is used");
            (self.used, self.evicted) = (self.used - cost, self.evicted + 1);
            group.lock().cache.drop_front(|block| block.serial < self.evicted);
        }
    }
}
