//! A folder that lasts as long as its pod, on disk or in memory.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Volume};
use rustix::mount::MountFlags;

use super::ownership;
use super::propagation::Need;
use crate::pod::PodContext;
use crate::resources;

/// It appears with its mode and group or not at all. So one that an earlier daemon made is left
/// with whatever the pod has given it since.
pub fn prepare(pod: &PodContext, volume: &Volume, need: Need) -> io::Result<PathBuf> {
    let source = volume.empty_dir.clone().unwrap_or_default();
    let group = ownership::fs_group(pod);
    let mode = if group.is_some() { 0o2777 } else { 0o777 };
    let path;
    if source.medium.as_deref() == Some("Memory") {
        path = pod.folder.memory_volume(&volume.name);
        if !berth_runtime::is_mount(&path) {
            fs::create_dir_all(&path)?;
            let (size, group) = (size(pod, &source), group.unwrap_or(0));
            let options = CString::new(format!("size={size},mode={mode:o},gid={group}"))?;
            rustix::mount::mount("tmpfs", &path, "tmpfs", MountFlags::empty(), &*options)?;
        }
    } else {
        path = pod.folder.disk_volume(&volume.name);
        if !path.exists() {
            let draft = pod.folder.disk_volume(&format!(".{}", volume.name));
            fs::create_dir_all(&draft)?;
            std::os::unix::fs::chown(&draft, None, group)?;
            fs::set_permissions(&draft, fs::Permissions::from_mode(mode))?;
            fs::rename(&draft, &path)?;
        }
    }
    need.provide(&path)?;
    Ok(path)
}

/// In bytes: the least of its own limit, the pod's and the node's.
fn size(pod: &PodContext, source: &EmptyDirVolumeSource) -> i64 {
    let asked = source.size_limit.as_ref().map(|size| resources::amount("memory", size));
    let limits = [asked.filter(|&size| size > 0), resources::pod_limit(&pod.desired, "memory")];
    limits.into_iter().flatten().fold(pod.node().capacity.allocatable().memory, i64::min)
}
