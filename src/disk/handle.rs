//! An open file of a store.
//!
//! A sector that stays unreadable reads as zeros here. It then fails whatever checksum covers it,
//! so that every reader treats it like any other damage, and it does no harm where nothing is.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;

use super::failure::{is_unreadable, outlast_shortage};
use super::memory::MemoryFile;
use super::usage::Length;
use super::{AlignedBuf, BufferPool, Dir, FileName, Name, PIECE, SECTOR_LEN, sector_start};
use crate::damage::{Damage, DamageKind};
use crate::error::{Error, Result};
use crate::format::header::{self, Header, Kind};
use crate::format::wire::Sink;
use crate::format::{Decoded, Malformed, VERSION};
use crate::fs::{File, Mode, SECTOR};
use crate::sync::Mutex;

/// A file is read ahead, or written behind, once this much of it has gone by.
pub const WORTH_A_THREAD: u64 = 8 << 20;
/// A read of more than this is first checked against the file's length.
const LONG_READ: u64 = 4 << 20;
/// A sector is unreadable once this many reads of it alone have failed.
const READ_ATTEMPTS: usize = 2;
const UNREADABLE: Malformed = Malformed("a sector is unreadable");

#[derive(Debug)]
pub struct Handle {
    file: Box<dyn File>,
    dir: Dir,
    name: String,
    /// Only a handle that may write has this.
    length: Option<Arc<Length>>,
    /// For a file that is written durably, its [`Metadata::id`](crate::fs::Metadata::id).
    id: Option<u64>,
    /// The offsets of the sectors that were found unreadable.
    unreadable: Mutex<BTreeSet<u64>>,
}

impl Handle {
    pub(super) fn open(dir: &Dir, name: impl FileName, mode: Mode) -> Result<Self> {
        let (own, name) = (name.own(), name.to_string());
        let file = dir.call("open", Some(&name), |dir| dir.open(&name, mode))?;
        let writes = matches!(mode, Mode::Write | Mode::WriteDurable);
        let length = own.filter(|_| writes).map(|name| dir.usage().of(name));
        let found = if mode == Mode::WriteDurable { dir.metadata(&*name)? } else { None };
        let id = found.map(|found| found.id);
        Ok(Handle { file, dir: dir.clone(), name, length, id, unreadable: Mutex::default() })
    }

    /// For reading `bytes` as if they were the file `name`.
    pub fn over(dir: &Dir, name: Name, bytes: Arc<[u8]>) -> Self {
        let (file, dir, name) = (Box::new(MemoryFile(bytes)), dir.clone(), name.to_string());
        Handle { file, dir, name, length: None, id: None, unreadable: Mutex::default() }
    }

    /// Whether the name of a file that is written durably still leads to it.
    pub fn is_in_place(&self) -> Result<bool> {
        Ok(self.dir.metadata(&*self.name)?.is_some_and(|found| Some(found.id) == self.id))
    }

    /// Gives the file another name in its directory, in the place of the file that has it.
    pub fn rename(&mut self, from: Name, to: Name) -> Result<()> {
        self.dir.rename(from, &self.dir, to).map(|()| self.name = to.to_string())
    }

    pub(super) fn dir(&self) -> &Dir {
        &self.dir
    }

    /// Starts a thread that works on this file, unless the store is to have none or none can be had.
    pub fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> Option<JoinHandle<()>> {
        self.dir.admits_thread().then_some(())?;
        thread::Builder::new().name(name.into()).spawn(work).ok()
    }

    pub fn path(&self) -> PathBuf {
        self.dir.path_of(&*self.name)
    }

    /// A call that changes nothing, and so may be made after the store has closed.
    fn look<T>(&self, action: &'static str, result: io::Result<T>) -> Result<T> {
        result.map_err(|cause| Error::io(action, &self.path(), cause))
    }

    fn call<T>(
        &self,
        action: &'static str,
        call: impl FnOnce(&dyn File) -> io::Result<T>,
    ) -> Result<T> {
        self.dir.call(action, Some(&self.name), |_| call(&*self.file))
    }

    /// Whether a read has met an unreadable sector within `range`.
    pub fn is_unreadable(&self, range: Range<u64>) -> bool {
        let sectors = sector_start(range.start)..range.end.max(range.start + 1);
        self.unreadable.lock().range(sectors).next().is_some()
    }

    /// For bytes that are copied with no checksum to show that they were read.
    pub fn ensure_readable(&self, range: Range<u64>) -> Result<()> {
        match self.is_unreadable(range.clone()) {
            true => Err(self.damage_in(range, UNREADABLE).into()),
            false => Ok(()),
        }
    }

    /// The offsets of those that reads have met.
    pub fn unreadable_sectors(&self) -> Vec<u64> {
        self.unreadable.lock().iter().copied().collect()
    }

    /// Describes the bytes in `range`, which are not what they should be.
    pub fn damage_in(&self, range: Range<u64>, Malformed(reason): Malformed) -> Damage {
        let (path, offset) = (self.path(), range.start);
        match self.is_unreadable(range) {
            true => Damage::new(DamageKind::Unreadable, path, offset, UNREADABLE.0),
            false => Damage::at(path, offset, reason),
        }
    }

    pub fn damage(&self, offset: u64, why: Malformed) -> Damage {
        self.damage_in(offset..offset, why)
    }

    pub fn size(&self) -> Result<u64> {
        outlast_shortage(|| self.look("measure", self.file.size()))
    }

    pub fn sync(&self) -> Result<()> {
        self.call("sync", |file| file.sync())
    }

    pub fn truncate(&self, len: u64) -> Result<()> {
        outlast_shortage(|| self.call("truncate", |file| file.truncate(len)))?;
        self.length.iter().for_each(|length| length.set(len));
        Ok(())
    }

    /// Makes sure that overwriting from `offset` on will need no free space, although the file may
    /// share blocks with a copy. What the file holds from `unused` on may be lost.
    ///
    /// On a full disk the system refuses even if nothing is shared, and only writing tells. So this
    /// then overwrites from `unused` on, and returns false: the rest is left to the caller.
    pub fn unshare(&self, offset: u64, unused: u64) -> Result<bool> {
        let size = self.size()?;
        match self.call("reserve space for", |file| file.unshare(offset..size)) {
            Err(Error::NoSpace { .. }) => {
                self.write_zeros(unused..sector_start(size)).map(|()| false)
            }
            // What cannot be copied is only going to be overwritten.
            Err(Error::Io { cause, .. }) if is_unreadable(&cause) => Ok(true),
            result => result.map(|()| true),
        }
    }

    fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        let mut zeros = AlignedBuf::default();
        zeros.resize(range.end.saturating_sub(range.start).min(PIECE) as usize);
        self.in_pieces(range.clone().step_by(PIECE as usize), |offset| {
            self.write_at(&zeros[..(range.end - offset).min(PIECE) as usize], offset)
        })
    }

    /// `buf` and `offset` are aligned.
    pub fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        if let Some(read) = self.try_read(offset, |file| file.read_at(buf, offset))? {
            return Ok(read);
        }
        let len = self.size()?.saturating_sub(offset).min(buf.len() as u64) as usize;
        let mut filled = 0;
        while filled < len {
            let at = offset + filled as u64;
            let end = buf.len().min(filled + SECTOR - (at % SECTOR_LEN) as usize);
            self.read_sector(&mut buf[filled..end], at)?;
            filled = end;
        }
        Ok(len)
    }

    fn read_sector(&self, buf: &mut [u8], offset: u64) -> Result<()> {
        for _ in 0..READ_ATTEMPTS {
            if let Some(read) = self.try_read(offset, |file| file.read_sector(buf, offset))? {
                buf[read..].fill(0);
                return Ok(());
            }
        }
        buf.fill(0);
        self.unreadable.lock().insert(sector_start(offset));
        self.dir.meters().unreadable_sectors.add(1);
        Ok(())
    }

    /// `None` if the device could not read some of it.
    fn try_read(
        &self,
        offset: u64,
        mut read: impl FnMut(&dyn File) -> io::Result<usize>,
    ) -> Result<Option<usize>> {
        match outlast_shortage(|| self.look("read", read(&*self.file))) {
            Err(Error::Io { cause, .. }) if is_unreadable(&cause) => Ok(None),
            read => read.map(Some).map_err(|error| error.at(offset)),
        }
    }

    /// `buf` and `offset` are aligned. Repeating it after a shortage is safe, unlike repeating a
    /// sync, because all the bytes are written again.
    pub fn write_at(&self, buf: &[u8], offset: u64) -> Result<()> {
        self.dir.meters().bytes_written.add(buf.len() as u64);
        let write = || self.call("write", |file| file.write_at(buf, offset));
        self.dir
            .with_space(buf.len() as u64, || outlast_shortage(write))
            .map_err(|error| error.at(offset))?;
        self.length.iter().for_each(|length| length.reach(offset + buf.len() as u64));
        Ok(())
    }

    pub fn is_cached(&self, offset: u64) -> bool {
        self.file.is_cached(offset)
    }

    /// As much of any range as the file has.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        // A forged length must not become an allocation.
        let is_long = range.end - range.start > LONG_READ;
        let end = if is_long { range.end.min(self.size()?.max(range.start)) } else { range.end };
        let start = sector_start(range.start);
        let mut buf = AlignedBuf::zeroed((end.next_multiple_of(SECTOR_LEN) - start) as usize);
        let filled = if buf.is_empty() { 0 } else { self.read_at(&mut buf, start)? };
        let within = |offset: u64| filled.min((offset - start) as usize);
        Ok(buf.into_bytes(within(range.start)..within(end)))
    }

    /// The same into a buffer of `pool`, for a range of a bounded length.
    pub fn read_pooled(&self, range: Range<u64>, pool: &BufferPool) -> Result<Bytes> {
        let start = sector_start(range.start);
        let mut buf = pool.take((range.end.next_multiple_of(SECTOR_LEN) - start) as usize);
        let filled = self.read_at(&mut buf, start)?;
        let within = |offset: u64| filled.min((offset - start) as usize);
        Ok(pool.lend(buf).slice(within(range.start)..within(range.end)))
    }

    /// Writes `bytes` at a sector's start, and zeros to their last sector's end.
    pub fn write(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let mut buf = AlignedBuf::default();
        buf.put(bytes);
        buf.pad();
        self.write_at(&buf, offset)
    }

    /// Extends the file from `range.start` to `range.end`, both on sector boundaries. Writing zeros
    /// costs now and makes later writes cheaper; otherwise the blocks are only reserved.
    pub fn grow(&self, range: Range<u64>, write_zeros: bool) -> Result<()> {
        let size = self.size()?;
        let zero = || self.write_zeros(range.clone());
        let result = match (!write_zeros).then(|| self.call("extend", |it| it.allocate(range.end)))
        {
            None => zero(),
            Some(Err(error)) if error.is_io(ErrorKind::Unsupported) => zero(),
            Some(result) => result,
        };
        match result {
            Ok(()) => self.length.iter().for_each(|length| length.reach(range.end)),
            // Half an extension would keep the last free blocks from whoever needs them.
            Err(Error::NoSpace { .. }) => _ = self.truncate(size),
            Err(_) => {}
        }
        result
    }

    /// Claims room for an empty file to grow to `len`, where the system can. Otherwise it only sees
    /// that the room is there.
    pub fn reserve(&self, len: u64) -> Result<()> {
        // Asking for more than there is would first take all that others have left.
        self.dir.check_room(&*self.name, len)?;
        match self.call("reserve space for", |file| file.allocate(len)) {
            Err(error) if error.is_io(ErrorKind::Unsupported) => Ok(()),
            result => result.map(|()| self.length.iter().for_each(|length| length.reach(len))),
        }
    }

    /// The file's header. One of an unknown version is an error; a damaged one, a finding.
    pub fn header(&self, kind: Kind) -> Result<Decoded<Header>> {
        match Header::decode(kind, &self.read(0..header::LEN as u64)?) {
            Ok(Header { version, .. }) if !(1..=VERSION).contains(&version) => {
                Err(Error::UnknownVersion { path: self.path(), version })
            }
            decoded => Ok(decoded),
        }
    }
}
