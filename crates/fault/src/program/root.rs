//! Finds files as a process confined to a folder would, without entering it.
//!
//! This walks by descriptor instead of calling `openat2`, because `$ORIGIN` needs the resolved
//! path, a fault names the link that is broken, and the doctor runs on kernels before 5.6.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, PROC_SUPER_MAGIC};
use rustix::io::Errno;

/// As in the kernel.
const MAX_LINKS: usize = 40;
const MAX_DEPTH: usize = 128;
/// Names looked up in one check. A program with 300 libraries takes a tenth of this.
const MAX_STEPS: usize = 200_000;
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Root {
    folder: OwnedFd,
    steps: Cell<usize>,
}

pub enum Lookup {
    File(Found),
    Folder(OwnedFd),
    /// A device, socket or pipe. It is never opened, since that can block or have effects.
    Special,
    /// `link` describes the last link followed, if the path itself is a link.
    Absent {
        link: Option<String>,
    },
}

pub struct Found {
    pub file: File,
    /// From the root, with no links.
    pub path: PathBuf,
    pub mode: u32,
}

impl Found {
    pub fn is_executable(&self) -> bool {
        self.mode & 0o111 != 0
    }
}

impl Root {
    pub fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self { folder: rustix::fs::open(folder, FOLDER, Mode::empty())?, steps: Cell::new(0) })
    }

    pub fn find(&self, path: &Path) -> io::Result<Lookup> {
        let names = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
        let mut pending = names(path);
        let mut folders: Vec<OwnedFd> = Vec::new();
        let mut here = PathBuf::from("/");
        let (mut links, mut link) = (0, None);
        while let Some(name) = pending.pop() {
            self.step()?;
            if name == "/" {
                folders.clear();
                here = name.into();
                continue;
            } else if name == ".." {
                folders.pop();
                here.pop();
                continue;
            } else if name == "." {
                continue;
            }
            let folder = folders.last().unwrap_or(&self.folder);
            let mode = match rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(status) => status.st_mode,
                Err(Errno::NOENT | Errno::NAMETOOLONG) => return Ok(Lookup::Absent { link }),
                Err(error) => return Err(error.into()),
            };
            let open =
                |flags| rustix::fs::openat(folder, &name, flags | OFlags::NOFOLLOW, Mode::empty());
            match FileType::from_raw_mode(mode) {
                FileType::Symlink if rustix::fs::fstatfs(folder)?.f_type == PROC_SUPER_MAGIC => {
                    let source = here.join(&name);
                    let reason = "is a link of procfs, whose text need not say where it leads";
                    return Err(io::Error::other(format!("{} {reason}", source.display())));
                }
                FileType::Symlink if links < MAX_LINKS => {
                    let target = rustix::fs::readlinkat(folder, &name, Vec::new())?;
                    let target = PathBuf::from(OsString::from_vec(target.into_bytes()));
                    if pending.is_empty() {
                        let source = here.join(&name);
                        link = Some(format!("{} links to {}", source.display(), target.display()));
                    }
                    links += 1;
                    pending.extend(names(&target));
                }
                FileType::Directory if folders.len() < MAX_DEPTH => {
                    folders.push(open(FOLDER)?);
                    here.push(name);
                }
                FileType::RegularFile if pending.is_empty() => {
                    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                    let file = open(flags | OFlags::RDONLY)?.into();
                    return Ok(Lookup::File(Found { file, path: here.join(name), mode }));
                }
                kind if pending.is_empty() && kind != FileType::Symlink => {
                    return Ok(Lookup::Special);
                }
                _ => return Ok(Lookup::Absent { link }),
            }
        }
        Ok(Lookup::Folder(folders.pop().map_or_else(|| self.folder.try_clone(), Ok)?))
    }

    /// One candidate of a search, which passes over whatever it cannot open.
    pub fn file(&self, path: &Path) -> io::Result<Option<Found>> {
        match self.find(path) {
            Ok(Lookup::File(found)) => Ok(Some(found)),
            Err(error) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
            _ => Ok(None),
        }
    }

    /// Up to `limit` bytes of a file.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(found) = self.file(path)? else { return Ok(None) };
        let mut bytes = Vec::new();
        found.file.take(limit).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// The names in a folder.
    pub fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        let Lookup::Folder(folder) = self.find(path)? else { return Ok(Vec::new()) };
        let folder = rustix::fs::openat(folder, ".", OFlags::CLOEXEC, Mode::empty())?;
        let names = rustix::fs::Dir::new(folder)?.map(|entry| {
            self.step()?;
            Ok(entry?.file_name().to_string_lossy().into_owned())
        });
        names.collect()
    }

    /// Counts one unit of work, and fails once there has been too much.
    fn step(&self) -> io::Result<()> {
        self.steps.set(self.steps.get() + 1);
        match self.steps.get() > MAX_STEPS {
            true => Err(io::Error::other("it refers to too many files to check")),
            false => Ok(()),
        }
    }
}
