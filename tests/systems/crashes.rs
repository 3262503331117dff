//! A process under load is killed, or its file system is cut from under it.

use std::path::Path;
use std::time::Duration;
use std::{env, fs, thread};

use crate::Io;
use crate::child::Child;
use crate::kit::Note;
use crate::ledger::{Event, Ledger};
use crate::volume::{Kind, Volume};

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

/// Crashes a writer again and again on one store in `root`: by a cut of `volume`, or else by a kill.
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
        volume.inspect(|volume| volume.remount());

        // Checking a copy leaves the recovery to the next child.
        let copy = (round % 3 == 0).then(|| copy_of(&dir));
        ledger.check(&io.options(), copy.as_ref().map_or(&dir, |copy| copy.path()));
    }
    let Ledger { acknowledged_saves, torn_tails, .. } = ledger;
    println!("{place}: {rounds} crashes, {acknowledged_saves} saves kept, {torn_tails} torn tails");
    assert!(acknowledged_saves > 0);
}

fn copy_of(dir: &Path) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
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
        Err(error) => eprintln!("skipped: {error}"),
    }
}

#[test]
fn a_cut_loses_nothing_on_ext4() {
    let Some(volume) = Volume::create(Kind::Ext4) else { return };
    crash_repeatedly("cut on ext4", &volume.root(), Some(&volume), 4);
}

#[test]
fn a_cut_loses_nothing_on_xfs() {
    let Some(volume) = Volume::create(Kind::Xfs) else { return };
    crash_repeatedly("cut on XFS", &volume.root(), Some(&volume), 4);
}

/// Without this, the cuts above might be no test at all.
#[test]
fn a_cut_does_lose_what_was_not_synced() {
    for volume in [Kind::Ext4, Kind::Xfs].into_iter().filter_map(Volume::create) {
        let path = volume.root().join("unsynced");
        fs::write(&path, "written").unwrap();
        volume.cut();
        volume.remount();
        assert_ne!(fs::read(path).unwrap_or_default(), b"written");
    }
}
