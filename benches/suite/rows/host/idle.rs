//! What groups cost that have nothing to do, and how many there can be.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use raft_disk::{Node, Store};

use super::HOSTS;
use super::ours::{Counter, Trio};
use crate::contenders::OURS;
use crate::process;
use crate::report::Table;
use crate::report::Target::{AtMost, Lower, Within};
use crate::rows::{Bench, Scratch, silent};

const NODES: &str = "a Node each";
const CPU: &str = "CPU µs a tick";
const SENT: &str = "messages a tick";
const FAILOVER: &str = "timeouts to new leaders";
const TICKS: u64 = 40;

fn stores(scratch: &Scratch, name: &str) -> Result<Vec<Store>> {
    HOSTS.iter().map(|id| Ok(Store::create(scratch.dir(&format!("{name}-{id}"))?)?)).collect()
}

/// The whole process's, in microseconds.
fn cpu_of_a_tick(mut tick: impl FnMut() -> Result<()>) -> Result<f64> {
    let before = process::cpu_time();
    (0..TICKS).try_for_each(|_| tick())?;
    Ok((process::cpu_time() - before).as_secs_f64() * 1e6 / TICKS as f64)
}

/// Drops the third host, and judges how long its groups are without a leader.
fn fail_over(trio: &mut Trio, table: &mut Table) -> Result<()> {
    trio.hosts.pop();
    let ticks = trio.tick_until(Trio::have_leaders)?;
    table.put(OURS, FAILOVER, ticks as f64 / raft::Config::default().election_tick as f64);
    table.check(FAILOVER, AtMost(3.0));
    Ok(())
}

pub fn cost(bench: &Bench) -> Result<Table> {
    let (scratch, groups) = (bench.scratch()?, bench.scaled(10_000));
    let mut table = Table::new(format!("{groups} idle groups on three hosts, all on one thread"));
    for (line, groups) in [("a hundredth", groups.div_ceil(100)), (OURS, groups)] {
        let mut trio = Trio::found(stores(&scratch, line)?, groups)?;
        trio.fall_asleep()?;
        let before = trio.bundles;
        table.put(line, CPU, cpu_of_a_tick(|| trio.tick(Duration::ZERO))?);
        table.put(line, SENT, (trio.bundles - before) as f64 / TICKS as f64);
        if line == OURS {
            fail_over(&mut trio, &mut table)?;
        }
    }

    let mut nodes = Vec::new();
    for (id, store) in HOSTS.into_iter().zip(stores(&scratch, "nodes")?) {
        let mut batch = store.batch();
        for group in 0..groups {
            let storage = batch.create_group(group)?;
            batch.bootstrap(&storage, (HOSTS, []))?;
        }
        batch.finish()?;
        let start =
            |it| Node::new(store.group(it)?, &raft::Config::new(id), Counter::default(), &silent());
        nodes.push((0..groups).map(start).collect::<Result<Vec<_>, _>>()?);
    }
    let mut sent = 0;
    let mut tick = |nodes: &mut Vec<Vec<Node<Counter>>>| {
        for group in 0..groups as usize {
            let mut messages = Vec::new();
            for node in nodes.iter_mut().map(|it| &mut it[group]) {
                node.tick()?;
                node.poll(std::task::Waker::noop(), |message| messages.push(message))?;
            }
            while let Some(message) = messages.pop() {
                let node = &mut nodes[message.to as usize - 1][group];
                node.step(message)?;
                node.poll(std::task::Waker::noop(), |message| messages.push(message))?;
                sent += 1;
            }
        }
        Ok(std::mem::take(&mut sent))
    };
    nodes[0].iter_mut().try_for_each(Node::campaign)?;
    (0..3 * TICKS).try_for_each(|_| tick(&mut nodes).map(drop))?;
    ensure!(
        nodes.iter().flatten().filter(|it| it.is_leader()).count() as u64 == groups,
        "no leaders"
    );
    let mut messages = 0;
    table.put(NODES, CPU, cpu_of_a_tick(|| tick(&mut nodes).map(|sent: u64| messages += sent))?);
    table.put(NODES, SENT, messages as f64 / TICKS as f64);
    table.check(CPU, Lower(50.0, NODES));
    table.check(SENT, Within(1.0, "a hundredth"));
    Ok(table)
}

pub fn scale(bench: &Bench) -> Result<Table> {
    let (scratch, groups) = (bench.scratch()?, bench.scaled(100_000));
    let mut table = Table::new(format!("{groups} groups on three hosts, all on one thread"));
    let (memory, mut began) = (process::resident_bytes()?, Instant::now());
    let mut lap = || std::mem::replace(&mut began, Instant::now()).elapsed().as_secs_f64();
    let mut trio = Trio::found(stores(&scratch, OURS)?, groups)?;
    table.put(OURS, "s to found and elect", lap());
    trio.fall_asleep()?;
    lap();
    trio.finish((0..groups).map(|group| trio.hosts[0].group(group).propose([7; 256])).collect())?;
    table.put(OURS, "s to write to all", lap());
    trio.fall_asleep()?;
    let held = process::resident_bytes()?.saturating_sub(memory);
    table.put(OURS, "KiB a replica", held as f64 / 1024.0 / (3 * groups) as f64);
    fail_over(&mut trio, &mut table)?;
    Ok(table)
}
