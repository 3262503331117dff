//! An open file of a simulated process.

use std::io;
use std::ops::Range;
use std::sync::MutexGuard;

use super::content::pages;
use super::disk::WHOLE_FILE;
use super::fault::{Failure, Op};
use super::machine::{Machine, Mishap};
use super::names::FileId;
use super::process::SimProcess;
use super::{PAGE, errno};
use crate::fs::{File, Mode};

#[derive(Debug)]
pub struct SimFile {
    process: SimProcess,
    id: FileId,
    mode: Mode,
    direct: bool,
    sector: usize,
}

impl SimFile {
    pub fn open(process: SimProcess, machine: &mut Machine, id: FileId, mode: Mode) -> Self {
        let Machine { disk, stats, .. } = machine;
        disk.open(id);
        stats.open_handles += 1;
        stats.peak_open_handles = stats.peak_open_handles.max(stats.open_handles);
        let direct = disk.grants_direct_io && mode != Mode::Read;
        if mode != Mode::Read && disk.content(id).has_stale_pages() {
            disk.content_mut(id).drop_stale_pages();
        }
        Self { process, id, mode, direct, sector: disk.sector }
    }

    /// Begins a call that may have an effect even though it fails.
    fn attempt(&self, op: Op) -> io::Result<(MutexGuard<'_, Machine>, Result<(), Mishap>)> {
        let name = self.process.machine()?.disk.name_of(self.id);
        let mut machine = self.process.announce(op, &name)?;
        let outcome = machine.admit(op, &[&name]);
        Ok((machine, outcome))
    }

    /// Begins a call that either happens whole or not at all.
    fn begin(&self, op: Op) -> io::Result<MutexGuard<'_, Machine>> {
        let (machine, outcome) = self.attempt(op)?;
        outcome?;
        Ok(machine)
    }

    fn check_writable(&self) -> io::Result<()> {
        match self.mode {
            Mode::Write | Mode::WriteDurable => Ok(()),
            Mode::Read | Mode::ReadDirect => Err(errno::PermissionDenied.into()),
        }
    }

    fn check_alignment(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        let (len, address, sector) = (buf.len(), buf.as_ptr().addr(), self.sector);
        let aligned = (offset | len as u64 | address as u64).is_multiple_of(sector as u64);
        if aligned || !self.direct || buf.is_empty() {
            return Ok(());
        }
        let message = format!(
            "direct I/O of {len} bytes at offset {offset}, with the buffer at {address:#x}, \
             is not aligned to {sector} bytes"
        );
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }

    /// Returns the whole sectors that the write touched.
    fn write(&self, buf: &[u8], offset: u64) -> io::Result<Range<u64>> {
        let (mut machine, outcome) = self.attempt(Op::Write)?;
        self.check_writable()?;
        self.check_alignment(buf, offset)?;
        machine.disk.check_unsharing(self.id, offset..offset.saturating_add(buf.len() as u64))?;
        let wanted = match outcome {
            Ok(()) => buf.len(),
            Err(Mishap::Crash) if machine.rng.bool() => 0,
            Err(Mishap::Crash | Mishap::Fault(Failure::ShortWrite)) => {
                let unit = if self.direct { self.sector } else { 1 };
                machine.rng.usize(..buf.len().max(1)) / unit * unit
            }
            Err(Mishap::Fault(_)) => 0,
        };
        let room = machine.disk.room(self.id).map_or(u64::MAX, |end| end.saturating_sub(offset));
        let len = room.min(wanted as u64);
        let sectors = machine.disk.write(self.id, &buf[..len as usize], offset)?;
        machine.stats.bytes_written += len;
        outcome?;
        if len < buf.len() as u64 { Err(errno::StorageFull.into()) } else { Ok(sectors) }
    }

    fn sync_sectors(&self, sectors: Range<u64>) -> io::Result<()> {
        let (mut machine, outcome) = self.attempt(Op::Sync)?;
        let content = machine.disk.content_mut(self.id);
        match outcome {
            Ok(()) => content.sync(&sectors),
            Err(Mishap::Fault(Failure::SyncLosesPages | Failure::OutOfMemory)) => {
                content.abandon(&sectors, false);
            }
            Err(Mishap::Fault(Failure::SyncKeepsPagesClean)) => content.abandon(&sectors, true),
            Err(_) => {}
        }
        outcome?;
        machine.stats.syncs += 1;
        Ok(())
    }

    fn resize(&self, machine: &mut Machine, len: u64) -> io::Result<()> {
        self.check_writable()?;
        if machine.disk.room(self.id).is_some_and(|room| len > room) {
            return Err(errno::StorageFull.into());
        }
        machine.disk.set_len(self.id, len)
    }

    /// Fails if anything is unreadable in the pieces of `unit` bytes that it touches.
    fn read(&self, buf: &mut [u8], offset: u64, unit: u64) -> io::Result<usize> {
        let mut machine = self.begin(Op::Read)?;
        self.check_alignment(buf, offset)?;
        let content = machine.disk.content(self.id);
        let end = offset.saturating_add(buf.len() as u64).saturating_add(unit - 1);
        if content.unreadable.range(offset / unit * unit..end / unit * unit).next().is_some() {
            return Err(errno::device_failed());
        }
        let read = content.read(buf, offset, self.direct);
        machine.stats.bytes_read += read as u64;
        Ok(read)
    }
}

impl File for SimFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        // Linux reads into its cache in pieces of many pages.
        self.read(buf, offset, if self.direct { PAGE as u64 } else { 16 * PAGE as u64 })
    }

    fn read_sector(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        self.read(buf, offset, PAGE as u64)
    }

    /// Every other MiB, so that long reads go both ways.
    fn is_cached(&self, offset: u64) -> bool {
        offset >> 20 & 1 == 1
    }

    fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<()> {
        let sectors = self.write(buf, offset)?;
        if self.mode == Mode::WriteDurable { self.sync_sectors(sectors) } else { Ok(()) }
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_sectors(WHOLE_FILE)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.begin(Op::Size)?.disk.content(self.id).len())
    }

    fn truncate(&self, len: u64) -> io::Result<()> {
        self.resize(&mut *self.begin(Op::Truncate)?, len)
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        let mut machine = self.begin(Op::Allocate)?;
        if !machine.disk.grants_allocate {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let len = len.max(machine.disk.content(self.id).len());
        self.resize(&mut machine, len)
    }

    fn unshare(&self, range: Range<u64>) -> io::Result<()> {
        let machine = self.process.machine()?;
        if machine.disk.free_bytes() < range.end.saturating_sub(range.start) {
            // As XFS does, whether or not anything is shared.
            return Err(errno::StorageFull.into());
        } else if machine.disk.content(self.id).shared.is_empty() {
            // No operation at all, and so no point for a crash.
            return Ok(());
        }
        drop(machine);
        let disk = &mut self.begin(Op::Unshare)?.disk;
        disk.content_mut(self.id).shared.retain(|page| !pages(range.clone()).contains(page));
        Ok(())
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        if let Ok(mut machine) = self.process.machine() {
            machine.disk.close(self.id);
            machine.stats.open_handles -= 1;
        }
    }
}
