//! Buffers for long reads. Fresh memory costs more to touch than the read that fills it.

use std::sync::Arc;

use bytes::Bytes;

use super::AlignedBuf;
use crate::sync::Mutex;

/// It holds as many as were once in use together.
#[derive(Clone, Debug, Default)]
pub struct BufferPool(Arc<Mutex<Vec<AlignedBuf>>>);

impl BufferPool {
    /// One of `len` bytes, which may be left from an earlier use.
    pub fn take(&self, len: usize) -> AlignedBuf {
        let mut buf = self.0.lock().pop().unwrap_or_default();
        buf.resize(len);
        buf
    }

    /// The buffer comes back once no part of these bytes is held any more.
    pub fn lend(&self, buf: AlignedBuf) -> Bytes {
        Bytes::from_owner(Lent(buf, self.clone()))
    }

    /// Frees those that are not in use.
    pub fn clear(&self) {
        drop(std::mem::take(&mut *self.0.lock()));
    }
}

struct Lent(AlignedBuf, BufferPool);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.0.lock().push(std::mem::take(&mut self.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_once_no_part_of_it_is_held() {
        let pool = BufferPool::default();
        let mut buf = pool.take(100);
        buf.fill(7);
        let part = pool.lend(buf).slice(..1);
        assert_eq!(pool.take(100)[0], 0);
        drop(part);
        assert_eq!(pool.take(100)[0], 7);
    }
}
