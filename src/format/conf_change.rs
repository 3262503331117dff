//! The membership change in an entry, under either codec.

use raft::eraftpb::{ConfChange, ConfChangeV2, Entry, EntryType};
use raft_proto::ConfChangeI;

use super::{Decoded, Malformed, codec};

/// `None` for an ordinary entry. Empty data is a change too: the exit from a joint membership.
pub fn decode(entry: &Entry) -> Option<Decoded<ConfChangeV2>> {
    let data = || entry.data.clone().into();
    let change = match entry.get_entry_type() {
        EntryType::EntryNormal => return None,
        EntryType::EntryConfChange => {
            codec::decode::<ConfChange>(&data()).filter(has_known_kind).map(ConfChange::into_v2)
        }
        EntryType::EntryConfChangeV2 => codec::decode(&data()).filter(has_known_kinds),
    };
    Some(change.ok_or(Malformed("the entry holds no membership change")))
}

// Under prost an enum is any integer, and raft panics on one that it does not know.
#[allow(clippy::unnecessary_cast)]
fn has_known_kind(change: &ConfChange) -> bool {
    (0..=2).contains(&(change.change_type as i32))
}

#[allow(clippy::unnecessary_cast)]
pub fn has_known_kinds(change: &ConfChangeV2) -> bool {
    let kinds = change.changes.iter().map(|single| single.change_type as i32);
    kinds.chain([change.transition as i32]).all(|kind| (0..=2).contains(&kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// protobuf 2.28 recurses without limit when it skips nested groups, which these messages
    /// must never make it do.
    #[test]
    fn deeply_nested_groups_do_not_overflow_the_stack() {
        const START_OF_GROUP_9: u8 = 9 << 3 | 3;
        for kind in [EntryType::EntryConfChange, EntryType::EntryConfChangeV2] {
            let mut entry = Entry::default();
            entry.set_entry_type(kind);
            entry.data = std::iter::repeat_n(START_OF_GROUP_9, 1 << 20).collect();
            assert!(matches!(decode(&entry), Some(Err(_))));
        }
    }
}
