//! Every decoder, on any bytes. What one accepts must encode, and decode again to the same.

#![no_main]

use std::ffi::OsStr;
use std::fmt::Debug;
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use protobuf::Message;
use raft::eraftpb::{ConfState, Entry, EntryType, Snapshot};
use raft_disk::testing::fuzzing::block::{self, BlockHead};
use raft_disk::testing::fuzzing::entry::{self, Packed};
use raft_disk::testing::fuzzing::frame::{self, FrameHeader, HEADER_LEN, Prefix, Salt};
use raft_disk::testing::fuzzing::header::{Header, Kind};
use raft_disk::testing::fuzzing::index::{self, Index, Run};
use raft_disk::testing::fuzzing::membership::Membership;
use raft_disk::testing::fuzzing::notice::Notice;
use raft_disk::testing::fuzzing::packet::Packet;
use raft_disk::testing::fuzzing::record::Record;
use raft_disk::testing::fuzzing::snapshot::{self, Part, Stream};
use raft_disk::testing::fuzzing::wire::{self, Reader};
use raft_disk::testing::fuzzing::{Decoded, Name, conf_change};
use raft_disk_fuzz::{no_logger, reached, sign};

const SALT: Salt = Salt(0x5a17_5a17_0123_4567);
const OFFSET: u64 = 4096;

/// It gives `None` if it refuses the bytes.
type Parser = fn(&[u8]) -> Option<()>;

const PARSERS: [(&str, Parser); 16] = [
    ("varint", varint),
    ("lz4", lz4),
    ("file name", file_name),
    ("file header", file_header),
    ("frame header", frame_header),
    ("block checksum", block_checksum),
    ("block", block_body),
    ("index summary", index_summary),
    ("index extents", index_extents),
    ("membership", membership),
    ("record", record),
    ("snapshot stream", snapshot_stream),
    ("snapshot descriptor", snapshot_descriptor),
    ("packet", packet),
    ("notice", notice),
    ("membership change", membership_change),
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, bytes)) = data.split_first() else { return };
    let (name, parse) = PARSERS[usize::from(choice) % PARSERS.len()];
    reached(parse(bytes).map_or("refused", |()| name));
});

fn round_trip<T: PartialEq + Debug>(
    bytes: &[u8],
    decode: impl Fn(&mut Reader) -> Decoded<T>,
    encode: impl Fn(&T, &mut Vec<u8>),
) -> Option<T> {
    let (value, mut encoded) = (decode(&mut Reader(bytes)).ok()?, Vec::new());
    encode(&value, &mut encoded);
    let mut fields = Reader(&encoded);
    assert_eq!(decode(&mut fields).as_ref(), Ok(&value));
    assert!(fields.is_empty());
    Some(value)
}

fn varint(bytes: &[u8]) -> Option<()> {
    let encode = |&value: &u64, out: &mut Vec<u8>| {
        wire::put_varint(out, value);
        assert_eq!(out.len() as u64, wire::varint_len(value));
    };
    round_trip(bytes, |fields| fields.varint(), encode).map(drop)
}

fn lz4(bytes: &[u8]) -> Option<()> {
    if let Some(lz4) = wire::compress(bytes) {
        assert_eq!(wire::decompress(&lz4, bytes.len() as u64).as_deref(), Ok(bytes));
    }
    let mut fields = Reader(bytes);
    let len = fields.varint().ok()?;
    assert_eq!(wire::decompress(fields.0, len).ok()?.len() as u64, len);
    Some(())
}

fn file_name(bytes: &[u8]) -> Option<()> {
    assert_eq!(Name::parse(OsStr::from_bytes(bytes))?.to_string().as_bytes(), bytes);
    Some(())
}

fn file_header(bytes: &[u8]) -> Option<()> {
    let mut signed = bytes.to_vec();
    sign::file_header(&mut signed);
    [Kind::Segment, Kind::State].into_iter().find_map(|kind| {
        let header = Header::decode(kind, &signed).ok()?;
        assert_eq!(Header::decode(kind, &header.encode(kind)), Ok(header));
        assert_eq!(Header::decode(kind, bytes).is_ok(), bytes == signed);
        Some(())
    })
}

fn frame_header(bytes: &[u8]) -> Option<()> {
    let mut signed = [&SALT.0.to_le_bytes(), bytes].concat();
    let _ = FrameHeader::decode(SALT, OFFSET, &signed);
    signed.truncate(HEADER_LEN - 4);
    signed.extend(wire::checksum(SALT.seed(OFFSET), &signed).to_le_bytes());
    let header = FrameHeader::decode(SALT, OFFSET, &signed).ok()?;
    assert_eq!(header.encode(SALT, OFFSET)[..], signed);
    assert!(FrameHeader::decode(SALT, 2 * OFFSET, &signed).is_err());
    Some(())
}

fn block_checksum(bytes: &[u8]) -> Option<()> {
    let opens = frame::open_block(bytes, SALT, OFFSET).is_ok();
    let mut signed = bytes.get(..Prefix::decode(bytes).ok()?.block_len() as usize)?.to_vec();
    frame::sign(&mut signed, SALT, OFFSET);
    assert_eq!(opens, bytes.starts_with(&signed));
    assert_eq!(frame::open_block(&signed, SALT, OFFSET).unwrap().1, &signed[frame::PREFIX_LEN..]);
    assert!(frame::open_block(&signed, SALT, 2 * OFFSET).is_err());
    Some(())
}

fn block_body(bytes: &[u8]) -> Option<()> {
    round_trip(bytes, BlockHead::decode, BlockHead::encode)?;
    let (head, packed) = block::decode(bytes).ok()?;
    let packed = Bytes::from(packed.into_owned());
    let mut entries = Reader(&packed);
    for index in (head.first..head.end()).take(64) {
        let next = Packed::next(&mut entries).ok()?;
        let entry = next.to_entry(index, head.term, &packed);
        assert_eq!(next.message_len(index, head.term), u64::from(entry.compute_size()));
        let mut again = Vec::new();
        entry::pack(&mut again, &entry);
        assert_eq!(again.len() as u64, entry::packed_len(&entry));
        let again = Bytes::from(again);
        let unpacked = Packed::next(&mut Reader(&again)).unwrap();
        assert_eq!(unpacked.to_entry(index, head.term, &again), entry);
    }
    Some(())
}

/// The summary and the lists, as they are read back from an index that was written.
fn write_and_read(index: &Index) {
    let (bytes, written) = index.encode(SALT, OFFSET);
    assert!(bytes.len() as u64 <= index.max_len());
    let (prefix, summary) = frame::open_block(&bytes, SALT, OFFSET).unwrap();
    let (runs, lists) = index::decode_summary(summary, OFFSET + prefix.block_len()).unwrap();
    assert_eq!((&runs, lists.end()), (&index.runs, written.end()));
    for (number, (run, extents)) in runs.iter().zip(&index.extents).enumerate() {
        let (start, _) = lists.of(number);
        let (_, list) =
            frame::open_block(&bytes[(start - OFFSET) as usize..], SALT, start).unwrap();
        assert_eq!(index::decode_extents(list), Ok((run.head.first, extents.clone())));
    }
}

fn index_summary(bytes: &[u8]) -> Option<()> {
    let mut index = Index::default();
    for run in index::decode_summary(bytes, OFFSET).ok()?.0 {
        index.add_run(run, Vec::new());
    }
    write_and_read(&index);
    Some(())
}

fn index_extents(bytes: &[u8]) -> Option<()> {
    let (first, extents) = index::decode_extents(bytes).ok().filter(|(first, _)| *first > 0)?;
    let head = BlockHead { group: 0, epoch: 0, term: 1, first, count: 1, last: first, commit: 0 };
    let mut index = Index::default();
    index.add_run(Run { head, bytes: 1 }, extents);
    write_and_read(&index);
    Some(())
}

/// Raft must be able to start from any membership that passes for valid.
fn membership(bytes: &[u8]) -> Option<()> {
    let membership = round_trip(bytes, Membership::decode, Membership::encode)?;
    let conf_state = ConfState::from(&membership);
    assert_eq!(Membership::from(&conf_state), membership);
    membership.validate().ok()?;
    let storage = raft::storage::MemStorage::new_with_conf_state(conf_state);
    raft::RawNode::new(&raft::Config::new(1), storage, &no_logger()).unwrap();
    Some(())
}

fn record(bytes: &[u8]) -> Option<()> {
    round_trip(bytes, Record::decode, Record::encode).map(drop)
}

fn snapshot_stream(bytes: &[u8]) -> Option<()> {
    let mut signed = bytes.to_vec();
    sign::snapshot(&mut signed);
    assert!(bytes == signed || parts(bytes).is_none());
    let (read, mut stream, mut again) = (parts(&signed)?, Stream::default(), Vec::new());
    for part in &read {
        match part {
            Part::Header(header) => stream.put_header(&mut again, header),
            Part::Chunk(state) => stream.put_chunk(&mut again, state, true),
            Part::Attachment(attachment) => stream.put_attachment(&mut again, attachment),
            Part::Trailer => stream.put_trailer(&mut again),
        }
    }
    assert_eq!(parts(&again), Some(read));
    stream.ended.then_some(())
}

fn parts(mut bytes: &[u8]) -> Option<Vec<Part>> {
    let (mut stream, mut parts) = (Stream::default(), Vec::new());
    while !bytes.is_empty() {
        let (part, before) = (bytes.split_off(..snapshot::part_len(bytes).ok()??)?, stream);
        let part = Bytes::copy_from_slice(part);
        parts.push(stream.accept(&part).inspect_err(|_| assert_eq!(stream, before)).ok()?);
    }
    Some(parts)
}

fn snapshot_descriptor(bytes: &[u8]) -> Option<()> {
    let mut fields = Reader(bytes);
    let mut message = Snapshot::default();
    let metadata = message.mut_metadata();
    (metadata.index, metadata.term) = (fields.varint().ok()?, fields.varint().ok()?);
    metadata.set_conf_state((&Membership::decode(&mut fields).ok()?).into());
    message.data = fields.0.to_vec().into();
    let (header, len) = snapshot::Header::described_by(&message).ok()?;
    assert_eq!(snapshot::Header::described_by(&header.describe(len)), Ok((header, len)));
    Some(())
}

fn packet(bytes: &[u8]) -> Option<()> {
    let packet = Packet::decode(bytes).ok()?;
    assert_eq!(Packet::decode(&packet.encode()), Ok(packet));
    Some(())
}

/// The first byte is the tag, and the checksum that ends an answer with entries is made right.
fn notice(bytes: &[u8]) -> Option<()> {
    let (tag, fields) = bytes.split_at_checked(1)?;
    let checksum = wire::checksum(0, fields).to_le_bytes();
    let end: &[u8] = if tag == [9] { &checksum } else { &[] };
    let notice = Notice::decode(&[b"raft-disk/n", tag, fields, end].concat())?.ok()?;
    assert_eq!(Notice::decode(&notice.encode()), Some(Ok(notice)));
    Some(())
}

fn membership_change(bytes: &[u8]) -> Option<()> {
    let decode = |entry_type, data: Vec<u8>| {
        conf_change::decode(&Entry { entry_type, data: data.into(), ..Default::default() })?.ok()
    };
    let kinds = [EntryType::EntryConfChange, EntryType::EntryConfChangeV2];
    let changes = kinds.into_iter().filter_map(|kind| decode(kind, bytes.to_vec()));
    let checked = changes.map(|change| {
        assert_eq!(decode(kinds[1], change.write_to_bytes().unwrap()), Some(change));
    });
    (checked.count() > 0).then_some(())
}
