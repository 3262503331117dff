//! What is written: payloads, and a writer that saves and compacts alike for every contender.

use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use bytes::Bytes;
use fastrand::Rng;
use raft::eraftpb::{Entry, HardState};

use crate::contenders::{Contender, FIRST_INDEX, Save};
use crate::process::MIB;
use crate::turns::Sample;

pub const TERM: u64 = 2;

/// Payloads are cut from a pool, which is far larger than what LZ4 looks back over.
const POOL_BYTES: usize = 8 << 20;

/// A group keeps this many entries, or fewer if all groups together would pass the bytes. It is
/// compacted whenever it has twice as many.
const KEPT_ENTRIES: u64 = 8192;
const KEPT_BYTES: u64 = 32 * MIB;

#[derive(Clone, Copy, PartialEq)]
pub enum Payload {
    Random,
    Json,
}

impl Payload {
    pub fn pool(self) -> &'static Bytes {
        static RANDOM: LazyLock<Bytes> = LazyLock::new(|| {
            let mut pool = vec![0; POOL_BYTES];
            Rng::with_seed(1).fill(&mut pool);
            pool.into()
        });
        static JSON: LazyLock<Bytes> = LazyLock::new(|| {
            let (mut pool, mut random) = (Vec::new(), Rng::with_seed(1));
            while pool.len() < POOL_BYTES {
                let (key, balance, trace) = (random.u32(..), random.u16(..), random.u64(..));
                let status = ["active", "pending", "closed"][random.usize(..3)];
                let _ = write!(
                    pool,
                    r#"{{"op":"put","key":"accounts/{key}","value":{{"status":"{status}","balance":{balance},"currency":"EUR"}},"trace":"{trace:x}"}}"#
                );
            }
            pool.into()
        });
        match self {
            Payload::Random => &RANDOM,
            Payload::Json => &JSON,
        }
    }
}

/// The entries of one save.
#[derive(Clone, Copy)]
pub struct Shape {
    pub count: u64,
    /// Of each entry. `None` mixes sizes from 16 B to 16 KiB, each power of two as often.
    pub bytes: Option<u64>,
    pub payload: Payload,
}

impl Shape {
    pub const SMALL: Shape = Shape::new(1, 256);
    pub const LARGE: Shape = Shape::new(256, 4096);

    pub const fn new(count: u64, bytes: u64) -> Self {
        Shape { count, bytes: Some(bytes), payload: Payload::Random }
    }

    pub const fn json(self) -> Self {
        Shape { payload: Payload::Json, ..self }
    }

    /// For a mix, roughly its mean.
    pub const fn entry_bytes(self) -> u64 {
        match self.bytes {
            Some(bytes) => bytes,
            None => 3 << 10,
        }
    }

    pub const fn save_bytes(self) -> u64 {
        self.count * self.entry_bytes()
    }

    /// For a row's name. The payload ends it, so that no name contains another.
    pub fn slug(self) -> String {
        let payload = if self.payload == Payload::Json { "json" } else { "random" };
        format!("{}-{payload}", self.to_string().replace(" × ", "x").replace(' ', ""))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes {
            None => write!(f, "{} × mixed", self.count),
            Some(bytes @ ..1024) => write!(f, "{} × {bytes} B", self.count),
            Some(bytes) => write!(f, "{} × {} KiB", self.count, bytes >> 10),
        }
    }
}

/// Writes to some of a contender's groups. Two writers that are asked the same write the same.
pub struct Writer {
    pub to: Arc<dyn Contender>,
    first_group: usize,
    /// Each group's entries.
    pub logs: Vec<Range<u64>>,
    /// How many a group keeps. `None` never compacts.
    kept: Option<u64>,
    shape: Shape,
    pool_offset: usize,
    random: Rng,
}

impl Writer {
    /// Goes on from the end of each group's log, and never compacts.
    pub fn new(to: Arc<dyn Contender>, groups: Range<usize>, shape: Shape) -> Self {
        let logs = groups.clone().map(|group| FIRST_INDEX..to.next_index(group)).collect();
        let random = Rng::with_seed(1);
        Writer { to, first_group: groups.start, logs, kept: None, shape, pool_offset: 0, random }
    }

    /// Compacts as it goes, in a store of so many `groups`. What is there already does not count.
    pub fn compacting(mut self, groups: usize) -> Self {
        self.logs.iter_mut().for_each(|log| log.start = log.end);
        self.kept = Some(KEPT_ENTRIES.min(KEPT_BYTES / self.shape.entry_bytes() / groups as u64));
        self
    }

    /// The next save of the `nth` of its groups, which commits the one before.
    pub fn next(&mut self, nth: usize) -> Save {
        let first = self.logs[nth].end;
        self.logs[nth].end += self.shape.count;
        let entries = (first..self.logs[nth].end)
            .map(|index| Entry { index, term: TERM, data: self.data().into(), ..Entry::default() })
            .collect();
        let state = HardState { term: TERM, vote: 1, commit: first - 1, ..HardState::default() };
        Save { group: self.first_group + nth, entries, state }
    }

    /// So many saves, to each of its groups in turn.
    pub fn next_many(&mut self, count: usize) -> Vec<Save> {
        (0..count).map(|at| self.next(at % self.logs.len())).collect()
    }

    fn data(&mut self) -> Bytes {
        let len = self.shape.bytes.unwrap_or_else(|| 16 << self.random.u32(..=10)) as usize;
        let start = if self.pool_offset + len > POOL_BYTES { 0 } else { self.pool_offset };
        self.pool_offset = start + len;
        self.shape.payload.pool().slice(start..start + len)
    }

    /// One timed, blocking call that saves once for each of its groups, and any compaction due.
    pub fn step(&mut self, sample: &mut Sample) -> Result<()> {
        let saves = self.next_many(self.logs.len());
        sample.time(saves.len() as u64, || self.to.save(&saves))?;
        self.compact_if_due(sample)
    }

    pub fn compact_if_due(&mut self, sample: &mut Sample) -> Result<()> {
        match self.kept {
            Some(kept) if self.logs[0].end - self.logs[0].start >= 2 * kept => {
                sample.charge(|| self.compact(|_, len| (len > kept).then_some(kept)))
            }
            _ => Ok(()),
        }
    }

    /// Compacts each group for which `keep`, given its place and length, says how much to keep.
    pub fn compact(&mut self, keep: impl Fn(usize, u64) -> Option<u64>) -> Result<()> {
        let mut cuts = Vec::new();
        for (nth, log) in self.logs.iter_mut().enumerate() {
            if let Some(kept) = keep(nth, log.end - log.start) {
                log.start = log.end - kept;
                cuts.push((self.first_group + nth, log.start));
            }
        }
        self.to.compact(&cuts)
    }

    /// Writes about so many bytes of payload, untimed.
    pub fn fill(&mut self, bytes: u64) -> Result<()> {
        (0..bytes.div_ceil(self.shape.save_bytes())).try_for_each(|_| {
            let save = self.next(0);
            self.to.fill(&[save])?;
            self.compact_if_due(&mut Sample::default())
        })
    }
}
