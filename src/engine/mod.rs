//! The running store: one log and one state file, shared by all groups and threads.
//!
//! Locks are taken in this order: `chores`, `stock`, `core`, one group, one segment. The last three
//! are never held during I/O. `state_file` belongs to whoever writes the current batch.

mod archive;
mod flush;
mod maintain;
mod read;
mod relocate;
mod room;
mod worker;
mod write;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use slog::{info, warn};

use self::maintain::Trash;
use self::read::Fetch;
use self::room::Stock;
use self::worker::Worker;
use crate::disk::Dir;
use crate::error::{Error, Identity, Result};
use crate::format::record::Record;
use crate::fs::Lock;
use crate::log::{CacheBudget, Group, Queue, Tail};
use crate::options::Options;
use crate::recovery::{Recovered, RecoveryReport};
use crate::segment::Descriptors;
use crate::snapshot::{Slots, Throttle};
use crate::state::StateFile;
use crate::sync::Mutex;

#[derive(Debug)]
pub struct Engine {
    pub dir: Dir,
    pub options: Options,
    pub report: RecoveryReport,
    pub identity: Option<Identity>,
    pub throttle: Throttle,
    pub sending: Slots,
    pub receiving: Slots,
    pub core: Mutex<Core>,
    pub state_file: Mutex<StateFile>,
    /// The queue's durable ticket, for waiters to read without the lock.
    durable: AtomicU64,
    descriptors: Descriptors,
    /// Held while segments are sealed, freed or disposed of.
    chores: Mutex<()>,
    /// Held while a segment is made or extended.
    stock: Mutex<Stock>,
    fetches: Mutex<VecDeque<Fetch>>,
    flusher: Worker,
    keeper: Worker,
    fetcher: Worker,
    lock: Mutex<Option<Lock>>,
    this: Weak<Engine>,
}

/// All that a write changes in memory, so that it changes at one moment and in the queue's order.
#[derive(Debug)]
pub struct Core {
    pub groups: BTreeMap<u64, Arc<Group>>,
    pub queue: Queue,
    pub tail: Tail,
    cache: CacheBudget,
    trash: Vec<Trash>,
    next_epoch: u64,
    metadata_bytes: u64,
    /// The keeper has been asked for room, and has not yet provided it.
    room_requested: bool,
    /// The waste that entries were last moved for, unless the application has written since.
    waste_tackled: Option<i64>,
}

impl Engine {
    pub fn start(
        dir: Dir,
        options: Options,
        lock: Lock,
        recovered: Recovered,
    ) -> Result<Arc<Self>> {
        let Recovered { state_file, groups, tail, freed, next_segment, report } = recovered;
        let RecoveryReport { clean, torn_tail, healed, rescanned, .. } = &report;
        info!(options.logger, "opened the store"; "dir" => ?dir.path(), "groups" => groups.len(),
            "clean" => clean, "torn_tail" => ?torn_tail, "healed" => ?healed, "rescanned" => ?rescanned);
        let metadata_bytes =
            groups.iter().map(|group| group.lock().state.metadata.len() as u64).sum();
        let core = Core {
            groups: groups.into_iter().map(|group| (group.id, group)).collect(),
            queue: Queue::new(tail.last_frame),
            tail,
            cache: CacheBudget::new(options.cache_bytes),
            trash: freed.into_iter().map(|name| Trash { name: Arc::new(name), after: 0 }).collect(),
            metadata_bytes,
            next_epoch: state_file.state().next_epoch,
            room_requested: false,
            // Opening is no reason to move entries: the first write is.
            waste_tackled: Some(i64::MIN),
        };
        let engine = Arc::new_cyclic(|this| Engine {
            identity: state_file.state().identity,
            throttle: Throttle::new(options.snapshot_bytes_per_second),
            sending: Slots::default(),
            receiving: Slots::default(),
            core: Mutex::new(core),
            stock: Mutex::new(Stock::new(state_file.state().store, next_segment)),
            state_file: Mutex::new(state_file),
            durable: AtomicU64::new(0),
            descriptors: Descriptors::new(dir.clone()),
            chores: Mutex::default(),
            fetches: Mutex::default(),
            flusher: Worker::new("raft-disk-flush", Engine::flush_unattended),
            keeper: Worker::new("raft-disk-keep", Engine::maintain).ticking(Engine::tick),
            fetcher: Worker::new("raft-disk-fetch", Engine::fetch_one),
            lock: Mutex::new(Some(lock)),
            this: this.clone(),
            dir,
            options,
            report,
        });
        let unstarted = |cause| Error::Io {
            action: "start a thread for",
            path: engine.dir.path().into(),
            cause,
        };
        engine.keeper.try_wake(&engine).map_err(unstarted)?;
        Ok(engine)
    }

    /// Does one piece of each kind of background work, and tells whether there was any.
    #[cfg(feature = "testing")]
    pub fn run_background(&self) -> bool {
        self.flush_unattended() | self.fetch_one() | self.maintain() || self.tick()
    }

    /// Writes out what is left, so that the next open has nothing to scan, and frees the lock.
    pub fn close(&self) {
        for worker in [&self.keeper, &self.fetcher, &self.flusher] {
            worker.stop();
        }
        if let Err(error) = self.write_clean_close() {
            warn!(self.options.logger, "the store did not close cleanly"; "error" => %error);
        }
        // A thread of the store's own may be in the middle of its work, if it is the one closing.
        let _ =
            self.core.lock().queue.stop(Error::Invalid { what: "store", reason: "it is closed" });
        self.lock.lock().take();
    }

    fn write_clean_close(&self) -> Result<()> {
        self.sync()?;
        self.reclaim()?;
        self.drop_stock()?;
        let active = self.core.lock().tail.active.clone();
        let end = match active
            .map(|open| open.segment.write_index(&open.file).map(|_| open.segment.written()))
        {
            None | Some(Err(Error::NoSpace { .. })) => 0,
            Some(written) => written? as u32,
        };
        let ticket = self.core.lock().queue.add_record(0, Record::Closed { end });
        self.wait(ticket)
    }

    /// Makes everything durable, commits that wait in memory too.
    pub fn sync(&self) -> Result<()> {
        for group in self.groups() {
            match self.change(&group, |rules| rules.sync()) {
                Ok(_) | Err(Error::NoSuchGroup { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.flush()
    }

    pub fn groups(&self) -> Vec<Arc<Group>> {
        self.core.lock().groups.values().cloned().collect()
    }
}
