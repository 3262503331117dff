//! What a read costs, and what its entries hold on to.

use raft::eraftpb::Entry;
use raft::{GetEntriesContext, Storage};
use raft_disk::testing::SimFileSystem;
use raft_disk::{DiskStorage, Options};

use crate::kit::*;

fn get(storage: &DiskStorage, low: u64, max_size: u64) -> Vec<Entry> {
    let high = storage.last_index().unwrap() + 1;
    storage.entries(low, high, max_size, GetEntriesContext::empty(false)).unwrap()
}

fn options(sim: &SimFileSystem) -> Options {
    sim.options().segment_bytes(2 << 20)
}

/// About 6 MB of entries of `len`, in a closed store.
fn cold_log(len: usize, per_save: usize) -> (SimFileSystem, Vec<Entry>) {
    let (sim, all) = (SimFileSystem::new(0), entries(1..=6_000_000 / len as u64, 1, len));
    let storage = options(&sim).create(DIR).unwrap();
    all.chunks(per_save).for_each(|save| storage.save(save, None).unwrap());
    (sim, all)
}

#[test]
fn a_cold_log_is_read_about_once_whatever_the_size_of_each_call() {
    for (len, per_save) in [(128, 640), (1000, 30), (40_000, 1), (300_000, 3)] {
        let (sim, all) = cold_log(len, per_save);
        for max_size in [0, 5000, 70_000, 500_000] {
            let storage = options(&sim).open(DIR).unwrap();
            let (before, mut found) = (sim.stats().bytes_read, Vec::new());
            while found.len() < all.len() {
                found.extend(get(&storage, found.len() as u64 + 1, max_size));
            }
            let read = sim.stats().bytes_read - before;
            assert!(found == all);
            assert!(read < 9_000_000, "{read} bytes for entries of {len}, {max_size} at a time");
        }
    }
}

#[test]
fn several_readers_and_repeated_calls_do_not_make_each_other_read_again() {
    let (sim, all) = cold_log(500, 100);
    let storage = options(&sim).open(DIR).unwrap();
    let before = sim.stats().bytes_read;
    for step in 0..3000 {
        for at in [step, step, 4000 + step, 11_999 - step] {
            assert!(get(&storage, at + 1, 0) == all[at as usize..][..1]);
        }
    }
    let read = sim.stats().bytes_read - before;
    assert!(read < 2 * 9000 * 500, "{read}");
}

#[test]
fn a_long_read_allocates_little_beside_its_entries() {
    let (sim, all) = cold_log(1000, 1);
    let storage = options(&sim).open(DIR).unwrap();
    get(&storage, 1, 200_000);
    let mut found = Vec::new();
    let used = allocation_counter::measure(|| found = get(&storage, 201, 200_000));
    assert!(found.len() > 190 && all[200..].starts_with(&found));
    assert!(used.bytes_total < 500_000, "{} bytes", used.bytes_total);
}

#[test]
fn entries_that_are_kept_hold_little_more_than_themselves() {
    let (sim, _) = cold_log(1000, 60);
    let hot = SimFileSystem::new(0);
    for (max_size, is_cached) in [(0, false), (1 << 20, false), (0, true)] {
        let mut kept = Vec::new();
        let disk = if is_cached { hot.fork(0) } else { sim.fork(0) };
        let storage = options(&disk).open_or_create(DIR).unwrap();
        if is_cached {
            storage.save(&entries(1..=6000, 1, 1000), None).unwrap();
        }
        kept.extend((1..=200).map(|step| get(&storage, 29 * step, max_size).swap_remove(0)));
        drop(storage);
        let freed = -allocation_counter::measure(|| kept.clear()).bytes_current;
        assert!((200_000..1_200_000).contains(&freed), "{freed} bytes were held");
    }
}
