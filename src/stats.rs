//! What a store counts, for `stats()` and for the `metrics` facade.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A store's figures since it was opened, over all its groups.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// How long each flush took, in microseconds.
    pub flush_micros: Distribution,
    /// How many saves shared each log write.
    pub saves_per_flush: Distribution,
    /// How many bytes each log write had.
    pub bytes_per_flush: Distribution,
    /// All bytes written to the store's files: log, state, spare room and snapshots.
    pub bytes_written: u64,
    /// The bytes of entries that were moved forward so that an old file could be freed.
    pub bytes_moved: u64,
    /// Reads of entries that memory answered alone.
    pub cache_hits: u64,
    /// Reads of entries that went to a file.
    pub cache_misses: u64,
    /// The number of log files, without the few freed ones that are kept for reuse.
    pub segments: u64,
    /// The size of those files.
    pub log_bytes: u64,
    /// The part of `log_bytes` that holds entries not yet compacted.
    pub live_bytes: u64,
    /// The part of `log_bytes` that was written and is no longer needed.
    pub reclaimable_bytes: u64,
    /// Snapshots being written now.
    pub snapshots_in_progress: u64,
    /// Bytes that state machines have written into snapshots.
    pub snapshot_bytes_written: u64,
    /// Bytes of snapshots read for sending.
    pub snapshot_bytes_sent: u64,
    /// Bytes of snapshots received and verified.
    pub snapshot_bytes_received: u64,
}

/// A summary of many measurements.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Distribution {
    /// How many there were.
    pub count: u64,
    /// Their sum.
    pub sum: u64,
    /// An upper bound on the median, less than twice too high.
    pub p50: u64,
    /// The same for the 99th percentile.
    pub p99: u64,
    /// The largest.
    pub max: u64,
}

/// The live figures behind [`Stats`]. Each has one name, in both places where it is reported.
#[derive(Debug)]
pub struct Meters {
    pub flush_micros: Histogram,
    pub saves_per_flush: Histogram,
    pub bytes_per_flush: Histogram,
    pub bytes_written: Counter,
    pub bytes_moved: Counter,
    pub cache_hits: Counter,
    pub cache_misses: Counter,
    pub segments: Gauge,
    pub log_bytes: Gauge,
    pub live_bytes: Gauge,
    pub reclaimable_bytes: Gauge,
    pub snapshots_in_progress: Gauge,
    pub snapshot_bytes_written: Counter,
    pub snapshot_bytes_sent: Counter,
    pub snapshot_bytes_received: Counter,
}

macro_rules! meters {
    ($($name:ident: $kind:ident $macro:ident),* $(,)?) => {
        impl Meters {
            /// `store` labels the figures in the `metrics` facade.
            #[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
            pub fn new(store: &str) -> Self {
                Meters { $($name: $kind {
                    value: Default::default(),
                    #[cfg(feature = "metrics")]
                    facade: metrics::$macro!(
                        concat!("raft_disk_", stringify!($name)),
                        "store" => store.to_owned()
                    ),
                }),* }
            }

            pub fn read(&self) -> Stats {
                Stats { $($name: self.$name.read()),* }
            }
        }
    };
}

meters! {
    flush_micros: Histogram histogram,
    saves_per_flush: Histogram histogram,
    bytes_per_flush: Histogram histogram,
    bytes_written: Counter counter,
    bytes_moved: Counter counter,
    cache_hits: Counter counter,
    cache_misses: Counter counter,
    segments: Gauge gauge,
    log_bytes: Gauge gauge,
    live_bytes: Gauge gauge,
    reclaimable_bytes: Gauge gauge,
    snapshots_in_progress: Gauge gauge,
    snapshot_bytes_written: Counter counter,
    snapshot_bytes_sent: Counter counter,
    snapshot_bytes_received: Counter counter,
}

#[derive(Debug)]
pub struct Counter {
    value: AtomicU64,
    #[cfg(feature = "metrics")]
    facade: metrics::Counter,
}

impl Counter {
    pub fn add(&self, amount: u64) {
        self.value.fetch_add(amount, Relaxed);
        #[cfg(feature = "metrics")]
        self.facade.increment(amount);
    }

    fn read(&self) -> u64 {
        self.value.load(Relaxed)
    }
}

#[derive(Debug)]
pub struct Gauge {
    value: AtomicU64,
    #[cfg(feature = "metrics")]
    facade: metrics::Gauge,
}

impl Gauge {
    pub fn set(&self, value: u64) {
        self.value.store(value, Relaxed);
        #[cfg(feature = "metrics")]
        self.facade.set(value as f64);
    }

    pub fn add(&self, amount: i64) {
        self.value.fetch_add(amount as u64, Relaxed);
        #[cfg(feature = "metrics")]
        self.facade.increment(amount as f64);
    }

    pub fn read(&self) -> u64 {
        self.value.load(Relaxed)
    }
}

#[derive(Debug)]
pub struct Histogram {
    value: std::sync::Mutex<Buckets>,
    #[cfg(feature = "metrics")]
    facade: metrics::Histogram,
}

/// Bucket `n` counts the values that have `n` significant bits; the last, all larger ones too.
#[derive(Clone, Copy, Debug, Default)]
struct Buckets {
    counts: [u64; 32],
    sum: u64,
    max: u64,
}

impl Histogram {
    pub fn record(&self, value: u64) {
        let mut buckets = self.value.lock().expect(crate::sync::POISONED);
        buckets.counts[(u64::BITS - value.leading_zeros()).min(31) as usize] += 1;
        buckets.sum += value;
        buckets.max = buckets.max.max(value);
        #[cfg(feature = "metrics")]
        self.facade.record(value as f64);
    }

    fn read(&self) -> Distribution {
        let Buckets { counts, sum, max } = *self.value.lock().expect(crate::sync::POISONED);
        let count: u64 = counts.iter().sum();
        let percentile = |percent: u64| {
            let mut seen = 0;
            let bucket = counts[..31].iter().position(|n| {
                seen += n;
                seen * 100 >= count * percent
            });
            bucket.map_or(max, |bits| max.min((1 << bits) - 1))
        };
        Distribution { count, sum, p50: percentile(50), p99: percentile(99), max }
    }
}
