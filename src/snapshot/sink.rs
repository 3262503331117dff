//! Where a snapshot's stream is written.

use std::sync::Arc;

use crate::disk::Appender;
use crate::error::Result;
use crate::format::snapshot::Output;

#[derive(Debug)]
pub enum Sink {
    File(Appender),
    /// It is to be embedded in the state file.
    Memory(Vec<u8>),
}

impl Sink {
    pub fn append(&mut self, encode: impl FnOnce(&mut dyn Output)) -> Result<()> {
        match self {
            Sink::File(file) => return file.append(|out| encode(out)),
            Sink::Memory(bytes) => encode(bytes),
        }
        Ok(())
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.append(|out| out.grow_by(bytes.len()).copy_from_slice(bytes))
    }

    /// Makes a file durable, or gives the bytes to embed.
    pub fn finish(self) -> Result<Option<Arc<[u8]>>> {
        match self {
            Sink::File(file) => file.finish().map(|()| None),
            Sink::Memory(bytes) => Ok(Some(bytes.into())),
        }
    }
}
