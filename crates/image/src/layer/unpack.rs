//! Writing a layer's entries into its folder, in the form that overlayfs reads.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Bound;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, Advice, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use tar::EntryType;

use super::attributes::Attributes;
use super::entries::clean;
use super::tree::{Tree, kind, split};
use super::{Entries, Member, Summary};
use crate::limits;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// What one layer may use.
#[derive(Clone, Copy, Default)]
pub struct Budget {
    bytes: u64,
    entries: u64,
    memory: u64,
}

impl Budget {
    pub const LIMITS: Self = Self {
        bytes: limits::LAYER_BYTES,
        entries: limits::LAYER_ENTRIES,
        memory: limits::LAYER_MEMORY_BYTES,
    };
}

pub fn unpack(tar: impl Read, root: &Path, budget: Budget) -> io::Result<Summary> {
    let mut layer = Unpacker {
        tree: Tree::create(root)?,
        folders: BTreeMap::from([(PathBuf::new(), None)]),
        whiteouts: BTreeSet::new(),
        opaque: BTreeSet::new(),
        lower_links: BTreeMap::new(),
        used: Budget::default(),
        budget,
    };
    Entries::new(tar, budget.bytes).for_each(|member| layer.add(member))?;
    layer.finish()
}

/// Every path in here is free of symlinks.
struct Unpacker {
    tree: Tree,
    /// Set last, because filling a folder changes its time, and its setgid bit and default ACL
    /// would pass to its files. `None` for a folder that no entry lists.
    folders: BTreeMap<PathBuf, Option<Attributes>>,
    /// Made last, because they apply only to lower layers, wherever in the stream they come.
    whiteouts: BTreeSet<PathBuf>,
    opaque: BTreeSet<PathBuf>,
    lower_links: BTreeMap<PathBuf, PathBuf>,
    used: Budget,
    budget: Budget,
}

impl Unpacker {
    fn add(&mut self, mut member: Member) -> io::Result<()> {
        self.used.entries += 1;
        // A sparse file can be far larger than the stream that holds it.
        self.used.bytes = self.used.bytes.saturating_add(member.size);
        self.check_budget()?;
        let attributes = Attributes::of_member(&member)?;
        let entry_type = member.header.entry_type();
        if member.path.as_os_str().is_empty() && entry_type.is_dir() {
            self.folders.insert(PathBuf::new(), Some(attributes));
            return Ok(());
        }
        let listed = member.path.clone();
        let (parent, name) = split(&listed)?;
        if parent.iter().any(|name| name.as_bytes().starts_with(WHITEOUT)) {
            return Ok(()); // AUFS kept its own files in such folders.
        }
        let (folder, parent) = self.enter(parent)?;
        if name.as_os_str().as_bytes().starts_with(WHITEOUT) {
            return self.add_whiteout(parent, name.as_os_str().as_bytes());
        }
        let path = parent.join(name);
        // Old tars mark a folder only by the slash that ends its name.
        let is_folder = entry_type.is_dir()
            || (member.header.as_old().linkflag == [0]
                && member.header.path_bytes().ends_with(b"/"));
        if is_folder {
            return self.add_folder(&folder, path, attributes);
        }
        if entry_type.is_hard_link() {
            return self.add_hard_link(&folder, path, &member.link);
        }
        self.clear(&path)?;
        let (node, device) = match entry_type {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                return write_file(&folder, name, &mut member, &attributes);
            }
            EntryType::Symlink => {
                fs::symlinkat(&member.link, &folder, name)?;
                return attributes.apply_at(folder.as_fd(), name);
            }
            EntryType::Char => (FileType::CharacterDevice, device(&member.header)?),
            EntryType::Block => (FileType::BlockDevice, device(&member.header)?),
            EntryType::Fifo => (FileType::Fifo, 0),
            other => return Err(io::Error::other(format!("its type {other:?} is unknown"))),
        };
        match fs::mknodat(&folder, name, node, Mode::empty(), device) {
            // A user namespace may make no devices, and containers get theirs from the runtime.
            Err(Errno::PERM) => return Ok(()),
            other => other?,
        }
        attributes.apply_at(folder.as_fd(), name)?;
        Ok(fs::chmodat(&folder, name, attributes.mode, AtFlags::empty())?)
    }

    /// Opens the folder that `path` leads to, making it if need be.
    fn enter(&mut self, path: &Path) -> io::Result<(OwnedFd, PathBuf)> {
        if let Ok(folder) = self.tree.folder(path) {
            return Ok((folder, path.into()));
        }
        let path = self.tree.resolve(path)?;
        for made in self.tree.make_folders(&path)? {
            self.used.entries += 1;
            self.remember(&made, 0)?;
            self.folders.insert(made, None);
        }
        Ok((self.tree.folder(&path)?, path))
    }

    fn add_folder(
        &mut self,
        parent: &OwnedFd,
        path: PathBuf,
        attributes: Attributes,
    ) -> io::Result<()> {
        self.remember(&path, attributes.weight())?;
        if !self.folders.contains_key(&path) {
            // The file that this replaces had already ended any lower folder.
            if self.clear(&path)? {
                self.opaque.insert(path.clone());
            }
            fs::mkdirat(parent, split(&path)?.1, Mode::RWXU)?;
        }
        self.folders.insert(path, Some(attributes));
        Ok(())
    }

    fn add_whiteout(&mut self, parent: PathBuf, name: &[u8]) -> io::Result<()> {
        self.remember(&parent, name.len())?;
        match &name[WHITEOUT.len()..] {
            _ if name == OPAQUE => _ = self.opaque.insert(parent),
            b"" | b"." | b".." => return Err(io::Error::other("it is a whiteout of no file")),
            hidden if hidden.starts_with(WHITEOUT) => {}
            hidden => _ = self.whiteouts.insert(parent.join(OsStr::from_bytes(hidden))),
        }
        Ok(())
    }

    fn add_hard_link(&mut self, folder: &OwnedFd, path: PathBuf, target: &Path) -> io::Result<()> {
        let target = clean(target)?;
        let (parent, name) = split(&target)?;
        let target = self.tree.resolve(parent)?.join(name);
        if target == path {
            return Ok(());
        }
        self.clear(&path)?;
        if self.tree.stat(&target)?.is_some() {
            let (source, name) = self.tree.parent(&target)?;
            return link(&source, name, folder, split(&path)?.1);
        }
        let target = self.lower_links.get(&target).cloned().unwrap_or(target);
        self.remember(&path, target.as_os_str().len())?;
        self.lower_links.insert(path, target);
        Ok(())
    }

    /// Removes what an earlier entry left at `path`, and says whether there was anything.
    fn clear(&mut self, path: &Path) -> io::Result<bool> {
        let linked = remove_beneath(&mut self.lower_links, path);
        if self.tree.stat(path)?.is_none() {
            return Ok(linked);
        }
        remove_beneath(&mut self.folders, path);
        self.tree.remove(path)?;
        Ok(true)
    }

    fn finish(mut self) -> io::Result<Summary> {
        let mut whiteouts = Vec::new();
        for path in std::mem::take(&mut self.whiteouts) {
            match self.tree.stat(&path)?.as_ref().map(kind) {
                Some(FileType::Directory) => _ = self.opaque.insert(path),
                Some(_) => {}
                None => whiteouts.push(path),
            }
        }
        self.opaque.retain(|path| self.folders.contains_key(path));
        let is_merged = |folder: &Path| !folder.ancestors().any(|path| self.opaque.contains(path));
        for path in &whiteouts {
            // In a folder that merges with none below, overlayfs would list the whiteout itself.
            let parent = split(path)?.0;
            if self.folders.contains_key(parent) && is_merged(parent) {
                self.tree.make_whiteout(path)?;
            }
        }
        self.opaque.iter().try_for_each(|path| self.tree.make_opaque(path))?;

        let mut implied_folders = Vec::new();
        for (path, attributes) in &self.folders {
            let folder = self.tree.folder(path)?;
            attributes.as_ref().unwrap_or(&Attributes::IMPLIED).apply(folder.as_fd())?;
            if attributes.is_none() && path.parent().is_some_and(is_merged) {
                implied_folders.push(path.into());
            }
        }
        let lower_links =
            self.lower_links.iter().map(|(link, target)| (link.into(), target.into()));
        Ok(Summary {
            size: self.used.bytes,
            hides_lower_layers: self.opaque.contains(Path::new("")),
            implied_folders,
            lower_links: lower_links.collect(),
        })
    }

    /// Accounts for keeping `path` and `extra` bytes in memory.
    fn remember(&mut self, path: &Path, extra: usize) -> io::Result<()> {
        self.used.memory += (path.as_os_str().len() + extra + size_of::<Attributes>()) as u64;
        self.check_budget()
    }

    fn check_budget(&self) -> io::Result<()> {
        let (used, budget) = (self.used, self.budget);
        let spent = [
            (used.bytes, budget.bytes, "bytes"),
            (used.entries, budget.entries, "entries"),
            (used.memory, budget.memory, "bytes of folder names and whiteouts"),
        ];
        match spent.into_iter().find(|(used, limit, _)| used > limit) {
            Some((_, limit, unit)) => {
                Err(io::Error::other(limits::exceeded("a layer", limit, unit)))
            }
            None => Ok(()),
        }
    }
}

fn write_file(
    folder: &OwnedFd,
    name: &Path,
    member: &mut Member,
    attributes: &Attributes,
) -> io::Result<()> {
    if member.pax.iter().any(|(key, _)| key.starts_with(b"GNU.sparse.")) {
        return Err(io::Error::other("it is a PAX sparse file, which layers may not hold"));
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(folder, name, flags, Mode::RUSR)?);
    member.copy_to(&mut file)?;
    attributes.apply(file.as_fd())?;
    // Starts the write-back, so that the disk works while we unpack and the final sync is short.
    _ = fs::fadvise(&file, 0, None, Advice::DontNeed);
    Ok(())
}

fn link(source: &OwnedFd, target: &Path, folder: &OwnedFd, name: &Path) -> io::Result<()> {
    if kind(&fs::statat(source, target, AtFlags::SYMLINK_NOFOLLOW)?) == FileType::Directory {
        return Err(io::Error::other("it is a hard link to a folder"));
    }
    Ok(fs::linkat(source, target, folder, name, AtFlags::empty())?)
}

fn device(header: &tar::Header) -> io::Result<fs::Dev> {
    Ok(fs::makedev(header.device_major()?.unwrap_or(0), header.device_minor()?.unwrap_or(0)))
}

/// Removes `root` and the paths beneath it, and says whether there were any.
fn remove_beneath<T>(map: &mut BTreeMap<PathBuf, T>, root: &Path) -> bool {
    let onwards = map.range::<Path, _>((Bound::Included(root), Bound::Unbounded));
    let beneath: Vec<_> =
        onwards.map(|(path, _)| path).take_while(|path| path.starts_with(root)).cloned().collect();
    beneath.iter().for_each(|path| drop(map.remove(path)));
    !beneath.is_empty()
}

#[cfg(test)]
mod tests {
    use berth_fault::{Code, Fault};

    use super::*;

    #[test]
    fn a_layer_stops_at_each_limit() {
        berth_rig::sealed(|| {
            let mut tar = tar::Builder::new(Vec::new());
            for name in ["a/b/c/one", "two"] {
                let mut header = tar::Header::new_gnu();
                header.set_mode(0o644);
                header.set_size(4096);
                tar.append_data(&mut header, name, &[0; 4096][..]).unwrap();
            }
            let tar = tar.into_inner().unwrap();
            let attempt = |budget| unpack(&tar[..], &berth_rig::scratch().join("root"), budget);
            assert_eq!(attempt(Budget::LIMITS).unwrap().size, 8192);
            for (budget, limit) in [
                (Budget { bytes: 8000, ..Budget::LIMITS }, "8000 bytes"),
                (Budget { entries: 4, ..Budget::LIMITS }, "4 entries"),
                (Budget { memory: 100, ..Budget::LIMITS }, "100 bytes of folder names"),
            ] {
                let fault: Fault = attempt(budget).unwrap_err().downcast().unwrap();
                assert_eq!(fault.code, Code::ImageTooLarge);
                assert!(fault.summary.contains(limit), "{fault}");
            }
        });
    }
}
