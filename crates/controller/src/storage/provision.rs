//! Makes a PersistentVolume for a claim.

use std::sync::Arc;

use berth_fault::{Code, Fault, OrFault};
use hyper::Method;
use k8s_openapi::api::core::v1::{
    LocalVolumeSource, PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec,
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::PostParams;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;

use super::{FINALIZER, NODE, PATIENCE, PROVISIONED_BY, PROVISIONER, Storage};
use crate::OrRefused;

/// The controller manager sets this once it has found no volume that fits.
const WANTED_FROM: &str = "volume.kubernetes.io/storage-provisioner";
/// The scheduler sets this once it has a node for the claim's first pod.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const HOSTNAME: &str = "kubernetes.io/hostname";

pub async fn reconcile(
    claim: Arc<PersistentVolumeClaim>,
    storage: Arc<Storage>,
) -> Result<(), Fault> {
    let spec = claim.spec.clone().unwrap_or_default();
    let is_ours = claim.annotations().get(WANTED_FROM).is_some_and(|name| name == PROVISIONER);
    if !is_ours || spec.volume_name.is_some() || claim.metadata.deletion_timestamp.is_some() {
        return Ok(());
    }
    let class = spec.storage_class_name.as_deref().unwrap_or_default();
    let class: StorageClass =
        Api::all(storage.client.clone()).get(class).await.or_refused("read the StorageClass")?;
    check(&spec, &class)?;
    let selected = claim.annotations().get(SELECTED_NODE).ok_or_else(|| {
        Fault::new(Code::VolumeSetupFailed, "no node has been chosen for the claim")
            .fix("use a StorageClass whose volumeBindingMode is WaitForFirstConsumer")
    })?;
    let node = storage.node(selected).await?.ok_or_else(|| {
        Fault::new(Code::NodeUnreachable, format!("the claim's node, {selected}, is gone"))
            .fix(format!("remove the claim's annotation {SELECTED_NODE}"))
    })?;

    // The same name at every try, so a second try finds what the first one made.
    let name = format!("pvc-{}", claim.uid().unwrap_or_default());
    let made =
        storage.kubelets.call(&node, Method::PUT, &format!("/volumes/{name}"), PATIENCE).await?;
    let folder: LocalVolumeSource = serde_json::from_str(&made)
        .or_fault(Code::NodeUnreachable, || format!("cannot read the answer of {selected}"))?;
    let hostname = node.labels().get(HOSTNAME).unwrap_or(selected);
    let on_node = json!({"key": HOSTNAME, "operator": "In", "values": [hostname]});
    let volume = json!({
        "metadata": {
            "name": name,
            "annotations": {PROVISIONED_BY: PROVISIONER, NODE: selected},
            "finalizers": [FINALIZER],
        },
        "spec": {
            "local": folder,
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
            "claimRef": claim.object_ref(&()),
            "accessModes": spec.access_modes,
            "capacity": spec.resources.and_then(|resources| resources.requests),
            "storageClassName": class.metadata.name,
            "persistentVolumeReclaimPolicy": class.reclaim_policy,
        },
    });
    let volume: PersistentVolume = serde_json::from_value(volume).expect("it has that shape");
    match storage.volumes.create(&PostParams::default(), &volume).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        created => created.map(drop).or_refused("create the PersistentVolume"),
    }
}

/// Refuses what a plain, empty folder cannot be.
fn check(claim: &PersistentVolumeClaimSpec, class: &StorageClass) -> Result<(), Fault> {
    let asked = [
        (claim.volume_mode.as_deref() == Some("Block"), "the claim's spec.volumeMode"),
        (claim.data_source_ref.is_some(), "the claim's spec.dataSource"),
        (claim.selector.is_some(), "the claim's spec.selector"),
        (
            claim.volume_attributes_class_name.is_some(),
            "the claim's spec.volumeAttributesClassName",
        ),
        (class.parameters.is_some(), "the StorageClass's parameters"),
        (class.mount_options.is_some(), "the StorageClass's mountOptions"),
    ];
    let Some((_, field)) = asked.into_iter().find(|(is_set, _)| *is_set) else { return Ok(()) };
    Err(Fault::new(Code::VolumeSetupFailed, format!("{PROVISIONER} cannot honour {field}"))
        .evidence("its volumes are plain folders, and start empty")
        .fix("remove the field, or use another provisioner's StorageClass"))
}
