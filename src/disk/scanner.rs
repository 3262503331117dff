//! Reading the frames of a segment or a state file, however large, with every checksum verified.

use std::ops::Range;

use super::{Handle, Window};
use crate::error::Result;
use crate::format::Malformed;
use crate::format::frame::{BAD_BLOCK, FrameHeader, HEADER_LEN, PREFIX_LEN, Prefix, Salt};
use crate::format::header::FIRST_FRAME;
use crate::format::wire::checksum;
use crate::fs::{PAGE, SECTOR};

/// How much of a block's body [`Scanner::next`] is sure to show.
const SHOWN: usize = 128;

/// What stands where a frame might.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Frame {
        number: u64,
    },
    /// A mark that says no frame was written here.
    EndMark,
    /// The beginning of a frame that is not whole.
    Broken(Malformed),
    /// Nothing of this file's present life.
    Nothing,
}

#[derive(Debug)]
pub struct Scanner {
    window: Window,
    salt: Salt,
    /// Where the next frame would begin.
    pub offset: u64,
}

impl Scanner {
    pub fn new(file: Handle, salt: Salt) -> Self {
        Scanner { window: Window::new(file), salt, offset: FIRST_FRAME }
    }

    pub fn file(&self) -> &Handle {
        &self.window.file
    }

    /// Passes the next frame if it is whole. `visit` sees where each block is and how its body
    /// begins, before anything is verified: what it learns counts only if a frame is found.
    pub fn next(&mut self, mut visit: impl FnMut(Range<u64>, &[u8])) -> Result<Found> {
        let bytes = self.window.get(self.offset, HEADER_LEN)?;
        let header = match FrameHeader::decode(self.salt, self.offset, bytes) {
            Ok(FrameHeader { len: 0, .. }) => return Ok(Found::EndMark),
            Ok(header) => header,
            Err(why) if FrameHeader::is_begun(self.salt, bytes) => return Ok(Found::Broken(why)),
            Err(_) => return Ok(Found::Nothing),
        };
        let broken = |why| Ok(Found::Broken(Malformed(why)));
        let end = self.offset + u64::from(header.len);
        let (mut start, mut digest) = (self.offset + HEADER_LEN as u64, crc32fast::Hasher::new());
        for _ in 0..header.blocks {
            let bytes = self.window.get(start, PREFIX_LEN + SHOWN)?;
            let Ok(prefix) = Prefix::decode(bytes) else { return broken("a frame is cut short") };
            let block = start..start + prefix.block_len();
            if block.end > end.min(u32::MAX.into()) {
                return broken("a block is longer than its frame");
            }
            visit(block.clone(), &bytes[PREFIX_LEN..bytes.len().min(prefix.block_len() as usize)]);
            if self.checksum(block.clone())? != Some(prefix.checksum) {
                return broken(BAD_BLOCK);
            }
            digest.update(&prefix.checksum.to_le_bytes());
            start = block.end;
        }
        if digest.finalize() != header.digest {
            return broken("a frame's blocks are from different writes");
        }
        if header.blocks == 0 || end - start >= PAGE as u64 {
            return broken("a frame is longer than its blocks");
        }
        self.offset = end;
        Ok(Found::Frame { number: header.number })
    }

    /// `None` if the file ends within the block.
    fn checksum(&mut self, block: Range<u64>) -> Result<Option<u32>> {
        let (mut sum, mut offset) = (self.salt.seed(block.start), block.start + 4);
        while offset < block.end {
            let bytes = self.window.get(offset, 1)?;
            if bytes.is_empty() {
                return Ok(None);
            }
            let piece = &bytes[..(block.end - offset).min(bytes.len() as u64) as usize];
            sum = checksum(sum, piece);
            offset += piece.len() as u64;
        }
        Ok(Some(sum))
    }

    /// Moves to the next sound frame header after this place and gives its number. A write begins
    /// only once the one before it is durable, so any such header vouches for all before it.
    pub fn skip_to_later_frame(&mut self) -> Result<Option<u64>> {
        let mut offset = self.offset + SECTOR as u64;
        loop {
            let bytes = self.window.get(offset, HEADER_LEN)?;
            if bytes.len() < HEADER_LEN {
                return Ok(None);
            }
            for sector in bytes.chunks(SECTOR) {
                if let Ok(FrameHeader { number, len: 1.., .. }) =
                    FrameHeader::decode(self.salt, offset, sector)
                {
                    self.offset = offset;
                    return Ok(Some(number));
                }
                offset += SECTOR as u64;
            }
        }
    }

    /// The body of a block that `next` has verified.
    pub fn body(&mut self, block: Range<u64>) -> Result<&[u8]> {
        let len = (block.end - block.start) as usize - PREFIX_LEN;
        let bytes = self.window.get(block.start + PREFIX_LEN as u64, len)?;
        Ok(&bytes[..len.min(bytes.len())])
    }
}
