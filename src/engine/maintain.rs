//! The keeper's work: sealing and freeing segments, and getting rid of files.
//!
//! A file goes only after the record that frees it is durable, and once its last reader is done.

use std::sync::Arc;

use slog::warn;

use super::{Core, Engine};
use crate::disk::Name;
use crate::error::{Error, Result};
use crate::format::record::Record;
use crate::fs::Mode;
use crate::log::{Full, Ticket};
use crate::stats::Stats;

#[derive(Debug)]
pub struct Trash {
    pub name: Arc<Name>,
    pub after: Ticket,
}

impl Core {
    /// Queues the freeing of sealed segments that no log needs, behind whatever made them so.
    pub(super) fn free_dead_segments(&mut self) -> Option<Ticket> {
        let mut ticket = None;
        self.tail.sealed.retain(|&number, segment| {
            let is_dead = segment.live() == 0;
            if is_dead {
                let after =
                    self.queue.add_record(self.queue.newest_frame, Record::SegmentFreed { number });
                self.trash.push(Trash { name: segment.name.clone(), after });
                ticket = Some(after);
            }
            !is_dead
        });
        ticket
    }
}

impl Engine {
    /// Does the most urgent piece of work, and tells whether there was any. A kind of work that
    /// fails does not hold up the others, and is tried again at the next tick.
    pub(super) fn maintain(&self) -> bool {
        if self.core.lock().queue.check().is_err() {
            return false;
        }
        let works = [Self::seal_and_prepare, Self::dispose_of_one, Self::relocate];
        works.into_iter().any(|work| self.or_warn(work(self)))
    }

    fn or_warn(&self, worked: Result<bool>) -> bool {
        worked.unwrap_or_else(|error| {
            warn!(self.options.logger, "background work failed"; "error" => %error);
            false
        })
    }

    /// Together, so that a roll costs one update of the state file.
    fn seal_and_prepare(&self) -> Result<bool> {
        let prepared = self.or_warn(self.prepare_room());
        let sealed = self.seal_and_free();
        let newest_record = self.core.lock().queue.newest_record;
        self.wait(newest_record)?;
        Ok(sealed? || prepared)
    }

    fn seal_and_free(&self) -> Result<bool> {
        // Before the lock: waiting may run wakers, and one of them may close the store.
        let written = self.core.lock().tail.full.back().map_or(0, |full| full.ticket);
        self.wait(written)?;
        let _chores = self.chores.lock();
        let mut worked = false;
        loop {
            let oldest = self.core.lock().tail.full.front().cloned();
            let Some(Full { segment, last_frame, .. }) =
                oldest.filter(|full| full.ticket <= written)
            else {
                break;
            };
            let file = self.dir.open(*segment.name, Mode::WriteDurable)?;
            segment.seal(match segment.write_index(&file) {
                Ok(lists) => Some(lists),
                Err(Error::NoSpace { .. }) => None,
                Err(error) => return Err(self.stop(error)),
            });
            let (number, end) = (segment.number, segment.written() as u32);
            let mut core = self.core.lock();
            core.tail.full.pop_front();
            core.queue.add_record(0, Record::SegmentSealed { number, end, frame: last_frame });
            core.tail.sealed.insert(number, segment);
            worked = true;
        }
        Ok(self.core.lock().free_dead_segments().is_some() || worked)
    }

    fn dispose_of_one(&self) -> Result<bool> {
        let _chores = self.chores.lock();
        let mut core = self.core.lock();
        let is_due = |trash: &Trash| {
            trash.after <= core.queue.durable && Arc::strong_count(&trash.name) == 1
        };
        let Some(at) = core.trash.iter().position(is_due) else { return Ok(false) };
        let trash = core.trash.remove(at);
        drop(core);
        self.dispose_of(*trash.name).inspect_err(|_| self.core.lock().trash.push(trash))?;
        Ok(true)
    }

    fn dispose_of(&self, name: Name) -> Result<()> {
        let Name::Segment(number) = name else { return self.dir.remove(name) };
        self.descriptors.close(number);
        match &self.options.archive {
            Some(archive) => super::archive::put(&self.dir, &self.dir.other(archive)?, number),
            None if self.add_to_stock(name) => Ok(()),
            None => self.dir.remove(name),
        }
    }

    /// Has a file deleted that no record names.
    pub fn discard(&self, name: Name) {
        self.core.lock().trash.push(Trash { name: Arc::new(name), after: 0 });
        self.keeper.wake(self);
    }

    /// Gives back, now, all the space that can be had without moving entries.
    pub(super) fn reclaim(&self) -> Result<()> {
        self.seal_and_free()?;
        self.flush()?;
        while self.or_warn(self.dispose_of_one()) {}
        Ok(())
    }

    /// Moves the state file's durable position up. Damage to frames before it cannot be mistaken
    /// for a torn write, so this bounds the doubt after a crash to the last second's frames.
    pub(super) fn tick(&self) -> bool {
        self.measure();
        let recorded = self.state_file.lock().state().durable_frame;
        let mut core = self.core.lock();
        let frame = core.queue.durable_frame;
        if frame == recorded || core.queue.check().is_err() {
            return false;
        }
        let ticket = core.queue.add_record(0, Record::Durable { frame });
        drop(core);
        self.wait(ticket).is_ok()
    }

    pub fn measure(&self) -> Stats {
        let meters = &self.dir.meters;
        let (mut segments, mut bytes, mut live, mut written) = (0, 0, 0, 0);
        for segment in self.core.lock().tail.segments() {
            (segments, bytes) = (segments + 1, bytes + segment.len());
            live += segment.live();
            written += segment.written();
        }
        meters.segments.set(segments);
        meters.log_bytes.set(bytes);
        meters.live_bytes.set(live);
        meters.reclaimable_bytes.set(written.saturating_sub(live));
        meters.read()
    }
}
