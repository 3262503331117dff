//! The operating system's files. All code for a particular system is here.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;

use super::{Access, File, FileSystem, Lock, Mode, PAGE, SECTOR};

/// The operating system's file system, with direct I/O wherever it is granted.
#[derive(Clone, Copy, Debug, Default)]
pub struct OsFileSystem {
    buffered: bool,
    whole_pages: bool,
}

impl OsFileSystem {
    /// Never asks for direct I/O. Writes are as durable, and slower.
    pub fn buffered(mut self) -> Self {
        self.buffered = true;
        self
    }

    /// Writes whole 4 KiB pages, for a disk that only emulates 512-byte sectors and may damage
    /// their neighbours when the power fails.
    pub fn whole_pages(mut self) -> Self {
        self.whole_pages = true;
        self
    }
}

impl FileSystem for OsFileSystem {
    fn create(&self, path: &Path) -> io::Result<()> {
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o600);
        options.open(path).map(drop)
    }

    fn open(&self, path: &Path, mode: Mode) -> io::Result<Box<dyn File>> {
        let mut options = OpenOptions::new();
        options.read(true);
        options.write(matches!(mode, Mode::Write | Mode::WriteDurable));
        let direct = match mode == Mode::Read || self.buffered {
            true => None,
            false => system::open_direct(options.clone(), path, mode)?,
        };
        let sync_writes = direct.is_none() && mode == Mode::WriteDurable;
        let (file, sector) = match direct {
            Some(opened) => opened,
            None => (options.open(path)?, SECTOR),
        };
        let sector = if self.whole_pages { PAGE } else { sector };
        Ok(Box::new(OsFile { file, sector, sync_writes }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect()
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        open_dir(dir)?.sync_all()
    }

    fn lock(&self, dir: &Path, access: Access) -> io::Result<Lock> {
        let dir = open_dir(dir)?;
        match access {
            Access::Shared => dir.try_lock_shared()?,
            Access::Exclusive => dir.try_lock()?,
        }
        Ok(Box::new(DirLock(dir)))
    }
}

/// The dot makes anything but a directory fail. Opening a pipe would block for ever.
fn open_dir(dir: &Path) -> io::Result<fs::File> {
    fs::File::open(dir.join("."))
}

/// Zeroed memory, on huge pages if the system has any to give.
pub(crate) fn huge_pages(len: usize) -> memmap2::MmapMut {
    let memory = memmap2::MmapMut::map_anon(len).expect("out of memory");
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory
}

#[derive(Debug)]
struct DirLock(fs::File);

impl Drop for DirLock {
    // Closing is not enough: a child between fork and exec shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

#[derive(Debug)]
struct OsFile {
    file: fs::File,
    sector: usize,
    /// Durable writes were asked for, and the descriptor does not give them by itself.
    sync_writes: bool,
}

impl File for OsFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buf.len() {
            match self.file.read_at(&mut buf[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
            // A direct read cannot go on from the middle of a sector, where a file may end.
            if filled < buf.len() && offset + filled as u64 >= self.size()? {
                break;
            }
        }
        Ok(filled)
    }

    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(buf, offset)?;
        if self.sync_writes { self.sync() } else { Ok(()) }
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.file.set_len(len)
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        system::allocate(&self.file, len)
    }

    fn sector(&self) -> usize {
        self.sector
    }
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::fs::{Advice, AtFlags, FallocateFlags, StatxFlags};
    use rustix::io::Errno;

    use super::*;

    /// Opens for direct I/O and gives the sector size, or `None` if that is refused.
    pub fn open_direct(
        mut options: OpenOptions,
        path: &Path,
        mode: Mode,
    ) -> io::Result<Option<(fs::File, usize)>> {
        // From libc, because rustix spells O_DSYNC as the dearer O_SYNC.
        let flags = libc::O_DIRECT | if mode == Mode::WriteDurable { libc::O_DSYNC } else { 0 };
        let file = match options.custom_flags(flags).open(path) {
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Ok(None),
            opened => opened?,
        };
        if mode == Mode::WriteDurable {
            // Pages left by an earlier life of the file would be evicted by each write in turn.
            let _ = rustix::fs::fadvise(&file, 0, None, Advice::DontNeed);
        }
        Ok(direct_sector(&file).map(|sector| (file, sector)))
    }

    fn direct_sector(file: &fs::File) -> Option<usize> {
        match rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
            Ok(stat) if stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
                let unit = stat.stx_dio_offset_align.max(stat.stx_dio_mem_align) as usize;
                (1..=PAGE).contains(&unit).then_some(unit.max(SECTOR))
            }
            // Before Linux 6.1, and on some file systems, only a trial tells: a misaligned read
            // fails with EINVAL. An empty file passes any trial, so it gets whole pages.
            _ => {
                let mut memory = vec![0; 2 * PAGE];
                let start = memory.as_ptr().align_offset(PAGE);
                [SECTOR, PAGE].into_iter().find(|&unit| {
                    let read = file.read_at(&mut memory[start..start + unit], 0);
                    read.is_ok_and(|read| read > 0 || unit == PAGE)
                })
            }
        }
    }

    pub fn allocate(file: &fs::File, len: u64) -> io::Result<()> {
        let from = file.metadata()?.len();
        if len <= from {
            return Ok(());
        }
        let reserve = || rustix::fs::fallocate(file, FallocateFlags::empty(), from, len - from);
        match rustix::io::retry_on_intr(reserve) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => Err(io::ErrorKind::Unsupported.into()),
            result => Ok(result?),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    pub fn open_direct(_: OpenOptions, _: &Path, _: Mode) -> io::Result<Option<(fs::File, usize)>> {
        Ok(None)
    }

    pub fn allocate(_: &fs::File, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
