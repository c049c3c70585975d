//! Ends a PersistentVolume that berth provisioned, as its reclaim policy says.

use std::sync::Arc;

use berth_fault::Fault;
use hyper::Method;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde_json::json;

use super::{FINALIZER, NODE, PATIENCE, PROVISIONED_BY, PROVISIONER, Storage};
use crate::OrRefused;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Its claim is gone. Deleting the object leads to `Erase`.
    Delete,
    Erase,
    /// The object may go, and its data stays.
    LetGo,
}

fn plan(volume: &PersistentVolume) -> Option<Step> {
    let is_ours = volume.annotations().get(PROVISIONED_BY).is_some_and(|name| name == PROVISIONER);
    if !is_ours || !volume.finalizers().iter().any(|name| name == FINALIZER) {
        return None;
    }
    let phase = volume.status.as_ref()?.phase.as_deref()?;
    let policy = volume.spec.as_ref()?.persistent_volume_reclaim_policy.as_deref()?;
    match (volume.metadata.deletion_timestamp.is_some(), phase, policy) {
        (false, "Released", "Delete") => Some(Step::Delete),
        (false, ..) | (true, "Bound", _) => None,
        (true, _, "Delete") => Some(Step::Erase),
        (true, ..) => Some(Step::LetGo),
    }
}

pub async fn reconcile(cached: Arc<PersistentVolume>, storage: Arc<Storage>) -> Result<(), Fault> {
    if plan(&cached).is_none() {
        return Ok(());
    }
    // The cache may be behind a change of policy, and erasing cannot be undone.
    let name = cached.name_any();
    let volume = storage.volumes.get_opt(&name).await.or_refused("read the PersistentVolume")?;
    let Some(volume) = volume else { return Ok(()) };
    let let_go = async || {
        let patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
        storage.volumes.patch(&name, &PatchParams::default(), &Patch::Strategic(patch)).await
    };
    let outcome = match plan(&volume) {
        None => Ok(()),
        Some(Step::Delete) => {
            let seen =
                Preconditions { uid: volume.uid(), resource_version: volume.resource_version() };
            let params = DeleteParams::default().preconditions(seen);
            storage.volumes.delete(&name, &params).await.map(drop)
        }
        Some(Step::Erase) => {
            erase(&volume, &storage).await?;
            let_go().await.map(drop)
        }
        Some(Step::LetGo) => let_go().await.map(drop),
    };
    match outcome {
        // It has changed, which brings it here again.
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        outcome => outcome.or_refused("delete the PersistentVolume"),
    }
}

/// A node that has left the cluster has taken its data along.
async fn erase(volume: &PersistentVolume, storage: &Storage) -> Result<(), Fault> {
    let Some(name) = volume.annotations().get(NODE) else { return Ok(()) };
    let Some(node) = storage.node(name).await? else { return Ok(()) };
    let path = format!("/volumes/{}", volume.name_any());
    storage.kubelets.call(&node, Method::DELETE, &path, PATIENCE).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_unbound_volume_with_the_delete_policy_is_erased() {
        let check = |by: &str, phase: &str, policy: &str, deleted: bool| {
            let volume = json!({
                "metadata": {
                    "annotations": {PROVISIONED_BY: by},
                    "finalizers": [FINALIZER],
                    "deletionTimestamp": deleted.then_some("2026-01-01T00:00:00Z"),
                },
                "spec": {"persistentVolumeReclaimPolicy": policy},
                "status": {"phase": phase},
            });
            plan(&serde_json::from_value(volume).unwrap())
        };
        assert_eq!(check(PROVISIONER, "Released", "Delete", false), Some(Step::Delete));
        assert_eq!(check(PROVISIONER, "Released", "Delete", true), Some(Step::Erase));
        assert_eq!(check(PROVISIONER, "Released", "Retain", false), None);
        assert_eq!(check(PROVISIONER, "Released", "Retain", true), Some(Step::LetGo));
        assert_eq!(check(PROVISIONER, "Available", "Delete", false), None);
        assert_eq!(check(PROVISIONER, "Bound", "Delete", true), None);
        assert_eq!(check("example.com/other", "Released", "Delete", true), None);
    }
}
