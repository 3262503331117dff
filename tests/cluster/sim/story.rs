//! Short words for tests that tell one story about group 0.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

use raft::Storage;
use raft_disk::{DiskStorage, Handle, Host, Node, ProblemKind, Request, Result, Status};

use super::machine::{Machine, Probe, command};
use super::{Running, Setup, World};

impl World {
    /// All servers run, and node 1 leads.
    pub fn founded(setup: Setup) -> Self {
        let mut world = World::new(setup);
        world.ids().into_iter().for_each(|id| world.start(id));
        world.lead(1);
        world
    }

    pub fn node(&mut self, id: u64) -> &mut Node<Machine, u64> {
        // Whoever calls a node directly polls it afterwards.
        self.servers[&id].alarm.0.store(true, Relaxed);
        let Some(Running::Node(node)) = &mut self.server(id).running else {
            panic!("{id} is no node")
        };
        node
    }

    pub fn host(&mut self, id: u64) -> &mut Host<Machine, u64> {
        let Some(Running::Host(host)) = &mut self.server(id).running else {
            panic!("{id} is no host")
        };
        host
    }

    pub fn handle(&self, id: u64) -> Handle<Machine, u64> {
        self.running(id).unwrap().handle(0)
    }

    pub fn status(&self, id: u64) -> Status {
        self.status_in(id, 0).unwrap()
    }

    pub fn problems(&self, id: u64) -> Vec<(ProblemKind, Option<u64>)> {
        self.status(id).problems.iter().map(|problem| (problem.kind, problem.peer)).collect()
    }

    pub fn storage(&self, id: u64) -> DiskStorage {
        self.running(id).unwrap().store().group(0).unwrap()
    }

    pub fn first_index(&self, id: u64) -> u64 {
        self.storage(id).first_index().unwrap()
    }

    pub fn probe(&self, id: u64) -> MutexGuard<'_, Probe> {
        self.servers[&id].probes[&0].lock()
    }

    pub fn bytes_to(&self, id: u64) -> u64 {
        self.network.bytes_to.get(&id).copied().unwrap_or(0)
    }

    #[track_caller]
    pub fn outcome<T>(&mut self, mut request: Request<T>) -> Result<T> {
        let mut outcome = None;
        self.run_until("the request ends", 3000, |_| {
            outcome = request.try_take();
            outcome.is_some()
        });
        outcome.unwrap()
    }

    /// Makes a request of a node, and runs until it has ended.
    #[track_caller]
    pub fn ask<T>(
        &mut self,
        id: u64,
        request: impl FnOnce(Handle<Machine, u64>) -> Request<T>,
    ) -> Result<T> {
        let request = request(self.handle(id));
        self.outcome(request)
    }

    #[track_caller]
    pub fn lead(&mut self, id: u64) {
        self.run_until("a leader", 100, |world| world.status(id).leader.is_some());
        self.ask(id, |node| node.transfer_leader(id)).unwrap();
        self.rounds(2);
    }

    /// Proposes a write of `len` bytes at a node.
    pub fn propose(&mut self, id: u64, len: usize) -> Request<u64> {
        let value = self.next_value();
        self.handle(id).propose(command(0, value, len))
    }

    #[track_caller]
    pub fn write_sized(&mut self, id: u64, count: usize, len: usize) {
        let requests = Vec::from_iter((0..count).map(|_| self.propose(id, len)));
        requests.into_iter().for_each(|request| _ = self.outcome(request).unwrap());
    }

    #[track_caller]
    pub fn write(&mut self, id: u64, count: usize) {
        self.write_sized(id, count, 100);
    }

    #[track_caller]
    pub fn catch_up(&mut self, id: u64) -> u64 {
        self.run_until("it has caught up", 3000, |world| world.has_all(id, 0))
    }

    /// Lets ten election timeouts pass, in which none of these may lead.
    #[track_caller]
    pub fn assert_never_leads(&mut self, ids: &[u64]) {
        for _ in 0..10 * super::ELECTION_TICKS {
            self.round();
            ids.iter().for_each(|&id| assert_ne!(self.status(id).leader, Some(id)));
        }
    }
}
