//! Damaging bytes as the input says.

use raft_disk::testing::fuzzing::frame::{PREFIX_LEN, Prefix};
use raft_disk::testing::fuzzing::wire::{Reader, put_varint};

use crate::{Input, sign};

/// The least that a disk can lose.
const SECTOR: usize = 512;

/// A place at or just after a byte that is not zero. Most of a store's files is padding.
fn place(bytes: &[u8], input: &mut Input) -> usize {
    let (mut used, after) = (usize::from(input.any::<u16>()), input.below(4));
    let sectors = bytes.chunks(SECTOR).enumerate().filter(|(_, sector)| *sector != [0; SECTOR]);
    let places: Vec<usize> = sectors
        .flat_map(|(number, sector)| (number * SECTOR..).zip(sector))
        .filter_map(|(at, &byte)| (byte != 0).then_some(at))
        .collect();
    used %= places.len().max(1);
    places.get(used).map_or(0, |at| at + after).min(bytes.len())
}

/// What a bad disk or link does. `other` is where a misdirected write comes from.
///
/// The input's bytes are never copied in as they are: libFuzzer sees the operands of comparisons,
/// and would learn to forge a checksum.
pub fn by_accident(bytes: &mut Vec<u8>, other: &[u8], input: &mut Input) {
    let (kind, at) = (input.below(8), place(bytes, input));
    let sector = at / SECTOR * SECTOR;
    match kind {
        0 => bytes.truncate(at),
        1 => bytes.resize(bytes.len() + usize::from(input.any::<u16>()), input.any()),
        2 => bytes[sector..].iter_mut().take(SECTOR).for_each(|byte| *byte = 0),
        3 => {
            let source = &other[place(other, input) / SECTOR * SECTOR..];
            bytes[sector..].iter_mut().zip(source).take(SECTOR).for_each(|(to, from)| *to = *from);
        }
        _ => {
            let flips = input.bytes(8);
            bytes[at..].iter_mut().zip(flips).for_each(|(byte, flip)| *byte ^= flip);
        }
    }
}

/// Puts another number, or any few bytes, in place of a varint. Returns the change in length.
pub fn replace_varint(at: usize, bytes: &mut Vec<u8>, input: &mut Input) -> isize {
    let mut new = Vec::new();
    match input.below(4) {
        0 => new.extend(input.bytes(32)),
        _ => put_varint(&mut new, input.number()),
    }
    let mut rest = Reader(&bytes[at..]);
    let _ = rest.varint();
    let old = at..bytes.len() - rest.0.len();
    let growth = new.len() as isize - old.len() as isize;
    bytes.splice(old, new);
    growth
}

/// Changes a field in a block of a segment or a state file, and keeps the lengths round it right.
pub fn forge_field(file: &mut Vec<u8>, input: &mut Input) {
    let frames = sign::frames(file);
    let Some(frame) = frames.get(input.below(frames.len())) else { return };
    let Some(block) = frame.blocks.get(input.below(frame.blocks.len())) else { return };
    let mut body = file[block.start + PREFIX_LEN..block.end].to_vec();
    let growth = replace_varint(input.below(body.len()), &mut body, input);

    let last = frame.blocks[frame.blocks.len() - 1].start;
    let gap = Prefix::decode(&file[last..]).unwrap().gap.saturating_add_signed(-growth as i16);
    file[last + 8..][..2].copy_from_slice(&gap.to_le_bytes());
    file[block.start + 4..][..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    let after = file.split_off(frame.place.end);
    file.splice(block.start + PREFIX_LEN..block.end, body);
    file.resize(frame.place.end, 0);
    file.extend(after);
}
