//! What a group should hold, and what it may hold after a crash.

use std::collections::VecDeque;
use std::rc::Rc;

use raft::eraftpb::{ConfState, Entry, HardState};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub term: u64,
    pub vote: u64,
    pub commit: u64,
    /// A commit that no write has carried yet may fall back to this.
    pub written_commit: u64,
    pub compacted: u64,
    pub compacted_term: u64,
    pub entries: Vec<Entry>,
    /// The applied mark or the snapshot's index, whichever is further.
    pub recovery_point: u64,
    /// By index, from the one in force at [`base`](Self::base).
    pub memberships: Vec<(u64, ConfState)>,
    pub snapshot: Option<Rc<Image>>,
    pub metadata: Vec<u8>,
}

/// A snapshot with its body.
#[derive(Debug, PartialEq)]
pub struct Image {
    pub index: u64,
    pub term: u64,
    pub membership: ConfState,
    pub body: Vec<u8>,
}

impl Group {
    pub fn last(&self) -> u64 {
        self.compacted + self.entries.len() as u64
    }

    /// The lowest index that a restart or a new snapshot can name.
    pub fn base(&self) -> u64 {
        self.compacted.max(self.snapshot.as_ref().map_or(0, |image| image.index))
    }

    pub fn slice(&self, low: u64, high: u64) -> &[Entry] {
        &self.entries[(low - self.compacted - 1) as usize..(high - self.compacted - 1) as usize]
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        match index.checked_sub(self.compacted)? {
            0 => Some(self.compacted_term),
            position => Some(self.entries.get(position as usize - 1)?.term),
        }
    }

    pub fn membership_at(&self, index: u64) -> Option<&ConfState> {
        Some(&self.memberships.iter().rfind(|(at, _)| *at <= index)?.1)
    }

    pub fn hard_state(&self) -> HardState {
        hard_state(self.term, self.vote, self.commit)
    }

    /// What every write does that names a position in the log.
    pub fn write_commit(&mut self, index: u64) {
        self.commit = self.commit.max(index);
        self.written_commit = self.commit;
    }

    /// The second half of a Ready.
    pub fn append(&mut self, entries: &[Entry], commit: u64) {
        self.commit = self.commit.max(commit);
        if let Some(first) = entries.first() {
            self.entries.truncate((first.index - self.compacted - 1) as usize);
            self.entries.extend_from_slice(entries);
            self.write_commit(0);
        }
    }

    pub fn mark_applied(&mut self, index: u64) {
        if index > self.recovery_point {
            self.recovery_point = index;
            self.write_commit(index);
        }
    }

    pub fn compact(&mut self, first: u64) {
        if first > self.compacted + 1 {
            self.compacted_term = self.term_at(first - 1).expect("it is in the log");
            self.entries.drain(..(first - 1 - self.compacted) as usize);
            self.compacted = first - 1;
            self.write_commit(0);
            self.forget_old_memberships();
        }
    }

    pub fn publish(&mut self, image: Rc<Image>) {
        self.recovery_point = self.recovery_point.max(image.index);
        self.write_commit(image.index);
        self.snapshot = Some(image);
        self.forget_old_memberships();
    }

    /// Drops the whole log, which goes on after `index`.
    pub fn restart_log(&mut self, index: u64, term: u64, membership: ConfState) {
        (self.compacted, self.compacted_term, self.recovery_point) = (index, term, index);
        self.entries.clear();
        self.memberships = vec![(index, membership)];
        self.write_commit(index);
    }

    fn forget_old_memberships(&mut self) {
        let base = self.base();
        let in_force = self.memberships.iter().rposition(|(at, _)| *at <= base);
        if let Some(position) = in_force {
            self.memberships.drain(..position);
            self.memberships[0].0 = base;
        }
    }

    /// The first respect in which `found` is not this state.
    pub fn difference(&self, found: &Group) -> Option<&'static str> {
        let start = |group: &Group| (group.compacted, group.compacted_term);
        let respects = [
            ("term or vote", (self.term, self.vote) == (found.term, found.vote)),
            ("commit", (self.written_commit..=self.commit).contains(&found.commit)),
            ("start of the log", start(self) == start(found)),
            ("recovery point", self.recovery_point == found.recovery_point),
            ("memberships", self.memberships == found.memberships),
            ("metadata", self.metadata == found.metadata),
            ("snapshot", self.snapshot == found.snapshot),
            ("entries", self.entries == found.entries),
        ];
        respects.into_iter().find(|(_, is_same)| !is_same).map(|(respect, _)| respect)
    }

    fn outline(&self) -> String {
        let Group { term, vote, written_commit, commit, compacted, recovery_point, .. } = self;
        format!(
            "term {term}, vote {vote}, commit {written_commit}..={commit}, log {}..={}, \
             recovery point {recovery_point}",
            compacted + 1,
            self.last()
        )
    }
}

pub fn hard_state(term: u64, vote: u64, commit: u64) -> HardState {
    let mut state = HardState::default();
    (state.term, state.vote, state.commit) = (term, vote, commit);
    state
}

/// `None` while there is no such group.
pub type State = Option<Rc<Group>>;

/// The states that one group id has gone through, from the last that was acknowledged.
#[derive(Clone, Debug)]
pub struct History {
    states: VecDeque<State>,
    /// The number of the first.
    acknowledged: usize,
}

impl History {
    pub fn of(state: State) -> Self {
        History { states: [state].into(), acknowledged: 0 }
    }

    pub fn newest(&self) -> State {
        self.states.back().cloned().flatten()
    }

    /// The number of the newest state.
    pub fn version(&self) -> usize {
        self.acknowledged + self.states.len() - 1
    }

    pub fn submit(&mut self, state: State) {
        self.states.push_back(state);
    }

    pub fn withdraw_after(&mut self, version: usize) {
        self.states.truncate(version + 1 - self.acknowledged);
    }

    pub fn acknowledge(&mut self, version: usize) {
        self.states.drain(..version.saturating_sub(self.acknowledged));
        self.acknowledged = self.acknowledged.max(version);
    }

    /// Checks that `found` is one of the states: so nothing is lost, and nothing is invented.
    pub fn admits(&self, found: Option<&Group>) -> Result<(), String> {
        let difference = |state: &State| match (state, found) {
            (Some(state), Some(found)) => state.difference(found),
            (None, None) => None,
            _ => Some("existence"),
        };
        if self.states.iter().any(|state| difference(state).is_none()) {
            return Ok(());
        }
        let mut report = format!("found {:?}", found.map(Group::outline));
        for state in &self.states {
            let (respect, outline) = (difference(state), state.as_deref().map(Group::outline));
            report += &format!("\n  which differs in {} from {outline:?}", respect.unwrap_or(""));
        }
        Err(report)
    }
}
