//! The one source of every choice.

use std::ops::RangeInclusive;

use fastrand::Rng;

pub enum Dice {
    Seeded(Rng),
    /// A fuzzer's input. Once it is spent, every choice is the lowest.
    Bytes(std::vec::IntoIter<u8>),
}

impl Dice {
    pub fn seeded(seed: u64) -> Self {
        Dice::Seeded(Rng::with_seed(seed))
    }

    pub fn is_spent(&self) -> bool {
        matches!(self, Dice::Bytes(bytes) if bytes.len() == 0)
    }

    pub fn within(&mut self, range: RangeInclusive<u64>) -> u64 {
        match self {
            Dice::Seeded(rng) => rng.u64(range),
            Dice::Bytes(bytes) => {
                let width = range.end() - range.start();
                let taken = bytes.take((u64::BITS - width.leading_zeros()).div_ceil(8) as usize);
                let value = taken.fold(0, |value, byte| value << 8 | u64::from(byte));
                range.start() + value % (width + 1)
            }
        }
    }

    pub fn one_in(&mut self, n: u64) -> bool {
        self.within(1..=n) == n
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..=choices.len() as u64 - 1) as usize]
    }

    /// For choices that are too many to be worth a fuzzer's bytes.
    pub fn seed(&mut self) -> u64 {
        self.within(0..=u32::MAX.into())
    }

    /// Up to `most` bytes: noise, or a pattern that compresses.
    pub fn bytes(&mut self, most: u64) -> Vec<u8> {
        let len = self.within(0..=most) as usize;
        if self.one_in(4) { vec![self.pick(&[0, 1, 2]); len] } else { self.noise(len) }
    }

    pub fn noise(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        Rng::with_seed(self.seed()).fill(&mut bytes);
        bytes
    }
}
