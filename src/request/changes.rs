//! Following requests to change the membership or the leader to their outcomes.

use super::Reply;
use crate::driver::{Driver, Proposal, forward};
use crate::error::{Error, Refusal};
use crate::format::notice::{Answer, RequestId};

/// A handover is asked for again each election timeout, this often.
const HANDOVER_TRIES: u64 = 4;
/// A forwarded change is given up after this many election timeouts without a word of it. A leader
/// can be heard by a follower that it does not hear.
const SILENT_TIMEOUTS: u64 = 10;

#[derive(Default)]
pub struct Changes {
    session: u64,
    numbered: u64,
    changes: Vec<Change>,
    handovers: Vec<Handover>,
}

struct Change {
    number: u64,
    proposal: Proposal,
    reply: Reply<()>,
    stage: Stage,
    /// The tick at which it was first sent, or at which the leader last said that it has it.
    heard_at: u64,
    deadline: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    /// The leader of this term has it, and will end it however long it takes.
    Sent(u64),
    /// It has taken effect at this index, which this replica has yet to apply.
    Done(u64),
}

struct Handover {
    to: u64,
    reply: Reply<()>,
    /// The term and the tick of the last asking.
    asked: Option<(u64, u64)>,
    deadline: u64,
}

impl Changes {
    pub fn new(session: u64) -> Self {
        Changes { session, ..Changes::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.handovers.is_empty()
    }

    pub fn add(&mut self, proposal: Proposal, reply: Reply<()>, deadline: u64) {
        self.numbered += 1;
        self.changes.push(Change {
            number: self.numbered,
            proposal,
            reply,
            stage: Stage::Waiting,
            heard_at: 0,
            deadline,
        });
    }

    pub fn add_handover(&mut self, driver: &Driver, to: u64, reply: Reply<()>) {
        let deadline = driver.now() + HANDOVER_TRIES * driver.election_ticks();
        self.handovers.push(Handover { to, reply, asked: None, deadline });
    }

    pub fn pursue(&mut self, driver: &mut Driver) {
        if self.is_empty() {
            return;
        }
        let waits = |change: &Change| change.stage == Stage::Waiting;
        match driver.leader() {
            Some(leader) if driver.is_leader() || driver.has_driver(leader) => {
                self.send(driver, waits);
            }
            // A leader without a driver would never say what became of it.
            Some(_) => self.end(waits, |_| Some(Err(driver.refuse(Refusal::NotLeader)))),
            None => {}
        }
        driver
            .take_own_answers()
            .into_iter()
            .for_each(|(id, answer)| self.hear(driver, id, answer));
        let is_applied =
            |it: &Change| matches!(it.stage, Stage::Done(index) if index <= driver.applied());
        self.end(is_applied, |_| Some(Ok(())));
        self.pursue_handovers(driver);
    }

    fn send(&mut self, driver: &mut Driver, is_due: impl Fn(&Change) -> bool) {
        let floor = self.changes.first().map_or(0, |change| change.number);
        for change in self.changes.iter_mut().filter(|change| is_due(change)) {
            change.reply.set_may_take_effect(true);
            if std::mem::replace(&mut change.stage, Stage::Sent(driver.term())) == Stage::Waiting {
                change.heard_at = driver.now();
            }
            let entry = change
                .proposal
                .to_entry(RequestId { session: self.session, number: change.number });
            match driver.is_leader() {
                true => driver.serve(driver.id(), floor, entry),
                false => forward(driver, floor, [entry].into_iter()),
            }
        }
    }

    /// With no outcome, the reply is dropped.
    fn end(
        &mut self,
        is_due: impl Fn(&Change) -> bool,
        outcome: impl Fn(Stage) -> Option<Result<(), Error>>,
    ) {
        for Change { reply, stage, .. } in self.changes.extract_if(.., |change| is_due(change)) {
            if let Some(outcome) = outcome(stage) {
                reply.send(outcome);
            }
        }
    }

    pub fn hear(&mut self, driver: &Driver, id: RequestId, answer: Answer) {
        let session = self.session;
        let is_meant = |it: &Change| {
            (session, it.number) == (id.session, id.number) && matches!(it.stage, Stage::Sent(_))
        };
        let Some(change) = self.changes.iter_mut().find(|change| is_meant(change)) else { return };
        match answer {
            // A replica that was removed may never be sent the entry.
            Answer::Done(index) => {
                (change.stage, change.deadline) =
                    (Stage::Done(index), driver.now() + driver.election_ticks());
            }
            Answer::Refused(reason) => self.end(is_meant, |_| Some(Err(driver.refuse(reason)))),
            Answer::Unknown => self.end(is_meant, |_| None),
            Answer::Pending => change.heard_at = driver.now(),
        }
    }

    fn pursue_handovers(&mut self, driver: &mut Driver) {
        for mut handover in std::mem::take(&mut self.handovers) {
            let (term, now) = (driver.term(), driver.now());
            let is_due = handover
                .asked
                .is_none_or(|(then, at)| then != term || now >= at + driver.election_ticks());
            if driver.leader() == Some(handover.to) {
                handover.reply.send(Ok(()));
            } else if now >= handover.deadline {
                handover
                    .asked
                    .is_none()
                    .then(|| handover.reply.send(Err(driver.refuse(Refusal::NoLeader))));
            } else if !is_due || driver.leader().is_none() {
                self.handovers.push(handover);
            } else if let Err(error) = driver.transfer_leader(handover.to) {
                handover.asked.is_none().then(|| handover.reply.send(Err(error)));
            } else {
                handover.reply.set_may_take_effect(true);
                self.handovers.push(Handover { asked: Some((term, now)), ..handover });
            }
        }
    }

    pub fn tick(&mut self, driver: &mut Driver) {
        let (now, sent) = (driver.now(), Stage::Sent(driver.term()));
        if driver.leader().is_some() {
            // Once the leader is gone, its answer has this long to arrive.
            let deadline = now + driver.election_ticks();
            let long_ago = now.saturating_sub(SILENT_TIMEOUTS * driver.election_ticks());
            self.changes
                .iter_mut()
                .filter(|it| it.stage == sent && (driver.is_leader() || it.heard_at >= long_ago))
                .for_each(|it| it.deadline = deadline);
            if !driver.is_leader() && now.is_multiple_of(2 * driver.heartbeat_ticks()) {
                self.send(driver, |change| change.stage == sent);
            }
        }
        self.end(
            |change| change.deadline <= now,
            |stage| match stage {
                Stage::Waiting => Some(Err(driver.refuse(Refusal::NoLeader))),
                Stage::Sent(_) => None,
                Stage::Done(_) => Some(Ok(())),
            },
        );
    }
}
