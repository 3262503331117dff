//! The limits that all snapshot work of a store shares: on its rate, and on how much runs at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::sync::{Mutex, thread};

/// How much unused time is kept as credit. A sender that is woken only by ticks needs a tick's worth.
const BURST: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct Throttle {
    bytes_per_second: Option<u64>,
    /// When the bytes so far will have been paid for.
    paid_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Throttle { bytes_per_second, paid_at: Mutex::new(Instant::now()) }
    }

    pub fn charge(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second else { return };
        let now = Instant::now();
        let mut paid_at = self.paid_at.lock();
        *paid_at = (*paid_at).max(now.checked_sub(BURST).unwrap_or(now))
            + Duration::from_secs_f64(bytes as f64 / rate as f64);
    }

    /// How long the next bytes must wait, if at all.
    pub fn delay(&self) -> Option<Duration> {
        self.bytes_per_second?;
        self.paid_at.lock().checked_duration_since(Instant::now())
    }

    pub fn wait(&self) {
        self.delay().into_iter().for_each(thread::sleep);
    }
}

/// Each transfer holds a descriptor and a few MiB, and all groups may want one at the same moment.
const TRANSFERS_AT_ONCE: usize = 16;

#[derive(Debug, Default)]
pub struct Slots(Mutex<Slot>);

/// Leave for one transfer, until it is dropped.
pub type Slot = Arc<()>;

impl Slots {
    pub fn take(&self) -> Option<Slot> {
        let counted = self.0.lock();
        (Arc::strong_count(&counted) <= TRANSFERS_AT_ONCE).then(|| counted.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_run_out_and_come_back() {
        let slots = Slots::default();
        let mut taken: Vec<_> = std::iter::from_fn(|| slots.take()).take(100).collect();
        assert_eq!(taken.len(), TRANSFERS_AT_ONCE);
        taken.pop();
        assert!(slots.take().is_some());
    }
}
