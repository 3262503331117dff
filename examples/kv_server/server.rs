//! The whole server, beside its state machine and its transport.

use std::error::Error;
use std::time::Duration;

use raft_disk::{DiskStorage, Handle, Node, NodeOptions, Result};

use super::kv::{KeyValues, Value};
use super::net::{self, Peers};

pub type Kv = Handle<KeyValues, Value>;

pub async fn run(
    id: u64,
    address: &str,
    storage: DiskStorage,
    options: NodeOptions,
) -> Result<(), Box<dyn Error>> {
    let (config, logger) = (raft::Config::new(id), slog::Logger::root(slog::Discard, slog::o!()));
    let node = Node::with_options(storage, &config, KeyValues::default(), &logger, options)?;
    net::listen(address, node.handle().clone()).await?;
    let clock = node.handle().clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            clock.tick();
        }
    });
    let mut peers = Peers::default();
    Ok(node.run(|message, address| peers.send(message, address)).await?)
}

pub async fn answer(kv: &Kv, line: &str) -> String {
    match obey(kv, line.trim()).await {
        Ok(answer) => answer,
        Err(raft_disk::Error::OutcomeUnknown) => "unknown".into(),
        Err(error) => format!("error {error}"),
    }
}

async fn obey(kv: &Kv, line: &str) -> Result<String> {
    let show = |value: Value| value.map_or("none".into(), |value| format!("value {value}"));
    let (verb, rest) = line.split_once(' ').unwrap_or((line, ""));
    let (rest, key) = (rest.trim(), rest.trim().to_string());
    let done = match (verb, member(rest), rest.parse()) {
        ("put", ..) if rest.contains('=') => return kv.propose(rest).await.map(show),
        ("get", ..) => return kv.read(move |kv| kv.map.get(&*key).cloned()).await.map(show),
        ("status", ..) => return kv.status().await.map(|status| format!("{status:?}")),
        ("add", Some((id, address)), _) => kv.add_voter(id, address),
        ("remove", _, Ok(id)) => kv.remove(id),
        ("stop", ..) => kv.shutdown(),
        _ => {
            return Ok(
                "error say put KEY=VALUE, get KEY, add ID=ADDRESS, remove ID, status or stop"
                    .into(),
            );
        }
    };
    done.await.map(|()| "ok".into())
}

/// Parses `ID=ADDRESS`.
pub fn member(text: &str) -> Option<(u64, &str)> {
    text.split_once('=').and_then(|(id, address)| Some((id.parse().ok()?, address)))
}
