//! A frame is one durable write: a header, checksummed blocks, and zeros up to a sector's end.
//!
//! Every checksum is bound to the file's salt and to its own offset, so that neither the bytes of
//! a reused file nor a payload shaped like a frame can pass. The header holds a digest of the
//! blocks' checksums, so that what is left of a torn write cannot complete another one.

use super::wire::{Reader, checksum};
use super::{Decoded, ensure};
use crate::fs::{PAGE, SECTOR};

pub const HEADER_LEN: usize = 32;
pub const PREFIX_LEN: usize = 10;

/// The random number of one life of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Salt(pub u64);

impl Salt {
    /// Where a checksum starts for something at `offset`.
    pub fn seed(self, offset: u64) -> u32 {
        (self.0 ^ self.0 >> 32 ^ offset) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    pub number: u64,
    /// The whole frame, padding included. Zero makes this an end mark: no frame was written here.
    pub len: u32,
    pub blocks: u32,
    pub digest: u32,
}

impl FrameHeader {
    pub const END: Self = FrameHeader { number: 0, len: 0, blocks: 0, digest: 0 };

    pub fn encode(&self, salt: Salt, offset: u64) -> [u8; HEADER_LEN] {
        let mut out = [0; HEADER_LEN];
        out[0..8].copy_from_slice(&salt.0.to_le_bytes());
        out[8..16].copy_from_slice(&self.number.to_le_bytes());
        out[16..20].copy_from_slice(&self.len.to_le_bytes());
        out[20..24].copy_from_slice(&self.blocks.to_le_bytes());
        out[24..28].copy_from_slice(&self.digest.to_le_bytes());
        let sum = checksum(salt.seed(offset), &out[..28]);
        out[28..].copy_from_slice(&sum.to_le_bytes());
        out
    }

    /// Whether a header, whole or torn, was begun here.
    #[inline]
    pub fn is_begun(salt: Salt, bytes: &[u8]) -> bool {
        bytes.first_chunk() == Some(&salt.0.to_le_bytes())
    }

    pub fn decode(salt: Salt, offset: u64, bytes: &[u8]) -> Decoded<Self> {
        ensure(Self::is_begun(salt, bytes), "a frame is missing")?;
        let mut fields = Reader(&bytes[8..]);
        let header = FrameHeader {
            number: fields.u64()?,
            len: fields.u32()?,
            blocks: fields.u32()?,
            digest: fields.u32()?,
        };
        let sound = fields.u32()? == checksum(salt.seed(offset), &bytes[..28]);
        ensure(sound, "a frame's header fails its checksum")?;
        let possible = (header.len as usize).is_multiple_of(SECTOR) && header.number < 1 << 63;
        ensure(possible, "a frame's header is impossible")?;
        Ok(header)
    }
}

/// What stands before each block's body. The checksum covers the rest of it, and the body.
#[derive(Clone, Copy, Debug)]
pub struct Prefix {
    pub checksum: u32,
    pub len: u32,
    /// The bytes from the body's end to the next block: none within a frame; after its last
    /// block, the padding and the next frame's header. With it a reader can ignore frames.
    pub gap: u16,
}

impl Prefix {
    pub fn decode(bytes: &[u8]) -> Decoded<Self> {
        let mut fields = Reader(bytes);
        Ok(Prefix { checksum: fields.u32()?, len: fields.u32()?, gap: fields.u16()? })
    }

    /// The length of the block, prefix included.
    pub fn block_len(&self) -> u64 {
        PREFIX_LEN as u64 + u64::from(self.len)
    }
}

/// Appends a block whose body `write` appends. [`finish`] or [`sign`] gives it its checksum.
pub fn put_block(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend([0; PREFIX_LEN]);
    write(out);
    let prefix = unsigned_prefix(out.len() - start - PREFIX_LEN);
    out[start..start + PREFIX_LEN].copy_from_slice(&prefix);
}

/// The prefix for a body of `len` bytes, with no checksum yet.
pub fn unsigned_prefix(len: usize) -> [u8; PREFIX_LEN] {
    let mut prefix = [0; PREFIX_LEN];
    prefix[4..8]
        .copy_from_slice(&u32::try_from(len).expect("the limits bound a block").to_le_bytes());
    prefix
}

/// Sets the checksum of one whole block that will stand at `offset`, and returns it.
pub fn sign(block: &mut [u8], salt: Salt, offset: u64) -> [u8; 4] {
    let sum = checksum(salt.seed(offset), &block[4..]).to_le_bytes();
    block[..4].copy_from_slice(&sum);
    sum
}

/// The verified body of the block that `bytes` begins with, which was read from `offset`.
pub fn open_block(bytes: &[u8], salt: Salt, offset: u64) -> Decoded<(Prefix, &[u8])> {
    let prefix = Prefix::decode(bytes)?;
    let block = Reader(bytes).take(prefix.block_len())?;
    ensure(prefix.checksum == checksum(salt.seed(offset), &block[4..]), BAD_BLOCK)?;
    Ok((prefix, &block[PREFIX_LEN..]))
}

pub const BAD_BLOCK: &str = "a block fails its checksum";

/// Completes a frame in place. `frame` is room for the header, blocks up to `used`, then zeros.
pub fn finish(frame: &mut [u8], used: usize, salt: Salt, offset: u64, number: u64) {
    debug_assert!(frame.len() - used < PAGE);
    let mut header = FrameHeader { number, len: frame.len() as u32, blocks: 0, digest: 0 };
    let mut digest = crc32fast::Hasher::new();
    let mut start = HEADER_LEN;
    while start < used {
        let prefix = Prefix::decode(&frame[start..]).expect("`put_block` wrote it");
        let end = start + prefix.block_len() as usize;
        if end == used {
            let gap = (frame.len() - used + HEADER_LEN) as u16;
            frame[start + 8..start + PREFIX_LEN].copy_from_slice(&gap.to_le_bytes());
        }
        digest.update(&sign(&mut frame[start..end], salt, offset + start as u64));
        header.blocks += 1;
        start = end;
    }
    header.digest = digest.finalize();
    frame[..HEADER_LEN].copy_from_slice(&header.encode(salt, offset));
}
