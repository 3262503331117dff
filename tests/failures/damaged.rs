//! Damage to acknowledged data, and sizes that are too large to be true.

use std::path::Path;

use raft_disk::testing::SimFileSystem;
use raft_disk::{Damage, DiskStorage, Error, Options, limits};

use crate::kit::*;
use crate::torn::Write;

/// The least that a disk can lose.
pub const SECTOR: usize = 512;
const PAGE: usize = raft_disk::fs::SECTOR;

/// Several segments, a replaced suffix, a vote, a snapshot and a compaction.
fn eventful_store(sim: &SimFileSystem) -> DiskStorage {
    let storage = found(sim.options().snapshot_chunk_bytes(500));
    append(&storage, 2..=20, 1);
    storage.save(&[], Some(&hard(2, 3, 6))).unwrap();
    append(&storage, 15..=26, 2);
    storage.set_metadata(b"peers").unwrap();
    write_snapshot(&storage, 6, &noise(6, 2000)).unwrap();
    storage.compact(4).unwrap();
    settle(&storage);
    storage
}

#[derive(Clone, Copy, Debug)]
enum Harm {
    Flip(usize),
    Zero(usize),
    Cut(usize),
}

impl Harm {
    /// Every sector is zeroed, cut and flipped; the headers that begin sectors are flipped more.
    fn all(bytes: &[u8]) -> Vec<Harm> {
        let (mut rng, mut harms) = (fastrand::Rng::with_seed(0), Vec::new());
        for (start, sector) in (0..).step_by(SECTOR).zip(bytes.chunks(SECTOR)) {
            let mut within = |len: usize| start + rng.usize(..len.min(sector.len()));
            harms.extend([Harm::Cut(start), Harm::Flip(within(SECTOR))]);
            if sector.iter().any(|&byte| byte != 0) {
                harms.extend([Harm::Zero(start), Harm::Cut(within(SECTOR))]);
                harms.extend((0..6).map(|_| Harm::Flip(within(64))));
            }
        }
        harms
    }

    fn offset(self) -> usize {
        let (Harm::Flip(at) | Harm::Zero(at) | Harm::Cut(at)) = self;
        at
    }

    fn done_to(self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        match self {
            Harm::Flip(at) => bytes[at] ^= 1 << (at % 7),
            Harm::Zero(at) => bytes[at..].iter_mut().take(SECTOR).for_each(|byte| *byte = 0),
            Harm::Cut(at) => bytes.truncate(at),
        }
        bytes
    }
}

/// With `bytes` in `path` the store is as it was, or says that this file is damaged.
fn outcome(base: &SimFileSystem, path: &Path, bytes: &[u8], expected: &View) -> Option<Damage> {
    let sim = base.fork(0);
    sim.put(path, bytes).unwrap();
    let found = sim.open().and_then(|storage| try_view(&storage));
    let damage = found.map(|found| assert_eq!(found, *expected)).err().map(|error| damage(&error));
    damage.inspect(|damage| {
        assert_eq!(damage.path, path);
        assert!(damage.entries.is_some(), "no entries are named: {damage}");
    })
}

fn assert_healed_or_reported(
    base: &SimFileSystem,
    expected: &View,
    is_vouched_for: impl Fn(&Path, Harm) -> bool,
) {
    let mut reported = 0;
    for (path, bytes) in base.image() {
        for harm in Harm::all(&bytes).into_iter().filter(|&harm| is_vouched_for(&path, harm)) {
            let _note = Note(format!("{harm:?} in {path:?}"));
            if let Some(damage) = outcome(base, &path, &harm.done_to(&bytes), expected) {
                assert!(path.file_stem().unwrap() != "state", "not healed: {damage}");
                // A cut in padding first shows as the loss of the next frame.
                assert!(
                    damage.offset < (harm.offset().next_multiple_of(PAGE) + SECTOR) as u64,
                    "{damage}"
                );
                reported += 1;
            }
        }
    }
    assert!(reported > 300, "only {reported} of the harms hit anything");
}

#[test]
fn damage_anywhere_in_a_closed_store_is_healed_or_reported() {
    let sim = SimFileSystem::new(0);
    let expected = view(&eventful_store(&sim));
    assert_healed_or_reported(&sim, &expected, |_, _| true);
}

#[test]
fn after_a_crash_damage_to_what_the_state_file_counts_is_healed_or_reported() {
    let sim = SimFileSystem::new(0);
    let storage = eventful_store(&sim);
    let expected = view(&storage);
    sim.power_cut();
    assert_healed_or_reported(&sim, &expected, |_, _| true);
}

#[test]
fn after_a_crash_damage_that_a_later_write_vouches_for_is_healed_or_reported() {
    let sim = SimFileSystem::new(0);
    let storage = eventful_store(&sim);
    append(&storage, 27..=36, 2);
    let last = Write::of(&sim, &storage, &entries(37..=37, 2, 100));
    let expected = view(&storage);
    sim.power_cut();
    assert_healed_or_reported(&sim, &expected, |path, harm| {
        path != last.path || (harm.offset() < last.range.start && !matches!(harm, Harm::Cut(_)))
    });
}

/// A store with a bit flipped in entry 4, and the write that this entry was in.
fn store_with_a_bad_entry(close: bool) -> (SimFileSystem, Write) {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    append(&storage, 2..=3, 1);
    let write = Write::of(&sim, &storage, &entries(4..=4, 1, 1000));
    append(&storage, 5..=6, 1);
    if !close {
        sim.kill();
    }
    drop(storage);
    let bytes = sim.read(&write.path).unwrap();
    sim.put(&write.path, &Harm::Flip(write.range.end - 10).done_to(&bytes)).unwrap();
    (sim, write)
}

#[test]
fn damage_found_at_open_names_file_offset_and_entries_and_changes_nothing() {
    let (sim, write) = store_with_a_bad_entry(false);
    let image = sim.image();
    let error = sim.open().unwrap_err();
    let Damage { path, offset, entries, .. } = damage(&error);
    assert_eq!((&path, offset), (&write.path, write.range.start as u64));
    assert_eq!(*entries.unwrap().start(), 4);
    for fact in [&*format!("{path:?}"), &format!("offset {offset}"), "entries 4 to 4"] {
        assert!(error.to_string().contains(fact), "{error}");
    }
    assert!(sim.image() == image);
}

#[test]
fn damage_found_by_a_read_names_file_offset_and_entries_in_what_raft_prints() {
    let (sim, write) = store_with_a_bad_entry(true);
    let storage = sim.open().unwrap();
    let error = read(&storage, 2..=6).unwrap_err();
    let printed = format!("{error:?}");
    let Damage { path, offset, entries: lost, .. } = damage(&error.into());
    assert_eq!(path, write.path);
    assert!(write.range.contains(&(offset as usize)));
    assert!(lost.unwrap().contains(&4));
    for fact in [&*format!("{path:?}"), &format!("offset {offset}"), "entries "] {
        assert!(printed.contains(fact), "{printed}");
    }
}

/// Gives the frame header at `at` the checksum of what it now holds.
fn sign_frame(bytes: &mut [u8], at: usize) {
    let salt = u64::from_le_bytes(*bytes[at..].first_chunk().unwrap());
    let mut sum = crc32fast::Hasher::new_with_initial((salt ^ salt >> 32 ^ at as u64) as u32);
    sum.update(&bytes[at..at + 28]);
    bytes[at + 28..at + 32].copy_from_slice(&sum.finalize().to_le_bytes());
}

#[test]
fn a_forged_length_is_refused_without_being_allocated() {
    let crashed = SimFileSystem::new(0);
    let storage = eventful_store(&crashed);
    let expected = view(&storage);
    let closed = crashed.fork(0);
    drop(closed.open().unwrap());
    let mut signed = 0;
    for base in [&crashed, &closed] {
        for (path, bytes) in base.image() {
            let is_frame = |at: usize| {
                let mut copy = bytes.clone();
                sign_frame(&mut copy, at);
                copy == bytes
            };
            let sectors = (0..bytes.len() - 96).step_by(SECTOR);
            let frames: Vec<_> = sectors.filter(|&at| at >= PAGE && is_frame(at)).collect();
            // The file's header, its first frame, and its last, which a sealed one's index follows.
            for &start in [&0].into_iter().chain(frames.first()).chain(frames.last()) {
                for at in start..start + 92 {
                    let _note = Note(format!("a length forged at {at} of {path:?}"));
                    let mut forged = bytes.clone();
                    // About 2 GiB as a fixed-width length, 256 MiB as a varint.
                    let lie =
                        if start == 0 { [0xff, 0xff, 0xff, 0x7f] } else { [0, 0xfe, 0xff, 0x7f] };
                    forged[at..at + 4].copy_from_slice(&lie);
                    if start > 0 && [16, 20].contains(&(at - start)) {
                        sign_frame(&mut forged, start);
                        signed += 1;
                    }
                    let used = allocation_counter::measure(|| {
                        _ = outcome(base, &path, &forged, &expected)
                    });
                    assert!(used.bytes_max < 32 << 20, "{} bytes were allocated", used.bytes_max);
                }
            }
        }
    }
    assert!(signed > 20, "the test no longer finds the frames' headers");
}

#[test]
fn an_entry_at_the_size_limit_reads_back_and_one_over_is_refused_before_any_write() {
    let dir = tempfile::tempdir().unwrap();
    let options = Options::new().without_threads();
    let storage = options.create(dir.path()).unwrap();
    let limit = limits::ENTRY_BYTES as usize;

    let mut data = vec![0; limit];
    (0..limit).step_by(10 << 20).chain([limit - 1]).for_each(|at| data[at] = (at >> 20) as u8 | 1);
    let mut largest = [entry_of(1, 1, data)];

    let written = storage.stats().bytes_written;
    largest[0].context = b"1".as_slice().into();
    assert_err!(storage.save(&largest, None), Error::TooLarge { size, limit, .. } if size == limit + 1);
    assert_eq!((storage.stats().bytes_written, hard_state(&storage)), (written, hard(0, 0, 0)));

    largest[0].context.clear();
    storage.save(&largest, None).unwrap();
    drop(storage);
    assert!(log(&options.open(dir.path()).unwrap()) == largest);
}

#[test]
fn a_crash_in_a_tool_does_not_cost_a_replaced_segment_whose_header_is_damaged() {
    let base = SimFileSystem::new(0);
    append(&base.found(), 2..=20, 1);
    let path = base.files_ending("log").remove(0);
    base.overwrite(&path, 0, &noise(0, 64)).unwrap();
    let frames = base.read(&path).unwrap().split_off(4096);
    let rejoin = |sim: &SimFileSystem| {
        let inspector = raft_disk::inspect::Inspector::new(DIR).options(sim.options());
        inspector.rejoin(9, None)?.apply()
    };
    base.crash_everywhere(rejoin, |sim, _| {
        drop(sim.open().unwrap());
        assert!(sim.image().values().any(|bytes| bytes.ends_with(&frames)));
    });
}
