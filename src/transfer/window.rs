//! How much of a snapshot may be on its way at once.
//!
//! Enough to fill the link and little more, because heartbeats wait behind whatever is queued. That
//! is twice what has arrived during the link's own round trip. While the window is what holds the
//! transfer back, it so doubles with each round trip; once the link is, it stays.
//!
//! The only clock is the tick. A round trip that is shorter than one is reckoned from how many
//! windows have arrived within a tick.

use std::collections::VecDeque;

const LEAST: u64 = 48 << 10;
/// It fills 1 Gbit/s over 200 ms, with room to repair a loss.
pub const MOST: u64 = 48 << 20;
/// On a link with no delay to speak of, this much keeps both disks busy.
const ENOUGH_NEARBY: u64 = 2 << 20;
const PIECES: std::ops::RangeInclusive<u64> = 8 << 10..=256 << 10;
/// A longer round trip counts as this many ticks.
const LONGEST_TRIP: u64 = 64;

#[derive(Debug)]
pub struct Window {
    bytes: u64,
    /// The fewest ticks that have passed during a round trip, and how many did during the last.
    quickest: u64,
    latest: u64,
    /// If `quickest` is 0, the part of a tick that a round trip takes at most.
    fraction: f64,
    /// The bytes that have arrived in this tick, and in each of those that span a round trip.
    arriving: u64,
    arrived: VecDeque<u64>,
}

impl Window {
    pub fn new() -> Self {
        Window {
            bytes: LEAST,
            quickest: LONGEST_TRIP,
            latest: 0,
            fraction: 1.0,
            arriving: 0,
            arrived: VecDeque::new(),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Small enough that the answers to later pieces show when one is lost.
    pub fn piece_len(&self) -> u64 {
        (self.bytes / 16).clamp(*PIECES.start(), *PIECES.end())
    }

    /// How many ticks of silence are more than the link explains.
    pub fn patience(&self) -> u64 {
        3.max(self.latest * 3 / 2 + 1)
    }

    pub fn note_arrival(&mut self, bytes: u64, ticks_on_the_way: u64) {
        (self.arriving, self.latest) = (self.arriving + bytes, ticks_on_the_way);
        self.quickest = self.quickest.min(ticks_on_the_way);
        let before = self.arrived.iter().take(self.quickest as usize).sum::<u64>();
        let during_trip =
            if self.quickest > 0 { 2 * (before + self.arriving) } else { nearby(self.arriving) };
        self.bytes = self.bytes.max(during_trip).min(MOST);
    }

    pub fn tick(&mut self) {
        let arrived = std::mem::take(&mut self.arriving);
        self.arrived.push_front(arrived);
        self.arrived.truncate(self.quickest as usize + 1);
        if arrived > 2 * self.bytes {
            self.fraction = self.fraction.min(self.bytes as f64 / (arrived - self.bytes) as f64);
        }
        let during_trip = match self.quickest {
            0 => nearby(arrived).max((2.0 * self.fraction * arrived as f64) as u64),
            _ => 2 * self.arrived.iter().sum::<u64>(),
        };
        // One lean tick, as while a loss is repaired, does not undo it all.
        self.bytes = during_trip.max(self.bytes / 4 * 3).clamp(LEAST, MOST);
        // The smallest window queues next to nothing, so it shows when the route has grown longer.
        if self.bytes == LEAST && arrived > 0 && self.latest > self.quickest + 1 {
            (self.quickest, self.fraction) = (self.quickest + 1, 1.0);
        }
    }
}

/// Half of what arrives in a tick cannot be queued for long.
fn nearby(bytes_per_tick: u64) -> u64 {
    (bytes_per_tick / 2).min(ENOUGH_NEARBY)
}
