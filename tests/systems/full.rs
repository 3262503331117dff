//! File systems that are filled to the last block.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::Command;

use raft_disk::fs::{FileSystem, Mode, OsFileSystem};
use raft_disk::{DiskStorage, Error};

use crate::Io;
use crate::kit::*;
use crate::volume::{Kind, Volume, run};

const ENTRY_LEN: usize = 20_000;

/// Grows the file `ballast` until not one more block can be had.
fn fill(root: &Path) {
    let path = root.join("ballast");
    let mut ballast = File::options().append(true).create(true).open(&path).unwrap();
    let reserver =
        OsFileSystem::default().open_dir(root).unwrap().open("ballast", Mode::Write).unwrap();
    for step in [16 << 20, 1 << 20, 64 << 10, 4 << 10] {
        while reserver.allocate(reserver.size().unwrap() + step).is_ok() {}
    }
    let mut add_block = || ballast.write_all(&[1; 4096]).and_then(|()| ballast.sync_all()).err();
    let refusal = std::iter::repeat_with(&mut add_block).flatten().next().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::StorageFull);
}

/// Returns the last index that was accepted.
fn append_until_full(storage: &DiskStorage) -> u64 {
    let save = |index| storage.save(&entries(index..=index, 1, ENTRY_LEN), None);
    let refusal = (span(storage).end() + 1..).find_map(|index| save(index).err()).unwrap();
    assert!(matches!(refusal, Error::NoSpace { .. }), "{refusal}");
    *span(storage).end()
}

fn assert_works_when_full(kind: Kind, io: Io) {
    let Some(volume) = Volume::create(kind) else { return };
    let (root, _note) = (volume.root(), Note(format!("{kind:?}, {io:?}")));
    let (dir, reserve) = (root.join("store"), root.join("reserve"));
    fs::write(&reserve, vec![1; 4 << 20]).unwrap();
    let mut storage = io.options().create(&dir).unwrap();
    storage.bootstrap(voters(&[1])).unwrap();
    fill(&root);
    // XFS frees a removed file's blocks only later.
    File::create(reserve).unwrap().sync_all().unwrap();

    for crash in [false, true] {
        let (first, last) = (span(&storage).end() + 1, append_until_full(&storage));
        assert!(last >= first + 20, "only {first} to {last} fitted");
        fill(&root);
        assert_err!(write_snapshot(&storage, last, &noise(0, 1 << 20)), Error::NoSpace { .. });
        if crash {
            volume.cut();
        }
        drop(storage);
        volume.remount();
        fill(&root);

        storage = io.options().open(&dir).unwrap();
        assert!(log(&storage) == entries(first..=last, 1, ENTRY_LEN));
        compact_through(&storage, last);
    }
    let compacted = *span(&storage).end();
    assert!(append_until_full(&storage) >= compacted + 20);
}

#[test]
fn a_full_ext4_opens_reads_compacts_and_then_appends() {
    Io::BOTH.into_iter().for_each(|io| assert_works_when_full(Kind::Ext4, io));
}

#[test]
fn a_full_xfs_opens_reads_compacts_and_then_appends() {
    Io::BOTH.into_iter().for_each(|io| assert_works_when_full(Kind::Xfs, io));
}

#[test]
fn the_smallest_volume_is_filled_and_emptied_again_and_again() {
    for io in Io::BOTH {
        let Some(volume) = Volume::create(Kind::SmallExt4) else { return };
        let storage = io.options().segment_bytes(64 << 20).create(volume.root().join("s")).unwrap();
        storage.bootstrap(voters(&[1])).unwrap();
        for round in 0..3 {
            let (first, last) = (*span(&storage).end(), append_until_full(&storage));
            assert!(last >= first + 250, "only {first} to {last} fitted in round {round}");
            storage.save(&[], Some(&hard(2 + round, 1, last))).unwrap();
            write_snapshot(&storage, last, &noise(round, 300_000)).unwrap();
            storage.compact(last + 1).unwrap();
            storage.set_metadata(&noise(round, 200_000)).unwrap();
        }
        // The files that the log keeps for later give way.
        write_snapshot(&storage, *span(&storage).end(), &noise(0, 8 << 20)).unwrap();
        storage.close().unwrap();
    }
}

#[test]
fn a_store_that_shares_its_blocks_with_a_copy_outlasts_a_full_xfs() {
    for (io, is_full_at_opening) in Io::BOTH.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let Some(volume) = Volume::create(Kind::Xfs) else { return };
        let (root, _note) = (volume.root(), Note(format!("{io:?}, {is_full_at_opening}")));
        let (dir, copy) = (root.join("store"), root.join("copy"));
        let storage = io.options().create(&dir).unwrap();
        storage.bootstrap(voters(&[1])).unwrap();
        storage.save(&entries(2..=50, 1, ENTRY_LEN), None).unwrap();
        drop(storage);
        run(Command::new("cp").args(["-a", "--reflink=always"]).args([&dir, &copy])).unwrap();

        if is_full_at_opening {
            fill(&root);
        }
        let storage = io.options().open(&dir).unwrap();
        fill(&root);
        assert!(log(&storage) == entries(2..=50, 1, ENTRY_LEN));
        if is_full_at_opening {
            assert_err!(storage.save(&[], Some(&hard(2, 1, 1))), Error::NoSpace { .. });
            File::create(root.join("ballast")).unwrap().sync_all().unwrap();
        } else {
            append_until_full(&storage);
        }
        (2..100).for_each(|term| storage.save(&[], Some(&hard(term, 1, 1))).unwrap());
        compact_through(&storage, *span(&storage).end());
        storage.close().unwrap();
        assert!(log(&io.options().open(copy).unwrap()) == entries(2..=50, 1, ENTRY_LEN));
    }
}
