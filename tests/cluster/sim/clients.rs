//! Clients that read and write through requests, and the check of what they saw.

use std::collections::BTreeMap;

use porcupine_rs::{Model, Operation};
use raft_disk::{Error, Request, Result};

use super::machine::{KEYS, command};
use super::world::World;

const AT_ONCE: usize = 8;

#[derive(Clone, Debug)]
pub struct Register;

/// What an operation found in its register, if that is known, and what it wrote there, if anything.
pub type Swap = (Option<u64>, Option<u64>);

impl Model for Register {
    type State = u64;
    type Op = Swap;
    type Metadata = ();

    fn init() -> u64 {
        0
    }

    fn step(state: &u64, &(found, written): &Swap) -> (bool, u64) {
        (found.is_none_or(|found| found == *state), written.unwrap_or(*state))
    }
}

impl Register {
    pub fn operation(op: Swap, call_time: i64, return_time: i64) -> Operation<Register> {
        Operation { client_id: None, call_time, return_time, op, metadata: None }
    }
}

#[derive(Clone, Copy)]
struct Call {
    group: u64,
    key: usize,
    written: Option<u64>,
    began: i64,
}

#[derive(Default)]
pub struct Clients {
    /// It counts calls and returns, so that no two have the same time.
    clock: i64,
    open: Vec<(Call, Request<u64>)>,
    ended: Vec<(Call, i64, Result<u64>)>,
}

impl Clients {
    /// Begins a read or a write at a server, if that runs and a client is free.
    pub fn begin(&mut self, world: &mut World, id: u64, group: u64, writes: bool) {
        let Some(handle) =
            world.running(id).filter(|_| self.open.len() < AT_ONCE).map(|it| it.handle(group))
        else {
            return;
        };
        let (key, written) = (world.rng.usize(..KEYS), writes.then(|| world.next_value()));
        let longest = if world.rng.u8(..50) == 0 { 100_000 } else { 200 };
        let request = match written {
            Some(value) => handle.propose(command(key, value, world.rng.usize(..longest))),
            None => handle.read(move |machine| machine.get(key)),
        };
        self.clock += 1;
        self.open.push((Call { group, key, written, began: self.clock }, request));
    }

    /// Notes the requests that have ended, and tells whether all have.
    pub fn collect(&mut self) -> bool {
        self.clock += 1;
        self.open.retain_mut(|(call, request)| {
            request
                .try_take()
                .map(|outcome| self.ended.push((*call, self.clock, outcome)))
                .is_none()
        });
        self.open.is_empty()
    }

    /// Returns how many were done, refused and unknown.
    pub fn check(mut self, world: &World) -> [u64; 3] {
        self.collect();
        let open = self.open.into_iter().map(|(call, _)| (call, 0, Err(Error::OutcomeUnknown)));
        let (mut registers, mut counts) = (BTreeMap::<_, Vec<_>>::new(), [0; 3]);
        for (Call { group, key, written, began }, ended, outcome) in
            self.ended.into_iter().chain(open)
        {
            let replaced =
                written.and_then(|it| world.histories[&group].lock().replaced.get(&it).copied());
            let (kind, seen) = match outcome {
                Ok(found) => (0, Some((found, ended))),
                Err(Error::OutcomeUnknown) => (2, replaced.map(|found| (found, i64::MAX))),
                Err(error) => {
                    assert!(
                        matches!(error, Error::Refused { .. } | Error::NoSuchGroup { .. }),
                        "{error}"
                    );
                    assert_eq!(replaced, None, "{written:?} has taken effect, and was {error}");
                    (1, None)
                }
            };
            counts[kind] += 1;
            let operation = seen
                .map(|(found, ended)| Register::operation((Some(found), written), began, ended));
            registers.entry((group, key)).or_default().extend(operation);
        }
        for (register, history) in registers {
            assert!(porcupine_rs::check_operations(&history), "{register:?} is not linearizable");
        }
        counts
    }
}
