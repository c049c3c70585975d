//! A layer's folder, reached only by descriptor.
//!
//! The kernel never follows a symlink for us. [`Tree::resolve`] follows them by hand, as if the
//! layer were the root, and every other call refuses them.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat, XattrFlags};
use rustix::io::{Errno, Result};

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const OPAQUE: &str = "trusted.overlay.opaque";
/// As in the kernel.
const MAX_SYMLINKS: usize = 40;

pub struct Tree(OwnedFd);

impl Tree {
    pub fn open(root: &Path) -> Result<Self> {
        fs::open(root, FOLDER, Mode::empty()).map(Self)
    }

    pub fn create(root: &Path) -> Result<Self> {
        fs::mkdir(root, Mode::RWXU)?;
        Self::open(root)
    }

    /// Opens a folder whose path has no symlink in it.
    pub fn folder(&self, path: &Path) -> Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        fs::openat2(&self.0, path, FOLDER, Mode::empty(), resolve)
    }

    /// The folder that holds `path`, and its name there.
    pub fn parent<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a Path)> {
        let (parent, name) = split(path)?;
        Ok((self.folder(parent)?, name))
    }

    /// What is at `path`, if anything is, without following a symlink.
    pub fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let stat = |(folder, name)| fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
        match self.parent(path).and_then(stat) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Where the folder `path` leads once its symlinks are followed. It need not exist.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let (mut resolved, mut pending, mut followed) = (PathBuf::new(), reversed(path), 0);
        while let Some(name) = pending.pop() {
            match name.as_encoded_bytes() {
                b"/" => resolved.clear(),
                b"." => {}
                b".." => _ = resolved.pop(),
                _ => {
                    resolved.push(name);
                    let Some(target) = self.read_link(&resolved)? else { continue };
                    followed += 1;
                    if followed > MAX_SYMLINKS {
                        return Err(Errno::LOOP);
                    }
                    resolved.pop();
                    pending.extend(reversed(&target));
                }
            }
        }
        Ok(resolved)
    }

    fn read_link(&self, path: &Path) -> Result<Option<PathBuf>> {
        match self.parent(path).and_then(|(folder, name)| fs::readlinkat(folder, name, [])) {
            Ok(target) => Ok(Some(OsString::from_vec(target.into_bytes()).into())),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::INVAL) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes the folder `path` and those above it, and returns the ones that were missing.
    pub fn make_folders(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let (mut here, mut made) = (PathBuf::new(), Vec::new());
        for name in path {
            let parent = self.folder(&here)?;
            here.push(name);
            match fs::mkdirat(parent, name, Mode::RWXU) {
                Ok(()) => made.push(here.clone()),
                Err(Errno::EXIST) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(made)
    }

    /// Removes `path` and all beneath it.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        berth_state::remove_tree(
            &Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name),
        )
    }

    /// Makes overlayfs show nothing that lower layers have in the folder `path`.
    pub fn make_opaque(&self, path: &Path) -> Result<()> {
        fs::fsetxattr(self.folder(path)?, OPAQUE, b"y", XattrFlags::empty())
    }

    /// Makes overlayfs hide what lower layers have at `path`.
    pub fn make_whiteout(&self, path: &Path) -> Result<()> {
        let (folder, name) = self.parent(path)?;
        fs::mknodat(folder, name, FileType::CharacterDevice, Mode::empty(), 0)
    }
}

pub fn split(path: &Path) -> Result<(&Path, &Path)> {
    path.parent().zip(path.file_name().map(Path::new)).ok_or(Errno::ISDIR)
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn is_whiteout(stat: &Stat) -> bool {
    kind(stat) == FileType::CharacterDevice && stat.st_rdev == 0
}

pub fn is_opaque(folder: BorrowedFd<'_>) -> bool {
    fs::fgetxattr(folder, OPAQUE, &mut [0; 1]).is_ok()
}

/// Puts every file and folder under `root` on disk.
///
/// One `syncfs` would also wait for whatever the node's pods have written. Syncing from many
/// threads instead lets the filesystem serve them with few journal commits and cache flushes.
pub fn sync_tree(root: &Path) -> io::Result<()> {
    const THREADS: usize = 16;
    let tree = Tree::open(root)?;
    let mut folders = vec![PathBuf::from(".")];
    let (sender, receiver) = std::sync::mpsc::sync_channel::<File>(THREADS);
    let receiver = std::sync::Mutex::new(receiver);
    let next = || receiver.lock().ok()?.recv().ok();
    // A worker goes on after a failure, or the walk could wait for it forever.
    let work =
        || std::iter::from_fn(next).map(|file| file.sync_all()).fold(Ok(()), io::Result::and);
    std::thread::scope(|scope| {
        let sender = sender;
        let workers: Vec<_> = (0..THREADS).map(|_| scope.spawn(work)).collect();
        while let Some(path) = folders.pop() {
            let folder = tree.folder(&path)?;
            for entry in std::fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd()))? {
                let entry = entry?;
                match entry.file_type()? {
                    kind if kind.is_dir() => folders.push(path.join(entry.file_name())),
                    kind if kind.is_file() => _ = sender.send(File::open(entry.path())?),
                    _ => {}
                }
            }
            _ = sender.send(folder.into());
        }
        drop(sender);
        workers.into_iter().try_for_each(|worker| worker.join().expect("fsync does not panic"))
    })
}
