//! The server's loop: events in, one poll, answers out.

use std::collections::HashMap;
use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::task::Waker;
use std::time::{Duration, Instant};

use raft::Storage;
use raft_disk::{DiskStorage, Node, NodeOptions};

use super::kv::KeyValues;
use super::net::{self, Alarm, Event};

const TICK: Duration = Duration::from_millis(20);

struct Server {
    node: Node<KeyValues>,
    /// Clients that wait, by the context of their proposal or read, and the key to be read.
    waiting: HashMap<Vec<u8>, (Sender<String>, String)>,
    commands: u64,
}

pub fn run(
    id: u64,
    storage: DiskStorage,
    addresses: &[SocketAddr],
    options: NodeOptions,
) -> Result<(), Box<dyn Error>> {
    let own_address =
        addresses.get((id as usize).wrapping_sub(1)).ok_or("the id has no address")?;
    if storage.last_index()? == 0 {
        storage.bootstrap((1..=addresses.len() as u64, []))?;
    }
    let config = raft::Config {
        id,
        pre_vote: true,
        check_quorum: true,
        max_size_per_msg: 1 << 20,
        ..Default::default()
    };
    let logger = slog::Logger::root(slog::Discard, slog::o!());
    let node = Node::with_options(storage, &config, KeyValues::default(), &logger, options)?;
    let mut server = Server { node, waiting: HashMap::new(), commands: 0 };

    let (inbox, events) = mpsc::sync_channel(1024);
    net::listen(*own_address, inbox.clone())?;
    let peers: HashMap<u64, _> = (1..).zip(addresses.iter().copied().map(net::connect)).collect();
    let waker = Waker::from(Arc::new(Alarm(inbox)));

    let mut next_tick = Instant::now();
    loop {
        let first = events.recv_timeout(next_tick.saturating_duration_since(Instant::now()));
        for event in first.into_iter().chain(events.try_iter().take(1024)) {
            match event {
                Event::Message(message) => _ = server.node.step(*message),
                Event::Command(line, client) => server.command(&line, client),
                Event::Wake => {}
            }
        }
        if Instant::now() >= next_tick {
            server.node.tick()?;
            next_tick = Instant::now() + TICK;
        }
        server.node.poll(&waker, |message| {
            if let Some(peer) = peers.get(&message.to) {
                let _ = peer.try_send(message);
            }
        })?;
        server.answer();
    }
}

impl Server {
    fn command(&mut self, line: &str, client: Sender<String>) {
        let raft = &self.node.raw().raft;
        self.commands += 1;
        // A term has one leader, so this is unique over all nodes and restarts.
        let context = format!("{}.{}", raft.term, self.commands).into_bytes();
        let (leader, can_serve) =
            (raft.leader_id, self.node.is_leader() && raft.commit_to_current_term());
        let (verb, rest) = line.split_once(' ').unwrap_or((line, ""));
        let begun = match verb {
            "status" => Err(self.status()),
            _ if !can_serve => Err(format!("error the leader is {leader}")),
            "put" if rest.contains('=') => {
                self.propose(context.clone(), rest).map_err(|error| format!("error {error}"))
            }
            "get" => self
                .node
                .raw_mut()
                .map(|raw| raw.read_index(context.clone()))
                .map_err(|error| format!("error {error}")),
            _ => Err("error say put KEY=VALUE, get KEY or status".into()),
        };
        match begun {
            Ok(()) => _ = self.waiting.insert(context, (client, rest.into())),
            Err(answer) => _ = client.send(answer),
        }
    }

    fn propose(&mut self, context: Vec<u8>, command: &str) -> raft_disk::Result<()> {
        Ok(self.node.raw_mut()?.propose(context, command.as_bytes().to_vec())?)
    }

    fn status(&self) -> String {
        let transfers = self.node.transfers();
        let received = transfers
            .iter()
            .find(|transfer| !transfer.outgoing)
            .map_or(0, |transfer| transfer.bytes);
        let (leader, keys) = (self.node.raw().raft.leader_id, self.node.machine().map.len());
        format!("leader={leader} applied={} keys={keys} receiving={received}", self.node.applied())
    }

    fn answer(&mut self) {
        for context in std::mem::take(&mut self.node.machine_mut().contexts) {
            if let Some((client, _)) = self.waiting.remove(&context) {
                let _ = client.send("ok".into());
            }
        }
        for read in self.node.take_reads() {
            if let Some((client, key)) = self.waiting.remove(&read.request_ctx[..]) {
                let value = self.node.machine().map.get(&*key);
                let _ = client.send(value.map_or("none".into(), |value| format!("value {value}")));
            }
        }
        if !self.node.is_leader() {
            self.waiting.clear();
        }
    }
}
