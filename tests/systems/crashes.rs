//! A process under load is killed, or its file system is cut from under it.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, thread};

use raft_disk::fs::{FileSystem, Mode, OsFileSystem, SECTOR};

use crate::Io;
use crate::child::Child;
use crate::kit::{Note, entries, hard_state, noise, span};
use crate::ledger::{Event, Ledger};
use crate::volume::{Kind, Volume, overwrite, skip};

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

/// Crashes a writer again and again on one store in `root`: by a cut of `volume`, or else by a kill.
/// Every other cut also spoils the sectors that were to be written next.
fn crash_repeatedly(place: &str, root: &Path, volume: Option<&Volume>, usual_rounds: u64) {
    let (dir, seed) = (root.join("store"), setting("RAFT_DISK_SEED").unwrap_or(fastrand::u64(..)));
    let rounds = setting("RAFT_DISK_ROUNDS").unwrap_or(usual_rounds);
    let mut ledger = Ledger::begin(&Io::Direct.options(), &dir);
    let mut rng = fastrand::Rng::with_seed(seed);
    for round in 0..rounds {
        let io = Io::BOTH[round as usize % 2];
        let _note = Note(format!("{place}, {io:?}, round {round} of RAFT_DISK_SEED={seed}"));
        let mut child = Child::spawn(&dir, io, rng.u64(..));
        // Some kills land in the child's recovery. A cut then would only fail its `open`.
        let is_early = volume.is_none() && round % 5 == 4;
        for _ in 0..if is_early { 0 } else { rng.usize(50..1200) } {
            let (group, event) = child.next().expect("the child died");
            ledger.note(group, event);
        }
        thread::sleep(Duration::from_micros(rng.u64(..if is_early { 15_000 } else { 1000 })));
        volume.inspect(|volume| volume.cut());
        child.kill();
        for (group, event) in child {
            if volume.is_none() || !matches!(event, Event::Failed(_)) {
                ledger.note(group, event);
            }
        }
        if let Some(volume) = volume {
            volume.remount();
            match (round % 4, volume.kind()) {
                (0 | 3, _) => {}
                (_, Kind::Btrfs) => volume.make_unreadable(&next_sectors(&dir, io)),
                _ => overwrite(&next_sectors(&dir, io), &noise(round, SECTOR)),
            }
        }

        // Checking a copy leaves the recovery to the next child.
        let copy = (round % 3 == 0).then(|| copy_of(&dir));
        ledger.check(&io.options(), copy.as_ref().map_or(&dir, |copy| copy.path()));
        if let Some(volume) = volume.filter(|it| it.kind() == Kind::Btrfs && copy.is_none()) {
            let state = dir.join(format!("state.{}", rng.u8(..2)));
            volume.make_unreadable(&[(state, rng.u64(..8) * SECTOR as u64)]);
        }
    }
    let Ledger { acknowledged_saves, torn_tails, .. } = ledger;
    println!("{place}: {rounds} crashes, {acknowledged_saves} saves kept, {torn_tails} torn tails");
    assert!(acknowledged_saves > 0);
}

/// The sectors of the log that recovery and one more save would write. A power cut may spoil them.
fn next_sectors(dir: &Path, io: Io) -> Vec<(PathBuf, u64)> {
    let copy = copy_of(dir);
    let storage = io.options().without_threads().open_store(&copy).unwrap().group(0).unwrap();
    let next = span(&storage).end() + 1;
    storage.save(&entries(next..=next, hard_state(&storage).term, 100), None).unwrap();
    let mut sectors = Vec::new();
    for path in files(dir).filter(|path| path.extension().is_some_and(|it| it == "log")) {
        let before = read_sectors(&path);
        let after = read_sectors(&copy.path().join(path.file_name().unwrap()));
        let pairs = (0..).step_by(SECTOR).zip(before.iter().zip(&after));
        sectors.extend(pairs.filter(|(_, (a, b))| a != b).map(|(at, _)| (path.clone(), at)));
    }
    sectors
}

fn files(dir: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).unwrap().map(|file| file.unwrap().path())
}

/// An unreadable sector is given as zeros, and a missing file as none.
fn read_sectors(path: &Path) -> Vec<Vec<u8>> {
    let dir = OsFileSystem::default().open_dir(path.parent().unwrap()).unwrap();
    let name = path.file_name().unwrap().to_str().unwrap();
    let Ok(file) = dir.open(name, Mode::Read) else { return Vec::new() };
    let len = file.size().unwrap();
    let read = |offset| {
        let mut sector = vec![0; SECTOR.min((len - offset) as usize)];
        _ = file.read_at(&mut sector, offset).or_else(|_| file.read_sector(&mut sector, offset));
        sector
    };
    (0..len).step_by(SECTOR).map(read).collect()
}

fn copy_of(dir: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for path in files(dir) {
        let to = copy.path().join(path.file_name().unwrap());
        fs::write(to, read_sectors(&path).concat()).unwrap();
    }
    copy
}

#[test]
fn a_kill_loses_nothing_on_disk() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    crash_repeatedly("killed on disk", dir.path(), None, 5);
}

#[test]
fn a_kill_loses_nothing_on_tmpfs() {
    match tempfile::tempdir_in("/dev/shm") {
        Ok(dir) => crash_repeatedly("killed on tmpfs", dir.path(), None, 10),
        Err(error) => skip(format!("no tmpfs: {error}")),
    }
}

fn cut_repeatedly(kind: Kind) {
    let Some(volume) = Volume::create(kind) else { return };
    crash_repeatedly(&format!("cut on {kind:?}"), &volume.root(), Some(&volume), 4);
}

#[test]
fn a_cut_loses_nothing_on_ext4() {
    cut_repeatedly(Kind::Ext4);
}

#[test]
fn a_cut_loses_nothing_on_the_smallest_volume() {
    cut_repeatedly(Kind::SmallExt4);
}

#[test]
fn a_cut_loses_nothing_on_xfs() {
    cut_repeatedly(Kind::Xfs);
}

#[test]
fn a_cut_that_leaves_unreadable_sectors_loses_nothing_on_btrfs() {
    cut_repeatedly(Kind::Btrfs);
}

/// Without this, the cuts above might be no test at all.
#[test]
fn a_cut_does_lose_what_was_not_synced() {
    for volume in [Kind::Ext4, Kind::Xfs, Kind::Btrfs].into_iter().filter_map(Volume::create) {
        let path = volume.root().join("unsynced");
        fs::write(&path, "written").unwrap();
        volume.cut();
        volume.remount();
        assert_ne!(fs::read(path).unwrap_or_default(), b"written");
    }
}
