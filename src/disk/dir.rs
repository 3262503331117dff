//! A store's directory and its open files.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use super::{AlignedBuf, Name};
use crate::error::{Damage, Error, Result};
use crate::format::header::{self, Header, Kind};
use crate::format::wire::Sink;
use crate::format::{Decoded, Malformed, VERSION};
use crate::fs::{Access, File, FileSystem, Lock, Mode, PAGE};
use crate::stats::Meters;

/// Long reads and writes go in pieces of this size.
const PIECE: u64 = 1 << 20;

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::NoSpace { path: path.into() },
        _ => Error::Io { action, path: path.into(), cause },
    }
}

fn failed_at(action: &'static str, path: &Path, offset: u64) -> impl FnOnce(io::Error) -> Error {
    move |cause| {
        failed(action, path)(io::Error::new(cause.kind(), format!("at offset {offset}: {cause}")))
    }
}

impl Error {
    pub(crate) fn is_io(&self, kind: ErrorKind) -> bool {
        matches!(self, Error::Io { cause, .. } if cause.kind() == kind)
    }
}

#[derive(Clone, Debug)]
pub struct Dir {
    fs: Arc<dyn FileSystem>,
    /// Absolute, so that the process may change its working directory.
    path: Arc<Path>,
    pub meters: Arc<Meters>,
}

impl Dir {
    pub fn new(fs: Arc<dyn FileSystem>, path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(failed("resolve", path))?;
        let meters = Arc::new(Meters::new(&path.to_string_lossy()));
        Ok(Dir { fs, path: path.into(), meters })
    }

    /// Another directory on the same [`FileSystem`].
    pub fn other(&self, path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(failed("resolve", path))?;
        Ok(Dir { path: path.into(), ..self.clone() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn path_of(&self, name: Name) -> PathBuf {
        self.path.join(name.to_string())
    }

    pub fn random(&self) -> u64 {
        self.fs.random()
    }

    /// Creates the directory and any missing parent, durably.
    pub fn establish(&self) -> Result<()> {
        let levels: Vec<&Path> = self.path.ancestors().collect();
        for pair in levels.windows(2).rev() {
            let (dir, parent) = (pair[0], pair[1]);
            match self.fs.create_dir(dir) {
                Ok(()) => self.fs.sync_dir(parent).map_err(failed("sync", parent))?,
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(failed("create", dir)(error));
                }
                // An earlier attempt may have died before this sync. A parent that cannot be
                // synced at all was not written by one.
                Err(_) => match self.fs.sync_dir(parent).map_err(|error| (error.kind(), error)) {
                    Ok(())
                    | Err((
                        ErrorKind::PermissionDenied
                        | ErrorKind::ReadOnlyFilesystem
                        | ErrorKind::InvalidInput,
                        _,
                    )) => {}
                    Err((_, error)) => return Err(failed("sync", parent)(error)),
                },
            }
        }
        Ok(())
    }

    pub fn lock(&self, access: Access) -> Result<Lock> {
        self.fs.lock(&self.path, access).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => Error::Locked { path: self.path().into() },
            _ => self.unusable("lock", error),
        })
    }

    /// The store's own names, sorted, and all others.
    pub fn list(&self) -> Result<(Vec<Name>, Vec<OsString>)> {
        let mut others = self.fs.list(&self.path).map_err(|error| self.unusable("list", error))?;
        let mut names = Vec::new();
        others.retain(|text| Name::parse(text).map(|name| names.push(name)).is_none());
        names.sort();
        Ok((names, others))
    }

    /// Checks that a new store may be made here. What a fresh mount point holds, hidden files and
    /// the remains of an unfinished creation do not count.
    pub fn check_empty(&self) -> Result<()> {
        let (names, others) = self.list()?;
        if names.iter().any(|&name| name != Name::NewState) {
            return Err(Error::StoreExists { path: self.path().into() });
        }
        let is_hidden = |name: &OsString| name.as_encoded_bytes().starts_with(b".");
        match others.iter().filter(|&name| name != "lost+found" && !is_hidden(name)).min() {
            Some(name) => Err(Error::NotEmpty { path: self.path().join(name) }),
            None => Ok(()),
        }
    }

    fn unusable(&self, action: &'static str, error: io::Error) -> Error {
        let is_ours = self.path.file_name().and_then(Name::parse).is_some();
        let reason = match error.kind() {
            ErrorKind::NotFound => "the directory does not exist",
            ErrorKind::NotADirectory if is_ours => "this is one of its files; give the directory",
            ErrorKind::NotADirectory => "this is not a directory",
            _ => return failed(action, &self.path)(error),
        };
        Error::NoStore { path: self.path().into(), reason }
    }

    pub fn create(&self, name: Name, mode: Mode) -> Result<Handle> {
        let path = self.path_of(name);
        self.fs.create(&path).map_err(failed("create", &path))?;
        self.open(name, mode)
    }

    pub fn open(&self, name: Name, mode: Mode) -> Result<Handle> {
        let path = self.path_of(name);
        let file = self.fs.open(&path, mode).map_err(failed("open", &path))?;
        Ok(Handle { file, path, meters: self.meters.clone() })
    }

    /// Opens a file that the state file says is there.
    pub fn open_required(&self, name: Name, mode: Mode) -> Result<Handle> {
        self.open(name, mode).map_err(|error| match error.is_io(ErrorKind::NotFound) {
            true => Damage::at(self.path_of(name), 0, "the file is missing").into(),
            false => error,
        })
    }

    pub fn rename(&self, from: Name, to_dir: &Dir, to: Name) -> Result<()> {
        let from = self.path_of(from);
        self.fs.rename(&from, &to_dir.path_of(to)).map_err(failed("rename", &from))
    }

    /// Removes a file if it is there.
    pub fn remove(&self, name: Name) -> Result<()> {
        let path = self.path_of(name);
        match self.fs.remove(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.map_err(failed("remove", &path)),
        }
    }

    pub fn sync(&self) -> Result<()> {
        self.fs.sync_dir(&self.path).map_err(failed("sync", &self.path))
    }
}

#[derive(Debug)]
pub struct Handle {
    file: Box<dyn File>,
    path: PathBuf,
    meters: Arc<Meters>,
}

impl Handle {
    pub fn damage(&self, offset: u64, Malformed(reason): Malformed) -> Damage {
        Damage::at(&self.path, offset, reason)
    }

    pub fn sector(&self) -> usize {
        self.file.sector()
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(failed("measure", &self.path))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(failed("sync", &self.path))
    }

    pub fn truncate(&self, len: u64) -> Result<()> {
        self.file.truncate(len).map_err(failed("truncate", &self.path))
    }

    /// `buf` and `offset` are aligned.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        self.file.read_at(buf, offset).map_err(failed_at("read", &self.path, offset))
    }

    /// `buf` and `offset` are aligned.
    pub fn write_at(&self, buf: &[u8], offset: u64) -> Result<()> {
        self.meters.bytes_written.add(buf.len() as u64);
        self.file.write_at(buf, offset).map_err(failed_at("write", &self.path, offset))
    }

    /// As much of any range as the file has.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        // A forged length must not become an allocation.
        let is_long = range.end - range.start > 4 * PIECE;
        let end = if is_long { range.end.min(self.size()?.max(range.start)) } else { range.end };
        let (start, buf, filled) = self.read_sectors(range.start..end)?;
        let within = |offset: u64| filled.min((offset - start) as usize);
        Ok(buf.into_bytes(within(range.start)..within(end)))
    }

    /// The sectors around `range`: their offset, their bytes, and how many of those the file had.
    fn read_sectors(&self, range: Range<u64>) -> Result<(u64, AlignedBuf, usize)> {
        let sector = self.sector() as u64;
        let start = range.start / sector * sector;
        let mut buf = AlignedBuf::zeroed((range.end.next_multiple_of(sector) - start) as usize);
        let filled = if buf.is_empty() { 0 } else { self.read_at(&mut buf, start)? };
        Ok((start, buf, filled))
    }

    /// Writes `bytes` at any offset, and zeros to their last sector's end.
    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let (start, mut buf, _) = self.read_sectors(offset..offset)?;
        buf.resize((offset - start) as usize);
        buf.put(bytes);
        buf.pad(self.sector());
        self.write_at(&buf, start)
    }

    /// Writes a range again, unchanged. After a failed sync the system may serve bytes that never
    /// reached the disk, and no later sync writes them.
    pub fn rewrite(&self, range: Range<u64>) -> Result<()> {
        for offset in range.clone().step_by(PIECE as usize) {
            let (start, buf, _) = self.read_sectors(offset..range.end.min(offset + PIECE))?;
            self.write_at(&buf, start)?;
        }
        Ok(())
    }

    /// Extends the file from `range.start` to `range.end`, both on page boundaries. Writing zeros
    /// costs now and makes later writes cheaper; otherwise the blocks are only reserved.
    pub fn grow(&self, range: Range<u64>, write_zeros: bool) -> Result<()> {
        let size = self.size()?;
        let zero = || {
            let mut zeros = AlignedBuf::default();
            zeros.resize((range.end - range.start).min(PIECE) as usize);
            range.clone().step_by(PIECE as usize).try_for_each(|offset| {
                self.write_at(&zeros[..(range.end - offset).min(PIECE) as usize], offset)
            })
        };
        debug_assert!(range.start.is_multiple_of(PAGE as u64));
        let result = match (!write_zeros).then(|| self.file.allocate(range.end)) {
            None => zero(),
            Some(Err(error)) if error.kind() == ErrorKind::Unsupported => zero(),
            Some(result) => result.map_err(failed("extend", &self.path)),
        };
        if let Err(Error::NoSpace { .. }) = result {
            // Half an extension would keep the last free blocks from whoever needs them.
            let _ = self.truncate(size);
        }
        result
    }

    /// The file's header. One of an unknown version is an error; a damaged one, a finding.
    pub fn header(&self, kind: Kind) -> Result<Decoded<Header>> {
        match Header::decode(kind, &self.read(0..header::LEN as u64)?) {
            Ok(Header { version, .. }) if version != VERSION => {
                Err(Error::UnknownVersion { path: self.path.clone(), version })
            }
            decoded => Ok(decoded),
        }
    }
}
