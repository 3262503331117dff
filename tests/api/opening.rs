//! Creating and opening, on real directories.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use raft_disk::testing::SimFileSystem;
use raft_disk::{DiskStorage, Error, Identity, Options};
use tempfile::tempdir;

use crate::kit::*;

fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn open_never_invents_a_store() {
    let dir = tempdir().unwrap();
    let missing = dir.path().join("missing");
    assert_err!(DiskStorage::open(&missing), Error::NoStore { path, reason } if path == missing && reason.contains("does not exist"));
    assert_err!(DiskStorage::open(dir.path()), Error::NoStore { .. });
    assert!(contents(dir.path()).is_empty());
}

#[test]
fn a_store_is_created_in_a_missing_or_empty_directory_or_a_fresh_mount_point() {
    for create in [DiskStorage::create, DiskStorage::open_or_create] {
        let dir = tempdir().unwrap();
        fs::create_dir(dir.path().join("empty")).unwrap();
        fs::create_dir_all(dir.path().join("mounted/lost+found")).unwrap();
        for name in ["missing/and/deep", "empty", "mounted"] {
            let path = dir.path().join(name);
            append(&create(path.clone()).unwrap(), 1..=2, 1);
            let before = fs::read(path.join("state.0")).unwrap();
            assert_err!(DiskStorage::create(&path), Error::StoreExists { path: named } if named == path);
            assert!(fs::read(path.join("state.0")).unwrap() == before);
            assert_eq!(span(&DiskStorage::open_or_create(&path).unwrap()), 1..=2);
        }
    }
}

#[test]
fn another_programs_directory_is_refused_and_untouched() {
    let dir = tempdir().unwrap();
    let file = dir.path().join("CURRENT");
    fs::write(&file, "theirs").unwrap();
    assert_err!(DiskStorage::open(dir.path()), Error::NoStore { .. });
    assert_err!(DiskStorage::create(dir.path()), Error::NotEmpty { path } if path == file);
    assert_err!(DiskStorage::open_or_create(dir.path()), Error::NotEmpty { .. });
    assert_eq!(contents(dir.path()), [(file, b"theirs".to_vec())].into());
}

#[test]
fn a_path_to_a_file_is_refused_and_says_so() {
    let dir = tempdir().unwrap();
    drop(DiskStorage::create(dir.path()).unwrap());
    fs::write(dir.path().join("notes"), "text").unwrap();
    let before = contents(dir.path());
    for (name, says) in [("notes", "not a directory"), ("state.0", "give the directory")] {
        for call in [DiskStorage::open, DiskStorage::create, DiskStorage::open_or_create] {
            let outcome = call(dir.path().join(name));
            assert_err!(outcome, Error::NoStore { reason, .. } if reason.contains(says));
        }
    }
    assert_err!(DiskStorage::create(dir.path().join("notes/below")), Error::NoStore { path, .. } if path.ends_with("notes"));
    assert_err!(DiskStorage::create(""), Error::Io { .. });
    assert!(contents(dir.path()) == before);
}

#[test]
#[cfg(unix)]
fn a_path_to_a_pipe_is_refused_without_blocking() {
    let dir = tempdir().unwrap();
    let pipe = dir.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let opener = std::thread::spawn(|| DiskStorage::open(pipe));
    eventually("open returned", || opener.is_finished());
    assert_err!(opener.join().unwrap(), Error::NoStore { .. });
}

/// The only test here that depends on the working directory.
#[test]
fn a_relative_path_stays_valid_when_the_working_directory_changes() {
    let (dir, original) = (tempdir().unwrap(), std::env::current_dir().unwrap());
    std::env::set_current_dir(dir.path()).unwrap();
    let storage = Options::new().segment_bytes(SEGMENT).archive("old").create("./data/").unwrap();
    std::env::set_current_dir(&original).unwrap();
    append(&storage, 1..=40, 1);
    compact_through(&storage, 30);
    drop(storage);
    assert!(log(&DiskStorage::open(dir.path().join("data")).unwrap()) == entries(31..=40, 1, 1000));
    assert!(!original.join("old").exists(), "the archive followed the working directory");
    assert!(contents(&dir.path().join("old")).len() >= 2);
}

#[test]
#[cfg(target_os = "linux")] // macOS and Windows refuse such a name.
fn odd_bytes_in_a_path_work_and_are_printed_inert() {
    use std::os::unix::ffi::OsStrExt;
    let dir = tempdir().unwrap();
    let path = dir.path().join(std::ffi::OsStr::from_bytes(b"a \n\x1b[2J\xff"));
    let _storage = DiskStorage::create(&path).unwrap();
    let message = DiskStorage::open(&path).unwrap_err().to_string();
    assert!(message.contains("in use") && !message.contains(char::is_control), "{message:?}");
}

#[test]
#[cfg(unix)]
fn directories_and_files_are_private_to_their_owner() {
    use std::os::unix::fs::PermissionsExt;
    let dir = tempdir().unwrap();
    let path = dir.path().join("parent/store");
    let storage = DiskStorage::create(&path).unwrap();
    storage.bootstrap(voters(&[1, 2])).unwrap();
    write_snapshot(&storage, 1, b"secret").unwrap();
    let _writing = storage.create_snapshot(1).unwrap();
    let _arriving = storage.receive_snapshot(&offer_of(5, 1, b"").0).unwrap();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(&path), mode(path.parent().unwrap())], [0o700; 2]);
    assert_eq!(Vec::from_iter(contents(&path).keys().map(|file| mode(file))), [0o600; 6]);
}

#[test]
fn an_identity_is_checked_at_open() {
    let (ours, anonymous) = (tempdir().unwrap(), tempdir().unwrap());
    drop(Options::new().identity(7, 1).create(ours.path()).unwrap());
    drop(DiskStorage::create(anonymous.path()).unwrap());
    let before = contents(ours.path());
    for (cluster, node) in [(7, 2), (8, 1)] {
        let error = Options::new().identity(cluster, node).open_or_create(ours.path()).unwrap_err();
        assert!(error.to_string().contains("node 1 of cluster 7"), "{error}");
        assert_err!(Err::<(), _>(error), Error::WrongIdentity { expected, .. } if expected == Identity { cluster, node });
    }
    assert!(contents(ours.path()) == before);
    let options = Options::new().identity(7, 1);
    assert_err!(options.open(anonymous.path()), Error::WrongIdentity { found: None, .. });
    drop(DiskStorage::open(ours.path()).unwrap());
    options.open(ours.path()).unwrap();
}

#[test]
fn a_file_of_an_unknown_version_is_refused_and_nothing_is_touched() {
    let base = SimFileSystem::new(0);
    append(&base.found(), 2..=20, 1);
    base.put("/store/state.tmp", b"would be cleared").unwrap();
    for (path, mut bytes) in base.image().into_iter().filter(|(_, bytes)| bytes.len() > 64) {
        bytes[8..12].copy_from_slice(&3_u32.to_le_bytes());
        let sum = crc32fast::hash(&bytes[..60]);
        bytes[60..64].copy_from_slice(&sum.to_le_bytes());
        let sim = base.fork(0);
        sim.put(&path, &bytes).unwrap();
        assert_err!(sim.open(), Error::UnknownVersion { path: named, version: 3 } if named == path);
        assert_eq!(sim.stats().operations, 0);
    }
}

#[test]
fn options_and_the_disks_sector_may_change_between_openings() {
    let sim = SimFileSystem::new(0);
    drop(sim.found());
    for (round, sector) in (0..6).zip([512, 4096, 1024].into_iter().cycle()) {
        sim.set_sector_size(sector).unwrap();
        let options = sim.options().segment_bytes((8 << 10) << (round * 3 % 5));
        let storage = options.compress_log(round % 2 == 0).open(DIR).unwrap();
        append(&storage, 2 + round * 15..=16 + round * 15, 1);
        assert!(log(&storage) == entries(2..=16 + round * 15, 1, 1000));
        if round % 2 == 0 {
            sim.power_cut();
        }
    }
}

#[test]
fn the_report_tells_a_close_from_a_crash() {
    let sim = SimFileSystem::new(0);
    assert!(sim.found().recovery().clean);
    let storage = sim.open().unwrap();
    assert!(storage.recovery().clean);
    sim.kill();
    assert!(!sim.open().unwrap().recovery().clean);
}
