//! The sending side of one transfer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker};

use bytes::Bytes;
use raft::eraftpb::Message;

use super::{TransferProgress, WINDOW_BYTES, WINDOW_PARTS, message};
use crate::error::Result;
use crate::format::packet::{Kind, Packet};
use crate::format::snapshot::Header;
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
    /// The body, until there is an outcome.
    body: Result<OutgoingSnapshot, Outcome>,
    /// Outlives the body, so that no compaction comes between the transfer and the catching up.
    pub pin: Arc<u64>,
    /// The parts from `acked` on, of which the first `sent` are on their way.
    window: VecDeque<Bytes>,
    sent: usize,
    acked: u64,
    /// The furthest that the receiver has ever been, or has checked.
    furthest: u64,
    checked: u64,
    repeated_acks: usize,
    /// Nothing is streamed between an offer and its answer.
    offering: bool,
    offer_is_due: bool,
    quiet_ticks: usize,
    stalled_ticks: usize,
}

impl Sender {
    pub fn new(held: Message, body: Result<OutgoingSnapshot>) -> Self {
        Sender {
            id: Header::described_by(held.get_snapshot()).map_or(0, |(header, _)| header.id),
            held,
            pin: body.as_ref().map_or_else(|_| Arc::default(), |body| body.pin.clone()),
            body: body.map_err(|error| Outcome::Failed(error.to_string())),
            window: VecDeque::new(),
            sent: 0,
            acked: 0,
            furthest: 0,
            checked: 0,
            repeated_acks: 0,
            offering: true,
            offer_is_due: true,
            quiet_ticks: 0,
            stalled_ticks: 0,
        }
    }

    pub fn index(&self) -> u64 {
        self.held.get_snapshot().get_metadata().index
    }

    pub fn into_message(self) -> Message {
        self.held
    }

    pub fn progress(&self) -> TransferProgress {
        let total = self.body.as_ref().ok().and_then(OutgoingSnapshot::size);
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
            _ if id != self.id || self.body.is_err() => {}
            Kind::Done => self.body = Err(Outcome::Delivered),
            Kind::Refused => self.body = Err(Outcome::Failed("the receiver refused it".into())),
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
        self.slide_to(offset);
        (self.offering, self.sent, self.checked, self.quiet_ticks) = (false, 0, 0, 0);
        if let Ok(body) = &mut self.body
            && offset != self.acked
        {
            self.window.clear();
            self.acked = offset;
            if let Err(error) = body.resume_at(offset) {
                self.body = Err(Outcome::Failed(error.to_string()));
            }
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

    pub fn tick(&mut self, is_throttled: bool) {
        let waits_for_rate = is_throttled && self.window.is_empty() && !self.offering;
        self.stalled_ticks += usize::from(!waits_for_rate);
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
        let body = match &mut self.body {
            Ok(_) if self.stalled_ticks > patience => return Outcome::Failed("it stalled".into()),
            Ok(body) => body,
            Err(outcome) => return std::mem::replace(outcome, Outcome::Running),
        };
        if std::mem::take(&mut self.offer_is_due) {
            let mut offer = packet(Kind::Offer);
            offer.set_snapshot(self.held.get_snapshot().clone());
            send(offer);
        }
        if self.offering {
            return Outcome::Running;
        }
        while body.offset() - self.acked < WINDOW_BYTES && self.window.len() < WINDOW_PARTS {
            match body.next_part(Some(waker)) {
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
