//! The example server as processes on loopback: killed under load, grown and shrunk. What its clients
//! see must be linearizable.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::thread;
use std::time::{Duration, Instant};

use raft_disk::{NodeOptions, Options};

use crate::sim::Register;

const KEYS: u64 = 400;

/// Not a test: what the test binary does when it is started as a node.
#[test]
#[ignore = "started by the test below"]
fn node_process() {
    let Ok(arguments) = std::env::var("KV_NODE") else { return };
    let [id, dir, addresses @ ..] = &arguments.lines().collect::<Vec<_>>()[..] else { panic!() };
    // A node must not outlive the test, however that ends.
    thread::spawn(|| std::process::exit(std::io::stdin().lines().count() as i32));
    // Slow enough that a transfer can be caught in the middle.
    let options = Options::new().segment_bytes(1 << 20).snapshot_chunk_bytes(16 << 10);
    let storage = options.snapshot_bytes_per_second(4 << 20).open_or_create(dir).unwrap();
    let id = id.parse().unwrap();
    let mut options = NodeOptions::new().compact_after(500, u64::MAX).keep_entries(10);
    if id <= 3 {
        storage.bootstrap((1..=3, [])).unwrap();
        options = options.addresses((1..=3).zip(addresses));
    }
    let server = crate::server::run(id, addresses[id as usize - 1], storage, options);
    tokio::runtime::Runtime::new().unwrap().block_on(server).unwrap();
}

/// Killed with SIGKILL when dropped.
struct Process(Child);

impl Process {
    fn start(root: &Path, id: usize, addresses: &[String]) -> Option<Self> {
        let dir = root.join(id.to_string());
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", "--nocapture", "processes::node_process"]);
        command.env("KV_NODE", format!("{id}\n{}\n{}", dir.display(), addresses.join("\n")));
        Some(Process(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let exited = self.0.try_wait().unwrap();
        self.0.kill().unwrap();
        self.0.wait().unwrap();
        assert!(exited.is_none() || thread::panicking(), "a node ended by itself");
    }
}

/// `None` if the command may have been given, and had no answer.
fn ask(link: &mut Option<BufReader<TcpStream>>, address: &str, command: &str) -> Option<String> {
    let connect = || TcpStream::connect(address).ok().map(BufReader::new);
    let Some(mut stream) = link.take().or_else(connect) else { return Some("error".into()) };
    stream.get_mut().write_all(format!("{command}\n").as_bytes()).ok()?;
    let mut answer = String::new();
    stream.read_line(&mut answer).ok()?;
    let answer = answer.strip_suffix('\n').filter(|&answer| answer != "unknown")?;
    *link = Some(stream);
    Some(answer.into())
}

#[track_caller]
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

/// What was found if that is known, what was written, and the times of call and return.
type Call = (Option<u64>, Option<u64>, i64, i64);

#[derive(Default)]
struct History {
    clock: AtomicI64,
    is_over: AtomicBool,
    /// By key.
    calls: Mutex<BTreeMap<u64, Vec<Call>>>,
}

impl History {
    /// Tells whether it was answered.
    fn call(
        &self,
        link: &mut Option<BufReader<TcpStream>>,
        address: &str,
        key: u64,
        writes: bool,
    ) -> bool {
        let began = self.clock.fetch_add(1, SeqCst) + 1;
        let written = writes.then_some(began as u64);
        let command =
            written.map_or(format!("get {key}"), |value| format!("put {key}={value:05000}"));
        let found = match ask(link, address, &command) {
            Some(answer) if answer.starts_with("error") => return false,
            answer => {
                answer.map(|it| it.strip_prefix("value ").map_or(0, |it| it.parse().unwrap()))
            }
        };
        let ended = if found.is_some() { self.clock.fetch_add(1, SeqCst) + 1 } else { i64::MAX };
        if found.is_some() || writes {
            self.calls.lock().unwrap().entry(key).or_default().push((found, written, began, ended));
        }
        found.is_some()
    }

    fn answers(&self) -> usize {
        self.calls.lock().unwrap().values().flatten().filter(|call| call.0.is_some()).count()
    }
}

struct StopOnDrop<'a>(&'a History);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

#[test]
fn the_example_server_is_linearizable_under_sigkill_and_membership_changes() {
    let root = tempfile::tempdir().unwrap();
    // Below the ephemeral range, so that no outgoing connection takes the port of a node that is down.
    let ports = (0..100).map(|_| format!("127.0.0.1:{}", fastrand::u16(20_000..30_000)));
    let free =
        Vec::from_iter(ports.filter_map(|it| Some((TcpListener::bind(&it).ok()?, it))).take(4));
    let addresses = Vec::from_iter(free.into_iter().map(|(_, address)| address));
    let start = |id| Process::start(root.path(), id, &addresses);
    let say =
        |id: usize, command: &str| ask(&mut None, &addresses[id - 1], command).unwrap_or_default();
    let leader = || {
        eventually("a leader", || (1..=4).find(|&id| say(id, "status").contains("role: Leader")))
    };
    let (mut nodes, history) = ([1, 2, 3, 4].map(start), History::default());

    thread::scope(|scope| {
        let _stop = StopOnDrop(&history);
        for address in [0, 0, 1, 1, 2, 2].map(|at| &addresses[at]) {
            let (history, mut link) = (&history, None);
            scope.spawn(move || {
                while !history.is_over.load(SeqCst) {
                    let key =
                        if fastrand::bool() { fastrand::u64(..3) } else { fastrand::u64(..KEYS) };
                    history.call(&mut link, address, key, fastrand::bool());
                    thread::sleep(Duration::from_millis(2));
                }
            });
        }
        let go_on = |count: usize| {
            let wanted = history.answers() + count;
            eventually("clients are answered", || (history.answers() >= wanted).then_some(()));
        };
        for _ in 0..3 {
            go_on(700);
            let victim = leader();
            nodes[victim - 1] = None;
            nodes[victim - 1] = start(victim);
        }
        let add = scope.spawn(|| {
            eventually("it is added", || {
                (say(2, &format!("add 4={}", addresses[3])) == "ok").then_some(())
            })
        });
        eventually("a snapshot is arriving", || {
            let status = say(4, "status");
            let bytes = status.split_once("bytes: ")?.1.split_once(',')?.0.parse::<u64>().ok()?;
            (bytes > 100_000).then_some(())
        });
        nodes[3] = None;
        nodes[3] = start(4);
        add.join().unwrap();
        eventually("it is removed", || (say(4, "remove 1") == "ok").then_some(()));
        eventually("it may stop", || say(1, "status").contains("standing: Removed").then_some(()));
        go_on(300);
    });

    drop(nodes);
    let _nodes = [3, 4].map(start);
    let mut link = None;
    for key in 0..KEYS {
        eventually("a last read", || {
            history.call(&mut link, &addresses[3], key, false).then_some(())
        });
    }
    for (key, calls) in history.calls.into_inner().unwrap() {
        let operation =
            |(found, written, began, ended)| Register::operation((found, written), began, ended);
        assert!(
            porcupine_rs::check_operations(&Vec::from_iter(calls.into_iter().map(operation))),
            "key {key}"
        );
    }
}
