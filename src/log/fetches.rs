//! One group's background reads.

use std::task::Waker;

use raft::GetEntriesContext;
use raft::eraftpb::Entry;

#[derive(Debug)]
pub struct Fetches {
    pub waker: Waker,
    /// Raft's calls that wait, by the first index that they asked for.
    pub waiting: Vec<(u64, GetEntriesContext)>,
    /// Calls that can be repeated now.
    pub answered: Vec<GetEntriesContext>,
    pub fetched: Vec<Fetched>,
}

#[derive(Debug)]
pub struct Fetched {
    pub low: u64,
    /// The entries count only while the log is in this generation.
    pub generation: u64,
    /// Empty if the read failed. The repeated call then reads by itself and meets the error.
    pub entries: Vec<Entry>,
    /// The application has been told, so these are dropped if it asks again without using them.
    pub announced: bool,
}

impl Fetches {
    pub fn new(waker: Waker) -> Self {
        Fetches { waker, waiting: Vec::new(), answered: Vec::new(), fetched: Vec::new() }
    }

    /// Notes a call, and tells whether a read must be started for it.
    pub fn wait(&mut self, low: u64, context: GetEntriesContext) -> bool {
        let is_first = self.waiting.iter().all(|(index, _)| *index != low);
        self.waiting.push((low, context));
        is_first
    }

    pub fn deliver(&mut self, fetched: Fetched) {
        let answered = self.waiting.extract_if(.., |(low, _)| *low == fetched.low);
        self.answered.extend(answered.map(|(_, context)| context));
        self.fetched.push(fetched);
    }

    pub fn announce(&mut self) -> Vec<GetEntriesContext> {
        self.fetched.retain_mut(|fetched| !std::mem::replace(&mut fetched.announced, true));
        std::mem::take(&mut self.answered)
    }

    pub fn take(&mut self, low: u64, generation: u64) -> Option<Vec<Entry>> {
        let matches = |fetched: &Fetched| (fetched.low, fetched.generation) == (low, generation);
        Some(self.fetched.swap_remove(self.fetched.iter().position(matches)?).entries)
    }
}
