//! A directory on Windows. Names are resolved by path, so the directory is kept where it is.
//!
//! std opens files so that they can be renamed and removed while they are open. Whether a removed
//! or replaced file gives up its name at once depends on the volume: current NTFS does.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use windows_sys::Win32::Storage::FileSystem::{
    FILE_ADD_FILE, FILE_ADD_SUBDIRECTORY, FILE_ATTRIBUTE_DIRECTORY, FILE_FLAG_BACKUP_SEMANTICS,
    FILE_FLAG_NO_BUFFERING, FILE_LIST_DIRECTORY, FILE_READ_ATTRIBUTES, FILE_SHARE_READ,
    FILE_SHARE_WRITE,
};

use super::{is_in_use, lock};
use crate::fs::os::file::{OsFile, not_a_file};
use crate::fs::os::os_directory;
use crate::fs::{Access, Directory, File, Lock, Metadata, Mode, Owner};

#[derive(Debug)]
pub struct OsDirectory {
    /// With links resolved, because a link could be pointed elsewhere.
    path: PathBuf,
    /// While this is open, neither the directory nor one above it can be renamed or removed.
    _pin: fs::File,
    buffered: bool,
}

/// Options that open a directory as well as a file.
fn with_access(access: u32) -> OpenOptions {
    let mut options = OpenOptions::new();
    options.access_mode(access).custom_flags(FILE_FLAG_BACKUP_SEMANTICS);
    options
}

/// Virus scanners and indexers hold a file for a moment, and admit nobody else meanwhile. A call
/// that is refused for that has done nothing, so it is repeated for about two seconds.
fn patiently<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for doublings in 0..=10 {
        match call() {
            Err(error) if is_in_use(&error) => {
                std::thread::sleep(Duration::from_millis(1 << doublings))
            }
            result => return result,
        }
    }
    call()
}

impl OsDirectory {
    pub fn at(path: &Path, buffered: bool) -> io::Result<Self> {
        // The drivers of some RAM disks cannot resolve a path. Opening reports any other failure.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        // Without `FILE_SHARE_DELETE`, which counts only for a handle that may read or write.
        let mut options = with_access(FILE_LIST_DIRECTORY | FILE_READ_ATTRIBUTES);
        let pin = patiently(|| options.share_mode(FILE_SHARE_READ | FILE_SHARE_WRITE).open(&path))?;
        if !pin.metadata()?.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        Ok(OsDirectory { path, _pin: pin, buffered })
    }
}

/// New files and directories inherit their directory's access list, and no owner is given.
impl Directory for OsDirectory {
    fn create(&self, name: &str, _: Option<Owner>) -> io::Result<()> {
        fs::File::create_new(self.path.join(name)).map(drop)
    }

    fn create_dir(&self, name: &Path, _: Option<Owner>) -> io::Result<()> {
        fs::create_dir(self.path.join(name))
    }

    fn open(&self, name: &str, mode: Mode) -> io::Result<Box<dyn File>> {
        let (path, writes) =
            (self.path.join(name), matches!(mode, Mode::Write | Mode::WriteDurable));
        let open = |flags| {
            patiently(|| {
                OpenOptions::new().read(true).write(writes).custom_flags(flags).open(&path)
            })
        };
        let is_direct = mode != Mode::Read && !self.buffered;
        let file = match open(if is_direct { FILE_FLAG_NO_BUFFERING } else { 0 }) {
            Err(error) if is_direct && error.kind() == ErrorKind::InvalidInput => open(0)?,
            opened => opened?,
        };
        // A directory has failed to open. A link may have led to a pipe or a device.
        if !winapi_util::file::typ(&file)?.is_disk() {
            return Err(not_a_file());
        }
        // Not `FILE_FLAG_WRITE_THROUGH`, which some drives ignore.
        Ok(Box::new(OsFile { file, syncs_writes: mode == Mode::WriteDurable }))
    }

    fn open_dir(&self, name: &Path) -> io::Result<Box<dyn Directory>> {
        Ok(Box::new(OsDirectory::at(&self.path.join(name), self.buffered)?))
    }

    fn metadata(&self, name: &str) -> io::Result<Metadata> {
        // Only a handle tells the file's index. This one conflicts with no other.
        let file = with_access(FILE_READ_ATTRIBUTES).open(self.path.join(name))?;
        if !winapi_util::file::typ(&file)?.is_disk() {
            return Ok(Metadata { is_file: false, len: 0, id: 0, owner: None });
        }
        let found = winapi_util::file::information(&file)?;
        let is_file = found.file_attributes() & u64::from(FILE_ATTRIBUTE_DIRECTORY) == 0;
        Ok(Metadata { is_file, len: found.file_size(), id: found.file_index(), owner: None })
    }

    fn rename(&self, from: &str, to_dir: &dyn Directory, to: &str) -> io::Result<()> {
        let (from, to) = (self.path.join(from), os_directory(to_dir)?.path.join(to));
        patiently(|| fs::rename(&from, &to))
    }

    fn link(&self, from: &str, to_dir: &dyn Directory, to: &str) -> io::Result<()> {
        fs::hard_link(self.path.join(from), os_directory(to_dir)?.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        patiently(|| fs::remove_file(self.path.join(name)))
    }

    fn list(&self) -> io::Result<Vec<OsString>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name())).collect()
    }

    fn sync(&self) -> io::Result<()> {
        // A flush needs the right to add either kind of name. In `C:\` most users have only the
        // second.
        let open = |access| patiently(|| with_access(access).open(&self.path));
        match open(FILE_ADD_FILE) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                open(FILE_ADD_SUBDIRECTORY)
            }
            opened => opened,
        }?
        .sync_all()
    }

    fn lock(&self, access: Access) -> io::Result<Lock> {
        lock::take(&self.path, access)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        fs4::available_space(&self.path)
    }
}
