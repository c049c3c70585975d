//! Folders: removing one without crossing a mount, and reaching sockets in a deep one.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// An open folder. A Unix socket's path may have only 107 bytes, and a state folder's may be
/// longer, so sockets are named through this descriptor.
#[derive(Debug)]
pub struct Folder(OwnedFd);

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    /// A short path to `name` in this folder, valid in this process while `self` lives.
    pub fn short_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }
}

/// Removes `path` and all beneath it. Succeeds if it is already gone.
///
/// It never follows a symlink and never enters a mount, `path` itself included: it fails with
/// `CrossesDevices` instead, because what is mounted there is someone's data. It holds two
/// descriptors at most, however deep a tree a container has made.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::Error::other(format!("refusing to remove {}", path.display())));
    };
    let parent = if parent.as_os_str().is_empty() { Path::new(".") } else { parent };
    let mut here = match fs::openat(CWD, parent, READ_FOLDER, Mode::empty()) {
        Err(Errno::NOENT) => return Ok(()),
        other => other?,
    };
    // For each level entered: the names still to remove there. The last of them is being emptied.
    let mut above = Vec::new();
    let mut levels = vec![vec![CString::new(name.as_encoded_bytes())?]];
    while let Some(names) = levels.last_mut() {
        let Some(name) = names.last() else {
            levels.pop();
            if let Some(emptied) = levels.last_mut().and_then(Vec::pop) {
                here = climb(here.as_fd(), above.pop())?;
                fs::unlinkat(&here, &emptied, AtFlags::REMOVEDIR)?;
            }
            continue;
        };
        match fs::unlinkat(&here, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => drop(names.pop()),
            Err(Errno::ISDIR) => {
                above.push(identity(here.as_fd())?);
                here = enter(here.as_fd(), name)?;
                levels.push(entries(here.as_fd())?);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

const READ_FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

fn enter(parent: BorrowedFd<'_>, name: &CStr) -> io::Result<OwnedFd> {
    let resolve = ResolveFlags::NO_XDEV | ResolveFlags::NO_SYMLINKS;
    Ok(fs::openat2(parent, name, READ_FOLDER, Mode::empty(), resolve)?)
}

/// A container may have moved `folder` meanwhile, and the names that are left to remove would then
/// be looked up in a folder outside the tree.
fn climb(folder: BorrowedFd<'_>, expected: Option<(u64, u64)>) -> io::Result<OwnedFd> {
    let parent = fs::openat(folder, c"..", READ_FOLDER, Mode::empty())?;
    match Some(identity(parent.as_fd())?) == expected {
        true => Ok(parent),
        false => Err(io::Error::other("a folder was moved while it was being removed")),
    }
}

fn identity(folder: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    Ok(fs::fstat(folder).map(|found| (found.st_dev, found.st_ino))?)
}

fn entries(folder: BorrowedFd<'_>) -> io::Result<Vec<CString>> {
    let mut names = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        if ![c".", c".."].contains(&entry.file_name()) {
            names.push(entry.file_name().to_owned());
        }
    }
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_a_tree_but_not_what_it_links_to() {
        let root = tempfile::tempdir().unwrap();
        let (tree, kept) = (root.path().join("tree"), root.path().join("kept"));
        std::fs::create_dir_all(tree.join("a/b/c")).unwrap();
        std::fs::create_dir_all(tree.join("d")).unwrap();
        std::fs::create_dir(&kept).unwrap();
        std::fs::write(kept.join("file"), "").unwrap();
        std::fs::write(tree.join("a/b/file"), "").unwrap();
        std::os::unix::fs::symlink(&kept, tree.join("a/link")).unwrap();

        remove_tree(&tree).unwrap();
        remove_tree(&tree).unwrap();
        assert!(!tree.exists());
        assert!(kept.join("file").exists());
    }

    #[test]
    fn does_not_climb_out_of_a_folder_that_has_moved() {
        let root = tempfile::tempdir().unwrap();
        let (above, below) = (root.path().join("a"), root.path().join("a/b"));
        std::fs::create_dir_all(&below).unwrap();
        let [above, open] = [&above, &below].map(|path| std::fs::File::open(path).unwrap());
        let expected = identity(above.as_fd()).ok();
        climb(open.as_fd(), expected).unwrap();
        std::fs::rename(&below, root.path().join("b")).unwrap();
        assert!(climb(open.as_fd(), expected).unwrap_err().to_string().contains("was moved"));
    }

    #[test]
    fn stops_at_a_mount() {
        berth_rig::sealed(|| {
            let root = berth_rig::scratch();
            let at = root.display();
            berth_rig::sh(&format!(
                "cd {at}; mkdir -p data tree/bound; touch data/file; mount --bind data tree/bound"
            ));
            let error = remove_tree(&root.join("tree")).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::CrossesDevices);
            assert!(root.join("data/file").exists());
        });
    }
}
