//! A Node's life in the API server: its making, its readiness and its end.

use std::net::Ipv4Addr;

use berth_fault::chain;
use berth_network::{NetworkKind, overlap};
use futures::future::join_all;
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{Node, NodeCondition, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use serde_json::{Map, json};

use super::{Api, reason};
use crate::ranges::NODE_PREFIX_LEN;
use crate::settings::NodeSettings;

/// What the node controller puts on a node that cannot take pods yet.
const PASSING_TAINTS: [&str; 4] = [
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
];

impl Api {
    /// Makes the Node `name`, unless it exists. If it does, its status is from before a stop, and
    /// the time of that report is returned.
    pub async fn register_node(
        &self,
        name: &str,
        NodeSettings { labels, taints, .. }: &NodeSettings,
        pod_range: Ipv4Net,
    ) -> Result<Option<Time>, String> {
        let nodes = self.nodes().list(&ListParams::default()).await.map_err(reason)?;
        if let Some(node) = nodes.iter().find(|node| node.name_any() == name) {
            self.mark_pods_unready(name).await?;
            return Ok(ready_condition(node).and_then(|ready| ready.last_heartbeat_time.clone()));
        }
        // A node that waited for the controller manager to give it a range would be NotReady when
        // that first looked, and so stay tainted until it looked again, five seconds later.
        let taken: Vec<_> = nodes.iter().filter_map(pod_range_of).collect();
        let mut shares = pod_range.subnets(NODE_PREFIX_LEN).into_iter().flatten();
        let share = shares.find(|&share| !taken.iter().any(|&other| overlap(share, other)));
        let labels: Map<_, _> =
            labels.iter().map(|label| (label.key.clone(), json!(label.value))).collect();
        let node = json!({
            "metadata": {"name": name, "labels": labels},
            "spec": {"taints": taints, "podCIDR": share},
        });
        let node = serde_json::from_value(node).map_err(|error| chain(&error))?;
        self.nodes().create(&PostParams::default(), &node).await.map(|_| None).map_err(reason)
    }

    /// They ended with the cluster, and `kubectl wait` must not take them for ready.
    async fn mark_pods_unready(&self, node: &str) -> Result<(), String> {
        let ready = json!({"type": "Ready", "status": "False", "reason": "ClusterRestarted"});
        let patch = Patch::Strategic(json!({"status": {"conditions": [ready]}}));
        let params = PatchParams::default();
        let running = format!("spec.nodeName={node},status.phase=Running");
        let pods = self.pods(&ListParams::default().fields(&running)).await?;
        // The node puts right any that this misses.
        join_all(pods.iter().map(|(api, pod)| api.patch_status(pod, &params, &patch))).await;
        Ok(())
    }

    /// The pod range of the node `name`, once it has made a report later than `stale`, and the
    /// scheduler would put a pod there. Under plugins the report is enough: they come afterwards.
    pub async fn ready_node(
        &self,
        name: &str,
        stale: Option<&Time>,
        network: NetworkKind,
    ) -> Result<Ipv4Net, String> {
        usable(self.nodes().get(name).await.map_err(reason)?, stale, network)
    }

    /// Deletes a Node whose processes have ended, and the pods that it can no longer release.
    pub async fn forget_node(&self, name: &str) -> Result<(), String> {
        let at_once = DeleteParams::default().grace_period(0);
        match self.nodes().delete(name, &at_once).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            deleted => drop(deleted.map_err(reason)?),
        }
        let pods = self.pods(&on_node(name)).await?;
        // The controller manager collects any that this misses, a minute later.
        join_all(pods.iter().map(|(api, pod)| api.delete(pod, &at_once))).await;
        Ok(())
    }

    async fn pods(&self, selection: &ListParams) -> Result<Vec<(kube::Api<Pod>, String)>, String> {
        let pods = kube::Api::<Pod>::all(self.client()).list_metadata(selection).await;
        let place = |namespace: String| kube::Api::namespaced(self.client(), &namespace);
        let pods = pods.map_err(reason)?.into_iter();
        Ok(pods.map(|pod| (place(pod.namespace().unwrap_or_default()), pod.name_any())).collect())
    }

    fn nodes(&self) -> kube::Api<Node> {
        kube::Api::all(self.client())
    }
}

/// Selects the pods of `node`.
pub fn on_node(node: &str) -> ListParams {
    ListParams::default().fields(&format!("spec.nodeName={node}"))
}

pub fn address_of(node: &Node) -> Option<Ipv4Addr> {
    let addresses = node.status.as_ref()?.addresses.iter().flatten();
    addresses.filter(|each| each.type_ == "InternalIP").find_map(|each| each.address.parse().ok())
}

pub fn pod_range_of(node: &Node) -> Option<Ipv4Net> {
    node.spec.as_ref()?.pod_cidr.as_ref()?.parse().ok()
}

pub fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

pub fn is_node_ready(node: &Node) -> bool {
    ready_condition(node).is_some_and(|ready| ready.status == "True")
}

fn usable(node: Node, stale: Option<&Time>, network: NetworkKind) -> Result<Ipv4Net, String> {
    let ready = ready_condition(&node).ok_or("it has no Ready condition")?;
    if stale.is_some() && ready.last_heartbeat_time.as_ref() == stale {
        return Err("it has not reported since the cluster stopped".into());
    }
    let range = pod_range_of(&node).ok_or_else(|| "it has no pod range".into());
    if network == NetworkKind::Cni {
        return range;
    }
    if ready.status != "True" {
        return Err(format!("it is not Ready: {}", ready.message.as_deref().unwrap_or_default()));
    }
    // Other taints are an administrator's choice, and no wait would lift them.
    let taints = node.spec.iter().flat_map(|spec| &spec.taints).flatten();
    if let Some(key) =
        taints.map(|taint| taint.key.as_str()).find(|key| PASSING_TAINTS.contains(key))
    {
        return Err(format!("it has the taint {key}"));
    }
    range
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_node_is_usable_when_ready_untainted_and_given_a_range() {
        let check = |ready: &str, spec: Value| {
            let conditions = json!([{"type": "Ready", "status": ready, "message": "starting"}]);
            let node = json!({"spec": spec, "status": {"conditions": conditions}});
            let outcome = usable(serde_json::from_value(node).unwrap(), None, NetworkKind::Builtin);
            outcome.map_or_else(|reason| reason, |range| range.to_string())
        };
        let taints = json!([{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]);
        assert_eq!(check("False", json!({})), "it is not Ready: starting");
        assert_eq!(
            check("True", json!({"taints": taints})),
            "it has the taint node.kubernetes.io/not-ready"
        );
        assert_eq!(check("True", json!({})), "it has no pod range");
        assert_eq!(check("True", json!({"podCIDR": "10.244.0.0/24"})), "10.244.0.0/24");
    }
}
