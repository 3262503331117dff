//! Encoding parts straight into the buffer that a snapshot file is written from.

use crate::disk::AlignedBuf;
use crate::format::snapshot::Output;

impl Output for AlignedBuf {
    fn grow_by(&mut self, len: usize) -> &mut [u8] {
        let start = self.len();
        self.resize(start + len);
        &mut self[start..]
    }
}
