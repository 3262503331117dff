//! Parts as other protobuf writers may lay them out, spelled without either library.

use super::*;
use crate::format::wire::{put_bytes, put_varints};

const HEADER: u64 = 1;
const CHUNK: u64 = 2;
const TRAILER: u64 = 3;
const STATE: &[u8] = b"state";

fn varints(values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut out = Vec::new();
    put_varints(&mut out, values);
    out
}

fn number(field: u64, value: u64) -> Vec<u8> {
    varints([field << 3, value])
}

fn nested(field: u64, content: &[u8]) -> Vec<u8> {
    let mut out = varints([field << 3 | 2]);
    put_bytes(&mut out, content);
    out
}

/// One field of each wire type that proto3 has.
fn unknown_fields() -> Vec<u8> {
    let fixed = |key, len| [varints([key]), vec![0xff; len]].concat();
    [number(20, 7), fixed(21 << 3 | 1, 8), nested(22, b"later"), fixed(23 << 3 | 5, 4)].concat()
}

/// Gives `fields` their length and the checksum that `stream` expects next.
fn signed(stream: &Stream, fields: &[u8]) -> Bytes {
    let (sum, mut part) = (checksum(stream.checksum, fields), Vec::new());
    put_bytes(&mut part, &[fields, &[CHECKSUM_KEY], &sum.to_le_bytes()].concat());
    part.into()
}

fn header() -> Header {
    let lists = [vec![1, 300], vec![4], vec![1, 5], vec![5]];
    Header { id: 77, index: 9, term: 2, membership: Membership { lists, auto_leave: true } }
}

/// The fields of `header()`, of a chunk of `STATE` and of their trailer, as this crate writes them.
fn messages() -> [(u64, Vec<Vec<u8>>); 3] {
    let mut fields = vec![number(1, 1), number(2, 77), number(3, 9), number(4, 2)];
    fields.extend((5..).zip(header().membership.lists).map(|(at, ids)| nested(at, &varints(ids))));
    fields.push(number(9, 1));
    let totals = vec![number(1, 1), number(2, 5), number(3, checksum(0, STATE).into())];
    [(HEADER, fields), (CHUNK, vec![nested(1, STATE)]), (TRAILER, totals)]
}

/// Reads `messages()`, each laid out as a part by `lay_out`.
fn assert_reads(lay_out: impl Fn(u64, Vec<Vec<u8>>) -> Vec<u8>) {
    let mut stream = Stream::default();
    let expected = [Part::Header(header()), Part::Chunk(STATE.into()), Part::Trailer];
    for ((kind, fields), expected) in messages().into_iter().zip(expected) {
        assert_eq!(stream.accept(&signed(&stream, &lay_out(kind, fields))), Ok(expected));
    }
}

fn after_header() -> Stream {
    let mut stream = Stream::default();
    stream.put_header(&mut Vec::new(), &header());
    stream
}

fn described(descriptor: &[u8]) -> Decoded<(Header, Option<u64>)> {
    let mut snapshot = header().describe(None);
    snapshot.data = descriptor.to_vec().into();
    Header::described_by(&snapshot)
}

/// Release 0.1.0 reads only packed ids, and no field of a part but its kind and its checksum.
#[test]
fn both_codecs_write_what_the_first_release_reads() {
    let mut stream = Stream::default();
    for (kind, fields) in messages() {
        let (expected, mut part) = (signed(&stream, &nested(kind, &fields.concat())), Vec::new());
        match kind {
            HEADER => stream.put_header(&mut part, &header()),
            CHUNK => stream.put_chunk(&mut part, &Bytes::from(STATE), false),
            _ => stream.put_trailer(&mut part),
        }
        assert_eq!(part, expected);
    }
    let descriptor = [number(1, 1), number(2, 77), number(3, 500)].concat();
    assert_eq!(header().describe(Some(500)).data, descriptor);
}

#[test]
fn a_checksum_of_0_is_written_too() {
    let chunk = Bytes::from(STATE);
    let mut stream = after_header();
    stream.checksum = seed_that_gives_0(&nested(CHUNK, &nested(1, STATE)));
    let (mut reader, mut part) = (stream, Vec::new());
    stream.put_chunk(&mut part, &chunk, false);
    assert!(part.ends_with(&[CHECKSUM_KEY, 0, 0, 0, 0]));
    assert!(reader.accept(&Bytes::from(part)).is_ok());
}

/// Runs CRC-32 backwards.
fn seed_that_gives_0(bytes: &[u8]) -> u32 {
    let back = |crc: u32, _| if crc >> 31 == 1 { (crc ^ 0xedb8_8320) << 1 | 1 } else { crc << 1 };
    !bytes.iter().rfold(!0, |crc, &byte| (0..8).fold(crc, back) ^ u32::from(byte))
}

#[test]
fn ids_may_be_unpacked_or_packed_in_pieces() {
    assert_reads(|kind, mut fields| {
        if kind == HEADER {
            fields[4] = [number(5, 1), number(5, 300)].concat();
            fields[5] = number(6, 4);
            fields[6] = [nested(7, &[1]), number(7, 5)].concat();
            fields[7] = [nested(8, &[]), number(8, 5)].concat();
        }
        nested(kind, &fields.concat())
    });
}

#[test]
fn unknown_fields_are_skipped_in_every_message() {
    let amid_unknown = |known: Vec<u8>| [unknown_fields(), known, unknown_fields()].concat();
    assert_reads(|kind, fields| amid_unknown(nested(kind, &amid_unknown(fields.concat()))));
    let descriptor = amid_unknown([number(1, 1), number(2, 77)].concat());
    assert_eq!(described(&descriptor), Ok((header(), None)));
}

#[test]
fn fields_may_come_in_any_order() {
    assert_reads(|kind, mut fields| {
        fields.reverse();
        [number(20, 7), nested(kind, &fields.concat())].concat()
    });
    let descriptor = [number(3, 500), number(2, 77), number(1, 1)].concat();
    assert_eq!(described(&descriptor), Ok((header(), Some(500))));

    let state = vec![7; 1000];
    let chunk = [nested(1, &wire::compress(&state).unwrap()), number(2, 1000)];
    for fields in [[0, 1], [1, 0]].map(|order| order.map(|at| &chunk[at][..]).concat()) {
        let mut stream = after_header();
        let part = signed(&stream, &nested(CHUNK, &fields));
        assert_eq!(stream.accept(&part), Ok(Part::Chunk(state.clone().into())));
    }
}

/// Offers `fields` as a part, as each kind of part and as a descriptor. Tells whether any was taken.
fn is_taken_anywhere(fields: &[u8]) -> bool {
    let kinds = [HEADER, CHUNK, TRAILER].map(|kind| nested(kind, fields));
    let mut is_taken = described(fields).is_ok();
    for fields in kinds.iter().map(Vec::as_slice).chain([fields]) {
        for before in [Stream::default(), after_header()] {
            let (mut stream, part) = (before, signed(&before, fields));
            let mut is_ok = false;
            let used = allocation_counter::measure(|| is_ok = stream.accept(&part).is_ok());
            assert!(used.bytes_max <= 4096 + part.len() as u64, "{used:?}");
            assert!(is_ok || stream == before);
            is_taken |= is_ok;
        }
    }
    is_taken
}

#[test]
fn deeply_nested_groups_do_not_overflow_the_stack() {
    const START_OF_GROUP_12: u8 = 12 << 3 | 3;
    assert!(!is_taken_anywhere(&vec![START_OF_GROUP_12; 1 << 20]));
}

#[test]
fn a_forged_length_is_refused_and_not_allocated() {
    for field in [1, 2, 3, 5, 20] {
        for len in [2, 9_000_000, u32::MAX.into(), u64::MAX] {
            assert!(!is_taken_anywhere(&varints([field << 3 | 2, len])), "{field} of {len}");
        }
    }
    // A whole chunk, which claims to go on after the part's end.
    let fields = [varints([CHUNK << 3 | 2, 100]), nested(1, STATE)].concat();
    assert!(!is_taken_anywhere(&fields));
}

#[test]
fn unknown_fields_are_not_kept_in_memory() {
    let fields: Vec<u8> = (20..100_000).flat_map(|field| number(field, 0)).collect();
    assert!(is_taken_anywhere(&fields));
}

#[test]
fn a_header_with_too_many_nodes_is_refused() {
    let voters = nested(5, &varints(1..=limits::MEMBERS + 1));
    let fields = nested(HEADER, &[number(1, 1), number(3, 9), voters].concat());
    let mut stream = Stream::default();
    assert!(stream.accept(&signed(&stream, &fields)).is_err());
}

#[test]
fn no_cut_and_no_changed_byte_panics() {
    for (kind, fields) in messages() {
        let part = nested(kind, &[fields.concat(), unknown_fields()].concat());
        for at in 0..part.len() {
            is_taken_anywhere(&part[..at]);
            for byte in 0..=u8::MAX {
                is_taken_anywhere(&[&part[..at], &[byte], &part[at + 1..]].concat());
            }
        }
    }
}

#[test]
fn a_chunk_is_coded_without_a_buffer_of_its_own() {
    let (mut writer, mut reader) = (after_header(), after_header());
    let (state, mut out) = (Bytes::from(vec![7; 256 << 10]), Vec::with_capacity(MAX_PART_LEN));
    let used = allocation_counter::measure(|| writer.put_chunk(&mut out, &state, false));
    assert!(used.bytes_total < 100, "{used:?}");
    let part = Bytes::from(out);
    let Ok(Part::Chunk(read)) = reader.accept(&part) else { panic!("it is a chunk") };
    assert!(read[..] == state && part.as_ptr_range().contains(&read.as_ptr()));
}

#[test]
fn a_trailer_must_agree_with_the_chunks_even_if_its_checksum_holds() {
    let lies: [fn(&mut Stream); 3] = [|s| s.chunks += 1, |s| s.state_len += 1, |s| s.digest ^= 1];
    for lie in lies {
        let (mut reader, mut trailer) = (after_header(), Vec::new());
        reader.put_chunk(&mut Vec::new(), &Bytes::from(STATE), false);
        let mut writer = reader;
        lie(&mut writer);
        writer.put_trailer(&mut trailer);
        let refusal = reader.accept(&Bytes::from(trailer)).unwrap_err();
        assert_eq!(refusal.0, "the trailer's totals do not match");
    }
}

#[test]
fn a_snapshot_of_term_0_is_refused() {
    let header = Header { term: 0, ..header() };
    assert_eq!(Header::described_by(&header.describe(None)).unwrap_err().0, "its term is 0");
}
