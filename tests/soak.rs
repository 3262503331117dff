//! Writes, reads, snapshots, compaction and restarts on a real disk, with memory, descriptors and
//! disk watched. Run `cargo test --test soak -- --ignored --nocapture`; `SOAK_SECONDS` shortens it.

#![cfg(target_os = "linux")]

use std::io::{self, Read};
use std::path::Path;
use std::time::{Duration, Instant};

use fastrand::Rng;
use raft::eraftpb::Entry;
use raft::{GetEntriesContext, Storage};
use raft_disk::{DiskStorage, Options, Result, Store};

const GROUPS: u64 = 64;
/// Each group compacts when it has this many entries. The last groups get there rarely.
const LONGEST_LOG: u64 = 400;
const SEGMENT_BYTES: u64 = 2 << 20;
const STEPS_BETWEEN_RESTARTS: u64 = 30_000;
const PERIODS: u32 = 12;

fn entry(group: u64, index: u64) -> Entry {
    let mut rng = Rng::with_seed(group << 40 | index);
    let mut data = vec![0; rng.usize(..2000)];
    rng.fill(&mut data);
    Entry { index, term: 1, data: data.into_iter().collect(), ..Default::default() }
}

fn step(store: &Store, rng: &mut Rng) -> Result<()> {
    let group = (rng.f64().powi(6) * GROUPS as f64) as u64;
    let storage = store.group(group)?;
    let (first, last) = (storage.first_index()?, storage.last_index()?);
    let entries: Vec<_> =
        (last + 1..=last + rng.u64(1..8)).map(|index| entry(group, index)).collect();
    match rng.u8(..4) {
        0 => storage.save(&entries, None)?,
        1 | 2 => _ = storage.submit_save(&entries, None)?,
        _ => {
            let low = rng.u64(first..=last + 1);
            for read in storage.entries(low, last + 1, 16 << 10, GetEntriesContext::empty(false))? {
                assert_eq!(read, entry(group, read.index));
            }
        }
    }
    if last + 1 - first > LONGEST_LOG { snapshot_and_compact(&storage, last) } else { Ok(()) }
}

fn snapshot_and_compact(storage: &DiskStorage, index: u64) -> Result<()> {
    let mut writer = storage.create_snapshot(index)?;
    let written = io::copy(&mut io::repeat(index as u8).take(100_000), &mut writer)?;
    writer.finish()?;
    storage.compact(index - 10)?;
    assert_eq!(io::copy(&mut storage.open_snapshot()?.unwrap(), &mut io::sink())?, written);
    Ok(())
}

/// Resident memory in KiB, open descriptors, and the store's size in KiB.
fn usage(dir: &Path) -> [u64; 3] {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    let sizes = dir.read_dir().unwrap().filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
    let descriptors = Path::new("/proc/self/fd").read_dir().unwrap().count() as u64;
    [resident.trim_end_matches("kB").trim().parse().unwrap(), descriptors, sizes.sum::<u64>() >> 10]
}

#[test]
#[ignore = "takes an hour"]
fn memory_descriptors_and_disk_stay_flat() -> Result<()> {
    let seconds = std::env::var("SOAK_SECONDS").map_or(3600, |seconds| seconds.parse().unwrap());
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let options = Options::new().segment_bytes(SEGMENT_BYTES).cache_bytes(4 << 20);
    let mut store = options.create_store(&dir)?;
    for group in 0..GROUPS {
        store.create_group(group)?.bootstrap((vec![1], vec![]))?;
    }
    let (mut rng, mut steps, mut peaks) = (Rng::with_seed(1), 0, Vec::new());
    for period in 1..=PERIODS {
        let (end, mut peak) = (Instant::now() + Duration::from_secs(seconds) / PERIODS, [0; 3]);
        while Instant::now() < end {
            (0..1000).try_for_each(|_| step(&store, &mut rng))?;
            steps += 1000;
            peak = std::array::from_fn({
                let now = usage(dir.path());
                move |at| peak[at].max(now[at])
            });
            // The first half restarts often. The second never does, so that a leak can add up.
            if period <= PERIODS / 2 && steps % STEPS_BETWEEN_RESTARTS == 0 {
                drop(store);
                store = options.open_store(&dir)?;
            }
            std::thread::sleep(Duration::from_millis(200));
        }
        let [memory, descriptors, disk] = peak;
        println!(
            "period {period:2}: {steps} steps; at most {memory} KiB resident, {descriptors} descriptors, {disk} KiB on disk"
        );
        peaks.push(peak);
    }
    let (early, last) = (&peaks[..PERIODS as usize / 2], peaks[PERIODS as usize - 1]);
    for (at, (what, slack)) in
        [("memory", 16 << 10), ("descriptors", 16), ("disk", 16 << 10)].into_iter().enumerate()
    {
        let usual = early.iter().map(|peak| peak[at]).max().unwrap();
        assert!(last[at] <= usual + usual / 4 + slack, "{what} grew from {usual} to {}", last[at]);
    }
    Ok(())
}
