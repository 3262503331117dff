//! The header that begins a segment or a copy of the state file.

use super::frame::Salt;
use super::wire::{Reader, checksum};
use super::{Decoded, VERSION, ensure};
use crate::fs::PAGE;

/// The header has a page to itself, so that no later write touches its sector.
pub const FIRST_FRAME: u64 = PAGE as u64;

/// In every version, the magic, the version and the checksum keep their places in these bytes.
pub const LEN: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Segment,
    State,
}

impl Kind {
    fn magic(self) -> [u8; 8] {
        match self {
            Kind::Segment => *b"RAFTDLOG",
            Kind::State => *b"RAFTDSTA",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub version: u32,
    /// The random id of the store that the file belongs to.
    pub store: u64,
    /// The segment's number, or the number of a state file's first update.
    pub number: u64,
    pub salt: Salt,
    /// The file is at least this long. 0 for a segment.
    pub len: u64,
}

impl Header {
    pub fn new(store: u64, number: u64, salt: Salt, len: u64) -> Self {
        Header { version: VERSION, store, number, salt, len }
    }

    pub fn encode(&self, kind: Kind) -> Vec<u8> {
        let mut out = kind.magic().to_vec();
        out.extend(self.version.to_le_bytes());
        let fields = [self.store, self.number, self.salt.0, self.len];
        out.extend(fields.map(u64::to_le_bytes).as_flattened());
        out.resize(LEN - 4, 0);
        out.extend(checksum(0, &out).to_le_bytes());
        out
    }

    /// The caller checks the version before it trusts another field.
    pub fn decode(kind: Kind, bytes: &[u8]) -> Decoded<Self> {
        ensure(bytes.len() >= LEN, "the file is too short for its header")?;
        let (covered, stored) = bytes.split_at(LEN - 4);
        let mut fields = Reader(covered);
        ensure(fields.array()? == kind.magic(), "the header is missing")?;
        ensure(Reader(stored).u32()? == checksum(0, covered), "the header fails its checksum")?;
        Ok(Header {
            version: fields.u32()?,
            store: fields.u64()?,
            number: fields.u64()?,
            salt: Salt(fields.u64()?),
            len: fields.u64()?,
        })
    }
}
