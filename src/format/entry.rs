//! Entries packed back to back, without their indexes and terms, and the same under both codecs.

use bytes::Bytes;
use raft::eraftpb::{Entry, EntryType};

use super::wire::{Reader, Sink, put_bytes, put_varint, varint_len};
use super::{Decoded, Malformed};

const SYNC_LOG: u8 = 0b100;

/// The entry's type and `sync_log`, or `None` for a type that raft does not know.
#[inline]
pub fn flags(entry: &Entry) -> Option<u8> {
    #[allow(
        clippy::unnecessary_cast,
        reason = "an enum under one codec, an integer under the other"
    )]
    let kind = entry.entry_type as i32;
    (0..=2).contains(&kind).then_some(kind as u8 | if entry.sync_log { SYNC_LOG } else { 0 })
}

#[inline]
fn is_plain(entry: &Entry) -> bool {
    flags(entry) == Some(0) && entry.context.is_empty()
}

#[inline]
pub fn packed_len(entry: &Entry) -> u64 {
    let (data, context) = (entry.data.len() as u64, entry.context.len() as u64);
    let extra = if is_plain(entry) { 0 } else { 1 + varint_len(context) + context };
    varint_len(data << 1) + extra + data
}

#[inline]
pub fn pack(out: &mut impl Sink, entry: &Entry) {
    let plain = is_plain(entry);
    put_varint(out, (entry.data.len() as u64) << 1 | u64::from(!plain));
    if !plain {
        out.put(&[flags(entry).expect("checked before the save")]);
        put_bytes(out, &entry.context);
    }
    out.put(&entry.data);
}

/// One entry, still in the bytes that it was packed into.
#[derive(Clone, Copy, Debug)]
pub struct Packed<'a> {
    kind: EntryType,
    sync_log: bool,
    context: &'a [u8],
    data: &'a [u8],
}

impl<'a> Packed<'a> {
    pub fn of(entry: &'a Entry) -> Self {
        let (kind, sync_log) = (entry.get_entry_type(), entry.sync_log);
        Packed { kind, sync_log, context: &entry.context, data: &entry.data }
    }

    #[inline(always)]
    pub fn next(packed: &mut Reader<'a>) -> Decoded<Self> {
        let head = packed.varint()?;
        let (flags, context) = match head & 1 {
            0 => (0, &[][..]),
            _ => (packed.u8()?, packed.bytes()?),
        };
        let kind = match flags & !SYNC_LOG {
            0 => EntryType::EntryNormal,
            1 => EntryType::EntryConfChange,
            2 => EntryType::EntryConfChangeV2,
            _ => return Err(Malformed("an entry has an unknown type")),
        };
        Ok(Packed { kind, sync_log: flags & SYNC_LOG != 0, context, data: packed.take(head >> 1)? })
    }

    /// The size as a protobuf message, which is what raft's `max_size` counts.
    #[inline]
    pub fn message_len(&self, index: u64, term: u64) -> u64 {
        let number = |value: u64| if value == 0 { 0 } else { 1 + varint_len(value) };
        let bytes = |bytes: &[u8]| number(bytes.len() as u64) + bytes.len() as u64;
        let flags = number(self.kind as u64) + number(self.sync_log.into());
        flags + number(index) + number(term) + bytes(self.data) + bytes(self.context)
    }

    /// `source` holds the packed bytes. Where the codec allows, the entry shares them.
    #[inline(always)]
    pub fn to_entry(self, index: u64, term: u64, source: &Bytes) -> Entry {
        let Packed { kind, sync_log, context, data } = self;
        #[cfg(feature = "protobuf-codec")]
        {
            let share = |bytes: &[u8]| {
                if bytes.is_empty() { Bytes::new() } else { source.slice_ref(bytes) }
            };
            let (data, context) = (share(data), share(context));
            let (unknown_fields, cached_size) = Default::default();
            Entry {
                entry_type: kind,
                term,
                index,
                data,
                context,
                sync_log,
                unknown_fields,
                cached_size,
            }
        }
        #[cfg(not(feature = "protobuf-codec"))]
        {
            let (data, context, _) = (data.to_vec(), context.to_vec(), source);
            Entry { entry_type: kind.into(), term, index, data, context, sync_log }
        }
    }
}
