//! The write queue and the store's threads, under interleavings that shuttle explores.
//!
//! `RUSTFLAGS="--cfg shuttle" cargo test --test interleavings --target-dir target/shuttle`
//!
//! `SCHEDULES` sets how many each test tries. A deadlock or a lost wake-up fails a test too.

#![cfg(shuttle)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Poll;

use raft::eraftpb::{Entry, HardState};
use raft::{GetEntriesContext, Storage, StorageError};
use raft_disk::testing::{CutStyle, Failure, Fault, SimFileSystem};
use raft_disk::{DiskStorage, Error, Options, Result, Store};
use shuttle::future::block_on;
use shuttle::rand::Rng;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner, thread};

const DIR: &str = "/store";

/// Half of the schedules are uniformly random, and half let one thread run far ahead.
fn explore(scenario: fn()) {
    let schedules = std::env::var("SCHEDULES").map_or(400, |n| n.parse().expect("a number"));
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    Runner::new(RandomScheduler::new(schedules / 2), config.clone()).run(scenario);
    Runner::new(PctScheduler::new(5, schedules / 2), config).run(scenario);
}

fn draw(range: Range<u64>) -> u64 {
    shuttle::rand::thread_rng().gen_range(range)
}

fn entries(indexes: Range<u64>, term: u64, len: usize) -> Vec<Entry> {
    let entry = |index: u64| {
        let mut entry = Entry::default();
        (entry.index, entry.term) = (index, term);
        entry.data = vec![(index + 100 * term) as u8; len].into();
        entry
    };
    indexes.map(entry).collect()
}

fn read(storage: &DiskStorage, indexes: Range<u64>) -> raft::Result<Vec<Entry>> {
    storage.entries(indexes.start, indexes.end, None, GetEntriesContext::empty(false))
}

/// A disk, and what has been promised of it.
#[derive(Clone)]
struct Witness {
    sim: SimFileSystem,
    /// The disk at the moment when a group's entries were acknowledged.
    promises: Arc<Mutex<Vec<(SimFileSystem, u64, Vec<Entry>)>>>,
}

impl Witness {
    /// A store with groups 0 to 3, and segments so small that the keeper is always busy.
    fn with_store() -> (Self, Store) {
        let sim = SimFileSystem::new(draw(0..1 << 32));
        let options = Options::new()
            .file_system(sim.process())
            .segment_bytes(8 << 10)
            .cache_bytes(draw(0..2) * 2000)
            .queue_bytes(draw(0..3) * 1500);
        let store = options.create_store(DIR).unwrap();
        (0..4).for_each(|id| drop(store.create_group(id).unwrap()));
        // Other threads get to run in the middle of I/O.
        sim.set_hook(|_, _| thread::sleep(Default::default()));
        (Witness { sim, promises: Arc::default() }, store)
    }

    fn acknowledged(&self, group: u64, entries: Vec<Entry>) {
        self.promises.lock().unwrap().push((self.sim.fork(0), group, entries));
    }

    /// Cuts the power at each of those moments.
    fn verify(self) {
        let promises = std::mem::take(&mut *self.promises.lock().unwrap());
        for (sim, group, entries) in promises {
            // Other threads may have been in the middle of their writes.
            sim.power_cut_with([CutStyle::LoseAll, CutStyle::Random][draw(0..2) as usize]);
            let options = Options::new().file_system(sim.process()).without_threads();
            let storage = options.open_store(DIR).unwrap().group(group).unwrap();
            let first = entries[0].index;
            assert_eq!(read(&storage, first..first + entries.len() as u64).unwrap(), entries);
            assert!(storage.initial_state().unwrap().hard_state.term >= entries[0].term);
        }
    }
}

/// Four groups write at once, each waiting in another way. Each entry has a new term, so that
/// records and frames alternate in the queue.
fn write_in_all_ways(witness: &Witness, store: Store) -> Vec<Result<()>> {
    let writer = |id| {
        let (witness, storage) = (witness.clone(), store.group(id).unwrap());
        thread::spawn(move || {
            let mut written = Vec::new();
            for index in 1..=3 {
                let entries = entries(index..index + 1, index, 700);
                written.extend(entries.clone());
                match id {
                    0 => storage.save(&entries, None)?,
                    1 => storage.submit_save(&entries, None)?.wait()?,
                    2 => block_on(storage.submit_save(&entries, None)?)?,
                    _ if index < 3 => {
                        storage.submit_save(&entries, None)?;
                        continue;
                    }
                    _ => {
                        let mut batch = storage.store().batch();
                        batch.save(&storage, &entries, None)?;
                        block_on(batch.submit())?;
                    }
                }
                witness.acknowledged(id, written.clone());
            }
            Ok(())
        })
    };
    let writers: Vec<_> = (0..4).map(writer).collect();
    // The last writer to finish closes the store.
    drop(store);
    writers.into_iter().map(|writer| writer.join().unwrap()).collect()
}

#[test]
fn every_way_of_waiting_ends_only_once_the_write_is_durable() {
    explore(|| {
        let (witness, store) = Witness::with_store();
        write_in_all_ways(&witness, store).into_iter().for_each(Result::unwrap);
        witness.verify();
    });
}

#[test]
fn a_failed_write_wakes_everyone_and_acknowledges_nothing_that_is_lost() {
    static STOPS: AtomicU64 = AtomicU64::new(0);
    explore(|| {
        let (witness, store) = Witness::with_store();
        witness.sim.inject(Fault::new(Failure::SyncLosesPages).skip(draw(0..24)));
        for error in write_in_all_ways(&witness, store).into_iter().filter_map(Result::err) {
            assert!(matches!(error, Error::Stopped { .. } | Error::Io { .. }), "{error}");
            STOPS.fetch_add(1, Relaxed);
        }
        witness.verify();
    });
    assert!(STOPS.load(Relaxed) > 0);
}

#[test]
fn closing_completes_what_was_submitted_and_frees_the_lock() {
    explore(|| {
        let (witness, store) = Witness::with_store();
        let (storage, written) = (store.group(0).unwrap(), entries(1..5, 1, 1500));
        let submit = |entry| storage.submit_save(entry, None).unwrap();
        let pending: Vec<_> = written.chunks(1).map(submit).collect();
        let (first, last) = (pending[0].clone(), pending[3].clone());
        let waiters = [thread::spawn(move || first.wait()), thread::spawn(move || block_on(last))];
        drop((storage, store));

        assert!(pending.iter().all(|pending| pending.is_durable().unwrap()));
        witness.acknowledged(0, written);
        let reopened = Options::new().file_system(witness.sim.process()).open_store(DIR).unwrap();
        assert!(reopened.recovery().clean);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap().unwrap());
        witness.verify();
    });
}

#[test]
fn a_background_read_wakes_its_caller_with_the_entries_of_now() {
    explore(|| {
        let (_witness, store) = Witness::with_store();
        let storage = store.group(0).unwrap();
        storage.submit_save(&entries(1..5, 1, 2500), None).unwrap();
        let writer = storage.clone();
        let writer = thread::spawn(move || writer.save(&entries(3..5, 2, 2500), None).unwrap());
        let mut term_before = 0;
        let found = block_on(std::future::poll_fn(|context| {
            storage.fetch_in_background(context.waker().clone());
            storage.take_fetched();
            term_before = storage.term(3).unwrap();
            match storage.entries(1, 5, None, GetEntriesContext::empty(true)) {
                Err(raft::Error::Store(StorageError::LogTemporarilyUnavailable)) => Poll::Pending,
                found => Poll::Ready(found.unwrap()),
            }
        }));
        let term = found[2].term.max(term_before);
        assert_eq!(found, [entries(1..3, 1, 2500), entries(3..5, term, 2500)].concat());
        writer.join().unwrap();
    });
}

#[test]
fn moving_races_with_reads_overwrites_compaction_and_removal() {
    const LAST: u64 = 12;
    /// The idle groups' log, whose second half is overwritten in later terms.
    fn log(term: u64) -> Vec<Entry> {
        [entries(1..7, 1, 20), entries(7..LAST + 1, term, 20)].concat()
    }
    static MOVED: AtomicU64 = AtomicU64::new(0);
    explore(|| {
        let (witness, store) = Witness::with_store();
        let [busy, overwritten, compacted, removed] =
            [0, 1, 2, 3].map(|id| store.group(id).unwrap());
        // Each segment gets a little of every idle group, and a lot that will be dead.
        for index in 1..=LAST {
            let mut batch = store.batch();
            batch.save(&busy, &entries(index..index + 1, 1, 1000), None).unwrap();
            for idle in [&overwritten, &compacted, &removed] {
                batch.save(idle, &entries(index..index + 1, 1, 20), None).unwrap();
            }
            batch.finish().unwrap();
        }
        busy.mark_applied(LAST).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                busy.compact(LAST + 1).unwrap();
                for index in LAST + 1..LAST + 4 {
                    busy.save(&entries(index..index + 1, 1, 2000), None).unwrap();
                }
            });
            scope.spawn(|| {
                for term in 2..=3 {
                    let hard_state = HardState { term, commit: 6, ..Default::default() };
                    overwritten.save(&log(term)[6..], Some(&hard_state)).unwrap();
                    witness.acknowledged(1, log(term));
                }
            });
            scope.spawn(|| {
                compacted.mark_applied(8).unwrap();
                [4, 9].into_iter().for_each(|first| compacted.compact(first).unwrap());
                store.remove_group(3).unwrap();
                store.create_group(3).unwrap().save(&entries(1..2, 5, 20), None).unwrap();
            });
            scope.spawn(|| {
                for _ in 0..3 {
                    let found = read(&overwritten, 1..LAST + 1).unwrap();
                    assert_eq!(found, log(found[6].term), "two versions of the log are mixed");
                    match read(&compacted, 5..LAST + 1) {
                        Err(error) => assert_eq!(error, StorageError::Compacted.into()),
                        Ok(found) => assert_eq!(found, log(1)[4..]),
                    }
                }
            });
        });
        let logs = [(1, log(3)), (2, log(1).split_off(8)), (3, entries(1..2, 5, 20))];
        for (id, log) in logs {
            let storage = store.group(id).unwrap();
            let indexes = storage.first_index().unwrap()..storage.last_index().unwrap() + 1;
            assert_eq!(read(&storage, indexes).unwrap(), log);
            witness.acknowledged(id, log);
        }
        MOVED.fetch_add(store.stats().bytes_moved, Relaxed);
        witness.verify();
    });
    assert!(MOVED.load(Relaxed) > 0);
}
