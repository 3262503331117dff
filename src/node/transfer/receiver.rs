//! The receiving side: one transfer at a time.

use std::collections::BTreeMap;

use raft::RawNode;
use raft::eraftpb::Message;
use slog::warn;

use super::{TransferProgress, WINDOW_BYTES, WINDOW_PARTS};
use crate::error::{Error, Result};
use crate::format::packet::{Kind, Packet};
use crate::format::snapshot::Header;
use crate::snapshot::Slot;
use crate::store::{DiskStorage, IncomingSnapshot};

/// How much of a file from before a restart is verified for one offer, so that raft keeps running.
const CHECKED_AT_ONCE: u64 = 32 << 20;
/// A transfer that has been silent for this many ticks gives way to any other.
const GIVES_WAY_TICKS: usize = 10;

#[derive(Debug, Default)]
pub struct Receiver(Option<Box<Session>>);

#[derive(Debug)]
struct Session {
    id: u64,
    /// The sender's term and the snapshot's index.
    rank: (u64, u64),
    from: u64,
    total: Option<u64>,
    incoming: IncomingSnapshot,
    /// Parts that overtook one before them, by offset.
    early: BTreeMap<u64, Vec<u8>>,
    is_checked: bool,
    idle_ticks: usize,
    _slot: Slot,
}

impl Receiver {
    /// Handles an offer or data, and gives the reply.
    pub fn hear(
        &mut self,
        raw: &RawNode<DiskStorage>,
        message: &Message,
        packet: Packet,
    ) -> Option<Kind<'static>> {
        if message.term < raw.raft.term {
            return None;
        }
        let reply = match packet.kind {
            Kind::Data { offset, part } => self.take(packet.id, offset, part),
            _ => self.consider(raw.store(), message),
        };
        reply.unwrap_or_else(|error| {
            warn!(raw.store().engine().options().logger, "a snapshot was not received"; "from" => message.from, "error" => %error);
            self.0.take_if(|session| session.id == packet.id);
            Some(Kind::Refused)
        })
    }

    fn consider(
        &mut self,
        storage: &DiskStorage,
        offer: &Message,
    ) -> Result<Option<Kind<'static>>> {
        let snapshot = offer.get_snapshot();
        if storage.has_snapshot(snapshot) {
            return Ok(Some(Kind::Done));
        }
        let (header, total) = Header::described_by(snapshot)
            .map_err(|why| Error::Invalid { what: "snapshot", reason: why.0 })?;
        let rank = (offer.term, header.index);
        let session = match self.0.take() {
            Some(session) if session.incoming.expects(&header, total) => session,
            // A stray copy of an older offer must not undo the transfer that followed it.
            Some(session) if rank <= session.rank && session.idle_ticks < GIVES_WAY_TICKS => {
                self.0 = Some(session);
                return Ok(None);
            }
            other => {
                drop(other);
                let Some(slot) = storage.engine().receiving().take() else {
                    return Ok(Some(Kind::Refused));
                };
                let incoming = storage.begin_receiving(snapshot, true)?;
                let (id, early) = (header.id, BTreeMap::new());
                Box::new(Session {
                    id,
                    rank,
                    from: offer.from,
                    total,
                    incoming,
                    early,
                    is_checked: false,
                    idle_ticks: 0,
                    _slot: slot,
                })
            }
        };
        let session = self.0.insert(session);
        (session.from, session.rank, session.idle_ticks) = (offer.from, rank.max(session.rank), 0);
        session.is_checked = session.incoming.check(CHECKED_AT_ONCE)?;
        let offset = session.incoming.offset();
        if session.is_checked {
            self.finish_or(Kind::Resume { offset })
        } else {
            Ok(Some(Kind::Checking { offset }))
        }
    }

    fn take(&mut self, id: u64, offset: u64, part: &[u8]) -> Result<Option<Kind<'static>>> {
        let Some(session) =
            self.0.as_mut().filter(|session| session.id == id && session.is_checked)
        else {
            return Ok(None);
        };
        let Session { incoming, early, idle_ticks, .. } = &mut **session;
        *idle_ticks = 0;
        // A garbled part is as good as lost.
        let put = |incoming: &mut IncomingSnapshot, part: &[u8]| match incoming.put(part) {
            Err(Error::BadSnapshotStream { .. }) => Ok(()),
            result => result,
        };
        if offset == incoming.offset() {
            put(incoming, part)?;
            while let Some(next) =
                early.first_entry().filter(|next| *next.key() <= incoming.offset())
            {
                let (at, part) = next.remove_entry();
                if at == incoming.offset() {
                    put(incoming, &part)?;
                }
            }
        } else if (incoming.offset()..incoming.offset() + WINDOW_BYTES).contains(&offset) {
            let held: usize = early.values().map(Vec::len).sum();
            if early.len() < WINDOW_PARTS && (held + part.len()) as u64 <= 2 * WINDOW_BYTES {
                early.insert(offset, part.to_vec());
            }
        }
        let offset = incoming.offset();
        self.finish_or(Kind::Ack { offset })
    }

    fn finish_or(&mut self, reply: Kind<'static>) -> Result<Option<Kind<'static>>> {
        match self.0.take_if(|session| session.incoming.is_complete()) {
            Some(session) => session.incoming.finish().map(|()| Some(Kind::Done)),
            None => Ok(Some(reply)),
        }
    }

    /// A stalled transfer is closed. What it has verified stays for the next offer.
    pub fn tick(&mut self, patience: usize) {
        self.0.take_if(|session| {
            session.idle_ticks += 1;
            session.idle_ticks > patience
        });
    }

    pub fn progress(&self) -> Option<TransferProgress> {
        let Session { from, rank: (_, index), total, incoming, .. } = &**self.0.as_ref()?;
        Some(TransferProgress {
            peer: *from,
            outgoing: false,
            index: *index,
            bytes: incoming.offset(),
            total: *total,
        })
    }
}
