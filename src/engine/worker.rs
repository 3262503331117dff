//! A thread of the store's, started when it first has work.

use std::io;
use std::time::{Duration, Instant};

use super::Engine;
use crate::sync::{Condvar, Mutex, POISONED, thread};

const TICK: Duration = Duration::from_secs(1);

/// Does one piece of work, and tells whether there was any.
type Job = fn(&Engine) -> bool;

#[derive(Debug)]
pub struct Worker {
    name: &'static str,
    job: Job,
    tick: Option<Job>,
    orders: Mutex<Orders>,
    signal: Condvar,
}

#[derive(Debug, Default)]
struct Orders {
    woken: bool,
    stopped: bool,
    thread: Option<thread::JoinHandle<()>>,
}

impl Worker {
    pub fn new(name: &'static str, job: Job) -> Self {
        Worker { name, job, tick: None, orders: Mutex::default(), signal: Condvar::new() }
    }

    /// Also runs `tick` once a second, and the job after it.
    pub fn ticking(self, tick: Job) -> Self {
        Worker { tick: Some(tick), ..self }
    }

    /// Has the job run until it finds no work. `self` is a field of `engine`.
    pub fn try_wake(&self, engine: &Engine) -> io::Result<()> {
        if !engine.options.threads {
            return Ok(());
        }
        let mut orders = self.orders.lock();
        if orders.thread.is_none() && !orders.stopped {
            let (engine, name) = (engine.this.upgrade().expect("it is running"), self.name);
            let run = move || {
                let workers = [&engine.flusher, &engine.keeper, &engine.fetcher];
                workers
                    .into_iter()
                    .filter(|worker| worker.name == name)
                    .for_each(|worker| worker.run(&engine));
            };
            orders.thread = Some(thread::Builder::new().name(name.into()).spawn(run)?);
        }
        if !std::mem::replace(&mut orders.woken, true) {
            drop(orders);
            self.signal.notify_one();
        }
        Ok(())
    }

    /// The same, but if the system refuses a thread the caller does the work.
    pub fn wake(&self, engine: &Engine) {
        if self.try_wake(engine).is_err() {
            while (self.job)(engine) {}
        }
    }

    fn run(&self, engine: &Engine) {
        let mut next_tick = Instant::now() + TICK;
        let mut busy = false;
        loop {
            let mut orders = self.orders.lock();
            if !(busy || orders.woken || orders.stopped) {
                let timeout = next_tick.saturating_duration_since(Instant::now());
                orders = match self.tick {
                    Some(_) => self.signal.wait_timeout(orders, timeout).expect(POISONED).0,
                    None => self.signal.wait(orders).expect(POISONED),
                };
            }
            if orders.stopped {
                return;
            }
            orders.woken = false;
            drop(orders);
            if let Some(tick) = self.tick.filter(|_| !cfg!(shuttle) && Instant::now() >= next_tick)
            {
                tick(engine);
                next_tick = Instant::now() + TICK;
            }
            busy = (self.job)(engine);
        }
    }

    /// Returns once the piece of work in hand is done.
    pub fn stop(&self) {
        let mut orders = self.orders.lock();
        orders.stopped = true;
        let handle = orders.thread.take();
        drop(orders);
        self.signal.notify_one();
        // A waker that runs on this very thread may drop the last handle on the store.
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id())
        {
            let _ = handle.join();
        }
    }
}
