//! The limit of any store that flushes once a call. It keeps no index and cannot be read.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;

use anyhow::Result;
use memmap2::MmapMut;
use raft_disk::fs::SECTOR;

use super::{Contender, FIRST_INDEX, Save};
use crate::process::MIB;

/// The file is a ring of this size.
const RING_BYTES: u64 = 128 * MIB;
const LARGEST_WRITE: usize = 4 << 20;
const HUGE_PAGE: usize = 2 << 20;

pub struct Device {
    file: File,
    /// A buffer, and where the next write goes.
    next: Mutex<(MmapMut, u64)>,
}

fn aligned(buffer: &mut [u8]) -> &mut [u8] {
    let start = buffer.as_ptr().align_offset(HUGE_PAGE);
    &mut buffer[start..start + LARGEST_WRITE]
}

impl Device {
    pub fn create(dir: &Path, huge_pages: bool) -> Result<Self> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true);
        let mut open = |flags| options.custom_flags(libc::O_DSYNC | flags).open(dir.join("ring"));
        let file = open(libc::O_DIRECT).or_else(|_| open(0))?;
        let mut buffer = MmapMut::map_anon(LARGEST_WRITE + HUGE_PAGE)?;
        if huge_pages {
            buffer.advise(memmap2::Advice::HugePage)?;
        }
        buffer.fill(1);
        for offset in (0..RING_BYTES).step_by(LARGEST_WRITE) {
            file.write_all_at(aligned(&mut buffer), offset)?;
        }
        Ok(Device { file, next: Mutex::new((buffer, 0)) })
    }
}

impl Contender for Device {
    fn save(&self, saves: &[Save]) -> Result<()> {
        let (buffer, offset) = &mut *self.next.lock().unwrap();
        let (buffer, mut len) = (aligned(buffer), 4);
        for entry in saves.iter().flat_map(|save| &save.entries) {
            buffer[len..len + entry.data.len()].copy_from_slice(&entry.data);
            len += entry.data.len();
        }
        let checksum = crc32fast::hash(&buffer[4..len]);
        buffer[..4].copy_from_slice(&checksum.to_le_bytes());
        let len = len.next_multiple_of(SECTOR);
        let start = if *offset + len as u64 > RING_BYTES { 0 } else { *offset };
        *offset = start + len as u64;
        Ok(self.file.write_all_at(&buffer[..len], start)?)
    }

    fn compact(&self, _cuts: &[(usize, u64)]) -> Result<()> {
        Ok(())
    }

    fn next_index(&self, _group: usize) -> u64 {
        FIRST_INDEX
    }
}
