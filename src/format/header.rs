//! The header that begins a segment or a copy of the state file.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::frame::Salt;
use super::wire::checksum;
use super::{Decoded, Malformed, VERSION, ensure};
use crate::fs::SECTOR;

/// The header has a sector to itself, so that no later write touches it.
pub const FIRST_FRAME: u64 = SECTOR as u64;

pub const LEN: usize = size_of::<Layout>();

/// In every version, the magic, the version and the checksum keep their places.
#[derive(Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    magic: [u8; 8],
    version: U32,
    store: U64,
    number: U64,
    salt: U64,
    len: U64,
    zeros: [u8; 16],
    checksum: U32,
}

impl Layout {
    fn checksum(&self) -> u32 {
        checksum(0, &self.as_bytes()[..LEN - 4])
    }
}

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
        let mut layout = Layout {
            magic: kind.magic(),
            version: self.version.into(),
            store: self.store.into(),
            number: self.number.into(),
            salt: self.salt.0.into(),
            len: self.len.into(),
            ..Layout::default()
        };
        layout.checksum = layout.checksum().into();
        layout.as_bytes().to_vec()
    }

    /// The caller checks the version before it trusts another field.
    pub fn decode(kind: Kind, bytes: &[u8]) -> Decoded<Self> {
        let (layout, _) = Layout::ref_from_prefix(bytes)
            .map_err(|_| Malformed("the file is too short for its header"))?;
        ensure(layout.magic == kind.magic(), "the header is missing")?;
        ensure(layout.checksum == layout.checksum(), "the header fails its checksum")?;
        Ok(Header {
            version: layout.version.get(),
            store: layout.store.get(),
            number: layout.number.get(),
            salt: Salt(layout.salt.get()),
            len: layout.len.get(),
        })
    }
}
