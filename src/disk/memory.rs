//! Bytes in memory, to be read as a file.

use std::io::{self, Read};
use std::sync::Arc;

use crate::fs::File;

#[derive(Debug)]
pub struct MemoryFile(pub Arc<[u8]>);

fn read_only() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl File for MemoryFile {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.get(offset as usize..).unwrap_or_default().read(buf)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.len() as u64)
    }

    fn write_at(&self, _: &[u8], _: u64) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        read_only()
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        read_only()
    }
}
