//! The provisioner `berth/local`: a claim gets a folder on the node of its first pod, as a `local`
//! PersistentVolume. The node makes and removes the folder, and alone decides where it is.

mod provision;
mod reclaim;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use berth_fault::Fault;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, PersistentVolume};
use kube::runtime::controller::{self, Action};
use kube::runtime::events::Recorder;
use kube::runtime::{Controller, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use crate::kubelet::Kubelets;
use crate::{OrRefused, RETRY};

// Stored in StorageClasses and PersistentVolumes, so these never change.
const PROVISIONER: &str = "berth/local";
/// The annotation that names a volume's node.
const NODE: &str = "berth/node";
/// Keeps a PersistentVolume until its data has been dealt with.
const FINALIZER: &str = "berth/local-data";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

/// A large volume takes a while to erase.
const PATIENCE: Duration = Duration::from_secs(120);

struct Storage {
    client: Client,
    volumes: Api<PersistentVolume>,
    kubelets: Kubelets,
    events: Recorder,
}

/// Never returns.
pub async fn run(client: Client, kubelets: Kubelets) {
    let events = Recorder::new(client.clone(), PROVISIONER.into());
    let storage = Arc::new(Storage { volumes: Api::all(client.clone()), client, kubelets, events });
    tokio::join!(
        follow(&storage, "ProvisioningFailed", provision::reconcile),
        follow(&storage, "VolumeFailedDelete", reclaim::reconcile),
    );
}

/// Calls `reconcile` for each object as it changes. A fault becomes an event with the reason
/// `failed`, and is tried again.
async fn follow<K, F>(
    storage: &Arc<Storage>,
    failed: &'static str,
    reconcile: fn(Arc<K>, Arc<Storage>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    F: Future<Output = Result<(), Fault>> + Send + 'static,
{
    let attempt = move |object: Arc<K>, storage: Arc<Storage>| async move {
        let outcome = reconcile(object.clone(), storage.clone()).await;
        if let Err(fault) = &outcome {
            berth_daemon::warn(&storage.events, &object.object_ref(&()), failed, fault).await;
        }
        outcome.map(|()| Action::await_change())
    };
    let mut outcomes =
        Controller::new(Api::all(storage.client.clone()), watcher::Config::default())
            .run(attempt, |_, _, _| Action::requeue(RETRY), storage.clone())
            .boxed();
    while let Some(outcome) = outcomes.next().await {
        if let Err(controller::Error::QueueError(error)) = outcome {
            tracing::warn!("cannot watch {}: {error}", K::plural(&()));
        }
    }
}

impl Storage {
    async fn node(&self, name: &str) -> Result<Option<Node>, Fault> {
        Api::all(self.client.clone()).get_opt(name).await.or_refused("read the volume's node")
    }
}
