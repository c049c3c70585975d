//! How full a filesystem is, and how much of it one folder takes.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::iter::Sum;
use std::ops::Add;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, StatxFlags};

use crate::host::Supply;

#[derive(Clone, Copy, Debug)]
pub struct Filesystem {
    pub bytes: Supply,
    /// Its capacity is 0 where inodes cannot run out, as on btrfs.
    pub inodes: Supply,
}

impl Filesystem {
    pub fn of(path: &Path) -> Option<Self> {
        let disk = fs::statvfs(path).ok()?;
        Some(Self {
            bytes: Supply {
                capacity: disk.f_blocks * disk.f_frsize,
                available: disk.f_bavail * disk.f_frsize,
            },
            inodes: Supply { capacity: disk.f_files, available: disk.f_favail },
        })
    }

    pub fn used(self) -> Footprint {
        Footprint { bytes: self.bytes.used(), inodes: self.inodes.used() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub bytes: u64,
    pub inodes: u64,
}

/// Leaves room in `PATH_MAX` for one more name.
const LONG_PATH: usize = 3500;

impl Footprint {
    /// What `folder` holds, as `du -x` counts it. Nothing, if it is not there.
    ///
    /// A container may be changing the tree meanwhile, and may have made it deeper than any path
    /// can name. The walk never follows a symlink, and holds few descriptors.
    pub fn of(folder: &Path) -> Self {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let (mut total, mut linked) = (Self::default(), HashSet::new());
        let top = fs::open(folder, flags, Mode::empty()).map(|top| (Rc::new(top), ".".into()));
        let mut pending: Vec<(Rc<OwnedFd>, PathBuf)> = top.into_iter().collect();
        while let Some((base, path)) = pending.pop() {
            let Ok(here) = fs::openat2(&base, &path, flags, Mode::empty(), resolve).map(Rc::new)
            else {
                continue;
            };
            let (base, path) = match path.as_os_str().len() > LONG_PATH {
                true => (here.clone(), PathBuf::new()),
                false => (base, path),
            };
            for entry in Dir::read_from(&here).into_iter().flatten().map_while(Result::ok) {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                let found =
                    fs::statx(&here, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS);
                let Some(found) = found.ok().filter(|_| name != "." && name != "..") else {
                    continue;
                };
                if FileType::from_raw_mode(found.stx_mode.into()).is_dir() {
                    pending.push((base.clone(), path.join(name)));
                } else if found.stx_nlink > 1 && !linked.insert(found.stx_ino) {
                    continue;
                }
                total = total + Self { bytes: found.stx_blocks * 512, inodes: 1 };
            }
        }
        total
    }
}

impl Add for Footprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, inodes: self.inodes + other.inodes }
    }
}

impl Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_each_file_once_at_any_depth_and_follows_no_link() {
        let root = tempfile::tempdir().unwrap();
        let (tree, outside) = (root.path().join("tree"), root.path().join("outside"));
        for folder in [&tree, &outside] {
            std::fs::create_dir(folder).unwrap();
            std::fs::write(folder.join("file"), "data").unwrap();
        }
        std::fs::hard_link(tree.join("file"), tree.join("twin")).unwrap();
        std::os::unix::fs::symlink(&outside, tree.join("link")).unwrap();
        std::fs::File::create(tree.join("sparse")).unwrap().set_len(1 << 30).unwrap();
        let (mut here, name) =
            (OwnedFd::from(std::fs::File::open(&tree).unwrap()), "d".repeat(255));
        for _ in 0..40 {
            fs::mkdirat(&here, &name, Mode::RWXU).unwrap();
            here = fs::openat(&here, &name, OFlags::DIRECTORY, Mode::empty()).unwrap();
        }

        let found = Footprint::of(&tree);
        assert_eq!(found.inodes, 43);
        assert!(found.bytes < 1 << 20, "{found:?}");
        assert_eq!(Footprint::of(&tree.join("link")), Footprint::default());
    }
}
