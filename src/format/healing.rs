//! What a damaged replica asks of a peer, and what it is answered.

use std::ops::Range;

use bytes::Bytes;
use raft::eraftpb::Entry;

use super::entry::{self, Packed};
use super::wire::{Reader, checksum, put_varints};
use super::{Decoded, ensure};

pub const MOST_WANTED: usize = 64;
/// An answer has no more entries than this.
pub const MOST_COPIES: usize = 1 << 14;

/// An index and the term of its entry.
pub type Point = (u64, u64);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RepairRequest {
    /// Comes back in the answer.
    pub serial: u64,
    pub wanted: Vec<Wanted>,
    /// The first entry that it cannot apply, or the last that a snapshot must include. The term is 0
    /// unless the entry is known to be committed.
    pub needed: Point,
    /// If it asks for such a snapshot, its own term, which the packets must have at least.
    pub wants_snapshot: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wanted {
    pub indexes: Range<u64>,
    /// 0 if it is not known.
    pub term: u64,
    /// The next entry whose term is known. A log that has it has the same ones before it.
    pub anchor: Point,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RepairReply {
    pub serial: u64,
    /// How far the peer knows its log to be committed, and how far its state is, if it has one.
    pub commit: u64,
    pub applied: u64,
    /// The term in which it leads, if it does and its log lacks an anchor. Else 0.
    pub disowns_in: u64,
    pub copies: Vec<Copies>,
}

/// Consecutive entries of one term.
#[derive(Clone, Debug, PartialEq)]
pub struct Copies {
    /// The anchor that the peer's log has, or zeros.
    pub anchor: Point,
    pub entries: Vec<Entry>,
}

impl RepairRequest {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (index, term) = self.needed;
        let wants_snapshot = self.wants_snapshot.map_or(0, |term| term.saturating_add(1));
        put_varints(out, [self.serial, index, term, wants_snapshot, self.wanted.len() as u64]);
        for Wanted { indexes, term, anchor } in &self.wanted {
            put_varints(out, [indexes.start, indexes.end, *term, anchor.0, anchor.1]);
        }
    }

    pub fn decode(fields: &mut Reader) -> Decoded<Self> {
        let (serial, needed) = (fields.varint()?, (fields.index()?, fields.varint()?));
        let (wants_snapshot, count) = (fields.index()?.checked_sub(1), fields.varint()?);
        ensure(count <= MOST_WANTED as u64, "it asks for too much")?;
        let wanted = (0..count).map(|_| {
            let (indexes, term) = (fields.index()?..fields.index()?, fields.varint()?);
            Ok(Wanted { indexes, term, anchor: (fields.index()?, fields.varint()?) })
        });
        Ok(RepairRequest {
            serial,
            wanted: wanted.collect::<Decoded<_>>()?,
            needed,
            wants_snapshot,
        })
    }
}

impl RepairReply {
    /// It ends with a checksum, because its entries go into a log that vouches for them.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let start = out.len();
        let RepairReply { serial, commit, applied, disowns_in, ref copies } = *self;
        put_varints(out, [serial, commit, applied, disowns_in]);
        for Copies { anchor, entries } in copies {
            let Some(&Entry { index, term, .. }) = entries.first() else { continue };
            put_varints(out, [anchor.0, anchor.1, index, term, entries.len() as u64]);
            entries.iter().for_each(|it| entry::pack(out, it));
        }
        out.extend(checksum(0, &out[start..]).to_le_bytes());
    }

    pub fn decode(fields: &mut Reader) -> Decoded<Self> {
        let bytes = Bytes::copy_from_slice(fields.take(fields.0.len().saturating_sub(4) as u64)?);
        ensure(fields.u32()? == checksum(0, &bytes), "its entries fail their checksum")?;
        let mut fields = Reader(&bytes);
        let (serial, commit, applied) = (fields.varint()?, fields.index()?, fields.index()?);
        let mut reply = RepairReply {
            serial,
            commit,
            applied,
            disowns_in: fields.varint()?,
            copies: Vec::new(),
        };
        let mut room = MOST_COPIES as u64;
        while !fields.is_empty() {
            let anchor = (fields.index()?, fields.varint()?);
            let (first, term, count) = (fields.index()?, fields.varint()?, fields.varint()?);
            ensure((1..=room).contains(&count) && term > 0, "it has too many entries, or none")?;
            room -= count;
            let entry = |index| Ok(Packed::next(&mut fields)?.to_entry(index, term, &bytes));
            reply.copies.push(Copies {
                anchor,
                entries: (first..first + count).map(entry).collect::<Decoded<_>>()?,
            });
        }
        Ok(reply)
    }
}
