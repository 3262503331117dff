//! A file system of the test's own, in an image in a temporary directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Ext4,
    Xfs,
}

/// `mount -o loop` ties the loop device to the mount, so unmounting detaches it too.
pub struct Volume {
    dir: TempDir,
}

fn run(command: &mut Command) -> Result<(), String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let complaint = || format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr).trim());
    output.status.success().then_some(()).ok_or_else(complaint)
}

impl Volume {
    /// `None`, with the reason printed, on a machine where this user cannot make one.
    pub fn create(kind: Kind) -> Option<Self> {
        // Not `eprintln`, which the harness would hide.
        let skip = |why| _ = writeln!(io::stderr(), "skipped on {kind:?}: {why}");
        Self::try_create(kind).map_err(skip).ok()
    }

    fn try_create(kind: Kind) -> Result<Self, String> {
        let volume = Volume { dir: tempfile::tempdir().unwrap() };
        fs::create_dir(volume.root()).unwrap();
        if volume.dir.path().metadata().unwrap().uid() != 0 {
            return Err("mounting needs root".into());
        }
        run(Command::new("xfs_io").arg("-V"))?;
        let (mkfs, options, mebibytes) = match kind {
            Kind::Ext4 => ("mkfs.ext4", &["-q", "-b", "4096", "-O", "has_journal"][..], 128),
            Kind::Xfs => ("mkfs.xfs", &["-q"][..], 300),
        };
        File::create(volume.image()).unwrap().set_len(mebibytes << 20).unwrap();
        run(Command::new(mkfs).args(options).arg(volume.image()))?;
        volume.mount()?;
        Ok(volume)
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
        // A child that another test is just starting holds copies of this process's descriptors.
        crate::kit::eventually("the volume was free", || self.unmount().is_ok());
        self.mount().unwrap();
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
