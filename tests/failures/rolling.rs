//! Rolling, overwriting and compacting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use raft::{Storage, StorageError};
use raft_disk::testing::{Op, SimFileSystem};
use raft_disk::{DiskStorage, Error, Options};

use crate::kit::*;

#[test]
fn after_a_crash_in_creation_the_store_opens_or_can_be_created() {
    SimFileSystem::new(0).crash_everywhere(
        |sim| sim.options().create("/a/store").is_ok(),
        |sim, &created| {
            let storage = match sim.options().open("/a/store") {
                Err(Error::NoStore { .. }) if !created => sim.options().create("/a/store"),
                opened => opened,
            };
            append(&storage.unwrap(), 1..=1, 1);
            sim.power_cut();
            assert!(log(&sim.options().open("/a/store").unwrap()) == entries(1..=1, 1, 1000));
        },
    );
}

/// Appends, rolls, compacts and reuses files until a call fails. Returns the last index that was
/// acknowledged.
pub fn roll(sim: &SimFileSystem) -> u64 {
    let Ok(storage) = sim.open() else { return 1 };
    let save = |index| {
        storage.save(&entries(index..=index, 1, 12_000), None).ok()?;
        if index % 8 == 0 {
            _ = write_snapshot(&storage, index - 1, b"state").and_then(|()| storage.compact(index));
        }
        settle(&storage);
        Some(index)
    };
    (2..=18).map_while(save).last().unwrap_or(1)
}

/// The store holds what [`roll`] was told is durable, and at most the one entry after it.
pub fn assert_rolled(sim: &SimFileSystem, acknowledged: u64) -> DiskStorage {
    let storage = sim.open().unwrap();
    let View { span, entries: found, snapshot, .. } = view(&storage);
    assert!([acknowledged, acknowledged + 1].contains(span.end()), "{span:?}, {acknowledged}");
    assert!(*span.start() <= snapshot.map_or(1, |(index, _)| index) + 1);
    assert!(found == entries(span, 1, 12_000));
    storage
}

#[test]
fn a_crash_at_any_operation_of_rolling_loses_nothing() {
    let base = SimFileSystem::new(0);
    drop(base.found());
    base.crash_everywhere(roll, |sim, &acknowledged| _ = assert_rolled(sim, acknowledged));
}

#[test]
fn a_crash_at_any_operation_of_recovery_loses_nothing() {
    let base = SimFileSystem::new(0);
    drop(base.found());
    let whole = base.fork(0);
    roll(&whole);
    for step in (0..whole.stats().operations).step_by(7) {
        let _note = Note(format!("a first crash at operation {step}"));
        let crashed = base.fork(step);
        crashed.crash_at(step);
        let acknowledged = roll(&crashed);
        crashed.power_cut();
        crashed.crash_everywhere(
            |sim| drop(sim.open()),
            |sim, _| _ = assert_rolled(sim, acknowledged),
        );
    }
}

#[test]
fn any_subset_of_a_compactions_deletions_may_be_undone() {
    let base = SimFileSystem::new(0);
    let storage = base.found();
    let dense = entries(2..=90, 1, 3900);
    dense.chunks(1).for_each(|entry| storage.save(entry, None).unwrap());
    settle(&storage);
    let mut deleted = base.image();
    compact_through(&storage, 88);
    let expected = view(&storage);
    drop(storage);
    deleted.retain(|path, _| base.read(path).is_err());
    assert!((5..=8).contains(&deleted.len()), "{} files were deleted", deleted.len());
    for subset in 0..1 << deleted.len() {
        let sim = base.fork(subset);
        for (_, (path, bytes)) in deleted.iter().enumerate().filter(|(n, _)| subset >> n & 1 == 1) {
            sim.put(path, bytes).unwrap();
        }
        assert_eq!(view(&sim.open().unwrap()), expected, "subset {subset:b}");
        assert_eq!(sim.files(), base.files(), "subset {subset:b}");
    }
}

#[test]
fn a_missing_or_swapped_segment_is_an_error_that_names_it() {
    for close in [false, true] {
        let [base, stranger] = [1, 2].map(|seed| {
            let sim = SimFileSystem::new(seed);
            let storage = sim.found();
            append(&storage, 2..=50, 1);
            if !close {
                sim.kill();
            }
            sim
        });
        let segments = base.files_ending("log");
        assert!(segments.len() >= 4);
        for (n, path) in segments.iter().enumerate() {
            let sibling = base.read(&segments[(n + 1) % segments.len()]).unwrap();
            for substitute in [None, Some(stranger.read(path).unwrap()), Some(sibling)] {
                let sim = base.fork(0);
                substitute.map_or_else(|| sim.remove(path), |bytes| sim.put(path, &bytes)).unwrap();
                let image = sim.image();
                let damage = damage(&sim.open().unwrap_err());
                assert_eq!(damage.path, *path);
                assert!(damage.entries.is_some(), "{damage}");
                assert!(sim.image() == image);
            }
        }
    }
}

fn assert_right_or_compacted(storage: &DiskStorage, first: u64, last: u64) {
    match read(storage, first..=last) {
        Err(raft::Error::Store(StorageError::Compacted)) => {}
        found => assert!(found.unwrap() == entries(first..=last, 1, 1000)),
    }
}

#[test]
fn a_read_that_compaction_overtakes_at_any_call_is_right_or_compacted() {
    for overtaken_at in 0.. {
        let sim = SimFileSystem::new(0);
        let storage = found(sim.options().cache_bytes(0));
        append(&storage, 2..=30, 1);
        settle(&storage);
        let (writer, calls) = (storage.clone(), Arc::new(AtomicU64::new(0)));
        let counter = calls.clone();
        sim.set_hook(move |_, _| {
            if counter.fetch_add(1, Relaxed) == overtaken_at {
                compact_through(&writer, 29);
                for index in 31..=70 {
                    settle(&writer);
                    append(&writer, index..=index, 1);
                }
            }
        });
        assert_right_or_compacted(&storage, 2, 20);
        sim.clear_hook();
        if calls.load(Relaxed) <= overtaken_at {
            return assert!(overtaken_at > 2, "the read did not go to the disk");
        }
    }
}

#[test]
fn reads_race_compaction_and_reuse_on_a_real_disk() {
    let dir = tempfile::tempdir().unwrap();
    let storage = Options::new().segment_bytes(SEGMENT).cache_bytes(0).create(dir.path()).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for last in (10..=600).step_by(10) {
                append(&storage, last - 9..=last, 1);
                compact_through(&storage, last.saturating_sub(15));
            }
        });
        while !writer.is_finished() {
            let last = storage.last_index().unwrap();
            assert_right_or_compacted(&storage, storage.first_index().unwrap().min(last + 1), last);
        }
    });
}

#[test]
fn replaced_entries_never_return_when_the_segment_that_replaced_them_is_freed() {
    for compacted in [3, 4, 5, 6] {
        let _note = Note(format!("compaction through {compacted}"));
        let sim = SimFileSystem::new(compacted);
        let storage = sim.found();
        // A second group keeps the first segment, with the replaced entries, and fills the later.
        let (keeper, filler) =
            (storage.store().create_group(1).unwrap(), storage.store().create_group(2).unwrap());
        append(&keeper, 1..=1, 1);
        append(&storage, 2..=9, 1);
        let fill = |indexes| {
            entries(indexes, 1, 8000).chunks(1).for_each(|it| filler.save(it, None).unwrap())
        };
        fill(1..=15);
        append(&storage, 5..=7, 2);
        fill(16..=30);
        append(&storage, 5..=6, 3);
        fill(31..=50);
        settle(&storage);
        let segments = storage.stats().segments;
        compact_through(&storage, compacted);
        compact_through(&filler, 50);
        settle(&storage);
        assert!(storage.stats().segments + 3 <= segments, "too little was freed");
        let expected = view(&storage);
        assert_eq!(expected.span, compacted + 1..=6);
        sim.power_cut();
        // After the crash, then after a clean close.
        assert_eq!(view(&sim.open().unwrap()), expected);
        assert_eq!(view(&sim.open().unwrap()), expected);
    }
}

#[test]
fn compacting_one_entry_at_a_time_makes_no_small_files() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    let dense = entries(2..=100, 1, 3900);
    dense.chunks(1).for_each(|entry| storage.save(entry, None).unwrap());
    settle(&storage);
    let created = Arc::new(AtomicBool::new(false));
    let flag = created.clone();
    sim.set_hook(move |op, _| _ = flag.fetch_or(op == Op::Create, Relaxed));
    for index in 2..=100 {
        compact_through(&storage, index);
        settle(&storage);
        for path in sim.files_ending("log") {
            assert_eq!(sim.read(&path).unwrap().len() as u64, SEGMENT, "{path:?}");
        }
    }
    assert!(!created.load(Relaxed));
    assert!(storage.stats().segments <= 2);
}
