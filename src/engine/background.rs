//! What the maintainer does, and in which order.

use super::Engine;
use super::core::Phase;
use super::relocate::Urgency;
use crate::error::{Error, Result};
use crate::format::record::Record;

impl Engine {
    /// Does one piece of each kind of work, so that none can starve another, and tells whether
    /// there was any.
    pub(super) fn maintain(&self) -> bool {
        // It stands in for a thread that the system has refused.
        let stood_in = (self.flusher.is_refused() && self.flush_unattended())
            | (self.fetcher.is_refused() && self.fetch_one());
        if !self.core().is_running() {
            return stood_in;
        }
        // Both before the wait, so that a roll costs one update of the state file.
        let rolled = self.attempt("preallocating", || self.prepare_room())
            | self.attempt("sealing", || self.seal_and_free());
        let recorded = self.core().queue.newest_record;
        if rolled && self.wait(recorded).is_err() {
            return false;
        }
        stood_in
            | rolled
            | self.attempt("deleting", || self.dispose_of_surplus())
            | self.attempt("mending", || self.mend_locally())
            | self.attempt("moving", || self.relocate(Urgency::Routine))
            | self.attempt("folding", || self.fold_state_file())
            | self.attempt("shrinking", || self.shrink_state_file())
    }

    /// What is done once a second. It tells whether it wrote anything.
    pub(super) fn tick(&self) -> bool {
        self.failures.lock().end_rest();
        while self.cache.lock().take_unused().is_some() {}
        self.reader.trim_buffers();
        let state = {
            let mut core = self.core();
            core.queue.trim_buffers();
            core.queue.check().map(|()| core.phase)
        };
        let wrote = match state {
            Ok(Phase::Running) => {
                self.attempt("checking", || {
                    self.check_in_place()?;
                    self.measure_space()?;
                    self.record_durable_position()
                }) | self.attempt("scrubbing", || self.scrub_for_a_second())
            }
            // The same kind, because a writer may finish the recovery and leave a failure behind.
            Ok(Phase::ReadOnly) => self.attempt("checking", || {
                self.check_in_place()?;
                match self.finish_recovery() {
                    Err(Error::NoSpace { .. }) => Ok(false),
                    finished => finished.map(|()| true),
                }
            }),
            Ok(Phase::Closing) => false,
            // A panic under the lock has had no chance to wake anyone.
            Err(error) => {
                self.refuse_writes(error);
                false
            }
        };
        self.stats();
        wrote
    }

    /// Damage to frames before the state file's durable position cannot be mistaken for a torn
    /// write, so this bounds the doubt after a crash to the last second's frames.
    fn record_durable_position(&self) -> Result<bool> {
        let recorded = self.state_file.lock().writable()?.state().durable_frame;
        let mut core = self.core();
        let frame = core.queue.durable_frame;
        if frame == recorded {
            return Ok(false);
        }
        let ticket = core.queue.add_record(0, Record::Durable { frame });
        drop(core);
        self.wait(ticket).map(|()| true)
    }

    /// Does one piece of each kind of background work, and tells whether there was any.
    #[cfg(feature = "testing")]
    pub fn run_background(&self) -> bool {
        let work = || {
            self.flush_unattended() | self.fetch_one() | self.maintain()
                || self.tick()
                || self.maintain()
        };
        self.guarded(work).unwrap_or(false)
    }
}
