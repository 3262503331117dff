//! The tools are run by root, and the node is not.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use raft_disk::DiskStorage;
use raft_disk::inspect::Inspector;

use crate::kit::*;
use crate::volume::skip;

const NODE: (u32, u32) = (4711, 4712);

fn walk(path: &Path, visit: &impl Fn(&Path)) {
    visit(path);
    for file in fs::read_dir(path).into_iter().flatten() {
        walk(&file.unwrap().path(), visit);
    }
}

#[test]
fn what_root_writes_belongs_to_the_stores_owner() {
    let root = tempfile::tempdir().unwrap();
    let [dir, backup] = ["store", "backup"].map(|name| root.path().join(name));
    let storage = DiskStorage::create(&dir).unwrap();
    storage.bootstrap(voters(&[1, 2, 3])).unwrap();
    append(&storage, 2..=20, 1);
    write_snapshot(&storage, 10, b"state").unwrap();
    drop(storage);
    if chown(&dir, Some(NODE.0), Some(NODE.1)).is_err() {
        return skip("giving a file away needs root".into());
    }
    walk(&dir, &|path| chown(path, Some(NODE.0), Some(NODE.1)).unwrap());

    let is_the_nodes = |path: &Path| {
        let metadata = path.metadata().unwrap();
        assert_eq!((metadata.uid(), metadata.gid()), NODE, "{path:?}");
    };
    let tools = Inspector::new(&dir);
    fs::remove_file(dir.join("state.1")).unwrap();
    tools.repair().unwrap().apply().unwrap();
    walk(&dir, &is_the_nodes);
    tools.backup(&backup).unwrap();
    walk(&backup, &is_the_nodes);
    tools.force_membership(voters(&[1]), None, None).unwrap().apply().unwrap();
    walk(&dir, &is_the_nodes);
    tools.rejoin(9, None).unwrap().apply().unwrap();
    walk(&dir, &is_the_nodes);
}
