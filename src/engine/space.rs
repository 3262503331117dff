//! Sharing a volume: how much the log may take, and giving back what it can do without.
//!
//! The store's *share* is what its log takes plus what is free. The log leaves a part of that as a
//! reserve, because a full log gets shorter only by a snapshot, which needs room first.
//!
//! Where groups share segments, compacting one of them frees none: the entries of the others must be
//! moved, and that needs room too. So the log also leaves a segment's worth for moving, and gives
//! back what is dead in it before a snapshot takes that room.

use std::collections::BTreeMap;

use super::relocate::Urgency;
use super::{Engine, GroupHandle};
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
    /// What is left free beside the reserve, so that any one segment can be emptied.
    moving_room: u64,
    /// What the next snapshot is expected to need.
    claimed: u64,
}

/// What a driver plans by. It is as of the last measurement, which is at most a second old.
#[derive(Clone, Copy, Debug, Default)]
pub struct Volume {
    /// What a snapshot could take, and what new entries could. Both count the log's idle room.
    pub free: u64,
    pub for_entries: u64,
    /// The entries of all groups that are not compacted.
    pub live_bytes: u64,
    pub groups: u64,
}

impl Volume {
    /// The most that the log could take, were all of it compacted.
    pub fn share(self) -> u64 {
        self.free.saturating_add(self.live_bytes)
    }
}

#[derive(Debug, Default)]
pub struct Plans {
    volume: Volume,
    /// Room that the log leaves for a snapshot, by group, with the size of the store's other files
    /// at the time. Snapshots of different groups can take turns, so the largest claim counts.
    claims: BTreeMap<u64, (u64, u64)>,
}

impl Space {
    fn reserve(self) -> u64 {
        (self.share / PARTS).min(LARGEST_RESERVE).max(self.claimed)
    }

    /// What new entries may take.
    pub fn for_appending(self) -> u64 {
        self.beyond_reserve().saturating_sub(self.moving_room)
    }

    /// What entries may take that are moved before anything has been refused.
    pub fn beyond_reserve(self) -> u64 {
        self.free.saturating_sub(self.reserve())
    }

    /// Whether taking `bytes` comes near the room for moving. The margin is for file systems that
    /// count blocks as free which they give to nobody, as ext4 does with 2% of them, up to 16 MiB.
    fn endangers_moving(self, bytes: u64) -> bool {
        let margin = (self.share / PARTS).min(LARGEST_RESERVE) / 2;
        self.moving_room > 0 && self.free.saturating_sub(bytes) < self.moving_room + margin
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
        let mut core = self.core();
        core.tail.limit = Limit { bytes, entries: self.options.segment_entries };
        // Older segments may be from before the limit fell.
        let oldest = core.tail.segments().next().map_or(0, |segment| segment.len());
        let moving_room =
            if core.groups.len() > 1 { bytes.max(oldest).min(share / PARTS) } else { 0 };
        let live_bytes = core.tail.segments().map(|segment| segment.live()).sum();
        let groups = core.groups.len() as u64;
        drop(core);
        let (idle, others) = (self.idle_bytes(), self.dir.usage().other_bytes());
        let mut plans = self.plans.lock();
        // What has been written since a claim was made is taken to be that snapshot.
        let left =
            |&(bytes, before): &(u64, u64)| bytes.saturating_sub(others.saturating_sub(before));
        let space = Space {
            free,
            share,
            moving_room,
            claimed: plans.claims.values().map(left).max().unwrap_or(0),
        };
        let free = free.saturating_add(idle);
        let for_entries = Space { free, ..space }.for_appending();
        plans.volume = Volume { free, for_entries, live_bytes, groups };
        Ok(space)
    }

    pub fn volume(&self) -> Volume {
        self.plans.lock().volume
    }

    /// The same as of now.
    pub fn measure_volume(&self) -> Result<Volume> {
        self.measure_space().map(|_| self.volume())
    }

    /// Keeps new entries from taking the last `bytes` of the volume, until the group claims none.
    pub fn claim(&self, group: &GroupHandle, bytes: Option<u64>) {
        let (others, mut plans) = (self.dir.usage().other_bytes(), self.plans.lock());
        match bytes {
            Some(bytes) => _ = plans.claims.insert(group.id(), (bytes, others)),
            None => _ = plans.claims.remove(&group.id()),
        }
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

    /// Gives back the space that the log can do without, until new entries could take `wanted`.
    pub(super) fn give_back_space(&self, wanted: u64) -> Result<()> {
        self.give_back_idle_space()?;
        // One burst in any case, because a volume can refuse what it counts as free.
        loop {
            let moved = self.note_outcome("moving", self.relocate(Urgency::DiskFull));
            // Even if it was another thread that moved.
            self.give_back_idle_space()?;
            if !moved || self.measure_space()?.for_appending() >= wanted {
                return Ok(());
            }
        }
    }

    /// Gives back all that takes no moving of entries.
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
    fn anticipate(&self, bytes: u64) -> Result<()> {
        let is_running = self.core().is_running();
        if is_running && self.measure_space()?.endangers_moving(bytes) {
            self.reclaim(bytes);
        }
        Ok(())
    }

    fn reclaim(&self, bytes: u64) {
        if self.core().is_running() {
            // Under a kind that the maintainer repeats, or a failure would never be cleared.
            self.note_outcome("deleting", self.give_back_space(bytes).map(|()| true));
        }
    }
}
