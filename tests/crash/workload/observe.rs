//! Reading a whole group back through the public API.

use std::io::Read;
use std::rc::Rc;

use raft::eraftpb::ConfState;
use raft::{Config, GetEntriesContext, RawNode, Storage};
use raft_disk::{DiskStorage, Error, Result};

use super::model::{Group, Image};

/// A voter in every membership.
pub const NODE: u64 = 1;

/// Starts a node as an application would.
pub fn start_node(storage: &DiskStorage) -> Result<RawNode<DiskStorage>> {
    let restart = storage.restart()?;
    restart.snapshot.map(|mut snapshot| snapshot.read(&mut [0])).transpose()?;
    let config = Config { applied: restart.applied, ..Config::new(NODE) };
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    Ok(RawNode::new(&config, storage.clone(), &logger)?)
}

pub fn observe(storage: &DiskStorage) -> Result<Group> {
    let hard_state = storage.initial_state()?.hard_state;
    let (first, last) = (storage.first_index()?, storage.last_index()?);
    let mut group = Group {
        term: hard_state.term,
        vote: hard_state.vote,
        commit: hard_state.commit,
        written_commit: hard_state.commit,
        compacted: first - 1,
        compacted_term: storage.term(first - 1)?,
        entries: storage.entries(first, last + 1, None, GetEntriesContext::empty(false))?,
        metadata: storage.metadata(),
        ..Group::default()
    };
    assert_eq!(group.last(), last, "`entries` came short");
    assert!((first - 1..=last).contains(&group.commit), "the commit is outside the log");
    for entry in &group.entries {
        assert_eq!(storage.term(entry.index)?, entry.term);
    }
    if let Some(mut reader) = storage.open_snapshot()? {
        let (index, term, membership) = (reader.index(), reader.term(), reader.membership());
        let mut body = Vec::new();
        reader.read_to_end(&mut body)?;
        group.snapshot = Some(Rc::new(Image { index, term, membership, body }));
    }
    for index in group.base()..=group.commit {
        match storage.restart_at(index) {
            // An import does not know the memberships before its applied index.
            Err(Error::Invalid { .. }) if group.memberships.is_empty() => continue,
            restart => assert_eq!(restart?.applied, index),
        }
        let membership = storage.initial_state()?.conf_state;
        if membership != ConfState::default() && Some(&membership) != group.membership_at(index) {
            group.memberships.push((index, membership));
        }
    }
    group.recovery_point = start_node(storage)?.raft.raft_log.applied;
    Ok(group)
}
