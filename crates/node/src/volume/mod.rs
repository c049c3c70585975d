//! A pod's volumes, as paths on the node that its containers can bind.

mod atomic;
mod claim;
mod empty_dir;
mod host_path;
mod image;
mod ownership;
mod projected;
mod propagation;
pub mod provisioned;
pub mod support;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Volume, VolumeMount};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub use self::atomic::read as read_files;
use self::projected::Tokens;
use crate::blocking;
use crate::pod::{Hindrance, Member, PodContext};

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

    /// These, and the image volumes that `member` mounts. Those are fetched along with the
    /// container's own image, so that a pull backs off, and can be given up, in the same way.
    pub async fn with_images(&self, pod: &PodContext, member: &Member) -> Result<Self, Hindrance> {
        let mut volumes = self.clone();
        for volume in pod.desired.spec().volumes.iter().flatten() {
            if let Some(source) = &volume.image
                && mounts(member, volume).next().is_some()
            {
                let path = image::prepare(pod, member, &volume.name, source).await?;
                volumes.places.insert(volume.name.clone(), Place { path, read_only: true });
            }
        }
        Ok(volumes)
    }
}

/// Makes the volumes that are missing, and brings the others' files up to date.
pub async fn write(pod: PodContext, mut volumes: Volumes) -> Result<Volumes, Fault> {
    pod.check_rules(None)?;
    let mut first_fault = None;
    let mut room = if pod.desired.is_confined { projected::TENANT_ROOM } else { usize::MAX };
    for volume in pod.desired.spec().volumes.iter().flatten() {
        // As with the kubelet, a volume that nothing mounts cannot hold the pod.
        if volume.image.is_some()
            || (all_mounts(&pod, volume).next().is_none() && !is_device(&pod, volume))
        {
            continue;
        }
        // One broken volume must not keep another's token from being renewed.
        match write_one(&pod, volume, &volumes, &mut room).await {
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
    volumes: &Volumes,
    room: &mut usize,
) -> Result<Place, Fault> {
    let unwritable = || "cannot write it";
    if let Some(files) = projected::files(pod, volume, &volumes.tokens, *room).await? {
        *room -= files.values().map(|file| file.bytes.len()).sum::<usize>();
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
    let need = propagation::Need::of(all_mounts(pod, volume));
    let place = if let Some(claim) = claim::Claim::of(pod, volume) {
        claim.prepare().await?
    } else if let Some(source) = volume.host_path.clone() {
        let mut path = blocking(move || host_path::prepare(&source)).await?;
        // Only a node of a local cluster pulls from a namespace other than its own.
        if path == Path::new("/proc") && pod.node().images.pull_namespace.is_some() {
            let view = pod.folder.memory_volume(&volume.name);
            let show = move || host_path::show_processes(&view, need).map(|()| view);
            path = blocking(show).await.or_fault(Code::VolumeSetupFailed, unwritable)?;
        }
        Place { path, read_only: false }
    } else {
        let (pod, volume) = (pod.clone(), volume.clone());
        let path = blocking(move || empty_dir::prepare(&pod, &volume, need)).await;
        Place { path: path.or_fault(Code::VolumeSetupFailed, unwritable)?, read_only: false }
    };
    blocking(move || need.check(&place.path).map(|()| place)).await
}

/// Whether the node writes its files, from objects or from the pod itself.
pub fn holds_files(volume: &Volume) -> bool {
    let Volume { config_map, secret, downward_api, projected, .. } = volume;
    config_map.is_some() || secret.is_some() || downward_api.is_some() || projected.is_some()
}

/// What the volume's claim asks for, if it has one.
pub async fn claimed_size(pod: &PodContext, volume: &Volume) -> Result<Option<Quantity>, Fault> {
    match claim::Claim::of(pod, volume) {
        Some(claim) => claim.size().await,
        None => Ok(None),
    }
}

fn is_device(pod: &PodContext, volume: &Volume) -> bool {
    let members = pod.desired.members.iter();
    members
        .flat_map(|member| member.spec.volume_devices.iter().flatten())
        .any(|it| it.name == volume.name)
}

fn mounts<'a>(member: &'a Member, volume: &'a Volume) -> impl Iterator<Item = &'a VolumeMount> {
    member.spec.volume_mounts.iter().flatten().filter(|mount| mount.name == volume.name)
}

fn all_mounts<'a>(
    pod: &'a PodContext,
    volume: &'a Volume,
) -> impl Iterator<Item = &'a VolumeMount> {
    pod.desired.members.iter().flat_map(|member| mounts(member, volume))
}
