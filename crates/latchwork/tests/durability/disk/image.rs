//! All of a simulated filesystem at one moment. Copies share what they have in common.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::contents::Contents;

pub type Inode = usize;

#[derive(Clone, Default)]
struct Directory {
    cached: BTreeMap<String, Inode>,
    durable: BTreeMap<String, Inode>,
    /// Each file's new name, or `None` for its removal. A rename is one entry, and so atomic.
    unsynced: Vec<(Inode, Option<String>)>,
}

fn set_name(names: &mut BTreeMap<String, Inode>, inode: Inode, name: Option<String>) {
    names.retain(|_, named| *named != inode);
    names.extend(name.map(|name| (name, inode)));
}

impl Directory {
    fn name(&mut self, inode: Inode, name: Option<String>) {
        set_name(&mut self.cached, inode, name.clone());
        self.unsynced.push((inode, name));
    }

    fn persist(&mut self, mut is_kept: impl FnMut() -> bool) {
        for (inode, name) in self.unsynced.drain(..).filter(|_| is_kept()) {
            set_name(&mut self.durable, inode, name);
        }
        self.cached = self.durable.clone();
    }
}

#[derive(Clone)]
enum Node {
    File(Arc<Contents>),
    Directory(Arc<Directory>),
}

#[derive(Clone)]
pub struct Image {
    nodes: Vec<Node>,
}

impl Default for Image {
    fn default() -> Self {
        Self { nodes: vec![Node::Directory(Arc::default())] }
    }
}

fn last_name(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().into()
}

impl Image {
    /// What a power cut leaves. The image itself is what the death of every process leaves.
    pub fn after_power_cut(&self, rng: &mut Rng) -> Self {
        let mut image = Self { nodes: Vec::new() };
        image.adopt(self, 0, rng);
        image
    }

    fn adopt(&mut self, from: &Self, inode: Inode, rng: &mut Rng) -> Inode {
        let (adopted, mut node) = (self.nodes.len(), from.nodes[inode].clone());
        self.nodes.push(Node::File(Arc::default()));
        match &mut node {
            Node::File(contents) => {
                let contents = Arc::make_mut(contents);
                if !contents.is_synced() {
                    contents.cut_power(rng);
                }
                contents.reboot();
            }
            Node::Directory(directory) => {
                let directory = Arc::make_mut(directory);
                directory.persist(|| rng.bool());
                directory.durable.values_mut().for_each(|child| *child = self.adopt(from, *child, rng));
                directory.cached = directory.durable.clone();
            }
        }
        self.nodes[adopted] = node;
        adopted
    }

    pub(super) fn find(&self, path: &Path) -> io::Result<Inode> {
        path.iter().filter(|name| *name != "/").try_fold(0, |inode, name| match &self.nodes[inode] {
            Node::Directory(directory) => {
                directory.cached.get(name.to_str().unwrap()).copied().ok_or(io::ErrorKind::NotFound.into())
            }
            Node::File(_) => Err(io::ErrorKind::NotADirectory.into()),
        })
    }

    fn directory(&mut self, path: &Path) -> io::Result<&mut Directory> {
        let inode = self.find(path)?;
        match &mut self.nodes[inode] {
            Node::Directory(directory) => Ok(Arc::make_mut(directory)),
            Node::File(_) => Err(io::ErrorKind::NotADirectory.into()),
        }
    }

    pub(super) fn file(&self, inode: Inode) -> &Contents {
        let Node::File(contents) = &self.nodes[inode] else { panic!("a directory is used as a file") };
        contents
    }

    pub(super) fn file_mut(&mut self, inode: Inode) -> &mut Contents {
        let Node::File(contents) = &mut self.nodes[inode] else { panic!("a directory is used as a file") };
        Arc::make_mut(contents)
    }

    fn link(&mut self, path: &Path, inode: Inode) -> io::Result<()> {
        if self.find(path).is_ok() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        self.directory(path.parent().unwrap())?.name(inode, Some(last_name(path)));
        Ok(())
    }

    fn add(&mut self, path: &Path, node: Node) -> io::Result<Inode> {
        self.link(path, self.nodes.len())?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    pub(super) fn create(&mut self, path: &Path) -> io::Result<Inode> {
        let _ = self.remove(path);
        self.add(path, Node::File(Arc::default()))
    }

    pub(super) fn create_dir(&mut self, path: &Path) -> io::Result<()> {
        self.add(path, Node::Directory(Arc::default())).map(drop)
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        assert_eq!(from.parent(), to.parent(), "a rename between directories is not simulated");
        self.link(to, self.find(from)?)
    }

    pub fn remove(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        let inode = self.find(path.as_ref())?;
        self.directory(path.as_ref().parent().unwrap())?.name(inode, None);
        Ok(())
    }

    pub fn list(&self, path: impl AsRef<Path>) -> io::Result<Vec<String>> {
        match &self.nodes[self.find(path.as_ref())?] {
            Node::Directory(directory) => Ok(directory.cached.keys().cloned().collect()),
            Node::File(_) => Err(io::ErrorKind::NotADirectory.into()),
        }
    }

    pub(super) fn sync_dir(&mut self, path: &Path) -> io::Result<()> {
        self.directory(path).map(|directory| directory.persist(|| true))
    }

    /// A whole file.
    pub fn read(&self, path: impl AsRef<Path>) -> Vec<u8> {
        let contents = self.file(self.find(path.as_ref()).unwrap());
        let mut bytes = vec![0; contents.len() as usize];
        contents.read(&mut bytes, 0);
        bytes
    }

    /// A copy in which the file at `path` durably holds just `bytes`.
    pub fn with_file(&self, path: impl AsRef<Path>, bytes: &[u8]) -> Self {
        let mut image = self.clone();
        let inode = image.create(path.as_ref()).unwrap();
        image.sync_dir(path.as_ref().parent().unwrap()).unwrap();
        image.with_bytes_in(inode, 0, bytes)
    }

    /// A copy in which the file at `path` durably holds `bytes` at `offset`.
    pub fn with_bytes(&self, path: impl AsRef<Path>, offset: usize, bytes: &[u8]) -> Self {
        self.clone().with_bytes_in(self.find(path.as_ref()).unwrap(), offset, bytes)
    }

    fn with_bytes_in(mut self, inode: Inode, offset: usize, bytes: &[u8]) -> Self {
        self.file_mut(inode).write(bytes, offset as u64);
        self.file_mut(inode).sync();
        self
    }
}
