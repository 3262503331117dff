//! The snapshot stream that `proto/snapshot.proto` describes.
//!
//! The messages are few and flat, and are coded here directly: that needs no build script, gives
//! the same bytes under either codec, and lets a chunk be checked and used where it lies.

use std::borrow::Cow;

use raft::eraftpb::Snapshot;

use super::membership::Membership;
use super::wire::{self, Reader, Sink, checksum, put_bytes, put_varint, put_varints};
use super::{Decoded, Malformed, VERSION, ensure};
use crate::limits;

/// The most that a part takes, with its length.
pub const MAX_PART_LEN: usize = limits::SNAPSHOT_CHUNK_BYTES as usize + 64;

const CHECKSUM_KEY: u8 = 15 << 3 | 5;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub id: u64,
    pub index: u64,
    pub term: u64,
    pub membership: Membership,
}

/// How far a stream has come. Writing and reading keep the same totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream {
    /// The length of the parts so far.
    pub offset: u64,
    pub chunks: u64,
    pub state_len: u64,
    pub ended: bool,
    checksum: u32,
    digest: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Part<'a> {
    Header(Header),
    Chunk(Cow<'a, [u8]>),
    Trailer,
}

impl Stream {
    pub fn put_header(&mut self, out: &mut (impl Sink + ?Sized), header: &Header) {
        let mut message = Vec::new();
        put_numbers(&mut message, 1, &[VERSION.into(), header.id, header.index, header.term]);
        for (field, ids) in (5..).zip(&header.membership.lists) {
            let mut packed = Vec::new();
            put_varints(&mut packed, ids.iter().copied());
            put_varint(&mut message, field << 3 | 2);
            put_bytes(&mut message, &packed);
        }
        put_numbers(&mut message, 9, &[header.membership.auto_leave.into()]);
        self.put_part(out, 1, &message, &[]);
    }

    pub fn put_chunk(&mut self, out: &mut (impl Sink + ?Sized), state: &[u8], compress: bool) {
        let lz4 = compress.then(|| wire::compress(state)).flatten();
        let data = lz4.as_deref().unwrap_or(state);
        let mut head = Vec::new();
        if lz4.is_some() {
            put_numbers(&mut head, 2, &[state.len() as u64]);
        }
        put_varints(&mut head, [1 << 3 | 2, data.len() as u64]);
        self.put_part(out, 2, &head, data);
        self.count(state);
    }

    pub fn put_trailer(&mut self, out: &mut (impl Sink + ?Sized)) {
        let mut message = Vec::new();
        put_numbers(&mut message, 1, &self.totals());
        self.put_part(out, 3, &message, &[]);
        self.ended = true;
    }

    fn put_part(&mut self, out: &mut (impl Sink + ?Sized), field: u64, head: &[u8], data: &[u8]) {
        let (mut start, len) = (Vec::new(), (head.len() + data.len()) as u64);
        put_varint(&mut start, 1 + wire::varint_len(len) + len + 5);
        let covered = start.len();
        put_varints(&mut start, [field << 3 | 2, len]);
        self.checksum = [&start[covered..], head, data].into_iter().fold(self.checksum, checksum);
        for piece in [&start, head, data, &[CHECKSUM_KEY], &self.checksum.to_le_bytes()] {
            out.put(piece);
            self.offset += piece.len() as u64;
        }
    }

    /// Verifies the next part, given whole with its length. An error changes nothing.
    pub fn accept<'a>(&mut self, bytes: &'a [u8]) -> Decoded<Part<'a>> {
        ensure(!self.ended, "there are bytes after the trailer")?;
        let (sum, mut body) = check_part(self.checksum, bytes)?;
        let (key, message) = (body.varint()?, body.bytes()?);
        ensure(body.is_empty(), "a part has more than one kind")?;
        let part = match (key >> 3, key & 7, self.offset) {
            (1, 2, 0) => Part::Header(decode_header(message)?),
            (2, 2, 1..) => Part::Chunk(decode_chunk(message)?),
            (3, 2, 1..) => {
                ensure(numbers(message)? == self.totals(), "the trailer's totals do not match")?;
                Part::Trailer
            }
            _ => return Err(Malformed("a part is out of place")),
        };
        if let Part::Chunk(state) = &part {
            self.count(state);
        }
        self.ended = part == Part::Trailer;
        self.checksum = sum;
        self.offset += bytes.len() as u64;
        Ok(part)
    }

    fn count(&mut self, state: &[u8]) {
        self.chunks += 1;
        self.state_len += state.len() as u64;
        self.digest = checksum(self.digest, state);
    }

    fn totals(&self) -> [u64; 3] {
        [self.chunks, self.state_len, self.digest.into()]
    }
}

/// The length of the part that `bytes` begins, or `None` if they are too few to tell.
pub fn part_len(bytes: &[u8]) -> Decoded<Option<usize>> {
    if bytes.len() < 4 && bytes.iter().all(|&byte| byte >= 0x80) {
        return Ok(None);
    }
    let mut fields = Reader(&bytes[..bytes.len().min(4)]);
    let len = fields.varint().unwrap_or(u64::MAX);
    let len = len.saturating_add((bytes.len().min(4) - fields.0.len()) as u64);
    ensure(len <= MAX_PART_LEN as u64, "a part claims an impossible length")?;
    Ok(Some(len as usize))
}

/// Verifies one part against the checksum before it. Gives its own, and the bytes that it covers.
pub fn check_part(previous: u32, bytes: &[u8]) -> Decoded<(u32, Reader<'_>)> {
    let part = Reader(bytes).bytes()?;
    let (covered, &[key, a, b, c, d]) =
        part.split_last_chunk().ok_or(Malformed("a part has no checksum"))?;
    let sum = u32::from_le_bytes([a, b, c, d]);
    ensure(key == CHECKSUM_KEY && sum == checksum(previous, covered), "a part fails its checksum")?;
    Ok((sum, Reader(covered)))
}

fn decode_header(message: &[u8]) -> Decoded<Header> {
    let [version, id, index, term, .., auto_leave] = numbers::<9>(message)?;
    ensure(version == u64::from(VERSION), "the snapshot has an unknown format version")?;
    ensure((1..=limits::INDEX).contains(&index), "an index is out of range")?;
    let mut membership = Membership { auto_leave: auto_leave != 0, ..Default::default() };
    for_each_field(message, |field, value| {
        if let (5..=8, Value::Bytes(packed)) = (field, value) {
            let mut ids = Reader(packed);
            while !ids.is_empty() {
                membership.lists[field as usize - 5].push(ids.varint()?);
            }
        }
        Ok(())
    })?;
    Ok(Header { id, index, term, membership })
}

fn decode_chunk(message: &[u8]) -> Decoded<Cow<'_, [u8]>> {
    let (mut data, mut plain_len) = (&[][..], 0);
    for_each_field(message, |field, value| {
        match (field, value) {
            (1, Value::Bytes(bytes)) => data = bytes,
            (2, Value::Number(len)) => plain_len = len,
            _ => {}
        }
        Ok(())
    })?;
    ensure(plain_len <= limits::SNAPSHOT_CHUNK_BYTES, "a chunk claims an impossible length")?;
    Ok(if plain_len == 0 { data.into() } else { wire::decompress(data, plain_len)?.into() })
}

impl Header {
    /// The small message that raft sends. `len` is the stream's, if it is known.
    pub fn describe(&self, len: Option<u64>) -> Snapshot {
        let mut descriptor = Vec::new();
        put_numbers(&mut descriptor, 1, &[VERSION.into(), self.id, len.unwrap_or(0)]);
        let mut snapshot = Snapshot::default();
        snapshot.mut_data().clone_from(&descriptor.into_iter().collect());
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (self.index, self.term);
        metadata.set_conf_state((&self.membership).into());
        snapshot
    }

    /// The reverse of [`describe`](Self::describe).
    pub fn described_by(snapshot: &Snapshot) -> Decoded<(Self, Option<u64>)> {
        let Ok([1, id, len]) = numbers(&snapshot.data) else {
            return Err(Malformed("its data is not a descriptor of format version 1"));
        };
        let metadata = snapshot.get_metadata();
        ensure((1..=limits::INDEX).contains(&metadata.index), "its index is out of range")?;
        // Raft takes term 0 for a match with any entry that it lacks, and panics.
        ensure(metadata.term > 0, "its term is 0")?;
        let membership = Membership::from(metadata.get_conf_state());
        membership.validate()?;
        let header = Header { id, index: metadata.index, term: metadata.term, membership };
        Ok((header, (len > 0).then_some(len)))
    }
}

/// Appends varint fields with consecutive numbers.
fn put_numbers(out: &mut Vec<u8>, first_field: u64, values: &[u64]) {
    for (field, &value) in (first_field..).zip(values) {
        put_varints(out, [field << 3, value]);
    }
}

/// The varint fields numbered 1 to `N`. One that is absent is 0.
fn numbers<const N: usize>(message: &[u8]) -> Decoded<[u64; N]> {
    let mut values = [0; N];
    for_each_field(message, |field, value| {
        if let (true, Value::Number(number)) = ((1..=N as u64).contains(&field), value) {
            values[field as usize - 1] = number;
        }
        Ok(())
    })?;
    Ok(values)
}

enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

fn for_each_field<'a>(
    message: &'a [u8],
    mut visit: impl FnMut(u64, Value<'a>) -> Decoded<()>,
) -> Decoded<()> {
    let mut fields = Reader(message);
    while !fields.is_empty() {
        let key = fields.varint()?;
        let value = match key & 7 {
            0 => Value::Number(fields.varint()?),
            1 => Value::Number(fields.u64()?),
            2 => Value::Bytes(fields.bytes()?),
            5 => Value::Number(fields.u32()?.into()),
            _ => return Err(Malformed("a field has a wire type that proto3 lacks")),
        };
        visit(key >> 3, value)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trailer_must_agree_with_the_chunks_even_if_its_checksum_holds() {
        let lies: [fn(&mut Stream); 3] =
            [|s| s.chunks += 1, |s| s.state_len += 1, |s| s.digest ^= 1];
        for lie in lies {
            let (mut writer, mut reader) = (Stream::default(), Stream::default());
            let [mut header, mut chunk, mut trailer] = [const { Vec::new() }; 3];
            writer.put_header(&mut header, &Header { index: 1, ..Header::default() });
            writer.put_chunk(&mut chunk, b"state", false);
            lie(&mut writer);
            writer.put_trailer(&mut trailer);
            assert!(reader.accept(&header).is_ok() && reader.accept(&chunk).is_ok());
            assert_eq!(reader.accept(&trailer).unwrap_err().0, "the trailer's totals do not match");
        }
    }

    #[test]
    fn a_snapshot_of_term_0_is_refused() {
        let membership = Membership::from(&(vec![1], vec![]).into());
        let header = Header { id: 1, index: 1, term: 0, membership };
        assert_eq!(Header::described_by(&header.describe(None)).unwrap_err().0, "its term is 0");
    }
}
