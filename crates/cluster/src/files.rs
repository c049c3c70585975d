//! Files and folders with exact modes, whatever the caller's umask, and locks on folders.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, RecordError};

/// A folder that only root may enter.
pub const PRIVATE: u32 = 0o700;
/// A folder, or a program, that anyone may use.
pub const PUBLIC: u32 = 0o755;

/// Makes `path` and any missing parent with `mode`. A folder that exists keeps its own.
pub fn make_folder(path: &Path, mode: u32) -> Result<(), Fault> {
    if path.is_dir() {
        return Ok(());
    }
    if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
        make_folder(parent, mode)?;
    }
    match DirBuilder::new().mode(mode).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && path.is_dir() => Ok(()),
        made => made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))),
    }
    .or_cannot("create", path)
}

/// The uid and gid of the user behind `sudo`, if there is one.
pub type Owner = Option<(u32, u32)>;

pub fn give(path: &Path, owner: Owner) -> Result<(), Fault> {
    let Some((uid, gid)) = owner else { return Ok(()) };
    std::os::unix::fs::lchown(path, Some(uid), Some(gid)).or_cannot("change the owner of", path)
}

/// Makes `path` and any missing parent for `owner`. A folder that exists stays as it is.
pub fn make_folder_for(path: &Path, owner: Owner) -> Result<(), Fault> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.is_dir();
    let missing: Vec<_> = path.ancestors().take_while(is_missing).collect();
    missing.into_iter().rev().try_for_each(|folder| {
        make_folder(folder, PUBLIC)?;
        give(folder, owner)
    })
}

/// Replaces `path` with a file that only its owner may read.
pub fn write_secret(path: &Path, text: &str, durability: Durability) -> Result<(), Fault> {
    berth_state::write_atomic(path, text.as_bytes(), 0o600, durability).or_cannot("write", path)
}

/// Replaces `path` with the archive that `fill` makes, once that is whole and on disk.
pub fn write_tar(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut tar::Builder<File>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let file = File::options().write(true).create_new(true).mode(mode).open(&partial);
    let mut tar = tar::Builder::new(file.or_cannot("write", path)?);
    let finish = |tar: tar::Builder<File>| {
        tar.into_inner()?.sync_all().and_then(|()| fs::rename(&partial, path))
    };
    (fill(&mut tar).and_then(|()| finish(tar).or_cannot("write", path)))
        .inspect_err(|_| drop(fs::remove_file(&partial)))
}

/// Puts `folder`, and all that is in it, on disk.
pub fn sync(folder: &Path) -> Result<(), Fault> {
    for path in names_in(folder)?.into_iter().map(|name| folder.join(name)) {
        match path.is_dir() {
            true => sync(&path)?,
            false => {
                File::open(&path).and_then(|file| file.sync_all()).or_cannot("write", &path)?
            }
        }
    }
    File::open(folder).and_then(|opened| opened.sync_all()).or_cannot("write", folder)
}

pub fn remove(path: &Path) -> Result<(), Fault> {
    berth_state::remove_tree(path).or_cannot("remove", path)
}

/// The names in `folder`, sorted. A folder that is missing has none.
pub fn names_in(folder: &Path) -> Result<Vec<String>, Fault> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.or_cannot("read", folder)?,
    };
    let mut names: Vec<_> =
        entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// A lock on a folder itself, so that it leaves no file behind and goes when the folder does.
#[derive(Debug)]
pub struct FolderLock {
    _folder: File,
}

impl FolderLock {
    /// Makes `path` if it is missing, and locks it unless someone else has.
    pub fn try_take(path: &Path, mode: u32) -> Result<Option<Self>, Fault> {
        loop {
            make_folder(path, mode)?;
            let folder = match File::open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                other => other.or_cannot("open", path)?,
            };
            match folder.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error).or_cannot("lock", path),
            }
            // The last holder may have removed the folder that we opened.
            let locked = folder.metadata().or_cannot("read", path)?;
            if path.metadata().is_ok_and(|named| named.ino() == locked.ino()) {
                return Ok(Some(Self { _folder: folder }));
            }
        }
    }

    /// Waits for the lock. It polls, because a blocked `flock` could not be cancelled.
    pub async fn take(path: &Path, mode: u32) -> Result<Self, Fault> {
        loop {
            if let Some(lock) = Self::try_take(path, mode)? {
                return Ok(lock);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// Names the file operation that failed.
pub trait OrCannot<T> {
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T, Fault>;
}

impl<T> OrCannot<T> for io::Result<T> {
    fn or_cannot(self, verb: &str, path: &Path) -> Result<T, Fault> {
        let fix = match self.as_ref().err().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => Some("run berth with sudo".into()),
            Some(io::ErrorKind::StorageFull) => Some("free some space on that filesystem".into()),
            Some(io::ErrorKind::CrossesDevices) => Some("unmount what is mounted under it".into()),
            _ => None,
        };
        self.or_fault(Code::StateUnusable, || format!("cannot {verb} {}", path.display()))
            .map_err(|fault| Fault { fix, ..fault })
    }
}

pub fn bad_record(error: RecordError) -> Fault {
    Fault::new(Code::StateUnusable, "cannot use a cluster's record").caused_by(&error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_has_one_holder_at_a_time() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("a/b");
        let held = FolderLock::try_take(&path, 0o711).unwrap();
        assert!(held.is_some());
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o711);
        assert!(FolderLock::try_take(&path, 0o711).unwrap().is_none());

        remove(&path).unwrap();
        assert!(FolderLock::try_take(&path, 0o711).unwrap().is_some());
    }
}
