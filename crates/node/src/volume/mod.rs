//! A pod's volumes, as paths on the node that its containers can bind.

mod atomic;
mod host_path;
mod ownership;
mod projected;
pub mod support;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Volume};
use rustix::mount::MountFlags;

use self::projected::Tokens;
use crate::pod::PodContext;
use crate::{blocking, resources};

#[derive(Clone, Default)]
pub struct Volumes {
    places: BTreeMap<String, Place>,
    tokens: Tokens,
}

#[derive(Clone)]
pub struct Place {
    pub path: PathBuf,
    pub read_only: bool,
}

impl Volumes {
    pub fn get(&self, name: &str) -> Option<&Place> {
        self.places.get(name)
    }

    /// When a token will need replacing.
    pub fn renew_at(&self) -> Option<Timestamp> {
        self.tokens.renew_at()
    }
}

/// Makes the volumes that are missing, and brings the others' files up to date.
pub async fn write(pod: PodContext, mut volumes: Volumes) -> Result<Volumes, Fault> {
    let mut first_fault = None;
    let mounts =
        || pod.desired.members.iter().flat_map(|member| member.spec.volume_mounts.iter().flatten());
    // As with the kubelet, a volume that nothing mounts cannot hold the pod.
    let used = pod
        .desired
        .spec()
        .volumes
        .iter()
        .flatten()
        .filter(|volume| mounts().any(|mount| mount.name == volume.name));
    for volume in used {
        // One broken volume must not keep another's token from being renewed.
        match write_one(&pod, volume, &mut volumes).await {
            Ok(place) => drop(volumes.places.insert(volume.name.clone(), place)),
            Err(fault) => {
                let summary = format!(
                    "MountVolume.SetUp failed for volume {:?}: {}",
                    volume.name, fault.summary
                );
                first_fault.get_or_insert(Fault { summary, ..fault });
            }
        }
    }
    first_fault.map_or(Ok(volumes), Err)
}

async fn write_one(
    pod: &PodContext,
    volume: &Volume,
    volumes: &mut Volumes,
) -> Result<Place, Fault> {
    let unwritable = || "cannot write it";
    if let Some(files) = projected::files(pod, volume, &mut volumes.tokens).await? {
        let (path, group) = (pod.folder.memory_volume(&volume.name), ownership::fs_group(pod));
        let place = Place { path: path.clone(), read_only: true };
        blocking(move || atomic::write(&path, &files, group))
            .await
            .or_fault(Code::VolumeSetupFailed, unwritable)?;
        return Ok(place);
    }
    if let Some(place) = volumes.get(&volume.name) {
        return Ok(place.clone());
    }
    let (pod, volume) = (pod.clone(), volume.clone());
    let path = blocking(move || match &volume.host_path {
        Some(source) => host_path::prepare(source),
        None => empty_dir(&pod, &volume.name, &volume.empty_dir.unwrap_or_default())
            .or_fault(Code::VolumeSetupFailed, unwritable),
    });
    Ok(Place { path: path.await?, read_only: false })
}

fn empty_dir(pod: &PodContext, name: &str, source: &EmptyDirVolumeSource) -> io::Result<PathBuf> {
    let in_memory = source.medium.as_deref() == Some("Memory");
    let path =
        if in_memory { pod.folder.memory_volume(name) } else { pod.folder.disk_volume(name) };
    // After a restart of the daemon it is there, with whatever mode the pod has given it since.
    if berth_runtime::is_mount(&path) || (!in_memory && path.exists()) {
        return Ok(path);
    }
    fs::create_dir_all(&path)?;
    if in_memory {
        let asked = source
            .size_limit
            .as_ref()
            .map(|size| resources::amount("memory", size))
            .filter(|&size| size > 0);
        let limits = [
            asked,
            resources::pod_limit(&pod.desired, "memory"),
            Some(pod.node().capacity.allocatable().memory),
        ];
        mount_tmpfs(&path, limits.into_iter().flatten().min().unwrap_or_default())?;
    }
    let group = ownership::fs_group(pod);
    std::os::unix::fs::chown(&path, None, group)?;
    fs::set_permissions(
        &path,
        fs::Permissions::from_mode(if group.is_some() { 0o2777 } else { 0o777 }),
    )?;
    Ok(path)
}

fn mount_tmpfs(path: &Path, size: i64) -> io::Result<()> {
    let options = CString::new(format!("size={size}"))?;
    Ok(rustix::mount::mount("tmpfs", path, "tmpfs", MountFlags::empty(), &*options)?)
}
