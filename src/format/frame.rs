//! A frame is one durable write: a header, checksummed blocks, and zeros up to a sector's end.
//!
//! Every checksum is bound to the file's salt and to its own offset, so that neither the bytes of
//! a reused file nor a payload shaped like a frame can pass. The header holds a digest of the
//! blocks' checksums, so that what is left of a torn write cannot complete another one.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::wire::{Reader, checksum};
use super::{Decoded, Malformed, ensure};
use crate::fs::SECTOR;

pub const HEADER_LEN: usize = size_of::<HeaderLayout>();
pub const PREFIX_LEN: usize = size_of::<PrefixLayout>();

/// Every frame begins at a multiple of this. Only those of format 1 may begin within a sector.
pub const ALIGNMENT: usize = 512;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct HeaderLayout {
    salt: U64,
    number: U64,
    len: U32,
    blocks: U32,
    digest: U32,
    checksum: U32,
}

impl HeaderLayout {
    fn checksum(&self, offset: u64) -> u32 {
        checksum(Salt(self.salt.get()).seed(offset), &self.as_bytes()[..HEADER_LEN - 4])
    }
}

#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct PrefixLayout {
    checksum: U32,
    len: U32,
    gap: U16,
}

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
        let mut layout = HeaderLayout {
            salt: salt.0.into(),
            number: self.number.into(),
            len: self.len.into(),
            blocks: self.blocks.into(),
            digest: self.digest.into(),
            checksum: U32::ZERO,
        };
        layout.checksum = layout.checksum(offset).into();
        zerocopy::transmute!(layout)
    }

    pub fn is_end_mark(&self) -> bool {
        self.len == 0
    }

    /// Whether a header, whole or torn, was begun here.
    #[inline]
    pub fn is_begun(salt: Salt, bytes: &[u8]) -> bool {
        bytes.first_chunk() == Some(&salt.0.to_le_bytes())
    }

    pub fn decode(salt: Salt, offset: u64, bytes: &[u8]) -> Decoded<Self> {
        ensure(Self::is_begun(salt, bytes), "a frame is missing")?;
        let (layout, _) = HeaderLayout::ref_from_prefix(bytes).map_err(|_| CUT)?;
        ensure(layout.checksum == layout.checksum(offset), "a frame's header fails its checksum")?;
        let header = FrameHeader {
            number: layout.number.get(),
            len: layout.len.get(),
            blocks: layout.blocks.get(),
            digest: layout.digest.get(),
        };
        let possible = (header.len as usize).is_multiple_of(ALIGNMENT) && header.number < 1 << 63;
        ensure(possible, "a frame's header is impossible")?;
        Ok(header)
    }

    /// The first sound header of a frame in `bytes`, which were read from `offset`, and its offset.
    pub fn find(salt: Salt, offset: u64, bytes: &[u8]) -> Option<(u64, Self)> {
        let first = offset.next_multiple_of(ALIGNMENT as u64);
        let places = bytes.get((first - offset) as usize..)?.chunks(ALIGNMENT);
        (first..).step_by(ALIGNMENT).zip(places).find_map(|(offset, bytes)| {
            let header = Self::decode(salt, offset, bytes).ok()?;
            (!header.is_end_mark()).then_some((offset, header))
        })
    }
}

const CUT: Malformed = Malformed("a frame is cut short");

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
    #[inline]
    pub fn decode(bytes: &[u8]) -> Decoded<Self> {
        let (layout, _) = PrefixLayout::ref_from_prefix(bytes).map_err(|_| CUT)?;
        Ok(Prefix { checksum: layout.checksum.get(), len: layout.len.get(), gap: layout.gap.get() })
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
    let len = u32::try_from(len).expect("the limits bound a block").into();
    zerocopy::transmute!(PrefixLayout { len, ..PrefixLayout::default() })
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
    debug_assert!(frame.len() - used < SECTOR);
    let mut header = FrameHeader { number, len: frame.len() as u32, blocks: 0, digest: 0 };
    let mut digest = crc32fast::Hasher::new();
    let mut start = HEADER_LEN;
    while start < used {
        let gap = (frame.len() - used + HEADER_LEN) as u16;
        let (prefix, _) = PrefixLayout::mut_from_prefix(&mut frame[start..]).expect("it was put");
        let end = start + PREFIX_LEN + prefix.len.get() as usize;
        if end == used {
            prefix.gap = gap.into();
        }
        digest.update(&sign(&mut frame[start..end], salt, offset + start as u64));
        header.blocks += 1;
        start = end;
    }
    header.digest = digest.finalize();
    frame[..HEADER_LEN].copy_from_slice(&header.encode(salt, offset));
}
