//! Links with a rate and a delay, which may lose, repeat and reorder.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use protobuf::Message as _;
use raft::eraftpb::Message;
use raft_disk::Bundle;

/// Time is counted in thousandths of a tick.
pub const TICK: u64 = 1000;

#[derive(Clone, Debug)]
pub enum Packet {
    Message(Box<Message>),
    Bundle { to: u64, bytes: Vec<u8> },
}

impl Packet {
    pub fn of(bundle: &Bundle) -> Self {
        Packet::Bundle { to: bundle.to(), bytes: bundle.encode() }
    }

    pub fn to(&self) -> u64 {
        match self {
            Packet::Message(message) => message.to,
            Packet::Bundle { to, .. } => *to,
        }
    }

    fn len(&self) -> u64 {
        match self {
            Packet::Message(message) => message.compute_size().into(),
            Packet::Bundle { bytes, .. } => bytes.len() as u64,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub delay: u64,
    pub bytes_per_tick: u64,
    /// The chances of a packet to be lost, to come twice, and to come much later.
    pub loss: f64,
    pub repeats: f64,
    pub lateness: f64,
}

impl Default for Link {
    fn default() -> Self {
        Link { delay: TICK / 10, bytes_per_tick: u64::MAX, loss: 0.0, repeats: 0.0, lateness: 0.0 }
    }
}

pub type Filter = Box<dyn FnMut(&mut Message) -> bool>;

#[derive(Default)]
pub struct Network {
    pub usual: Link,
    /// By the node at one end.
    pub links: BTreeMap<u64, Link>,
    /// From whom to whom nothing arrives.
    pub cuts: BTreeSet<(u64, u64)>,
    /// Sees each message of a node as it leaves, and says whether it goes.
    pub filter: Option<Filter>,
    /// The bytes sent to each node, and the count of all packets.
    pub bytes_to: BTreeMap<u64, u64>,
    pub packets: u64,
    busy_until: BTreeMap<(u64, u64), u64>,
    /// By the time of arrival and the order of sending.
    flying: BTreeMap<(u64, u64), (u64, Packet)>,
}

impl Network {
    pub fn send(&mut self, rng: &mut Rng, now: u64, from: u64, mut packet: Packet) {
        if let (Packet::Message(message), Some(filter)) = (&mut packet, &mut self.filter)
            && !filter(message)
        {
            return;
        }
        let to = packet.to();
        let link = *self.links.get(&to).or(self.links.get(&from)).unwrap_or(&self.usual);
        *self.bytes_to.entry(to).or_default() += packet.len();
        let busy_until = self.busy_until.entry((from, to)).or_default();
        *busy_until = now.max(*busy_until) + packet.len() * TICK / link.bytes_per_tick;
        let arrives = *busy_until + link.delay;
        for _ in 0..u32::from(rng.f64() >= link.loss) + u32::from(rng.f64() < link.repeats) {
            let most = if rng.bool() { TICK } else { 40 * TICK };
            let late = if rng.f64() < link.lateness { rng.u64(..most) } else { 0 };
            self.packets += 1;
            self.flying.insert((arrives + late, self.packets), (from, packet.clone()));
        }
    }

    pub fn next_arrival(&self) -> Option<u64> {
        self.flying.keys().next().map(|&(at, _)| at)
    }

    pub fn receive(&mut self, now: u64) -> Option<Packet> {
        loop {
            let (from, packet) = self.flying.first_entry().filter(|it| it.key().0 <= now)?.remove();
            if !self.cuts.contains(&(from, packet.to())) {
                return Some(packet);
            }
        }
    }

    /// Cuts all links between `side` and the others.
    pub fn split(&mut self, side: &[u64]) {
        let others = (1..=9).filter(|id| !side.contains(id));
        let pairs =
            others.flat_map(|other| side.iter().flat_map(move |&id| [(id, other), (other, id)]));
        self.cuts = pairs.collect();
    }
}
