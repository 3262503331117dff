//! How much of a volume the store takes, and that it can always go on.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use raft::Storage;
use raft_disk::testing::SimFileSystem;
use raft_disk::{DiskStorage, Error, Health, Options};

use crate::kit::*;

const MIB: u64 = 1 << 20;

fn on_volume(bytes: u64) -> (SimFileSystem, DiskStorage) {
    let sim = SimFileSystem::new(0);
    sim.set_capacity(Some(bytes));
    let storage = found(sim.options().segment_bytes(64 * MIB));
    (sim, storage)
}

/// Returns how many bytes of entries were accepted.
fn fill(storage: &DiskStorage, entry_len: usize) -> u64 {
    let (first, data) = (storage.last_index().unwrap() + 1, noise(0, entry_len));
    let term = hard_state(storage).term;
    for index in first.. {
        if let Err(error) = storage.save(&[entry_of(index, term, data.clone())], None) {
            assert!(matches!(error, Error::NoSpace { .. }), "{error}");
            assert_eq!(storage.stats().health, Health::OutOfSpace);
            return (index - first) * entry_len as u64;
        }
        settle(storage);
    }
    unreachable!()
}

#[test]
fn after_a_full_log_is_compacted_its_spare_files_give_way() {
    let (sim, storage) = on_volume(64 * MIB);
    for need in 0..3 {
        assert!(fill(&storage, 300_000) > 45 * MIB);
        let last = storage.last_index().unwrap();
        compact_through(&storage, last);
        settle(&storage);
        match need {
            0 => {
                write_snapshot(&storage, last, &vec![1; 62 * MIB as usize]).unwrap();
                write_snapshot(&storage, last, b"small").unwrap();
            }
            1 => {
                sim.set_capacity(Some(sim.used_bytes()));
                storage.set_metadata(&noise(0, MIB as usize)).unwrap();
                sim.set_capacity(Some(64 * MIB));
            }
            _ => assert!(sim.used_bytes() < 36 * MIB, "others get too little"),
        }
        settle(&storage);
    }
}

#[test]
fn when_the_log_has_taken_all_it_may_a_snapshot_a_vote_and_a_compaction_succeed() {
    for entry_len in [3000, 100_000, 3 * MIB as usize] {
        let (sim, storage) = on_volume(16 * MIB);
        for term in 2..5 {
            assert!(fill(&storage, entry_len) > 8 * MIB, "entries of {entry_len}");
            let last = storage.last_index().unwrap();
            storage.save(&[], Some(&hard(term, 1, last))).unwrap();
            write_snapshot(&storage, last, &noise(term, 500_000)).unwrap();
            // A few entries stay, as a node keeps them for its followers.
            storage.compact(last - u64::from(entry_len < MIB as usize) * 2 + 1).unwrap();
        }
        assert_eq!(storage.stats().disk_bytes / 4096, sim.used_bytes() / 4096);
    }
}

#[test]
fn what_the_state_file_has_no_room_for_is_refused_and_stops_nothing() {
    let (sim, storage) = on_volume(16 * MIB);
    sim.set_capacity(Some(0));
    assert_err!(storage.set_metadata(&noise(0, 500_000)), Error::NoSpace { .. });
    let mut batch = storage.store().batch();
    let refused =
        (1..).find_map(|id| batch.create_group(id).err().map(|error| (id, error))).unwrap();
    assert!(matches!(refused, (500.., Error::NoSpace { .. })), "{refused:?}");
    batch.finish().unwrap();
    for id in 1..refused.0 {
        storage.store().group(id).unwrap().save(&[], Some(&hard(u64::MAX, u64::MAX, 0))).unwrap();
    }
    sim.power_cut();
    assert_eq!(sim.options().open_store(DIR).unwrap().groups().len() as u64, refused.0);
}

#[test]
fn idle_groups_that_pin_every_segment_of_a_full_volume_do_not_wedge_it() {
    let (_sim, busy) = on_volume(16 * MIB);
    let idle = busy.store().create_group(1).unwrap();
    let (mut refusals, mut idle_index) = (0, 0);
    for index in 2..=400 {
        let entry = entries(index..=index, 1, 200_000);
        if let Err(error) = busy.save(&entry, None) {
            assert!(matches!(error, Error::NoSpace { .. }), "{error}");
            refusals += 1;
            compact_through(&busy, index - 1);
            busy.save(&entry, None).unwrap();
        }
        idle_index +=
            u64::from(idle.save(&entries(idle_index + 1..=idle_index + 1, 1, 50), None).is_ok());
    }
    assert!((4..12).contains(&refusals), "{refusals}");
    assert!(log(&idle) == entries(1..=idle_index, 1, 50));
}

/// Checks the documented bound after each step, against the files themselves.
fn assert_bounded(
    sim: &SimFileSystem,
    storage: &DiskStorage,
    (segment, last): (u64, u64),
    step: impl Fn(u64),
) {
    let mut most_live = 0;
    for index in 2..=last {
        step(index);
        let stats = storage.stats();
        most_live = most_live.max(stats.live_bytes);
        let bound = 2 * most_live + 8 * segment.max(64 << 10) + 2 * (128 << 10);
        assert!(
            sim.used_bytes() <= bound,
            "{} bytes on disk at {index}: {stats:?}",
            sim.used_bytes()
        );
    }
    storage.close().unwrap();
    assert_eq!(storage.stats().disk_bytes, sim.used_bytes());
}

#[test]
fn a_steady_writer_cannot_outrun_the_freeing_of_its_files() {
    for (threads, segment) in [(true, MIB), (false, MIB), (true, 8 << 10), (false, 8 << 10)] {
        let _note = Note(format!("threads {threads}, segments of {segment}"));
        let sim = SimFileSystem::new(0);
        let options =
            if threads { Options::new().file_system(sim.process()) } else { sim.options() };
        let storage = found(options.segment_bytes(segment));
        let data = noise(0, 5000);
        assert_bounded(&sim, &storage, (segment, 6000), |index| {
            let mut batch = storage.store().batch();
            batch.save(&storage, &[entry_of(index, 1, data.clone())], None).unwrap();
            if index % 10 == 0 {
                batch.mark_applied(&storage, index - 2).unwrap();
                batch.compact(&storage, index - 1).unwrap();
            }
            batch.submit();
        });
    }
}

#[test]
fn the_padding_of_one_groups_small_saves_does_not_add_up() {
    for segment in [8 << 10, 100_000, MIB] {
        let sim = SimFileSystem::new(0);
        let storage = found(sim.options().segment_bytes(segment));
        assert_bounded(&sim, &storage, (segment, 4000), |index| {
            storage.save(&entries(index..=index, 1, 30), None).unwrap();
        });
        assert!(log(&sim.open().unwrap()) == entries(2..=4000, 1, 30));
    }
}

#[test]
fn the_state_file_shrinks_when_its_content_has_and_is_safe_at_every_crash_meanwhile() {
    let base = SimFileSystem::new(0);
    let state_len = |sim: &SimFileSystem| sim.read("/store/state.0").unwrap().len();
    let storage = base.found();
    let small = state_len(&base);
    storage.set_metadata(&noise(0, 400_000)).unwrap();
    storage.set_metadata(b"little").unwrap();
    assert!(state_len(&base) > 4 * small);
    let shrink = |sim: &SimFileSystem| sim.open().map(|storage| settle(&storage));
    base.crash_everywhere(shrink, |sim, _| {
        let storage = sim.open().unwrap();
        settle(&storage);
        assert_eq!(storage.metadata(), b"little");
        assert!(state_len(sim) <= 2 * small, "{}", state_len(sim));
    });
}

#[test]
fn moving_that_found_no_room_is_tried_again_once_there_is_some() {
    let (sim, busy) = on_volume(16 * MIB);
    let idle = busy.store().create_group(1).unwrap();
    let save = |index| busy.save(&entries(index..=index, 1, 200_000), None);
    let save_both = |&index: &u64| {
        idle.save(&entries(index - 1..=index - 1, 1, 20_000), None).is_ok() && save(index).is_ok()
    };
    let last = (2..).take_while(save_both).last().unwrap();
    assert_err!(write_snapshot(&busy, last, &noise(0, 4 * MIB as usize)), Error::NoSpace { .. });
    // Another program takes the reserve for a while.
    sim.set_capacity(Some(0));
    compact_through(&busy, last);
    let large = entries(last + 1..=last + 1, 1, 3 * MIB as usize);
    assert_err!(busy.save(&large, None), Error::NoSpace { .. });
    sim.set_capacity(Some(16 * MIB));
    busy.save(&large, None).unwrap();
}

#[test]
fn spare_room_gives_way_to_the_repairs_of_an_opening() {
    for has_freed_files in [false, true] {
        let base = SimFileSystem::new(0);
        let storage =
            found(base.options().segment_bytes(if has_freed_files { SEGMENT } else { MIB }));
        append(&storage, 2..=60, 1);
        compact_through(&storage, 58);
        settle(&storage);
        base.kill();
        base.remove("/store/state.1").unwrap();
        base.set_capacity(Some(base.used_bytes()));
        let vote = |sim: &SimFileSystem| sim.open()?.save(&[], Some(&hard(2, 2, 58)));
        vote(&base.fork(0)).unwrap();
        base.crash_everywhere(vote, |sim, _| {
            vote(sim).unwrap();
            assert!(log(&sim.open().unwrap()) == entries(59..=60, 1, 1000));
        });
    }
}

#[test]
fn a_state_copy_that_is_healed_on_a_full_disk_has_room_for_every_vote() {
    let base = SimFileSystem::new(0);
    let storage = base.found();
    let mut batch = storage.store().batch();
    (1..=400).for_each(|id| _ = batch.create_group(id).unwrap());
    batch.finish().unwrap();
    drop(storage);
    base.remove("/store/state.1").unwrap();
    let mut accepted = 0;
    for free in (0..160 << 10).step_by(8 << 10) {
        let sim = base.fork(0);
        sim.set_capacity(Some(sim.used_bytes() + free));
        let store = sim.options().open_store(DIR).unwrap();
        let vote = |id| store.group(id)?.save(&[], Some(&hard(u64::MAX, u64::MAX, 0)));
        match (1..=400).try_for_each(vote) {
            Ok(()) => accepted += 1,
            Err(error) => assert!(matches!(error, Error::NoSpace { .. }), "{free}: {error}"),
        }
    }
    assert!(accepted > 0);
}

/// Fills a volume with the entries of `groups` in turn, and then snapshots and compacts each.
fn assert_every_group_gets_through(volume: u64, groups: u64, entry: usize, snapshot: usize) {
    for in_background in [false, true] {
        let _note = Note(format!("{groups} groups, {snapshot} bytes, background {in_background}"));
        let (_sim, first) = on_volume(volume);
        let (mut batch, mut all) = (first.store().batch(), vec![first.clone()]);
        for id in 1..groups {
            all.push(batch.create_group(id).unwrap());
            batch.bootstrap(&all[id as usize], voters(&[1])).unwrap();
        }
        batch.finish().unwrap();
        let idle = || in_background.then(|| settle(&first));
        let save = |group: &DiskStorage| {
            let next = group.last_index().unwrap() + 1;
            group.submit_save(&entries(next..=next, 1, entry), None).map(drop)
        };
        while all.iter().all(|group| save(group).is_ok()) {
            idle();
        }
        assert!(first.stats().live_bytes > volume / 2);
        for (done, group) in all.iter().enumerate() {
            let last = group.last_index().unwrap();
            let written = write_snapshot(group, last, &noise(last, snapshot));
            written.unwrap_or_else(|error| panic!("after {done}: {error}, {:?}", first.stats()));
            group.compact(last + 1).unwrap();
            idle();
        }
        save(&first).unwrap();
    }
}

#[test]
fn groups_whose_snapshots_together_exceed_the_reserve_all_get_through() {
    for (groups, snapshot) in
        [(2, 1_200_000), (8, 1_200_000), (100, 24_000), (100, 80_000), (600, 100), (1000, 100)]
    {
        assert_every_group_gets_through(16 * MIB, groups, 500, snapshot);
    }
    assert_every_group_gets_through(64 * MIB, 1000, 4000, 100);
}

#[test]
fn moving_in_the_background_leaves_the_reserve_to_snapshots() {
    let (sim, busy) = on_volume(16 * MIB);
    let idle = busy.store().create_group(1).unwrap();
    let save = |group: &DiskStorage, len| {
        let next = group.last_index().unwrap() + 1;
        group.save(&entries(next..=next, 1, len), None).is_ok()
    };
    while save(&idle, 30_000) && save(&busy, 60_000) {}
    // Another program takes all but a part of the reserve.
    let capacity = sim.used_bytes() + MIB;
    sim.set_capacity(Some(capacity));
    compact_through(&busy, busy.last_index().unwrap());
    let least = Arc::new(AtomicU64::new(u64::MAX));
    let (disk, seen) = (sim.clone(), least.clone());
    sim.set_hook(move |_, _| _ = seen.fetch_min(capacity - disk.used_bytes(), Relaxed));
    settle(&busy);
    sim.clear_hook();
    assert_eq!(least.load(Relaxed), MIB);
    assert!(save(&busy, 2 * MIB as usize), "a save that needs the room has it given back");
}
