//! Looking at files and damaging them from outside the simulated process.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::content::pages;
use super::disk::{Disk, WHOLE_FILE};
use super::names::{FileId, Name, name};
use super::{SimFileSystem, errno};

/// Access from outside. These calls are not counted, meet no fault, hook or limit, and work whether
/// or not a process is alive. What they change is durable at once.
impl SimFileSystem {
    /// The names in a directory, sorted.
    pub fn list(&self, dir: impl AsRef<Path>) -> io::Result<Vec<OsString>> {
        self.machine.lock().disk.names().list(&name(dir.as_ref()))
    }

    /// The paths of all files on the disk, sorted.
    pub fn files(&self) -> Vec<PathBuf> {
        self.machine.lock().disk.names().files().map(|(name, _)| name.to_path_buf()).collect()
    }

    /// A whole file, as a read through the cache sees it.
    pub fn read(&self, path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
        self.with_file(path.as_ref(), |disk, id| {
            let mut bytes = vec![0; disk.content(id).len() as usize];
            disk.content(id).read(&mut bytes, 0, false);
            Ok(bytes)
        })
    }

    /// Creates a directory and any that are missing above it.
    pub fn create_dir_all(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (disk, path) = (&mut self.machine.lock().disk, name(path.as_ref()));
        for dir in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if disk.names().find(dir)?.is_none() {
                disk.add_dir(&dir.into());
            }
        }
        disk.names().dir(&path)?;
        disk.sync_name(&path);
        Ok(())
    }

    /// Creates a file in a directory that exists, or replaces all that the file holds.
    pub fn put(&self, path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
        let (disk, name) = (&mut self.machine.lock().disk, name(path.as_ref()));
        let id = match disk.names().find(&name)? {
            Some(_) => disk.names().file(&name)?,
            None => disk.add_file(&name),
        };
        disk.set_len(id, 0)?;
        disk.write(id, bytes, 0)?;
        disk.content_mut(id).sync(&WHOLE_FILE);
        disk.sync_name(&name);
        Ok(())
    }

    /// Writes `bytes` at `offset` of a file, extending it if need be.
    pub fn overwrite(&self, path: impl AsRef<Path>, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.with_file(path.as_ref(), |disk, id| {
            let sectors = disk.write(id, bytes, offset)?;
            disk.content_mut(id).sync(&sectors);
            Ok(())
        })
    }

    /// Cuts a file to `len` bytes, or extends it with zeros.
    pub fn set_len(&self, path: impl AsRef<Path>, len: u64) -> io::Result<()> {
        self.with_file(path.as_ref(), |disk, id| {
            disk.set_len(id, len)?;
            disk.content_mut(id).sync(&(0..0));
            Ok(())
        })
    }

    /// Removes a file.
    pub fn remove(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let (disk, name) = (&mut self.machine.lock().disk, name(path.as_ref()));
        disk.remove(&name)?;
        disk.sync_name(&name);
        Ok(())
    }

    /// Makes every read of the 4 KiB around `offset` fail with `EIO`, until they are written whole.
    pub fn make_unreadable(&self, path: impl AsRef<Path>, offset: u64) -> io::Result<()> {
        self.with_file(path.as_ref(), |disk, id| {
            disk.content_mut(id).unreadable.insert(pages(offset..offset).start);
            Ok(())
        })
    }

    /// Renames a directory. Handles that are open on it, or on its files, stay with it.
    pub fn rename_dir(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
        let to = name(to.as_ref());
        if self.machine.lock().disk.names().find(&to)?.is_some() {
            return Err(errno::AlreadyExists.into());
        }
        self.move_tree(from.as_ref(), |rest| Some(name(&to.join(rest))))
    }

    /// Removes a directory with all that is in it. Files that are open keep working.
    pub fn remove_dir_all(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.move_tree(path.as_ref(), |_| None)
    }

    fn move_tree(&self, dir: &Path, place: impl Fn(&Path) -> Option<Name>) -> io::Result<()> {
        let (machine, dir) = (&mut *self.machine.lock(), name(dir));
        machine.disk.names().dir(&dir)?;
        let moved = |name: &Name| name.strip_prefix(&dir).map_or(Some(name.clone()), &place);
        machine.disk.move_tree(&dir, moved);
        for open in machine.open_dirs.values_mut() {
            open.name = open.name.as_ref().and_then(moved);
        }
        Ok(())
    }

    /// Has every file share its blocks with a copy that stays, as after `cp -a` on XFS. Overwriting
    /// then needs free space, and removing a file frees none.
    pub fn share_blocks(&self) {
        self.machine.lock().disk.share_blocks();
    }

    fn with_file<T>(
        &self,
        path: &Path,
        action: impl FnOnce(&mut Disk, FileId) -> io::Result<T>,
    ) -> io::Result<T> {
        let disk = &mut self.machine.lock().disk;
        let id = disk.names().file(&name(path))?;
        action(disk, id)
    }
}
