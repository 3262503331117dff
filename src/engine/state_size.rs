//! Keeping the state file as long as its content needs, and not much longer.

use super::Engine;
use crate::disk::Reclaim;
use crate::error::{Error, Result};
use crate::state::ImageBound;

impl Engine {
    /// Makes the state file long enough for `bound`, with whatever space can be had.
    pub(super) fn provide_state_room(&self, bound: ImageBound) -> Result<()> {
        let more = 2 * bound.ample_len().saturating_sub(self.core().state_len);
        self.anticipate(more)?;
        match self.grow_state_file(bound) {
            Err(Error::NoSpace { .. }) => self.give_back_space(more)?,
            grown => return grown,
        }
        self.grow_state_file(bound).inspect_err(|error| self.note_refusal(error))
    }

    /// Amply if it can, and else barely.
    pub(super) fn grow_state_file(&self, bound: ImageBound) -> Result<()> {
        bound.check()?;
        let mut slot = self.state_file.lock();
        let file = slot.writable()?;
        let grown = match file.grow(bound.ample_len()) {
            Err(Error::NoSpace { .. }) => file.grow(bound.least_len()),
            grown => grown,
        };
        // A failed extension has touched nothing that is in use, and the next one writes it again.
        self.core().state_len = file.len();
        grown
    }

    /// Cuts the state file if its content has shrunk to a small part of it.
    pub(super) fn shrink_state_file(&self) -> Result<bool> {
        let longest = self.state_file.lock().writable()?.longest();
        let mut core = self.core();
        let bound = core.image_bound(0);
        if !bound.is_lost_in(longest) {
            return Ok(false);
        }
        // From here on nothing is accepted that would not fit. What was accepted before has to be
        // written first, because it may have counted on the room.
        core.state_len = core.state_len.min(bound.ample_len());
        let accepted = core.queue.newest_record;
        drop(core);
        self.wait(accepted)?;

        let mut slot = self.state_file.lock();
        let len = self.core().state_len;
        let shrunk = slot.writable()?.shrink(len);
        drop(slot);
        shrunk.map(|()| true).map_err(|error| self.stop(error))
    }
}
