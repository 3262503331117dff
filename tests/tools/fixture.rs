//! Stores with some history, and reading them as a node would.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use raft::eraftpb::{Entry, HardState};
use raft::{GetEntriesContext, Storage};
use raft_disk::inspect::Inspector;
use raft_disk::testing::SimFileSystem;
use raft_disk::{DiskStorage, Options, Store};

pub const DIR: &str = "/node";

pub fn options(sim: &SimFileSystem) -> Options {
    let options = Options::new().file_system(sim.process()).without_threads();
    options.segment_bytes(16 << 10).snapshot_chunk_bytes(500).snapshots_kept(2)
}

pub fn inspector(sim: &SimFileSystem, dir: &str) -> Inspector {
    Inspector::new(dir).options(options(sim))
}

pub fn payload(index: u64, term: u64) -> Vec<u8> {
    format!("<entry {index} of term {term}>").repeat(8).into_bytes()
}

pub fn entry(index: u64, term: u64) -> Entry {
    Entry { index, term, data: payload(index, term).into_iter().collect(), ..Entry::default() }
}

pub fn hard_state(term: u64, vote: u64, commit: u64) -> HardState {
    let mut state = HardState::default();
    (state.term, state.vote, state.commit) = (term, vote, commit);
    state
}

pub fn save(storage: &DiskStorage, indexes: RangeInclusive<u64>, term: u64, commit: u64) {
    let entries: Vec<_> = indexes.map(|index| entry(index, term)).collect();
    storage.save(&entries, Some(&hard_state(term, 2, commit))).unwrap();
}

pub fn state_at(index: u64) -> Vec<u8> {
    format!("<state at {index}>").repeat(100).into_bytes()
}

pub fn snapshot(storage: &DiskStorage, index: u64) {
    let mut writer = storage.create_snapshot(index).unwrap();
    writer.write_all(&state_at(index)).unwrap();
    writer.finish().unwrap();
}

pub fn settle(store: &Store) {
    while store.run_background() {}
}

/// Entries 2 to 100 of term 2, three to a write, with the commit one write behind.
pub fn plain_log(options: &Options, dir: impl AsRef<std::path::Path>) -> DiskStorage {
    let storage = options.create(dir).unwrap();
    storage.bootstrap((vec![1, 2, 3], vec![])).unwrap();
    for first in (2..=98).step_by(3) {
        save(&storage, first..=first + 2, 2, first - 1);
        settle(storage.store());
    }
    storage
}

/// One group or three, with overwrites, snapshots and compaction. Some seeds end in a kill.
pub fn history(seed: u64) -> SimFileSystem {
    let (sim, mut rng) = (SimFileSystem::new(seed), fastrand::Rng::with_seed(seed));
    let store = options(&sim).identity(7, 1).create_store(DIR).unwrap();
    let ids = 0..if rng.bool() { 1 } else { 3 };
    let groups: Vec<_> = ids.map(|id| store.create_group(id).unwrap()).collect();
    for group in &groups {
        group.bootstrap((vec![1, 2, 3], vec![])).unwrap();
        group.set_metadata(b"peers").unwrap();
    }
    for _ in 0..rng.u32(20..90) {
        let group = rng.choice(&groups).unwrap();
        let HardState { term, commit, .. } = group.initial_state().unwrap().hard_state;
        let last = group.last_index().unwrap();
        match rng.u32(..12) {
            0 => snapshot(group, commit),
            1 => {
                let covered = group.open_snapshot().unwrap().map_or(1, |it| it.index());
                group.compact(rng.u64(..=covered) + 1).unwrap();
            }
            2 | 3 => {
                let first = rng.u64(commit + 1..=last + 1);
                save(group, first..=first + rng.u64(..4), term + 1, commit);
            }
            _ => save(group, last + 1..=last + rng.u64(1..6), term.max(2), rng.u64(commit..=last)),
        }
        if rng.bool() {
            settle(&store);
        }
    }
    store.sync().unwrap();
    if rng.bool() {
        settle(&store);
        sim.kill();
    }
    drop((groups, store));
    sim
}

#[derive(Clone, Debug, PartialEq)]
pub struct Contents {
    pub hard_state: HardState,
    pub voters: Vec<u64>,
    pub entries: Vec<Entry>,
    pub last: u64,
    pub snapshot: Option<Vec<u8>>,
    pub metadata: Vec<u8>,
}

pub type Groups = BTreeMap<u64, Contents>;

/// Opens a copy of the disk, and reads all that a node might.
pub fn contents(sim: &SimFileSystem, dir: &str) -> Result<Groups, Box<dyn std::error::Error>> {
    let store = options(&sim.fork(0)).open_store(dir)?;
    let mut groups = Groups::new();
    for id in store.groups() {
        let group = store.group(id)?;
        let (first, last) = (group.first_index()?, group.last_index()?);
        let entries = group.entries(first, last + 1, None, GetEntriesContext::empty(false))?;
        let mut snapshot = None;
        if let Some(mut reader) = group.open_snapshot()? {
            reader.read_to_end(snapshot.insert(Vec::new()))?;
        }
        let _ = group.restart()?;
        let raft::RaftState { hard_state, conf_state } = group.initial_state()?;
        let (voters, metadata) = (conf_state.voters, group.metadata());
        groups.insert(id, Contents { hard_state, voters, entries, last, snapshot, metadata });
    }
    Ok(groups)
}

/// Every file on the disk, with its bytes.
pub fn image(sim: &SimFileSystem) -> BTreeMap<PathBuf, Vec<u8>> {
    sim.files().into_iter().map(|path| (path.clone(), sim.read(path).unwrap())).collect()
}

/// The first file under `dir` that holds `bytes`, and where.
pub fn find(sim: &SimFileSystem, dir: &str, bytes: &[u8]) -> Option<(PathBuf, u64)> {
    image(sim).into_iter().filter(|(path, _)| path.starts_with(dir)).find_map(|(path, file)| {
        Some((path, file.windows(bytes.len()).position(|window| window == bytes)? as u64))
    })
}

/// Damages the place that holds `bytes`, and gives its file.
pub fn spoil(sim: &SimFileSystem, bytes: &[u8]) -> PathBuf {
    let (path, offset) = find(sim, DIR, bytes).unwrap();
    sim.overwrite(&path, offset, b"?").unwrap();
    path
}
