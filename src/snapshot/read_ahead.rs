//! Reading a large snapshot's next parts on another thread, while the last ones are verified and used.
//!
//! This only saves time. It ends without a word at anything amiss, and leaves the judging of that
//! place to a plain read.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use bytes::Bytes;

use crate::disk::{BufferPool, Handle};
use crate::format::snapshot::part_len;
use crate::fs::SECTOR;

/// With the sectors at its ends, one read fits a huge page.
const READ_LEN: usize = (2 << 20) - 3 * SECTOR;
/// Each costs memory however short it is, and any zero byte passes for one.
const MOST_PARTS: usize = 4096;

/// Gives whole parts in order, not yet verified.
#[derive(Debug)]
pub struct ReadAhead {
    ready: std::vec::IntoIter<Bytes>,
    running: Option<(Reads, JoinHandle<()>)>,
}

/// A receiver alone would keep a snapshot's reader from being `Sync`.
type Reads = Mutex<Receiver<Vec<Bytes>>>;

impl ReadAhead {
    /// Begins with the part at `offset`. `None` if no thread can be had.
    pub fn start(file: &Arc<Handle>, offset: u64) -> Option<Self> {
        let ((hand_over, reads), theirs) = (sync_channel(0), file.clone());
        let thread = file.spawn("raft-disk-read", move || _ = read(&theirs, offset, &hand_over))?;
        Some(ReadAhead { ready: Default::default(), running: Some((reads.into(), thread)) })
    }
}

impl Iterator for ReadAhead {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        while self.ready.len() == 0 {
            self.ready = self.running.as_mut()?.0.get_mut().ok()?.recv().ok()?.into_iter();
        }
        self.ready.next()
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        if let Some((reads, thread)) = self.running.take() {
            drop(reads);
            _ = thread.join();
        }
    }
}

/// No byte is moved: a part that one read has cut is read again. Parts are mostly equally long, so a
/// read that takes a whole number of them, and the length of the next, seldom cuts much.
fn read(file: &Handle, mut offset: u64, hand_over: &SyncSender<Vec<Bytes>>) -> Option<()> {
    let (buffers, mut next_len) = (BufferPool::default(), 1);
    loop {
        let wanted = (READ_LEN / next_len).clamp(1, MOST_PARTS) * next_len + SECTOR;
        let read = file.read_pooled(offset..offset + wanted as u64, &buffers);
        let mut rest = read.ok().filter(|it| it.len() >= next_len)?;
        let mut parts = Vec::new();
        while let Some(len) = part_len(&rest).ok()? {
            next_len = len;
            if len > rest.len() {
                break;
            }
            parts.push(rest.split_to(len));
            offset += len as u64;
        }
        (!parts.is_empty() || next_len > rest.len()).then_some(())?;
        hand_over.send(parts).ok()?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::{Dir, Name};
    use crate::options::Options;

    /// A receiver's file ends in zeros after a crash, and each of those passes for a part.
    #[test]
    fn zeros_take_little_memory() {
        let dir = Dir::new(&Options::new().file_system, &std::env::temp_dir()).unwrap();
        let file = Handle::over(&dir.with_threads(true), Name::NewState, vec![0; 4 << 20].into());
        let mut ahead = ReadAhead::start(&file.into(), 0).unwrap();
        assert_eq!(ahead.next().unwrap(), [0][..]);
        assert!(size_of_val(ahead.ready.as_slice()) < 1 << 20);
    }
}
