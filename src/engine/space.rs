//! Sharing a volume: how much the log may take, and giving back what it can do without.
//!
//! The store's *share* is what its log takes plus what is free. The log leaves a part of that as a
//! reserve, because a full log gets shorter only by a snapshot, which needs room first.

use super::Engine;
use super::relocate::Urgency;
use crate::disk::Reclaim;
use crate::error::Result;
use crate::log::{Limit, Writable};
use crate::options::LEAST_SEGMENT;

/// A segment, and the reserve, are at most this part of the share.
const PARTS: u64 = 8;
const LARGEST_RESERVE: u64 = 32 << 20;

/// The volume at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    free: u64,
    share: u64,
}

impl Space {
    fn reserve(self) -> u64 {
        (self.share / PARTS).min(LARGEST_RESERVE)
    }

    /// What new entries may take.
    pub fn for_appending(self) -> u64 {
        self.free.saturating_sub(self.reserve())
    }

    /// What entries may take that are moved in order to free more.
    pub fn for_moving(self) -> u64 {
        self.free
    }

    /// Whether the log may hold `idle` bytes that it does not use yet. It leaves as much to others.
    pub fn affords_idle(self, idle: u64) -> bool {
        idle <= self.for_appending()
    }

    /// The same once `more` of the free space has become idle too.
    pub fn affords_more_idle(self, idle: u64, more: u64) -> bool {
        self.affords_idle(idle + 2 * more)
    }
}

impl Engine {
    /// Measures the volume, and fits the size of segments to it. One that took most of the volume
    /// could be freed only once the whole log is compacted.
    pub(super) fn measure_space(&self) -> Result<Space> {
        let free = self.dir.free_bytes()?;
        let share = free.saturating_add(self.dir.usage().log_bytes());
        // A power of two, so that it does not change with every file that others write.
        let fitting = 1 << (share / PARTS).max(LEAST_SEGMENT).ilog2();
        let bytes = self.options.segment_limit().min(fitting);
        self.core().tail.limit = Limit { bytes, entries: self.options.segment_entries };
        Ok(Space { free, share })
    }

    /// The bytes of log files that are freed, or prepared and not yet written.
    pub(super) fn idle_bytes(&self) -> u64 {
        let core = self.core();
        let used: u64 = core.tail.segments().map(|segment| core.tail.len_needed(segment)).sum();
        self.dir.usage().log_bytes().saturating_sub(used)
    }

    /// Frees the segments that no log needs, the one that is being written too.
    pub(super) fn free_dead_log(&self) -> Result<()> {
        let mut core = self.core_for_rolling()?;
        if core.tail.active.as_ref().is_some_and(|open| open.segment.live() == 0) {
            let newest = core.queue.newest;
            core.tail.retire(newest);
        }
        drop(core);
        self.seal_and_free()?;
        self.flush()
    }

    /// Gives back all the space that the log can do without.
    pub(super) fn give_back_space(&self) -> Result<()> {
        loop {
            self.give_back_idle_space()?;
            if !self.note_outcome("moving", self.relocate(Urgency::DiskFull)) {
                return Ok(());
            }
        }
    }

    /// The same without moving entries.
    pub(super) fn give_back_idle_space(&self) -> Result<()> {
        self.free_dead_log()?;
        self.give_back_spare_room()
    }

    /// The part of that which needs no record: freed files, and room that was prepared.
    pub(super) fn give_back_spare_room(&self) -> Result<()> {
        self.note_outcome("deleting", self.dispose_of_all().map(|()| true));
        let _growing = self.next_segment.lock();
        let core = self.core();
        let mut cut = Vec::new();
        for Writable { segment, file } in core.tail.writable() {
            let needed = core.tail.len_needed(segment);
            if needed < segment.len() {
                segment.set_len(needed);
                cut.push((file.clone(), needed));
            }
        }
        drop(core);
        cut.into_iter().try_for_each(|(file, len)| file.truncate(len))
    }
}

impl Reclaim for Engine {
    fn reclaim(&self) {
        if self.core().is_running() {
            // Under a kind that the maintainer repeats, or a failure would never be cleared.
            self.note_outcome("deleting", self.give_back_space().map(|()| true));
        }
    }
}
