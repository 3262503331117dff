//! Telling how far long work has come.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How far one stage of a call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done, such as "verifying".
    pub stage: &'static str,
    /// The bytes so far, never more than `total`.
    pub done: u64,
    /// About how many there are.
    pub total: u64,
}

pub type Listener = Arc<dyn Fn(Progress) + Send + Sync>;

/// Counts the bytes of one stage.
pub struct Meter {
    listener: Listener,
    stage: &'static str,
    done: AtomicU64,
    total: u64,
}

impl Meter {
    pub fn new(listener: &Listener, stage: &'static str, total: u64) -> Self {
        Meter { listener: listener.clone(), stage, done: 0.into(), total }
    }

    pub fn silent() -> Self {
        Meter::new(&(Arc::new(|_| ()) as Listener), "", 0)
    }

    pub fn add(&self, bytes: u64) {
        let done = (self.done.fetch_add(bytes, Relaxed) + bytes).min(self.total);
        (self.listener)(Progress { stage: self.stage, done, total: self.total });
    }
}
