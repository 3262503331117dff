//! A directory's lock. Windows cannot lock a directory, so an empty file in it stands in.
//!
//! The lock is an open handle on that file which admits only readers. An exclusive holder asks to
//! write, so it and any other holder refuse each other. Unlike a `LockFileEx` lock, which the system
//! may release late, this one ends with its process.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use windows_sys::Win32::Storage::FileSystem::{FILE_READ_DATA, FILE_SHARE_READ, FILE_WRITE_DATA};

use super::is_in_use;
use crate::fs::{Access, Lock};

/// The store takes no notice of names that begin with a dot.
const NAME: &str = ".lock";

#[derive(Debug)]
struct LockFile {
    path: PathBuf,
    file: Option<File>,
}

pub fn take(dir: &Path, access: Access) -> io::Result<Lock> {
    let path = dir.join(NAME);
    let open = |rights, creates| {
        let mut options = OpenOptions::new();
        // std creates only for a writer, but `access_mode` decides what the handle may do.
        options.write(true).create(creates).access_mode(rights);
        options.share_mode(FILE_SHARE_READ).open(&path)
    };
    let rights = if access == Access::Exclusive { FILE_WRITE_DATA } else { FILE_READ_DATA };
    let opened = match open(rights, true) {
        Err(error) if can_do_without(&error, access) => match open(FILE_READ_DATA, false) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Box::new(())),
            opened => opened,
        },
        opened => opened,
    };
    match opened {
        Err(error) if is_in_use(&error) => Err(ErrorKind::WouldBlock.into()),
        opened => Ok(Box::new(LockFile { file: Some(opened?), path })),
    }
}

/// Whether it is enough to see that nobody holds the lock, after `error` in making its file. Nobody
/// can write to a read-only volume. Elsewhere a writer may come later, which harms only the view of
/// someone who is looking.
fn can_do_without(error: &io::Error, access: Access) -> bool {
    use ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    match error.kind() {
        ReadOnlyFilesystem => true,
        PermissionDenied | StorageFull | QuotaExceeded => access == Access::Shared,
        _ => false,
    }
}

impl Drop for LockFile {
    // A directory that was only looked at is left as it was. No holder admits removal, so this fails
    // while there is another.
    fn drop(&mut self) {
        self.file = None;
        let _ = fs::remove_file(&self.path);
    }
}
