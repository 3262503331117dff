//! The disk-backed `MemStorage` behaves as raft's own, and holds it all on disk.

use raft::eraftpb::{ConfState, Entry, HardState, Snapshot};
use raft::{GetEntriesContext, Storage, StorageError};
use raft_disk::DiskStorage;
use raft_disk::testing::MemStorage;

fn entry(index: u64, term: u64) -> Entry {
    Entry { index, term, data: format!("{index} of {term}").into(), ..Default::default() }
}

fn hard_state(term: u64, vote: u64, commit: u64) -> HardState {
    let mut state = HardState::default();
    (state.term, state.vote, state.commit) = (term, vote, commit);
    state
}

fn voters(ids: impl IntoIterator<Item = u64>) -> ConfState {
    (Vec::from_iter(ids), vec![]).into()
}

fn snapshot(index: u64, term: u64, membership: ConfState) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (index, term);
    metadata.set_conf_state(membership);
    snapshot
}

fn contents(storage: &impl Storage) -> (HardState, ConfState, u64, Vec<Entry>) {
    let state = storage.initial_state().unwrap();
    let (first, last) = (storage.first_index().unwrap(), storage.last_index().unwrap());
    let read = |index| storage.entries(index, index + 1, None, GetEntriesContext::empty(false));
    let entries: Vec<_> = (first..=last).flat_map(|index| read(index).unwrap()).collect();
    entries.iter().for_each(|entry| assert_eq!(storage.term(entry.index), Ok(entry.term)));
    (state.hard_state, state.conf_state, first, entries)
}

/// Runs `check` on a plain store opened from a copy of the files.
fn on_disk(storage: &MemStorage, check: impl FnOnce(&DiskStorage)) {
    let copy = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(storage.path()).unwrap().map(Result::unwrap) {
        // A spare file may come and go meanwhile. Opening would miss any that matters.
        let _ = std::fs::copy(file.path(), copy.path().join(file.file_name()));
    }
    check(&DiskStorage::open(copy.path()).unwrap());
}

/// Makes the same random calls, safe or not, on `ours` and on the original.
fn compare_with_the_original(ours: MemStorage, seed: u64) {
    let (original, mut rng) = (raft::storage::MemStorage::new(), fastrand::Rng::with_seed(seed));
    macro_rules! both {
        ($($call:tt)*) => { assert_eq!(ours.wl().$($call)*, original.wl().$($call)*) };
    }
    for step in 0..60 {
        let (HardState { commit, .. }, _, first, entries) = contents(&original);
        let last = first + entries.len() as u64 - 1;
        let (term, membership) = (rng.u64(..4), voters(1..rng.u64(1..5)));
        match rng.u8(..10) {
            0..3 => {
                let indexes = (rng.u64(first..=last + 1)..).take(rng.usize(..5));
                let entries: Vec<_> = indexes.map(|index| entry(index, rng.u64(..4))).collect();
                both!(append(&entries));
            }
            3 | 4 => {
                let state = hard_state(term, rng.u64(..3), rng.u64(first - 1..last + 3));
                both!(set_hardstate(state.clone()));
            }
            5 if first <= last => {
                let index = rng.u64(first..=last);
                both!(commit_to(index));
            }
            6 => both!(set_conf_state(membership.clone())),
            7 => {
                let snapshot = snapshot(rng.u64(first - 1..last + 3), term, membership);
                both!(apply_snapshot(snapshot.clone()));
            }
            8 if first <= last => {
                let index = rng.u64(..=last.min(commit + 1));
                both!(compact(index));
            }
            9 if (first..=last).contains(&commit) => {
                assert_eq!(ours.snapshot(0, 9), original.snapshot(0, 9), "seed {seed}");
            }
            _ => {}
        }
        assert_eq!(contents(&ours), contents(&original), "seed {seed}, step {step}");
    }
}

#[test]
fn random_calls_give_what_the_original_gives() {
    let seeds = std::env::var("RAFT_DISK_SEEDS").map_or(12, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        compare_with_the_original(MemStorage::new(), seed);
        compare_with_the_original(MemStorage::reopening(), seed);
    }
}

#[test]
fn all_but_a_commit_ahead_of_the_log_is_on_disk() {
    let storage = MemStorage::reopening();
    storage.wl().apply_snapshot(snapshot(4, 2, voters([1, 2]))).unwrap();
    *storage.wl().mut_hard_state() = hard_state(3, 1, 6);
    assert_eq!(storage.rl().hard_state(), &hard_state(3, 1, 6));
    on_disk(&storage, |disk| {
        assert_eq!(contents(disk), (hard_state(3, 1, 4), voters([1, 2]), 5, vec![]));
        assert_eq!(disk.open_snapshot().unwrap().unwrap().index(), 4);
    });

    // A commit alone costs no write, so only the close has put it on disk.
    let entries = vec![entry(5, 3), entry(6, 3)];
    storage.wl().append(&entries).unwrap();
    on_disk(&storage, |disk| {
        assert_eq!(contents(disk), (hard_state(3, 1, 6), voters([1, 2]), 5, entries));
    });

    assert_eq!(storage.snapshot(0, 0), Ok(snapshot(6, 3, voters([1, 2]))));
    on_disk(&storage, |disk| assert_eq!(disk.open_snapshot().unwrap().unwrap().index(), 6));
}

#[test]
fn the_documented_differences_hold() {
    let storage = MemStorage::new_with_conf_state(voters([1]));
    let unavailable = || Err(StorageError::SnapshotTemporarilyUnavailable.into());
    assert_eq!(storage.snapshot(0, 1), unavailable());
    storage.wl().append(&[entry(1, 1), entry(2, 1), entry(2, 2), entry(3, 2)]).unwrap();
    assert_eq!(contents(&storage).3, [entry(1, 1), entry(2, 2), entry(3, 2)]);
    assert_eq!(storage.snapshot(4, 1), unavailable());
    assert_eq!(storage.snapshot(2, 1), Ok(snapshot(2, 2, voters([1]))));
    assert_eq!(storage.rl().hard_state().commit, 2);
    storage.wl().compact(4).unwrap();
    assert_eq!((storage.last_index(), storage.term(3)), (Ok(3), Ok(2)));
    assert_eq!(storage.rl().hard_state().commit, 3);
}

#[test]
fn triggers_make_reads_temporarily_unavailable() {
    let storage = MemStorage::new_with_conf_state(voters([1]));
    storage.wl().append(&[entry(1, 1)]).unwrap();
    storage.wl().commit_to(1).unwrap();
    storage.wl().trigger_snap_unavailable();
    assert_eq!(storage.snapshot(0, 1), Err(StorageError::SnapshotTemporarilyUnavailable.into()));
    assert_eq!(storage.snapshot(0, 1), Ok(snapshot(1, 1, voters([1]))));

    let read = |can_wait| storage.entries(1, 2, None, GetEntriesContext::empty(can_wait));
    storage.wl().trigger_log_unavailable(true);
    assert_eq!(read(false), Ok(vec![entry(1, 1)]));
    assert!(storage.wl().take_get_entries_context().is_none());
    assert_eq!(read(true), Err(StorageError::LogTemporarilyUnavailable.into()));
    assert!(storage.wl().take_get_entries_context().is_some());
    storage.wl().trigger_log_unavailable(false);
    assert_eq!(read(true), Ok(vec![entry(1, 1)]));
}

#[test]
#[should_panic = "entry 2 leaves a gap"]
fn a_gap_panics() {
    let _ = MemStorage::new().wl().append(&[entry(2, 1)]);
}

#[test]
fn the_directory_goes_with_the_last_clone() {
    let storage = MemStorage::new();
    let (clone, path) = (storage.clone(), storage.path());
    drop(storage);
    assert!(path.exists());
    drop(clone);
    assert!(!path.exists());
}
