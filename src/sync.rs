//! Locks and threads. Under `--cfg shuttle` they are shuttle's, which explores interleavings.

#[cfg(shuttle)]
use shuttle as runtime;
#[cfg(not(shuttle))]
use std as runtime;

pub use runtime::sync::{Condvar, MutexGuard};
pub use runtime::thread;

/// A mutex for data that no panic leaves half changed, short of a bug in this crate.
#[derive(Debug, Default)]
pub struct Mutex<T>(runtime::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Mutex(runtime::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().expect(POISONED)
    }
}

pub const POISONED: &str = "another thread panicked inside raft-disk";
