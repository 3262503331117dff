//! Three `Host`s, and a way to run them in step on one thread.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Wake, Waker};
use std::time::Duration;

use anyhow::{Result, ensure};
use raft::eraftpb::{Entry, Message};
use raft_disk::{Bundle, Host, NodeOptions, Request, SnapshotReader, StateMachine, Store, View};

use super::HOSTS;
use crate::rows::silent;

pub const RESTORE_TIME: Duration = Duration::from_secs(5);
pub static RESTORES: AtomicU64 = AtomicU64::new(0);

/// It counts its entries, and is slow to restore.
#[derive(Default)]
pub struct Counter(u64);

impl StateMachine for Counter {
    fn apply(&mut self, _: &Entry) -> io::Result<()> {
        self.0 += 1;
        Ok(())
    }

    fn freeze(&mut self) -> io::Result<View> {
        let count = self.0;
        Ok(Box::new(move |snapshot| snapshot.write_all(&count.to_le_bytes())))
    }

    fn restore(&mut self, snapshot: &mut SnapshotReader) -> io::Result<()> {
        RESTORES.fetch_add(1, Relaxed);
        std::thread::sleep(RESTORE_TIME);
        let mut count = [0; 8];
        snapshot.read_exact(&mut count).map(|()| self.0 = u64::from_le_bytes(count))
    }
}

pub enum Mail {
    Bundle(Bundle),
    Messages(Vec<(usize, Message)>),
    Wake,
}

pub struct Mailbox(pub Sender<Mail>);

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(Mail::Wake);
    }
}

pub struct Trio {
    pub hosts: Vec<Host<Counter>>,
    pub bundles: u64,
    waker: Waker,
    wakes: Receiver<Mail>,
}

impl Trio {
    /// Returns once every group has a leader.
    pub fn found(stores: Vec<Store>, groups: u64) -> Result<Self> {
        let start = |(id, store)| {
            let machines = |_| Ok(Counter::default());
            Host::new(store, &raft::Config::new(id), machines, &silent(), NodeOptions::new())
        };
        let hosts = HOSTS.into_iter().zip(stores).map(start).collect::<Result<Vec<_>, _>>()?;
        let (sender, wakes) = mpsc::channel();
        let mut trio = Trio { hosts, bundles: 0, waker: Arc::new(Mailbox(sender)).into(), wakes };
        let found = |host: &Host<_>| {
            Vec::from_iter((0..groups).map(|it| host.handle().found_group(it, (HOSTS, []))))
        };
        trio.finish(trio.hosts.iter().flat_map(found).collect())?;
        trio.tick_until(Trio::have_leaders)?;
        Ok(trio)
    }

    pub fn have_leaders(&self) -> bool {
        let leads =
            |group| HOSTS.iter().zip(&self.hosts).any(|(&id, it)| it.leader(group) == Some(id));
        self.hosts[0].groups().all(leads)
    }

    /// Polls until nothing is sent and nothing has woken for `patience`.
    pub fn settle(&mut self, patience: Duration) -> Result<()> {
        loop {
            self.wakes.try_iter().for_each(drop);
            let mut bundles = Vec::new();
            self.hosts
                .iter_mut()
                .try_for_each(|it| it.poll(&self.waker, |bundle| bundles.push(bundle)))?;
            if bundles.is_empty() && self.wakes.recv_timeout(patience).is_err() {
                return Ok(());
            }
            self.bundles += bundles.len() as u64;
            for bundle in bundles {
                self.hosts
                    .get_mut(bundle.to() as usize - 1)
                    .map_or(Ok(()), |it| it.step(bundle))?;
            }
        }
    }

    pub fn tick(&mut self, patience: Duration) -> Result<()> {
        self.hosts.iter_mut().for_each(Host::tick);
        self.settle(patience)
    }

    /// A tick lasts until all has been done that it caused. Returns how many it took.
    pub fn tick_until(&mut self, mut is_done: impl FnMut(&Self) -> bool) -> Result<u64> {
        let mut ticks = 0;
        while !is_done(self) {
            ensure!(ticks < 1000, "the hosts have stalled");
            self.tick(Duration::from_millis(5))?;
            ticks += 1;
        }
        Ok(ticks)
    }

    pub fn finish(&mut self, mut requests: Vec<Request<()>>) -> Result<()> {
        let mut outcome = Ok(());
        self.settle(Duration::from_millis(5))?;
        self.tick_until(|_| {
            requests.retain_mut(|it| {
                it.try_take().map(|it| _ = it.map_err(|error| outcome = Err(error))).is_none()
            });
            requests.is_empty()
        })?;
        Ok(outcome?)
    }

    pub fn fall_asleep(&mut self) -> Result<u64> {
        self.tick_until(|trio| trio.hosts.iter().all(|host| host.groups_awake() == 0))
    }
}
