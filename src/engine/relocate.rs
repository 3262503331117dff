//! Moving the last entries out of mostly dead segments, so that idle groups do not pin them.
//!
//! The sparsest segments go first, and only while the disk holds too much that is dead. Their
//! entries are gathered and then written in one burst. Cold data therefore collects in dense
//! segments, which are never chosen, instead of being carried along with every new one.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slog::warn;

use super::Engine;
use super::write::Purpose;
use crate::error::{Error, Result};
use crate::format::block::Block;
use crate::format::header::FIRST_FRAME;
use crate::log::Group;
use crate::log::rules::{Decision, Rules};
use crate::segment::Segment;

/// The most that one burst gathers in memory, if a segment is larger.
const LARGEST_BURST: u64 = 64 << 20;
const READ_AT_ONCE: u64 = 1 << 20;

/// Entries on their way, packed so that they hold on to no read buffer.
struct Parcel {
    group: Arc<Group>,
    generation: u64,
    block: Block,
}

impl Engine {
    pub(super) fn relocate(&self) -> Result<bool> {
        let victims = self.choose_victims();
        if victims.is_empty() {
            return Ok(false);
        }
        // For each victim, the ranges that groups still have in it.
        let mut holdings = vec![Vec::new(); victims.len()];
        for group in self.groups() {
            let log = group.lock();
            for span in log.spans.iter() {
                if let Ok(at) =
                    victims.binary_search_by_key(&span.segment.number, |victim| victim.number)
                {
                    holdings[at].push((group.clone(), log.generation, span.indexes.clone()));
                }
            }
        }
        let (mut parcels, mut gathered) = (Vec::new(), 0);
        for (victim, holdings) in victims.iter().zip(holdings) {
            if victim.live() > victim.len() / 256 {
                victim.prefetch(&self.descriptors)?;
            }
            for (group, generation, indexes) in holdings {
                if gathered >= 2 * LARGEST_BURST {
                    break;
                }
                match self.gather(&group, generation, indexes, &mut parcels) {
                    Err(Error::Damaged(damage)) => {
                        warn!(self.options.logger, "entries cannot be moved"; "error" => %damage);
                        victim.is_stuck.store(true, Relaxed);
                    }
                    bytes => gathered += bytes?,
                }
            }
        }
        // So that what a group had in many segments becomes one run.
        parcels.sort_by_key(|parcel| (parcel.group.id, parcel.block.indexes.start));
        parcels.into_iter().try_for_each(|parcel| self.deliver(parcel))?;
        self.flush()?;
        Ok(true)
    }

    fn burst(&self) -> u64 {
        self.options.segment_limit().min(LARGEST_BURST)
    }

    /// By number. Sealed segments may take 7/4 of what is live in them, and three segments more.
    fn choose_victims(&self) -> Vec<Arc<Segment>> {
        let mut core = self.core.lock();
        // One group's log is freed from its start, by compaction alone.
        if core.groups.len() < 2 {
            return Vec::new();
        }
        // Only frames count. The header and the unused end would be the same wherever they went.
        let frames = |segment: &Segment| segment.written().saturating_sub(FIRST_FRAME);
        let waste = |segment: &Segment| match segment.is_stuck.load(Relaxed) {
            true => 0,
            false => frames(segment) as i64 - (segment.live() * 7 / 4) as i64,
        };
        let sizes = core.tail.sealed.values().map(|segment| frames(segment));
        let usual_len = sizes.max().unwrap_or(0).min(self.options.segment_limit()) as i64;
        let mut excess: i64 = core.tail.sealed.values().map(|segment| waste(segment)).sum();
        // Only a burst that helped earns another, so an idle store comes to rest.
        if excess <= 3 * usual_len || core.waste_tackled.is_some_and(|before| excess >= before) {
            return Vec::new();
        }
        core.waste_tackled = Some(excess);
        let mut victims: Vec<_> =
            core.tail.sealed.values().filter(|segment| waste(segment) > 0).cloned().collect();
        drop(core);
        victims.sort_by_cached_key(|segment| segment.live() * 1024 / segment.written());
        let mut live = 0;
        victims.retain(|segment| {
            let is_chosen = excess > usual_len && live < self.burst();
            (excess, live) = (excess - waste(segment), live + segment.live());
            is_chosen
        });
        victims.sort_by_key(|segment| segment.number);
        victims
    }

    /// Returns the bytes gathered. What the group has dropped meanwhile is passed over.
    fn gather(
        &self,
        group: &Arc<Group>,
        generation: u64,
        mut indexes: Range<u64>,
        parcels: &mut Vec<Parcel>,
    ) -> Result<u64> {
        let mut gathered = 0;
        loop {
            indexes.start = indexes.start.max(group.lock().state.compacted + 1);
            if indexes.is_empty() || gathered >= LARGEST_BURST {
                return Ok(gathered);
            }
            let entries = match self.read(group, indexes.clone(), Some(READ_AT_ONCE)) {
                Err(Error::OutsideLog { .. } | Error::NoSuchGroup { .. }) => return Ok(gathered),
                entries => entries?,
            };
            for block in Block::pack(&entries, self.options.compress_log) {
                indexes.start = block.indexes.end;
                gathered += block.max_len();
                parcels.push(Parcel { group: group.clone(), generation, block });
            }
        }
    }

    /// Writes the entries again, if they are still the group's.
    fn deliver(&self, Parcel { group, generation, block }: Parcel) -> Result<()> {
        let (last, len) = (block.indexes.end - 1, block.packed.len() as u64);
        let moved = self.submit_as(Purpose::Move, &group, vec![block], |Rules { log, .. }| {
            let is_wanted = log.generation == generation && last > log.state.compacted;
            if is_wanted { Ok(Decision::default()) } else { Err(log.outside("entry", last)) }
        });
        match moved {
            Ok(_) => self.dir.meters.bytes_moved.add(len),
            Err(Error::OutsideLog { .. } | Error::NoSuchGroup { .. }) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
