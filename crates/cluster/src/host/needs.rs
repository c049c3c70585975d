//! What nodes need of the real host, and what stands in when it is a container's overlay.

use std::path::Path;

use berth_fault::{Code, Fault};
use rustix::mount::MountFlags;
use rustix::thread::CapabilitySet;

use crate::Progress;
use crate::files::{self, OrCannot, PRIVATE};

const OVERLAYFS_SUPER_MAGIC: rustix::fs::FsWord = 0x794c_7630;

/// Those that a container lacks unless it is privileged.
const CAPABILITIES: [(CapabilitySet, &str); 2] = [
    (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN, to make namespaces and mounts"),
    (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN, to make links, routes and rules"),
];

/// Finds, before anything is changed, the usual reasons why no node could run here.
pub fn check(state: &Path) -> Result<(), Fault> {
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::all(), |all| all.effective);
    let missing: Vec<_> =
        CAPABILITIES.iter().filter(|(needed, _)| !held.contains(*needed)).collect();
    if !missing.is_empty() {
        let fault = Fault::new(Code::NotRoot, "root lacks a privilege that a cluster needs")
            .fix("run the container with --privileged");
        return Err(missing
            .iter()
            .fold(fault, |fault, (_, it)| fault.evidence(format!("no {it}"))));
    }
    berth_runtime::host::kernel().into_iter().next().map_or(Ok(()), Err)?;
    // Now, because a node never sees a mount that is made after it.
    back_images(state);
    Ok(())
}

pub(super) fn is_on_overlay(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_type == OVERLAYFS_SUPER_MAGIC)
}

/// Makes `folder` fit to hold overlays' upper layers, which an overlay is not.
pub fn back_overlays(folder: &Path, progress: &dyn Fn(Progress)) -> Result<(), Fault> {
    files::make_folder(folder, PRIVATE)?;
    if is_on_overlay(folder) {
        mount_memory(folder)?;
        progress(Progress::Warning(
            "the state folder is on an overlay, so what nodes and containers write to their roots \
             is kept in memory. To avoid that, put the state folder on a volume"
                .into(),
        ));
    }
    Ok(())
}

/// Undoes [`back_overlays`]. No node may be running.
pub fn release_overlays(folder: &Path) -> Result<(), Fault> {
    match folder.parent().is_some_and(is_on_overlay) && berth_runtime::is_mount(folder) {
        true => berth_runtime::unmount(folder).or_cannot("unmount", folder),
        false => Ok(()),
    }
}

/// Keeps a new image store off an overlay, which cannot hold the marks by which a layer deletes a
/// file. Without the privilege for that, the store still takes every other image.
pub fn back_images(state: &Path) {
    if !is_on_overlay(state) {
        return;
    }
    let Ok(lock) = std::fs::File::open(state) else { return };
    let images = state.join("images");
    if lock.lock().is_ok()
        && files::make_folder(&images, PRIVATE).is_ok()
        && is_on_overlay(&images)
        && files::names_in(&images).is_ok_and(|names| names.is_empty())
    {
        _ = mount_memory(&images);
    }
}

fn mount_memory(folder: &Path) -> Result<(), Fault> {
    rustix::mount::mount("berth", folder, "tmpfs", MountFlags::empty(), c"mode=700")
        .map_err(|error| super::overlay::unsupported(folder).caused_by(&error))
}
