//! The steps that write, receive and install snapshots, and import groups.

use std::io::{Read, Write};
use std::rc::Rc;

use raft::Storage;
use raft::eraftpb::{ConfState, Message, MessageType, Snapshot};
use raft::storage::MemStorage;
use raft_disk::testing::SimFileSystem;
use raft_disk::{Error, Import, Result, SnapshotWriter};

use super::model::{Group, Image};
use super::observe::{NODE, start_node};
use super::world::{DIR, World};
use super::writes::Target;

/// A snapshot that is being written while other steps go on.
pub struct Draft {
    id: u64,
    pub image: Image,
    writer: SnapshotWriter,
}

/// Another node's snapshot, which stays on offer across crashes.
pub struct Parcel {
    id: u64,
    image: Rc<Image>,
    snapshot: Snapshot,
    stream: Vec<u8>,
}

fn compacted_storage(index: u64, term: u64, membership: &ConfState) -> MemStorage {
    let (storage, mut snapshot) = (MemStorage::new(), Snapshot::default());
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (index, term);
    metadata.set_conf_state(membership.clone());
    storage.wl().apply_snapshot(snapshot).unwrap();
    storage
}

impl World {
    fn body(&mut self) -> Vec<u8> {
        let most = self.dice.pick(&[0, 300, 3 << 10, 10 << 10]);
        self.dice.bytes(most)
    }

    /// Begins a snapshot, or ends the one that was begun.
    pub fn create_snapshot(&mut self) -> Result<()> {
        if self.draft.is_none() {
            let Target { id, group, storage } = self.target()?;
            let index = self.dice.within(group.base()..=group.commit);
            let Some(membership) = group.membership_at(index).cloned() else { return Ok(()) };
            let term = group.term_at(index).expect("it is committed");
            let image = Image { index, term, membership, body: self.body() };
            let mut writer = storage.create_snapshot(index)?;
            writer.write_all(&image.body)?;
            self.draft = Some(Draft { id, image, writer });
        }
        let Some(Draft { id, image, writer }) = self.draft.take_if(|_| !self.dice.one_in(3)) else {
            return Ok(());
        };
        let mut group = self.target_of(id).expect("a removal drops the draft").group;
        if image.index < group.base() {
            return match writer.finish().expect_err("the snapshot was overtaken") {
                Error::SnapshotOutOfDate { .. } => Ok(()),
                error => Err(error),
            };
        }
        group.publish(image.into());
        self.write(id, [group], || writer.finish())
    }

    fn draw_parcel(&mut self, id: u64, group: &Group) -> Result<Parcel> {
        let index = self.dice.within(group.commit + 1..=group.last() + 4);
        let term = group.term + u64::from(group.term == 0 || index <= group.last());
        let image = Image { index, term, membership: self.membership(index), body: self.body() };
        let source = compacted_storage(index, term, &image.membership);
        let import = Import::new(&source, index).with_state(&image.body[..]);
        let disk = SimFileSystem::new(self.dice.seed());
        let leader = self.options(&disk).import(DIR, import)?;
        let (snapshot, mut stream) = (leader.snapshot(0, NODE)?, Vec::new());
        leader.send_snapshot(&snapshot)?.read_to_end(&mut stream)?;
        Ok(Parcel { id, image: image.into(), snapshot, stream })
    }

    /// Receives some or all of a snapshot, from where it was left, and installs it if it is whole.
    pub fn receive_snapshot(&mut self) -> Result<()> {
        let is_wanted = |parcel: &Rc<Parcel>| {
            let Image { index, term, .. } = *parcel.image;
            let group = self.newest(parcel.id);
            group.is_some_and(|group| index > group.commit && group.term_at(index) != Some(term))
        };
        let parcel = match self.parcel.clone().filter(is_wanted) {
            Some(parcel) => parcel,
            None => {
                let Target { id, group, .. } = self.target()?;
                Rc::new(self.draw_parcel(id, &group)?)
            }
        };
        self.parcel = Some(parcel.clone());
        let target = self.target_of(parcel.id).expect("it is wanted");
        let mut incoming = target.storage.resume_snapshot(&parcel.snapshot)?;
        self.tally.resumes += u64::from(incoming.offset() > 0);
        let rest = &parcel.stream[incoming.offset() as usize..];
        if self.dice.one_in(3) {
            let sent = self.dice.within(0..=rest.len() as u64);
            return Ok(incoming.write_all(&rest[..sent as usize])?);
        }
        incoming.write_all(rest)?;
        incoming.finish()?;
        self.install(target, &parcel)?;
        self.parcel = None;
        Ok(())
    }

    /// Has a real node turn the snapshot, and perhaps entries after it, into one Ready.
    fn install(
        &mut self,
        Target { id, mut group, storage }: Target,
        parcel: &Parcel,
    ) -> Result<()> {
        let Image { index, term: snapshot_term, ref membership, .. } = *parcel.image;
        let count = self.dice.within(0..=3);
        let term = group.term.max(snapshot_term) + u64::from(self.dice.one_in(3));
        let entries = self.entries(index + 1, term, count);
        let term = entries.last().map_or(term, |entry| entry.term);
        let commit = self.dice.within(index..=index + count);

        let mut from_leader = Message::default();
        (from_leader.from, from_leader.to, from_leader.term) = (2, NODE, term);
        let (mut snapshot, mut append) = (from_leader.clone(), from_leader);
        snapshot.set_msg_type(MessageType::MsgSnapshot);
        snapshot.set_snapshot(parcel.snapshot.clone());
        append.set_msg_type(MessageType::MsgAppend);
        (append.index, append.log_term, append.commit) = (index, snapshot_term, commit);
        append.entries = entries.clone().into();
        let mut node = start_node(&storage)?;
        node.step(snapshot)?;
        node.step(append)?;
        let ready = node.ready();
        assert_eq!(ready.snapshot(), &parcel.snapshot);

        if term > group.term {
            (group.term, group.vote) = (term, 0);
        }
        group.restart_log(index, snapshot_term, membership.clone());
        group.publish(parcel.image.clone());
        let installed = group.clone();
        group.append(&entries, commit);
        if self.dice.one_in(3) {
            let (pending, mark) = self.submit(id, [installed, group], || storage.submit(&ready))?;
            self.pending.push((pending, vec![mark]));
        } else {
            self.write(id, [installed, group], || storage.persist(&ready))?;
        }
        self.tally.installs += 1;
        Ok(())
    }

    pub fn import(&mut self, id: u64) -> Result<()> {
        let (start, count) = (self.dice.pick(&[1, 9, 1 << 40]), self.dice.within(0..=6));
        let applied = self.dice.within(start..=start + count);
        let (membership, entries) = (self.membership(applied), self.entries(start + 1, 3, count));
        let mut group = Group { term: 20, vote: 2, ..Group::default() };
        group.restart_log(start, 2, membership.clone());
        group.append(&entries, self.dice.within(applied..=start + count));
        group.mark_applied(applied);
        group.memberships[0].0 = applied;

        let source = compacted_storage(start, 2, &membership);
        source.wl().append(&entries)?;
        source.wl().set_hardstate(group.hard_state());
        let body = self.body();
        let mut import = Import::new(&source, applied);
        if !body.is_empty() {
            let term = source.term(applied)?;
            group.publish(Image { index: applied, term, membership, body: body.clone() }.into());
            import = import.with_state(&body[..]);
        }
        let store = self.store();
        self.write(id, [group], || store.import(id, import))
    }
}
