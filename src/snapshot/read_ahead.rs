//! Reading a large snapshot on one thread while another verifies it.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use bytes::{Bytes, BytesMut};

use crate::disk::Handle;
use crate::error::Result;
use crate::format::snapshot::{MAX_PART_LEN, part_len};

const BUFFERS: usize = 4;
const BATCH_LEN: usize = 1 << 20;
/// The most bytes that a part's length takes.
const LENGTH_LEN: usize = 4;

/// Whole parts, each of the length given.
struct Batch {
    bytes: BytesMut,
    lens: Vec<usize>,
}

/// Passes the parts of `file` to `accept`, from the one at `offset` on, until it returns false.
///
/// This only saves time. It ends without a word at anything amiss, and leaves the judging of that
/// place to a plain read. `file` must take unaligned reads.
pub fn for_each_part(
    file: &Handle,
    offset: u64,
    mut accept: impl FnMut(&Bytes) -> Result<bool>,
) -> Result<()> {
    thread::scope(|scope| {
        let ((give_back, empty), (hand_over, full)) = (channel(), channel());
        for _ in 0..BUFFERS {
            let bytes = BytesMut::zeroed(BATCH_LEN + MAX_PART_LEN + LENGTH_LEN);
            _ = give_back.send(Batch { bytes, lens: Vec::new() });
        }
        _ = thread::Builder::new()
            .spawn_scoped(scope, move || read(file, offset, empty, hand_over));
        for Batch { bytes, lens } in full {
            let (bytes, mut start) = (bytes.freeze(), 0);
            for len in &lens {
                if !accept(&bytes.slice(start..start + len))? {
                    return Ok(());
                }
                start += len;
            }
            _ = give_back.send(Batch { bytes: bytes.into(), lens });
        }
        Ok(())
    })
}

/// Each read takes one part and the length of the next, so no byte has to be moved afterwards.
fn read(file: &Handle, mut offset: u64, empty: Receiver<Batch>, full: Sender<Batch>) -> Option<()> {
    let mut length = [0; LENGTH_LEN];
    file.read_at(&mut length, offset).ok()?;
    let mut next_part = |room: &mut [u8]| {
        let len = part_len(&length).ok()??;
        let room = &mut room[..len + LENGTH_LEN];
        (file.read_at(room, offset).ok()? == room.len()).then_some(())?;
        length.copy_from_slice(&room[len..]);
        offset += len as u64;
        Some(len)
    };
    for mut batch in empty {
        let mut filled = 0;
        batch.lens.clear();
        while filled < BATCH_LEN {
            let len = next_part(&mut batch.bytes[filled..])?;
            batch.lens.push(len);
            filled += len;
        }
        full.send(batch).ok()?;
    }
    Some(())
}
