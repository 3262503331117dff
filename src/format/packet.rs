//! The packets of a snapshot transfer, which travel in the `context` of a `raft::Message`.

use super::wire::{Reader, put_varints};
use super::{Decoded, Malformed};

const MAGIC: &[u8] = b"raft-disk/1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// The id of the snapshot.
    pub id: u64,
    pub kind: Kind<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind<'a> {
    /// From the sender, with the descriptor in the message's `snapshot`: where shall I go on?
    Offer,
    /// From the sender: one whole part of the stream.
    Data { offset: u64, part: &'a [u8] },
    /// I am verifying what I have from before a restart, and have come this far. Offer again.
    Checking { offset: u64 },
    /// Go on from here.
    Resume { offset: u64 },
    /// I have verified this much.
    Ack { offset: u64 },
    /// I have all of it, durably, or need none of it.
    Done,
    /// I cannot take it.
    Refused,
}

impl<'a> Packet<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let (tag, offset, part) = match self.kind {
            Kind::Offer => (1, 0, &[][..]),
            Kind::Data { offset, part } => (2, offset, part),
            Kind::Checking { offset } => (3, offset, &[][..]),
            Kind::Resume { offset } => (4, offset, &[][..]),
            Kind::Ack { offset } => (5, offset, &[][..]),
            Kind::Done => (6, 0, &[][..]),
            Kind::Refused => (7, 0, &[][..]),
        };
        let mut out = MAGIC.to_vec();
        put_varints(&mut out, [tag, self.id, offset]);
        out.extend_from_slice(part);
        out
    }

    pub fn decode(bytes: &'a [u8]) -> Decoded<Self> {
        const UNKNOWN: Malformed = Malformed("it is not a transfer packet of this version");
        let mut fields = Reader(bytes.strip_prefix(MAGIC).ok_or(UNKNOWN)?);
        let (tag, id, offset) = (fields.varint()?, fields.varint()?, fields.index()?);
        let kind = match tag {
            1 => Kind::Offer,
            2 => Kind::Data { offset, part: fields.0 },
            3 => Kind::Checking { offset },
            4 => Kind::Resume { offset },
            5 => Kind::Ack { offset },
            6 => Kind::Done,
            7 => Kind::Refused,
            _ => return Err(UNKNOWN),
        };
        Ok(Packet { id, kind })
    }
}
