//! Overlays that show a folder of the real host and keep a node's changes to it apart.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use berth_fault::{Code, Fault};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
    fsopen,
};

pub(super) fn unsupported(folder: &Path) -> Fault {
    let summary = format!("{} cannot hold a node's root filesystem", folder.display());
    Fault::new(Code::OverlayUnsupportedOnDataDir, summary)
        .fix("set BERTH_STATE_DIR to a folder on ext4, XFS or Btrfs; in a container, on a volume")
}

/// A detached overlay of `lower` that keeps its changes in `storage`.
pub(super) fn overlay(lower: &Path, storage: &Path) -> io::Result<OwnedFd> {
    let (upper, work) = (storage.join("upper"), storage.join("work"));
    fs::create_dir_all(&upper)?;
    fs::create_dir_all(&work)?;
    // The overlay's top folder takes its owner and mode from the upper one.
    let original = lower.metadata()?;
    std::os::unix::fs::chown(&upper, Some(original.uid()), Some(original.gid()))?;
    fs::set_permissions(&upper, original.permissions())?;

    let context = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // By descriptor, because the option syntax gives commas, colons and backslashes a meaning.
    let folders = [File::open(lower)?, File::open(upper)?, File::open(work)?];
    for (option, folder) in ["lowerdir", "upperdir", "workdir"].into_iter().zip(&folders) {
        fsconfig_set_string(&context, option, format!("/proc/self/fd/{}", folder.as_raw_fd()))?;
    }
    // The real host keeps changing its files, which these features would take for corruption.
    fsconfig_set_string(&context, "index", "off")?;
    fsconfig_set_string(&context, "metacopy", "off")?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}
