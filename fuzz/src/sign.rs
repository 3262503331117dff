//! Making checksums right again, so that damage reaches the code behind them.

use std::ops::Range;

use raft_disk::testing::fuzzing::frame::{self, FrameHeader, HEADER_LEN, Prefix, Salt};
use raft_disk::testing::fuzzing::header::{self, FIRST_FRAME};
use raft_disk::testing::fuzzing::wire::{Reader, checksum};

/// A frame, or an end mark with the index after it.
pub struct Frame {
    pub place: Range<usize>,
    pub blocks: Vec<Range<usize>>,
}

fn salt(file: &[u8]) -> Option<Salt> {
    Reader(file.get(28..)?).u64().ok().map(Salt)
}

/// The frames of a segment or a state file, as far as their lengths lead.
pub fn frames(file: &[u8]) -> Vec<Frame> {
    let (mut frames, mut start) = (Vec::new(), FIRST_FRAME as usize);
    while let Some((salt, head)) = salt(file).zip(file.get(start..start + HEADER_LEN))
        && FrameHeader::is_begun(salt, head)
    {
        let field = |at: usize| Reader(&head[at..]).u32().unwrap() as usize;
        let (end, count) = match field(16) {
            0 => (file.len(), usize::MAX),
            len => (file.len().min(start + len.max(HEADER_LEN)), field(20)),
        };
        let mut next = start + HEADER_LEN;
        let blocks = std::iter::from_fn(|| {
            let prefix = Prefix::decode(&file[next..end]).ok().filter(|prefix| prefix.len > 0)?;
            let block = next..next + prefix.block_len() as usize;
            next = block.end;
            (next <= end).then_some(block)
        });
        frames.push(Frame { place: start..end, blocks: blocks.take(count).collect() });
        start = end;
    }
    frames
}

/// Signs the header of a segment or a state file.
pub fn file_header(file: &mut [u8]) {
    if let Some(header) = file.get_mut(..header::LEN) {
        let (covered, sum) = header.split_at_mut(header::LEN - 4);
        sum.copy_from_slice(&checksum(0, covered).to_le_bytes());
    }
}

/// Signs the header, frames, blocks and index of a segment or a state file.
pub fn framed_file(file: &mut [u8]) {
    file_header(file);
    let Some(salt) = salt(file) else { return };
    for Frame { place, blocks } in frames(file) {
        let sign =
            |block: Range<usize>| frame::sign(&mut file[block.clone()], salt, block.start as u64);
        let sums: Vec<u8> = blocks.into_iter().flat_map(sign).collect();
        let head = &mut file[place.start..][..HEADER_LEN];
        head[24..28].copy_from_slice(&checksum(0, &sums).to_le_bytes());
        let sum = checksum(salt.seed(place.start as u64), &head[..28]);
        head[28..].copy_from_slice(&sum.to_le_bytes());
    }
}

/// Signs the parts of a snapshot stream, each chained to the one before.
pub fn snapshot(mut stream: &mut [u8]) {
    let mut sum = 0;
    loop {
        let mut fields = Reader(stream);
        let Ok(len @ 5..) = fields.bytes().map(<[u8]>::len) else { return };
        let end = stream.len() - fields.0.len();
        sum = checksum(sum, &stream[end - len..end - 5]);
        stream[end - 5] = 15 << 3 | 5;
        stream[end - 4..end].copy_from_slice(&sum.to_le_bytes());
        stream = &mut stream[end..];
    }
}
