//! The sending side of one transfer.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use bytes::Bytes;
use raft::eraftpb::Message;

use super::{TransferProgress, WINDOW_BYTES, WINDOW_PARTS, message};
use crate::format::packet::{Kind, Packet};
use crate::format::snapshot::Header;
use crate::snapshot::Slot;
use crate::store::OutgoingSnapshot;

/// After this many ticks of silence the offer is repeated.
const REPEAT_TICKS: usize = 3;
/// So many acknowledgements of one offset mean that the part there was lost, not overtaken.
const REPEATED_ACKS: usize = 3;

#[derive(Debug)]
pub enum Outcome {
    Running,
    Delivered,
    Failed(String),
}

#[derive(Debug)]
pub struct Sender {
    /// Raft's `MsgSnapshot`.
    held: Message,
    id: u64,
    body: OutgoingSnapshot,
    outcome: Outcome,
    _slot: Option<Slot>,
    /// The parts from `acked` on, of which the first `sent` are on their way.
    window: VecDeque<Bytes>,
    sent: usize,
    acked: u64,
    /// The furthest that the receiver has ever been, or has checked.
    furthest: u64,
    checked: u64,
    repeated_acks: usize,
    /// How often in a row a live snapshot was asked to go back.
    steps_back: usize,
    /// Nothing is streamed between an offer and its answer.
    offering: bool,
    offer_is_due: bool,
    quiet_ticks: usize,
    stalled_ticks: usize,
}

impl Sender {
    pub fn new(held: Message, body: OutgoingSnapshot, slot: Option<Slot>) -> Self {
        Sender {
            id: Header::described_by(held.get_snapshot()).map_or(0, |(header, _)| header.id),
            held,
            // Not 0 for a live snapshot that has been sent before.
            acked: body.offset(),
            body,
            outcome: Outcome::Running,
            _slot: slot,
            window: VecDeque::new(),
            sent: 0,
            furthest: 0,
            checked: 0,
            repeated_acks: 0,
            steps_back: 0,
            offering: true,
            offer_is_due: true,
            quiet_ticks: 0,
            stalled_ticks: 0,
        }
    }

    pub fn index(&self) -> u64 {
        self.held.get_snapshot().get_metadata().index
    }

    pub fn into_parts(self) -> (Message, OutgoingSnapshot) {
        (self.held, self.body)
    }

    pub fn progress(&self) -> TransferProgress {
        let total = self.body.size();
        TransferProgress {
            peer: self.held.to,
            outgoing: true,
            index: self.index(),
            bytes: self.acked,
            total,
        }
    }

    pub fn hear(&mut self, Packet { id, kind }: Packet) {
        match kind {
            _ if id != self.id || !matches!(self.outcome, Outcome::Running) => {}
            Kind::Done => self.outcome = Outcome::Delivered,
            Kind::Refused => self.outcome = Outcome::Failed("the receiver refused it".into()),
            Kind::Checking { offset } if self.offering && offset > self.checked => {
                (self.checked, self.offer_is_due, self.stalled_ticks) = (offset, true, 0);
            }
            Kind::Resume { offset } if self.offering => self.resume_at(offset),
            Kind::Ack { offset } if offset == self.acked => self.repeated_acks += 1,
            Kind::Ack { offset } => self.slide_to(offset),
            _ => {}
        }
    }

    fn resume_at(&mut self, offset: u64) {
        // Going back ends a live transfer, so it takes more than one answer, which may be stale.
        let goes_back = offset < self.acked && self.body.recipient().is_some();
        self.steps_back = if goes_back { self.steps_back + 1 } else { 0 };
        if (1..REPEATED_ACKS).contains(&self.steps_back) {
            return;
        }
        self.slide_to(offset);
        (self.offering, self.sent, self.checked, self.quiet_ticks) = (false, 0, 0, 0);
        if offset != self.acked {
            self.window.clear();
            self.acked = offset;
            if let Err(error) = self.body.resume_at(offset) {
                self.outcome = Outcome::Failed(error.to_string());
            }
        } else if self.window.is_empty() {
            // The receiver is there. What it waits for is the state machine, or the rate limit.
            self.stalled_ticks = 0;
        }
    }

    fn slide_to(&mut self, offset: u64) {
        while self.window.front().is_some_and(|part| self.acked + part.len() as u64 <= offset) {
            self.acked += self.window.pop_front().map_or(0, |part| part.len() as u64);
            (self.sent, self.repeated_acks, self.quiet_ticks) = (self.sent.saturating_sub(1), 0, 0);
        }
        if self.acked > self.furthest {
            (self.furthest, self.stalled_ticks) = (self.acked, 0);
        }
    }

    pub fn tick(&mut self) {
        self.stalled_ticks += 1;
        self.quiet_ticks += 1;
        if self.quiet_ticks >= REPEAT_TICKS {
            (self.offering, self.offer_is_due, self.quiet_ticks) = (true, true, 0);
        }
    }

    pub fn poll(
        &mut self,
        patience: usize,
        waker: &Waker,
        send: &mut impl FnMut(Message),
    ) -> Outcome {
        let packet =
            |kind: Kind| message(self.held.from, self.held.to, self.held.term, self.id, kind);
        match std::mem::replace(&mut self.outcome, Outcome::Running) {
            Outcome::Running if self.stalled_ticks > patience => {
                return Outcome::Failed("it stalled".into());
            }
            Outcome::Running => {}
            outcome => return outcome,
        }
        if std::mem::take(&mut self.offer_is_due) {
            let mut offer = packet(Kind::Offer);
            offer.set_snapshot(self.held.get_snapshot().clone());
            send(offer);
        }
        if self.offering {
            return Outcome::Running;
        }
        while self.body.offset() - self.acked < WINDOW_BYTES && self.window.len() < WINDOW_PARTS {
            match self.body.next_part(Some(waker)) {
                Poll::Ready(Ok(Some(part))) => self.window.push_back(part),
                Poll::Ready(Err(error)) => return Outcome::Failed(error.to_string()),
                Poll::Ready(Ok(None)) | Poll::Pending => break,
            }
        }
        let first_is_lost = self.repeated_acks >= REPEATED_ACKS;
        let mut offset = self.acked;
        for (at, part) in self.window.iter().enumerate() {
            if at >= self.sent || (at == 0 && first_is_lost) {
                send(packet(Kind::Data { offset, part }));
            }
            offset += part.len() as u64;
        }
        self.sent = self.window.len();
        if first_is_lost {
            self.repeated_acks = 0;
        }
        Outcome::Running
    }
}
