//! Starting and closing.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use slog::{info, warn};

use super::Engine;
use super::core::{Core, Phase};
use super::garbage::Garbage;
use super::relocate::LastMove;
use super::scrub::Scrubber;
use super::worker::Worker;
use crate::disk::{Dir, Name};
use crate::error::{Error, Quarantine, Result};
use crate::format::record::Record;
use crate::fs::Lock;
use crate::log::{CacheBudget, Queue};
use crate::options::Options;
use crate::recovery::{self, Plan, Recovered, RecoveryReport, Repairs, Survey};
use crate::segment::SegmentReader;
use crate::snapshot::{Slots, Throttle};
use crate::state::{Copies, StateFile};
use crate::sync::{Condvar, Mutex, thread};

#[derive(Debug)]
pub enum StateSlot {
    /// These writes come first, and have found no space so far.
    Waiting(Repairs),
    Writable(Box<StateFile>),
    Closed,
}

impl StateSlot {
    pub fn writable(&mut self) -> Result<&mut StateFile> {
        if let StateSlot::Writable(file) = self { Ok(file) } else { Err(Error::Closed) }
    }

    /// Until the copies are open for writing, any file under one of their names will do.
    pub fn is_in_place(&mut self, dir: &Dir) -> Result<bool> {
        if let StateSlot::Waiting(_) = self {
            return Ok(dir.metadata(Name::State(0))?.or(dir.metadata(Name::State(1))?).is_some());
        }
        self.writable()?.is_in_place()
    }
}

#[derive(Debug)]
pub enum Closing {
    NotYet(Lock),
    UnderWay(thread::ThreadId),
    Done { was_clean: bool },
}

impl Engine {
    /// Recovers the store in `dir`, which `lock` holds. `is_new` says that it has just been created.
    pub fn open(dir: Dir, lock: Lock, options: Options, is_new: bool) -> Result<Arc<Self>> {
        let names = recovery::list_store(&dir)?;
        let (copies, state) = Copies::read(&dir)?;
        if let Some(reason) = state.quarantine {
            return Err(Error::Quarantined { path: dir.path().into(), reason });
        }
        if let Some(expected) = options.identity.filter(|&it| Some(it) != state.identity) {
            return Err(Error::WrongIdentity { expected, found: state.identity });
        }
        if state.groups.values().all(|group| group.is_quarantined) && !state.groups.is_empty() {
            return Err(Error::Quarantined {
                path: dir.path().into(),
                reason: Quarantine::LostData,
            });
        }
        let plan = Plan::new(&dir, &state, Survey::of(&dir, names, &state)?);
        let Recovered { groups, tail, repairs, freed, next_segment, next_epoch, report } =
            recovery::apply(&dir, &copies, &state, plan)?;
        let report =
            if is_new { RecoveryReport { clean: true, ..Default::default() } } else { report };

        let (mut metadata_bytes, mut group_records, mut is_driven) = (0, 0, false);
        for group in &groups {
            let log = group.lock();
            metadata_bytes += log.state.metadata.len() as u64;
            group_records += log.state.image_bound(group.id);
            is_driven |= log.state.is_driven();
        }
        let mut core = Core {
            phase: Phase::ReadOnly,
            groups: groups.into_iter().map(|group| (group.id, group)).collect(),
            queue: Queue::new(tail.last_frame),
            tail,
            garbage: Garbage::of(freed),
            next_epoch,
            metadata_bytes,
            group_records,
            is_driven,
            state_len: 0,
            room_requested: false,
            is_out_of_space: true,
            next_checked: (0, 0),
            // Opening is no reason to move entries: the first write is.
            last_move: LastMove { waste: Some(i64::MIN), gain: None },
        };
        let (store_id, identity, scrub) = (state.store, state.identity, state.scrub.clone());
        let slot = match repairs.carry_out(&dir, &copies, state) {
            Err(Error::NoSpace { .. }) if !is_new => StateSlot::Waiting(repairs),
            file => core.begin_writing(file?),
        };
        let engine = Arc::new_cyclic(|this: &Weak<Engine>| Engine {
            snapshot_dir: dir.reclaiming_from(this.clone()).with_threads(options.threads),
            reader: SegmentReader::new(dir.clone()),
            throttle: Throttle::new(options.snapshot_bytes_per_second),
            sending: Slots::default(),
            receiving: Slots::default(),
            moving: Mutex::default(),
            disposing: Mutex::default(),
            sealing: Mutex::default(),
            next_segment: Mutex::new(next_segment),
            state_file: Mutex::new(slot),
            core: Mutex::new(core),
            durable: AtomicU64::new(0),
            left: AtomicU64::new(0),
            cache: Mutex::new(CacheBudget::new(options.cache_bytes)),
            fold: Mutex::default(),
            fetches: Mutex::default(),
            plans: Mutex::default(),
            failures: Mutex::default(),
            troubled: Mutex::default(),
            untried: Mutex::default(),
            scrubber: Mutex::new(Scrubber::new(scrub, &options)),
            flusher: Worker::new("raft-disk-flush", |it| &it.flusher, Engine::flush_after_burst),
            fetcher: Worker::new("raft-disk-fetch", |it| &it.fetcher, Engine::fetch_one),
            maintainer: Worker::new("raft-disk-maint", |it| &it.maintainer, Engine::maintain)
                .ticking(Engine::tick),
            closing: Mutex::new(Closing::NotYet(lock)),
            closed: Condvar::default(),
            this: this.clone(),
            dir,
            options,
            report,
            store_id,
            first_new_segment: next_segment,
            identity,
        });
        engine.measure_space()?;
        engine.recall_damage();
        let RecoveryReport { clean, torn_tail, healed, rescanned, .. } = &engine.report;
        info!(engine.options.logger, "opened the store"; "dir" => ?engine.dir.path(),
            "clean" => clean, "torn_tail" => ?torn_tail, "healed" => ?healed, "rescanned" => ?rescanned);
        // Last, because from here on only closing ends the store.
        engine.maintainer.try_wake(&engine)?;
        Ok(engine)
    }

    /// Tries again the writes that opening had no space for.
    pub(super) fn finish_recovery(&self) -> Result<()> {
        match self.carry_out_repairs() {
            Err(Error::NoSpace { .. }) => self.give_back_spare_room()?,
            finished => return finished,
        }
        self.carry_out_repairs()
    }

    fn carry_out_repairs(&self) -> Result<()> {
        let mut slot = self.state_file.lock();
        if let StateSlot::Waiting(repairs) = &*slot {
            let (copies, state) = Copies::read(&self.dir)?;
            StateFile::sync_found(&self.dir, &copies)?;
            let file = repairs.carry_out(&self.dir, &copies, state)?;
            *slot = self.core().begin_writing(file);
        }
        Ok(())
    }

    /// Writes out what is left, so that the next open has nothing to scan, and frees the lock.
    pub fn close(&self) -> Result<()> {
        let workers = [&self.maintainer, &self.fetcher, &self.flusher];
        let (caller, is_worker) =
            (thread::current().id(), workers.iter().any(|worker| worker.is_current_thread()));
        let mut closing = self.closing.lock();
        // A waker must not wait for a close that is waiting for it.
        while !is_worker && matches!(*closing, Closing::UnderWay(closer) if closer != caller) {
            closing = self.closed.wait(closing, None);
        }
        let lock = match std::mem::replace(&mut *closing, Closing::UnderWay(caller)) {
            Closing::NotYet(lock) => lock,
            earlier => {
                *closing = earlier;
                let was_clean = matches!(*closing, Closing::Done { was_clean: true });
                return if was_clean {
                    Ok(())
                } else {
                    self.core().check_open().and(Err(Error::Closed))
                };
            }
        };
        drop(closing);
        workers.into_iter().for_each(Worker::stop);
        *self.fold.lock() = None;
        let closed = self.guarded(|| self.write_clean_close()).and_then(|closed| closed);
        self.refuse_writes(Error::Closed);
        // Other threads may be in the middle of their work. Their next call fails.
        self.dir.close();
        self.reader.close();
        *self.state_file.lock() = StateSlot::Closed;
        drop(lock);
        *self.closing.lock() = Closing::Done { was_clean: closed.is_ok() };
        self.closed.notify_all();
        closed.inspect_err(|error| {
            // This may be a drop during a panic, where a second one would end the process.
            _ = self.guarded(|| {
                warn!(self.options.logger, "the store did not close cleanly"; "error" => %error);
            });
        })
    }

    fn write_clean_close(&self) -> Result<()> {
        self.core().queue.check()?;
        self.finish_recovery()?;
        self.core().phase = Phase::Closing;
        self.queue_commits();
        self.record_scrub(true);
        self.flush()?;
        self.check_in_place()?;
        // What fails here loses nothing, and the next opening takes it up.
        let tidied = self.seal_and_free().and_then(|_| self.dispose_of_all());

        let growing = self.next_segment.lock();
        let (active, is_all_sealed) = {
            let core = self.core();
            (core.tail.active.clone(), core.tail.full.is_empty())
        };
        let end =
            match active.filter(|_| is_all_sealed).map(|it| (it.segment.write_index(&it.file), it))
            {
                None | Some((Err(Error::NoSpace { .. }), _)) => 0,
                Some((written, open)) => written.map(|_| open.segment.written() as u32)?,
            };
        drop(growing);
        let ticket = self.core().queue.add_record(0, Record::Closed { end });
        self.wait(ticket).and(tidied)
    }
}

impl Core {
    fn begin_writing(&mut self, file: StateFile) -> StateSlot {
        (self.phase, self.state_len, self.is_out_of_space) = (Phase::Running, file.len(), false);
        StateSlot::Writable(Box::new(file))
    }
}
