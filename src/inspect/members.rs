//! Memberships and changes to them, as plain data under either codec.

use std::fmt;

use raft::eraftpb::{ConfChangeTransition, ConfChangeType, Entry};

use crate::error::{Error, Result};
use crate::format::conf_change;
use crate::format::membership::Membership;

/// A membership, and the index from which it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields of `ConfState`")]
pub struct Members {
    pub since: u64,
    pub voters: Vec<u64>,
    pub learners: Vec<u64>,
    pub voters_outgoing: Vec<u64>,
    pub learners_next: Vec<u64>,
    pub auto_leave: bool,
}

impl Members {
    pub(super) fn new(since: u64, membership: &Membership) -> Self {
        let [voters, learners, voters_outgoing, learners_next] = membership.lists.clone();
        let auto_leave = membership.auto_leave;
        Members { since, voters, learners, voters_outgoing, learners_next, auto_leave }
    }
}

impl fmt::Display for Members {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "voters {:?}", self.voters)?;
        let others = [
            ("learners", &self.learners),
            ("outgoing voters", &self.voters_outgoing),
            ("next learners", &self.learners_next),
        ];
        for (name, ids) in others.iter().filter(|(_, ids)| !ids.is_empty()) {
            write!(f, ", {name} {ids:?}")?;
        }
        write!(f, " since index {}", self.since)
    }
}

/// What a membership entry asks for, in either of raft's two forms.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct MembershipChange {
    /// With none, the entry leaves a joint membership.
    pub steps: Vec<Step>,
    /// How a joint membership is entered and left: "auto", "implicit" or "explicit".
    pub transition: &'static str,
}

/// One node's part in a [`MembershipChange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[allow(missing_docs, reason = "the kinds of `ConfChangeType`")]
pub enum Step {
    AddVoter(u64),
    AddLearner(u64),
    Remove(u64),
}

impl MembershipChange {
    /// `None` for an ordinary entry, and an error if the data is not what the entry's type says.
    pub fn of(entry: &Entry) -> Option<Result<Self>> {
        let decoded = conf_change::decode(entry)?
            .map_err(|why| Error::Invalid { what: "membership change", reason: why.0 });
        Some(decoded.map(|change| {
            let steps = change.changes.iter().map(|step| match step.get_change_type() {
                ConfChangeType::AddNode => Step::AddVoter(step.node_id),
                ConfChangeType::AddLearnerNode => Step::AddLearner(step.node_id),
                ConfChangeType::RemoveNode => Step::Remove(step.node_id),
            });
            let transition = match change.get_transition() {
                ConfChangeTransition::Auto => "auto",
                ConfChangeTransition::Implicit => "implicit",
                ConfChangeTransition::Explicit => "explicit",
            };
            MembershipChange { steps: steps.collect(), transition }
        }))
    }
}

impl fmt::Display for MembershipChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.steps.is_empty() && self.transition == "auto" {
            return f.write_str("leave the joint membership");
        }
        for step in &self.steps {
            match step {
                Step::AddVoter(node) => write!(f, "add voter {node}, ")?,
                Step::AddLearner(node) => write!(f, "add learner {node}, ")?,
                Step::Remove(node) => write!(f, "remove {node}, ")?,
            }
        }
        write!(f, "{} transition", self.transition)
    }
}
