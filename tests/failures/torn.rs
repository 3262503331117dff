//! Writes that a crash cut short, and what else may lie past the log's end.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use raft::eraftpb::Entry;
use raft_disk::DiskStorage;
use raft_disk::testing::{Op, SimFileSystem};

use crate::damaged::SECTOR;
use crate::kit::*;

/// One write to a segment.
pub struct Write {
    pub path: PathBuf,
    /// From its first sector to the last byte that it changed.
    pub range: Range<usize>,
    before: Vec<u8>,
    after: Vec<u8>,
}

impl Write {
    /// Saves `entries`, which fit the room that is there, and finds where they went.
    pub fn of(sim: &SimFileSystem, storage: &DiskStorage, entries: &[Entry]) -> Self {
        storage.save(&[], Some(&hard_state(storage))).unwrap();
        let mut image = sim.image();
        storage.save(entries, None).unwrap();
        let is_changed = |path: &PathBuf| sim.read(path).unwrap() != image[path];
        let path = sim.files_ending("log").into_iter().find(is_changed).unwrap();
        let (before, after) = (image.remove(&path).unwrap(), sim.read(&path).unwrap());
        let mut changes = (0..before.len()).filter(|&at| before[at] != after[at]);
        let range = changes.next().unwrap() / SECTOR * SECTOR..changes.next_back().unwrap() + 1;
        Write { path, range, before, after }
    }

    /// Has the `n`th sector of the write never reach the disk.
    fn lose_sector(&self, sim: &SimFileSystem, n: usize) {
        let at = self.range.start + n * SECTOR;
        sim.overwrite(&self.path, at as u64, &self.before[at..at + SECTOR]).unwrap();
    }
}

/// The store has `expected`, takes one more entry, and keeps it through a power cut.
fn assert_goes_on(sim: &SimFileSystem, storage: DiskStorage, expected: &[Entry]) {
    assert!(log(&storage) == expected, "the log spans {:?}", span(&storage));
    let next = span(&storage).end() + 1;
    let next = entries(next..=next, 2, 10);
    storage.save(&next, None).unwrap();
    sim.power_cut();
    assert!(log(&sim.open().unwrap()) == [expected, &next].concat());
}

#[test]
fn a_last_write_cut_at_any_byte_is_dropped_and_the_rest_kept() {
    // The torn write is the first of its segment, or follows others.
    for last in [1, 3] {
        let base = SimFileSystem::new(last);
        let storage = base.found();
        append(&storage, 2..=last, 1);
        let acknowledged = log(&storage);
        let write = Write::of(&base, &storage, &entries(last + 1..=last + 2, 1, 300));
        for cut in write.range.clone() {
            let rest = write.after.len() - cut;
            let mut garbage = noise(cut as u64, rest);
            garbage[0] = !write.after[cut];
            for (name, tail) in
                [("nothing", vec![]), ("zeros", vec![0; rest]), ("garbage", garbage)]
            {
                let _note = Note(format!("a cut at {cut}, and {name} after it"));
                let sim = base.fork(cut as u64);
                sim.put(&write.path, &[&write.after[..cut], &tail].concat()).unwrap();
                assert_goes_on(&sim, sim.open().unwrap(), &acknowledged);
            }
        }
    }
}

#[test]
fn a_last_write_that_lost_a_middle_sector_is_dropped_whole_at_open() {
    let base = SimFileSystem::new(0);
    let storage = found(base.options().segment_bytes(1 << 20));
    append(&storage, 2..=4, 1);
    let acknowledged = log(&storage);
    let write = Write::of(&base, &storage, &entries(5..=104, 1, 1000));
    for sector in 1..write.range.len() / SECTOR {
        let _note = Note(format!("sector {sector} lost"));
        let sim = base.fork(sector as u64);
        write.lose_sector(&sim, sector);
        let storage = sim.open().unwrap();
        let torn_at = (write.path.clone(), write.range.start as u64);
        assert_eq!(storage.recovery().torn_tail, Some(torn_at));
        assert_goes_on(&sim, storage, &acknowledged);
    }
}

#[test]
fn the_leftovers_of_a_torn_write_never_return() {
    let base = SimFileSystem::new(0);
    let storage = base.found();
    append(&storage, 2..=3, 1);
    let torn = entries(4..=13, 1, 450);
    let write = Write::of(&base, &storage, &torn);
    for sector in 0..3 {
        for count in 0..torn.len() {
            let _note = Note(format!("sector {sector} lost, and {count} entries sent again"));
            let sim = base.fork(count as u64);
            write.lose_sector(&sim, sector);
            let storage = sim.open().unwrap();
            storage.save(&torn[..count], None).unwrap();
            sim.power_cut();
            let expected = [&entries(2..=3, 1, 1000), &torn[..count]].concat();
            assert_goes_on(&sim, sim.open().unwrap(), &expected);
        }
    }
}

#[test]
fn any_file_may_be_extended_with_zeros() {
    let crashed = SimFileSystem::new(0);
    let storage = crashed.found();
    append(&storage, 2..=16, 1);
    write_snapshot(&storage, 4, b"state").unwrap();
    settle(&storage);
    let expected = view(&storage);
    let closed = crashed.fork(0);
    drop(closed.open().unwrap());
    for base in [&crashed, &closed] {
        for (path, bytes) in base.image() {
            for zeros in [1, 31, 512, 4095, 4096, 100_000, 4 << 20] {
                let _note = Note(format!("{zeros} zeros after {path:?}"));
                let sim = base.fork(zeros);
                sim.set_len(&path, bytes.len() as u64 + zeros).unwrap();
                let storage = sim.open().unwrap();
                assert_eq!(view(&storage), expected);
                append(&storage, 17..=32, 1);
                assert_goes_on(&sim, storage, &entries(2..=32, 1, 1000));
            }
        }
    }
}

#[test]
fn a_reused_segment_gives_back_none_of_its_old_entries() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    let reuses = Arc::new(AtomicU64::new(0));
    let counter = reuses.clone();
    sim.set_hook(move |op, _| _ = counter.fetch_add(u64::from(op == Op::Rename), Relaxed));
    // Each term writes the same indexes in the same sizes, so an old frame would fit perfectly.
    for term in 1..=6 {
        for index in 2..=23 {
            append(&storage, index..=index, term);
            let cut = sim.fork(index);
            cut.power_cut();
            assert!(log(&cut.open().unwrap()) == entries(2..=index, term, 1000), "{term}, {index}");
            settle(&storage);
        }
    }
    assert!(reuses.load(Relaxed) >= 5, "segments were not reused");
}
