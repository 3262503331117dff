//! A file system of the test's own, in an image in a temporary directory.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use raft_disk::fs::SECTOR;
use tempfile::TempDir;

use crate::kit::{eventually, noise};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Ext4,
    /// The smallest volume that a store supports.
    SmallExt4,
    Xfs,
    /// It checks what it reads, so it can be made to fail reads for good.
    Btrfs,
}

/// `mount -o loop` ties the loop device to the mount, so unmounting detaches it too.
pub struct Volume {
    dir: TempDir,
    kind: Kind,
}

pub fn run(command: &mut Command) -> Result<(), String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let complaint = || format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr).trim());
    output.status.success().then_some(()).ok_or_else(complaint)
}

/// Says that a test cannot run on this machine. In CI that is a failure.
pub fn skip(why: String) {
    assert!(env::var_os("CI").is_none(), "this test would be skipped: {why}");
    // Not `eprintln`, which the harness would hide.
    _ = writeln!(io::stderr(), "skipped: {why}");
}

impl Volume {
    /// `None` on a machine where this user cannot make one.
    pub fn create(kind: Kind) -> Option<Self> {
        Self::try_create(kind).map_err(|why| skip(format!("on {kind:?}, {why}"))).ok()
    }

    fn try_create(kind: Kind) -> Result<Self, String> {
        let volume = Volume { dir: tempfile::tempdir().unwrap(), kind };
        fs::create_dir(volume.root()).unwrap();
        if volume.dir.path().metadata().unwrap().uid() != 0 {
            return Err("mounting needs root".into());
        }
        run(Command::new("xfs_io").arg("-V"))?;
        let journaled = &["-b", "4096", "-O", "has_journal"][..];
        let (mkfs, options, mebibytes) = match kind {
            Kind::Ext4 => ("mkfs.ext4", journaled, 128),
            Kind::SmallExt4 => ("mkfs.ext4", journaled, 16),
            Kind::Xfs => ("mkfs.xfs", &["-m", "reflink=1"][..], 300),
            Kind::Btrfs => ("mkfs.btrfs", &["--mixed"][..], 96),
        };
        File::create(volume.image()).unwrap().set_len(mebibytes << 20).unwrap();
        run(Command::new(mkfs).arg("-q").args(options).arg(volume.image()))?;
        volume.mount()?;
        Ok(volume)
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    fn image(&self) -> PathBuf {
        self.dir.path().join("image")
    }

    pub fn root(&self) -> PathBuf {
        self.dir.path().join("mounted")
    }

    fn is_mounted(&self) -> bool {
        // A file system that is shut down may refuse even this question.
        let device = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
        device(&self.root()) != device(self.dir.path())
    }

    fn mount(&self) -> Result<(), String> {
        run(Command::new("mount").args(["-o", "loop"]).arg(self.image()).arg(self.root()))
    }

    /// Stops the file system at once. Neither its journal nor any dirty page is written.
    pub fn cut(&self) {
        assert!(self.is_mounted(), "this would stop the file system underneath");
        run(Command::new("xfs_io").args(["-x", "-c", "shutdown"]).arg(self.root())).unwrap();
        assert!(File::create(self.root().join("probe")).is_err(), "it is still running");
    }

    pub fn remount(&self) {
        self.while_unmounted(|| ());
    }

    fn while_unmounted(&self, work: impl FnOnce()) {
        // A child that another test is just starting holds copies of this process's descriptors.
        eventually("the volume was free", || self.unmount().is_ok());
        work();
        self.mount().unwrap();
    }

    /// On btrfs, makes every read of these sectors fail with `EIO` until they are written again.
    pub fn make_unreadable(&self, sectors: &[(PathBuf, u64)]) {
        let marker = noise(fastrand::u64(..), SECTOR);
        overwrite(sectors, &marker);
        self.while_unmounted(|| {
            let image = fs::read(self.image()).unwrap();
            let marked = image.chunks(SECTOR).enumerate().filter(|(_, sector)| *sector == marker);
            let places = marked.map(|(number, _)| (self.image(), (number * SECTOR) as u64));
            overwrite(&Vec::from_iter(places), &[!marker[0]]);
        });
        for (path, offset) in sectors {
            let read = File::open(path).unwrap().read_at(&mut [0], *offset);
            assert_eq!(read.unwrap_err().raw_os_error(), Some(5), "{path:?} at {offset}");
        }
    }

    fn unmount(&self) -> Result<(), String> {
        run(Command::new("umount").arg(self.root()))
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        if self.is_mounted() && self.unmount().is_err() {
            _ = run(Command::new("umount").arg("--lazy").arg(self.root()));
        }
    }
}

pub fn overwrite(places: &[(PathBuf, u64)], bytes: &[u8]) {
    for (path, offset) in places {
        let file = File::options().write(true).open(path).unwrap();
        file.write_all_at(bytes, *offset).and_then(|()| file.sync_all()).unwrap();
    }
}
