//! An image's files as a volume: a read-only overlay of its layers.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use berth_fault::{Code, OrFault};
use berth_runtime::is_mount;
use k8s_openapi::api::core::v1::ImageVolumeSource;
use rustix::mount::MountFlags;

use crate::container::image;
use crate::pod::{Hindrance, Member, PodContext};

/// The first container to mount the volume decides what it holds, for as long as the pod lives.
pub async fn prepare(
    pod: &PodContext,
    member: &Member,
    name: &str,
    source: &ImageVolumeSource,
) -> Result<PathBuf, Hindrance> {
    let path = pod.folder.memory_volume(name);
    if is_mount(&path) {
        return Ok(path);
    }
    let reference = source.reference.as_deref().unwrap_or_default();
    // No container's name has a dot.
    let (policy, holder) = (source.pull_policy.as_deref(), format!("volume.{name}"));
    let (_, image) = image::fetch(pod, reference, policy, &holder, Some(member.name())).await?;
    // On the pods' own thread, so that neither another container nor the pod's removal comes
    // between the look and the mount.
    if !is_mount(&path) {
        mount(&image.layers, &path).or_fault(Code::VolumeSetupFailed, || {
            format!("cannot mount {reference} as the volume {name:?}")
        })?;
    }
    Ok(path)
}

fn mount(layers: &[PathBuf], point: &Path) -> io::Result<()> {
    fs::create_dir_all(point)?;
    // Without an upper folder an overlay needs two lower ones, so the empty mount point is the last.
    let folders = layers.iter().rev().map(PathBuf::as_path).chain([point]);
    let folders = folders.map(File::open).collect::<io::Result<Vec<_>>>()?;
    // Named by descriptor, since the options cannot hold a comma and are cut off at a page.
    let names = folders.iter().map(|folder| format!("/proc/self/fd/{}", folder.as_raw_fd()));
    let options = format!("lowerdir={}", Vec::from_iter(names).join(":"));
    if options.len() >= rustix::param::page_size() {
        return Err(io::Error::other(format!("{} layers are too many", layers.len())));
    }
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    Ok(rustix::mount::mount("overlay", point, "overlay", flags, &*CString::new(options)?)?)
}
