//! The small message that raft carries in place of a snapshot's state.

use raft::eraftpb::Snapshot;

use super::{Header, MAX_PART_LEN, VERSION, messages};
use crate::format::membership::Membership;
use crate::format::{Decoded, Malformed, codec, ensure};
use crate::limits;

impl Header {
    /// The small message that raft sends. `len` is the stream's, if it is known.
    pub fn describe(&self, len: Option<u64>) -> Snapshot {
        let (id, length) = (self.id, len.unwrap_or(0));
        let descriptor =
            messages::Descriptor { version: VERSION, id, length, ..Default::default() };
        let mut snapshot =
            Snapshot { data: codec::to_vec(&descriptor).into(), ..Default::default() };
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (self.index, self.term);
        metadata.set_conf_state((&self.membership).into());
        snapshot
    }

    /// The reverse of [`describe`](Self::describe).
    pub fn described_by(snapshot: &Snapshot) -> Decoded<(Self, Option<u64>)> {
        // Another storage's snapshot has its whole state here, which must not be copied.
        let data = Some(&snapshot.data).filter(|data| data.len() <= MAX_PART_LEN);
        let Some(messages::Descriptor { version: VERSION, id, length, .. }) =
            data.and_then(|data| codec::decode(&data.clone().into()))
        else {
            return Err(Malformed("its data is not a descriptor of format version 1"));
        };
        let metadata = snapshot.get_metadata();
        ensure((1..=limits::INDEX).contains(&metadata.index), "its index is out of range")?;
        // Raft takes term 0 for a match with any entry that it lacks, and panics.
        ensure(metadata.term > 0, "its term is 0")?;
        let membership = Membership::from(metadata.get_conf_state());
        membership.validate()?;
        let header = Header { id, index: metadata.index, term: metadata.term, membership };
        Ok((header, (length > 0).then_some(length)))
    }
}
