//! Integers, checksums and compression, as all formats use them.

use super::{Decoded, Malformed, ensure};
use crate::limits;

/// The most bytes that a varint takes.
pub const MAX_VARINT: usize = 10;

/// Where encodings go, so that they can go straight into memory that is fit for writing.
pub trait Sink {
    fn put(&mut self, bytes: &[u8]);
}

impl Sink for Vec<u8> {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

/// Room that is known to be enough. It gets shorter by what is put.
impl Sink for &mut [u8] {
    #[inline]
    fn put(&mut self, bytes: &[u8]) {
        self.split_off_mut(..bytes.len()).expect("there is room").copy_from_slice(bytes);
    }
}

#[inline]
pub fn put_varint(out: &mut impl Sink, mut value: u64) {
    while value >= 0x80 {
        out.put(&[value as u8 | 0x80]);
        value >>= 7;
    }
    out.put(&[value as u8]);
}

#[inline]
pub fn put_varints(out: &mut impl Sink, values: impl IntoIterator<Item = u64>) {
    values.into_iter().for_each(|value| put_varint(out, value));
}

/// A varint length, then the bytes.
pub fn put_bytes(out: &mut impl Sink, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.put(bytes);
}

#[inline]
pub fn varint_len(value: u64) -> u64 {
    u64::from((value | 1).ilog2()) / 7 + 1
}

/// CRC-32 of `bytes`, continued from `seed`.
pub fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize()
}

/// The LZ4 block for `plain`, if it is smaller by enough to pay for decoding it.
pub fn compress(plain: &[u8]) -> Option<Vec<u8>> {
    Some(lz4_flex::block::compress(plain)).filter(|lz4| lz4.len() < plain.len() / 8 * 7)
}

pub fn decompress(lz4: &[u8], plain_len: u64) -> Decoded<Vec<u8>> {
    // No LZ4 byte stands for more than 255, so a forged length allocates little.
    let most = (lz4.len() as u64 * 255).min(2 * limits::ENTRY_BYTES);
    ensure(plain_len <= most, "compressed data claims an impossible length")?;
    let mut plain = vec![0; plain_len as usize];
    let len = lz4_flex::block::decompress_into(lz4, &mut plain);
    ensure(len.is_ok_and(|len| len == plain.len()), "compressed data does not decompress")?;
    Ok(plain)
}

/// Takes values off the front of a slice.
#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

const SHORT: Malformed = Malformed("it ends in the middle of a value");

impl<'a> Reader<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, len: u64) -> Decoded<&'a [u8]> {
        self.0.split_off(..usize::try_from(len).map_err(|_| SHORT)?).ok_or(SHORT)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or(SHORT)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn u8(&mut self) -> Decoded<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u32(&mut self) -> Decoded<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Decoded<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Most have one byte or two.
    #[inline(always)]
    pub fn varint(&mut self) -> Decoded<u64> {
        let value;
        (value, self.0) = match *self.0 {
            [low @ ..0x80, ref rest @ ..] => (low.into(), rest),
            [low, high @ ..0x80, ref rest @ ..] => {
                (u64::from(low & 0x7f) | u64::from(high) << 7, rest)
            }
            _ => self.long_varint()?,
        };
        Ok(value)
    }

    /// By value, so that the caller's reader can stay in registers.
    fn long_varint(mut self) -> Decoded<(u64, &'a [u8])> {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((value, self.0));
            }
        }
        let top = self.u8()?;
        ensure(top <= 1, "a varint has more than 64 bits")?;
        Ok((value | u64::from(top) << 63, self.0))
    }

    /// A varint that is a log index or another counter, to which a little can safely be added.
    pub fn index(&mut self) -> Decoded<u64> {
        let index = self.varint()?;
        ensure(index <= limits::INDEX, "an index is out of range")?;
        Ok(index)
    }

    /// A varint that is an offset or a length within a segment.
    pub fn offset(&mut self) -> Decoded<u32> {
        self.varint()?.try_into().map_err(|_| Malformed("an offset is out of range"))
    }

    /// A varint length, then that many bytes.
    pub fn bytes(&mut self) -> Decoded<&'a [u8]> {
        let len = self.varint()?;
        self.take(len)
    }
}
