//! The directory tree: what is durable, what is cached, and the changes between the two.
//!
//! A whole path identifies a name. Only the test moves a directory, and then all its paths change.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io;
use std::ops::Bound;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::cut::{Cut, Fate, Stamp};
use super::errno;

/// An absolute path with no drive, `.` or `..` in it. Its separator is `/` on every system.
pub type Name = Arc<Path>;
pub type FileId = u64;

/// The name of `path`, with `/` as the working directory. The empty path stays empty, and names
/// nothing.
pub fn name(path: &Path) -> Name {
    let mut name = PathBuf::from(if path.as_os_str().is_empty() { "" } else { "/" });
    for component in path.components() {
        match component {
            Component::Normal(part) => {
                let separator = if name.as_os_str() == "/" { "" } else { "/" };
                name.as_mut_os_string().extend([separator.as_ref(), part]);
            }
            Component::ParentDir => drop(name.pop()),
            _ => {}
        }
    }
    name.into()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Node {
    Dir,
    File(FileId),
}

type Tree = BTreeMap<Name, Node>;

/// A creation has only `to`, a removal only `from`, and a rename both.
#[derive(Clone)]
pub struct Change {
    pub stamp: Stamp,
    pub node: Node,
    pub from: Option<Name>,
    pub to: Option<Name>,
}

impl Change {
    fn names(&self) -> impl Iterator<Item = &Path> {
        self.from.iter().chain(&self.to).map(|name| &**name)
    }

    fn apply(&self, tree: &mut Tree) {
        if let Some(from) = &self.from {
            tree.remove(from);
        }
        if let Some(to) = &self.to {
            tree.insert(to.clone(), self.node);
        }
    }
}

#[derive(Clone)]
pub struct Names {
    durable: Tree,
    current: Tree,
    changes: Vec<Change>,
}

impl Default for Names {
    fn default() -> Self {
        let root = Tree::from([(name(Path::new("/")), Node::Dir)]);
        Self { durable: root.clone(), current: root, changes: Vec::new() }
    }
}

impl Names {
    /// What has this name, if anything. Fails unless the directory that would hold it exists.
    pub fn find(&self, name: &Path) -> io::Result<Option<Node>> {
        if let Some(node) = self.current.get(name) {
            return Ok(Some(*node));
        }
        self.dir(name.parent().ok_or(errno::NotFound)?).map(|()| None)
    }

    pub fn node(&self, name: &Path) -> io::Result<Node> {
        Ok(self.find(name)?.ok_or(errno::NotFound)?)
    }

    pub fn dir(&self, name: &Path) -> io::Result<()> {
        match self.node(name)? {
            Node::Dir => Ok(()),
            Node::File(_) => Err(errno::NotADirectory.into()),
        }
    }

    pub fn file(&self, name: &Path) -> io::Result<FileId> {
        match self.node(name)? {
            Node::File(id) => Ok(id),
            Node::Dir => Err(errno::IsADirectory.into()),
        }
    }

    pub fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        self.dir(dir)?;
        let after = self.current.range::<Path, _>((Bound::Excluded(dir), Bound::Unbounded));
        let below = after.map(|(name, _)| name).take_while(|name| name.starts_with(dir));
        let children = below.filter(|name| name.parent() == Some(dir));
        Ok(children.filter_map(|name| name.file_name().map(OsString::from)).collect())
    }

    pub fn files(&self) -> impl Iterator<Item = (&Name, FileId)> {
        self.current.iter().filter_map(|(name, node)| match node {
            Node::File(id) => Some((name, *id)),
            Node::Dir => None,
        })
    }

    /// The directories other than the root.
    pub fn dir_count(&self) -> usize {
        self.current.values().filter(|node| **node == Node::Dir).count() - 1
    }

    /// Whether a power cut could leave this file with a name.
    pub fn may_keep(&self, id: FileId) -> bool {
        let changed = self.changes.iter().map(|change| &change.node);
        changed.chain(self.durable.values()).any(|node| *node == Node::File(id))
    }

    pub fn unsynced(&self) -> Vec<Stamp> {
        self.changes.iter().map(|change| change.stamp).collect()
    }

    pub fn change(&mut self, change: Change) {
        change.apply(&mut self.current);
        self.changes.push(change);
    }

    pub fn sync_dir(&mut self, dir: &Path) {
        self.persist(Some(dir), |change| change.names().any(|name| name.parent() == Some(dir)));
    }

    /// Makes one name durable as it stands, with the directories that lead to it.
    pub fn sync_name(&mut self, name: &Path) {
        self.persist(None, |change| change.names().any(|changed| name.starts_with(changed)));
    }

    pub fn move_tree(&mut self, dir: &Path, moved: impl Fn(&Name) -> Option<Name>) {
        self.sync_name(dir);
        for tree in [&mut self.durable, &mut self.current] {
            *tree = tree.iter().filter_map(|(name, node)| Some((moved(name)?, *node))).collect();
        }
        for Change { from, to, .. } in &mut self.changes {
            (*from, *to) = (from.as_ref().and_then(&moved), to.as_ref().and_then(&moved));
        }
    }

    pub fn power_cut(&mut self, cut: &mut Cut) {
        self.persist(None, |change| cut.fate(change.stamp) == Fate::Kept);
        self.changes.clear();
        self.current.clear();
        // Parents sort first, so all that was in an undone directory goes with it.
        for (name, node) in &self.durable {
            if name.parent().is_none_or(|dir| self.current.get(dir) == Some(&Node::Dir)) {
                self.current.insert(name.clone(), *node);
            }
        }
        self.durable = self.current.clone();
    }

    /// Makes the chosen changes durable, with the earlier changes to the same names: without
    /// those, half of a rename could show.
    ///
    /// For the same reason a file that moves to another directory takes that directory's creation
    /// along, unless it is the one being `synced`, which proves nothing about its own name.
    fn persist(&mut self, synced: Option<&Path>, mut chosen: impl FnMut(&Change) -> bool) {
        let changes = std::mem::take(&mut self.changes);
        let mut needed = BTreeSet::new();
        let mut durable = Vec::new();
        for change in changes.iter().rev() {
            if !chosen(change) && !change.names().any(|name| needed.contains(name)) {
                self.changes.push(change.clone());
                continue;
            }
            needed.extend(change.names());
            if let (Some(from), Some(to)) = (&change.from, &change.to)
                && ![from.parent(), synced].contains(&to.parent())
            {
                needed.extend(to.ancestors());
            }
            durable.push(change);
        }
        self.changes.reverse();
        durable.iter().rev().for_each(|change| change.apply(&mut self.durable));
    }
}
