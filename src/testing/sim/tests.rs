use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::sync::Mutex;

use super::*;
use crate::fs::{Access, Directory, File, FileSystem, Mode};

fn p(path: &str) -> &Path {
    Path::new(path)
}

fn dir(sim: &SimFileSystem, path: &str) -> Box<dyn Directory> {
    sim.process().open_dir(p(path)).unwrap()
}

fn kind<T: std::fmt::Debug>(result: io::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

/// A disk that has no direct I/O and spoils no sector, and a handle on its durable file `/f`.
fn with_file(bytes: &[u8], mode: Mode) -> (SimFileSystem, Box<dyn File>) {
    let sim = SimFileSystem::new(1);
    sim.set_direct_io(false);
    sim.set_spoiling(false);
    sim.put("/f", bytes).unwrap();
    let file = dir(&sim, "/").open("f", mode).unwrap();
    (sim, file)
}

/// All that `look` sees over many power cuts.
fn outcomes<T: Ord>(sim: &SimFileSystem, look: impl Fn(&SimFileSystem) -> T) -> BTreeSet<T> {
    let cut = |seed| {
        let fork = sim.fork(seed);
        fork.power_cut();
        look(&fork)
    };
    (0..500).map(cut).collect()
}

fn contents(sim: &SimFileSystem) -> BTreeSet<Vec<u8>> {
    outcomes(sim, |sim| sim.read("/f").unwrap())
}

fn assert_trees<const N: usize>(sim: &SimFileSystem, expected: [&str; N]) {
    let trees = outcomes(sim, |sim| {
        let show = |path: &std::path::PathBuf| {
            format!("{}={}", path.display(), sim.read(path).unwrap().escape_ascii())
        };
        sim.files().iter().map(show).collect::<Vec<_>>().join(" ")
    });
    assert_eq!(trees, expected.map(String::from).into());
}

#[test]
fn unsynced_sectors_take_any_version_or_tear_independently() {
    for sector in [512, 4096] {
        let (sim, file) = with_file(&vec![1; 3 * sector], Mode::Write);
        sim.set_sector_size(sector).unwrap();
        file.write_at(&vec![2; 2 * sector], 0).unwrap();
        file.write_at(&vec![3; sector], 0).unwrap();
        let mut seen = BTreeSet::new();
        for bytes in contents(&sim) {
            assert!(bytes[..sector].iter().all(|byte| (1..=3).contains(byte)));
            assert!(bytes[sector..2 * sector].iter().all(|byte| (1..=2).contains(byte)));
            assert_eq!(bytes[2 * sector..], vec![1; sector]);
            let whole = |s: &[u8]| s.iter().all(|byte| *byte == s[0]).then_some(s[0]);
            seen.insert((whole(&bytes[..sector]), whole(&bytes[sector..2 * sector])));
        }
        assert_eq!(seen.len(), 4 * 3, "{seen:?}");
        assert_eq!(contents(&sim), contents(&sim), "a seed replays");
    }
}

#[test]
fn an_unsynced_extension_has_any_length_and_holds_data_zeros_or_garbage() {
    let (sim, file) = with_file(&[1; 100], Mode::Write);
    file.write_at(&[2; 1900], 100).unwrap();
    let all = contents(&sim);
    assert!(all.iter().all(|bytes| bytes[..100] == [1; 100] && bytes.len() <= 2000));
    let lengths: BTreeSet<_> = all.iter().map(Vec::len).collect();
    assert!(lengths.contains(&100) && lengths.contains(&2000) && lengths.len() > 2);
    let ends: BTreeSet<_> = all.iter().filter_map(|bytes| bytes.get(1999)).collect();
    assert!(ends.contains(&0) && ends.contains(&2) && ends.len() > 2);
}

#[test]
fn random_work_matches_a_plain_vector_and_survives_once_synced() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let (sim, file) = with_file(&[], Mode::Write);
        let durable = dir(&sim, "/").open("f", Mode::WriteDurable).unwrap();
        let mut model = Vec::new();
        for _ in 0..30 {
            let (at, fill) = (rng.usize(..10_000), rng.u8(..3));
            let written = at..at + rng.usize(1..6000);
            let action = rng.u8(..6);
            match action {
                0 => file.sync().unwrap(),
                1 => {
                    file.truncate(at as u64).unwrap();
                    model.resize(at, 0);
                }
                _ => {
                    let handle = if action == 2 { &durable } else { &file };
                    handle.write_at(&vec![fill; written.len()], at as u64).unwrap();
                    model.resize(model.len().max(written.end), 0);
                    model[written.clone()].fill(fill);
                }
            }
            assert!(sim.read("/f").unwrap() == model, "seed {seed}");
            let fork = sim.fork(seed);
            let style = fork.power_cut();
            let after = fork.read("/f").unwrap();
            if action == 0 || style == CutStyle::KeepAll {
                assert!(after == model, "seed {seed}");
            } else if action == 2 {
                assert_eq!(after.len(), model.len(), "seed {seed}");
                assert!(after[written.clone()] == model[written], "seed {seed}");
            }
        }
    }
}

#[test]
fn a_durable_write_syncs_only_its_own_sectors_in_a_second_step() {
    let (sim, file) = with_file(&[0; 1024], Mode::WriteDurable);
    dir(&sim, "/").open("f", Mode::Write).unwrap().write_at(&[1], 0).unwrap();
    file.write_at(&[2], 512).unwrap();
    sim.crash_after(1);
    assert!(file.write_at(&[3], 1023).is_err() && sim.has_crashed());
    let seen = outcomes(&sim, |sim| [0, 512, 1023].map(|at| sim.read("/f").unwrap()[at]));
    assert_eq!(seen, [[0, 2, 0], [0, 2, 3], [1, 2, 0], [1, 2, 3]].into());
}

#[test]
fn data_and_names_are_synced_apart() {
    let (sim, _) = with_file(b"", Mode::Read);
    let fs = dir(&sim, "/");
    fs.create("a", None).unwrap();
    fs.open("a", Mode::WriteDurable).unwrap().write_at(b"A", 0).unwrap();
    fs.remove("f").unwrap();
    assert_trees(&sim, ["", "/a=A", "/f=", "/a=A /f="]);
    fs.open("a", Mode::Write).unwrap().write_at(b"B", 0).unwrap();
    fs.sync().unwrap();
    assert_trees(&sim, ["/a=A", "/a=B"]);
}

#[test]
fn a_rename_is_atomic_even_into_a_new_directory_with_its_old_name_reused() {
    let (sim, _) = with_file(b"F", Mode::Read);
    let fs = dir(&sim, "/");
    fs.create_dir(p("d"), None).unwrap();
    fs.rename("f", &*dir(&sim, "/d"), "g").unwrap();
    fs.create("f", None).unwrap();
    assert_trees(&sim, ["/f=F", "/d/g=F", "/d/g=F /f="]);
}

#[test]
fn an_unsynced_directory_takes_its_synced_files_with_it() {
    let sim = SimFileSystem::new(0);
    let fs = dir(&sim, "/");
    fs.create_dir(p("d"), None).unwrap();
    fs.create("d/f", None).unwrap();
    dir(&sim, "/d").sync().unwrap();
    assert_trees(&sim, ["", "/d/f="]);
}

#[test]
fn a_killed_process_touches_nothing_and_leaves_its_cache() {
    let (sim, file) = with_file(b"old", Mode::Write);
    let old = dir(&sim, "/");
    let old_lock = old.lock(Access::Exclusive).unwrap();
    assert_eq!(kind(old.lock(Access::Shared)), ErrorKind::WouldBlock);
    file.write_at(b"new", 0).unwrap();
    sim.kill();
    assert!(file.sync().is_err() && file.size().is_err() && old.remove("f").is_err());

    let new = dir(&sim, "/");
    let locks = [(); 2].map(|()| new.lock(Access::Shared).unwrap());
    drop((file, old_lock));
    assert_eq!(kind(new.lock(Access::Exclusive)), ErrorKind::WouldBlock);
    drop(locks);
    new.lock(Access::Exclusive).unwrap();
    assert_eq!((sim.stats().open_handles, sim.stats().peak_open_handles), (0, 1));
    assert_eq!(sim.read("/f").unwrap(), b"new");
    sim.power_cut_with(CutStyle::LoseAll);
    assert_eq!(sim.read("/f").unwrap(), b"old");
}

#[test]
fn a_failed_sync_loses_its_pages_or_leaves_them_clean() {
    for (failure, cached) in [(Failure::SyncLosesPages, 1), (Failure::SyncKeepsPagesClean, 2)] {
        let (sim, file) = with_file(&[1; 1024], Mode::Write);
        file.write_at(&[2; 1024], 0).unwrap();
        sim.inject(Fault::new(failure));
        assert!(file.sync().is_err());
        assert_eq!(sim.read("/f").unwrap(), [cached; 1024]);
        file.write_at(&[cached], 0).unwrap();
        file.sync().unwrap();
        let on_disk = [[cached; 512], [1; 512]].concat();
        assert_eq!(contents(&sim), [on_disk.clone()].into());

        sim.set_direct_io(true);
        let direct = dir(&sim, "/").open("f", Mode::ReadDirect).unwrap();
        let mut memory = vec![0; 2 * PAGE];
        let start = memory.as_ptr().align_offset(PAGE);
        let buf = &mut memory[start..];
        assert_eq!(direct.read_at(&mut buf[..PAGE], 0).unwrap(), 1024);
        assert_eq!(buf[..1024], on_disk);
        for (range, offset) in [(1..513, 0), (0..511, 0), (0..512, 1)] {
            assert_eq!(kind(direct.read_at(&mut buf[range], offset)), ErrorKind::InvalidInput);
        }
    }
}

#[test]
fn a_stale_sector_that_is_replaced_whole_never_reaches_the_disk() {
    let (sim, file) = with_file(&[1; 512], Mode::Write);
    file.write_at(&[2; 512], 0).unwrap();
    sim.inject(Fault::new(Failure::SyncKeepsPagesClean));
    assert!(file.sync().is_err());
    file.write_at(&[3; 512], 0).unwrap();
    assert_eq!(BTreeSet::from_iter(contents(&sim).into_iter().flatten()), [1, 3].into());
}

#[test]
fn a_fault_strikes_its_call_once() {
    let (sim, file) = with_file(b"", Mode::Write);
    let fs = dir(&sim, "/");
    sim.inject(Fault::new(Failure::NoSpace).on(Op::Create).path("x").skip(1));
    let created =
        ["/x1", "/y", "/x2", "/x2"].map(|path| fs.create(path, None).map_err(|e| e.kind()));
    assert_eq!(created, [Ok(()), Ok(()), Err(ErrorKind::StorageFull), Ok(())]);

    sim.inject(Fault::new(Failure::ShortWrite));
    file.sync().unwrap();
    assert_eq!(sim.pending_faults(), 1);
    assert!(file.write_at(&[7; 9000], 0).is_err());
    let written = sim.stats().bytes_written as usize;
    assert!((1..9000).contains(&written));
    assert_eq!(sim.read("/f").unwrap(), vec![7; written]);
}

#[test]
fn a_full_disk_takes_overwrites_and_frees_space_at_the_last_close() {
    let (sim, file) = with_file(&[1; 512], Mode::Write);
    let fs = dir(&sim, "/");
    fs.create("g", None).unwrap();
    let other = fs.open("g", Mode::Write).unwrap();
    sim.set_capacity(Some(1024));
    sim.set_inode_limit(Some(2));
    assert_eq!(kind(file.write_at(&[2; 2048], 0)), ErrorKind::StorageFull);
    file.write_at(&[3; 1024], 0).unwrap();
    fs.remove("f").unwrap();
    assert_eq!(kind(other.allocate(1)), ErrorKind::StorageFull);
    assert_eq!(kind(fs.create("h", None)), ErrorKind::StorageFull);
    drop(file);
    other.allocate(1024).unwrap();
    fs.create("h", None).unwrap();
    sim.set_allocate(false);
    assert_eq!(kind(other.allocate(1024)), ErrorKind::Unsupported);
}

#[test]
fn misuse_fails_as_on_a_real_system() {
    let (sim, file) = with_file(b"", Mode::Write);
    let fs = dir(&sim, "/");
    assert_eq!(kind(fs.create("./f", None)), ErrorKind::AlreadyExists);
    assert_eq!(kind(fs.create_dir(p(""), None)), ErrorKind::AlreadyExists);
    assert_eq!(kind(fs.create("d/f", None)), ErrorKind::NotFound);
    assert_eq!(kind(sim.process().open_dir(p(""))), ErrorKind::NotFound);
    assert_eq!(kind(fs.create("f/a/b", None)), ErrorKind::NotADirectory);
    assert_eq!(kind(fs.remove("")), ErrorKind::IsADirectory);
    assert_eq!(kind(file.write_at(b"x", u64::MAX)), ErrorKind::FileTooLarge);
    assert_eq!(file.read_at(&mut [0], u64::MAX).unwrap(), 0);
    assert!(fs.open("f", Mode::Read).unwrap().write_at(b"x", 0).is_err());
    assert_eq!(kind(sim.set_sector_size(1000)), ErrorKind::InvalidInput);
}

#[test]
fn a_hook_sees_each_call_and_may_kill_its_process() {
    let (sim, file) = with_file(b"", Mode::WriteDurable);
    let fs = dir(&sim, "/");
    let seen = Arc::new(Mutex::new(Vec::new()));
    let (log, control) = (seen.clone(), sim.clone());
    sim.set_hook(move |op, path| {
        log.lock().unwrap().push(format!("{op:?} {}", path.display()));
        if op == Op::Remove {
            control.kill();
        }
    });
    fs.rename("f", &*fs, "g").unwrap();
    file.write_at(b"x", 0).unwrap();
    assert!(fs.remove("g").is_err());
    sim.clear_hook();
    assert_eq!(*seen.lock().unwrap(), ["Rename /f", "Write /g", "Sync /g", "Remove /g"]);
    assert_eq!(sim.list("/").unwrap(), ["g"]);
}

#[test]
fn damage_is_durable_and_stays_in_its_fork() {
    let (sim, _) = with_file(b"F", Mode::Read);
    let fork = sim.fork(1);
    fork.create_dir_all("/a/b").unwrap();
    fork.put("/a/b/c", b"hello").unwrap();
    fork.overwrite("/a/b/c", 1, b"a").unwrap();
    fork.set_len("/a/b/c", 4).unwrap();
    fork.remove("/f").unwrap();
    assert_trees(&fork, ["/a/b/c=hall"]);
    assert_trees(&sim, ["/f=F"]);
    assert_eq!(fork.list("/").unwrap(), ["a"]);
    assert_eq!(fork.process().random(), sim.fork(1).process().random());
    assert_ne!(sim.fork(1).process().random(), sim.process().random());
}

#[test]
fn a_cut_may_spoil_the_whole_page_around_a_write_that_changes_nothing() {
    let (sim, file) = with_file(&[1; 2 * PAGE], Mode::Write);
    sim.set_spoiling(true);
    file.write_at(&[1], 1000).unwrap();
    let first_byte = |sim: &SimFileSystem| {
        assert_eq!(sim.read("/f").unwrap()[PAGE..], [1; PAGE]);
        let (file, mut byte) = (dir(sim, "/").open("f", Mode::Read).unwrap(), [0]);
        file.read_at(&mut byte, 0).ok().map(|_| byte[0].min(2))
    };
    assert_eq!(outcomes(&sim, first_byte), [None, Some(0), Some(1), Some(2)].into());
}

#[test]
fn an_unreadable_page_stays_so_until_it_is_written_whole() {
    let (sim, file) = with_file(&[1; 2 * PAGE], Mode::WriteDurable);
    sim.make_unreadable("/f", 100).unwrap();
    file.write_at(&[2; 512], 0).unwrap();
    assert!(file.read_at(&mut [0; 2], PAGE as u64 - 1).is_err());
    assert!(file.read_at(&mut [0], PAGE as u64).is_err(), "a cache fails the neighbours too");
    file.read_sector(&mut [0], PAGE as u64).unwrap();
    file.write_at(&[2; PAGE], 0).unwrap();
    file.read_at(&mut [0], 0).unwrap();
}

#[test]
fn a_handle_and_its_lock_stay_with_a_directory_that_moves() {
    let sim = SimFileSystem::new(0);
    sim.create_dir_all("/a").unwrap();
    let handle = dir(&sim, "/a");
    let _lock = handle.lock(Access::Exclusive).unwrap();
    sim.rename_dir("/a", "/b").unwrap();
    sim.create_dir_all("/a").unwrap();
    handle.create("f", None).unwrap();
    assert_eq!(sim.files(), [p("/b/f")]);
    assert!(dir(&sim, "/a").lock(Access::Shared).is_ok());
    assert!(dir(&sim, "/b").lock(Access::Shared).is_err());
    sim.remove_dir_all("/b").unwrap();
    assert_eq!((kind(handle.create("g", None)), sim.used_inodes()), (ErrorKind::NotFound, 1));
}

#[test]
fn shared_blocks_are_overwritten_only_with_space_to_spare() {
    let (sim, file) = with_file(&[1; 2 * PAGE], Mode::Write);
    sim.share_blocks();
    sim.set_capacity(Some(3 * PAGE as u64));
    assert_eq!(kind(file.unshare(0..2 * PAGE as u64)), ErrorKind::StorageFull);
    file.unshare(0..1).unwrap();
    file.write_at(b"x", 0).unwrap();
    assert_eq!(kind(file.write_at(b"x", PAGE as u64)), ErrorKind::StorageFull);
}
