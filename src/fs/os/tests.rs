//! What the traits promise, on whichever system runs the tests.

use std::io::ErrorKind;
use std::path::Path;

use tempfile::TempDir;

use super::{OsFileSystem, huge_pages};
use crate::fs::{Access, Directory, FileSystem, Mode, SECTOR};

/// In this order, so that a pattern's bindings close the directory before they remove it.
fn directory() -> (TempDir, Box<dyn Directory>) {
    let root = tempfile::tempdir().unwrap();
    let dir = OsFileSystem::default().open_dir(root.path()).unwrap();
    (root, dir)
}

#[test]
fn only_shared_locks_admit_each_other_and_none_leaves_a_trace() {
    let (_root, dir) = directory();
    let refuses = |access| dir.lock(access).is_err_and(|it| it.kind() == ErrorKind::WouldBlock);
    let [first, second] = [Access::Shared; 2].map(|access| dir.lock(access).unwrap());
    drop(first);
    assert!(refuses(Access::Exclusive) && !refuses(Access::Shared));
    drop(second);
    let only = dir.lock(Access::Exclusive).unwrap();
    assert!(refuses(Access::Exclusive) && refuses(Access::Shared));
    drop(only);
    assert!(dir.list().unwrap().is_empty());
}

#[test]
fn a_handle_follows_its_directory_or_keeps_it_in_place() {
    let (root, parent) = directory();
    parent.create_dir(Path::new("old"), None).unwrap();
    let dir = parent.open_dir(Path::new("old")).unwrap();
    let has_moved = std::fs::rename(root.path().join("old"), root.path().join("new")).is_ok();
    dir.create("file", None).unwrap();
    dir.sync().unwrap();
    assert!(root.path().join(if has_moved { "new/file" } else { "old/file" }).exists());
    assert!(!dir.metadata(".").unwrap().is_file && dir.free_bytes().unwrap() > 0);
    assert!(parent.open(if has_moved { "new" } else { "old" }, Mode::Read).is_err());
}

#[test]
fn an_open_file_can_be_renamed_and_removed() {
    let (root, dir) = directory();
    std::fs::write(root.path().join("old"), "bytes").unwrap();
    let (file, id) = (dir.open("old", Mode::Read).unwrap(), dir.metadata("old").unwrap().id);
    dir.rename("old", &*dir, "new").unwrap();
    dir.create("old", None).unwrap();
    assert!(dir.metadata("new").unwrap().id == id && dir.metadata("old").unwrap().id != id);
    dir.remove("new").unwrap();
    assert_eq!(file.read_at(&mut [0; 9], 0).unwrap(), 5);
    drop(file);
    assert_eq!(dir.list().unwrap(), ["old"]);
}

#[test]
fn threads_share_a_direct_file_which_may_end_within_a_sector() {
    let (_root, dir) = directory();
    dir.create("file", None).unwrap();
    let file = &dir.open("file", Mode::Write).unwrap();
    std::thread::scope(|scope| {
        for sector in 0..4 {
            scope.spawn(move || {
                let (mut buf, offset) = (huge_pages(SECTOR).unwrap(), (sector * SECTOR) as u64);
                for byte in (0..100).map(|round| (round + sector) as u8) {
                    buf.fill(byte);
                    file.write_at(&buf, offset).unwrap();
                    assert_eq!(file.read_at(&mut buf, offset).unwrap(), SECTOR);
                    assert!(buf.iter().all(|&read| read == byte));
                }
            });
        }
    });
    file.truncate(SECTOR as u64 + 5).unwrap();
    file.sync().unwrap();
    assert_eq!(file.read_at(&mut huge_pages(4 * SECTOR).unwrap(), 0).unwrap(), SECTOR + 5);
}
