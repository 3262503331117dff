//! The transport. It knows nothing of snapshots or requests: they are messages like any other.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use protobuf::Message as _;
use raft::eraftpb::Message;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::server::{self, Kv};

/// A peer opens with this line. After it come messages, each with its length in four bytes.
const PEER: &str = "raft\n";
const LONGEST_MESSAGE: u32 = 4 << 20;
const LONGEST_LINE: u64 = 1 << 20;

pub async fn listen(address: &str, kv: Kv) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => _ = tokio::spawn(serve(stream, kv.clone())),
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    });
    Ok(())
}

async fn serve(stream: TcpStream, kv: Kv) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut stream = BufReader::new(stream);
    loop {
        let mut line = String::new();
        (&mut stream).take(LONGEST_LINE).read_line(&mut line).await?;
        if line == PEER {
            return receive(stream, kv).await;
        }
        if !line.ends_with('\n') {
            return Ok(());
        }
        stream.write_all((server::answer(&kv, &line).await + "\n").as_bytes()).await?;
    }
}

async fn receive(mut stream: BufReader<TcpStream>, kv: Kv) -> io::Result<()> {
    while let len @ ..=LONGEST_MESSAGE = stream.read_u32().await? {
        let (mut bytes, mut message) = (vec![0; len as usize], Message::default());
        stream.read_exact(&mut bytes).await?;
        message.merge_from_bytes(&bytes)?;
        kv.step(message);
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// A queue to each address. What cannot be sent is lost, which raft and the transfers allow for.
#[derive(Default)]
pub struct Peers(HashMap<String, Sender<Message>>);

impl Peers {
    pub fn send(&mut self, message: Message, address: Option<&str>) {
        let Some(address) = address else { return };
        if self.0.get(address).is_none_or(Sender::is_closed) {
            let (queue, messages) = mpsc::channel(1024);
            tokio::spawn(forward(address.into(), messages));
            self.0.insert(address.into(), queue);
        }
        _ = self.0[address].try_send(message);
    }
}

async fn forward(address: String, mut messages: Receiver<Message>) -> io::Result<()> {
    let stream =
        tokio::time::timeout(Duration::from_secs(1), TcpStream::connect(address)).await??;
    stream.set_nodelay(true)?;
    let mut stream = BufWriter::new(stream);
    stream.write_all(PEER.as_bytes()).await?;
    while let Some(message) = messages.recv().await {
        let bytes = message.write_to_bytes()?;
        stream.write_u32(bytes.len() as u32).await?;
        stream.write_all(&bytes).await?;
        if messages.is_empty() {
            stream.flush().await?;
        }
    }
    Ok(())
}
