//! Making and extending segments: ahead of need by the keeper, or by a writer that outran it.

use std::sync::Arc;

use super::Engine;
use crate::disk::{Handle, Name};
use crate::error::{Error, Result};
use crate::format::frame::Salt;
use crate::format::record::Record;
use crate::fs::{Mode, PAGE};
use crate::log::{Need, Room, Writable};
use crate::segment::Segment;

/// Freed files kept for reuse, beside the one spare segment.
const MOST_IN_STOCK: usize = 3;
const FIRST_LEN: u64 = 128 << 10;
/// Zeros go in pieces of this size, so that a writer that needs the lock gets it soon.
const ZEROS_AT_ONCE: u64 = 1 << 20;
/// From this size of frame up, writing zeros first costs more than it saves.
const LARGE_FRAME: u64 = 128 << 10;

#[derive(Debug)]
pub struct Stock {
    store: u64,
    next_segment: u64,
    /// Freed segments, still under their old names. Their blocks have been written before, which
    /// makes a durable write into them far cheaper than one that extends a file.
    files: Vec<Name>,
}

impl Stock {
    pub fn new(store: u64, next_segment: u64) -> Self {
        Stock { store, next_segment, files: Vec::new() }
    }
}

impl Engine {
    /// Provides one thing that a save lacks. On a full disk it frees what it can, each time more
    /// drastically, before it gives up. `refusals` counts those times.
    pub(super) fn provide_room(&self, need: Need, refusals: &mut u32) -> Result<()> {
        let mut stock = self.stock.lock();
        let mut core = self.core.lock();
        let newest = core.queue.newest;
        let lacking = core.tail.make_room(need, newest, &self.options);
        drop(core);
        let provided = match lacking {
            None => Ok(()),
            Some(Room::AddSpare) => self.add_spare(&mut stock, 2 * PAGE as u64),
            Some(Room::Extend(segment, len)) => {
                let ample = self.options.segment_limit().min(len + FIRST_LEN);
                self.extend(&segment, if *refusals == 0 { len.max(ample) } else { len }, false)
            }
        };
        drop(stock);
        if !matches!(provided, Err(Error::NoSpace { .. })) || *refusals == 2 {
            return provided;
        }
        *refusals += 1;
        let mut core = self.core.lock();
        let is_dead = core.tail.active.as_ref().is_some_and(|open| open.segment.live() == 0);
        if is_dead || !core.tail.spares.is_empty() {
            let newest = core.queue.newest;
            core.tail.retire(newest);
        }
        drop(core);
        self.reclaim()?;
        if *refusals == 2 { self.drop_stock() } else { Ok(()) }
    }

    /// Does one step towards having room ready, and tells whether any was due.
    pub(super) fn prepare_room(&self) -> Result<bool> {
        let mut stock = self.stock.lock();
        let mut core = self.core.lock();
        let can_reuse = core.tail.spares.is_empty() && !stock.files.is_empty();
        let wanted = core.tail.room_wanted(&self.options).or(can_reuse.then_some(Room::AddSpare));
        // After a failure this stays set, so that only the tick tries again, not every save.
        core.room_requested = wanted.is_some();
        let write_zeros = core.tail.frame_bytes < LARGE_FRAME;
        drop(core);
        match wanted {
            None => return Ok(false),
            Some(Room::AddSpare) => self.add_spare(&mut stock, FIRST_LEN)?,
            Some(Room::Extend(segment, len)) if write_zeros => {
                self.extend(&segment, len.min(segment.len() + ZEROS_AT_ONCE), true)?;
            }
            Some(Room::Extend(segment, len)) => self.extend(&segment, len, false)?,
        }
        Ok(true)
    }

    /// Gives a new store its first segment, so that its first save is as quick as any.
    pub fn add_first_segment(&self) -> Result<()> {
        self.add_spare(&mut self.stock.lock(), FIRST_LEN)?;
        self.flush()
    }

    fn extend(&self, segment: &Segment, len: u64, write_zeros: bool) -> Result<()> {
        // A descriptor of its own: a failed sync is reported once to each, and the writer must
        // get its own report.
        let file = self.dir.open(*segment.name, Mode::WriteDurable)?;
        match file.grow(segment.len()..len, write_zeros) {
            Ok(()) => segment.set_len(len),
            Err(error @ Error::NoSpace { .. }) => return Err(error),
            Err(error) => return Err(self.stop(error)),
        }
        Ok(())
    }

    /// Adds a spare segment: a freed file, or else a new one of `new_len`. The state file learns of
    /// it once its header and name are durable, and before any frame in it.
    fn add_spare(&self, stock: &mut Stock, new_len: u64) -> Result<()> {
        let (number, salt) = (stock.next_segment, Salt(self.dir.random()));
        let name = Name::Segment(number);
        stock.next_segment += 1;
        let reused = stock.files.pop();
        let prepared = self.spare_file(name, reused, new_len).and_then(|(file, len)| {
            let segment = Segment::begin(&file, stock.store, number, salt, len)?;
            self.dir.sync()?;
            Ok(Writable { segment, file: Arc::new(file) })
        });
        let spare = prepared.inspect_err(|_| {
            reused.into_iter().chain([name]).for_each(|name| _ = self.dir.remove(name));
        })?;
        let mut core = self.core.lock();
        core.queue.add_record(0, Record::SegmentAdded { number, salt });
        core.tail.spares.push_back(spare);
        Ok(())
    }

    fn spare_file(&self, name: Name, reused: Option<Name>, new_len: u64) -> Result<(Handle, u64)> {
        let limit = self.options.segment_limit();
        let file = match reused {
            Some(old) => {
                self.dir.rename(old, &self.dir, name)?;
                self.dir.open(name, Mode::WriteDurable)?
            }
            None => self.dir.create(name, Mode::WriteDurable)?,
        };
        let size = file.size()? / PAGE as u64 * PAGE as u64;
        let len = size.max(new_len).min(limit);
        if size > len {
            file.truncate(len)?;
        } else if size < len {
            file.grow(size..len, true)?;
        }
        Ok((file, len))
    }

    /// Keeps a freed segment for reuse, unless there are enough.
    pub(super) fn add_to_stock(&self, name: Name) -> bool {
        let files = &mut self.stock.lock().files;
        let is_wanted = files.len() < MOST_IN_STOCK;
        files.extend(is_wanted.then_some(name));
        is_wanted
    }

    pub(super) fn drop_stock(&self) -> Result<()> {
        let files = std::mem::take(&mut self.stock.lock().files);
        files.into_iter().try_for_each(|name| self.dir.remove(name))
    }
}
