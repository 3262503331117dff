//! A segment's index: a summary that opening reads, then for each run a list of where its
//! entries are, which only a read of them needs.

use foldhash::HashMap;

use super::block::BlockHead;
use super::frame::{self, PREFIX_LEN, Salt};
use super::wire::{MAX_VARINT, Reader, put_varints};
use super::{Decoded, Malformed, ensure};

/// Blocks share an extent up to this length, so that one entry never costs a large read.
const EXTENT_LEN: u64 = 64 << 10;
/// Blocks share an extent if no more than this lies between them.
const EXTENT_GAP: u64 = 4352;

const EXTENT_MAX_LEN: u64 = 15;
const RUN_MAX_LEN: u64 = (BlockHead::MAX_LEN + 3 * MAX_VARINT + PREFIX_LEN) as u64;

/// The most that one more block adds to an index.
pub const MAX_LEN_PER_BLOCK: u64 = RUN_MAX_LEN + EXTENT_MAX_LEN;

/// Blocks of one group and term that continue each other. Replaying runs in their order does to
/// a log what replaying their blocks would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub head: BlockHead,
    /// The length of the blocks.
    pub bytes: u64,
}

/// A range of a segment that begins and ends with a block of one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u32,
    pub len: u32,
    /// The run's entries before it, and in it.
    pub before: u32,
    pub count: u32,
}

impl Extent {
    pub fn end(&self) -> u64 {
        u64::from(self.offset) + u64::from(self.len)
    }

    pub fn gap_after(&self, earlier: &Extent) -> u64 {
        u64::from(self.offset) - earlier.end()
    }
}

/// A run as a damaged index has it: with its extents, unless their list is lost.
pub type StoredRun = (Run, Option<Vec<Extent>>);

/// The whole index of a segment, in memory.
#[derive(Debug, Default)]
pub struct Index {
    pub runs: Vec<Run>,
    pub extents: Vec<Vec<Extent>>,
    newest_run: HashMap<u64, usize>,
    extent_count: u64,
    entry_count: u64,
}

impl Index {
    /// Notes a block and returns the number of its run.
    pub fn add_block(&mut self, head: BlockHead, offset: u32, len: u32) -> usize {
        let continues = |run: &BlockHead| {
            (run.epoch, run.term, run.end()) == (head.epoch, head.term, head.first)
                && run.count + head.count <= u64::from(u32::MAX)
        };
        let block = Extent { offset, len, before: 0, count: head.count as u32 };
        let newest = self.newest_run.get(&head.group).copied();
        let Some(number) = newest.filter(|&run| continues(&self.runs[run].head)) else {
            return self.add_run(Run { head, bytes: len.into() }, vec![block]);
        };
        let run = &mut self.runs[number];
        let (first, count) = (run.head.first, run.head.count + head.count);
        *run = Run { head: BlockHead { first, count, ..head }, bytes: run.bytes + u64::from(len) };
        self.entry_count += head.count;
        let extents = &mut self.extents[number];
        match extents.last_mut() {
            Some(extent)
                if u64::from(offset) <= extent.end() + EXTENT_GAP
                    && block.end() <= u64::from(extent.offset) + EXTENT_LEN =>
            {
                extent.len = offset + len - extent.offset;
                extent.count += block.count;
            }
            _ => {
                extents.push(Extent { before: (count - head.count) as u32, ..block });
                self.extent_count += 1;
            }
        }
        number
    }

    /// The groups that have blocks here, in order.
    pub fn groups(&self) -> Vec<u64> {
        let mut groups = Vec::from_iter(self.runs.iter().map(|run| run.head.group));
        groups.sort_unstable();
        groups.dedup();
        groups
    }

    /// Has the next block of each group begin a run of its own.
    pub fn end_runs(&mut self) {
        self.newest_run.clear();
    }

    pub fn add_run(&mut self, run: Run, extents: Vec<Extent>) -> usize {
        self.newest_run.insert(run.head.group, self.runs.len());
        self.entry_count += run.head.count;
        self.extent_count += extents.len() as u64;
        self.runs.push(run);
        self.extents.push(extents);
        self.runs.len() - 1
    }

    /// Gives extents to those of `runs` that have none. This index has only parts of them.
    pub fn complete(self, runs: Vec<StoredRun>) -> Index {
        let mut found = HashMap::<_, Vec<_>>::default();
        for (Run { head: it, .. }, extents) in self.runs.into_iter().zip(self.extents) {
            let with_first =
                extents.into_iter().map(|extent| (it.first + u64::from(extent.before), extent));
            found.entry((it.group, it.epoch, it.term)).or_default().extend(with_first);
        }
        let mut index = Index::default();
        for (run @ Run { head: it, .. }, stored) in runs {
            if let Some(extents) = stored {
                index.add_run(run, extents);
                continue;
            }
            let (mut extents, mut next) = (Vec::new(), it.first);
            for &(first, extent) in found.get(&(it.group, it.epoch, it.term)).into_iter().flatten()
            {
                if (next..it.end()).contains(&first) {
                    extents.push(Extent { before: (first - it.first) as u32, ..extent });
                    next = first + u64::from(extent.count);
                }
            }
            index.add_run(run, extents);
        }
        index
    }

    /// All entries ever written to the segment, replaced ones too.
    pub fn entry_count(&self) -> u64 {
        self.entry_count
    }

    /// An upper bound on the encoded length.
    pub fn max_len(&self) -> u64 {
        PREFIX_LEN as u64
            + self.runs.len() as u64 * RUN_MAX_LEN
            + self.extent_count * EXTENT_MAX_LEN
    }

    /// The index as it stands at `offset`, and where its lists are.
    pub fn encode(&self, salt: Salt, offset: u64) -> (Vec<u8>, Lists) {
        let (mut out, mut lists, mut lens) = (Vec::new(), Vec::new(), Vec::new());
        frame::put_block(&mut out, |summary| {
            for (run, extents) in self.runs.iter().zip(&self.extents) {
                let start = lists.len();
                frame::put_block(&mut lists, |list| put_extents(list, run.head.first, extents));
                lens.push((lists.len() - start) as u64);
                run.head.encode(summary);
                put_varints(summary, [run.bytes, (lists.len() - start) as u64]);
            }
        });
        frame::sign(&mut out, salt, offset);
        let places = Lists::new(offset + out.len() as u64, lens);
        out.append(&mut lists);
        for run in 0..self.runs.len() {
            let (start, len) = places.of(run);
            frame::sign(&mut out[(start - offset) as usize..][..len as usize], salt, start);
        }
        (out, places)
    }
}

/// Where in the file each run's list of extents is.
#[derive(Debug)]
pub struct Lists(Box<[u64]>);

impl Lists {
    fn new(mut offset: u64, lens: Vec<u64>) -> Self {
        let ends = [0].into_iter().chain(lens).map(|len| {
            offset += len;
            offset
        });
        Lists(ends.collect())
    }

    /// The offset and length of one run's list.
    pub fn of(&self, run: usize) -> (u64, u64) {
        (self.0[run], self.0[run + 1] - self.0[run])
    }

    /// Where the index ends.
    pub fn end(&self) -> u64 {
        self.0[self.0.len() - 1]
    }
}

/// Decodes the body of a summary whose block ends at `end`.
pub fn decode_summary(body: &[u8], end: u64) -> Decoded<(Vec<Run>, Lists)> {
    let (mut fields, mut runs, mut lens) = (Reader(body), Vec::new(), Vec::new());
    while !fields.is_empty() {
        runs.push(Run { head: BlockHead::decode(&mut fields)?, bytes: fields.offset()?.into() });
        lens.push(fields.offset()?.into());
    }
    Ok((runs, Lists::new(end, lens)))
}

fn put_extents(out: &mut Vec<u8>, first: u64, extents: &[Extent]) {
    put_varints(out, [first]);
    let mut end = 0;
    for extent in extents {
        put_varints(out, [u64::from(extent.offset) - end, extent.len.into(), extent.count.into()]);
        end = extent.end();
    }
}

/// A run's first index and its extents.
pub fn decode_extents(body: &[u8]) -> Decoded<(u64, Vec<Extent>)> {
    let (mut fields, mut extents, mut end) = (Reader(body), Vec::new(), 0);
    let (first, mut before) = (fields.index()?, 0);
    while !fields.is_empty() {
        let offset = end + u64::from(fields.offset()?);
        let offset = offset.try_into().map_err(|_| Malformed("an offset is out of range"))?;
        let extent = Extent { offset, len: fields.offset()?, before, count: fields.offset()? };
        ensure(extent.count > 0, "an extent holds no entry")?;
        before = before.checked_add(extent.count).ok_or(Malformed("a run is too long"))?;
        end = extent.end();
        ensure(end <= u64::from(u32::MAX), "an offset is out of range")?;
        extents.push(extent);
    }
    Ok((first, extents))
}
