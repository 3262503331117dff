//! Restoring from a snapshot.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use raft::eraftpb::ConfState;

use super::FileReader;
use crate::disk::{Dir, Name};
use crate::error::{Error, Result};
use crate::format::record::SnapshotInfo;
use crate::format::wire::{MAX_VARINT, Reader};
use crate::limits;

/// The bytes that a state machine wrote into a snapshot, in a few chunks of memory.
///
/// Each chunk is verified before any of it is given out, and the end of the bytes is reported only
/// after the trailer has vouched for all of them. The snapshot stays on disk while this exists.
#[derive(Debug)]
pub struct SnapshotReader {
    file: FileReader,
    unread: Bytes,
    _pin: Arc<Name>,
}

impl SnapshotReader {
    pub(crate) fn open(dir: &Dir, name: Arc<Name>, info: &SnapshotInfo) -> Result<Self> {
        let file = FileReader::open_published(dir, *name, info)?;
        Ok(SnapshotReader { file, unread: Bytes::new(), _pin: name })
    }

    /// The index of the last entry that the state includes.
    pub fn index(&self) -> u64 {
        self.file.header.index
    }

    /// The term of that entry.
    pub fn term(&self) -> u64 {
        self.file.header.term
    }

    /// The membership at that entry.
    pub fn membership(&self) -> ConfState {
        (&self.file.header.membership).into()
    }

    /// The next record that [`write_record`](crate::SnapshotWriter::write_record) wrote, or `None`
    /// after the last.
    pub fn read_record(&mut self) -> Result<Option<Vec<u8>>> {
        const NO_RECORD: Error = Error::Invalid {
            what: "record",
            reason: "the snapshot was not written as records here",
        };
        let (mut prefix, mut filled) = ([0; MAX_VARINT], 0);
        while filled == 0 || (prefix[filled - 1] >= 0x80 && filled < MAX_VARINT) {
            match self.read(&mut prefix[filled..=filled])? {
                0 if filled == 0 => return Ok(None),
                0 => return Err(NO_RECORD),
                _ => filled += 1,
            }
        }
        let len = Reader(&prefix).varint().map_err(|_| NO_RECORD)?;
        limits::check("a snapshot record's size", len, limits::SNAPSHOT_RECORD_BYTES)?;
        let mut record = Vec::with_capacity(len.min(limits::SNAPSHOT_CHUNK_BYTES) as usize);
        self.by_ref().take(len).read_to_end(&mut record)?;
        if record.len() as u64 == len { Ok(Some(record)) } else { Err(NO_RECORD) }
    }
}

impl BufRead for SnapshotReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() {
            // Even an empty slice would keep its buffer from being used again.
            self.unread = Bytes::new();
            let Some(chunk) = self.file.next_chunk()? else { break };
            self.unread = chunk;
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, amount: usize) {
        self.unread.advance(amount.min(self.unread.len()));
    }
}

impl Read for SnapshotReader {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buf)?;
        self.consume(len);
        Ok(len)
    }
}
