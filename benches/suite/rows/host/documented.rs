//! The Ready loop of raft-rs's documentation for many groups, batched by hand: only groups with input
//! are looked at, their Readys share one write, and their messages one send.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use raft::RawNode;
use raft::eraftpb::{Entry, Message};

use super::busy::{Post, Shards};
use super::ours::Mail;
use crate::contenders::{Contender, Save};
use crate::rows::cluster::Log;
use crate::rows::silent;

pub struct Documented {
    store: Arc<dyn Contender>,
    nodes: Vec<RawNode<Log>>,
    touched: BTreeSet<usize>,
}

impl Documented {
    /// The store's group 0 is the one that has aged it.
    pub fn new(store: Arc<dyn Contender>, id: u64, groups: usize) -> Result<Self> {
        let config =
            raft::Config { max_size_per_msg: 1 << 20, batch_append: true, ..raft::Config::new(id) };
        let start = |group| RawNode::new(&config, Log::new(store.clone(), group + 1), &silent());
        let mut nodes = (0..groups).map(start).collect::<Result<Vec<_>, _>>()?;
        let touched = BTreeSet::from_iter((id as usize - 1..groups).step_by(3));
        touched.iter().try_for_each(|&group| nodes[group].campaign())?;
        Ok(Documented { store, nodes, touched })
    }
}

fn send(post: &Post, outbox: &mut [Vec<(usize, Message)>; 3]) {
    for (to, messages) in (1..).zip(outbox).filter(|(_, messages)| !messages.is_empty()) {
        post.send(to, Mail::Messages(std::mem::take(messages)));
    }
}

impl Shards for Documented {
    fn receive(&mut self, mail: Mail) -> Result<()> {
        let Mail::Messages(messages) = mail else { return Ok(()) };
        for (group, message) in messages {
            self.nodes[group].step(message)?;
            self.touched.insert(group);
        }
        Ok(())
    }

    fn leads(&self, group: usize) -> bool {
        self.nodes[group].raft.state == raft::StateRole::Leader
    }

    fn propose(&mut self, group: usize, data: Vec<u8>) -> Result<()> {
        self.touched.insert(group);
        Ok(self.nodes[group].propose(Vec::new(), data)?)
    }

    fn work(&mut self, post: &Post, done: &mut dyn FnMut(usize)) -> Result<()> {
        let (mut outbox, mut readys, mut saves) =
            (<[Vec<_>; 3]>::default(), Vec::new(), Vec::new());
        let queue = |outbox: &mut [Vec<_>; 3], group, messages: Vec<Message>| {
            messages.into_iter().for_each(|it| outbox[it.to as usize - 1].push((group, it)));
        };
        let mut apply = |group, leads: bool, entries: Vec<Entry>| {
            entries.iter().filter(|it| leads && !it.data.is_empty()).for_each(|_| done(group));
        };
        for group in std::mem::take(&mut self.touched) {
            let (leads, node) = (self.leads(group), &mut self.nodes[group]);
            if !node.has_ready() {
                continue;
            }
            let mut ready = node.ready();
            queue(&mut outbox, group, ready.take_messages());
            apply(group, leads, ready.take_committed_entries());
            let save: Save = node.mut_store().accept(ready.take_entries(), ready.hs());
            saves.extend(ready.must_sync().then_some(save));
            readys.push((group, leads, ready));
        }
        send(post, &mut outbox);
        if !saves.is_empty() {
            self.store.save(&saves)?;
        }
        for (group, leads, mut ready) in readys {
            queue(&mut outbox, group, ready.take_persisted_messages());
            let mut light = self.nodes[group].advance(ready);
            queue(&mut outbox, group, light.take_messages());
            apply(group, leads, light.take_committed_entries());
            self.nodes[group].advance_apply();
        }
        send(post, &mut outbox);
        Ok(())
    }
}
