//! Letting a group that has nothing to do cost nothing.
//!
//! A replica that sleeps is not ticked. It still answers messages, and wakes as soon as anything about
//! it changes. A leader falls asleep after its followers have agreed to, and the bundles between their
//! hosts then stand in for its heartbeats. Safety does not depend on any of this: to raft, a replica
//! that sleeps only has a slow clock.

use raft::eraftpb::{Message, MessageType};

use super::links::{Links, Turn};
use crate::driver::{Driver, Standing};
use crate::format::notice::Notice;

/// A leader is idle for this many heartbeats before it asks its followers to sleep.
const IDLE_BEATS: u64 = 3;

/// What a replica's sleep rests on: its term, its leader and its last index.
type Moment = (u64, Option<u64>, u64);

#[derive(Debug, Default)]
pub struct Sleep {
    moment: Moment,
    idle_ticks: u64,
    agreed: Vec<u64>,
    is_asleep: bool,
}

fn moment(driver: &Driver) -> Moment {
    (driver.term(), driver.leader(), driver.applied())
}

/// Whether a message shows that another replica is awake, and has no leader or no place.
pub fn is_alarm(message: &Message) -> bool {
    matches!(message.get_msg_type(), MessageType::MsgRequestPreVote | MessageType::MsgRequestVote)
        || matches!(Notice::of(message), Some(Ok(Notice::Hello { .. })))
}

impl Sleep {
    pub fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    pub fn wake(&mut self) {
        (self.is_asleep, self.idle_ticks) = (false, 0);
        self.agreed.clear();
    }

    /// Wakes a replica that has got something to do, or whose world has changed.
    pub fn review(&mut self, driver: &mut Driver, is_idle: bool) {
        let is_unchanged = std::mem::replace(&mut self.moment, moment(driver)) == self.moment;
        if is_idle && is_unchanged {
            return;
        }
        // Its clock runs again, so it needs heartbeats again.
        if let Some(leader) =
            driver.leader().filter(|_| self.is_asleep && is_unchanged && !driver.is_leader())
        {
            driver.say_hello(leader, false);
        }
        self.wake();
    }

    /// For a replica that is awake, after its own tick.
    pub fn tick(&mut self, driver: &mut Driver, is_idle: bool, links: &Links) {
        self.review(driver, is_idle);
        self.idle_ticks += u64::from(is_idle);
        if self.idle_ticks < IDLE_BEATS * driver.heartbeat_ticks() {
            return;
        }
        if !driver.is_leader() {
            self.is_asleep = driver.leader().is_none()
                && matches!(driver.standing(), Standing::Joining | Standing::Removed);
            return;
        }
        let (term, _, index) = self.moment;
        let awaited =
            driver.fellows().filter(|&id| !links.is_silent(id) && !self.agreed.contains(&id));
        let awaited = Vec::from_iter(awaited);
        self.is_asleep = awaited.is_empty() && has_quorum(driver, links);
        if self.idle_ticks.is_multiple_of(driver.heartbeat_ticks()) {
            let has_all =
                |id: &u64| driver.raw().raft.prs().get(*id).is_some_and(|it| it.matched == index);
            if awaited.iter().all(has_all) {
                awaited.into_iter().for_each(|id| driver.tell(id, &Notice::Sleep { term, index }));
            }
        }
    }

    pub fn hear(&mut self, driver: &mut Driver, is_idle: bool, from: u64, notice: &Notice) {
        self.review(driver, is_idle);
        match *notice {
            Notice::Sleep { term, index }
                if is_idle && self.moment == (term, Some(from), index) =>
            {
                self.is_asleep = true;
                driver.tell(from, &Notice::Asleep { term, index });
            }
            Notice::Asleep { term, index } if self.moment == (term, Some(driver.id()), index) => {
                self.agreed.retain(|&id| id != from);
                self.agreed.push(from);
            }
            _ => {}
        }
    }

    /// When the host of one of its fellows has taken a turn.
    pub fn react(&mut self, driver: &mut Driver, group: u64, host: u64, turn: Turn, links: &Links) {
        if turn == Turn::Silent {
            driver.note_silence(host);
        }
        let has_lost_leader = driver.leader() == Some(host)
            && (turn == Turn::Silent || turn == Turn::Restarted && self.is_asleep);
        let must_act = driver.is_leader() && (turn != Turn::Silent || !has_quorum(driver, links));
        if has_lost_leader {
            // The voters campaign one after another, in an order that differs by group.
            let rivals = driver
                .fellows()
                .filter(|&id| id != host && driver.is_voter(id) && !links.is_silent(id));
            let (before, count) = rivals.fold((0, 1), |(before, count), id| {
                (before + u64::from(id < driver.id()), count + 1)
            });
            let (rank, quarter) =
                ((before + group % count) % count, driver.election_ticks().div_ceil(4));
            driver.give_up_leader(
                driver.heartbeat_ticks() + group / count % quarter + rank * quarter,
            );
        }
        if has_lost_leader || must_act {
            self.wake();
        }
    }
}

fn has_quorum(driver: &Driver, links: &Links) -> bool {
    let live = driver.fellows().filter(|&id| !links.is_silent(id)).chain([driver.id()]);
    driver.raw().raft.prs().has_quorum(&live.collect())
}
