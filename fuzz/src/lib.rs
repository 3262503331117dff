//! What the fuzz targets share.

pub mod damage;
pub mod sign;

use std::alloc::System;
use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex};

use cap::Cap;
use libfuzzer_sys::arbitrary::{Arbitrary, Unstructured};

/// A forged length that is believed ends the run. libFuzzer's own limit on allocations works only
/// with a sanitizer.
#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, 128 << 20);

/// The fuzzer's bytes, as choices. Once they run out, every choice is the first.
pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(data: &'a [u8]) -> Self {
        Input(Unstructured::new(data))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    /// A number below `bound`, or 0.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0.choose_index(bound).unwrap_or(0)
    }

    /// A number that is small, or next to a power of two, as often as it is anything else.
    pub fn number(&mut self) -> u64 {
        match self.below(3) {
            0 => self.any::<u8>().into(),
            1 => (1u64 << self.below(64)).wrapping_add_signed(self.below(5) as i64 - 2),
            _ => !self.any::<u64>(),
        }
    }

    /// At most `most` bytes.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.bytes(len).unwrap_or_default()
    }
}

/// Counts how far inputs get. With `FUZZ_COUNTS` set, the counts are printed as their sum doubles.
pub fn reached(what: &'static str) {
    static WANTED: LazyLock<bool> = LazyLock::new(|| std::env::var_os("FUZZ_COUNTS").is_some());
    static COUNTS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());
    if *WANTED {
        let mut counts = COUNTS.lock().unwrap();
        *counts.entry(what).or_default() += 1;
        if counts.values().sum::<u64>().is_power_of_two() {
            eprintln!("reached: {counts:?}");
        }
    }
}

pub fn no_logger() -> slog::Logger {
    slog::Logger::root(slog::Discard, slog::o!())
}
