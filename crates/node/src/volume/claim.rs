//! A claim or a generic ephemeral volume: the folder of the PersistentVolume that it is bound to.
//!
//! The folder is bound straight into the containers. The pod's own folder has only a symlink to it,
//! which records that it is ready, and which removing the pod never follows.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_manifest::placement::selects;
use berth_tenancy::Rule;
use k8s_openapi::api::core::v1::{
    HostPathVolumeSource, LocalVolumeSource, Node, PersistentVolume, PersistentVolumeClaim,
    PersistentVolumeSpec, Volume,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use super::{Place, host_path, ownership, provisioned, support};
use crate::blocking;
use crate::pod::{PodContext, PodFolder};

pub struct Claim<'a> {
    pod: &'a PodContext,
    name: String,
    /// Whether it must have been made for this very pod.
    ephemeral: bool,
    read_only: bool,
    link: PathBuf,
}

impl<'a> Claim<'a> {
    /// `None` for a volume of another kind.
    pub fn of(pod: &'a PodContext, volume: &Volume) -> Option<Self> {
        let (name, read_only) = match (&volume.persistent_volume_claim, &volume.ephemeral) {
            (Some(source), _) => (source.claim_name.clone(), source.read_only == Some(true)),
            (_, Some(_)) => (format!("{}-{}", pod.key.name, volume.name), false),
            _ => return None,
        };
        let link = pod.folder.memory_volume(&volume.name);
        Some(Self { pod, name, ephemeral: volume.ephemeral.is_some(), read_only, link })
    }

    pub async fn prepare(self) -> Result<Place, Fault> {
        let read_only = self.read_only;
        if let Ok(path) = fs::read_link(&self.link) {
            return Ok(Place { path, read_only });
        }
        let name = self.bound_volume().await?;
        let volume = self.read::<PersistentVolume>(None, &name).await?.ok_or_else(|| {
            held(format!("the PersistentVolume {name:?} of the claim {:?} is gone", self.name))
                .fix("restore it, or delete the claim and make it again")
        })?;
        let mut spec = volume.spec.unwrap_or_default();
        let is_disk =
            self.pod.desired.is_vm() && spec.volume_mode.take().as_deref() == Some("Block");
        support::in_persistent_volume(&name, &spec)?;
        let is_own = |local: &LocalVolumeSource| provisioned::is_of(&self.pod.tenant, &local.path);
        self.check_affinity(&name, &spec).await?;
        if self.pod.desired.is_confined && !spec.local.as_ref().is_some_and(is_own) {
            return Err(
                Rule::HostPath.forbids(format!("the path of the PersistentVolume {name:?}"))
            );
        }

        let (pod, link) = (self.pod.clone(), self.link);
        blocking(move || {
            let path = match &spec.local {
                Some(device) if is_disk => PathBuf::from(&device.path),
                _ => folder(&spec)?,
            };
            // The kubelet's rules: never for a hostPath, and only for a volume's first user, since
            // a program such as PostgreSQL may have tightened the modes since.
            if spec.local.is_some() && !read_only && !is_disk {
                ownership::apply(&pod, &path, || is_in_use(&pod, &path))?;
            }
            record(&link, &path).or_fault(Code::VolumeSetupFailed, || "cannot record its path")?;
            Ok(Place { path, read_only })
        })
        .await
    }

    pub async fn size(&self) -> Result<Option<Quantity>, Fault> {
        let claim = self.read::<PersistentVolumeClaim>(Some(&self.pod.key.namespace), &self.name);
        Ok(claim.await?.and_then(|claim| claim.spec?.resources?.requests?.remove("storage")))
    }

    async fn bound_volume(&self) -> Result<String, Fault> {
        let (name, namespace) = (&self.name, &self.pod.key.namespace);
        let look = format!("kubectl describe pvc {name} --namespace {namespace}");
        let claim = self.read::<PersistentVolumeClaim>(Some(namespace), name).await?;
        let claim = claim.ok_or_else(|| {
            held(format!("persistentvolumeclaim {name:?} not found"))
                .evidence(format!("the namespace {namespace} has no claim of that name"))
                .fix(format!("create it in the namespace {namespace}, or correct claimName"))
        })?;
        let mut owners = claim.owner_references().iter();
        if self.ephemeral
            && !owners.any(|owner| owner.controller == Some(true) && owner.uid == self.pod.key.uid)
        {
            return Err(held(format!("the claim {name:?} was not created for this pod"))
                .fix("delete the claim, or rename the pod or its ephemeral volume"));
        }
        if claim.metadata.deletion_timestamp.is_some() {
            return Err(held(format!("the claim {name:?} is being deleted"))
                .fix("delete the pod, and make the claim again"));
        }
        let phase = claim.status.and_then(|status| status.phase).unwrap_or_default();
        claim.spec.and_then(|spec| spec.volume_name).filter(|_| phase == "Bound").ok_or_else(|| {
            held(format!("the claim {name:?} is not bound"))
                .evidence(format!("its status.phase is {phase:?}"))
                .fix(format!(
                    "a WaitForFirstConsumer class needs a pod without nodeName; else see: {look}"
                ))
        })
    }

    async fn check_affinity(&self, name: &str, spec: &PersistentVolumeSpec) -> Result<(), Fault> {
        let affinity = spec.node_affinity.as_ref().and_then(|affinity| affinity.required.as_ref());
        let Some(selector) = affinity else { return Ok(()) };
        let own = &self.pod.node().name;
        match self.read::<Node>(None, own).await? {
            Some(node) if selects(selector, own, node.labels()) => Ok(()),
            _ => Err(held(format!("the PersistentVolume {name:?} is on another node"))
                .evidence(format!("its spec.nodeAffinity does not select {own}"))
                .fix("remove the pod's nodeName, so that the scheduler places it")),
        }
    }

    /// The Node authorizer learns of a new pod or binding a moment after the node does, so a
    /// refusal is not believed at once.
    async fn read<K>(&self, namespace: Option<&str>, name: &str) -> Result<Option<K>, Fault>
    where
        K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned,
    {
        let mut pauses = (1..10).map(|doublings| Duration::from_millis(1 << doublings));
        loop {
            let pause = match (self.pod.tenant.source.get(namespace, name).await, pauses.next()) {
                (Err(fault), Some(pause)) if fault.code == Code::ApiForbidden => pause,
                (answer, _) => return answer,
            };
            tokio::time::sleep(pause).await;
        }
    }
}

fn held(summary: String) -> Fault {
    Fault::new(Code::VolumeSetupFailed, summary)
}

fn folder(spec: &PersistentVolumeSpec) -> Result<PathBuf, Fault> {
    let Some(local) = &spec.local else {
        return host_path::prepare(&spec.host_path.clone().unwrap_or_default());
    };
    let source = HostPathVolumeSource { path: local.path.clone(), type_: Some("Directory".into()) };
    host_path::prepare(&source).map_err(|fault| {
        let summary =
            format!("the PersistentVolume's spec.local.path, {}, is no folder", local.path);
        Fault { summary, ..fault }
            .fix("create it on the node. If it is a device, mount it and name the mount point")
    })
}

/// Whether another pod of this node has the folder `path` as a claim.
fn is_in_use(pod: &PodContext, path: &Path) -> bool {
    let pods = PodFolder::all(&pod.node().folder);
    let volumes = pods.iter().flat_map(|pod| fs::read_dir(pod.memory_volume(""))).flatten();
    volumes.flatten().any(|volume| fs::read_link(volume.path()).is_ok_and(|target| target == path))
}

fn record(link: &Path, path: &Path) -> io::Result<()> {
    link.parent().map_or(Ok(()), fs::create_dir_all)?;
    std::os::unix::fs::symlink(path, link)
}
