//! Writes that are not waited for, and reads on another thread.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Wake, Waker};
use std::thread;

use raft::eraftpb::MessageType;
use raft::{GetEntriesContext, Storage, StorageError};
use raft_disk::testing::{CutStyle, Failure, Fault, Op, SimFileSystem};
use raft_disk::{DiskStorage, Error, Options, Pending};

use crate::kit::*;

fn with_threads(sim: &SimFileSystem) -> Options {
    Options::new().file_system(sim.process())
}

fn submit(storage: &DiskStorage, index: u64) -> Pending {
    storage.submit_save(&entries(index..=index, 1, 1000), None).unwrap()
}

/// Holds up every write to the log until the result is dropped.
fn stall(sim: &SimFileSystem) -> mpsc::Sender<()> {
    let (release, released) = mpsc::channel();
    let released = Mutex::new(released);
    sim.set_hook(move |op, path| {
        if op == Op::Write && path.extension().is_some_and(|extension| extension == "log") {
            _ = released.lock().unwrap().recv();
        }
    });
    release
}

#[test]
fn a_submitted_write_becomes_durable_with_nobody_waiting() {
    let sim = SimFileSystem::new(0);
    let storage = found(with_threads(&sim));
    (2..=99).for_each(|index| drop(submit(&storage, index)));
    let last = submit(&storage, 100);
    eventually("it was flushed", || last.is_durable().unwrap());
    sim.power_cut_with(CutStyle::LoseAll);
    assert!(log(&sim.open().unwrap()) == entries(2..=100, 1, 1000));
}

#[test]
fn writes_complete_in_order_for_threads_that_wait_on_them() {
    let dir = tempfile::tempdir().unwrap();
    let storage = Options::new().segment_bytes(SEGMENT).create(dir.path()).unwrap();
    let pendings = Vec::from_iter((1..=200).map(|index| submit(&storage, index)));
    thread::scope(|scope| {
        for count in [200, 50, 120, 1] {
            let so_far = &pendings[..count];
            scope.spawn(move || {
                so_far[count - 1].wait().unwrap();
                assert!(so_far.iter().all(|pending| pending.is_durable().unwrap()));
            });
        }
    });
}

#[test]
fn under_tokio_a_pending_write_yields_and_then_gives_its_outcome() {
    for fails in [false, true] {
        let sim = SimFileSystem::new(0);
        let storage = found(with_threads(&sim));
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async {
            let stalled = stall(&sim);
            let tasks = Vec::from_iter((2..=20).map(|index| tokio::spawn(submit(&storage, index))));
            for _ in 0..10 {
                tokio::task::yield_now().await;
            }
            assert!(tasks.iter().all(|task| !task.is_finished()));
            if fails {
                sim.inject(Fault::new(Failure::Io).on(Op::Write).path(".log"));
            }
            drop(stalled);
            for task in tasks {
                match fails {
                    true => assert_err!(task.await.unwrap(), Error::Stopped { .. }),
                    false => task.await.unwrap().unwrap(),
                }
            }
        });
        sim.power_cut_with(CutStyle::LoseAll);
        assert_eq!(sim.open().unwrap().last_index(), Ok(if fails { 1 } else { 20 }));
    }
}

#[test]
fn the_queue_takes_no_more_than_its_bound_while_the_disk_stalls() {
    let sim = SimFileSystem::new(0);
    let storage = found(with_threads(&sim).queue_bytes(10_000));
    let (stalled, writer) = (stall(&sim), storage.clone());
    let writer =
        thread::spawn(move || Vec::from_iter((2..=50).map(|index| submit(&writer, index))));
    eventually("the queue filled", || storage.is_backlogged());
    thread::sleep(std::time::Duration::from_millis(50));
    let last = storage.last_index().unwrap();
    assert!((9..=12).contains(&last) && !writer.is_finished(), "{last}");
    assert!(log(&storage) == entries(2..=last, 1, 1000));
    drop(stalled);
    writer.join().unwrap().last().unwrap().wait().unwrap();
    assert!(!storage.is_backlogged());
}

#[derive(Default)]
struct Wakes(AtomicU64);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

const LATER: StorageError = StorageError::LogTemporarilyUnavailable;

#[test]
fn only_a_cold_read_that_may_wait_goes_to_the_background_and_only_on_request() {
    let storage = found(SimFileSystem::new(0).options().cache_bytes(5000));
    append(&storage, 2..=30, 1);
    let get =
        |low, may_wait| storage.entries(low, low + 1, None, GetEntriesContext::empty(may_wait));
    assert!(get(2, true).is_ok());
    storage.fetch_in_background(Waker::noop().clone());
    assert!(get(2, false).is_ok() && get(30, true).is_ok());
    assert_eq!(get(2, true), Err(LATER.into()));
    assert!(storage.take_fetched().is_empty());
    settle(&storage);
    assert_eq!(storage.take_fetched().len(), 1);
    assert_eq!(get(2, true), Ok(entries(2..=2, 1, 1000)));
}

#[test]
fn a_fetched_entry_that_was_replaced_meanwhile_is_not_served() {
    let storage = found(SimFileSystem::new(0).options().cache_bytes(0));
    append(&storage, 2..=9, 1);
    storage.fetch_in_background(Waker::noop().clone());
    let get = || storage.entries(5, 6, None, GetEntriesContext::empty(true));
    assert_eq!(get(), Err(LATER.into()));
    settle(&storage);
    append(&storage, 4..=9, 2);
    assert_eq!(get(), Err(LATER.into()));
    settle(&storage);
    assert_eq!(get(), Ok(entries(5..=5, 2, 1000)));
}

#[test]
fn a_leader_feeds_a_lagging_follower_without_reading_on_its_own_thread() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=60, 1);
    storage.mark_applied(60).unwrap();
    drop(storage);
    let storage = with_threads(&sim).open(DIR).unwrap();
    let wakes = Arc::new(Wakes::default());
    storage.fetch_in_background(wakes.clone().into());
    let mut node = start(1, &storage);
    node.raft.become_candidate();
    node.raft.become_leader();

    let (leader, own_reads) = (thread::current().id(), Arc::new(AtomicU64::new(0)));
    let counter = own_reads.clone();
    sim.set_hook(move |op, _| {
        counter.fetch_add(u64::from(op == Op::Read && thread::current().id() == leader), SeqCst);
    });
    let mut refusal = message(MessageType::MsgAppendResponse, 2, 1, 2);
    (refusal.index, refusal.reject, refusal.reject_hint) = (60, true, 1);
    node.step(refusal).unwrap();
    let mut received = Vec::new();
    eventually("the follower caught up", || {
        if wakes.0.swap(0, SeqCst) > 0 {
            storage.take_fetched().into_iter().for_each(|context| node.on_entries_fetched(context));
        }
        for sent in std::mem::take(&mut node.raft.msgs) {
            received.extend(sent.entries.iter().cloned());
            let mut answer = message(MessageType::MsgAppendResponse, 2, 1, 2);
            answer.index = sent.index + sent.entries.len() as u64;
            node.step(answer).unwrap();
        }
        received.len() == 60
    });
    assert!(received[..59] == entries(2..=60, 1, 1000));
    assert_eq!(own_reads.load(SeqCst), 0);
}
