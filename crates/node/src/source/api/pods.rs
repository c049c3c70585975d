//! The pods that are bound to this node: hearing of them, and writing back what became of them.

use std::sync::Arc;

use berth_fault::Fault;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod, PodStatus};
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::statics::is_mirror;
use super::{ApiSource, Change, fault, status_code};
use crate::admission::Offer;
use crate::key::{Origin, PodKey};
use crate::pod::RESIZE_CONDITIONS;
use crate::tenant::Tenant;

pub async fn follow(source: &ApiSource, tenant: &Arc<Tenant>) -> std::convert::Infallible {
    let (client, name) = (&source.calls.client, &tenant.node.name);
    let nodes = Api::<Node>::all(client.clone());
    // A container is told of the Services that exist, so they must be known before it starts.
    let services = source.view.services.follow();
    source.view.services.listed().await;
    _ = tenant.offer.subscribe().wait_for(Option::is_some).await;
    let fields = format!("spec.nodeName={name}");
    let mut pods = source.calls.changes(Api::<Pod>::all(client.clone()), &fields);
    loop {
        let change = tokio::select! {
            Some(change) = pods.next() => change,
            () = services.changed() => {
                services.take();
                continue;
            }
        };
        // A refusal is final, and the scheduler may have seen a newer Node than we have.
        if matches!(&change, Change::Put(pod) if !is_mirror(pod) && tenant.would_refuse(pod))
            && let Ok(node) = source.calls.make(nodes.get(name)).await
        {
            tenant.offer.send_replace(Some(Offer::of(&node)));
        }
        take(source, tenant, change);
    }
}

fn take(source: &ApiSource, tenant: &Arc<Tenant>, change: Change<Pod>) {
    let keyed = |pod: Pod| Some((PodKey::of(&tenant.name, &pod)?, Arc::new(pod)));
    match change {
        Change::All(all) => {
            let (mirrors, pods): (Vec<_>, _) = all.into_iter().partition(is_mirror);
            source.statics.send_modify(|statics| {
                statics.mirrors = Some(mirrors.into_iter().filter_map(keyed).collect())
            });
            tenant.replace(Origin::Source, pods);
        }
        Change::Put(pod) if is_mirror(&pod) => {
            source
                .statics
                .send_modify(|statics| statics.mirrors.get_or_insert_default().extend(keyed(pod)));
        }
        Change::Put(pod) => tenant.apply(pod),
        Change::Gone(pod) => match PodKey::of(&tenant.name, &pod) {
            Some(key) if is_mirror(&pod) => {
                source.statics.send_modify(|statics| {
                    _ = statics.mirrors.get_or_insert_default().remove(&key)
                });
            }
            // The last version has the grace period of a forced deletion.
            Some(key) => tenant.withdraw(&key, Some(pod)),
            None => {}
        },
        Change::Failed(fault) => tracing::warn!("{fault}"),
    }
}

impl ApiSource {
    pub(super) fn pods(&self, pod: &PodKey) -> Api<Pod> {
        Api::namespaced(self.calls.client.clone(), &pod.namespace)
    }

    pub(super) async fn patch_status(&self, pod: &PodKey, status: &PodStatus) -> Result<(), Fault> {
        let patch =
            Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "status": status_patch(status)}));
        let (pods, params) = (self.pods(pod), PatchParams::default());
        match self.calls.make(pods.patch_status(&pod.name, &params, &patch)).await {
            // The pod is gone or replaced, or the status is refused for good.
            Err(error) if matches!(status_code(&error), Some(404 | 409 | 422)) => {
                tracing::info!("{pod}: {}", fault("report its status", &error));
                Ok(())
            }
            patched => patched.map(drop).map_err(|error| fault("report its status", &error)),
        }
    }

    pub(super) async fn delete(&self, pod: &PodKey) -> Result<(), Fault> {
        let pods = self.pods(pod);
        let release = berth_daemon::release_pod(&pods, &self.node, &pod.name, &pod.uid);
        self.calls.make(release).await.map_err(|error| fault("delete it", &error))
    }
}

/// A strategic merge patch that sets all that the node owns, and keeps what others have written.
pub fn status_patch(status: &PodStatus) -> Value {
    let mut patch = json!(status);
    // A merge leaves what it does not name, so what has gone must be named as null.
    for condition in patch["conditions"].as_array_mut().into_iter().flatten() {
        for field in ["reason", "message"] {
            condition[field] = condition[field].take();
        }
    }
    // Only a pod whose spec has been edited can have been resized.
    if let Some(conditions) =
        patch["conditions"].as_array_mut().filter(|_| status.observed_generation > Some(1))
    {
        for kind in RESIZE_CONDITIONS {
            if !conditions.iter().any(|condition| condition["type"] == kind) {
                conditions.push(json!({"type": kind, "$patch": "delete"}));
            }
        }
    }
    for list in ["podIPs", "hostIPs"] {
        if let Some(addresses) = patch.get_mut(list).and_then(Value::as_array_mut) {
            addresses.push(json!({"$patch": "replace"}));
        }
    }
    patch
}
