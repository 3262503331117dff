//! Memory that direct I/O accepts.

use std::ops::{Deref, DerefMut, Range};

use bytes::Bytes;

use crate::fs::PAGE;

/// A growable buffer that begins on a page boundary.
#[derive(Debug, Default)]
pub struct AlignedBuf {
    /// The content follows `start` unused bytes.
    memory: Vec<u8>,
    start: usize,
}

impl AlignedBuf {
    pub fn zeroed(len: usize) -> Self {
        let mut memory = vec![0; len + PAGE];
        let start = memory.as_ptr().align_offset(PAGE);
        memory.truncate(start + len);
        AlignedBuf { memory, start }
    }

    pub fn capacity(&self) -> usize {
        self.memory.capacity() - self.start
    }

    /// Lets `write` append at most `room` bytes. It must ignore what the vector holds already.
    pub fn append<T>(&mut self, room: usize, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        if self.len() + room > self.capacity() {
            // The second page is for padding, which would otherwise move everything once more.
            let capacity = (self.len() + room).max(2 * self.capacity()) + 2 * PAGE;
            let mut memory = Vec::<u8>::with_capacity(capacity);
            let start = memory.as_ptr().align_offset(PAGE);
            memory.resize(start, 0);
            memory.extend_from_slice(self);
            *self = AlignedBuf { memory, start };
        }
        let most = self.len() + room;
        let result = write(&mut self.memory);
        assert!(self.len() <= most, "more was appended than announced");
        result
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        self.append(bytes.len(), |memory| memory.extend_from_slice(bytes));
    }

    /// Cuts the content, or extends it with zeros.
    pub fn resize(&mut self, len: usize) {
        let end = self.len();
        self.append(len.saturating_sub(end), |memory| memory.resize(memory.len() - end + len, 0));
    }

    /// Extends the content with zeros to a whole number of sectors.
    pub fn pad(&mut self, sector: usize) {
        self.resize(self.len().next_multiple_of(sector));
    }

    pub fn into_bytes(self, range: Range<usize>) -> Bytes {
        Bytes::from(self.memory).slice(self.start + range.start..self.start + range.end)
    }
}

impl Deref for AlignedBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl DerefMut for AlignedBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}
