//! What a virtual node says of itself.

use std::collections::BTreeMap;

use berth_fault::Fault;
use berth_manifest::placement::PROVIDER_LABEL;
use berth_node::elsewhere::{self, KUBELET_VERSION, condition};
use k8s_openapi::api::core::v1::NodeCondition;
use serde_json::{Value, json};

use super::Keeper;
use crate::{Fleet, Provider, TAINT};

impl<P: Provider> Keeper<P> {
    pub fn labels(&self) -> BTreeMap<&str, &str> {
        let mut labels = BTreeMap::from([
            ("kubernetes.io/hostname", self.name.as_str()),
            ("kubernetes.io/os", "linux"),
            ("kubernetes.io/arch", elsewhere::architecture()),
            ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
            // Many charts keep their DaemonSets off the nodes that have this.
            ("type", "virtual-kubelet"),
        ]);
        let given = &self.fleet.nodes[&self.name].labels;
        labels.extend(given.iter().map(|label| (&*label.key, &*label.value)));
        labels.insert(PROVIDER_LABEL, P::NAME);
        labels
    }

    pub fn taints(&self) -> Vec<Value> {
        let own = json!({"key": TAINT, "value": P::TAINT_VALUE, "effect": "NoSchedule"});
        self.fleet.taints.iter().map(|taint| json!(taint)).chain([own]).collect()
    }

    pub fn status(&self, conditions: Vec<NodeCondition>) -> Value {
        let Fleet { room, kubelet, .. } = &*self.fleet;
        json!({
            "capacity": BTreeMap::from_iter(room.capacity.quantities()),
            "allocatable": BTreeMap::from_iter(room.allocatable(&self.name).quantities()),
            "conditions": conditions,
            "addresses": [{"type": "InternalIP", "address": kubelet.ip()}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port()}},
            "nodeInfo": {
                "architecture": self.labels()["kubernetes.io/arch"],
                "operatingSystem": "linux",
                "osImage": P::NAME,
                "kubeletVersion": format!("{KUBELET_VERSION}.{}", P::NAME),
                "containerRuntimeVersion": format!("{}://{}", P::NAME, env!("CARGO_PKG_VERSION")),
            },
        })
    }
}

/// A node whose provider is away stays Ready, since NotReady would evict pods that run well.
/// `NetworkUnavailable` only keeps new ones off.
pub fn conditions(shown: &[NodeCondition], trouble: Option<Fault>) -> Vec<NodeCondition> {
    let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"];
    let (reason, message) = match &trouble {
        Some(fault) => (fault.code.reason(), fault.to_string()),
        None => ("ProviderAvailable", "the provider answers".into()),
    };
    let others = [
        condition(shown, "NetworkUnavailable", trouble.is_some(), reason, &message),
        condition(shown, "Ready", true, "KubeletReady", "berth is posting ready status"),
    ];
    let calm = |kind| condition(shown, kind, false, "VirtualNode", "the pods run elsewhere");
    pressures.map(calm).into_iter().chain(others).collect()
}
