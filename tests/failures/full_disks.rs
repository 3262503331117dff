//! No free blocks, and no free inodes.

use raft_disk::Error;
use raft_disk::testing::SimFileSystem;

use crate::kit::*;

#[test]
fn a_store_opens_and_reads_with_no_free_blocks_or_inodes() {
    for close in [false, true] {
        let sim = SimFileSystem::new(0);
        let storage = sim.found();
        append(&storage, 2..=40, 1);
        write_snapshot(&storage, 10, b"state").unwrap();
        let expected = view(&storage);
        if !close {
            sim.power_cut();
        }
        drop(storage);
        sim.set_capacity(Some(0));
        sim.set_inode_limit(Some(0));
        // Often enough to outgrow the room in the state file.
        for _ in 0..50 {
            assert_eq!(view(&sim.open().unwrap()), expected);
        }
    }
}

/// Fills the disk, compacts and appends, again and again.
fn assert_writes_resume(sim: &SimFileSystem, in_background: bool) {
    let mut storage = sim.found();
    for round in 0..6 {
        let first = span(&storage).end() + 1;
        let refusal = (first..first + 1000).find_map(|index| {
            if in_background {
                settle(&storage);
            }
            let saved = storage.save(&entries(index..=index, 1, 1000), None);
            saved.err().map(|error| (index - 1, error))
        });
        let (last, error) = refusal.expect("the disk never filled");
        assert!(matches!(error, Error::NoSpace { .. }), "{error}");
        assert!(last > first + 20, "round {round} took only {first} to {last}");
        assert_err!(write_snapshot(&storage, last, &noise(0, 700_000)), Error::NoSpace { .. });
        if round % 2 == 1 {
            sim.power_cut();
            storage = sim.open().unwrap();
        }
        assert!(log(&storage) == entries(first..=last, 1, 1000));
        compact_through(&storage, last);
    }
}

#[test]
fn when_blocks_run_out_compaction_works_and_writes_resume() {
    for (seed, capacity) in (0..).zip([500 << 10, 515 << 10, 541 << 10, 700 << 10]) {
        let sim = SimFileSystem::new(seed);
        sim.set_capacity(Some(capacity));
        assert_writes_resume(&sim, seed % 2 == 0);
    }
}

#[test]
fn when_inodes_run_out_compaction_works_and_writes_resume() {
    for in_background in [false, true] {
        let sim = SimFileSystem::new(0);
        sim.set_inode_limit(Some(8));
        assert_writes_resume(&sim, in_background);
    }
}

#[test]
fn a_disk_smaller_than_one_segment_is_used_again_after_compaction() {
    let sim = SimFileSystem::new(0);
    sim.set_capacity(Some(2 << 20));
    let storage = found(sim.options().segment_bytes(64 << 20));
    for round in 0..4 {
        let first = span(&storage).end() + 1;
        let save = |&index: &u64| storage.save(&entries(index..=index, 1, 10_000), None).is_ok();
        let saved = (first..first + 1000).take_while(save).count() as u64;
        assert!((100..170).contains(&saved), "round {round} took {saved} entries");
        compact_through(&storage, first + saved - 1);
    }
}

#[test]
fn a_vote_is_stored_on_a_full_disk() {
    let sim = SimFileSystem::new(0);
    let storage = sim.found();
    sim.set_capacity(Some(0));
    for term in 2..=300 {
        storage.save(&[], Some(&hard(term, 2, 1))).unwrap();
    }
    sim.power_cut();
    assert_eq!(hard_state(&sim.open().unwrap()), hard(300, 2, 1));
}
