//! Running state machines off the Raft thread, fairly and in bounded memory.
//!
//! Each group's work is done in order, by one thread at a time. Groups take turns. Restoring and
//! writing snapshots can take long, so they have threads of their own and keep no entry waiting.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Waker;

use super::pool::Pool;
use crate::driver::{Job, NodeOptions};
use crate::error::{Error, Result};
use crate::request::{Reply, StateMachine, Work};
use crate::sync::Mutex;

/// What may wait for one state machine, and for all of a host's.
const GROUP_BYTES: u64 = 4 << 20;
const HOST_BYTES: u64 = 256 << 20;
/// Each holds a descriptor and a thread.
const RESTORES_AT_ONCE: u64 = 4;
/// For those, and for as many snapshots as a store writes at once.
const SLOW_THREADS: usize = 12;

pub struct Workers<M, O> {
    turns: Mutex<Turns<M, O>>,
    /// Gives a job to a thread. The slow ones may block for long.
    quick: Pool,
    slow: Pool,
    bytes: AtomicU64,
    restores: AtomicU64,
    this: Weak<Self>,
}

struct Turns<M, O> {
    queue: VecDeque<Arc<Desk<M, O>>>,
    runners: usize,
    /// The groups that were told to hold their entries for the sake of the whole host.
    held: VecDeque<Waker>,
}

/// One group's state machine and what waits for it.
pub struct Desk<M, O> {
    state: Mutex<DeskState<M, O>>,
    waker: Waker,
}

struct DeskState<M, O> {
    /// A thread has it while it works.
    machine: Option<M>,
    works: VecDeque<Work<M, O>>,
    bytes: u64,
    is_scheduled: bool,
    /// The group is to be woken once this desk is clear.
    is_awaited: bool,
    durable_index: Option<u64>,
    failure: Option<Error>,
    /// Once it is closed: who is told when the machine has been dropped.
    closed: Option<Vec<Reply<()>>>,
}

impl<M, O> Desk<M, O> {
    pub fn new(machine: M, durable_index: Option<u64>, waker: Waker) -> Arc<Self> {
        let state = DeskState {
            machine: Some(machine),
            works: VecDeque::new(),
            bytes: 0,
            is_scheduled: false,
            is_awaited: false,
            durable_index,
            failure: None,
            closed: None,
        };
        Arc::new(Desk { state: Mutex::new(state), waker })
    }

    pub fn durable_index(&self) -> Result<Option<u64>> {
        let mut state = self.state.lock();
        state.failure.take().map_or(Ok(state.durable_index), Err)
    }

    /// Whether its machine has no work, and was last durable short of `index`.
    pub fn rests_before(&self, index: u64) -> bool {
        let state = self.state.lock();
        !state.is_scheduled && state.durable_index.is_some_and(|durable| durable < index)
    }

    /// Whether all its work is done. If not, the group is woken once it is.
    pub fn is_clear(&self) -> bool {
        let mut state = self.state.lock();
        state.is_awaited = state.is_scheduled;
        !state.is_scheduled
    }

    /// Drops the work that has not begun, and then the machine.
    pub fn close(&self, replies: Vec<Reply<()>>) {
        let mut state = self.state.lock();
        if state.is_scheduled {
            state.closed = Some(replies);
        } else {
            let machine = state.machine.take();
            drop((state, machine));
            replies.into_iter().for_each(|reply| reply.send(Ok(())));
        }
    }
}

impl<M, O> Workers<M, O> {
    /// Returns once all work has been done or dropped, unless the application runs the jobs.
    pub fn join(&self) {
        self.quick.join();
        self.slow.join();
    }
}

impl<M: StateMachine<O> + Send + 'static, O: Send + 'static> Workers<M, O> {
    pub fn new(options: &NodeOptions) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2));
        Arc::new_cyclic(|this| Workers {
            turns: Mutex::new(Turns { queue: VecDeque::new(), runners: 0, held: VecDeque::new() }),
            quick: Pool::new("raft-disk-apply", cores, options),
            slow: Pool::new("raft-disk-snapshot", SLOW_THREADS, options),
            bytes: 0.into(),
            restores: 0.into(),
            this: this.clone(),
        })
    }

    /// Whether a group may be given more. If not, it is woken once it may.
    pub fn has_room(&self, desk: &Desk<M, O>, restores: bool) -> bool {
        let mut state = desk.state.lock();
        if state.bytes > GROUP_BYTES {
            state.is_awaited = true;
            return false;
        }
        drop(state);
        let is_spent = || {
            self.bytes.load(Relaxed) > HOST_BYTES
                || restores && self.restores.load(Relaxed) >= RESTORES_AT_ONCE
        };
        // Again under the lock, which whoever makes room takes afterwards.
        !is_spent() || {
            let mut turns = self.turns.lock();
            let is_spent = is_spent();
            turns.held.extend(is_spent.then(|| desk.waker.clone()));
            !is_spent
        }
    }

    /// Work that is given in one round starts with [`start`](Self::start).
    pub fn give(&self, desk: &Arc<Desk<M, O>>, work: Work<M, O>) {
        let bytes = work.bytes();
        self.bytes.fetch_add(bytes, Relaxed);
        self.restores.fetch_add(matches!(work, Work::Restore(_)).into(), Relaxed);
        let mut state = desk.state.lock();
        state.bytes += bytes;
        state.works.push_back(work);
        if !std::mem::replace(&mut state.is_scheduled, true) {
            drop(state);
            self.turns.lock().queue.push_back(desk.clone());
        }
    }

    pub fn start(&self) {
        let mut turns = self.turns.lock();
        // A runner gets through many small turns sooner than another would start.
        let wanted = turns.queue.len().min(self.quick.size()).saturating_sub(turns.runners);
        turns.runners += wanted;
        drop(turns);
        for _ in 0..wanted {
            let runner = Runner(self.this.upgrade());
            self.quick.run(Box::new(move || runner.run()));
        }
    }

    fn take_turn(&self, desk: Arc<Desk<M, O>>, may_block: bool) {
        let mut state = desk.state.lock();
        if !may_block && matches!(state.works.front(), Some(Work::Restore(_))) {
            drop(state);
            let this = self.this.upgrade().expect("it is running");
            return self.slow.run(Box::new(move || {
                this.take_turn(desk, true);
                this.start();
            }));
        }
        let (work, mut machine) = (state.works.pop_front(), state.machine.take());
        let is_wanted = state.closed.is_none();
        drop(state);

        let (bytes, restores) =
            work.as_ref().map_or((0, false), |it| (it.bytes(), matches!(it, Work::Restore(_))));
        let done = work.zip(machine.as_mut().filter(|_| is_wanted)).map(|(work, machine)| {
            let perform = || Ok((work.perform(machine)?, machine.durable_index()));
            catch_unwind(AssertUnwindSafe(perform))
                .unwrap_or_else(|panic| Err(Error::panicked(&*panic)))
        });
        self.bytes.fetch_sub(bytes, Relaxed);
        self.restores.fetch_sub(restores.into(), Relaxed);
        self.end_turn(desk, machine, bytes, done);
    }

    fn end_turn(
        &self,
        desk: Arc<Desk<M, O>>,
        machine: Option<M>,
        bytes: u64,
        done: Option<Result<(Option<Job>, Option<u64>)>>,
    ) {
        let mut state = desk.state.lock();
        let (mut job, mut wakes) = (None, false);
        (state.bytes, state.machine) = (state.bytes - bytes, machine);
        match done {
            Some(Ok(outcome)) => (job, state.durable_index) = outcome,
            // With its machine gone, the rest of its work is dropped.
            Some(Err(error)) => (state.failure, state.machine, wakes) = (Some(error), None, true),
            None => {}
        }
        let goes_on = !state.works.is_empty();
        state.is_scheduled = goes_on;
        wakes |= !goes_on && std::mem::take(&mut state.is_awaited);
        let closed = state.closed.take_if(|_| !goes_on);
        drop(state);

        job.into_iter().for_each(|job| self.slow.run(job));
        closed.into_iter().for_each(|replies| desk.close(replies));
        if wakes {
            desk.waker.wake_by_ref();
        }
        let mut turns = self.turns.lock();
        turns.queue.extend(goes_on.then_some(desk));
        // Two for one, so that the queue drains even if some of them take nothing.
        let count = if turns.queue.is_empty() && self.restores.load(Relaxed) == 0 { 64 } else { 2 };
        let count = turns.held.len().min(count);
        let released = Vec::from_iter(turns.held.drain(..count));
        drop(turns);
        released.into_iter().for_each(Waker::wake);
    }

    /// Lets a few held groups try again, in case none that was released has taken any work.
    pub fn tick(&self) {
        let mut turns = self.turns.lock();
        let count = turns.held.len().min(64);
        let released = Vec::from_iter(turns.held.drain(..count));
        drop(turns);
        released.into_iter().for_each(Waker::wake);
        self.start();
    }
}

/// It counts as running until it has found the queue empty, or is dropped without having run.
struct Runner<M, O>(Option<Arc<Workers<M, O>>>);

impl<M: StateMachine<O> + Send + 'static, O: Send + 'static> Runner<M, O> {
    fn run(mut self) {
        let Some(workers) = self.0.take() else { return };
        loop {
            let mut turns = workers.turns.lock();
            let Some(desk) = turns.queue.pop_front() else { return turns.runners -= 1 };
            drop(turns);
            workers.take_turn(desk, false);
        }
    }
}

impl<M, O> Drop for Runner<M, O> {
    fn drop(&mut self) {
        self.0.iter().for_each(|workers| workers.turns.lock().runners -= 1);
    }
}
