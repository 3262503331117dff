//! The disk and its cache: names, files and free space. All of it outlives a process.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::content::{Content, pages};
use super::cut::{Clock, Cut, CutStyle};
use super::names::{Change, FileId, Name, Names, Node};
use super::{LEAST_SECTOR, PAGE, errno};

const MAX_FILE_BYTES: u64 = 1 << 44;
pub const WHOLE_FILE: Range<u64> = 0..u64::MAX;

#[derive(Clone)]
struct Inode {
    content: Arc<Content>,
    /// Its name, or the last that it had.
    name: Name,
    links: usize,
    handles: usize,
}

impl Inode {
    fn takes_space(&self) -> bool {
        self.links + self.handles > 0
    }
}

/// A clone shares the names and each file's content until one side changes them.
#[derive(Clone)]
pub struct Disk {
    pub sector: usize,
    pub capacity: Option<u64>,
    pub inode_limit: Option<usize>,
    pub grants_direct_io: bool,
    pub grants_allocate: bool,
    pub spoils_sectors: bool,
    pub separates_directories: bool,
    /// What copies that share the files' blocks hold on to.
    copied_bytes: u64,
    names: Arc<Names>,
    /// Every file that has a name or a handle, or that a power cut could bring back.
    inodes: BTreeMap<FileId, Inode>,
    clock: Clock,
}

impl Disk {
    pub fn new() -> Self {
        Self {
            sector: LEAST_SECTOR,
            capacity: None,
            inode_limit: None,
            grants_direct_io: true,
            grants_allocate: true,
            spoils_sectors: true,
            separates_directories: false,
            copied_bytes: 0,
            names: Arc::default(),
            inodes: BTreeMap::new(),
            clock: Clock::default(),
        }
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    pub fn name_of(&self, id: FileId) -> Name {
        self.inodes[&id].name.clone()
    }

    pub fn content(&self, id: FileId) -> &Content {
        &self.inodes[&id].content
    }

    pub fn content_mut(&mut self, id: FileId) -> &mut Content {
        Arc::make_mut(&mut self.inode(id).content)
    }

    fn inode(&mut self, id: FileId) -> &mut Inode {
        self.inodes.get_mut(&id).expect("a file with a name or a handle has an inode")
    }

    pub fn used_bytes(&self) -> u64 {
        let files = self.inodes.values().filter(|inode| inode.takes_space());
        let own = |content: &Content| {
            let shared = (content.shared.len() * PAGE) as u64;
            content.len().next_multiple_of(self.sector as u64).saturating_sub(shared)
        };
        self.copied_bytes + files.map(|inode| own(&inode.content)).sum::<u64>()
    }

    pub fn free_bytes(&self) -> u64 {
        self.capacity.map_or(u64::MAX, |capacity| capacity.saturating_sub(self.used_bytes()))
    }

    pub fn share_blocks(&mut self) {
        self.copied_bytes = self.used_bytes();
        for inode in self.inodes.values_mut() {
            let content = Arc::make_mut(&mut inode.content);
            content.shared = (0..content.len()).step_by(PAGE).collect();
        }
    }

    /// Fails unless there is space to give the file blocks of its own in `range`.
    pub fn check_unsharing(&self, id: FileId, range: Range<u64>) -> io::Result<()> {
        let needed = (self.content(id).shared.range(pages(range)).count() * PAGE) as u64;
        if needed > 0 && needed > self.free_bytes() {
            Err(errno::StorageFull.into())
        } else {
            Ok(())
        }
    }

    pub fn used_inodes(&self) -> usize {
        self.inodes.values().filter(|inode| inode.takes_space()).count() + self.names.dir_count()
    }

    /// The greatest length that this file has room for, if there is a limit.
    pub fn room(&self, id: FileId) -> Option<u64> {
        let (free, sector) = (self.capacity?.saturating_sub(self.used_bytes()), self.sector as u64);
        Some(self.content(id).len().next_multiple_of(sector) + free / sector * sector)
    }

    /// Fails unless a file or directory can be created under this name.
    pub fn check_creation(&self, name: &Path) -> io::Result<()> {
        if self.names.find(name)?.is_some() {
            return Err(errno::AlreadyExists.into());
        }
        match self.inode_limit {
            Some(limit) if self.used_inodes() >= limit => Err(errno::StorageFull.into()),
            _ => Ok(()),
        }
    }

    pub fn add_file(&mut self, name: &Name) -> FileId {
        let id = self.clock.tick();
        let inode = Inode { content: Arc::default(), name: name.clone(), links: 1, handles: 0 };
        self.inodes.insert(id, inode);
        self.change_name(Node::File(id), None, Some(name));
        id
    }

    pub fn add_dir(&mut self, name: &Name) {
        self.change_name(Node::Dir, None, Some(name));
    }

    pub fn rename(&mut self, from: &Name, to: &Name) -> io::Result<()> {
        let id = self.names.file(from)?;
        match self.names.find(to)? {
            Some(Node::Dir) => return Err(errno::IsADirectory.into()),
            Some(Node::File(replaced)) if replaced == id => return Ok(()),
            Some(Node::File(replaced)) => self.inode(replaced).links -= 1,
            None => {}
        }
        self.inode(id).name = to.clone();
        self.change_name(Node::File(id), Some(from), Some(to));
        Ok(())
    }

    pub fn link(&mut self, from: &Name, to: &Name) -> io::Result<()> {
        let id = self.names.file(from)?;
        if self.names.find(to)?.is_some() {
            return Err(errno::AlreadyExists.into());
        }
        self.inode(id).links += 1;
        self.change_name(Node::File(id), None, Some(to));
        Ok(())
    }

    /// Gives every name that is or was under `dir` the one that `moved` returns, or removes it.
    pub fn move_tree(&mut self, dir: &Path, moved: impl Fn(&Name) -> Option<Name>) {
        let gone = self.names.files().filter(|(name, _)| moved(name).is_none());
        for id in Vec::from_iter(gone.map(|(_, id)| id)) {
            self.inode(id).links -= 1;
        }
        for inode in self.inodes.values_mut() {
            inode.name = moved(&inode.name).unwrap_or(inode.name.clone());
        }
        Arc::make_mut(&mut self.names).move_tree(dir, moved);
    }

    pub fn remove(&mut self, name: &Name) -> io::Result<()> {
        let id = self.names.file(name)?;
        self.inode(id).links -= 1;
        self.change_name(Node::File(id), Some(name), None);
        Ok(())
    }

    fn change_name(&mut self, node: Node, from: Option<&Name>, to: Option<&Name>) {
        let change =
            Change { stamp: self.clock.tick(), node, from: from.cloned(), to: to.cloned() };
        Arc::make_mut(&mut self.names).change(change);
    }

    pub fn sync_dir(&mut self, dir: &Path) -> io::Result<()> {
        self.names.dir(dir)?;
        Arc::make_mut(&mut self.names).sync_dir(dir);
        self.inodes.retain(|id, inode| inode.takes_space() || self.names.may_keep(*id));
        Ok(())
    }

    pub fn sync_name(&mut self, name: &Path) {
        Arc::make_mut(&mut self.names).sync_name(name);
    }

    /// Returns the whole sectors that the write touched. Free space is the caller's concern.
    pub fn write(&mut self, id: FileId, buf: &[u8], offset: u64) -> io::Result<Range<u64>> {
        let sector = (self.sector, self.spoils_sectors);
        let end = offset.saturating_add(buf.len() as u64);
        self.edit(id, end, |content, clock| content.write(buf, offset, sector, clock))
    }

    pub fn set_len(&mut self, id: FileId, len: u64) -> io::Result<()> {
        self.edit(id, len, |content, clock| content.set_len(len, clock))
    }

    fn edit<T>(
        &mut self,
        id: FileId,
        end: u64,
        edit: impl FnOnce(&mut Content, &mut Clock) -> T,
    ) -> io::Result<T> {
        if end > MAX_FILE_BYTES {
            return Err(errno::FileTooLarge.into());
        }
        let inode = self.inodes.get_mut(&id).ok_or(errno::PermissionDenied)?;
        Ok(edit(Arc::make_mut(&mut inode.content), &mut self.clock))
    }

    pub fn open(&mut self, id: FileId) {
        self.inode(id).handles += 1;
    }

    pub fn close(&mut self, id: FileId) {
        self.inode(id).handles -= 1;
    }

    pub fn close_all(&mut self) {
        self.inodes.values_mut().for_each(|inode| inode.handles = 0);
    }

    /// Unsynced changes are recorded by sector, so they are written out first.
    pub fn set_sector(&mut self, sector: usize, rng: Rng) {
        self.settle_files(&mut Cut::new(CutStyle::KeepAll, Vec::new(), rng));
        self.sector = sector;
    }

    /// No handle is open.
    pub fn power_cut(&mut self, style: CutStyle, rng: Rng) {
        let files = self.inodes.values().map(|inode| inode.content.unsynced());
        let mut cut = Cut::new(style, files.chain([self.names.unsynced()]).collect(), rng);
        if !self.names.unsynced().is_empty() {
            Arc::make_mut(&mut self.names).power_cut(&mut cut);
        }
        let old = std::mem::take(&mut self.inodes);
        for (name, id) in self.names.files() {
            let unlinked = || Inode { name: name.clone(), links: 0, ..old[&id].clone() };
            self.inodes.entry(id).or_insert_with(unlinked).links += 1;
        }
        self.settle_files(&mut cut);
    }

    fn settle_files(&mut self, cut: &mut Cut) {
        for inode in self.inodes.values_mut().filter(|inode| !inode.content.is_settled()) {
            inode.content = Arc::new(inode.content.after(cut));
        }
    }
}
