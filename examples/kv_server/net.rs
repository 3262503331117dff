//! The transport. It knows nothing of snapshots: they are messages like any other.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::task::Wake;
use std::thread;

use protobuf::Message as _;
use raft::eraftpb::Message;

/// A peer opens with this line. After it come messages, each with its length in four bytes.
const PEER: &str = "raft\n";
const LONGEST_MESSAGE: u64 = 4 << 20;
const LONGEST_LINE: u64 = 1 << 20;

pub enum Event {
    Message(Box<Message>),
    Command(String, Sender<String>),
    Wake,
}

/// Wakes the server's loop when the storage has finished something.
pub struct Alarm(pub SyncSender<Event>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        // If the queue is full, the loop is about to run anyway.
        let _ = self.0.try_send(Event::Wake);
    }
}

pub fn listen(address: SocketAddr, events: SyncSender<Event>) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let events = events.clone();
            thread::spawn(move || serve(&stream, &events));
        }
    });
    Ok(())
}

fn serve(mut stream: &TcpStream, events: &SyncSender<Event>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = String::new();
        reader.by_ref().take(LONGEST_LINE).read_line(&mut line)?;
        if line == PEER {
            return receive(reader, events);
        }
        if !line.ends_with('\n') {
            return Ok(());
        }
        let (reply, answer) = mpsc::channel();
        events.send(Event::Command(line.trim().into(), reply)).map_err(io::Error::other)?;
        let answer = answer.recv().unwrap_or_else(|_| "error the outcome is unknown".into());
        stream.write_all(format!("{answer}\n").as_bytes())?;
    }
}

fn receive(mut reader: impl Read, events: &SyncSender<Event>) -> io::Result<()> {
    loop {
        let mut len = [0; 4];
        reader.read_exact(&mut len)?;
        let len = u32::from_le_bytes(len);
        if u64::from(len) > LONGEST_MESSAGE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (mut bytes, mut message) = (vec![0; len as usize], Box::<Message>::default());
        reader.read_exact(&mut bytes)?;
        message.merge_from_bytes(&bytes)?;
        events.send(Event::Message(message)).map_err(io::Error::other)?;
    }
}

/// A queue to a peer. What cannot be sent is lost, which raft and the transfers allow for.
pub fn connect(address: SocketAddr) -> SyncSender<Message> {
    let (queue, messages) = mpsc::sync_channel::<Message>(1024);
    let forward = move |first: Message, rest: &mpsc::Receiver<Message>| -> io::Result<()> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.write_all(PEER.as_bytes())?;
        for message in [first].into_iter().chain(rest) {
            let bytes = message.write_to_bytes()?;
            stream.write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat())?;
        }
        Ok(())
    };
    thread::spawn(move || messages.iter().for_each(|first| _ = forward(first, &messages)));
    queue
}
