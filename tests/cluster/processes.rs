//! The example server as three processes on loopback, killed under load.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use raft_disk::{NodeOptions, Options};

/// Not a test: what the test binary does when it is started as a node.
#[test]
#[ignore = "started by `every_acknowledged_write_survives_sigkill`"]
fn node_process() {
    let Ok(arguments) = std::env::var("KV_NODE") else { return };
    let [id, dir, addresses @ ..] = &arguments.split('\n').collect::<Vec<_>>()[..] else {
        panic!()
    };
    // A node must not outlive the test, however that ends.
    thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    let addresses: Vec<_> = addresses.iter().map(|address| address.parse().unwrap()).collect();
    // Slow enough that a transfer can be caught in the middle.
    let options = Options::new()
        .segment_bytes(1 << 20)
        .snapshot_chunk_bytes(16 << 10)
        .snapshot_bytes_per_second(8 << 20);
    let node_options = NodeOptions::new().compact_after(500, u64::MAX).keep_entries(10);
    crate::server::run(
        id.parse().unwrap(),
        options.open_or_create(dir).unwrap(),
        &addresses,
        node_options,
    )
    .unwrap();
}

/// Killed with SIGKILL when dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let exited = self.0.try_wait().unwrap();
        self.0.kill().unwrap();
        self.0.wait().unwrap();
        assert!(exited.is_none() || thread::panicking(), "a node ended by itself");
    }
}

struct Client<'a> {
    addresses: &'a [SocketAddr],
    at: usize,
    link: Option<BufReader<TcpStream>>,
}

impl<'a> Client<'a> {
    fn new(addresses: &'a [SocketAddr], at: usize) -> Self {
        Client { addresses, at, link: None }
    }

    fn ask(&mut self, command: &str) -> Option<String> {
        let connect = || TcpStream::connect(self.addresses[self.at]).ok().map(BufReader::new);
        let mut link = self.link.take().or_else(connect)?;
        link.get_ref().set_read_timeout(Some(Duration::from_secs(2))).unwrap();
        link.get_mut().write_all(format!("{command}\n").as_bytes()).ok()?;
        let mut answer = String::new();
        link.read_line(&mut answer).ok()?;
        let answer = answer.strip_suffix('\n').filter(|answer| !answer.starts_with("error"))?;
        self.link = Some(link);
        Some(answer.into())
    }

    fn ask_leader(&mut self, command: &str) -> String {
        eventually("a leader answers", || {
            let answer = self.ask(command);
            self.at = (self.at + usize::from(answer.is_none())) % self.addresses.len();
            answer
        })
    }

    fn status(&mut self, field: &str) -> Option<usize> {
        self.ask("status")?
            .split(' ')
            .find_map(|pair| pair.strip_prefix(field)?.strip_prefix('=')?.parse().ok())
    }
}

fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "never: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

fn value(key: usize) -> String {
    format!("{key:02000}")
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn every_acknowledged_write_survives_sigkill() {
    let root = tempfile::tempdir().unwrap();
    // Below the ephemeral range, so that no outgoing connection takes the port of a node that is down.
    let ports = (0..100).map(|_| SocketAddr::from(([127, 0, 0, 1], fastrand::u16(20_000..30_000))));
    let free: Vec<_> =
        ports.filter_map(|address| TcpListener::bind(address).ok()).take(3).collect();
    let addresses: Vec<_> =
        free.into_iter().map(|listener| listener.local_addr().unwrap()).collect();
    let start = |at: usize| {
        let dir = root.path().join(at.to_string());
        let arguments = format!(
            "{}\n{}\n{}\n{}\n{}",
            at + 1,
            dir.display(),
            addresses[0],
            addresses[1],
            addresses[2]
        );
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--exact", "--nocapture", "processes::node_process"])
            .env("KV_NODE", arguments);
        Some(Process(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap()))
    };
    let status = |at: usize, field: &str| Client::new(&addresses, at).status(field);
    let leader =
        || eventually("a leader", || (0..3).find(|&at| status(at, "leader") == Some(at + 1)));
    let mut nodes = [0, 1, 2].map(start);

    // Each key is put until it is acknowledged, so in the end all below `keys` are.
    let (keys, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = StopOnDrop(&stop);
        for _ in 0..4 {
            scope.spawn(|| {
                let mut client = Client::new(&addresses, 0);
                while !stop.load(Relaxed) {
                    let key = keys.fetch_add(1, Relaxed);
                    assert_eq!(client.ask_leader(&format!("put {key}={}", value(key))), "ok");
                    thread::sleep(Duration::from_millis(2));
                }
            });
        }
        let write = |count: usize| {
            let wanted = keys.load(Relaxed) + count;
            eventually("writes go on", || (keys.load(Relaxed) >= wanted).then_some(()));
        };
        for _ in 0..3 {
            write(200);
            let victim = leader();
            nodes[victim] = None;
            nodes[victim] = start(victim);
        }
        let receiver = (leader() + 1) % 3;
        nodes[receiver] = None;
        write(2000);
        nodes[receiver] = start(receiver);
        eventually("a snapshot is arriving", || {
            status(receiver, "receiving").filter(|&bytes| bytes > 1 << 20)
        });
        nodes[receiver] = None;
        nodes[receiver] = start(receiver);
        write(200);
    });

    drop(nodes);
    let _nodes = [0, 1, 2].map(start);
    let (keys, mut client) = (keys.into_inner(), Client::new(&addresses, 0));
    for key in 0..keys {
        assert_eq!(
            client.ask_leader(&format!("get {key}")),
            format!("value {}", value(key)),
            "key {key}"
        );
    }
    for at in 0..3 {
        eventually("every node has every key", || status(at, "keys").filter(|&held| held == keys));
    }
}
