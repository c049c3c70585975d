//! Under plugins, NetworkPolicy is theirs to enforce. Many do not, and then the node says so.
//!
//! berth's own rules would hold for only some plugins, and none stops a pod from forging its
//! address. A policy that half works is worse than one that is known not to.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_cni::Config;
use berth_fault::{Code, Fault};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use kube::core::SelectorExt;

use super::Cni;
use crate::network::policy::Spec;
use crate::source::Event;
use crate::tenant::Tenant;

const ENFORCERS: [&str; 6] =
    ["antrea", "calico", "cilium-cni", "kube-ovn", "ovn-k8s-cni-overlay", "weave-net"];

/// An event is forgotten after an hour.
const REMINDER: Duration = Duration::from_secs(1800);

/// Tells each pod that such a policy selects, and the Node.
pub async fn warn(tenant: &Tenant, cni: &Cni) {
    let view = tenant.source.view();
    let (policies, mut live) = (view.policies.follow(), cni.live.subscribe());
    let mut reminder = tokio::time::interval(REMINDER);
    let mut told = BTreeSet::new();
    loop {
        tokio::select! {
            () = policies.changed() => drop(policies.take()),
            _ = live.changed() => {}
            _ = reminder.tick() => told.clear(),
        }
        let mut selected = BTreeSet::new();
        for (key, entry) in tenant.node.pods.of(&tenant.name) {
            let attachment = cni.live.borrow().get(&key.uid).cloned();
            let config = attachment.as_ref().and_then(|attachment| attachment.config.as_ref());
            let Some(config) = config.filter(|config| !enforces(config)) else { continue };
            let desired = entry.desired.borrow().clone();
            for policy in view.policies.in_namespace(&key.namespace) {
                if !Spec::of(&key.namespace, &policy).selects.matches(desired.pod.labels()) {
                    continue;
                }
                for pod in [Some(key.clone()), None] {
                    let subject = (policy.uid(), pod.clone());
                    if selected.insert(subject.clone()) && !told.contains(&subject) {
                        let event = Event::fault(&unenforced(&policy, config));
                        match pod {
                            Some(pod) => tenant.source.announce(&pod, event),
                            None => tenant.source.announce_node(event),
                        }
                    }
                }
            }
        }
        told = selected;
    }
}

fn enforces(config: &Config) -> bool {
    config.plugins.iter().any(|plugin| ENFORCERS.contains(&plugin.kind.as_str()))
}

fn unenforced(policy: &NetworkPolicy, config: &Config) -> Fault {
    let (namespace, name) = (policy.namespace().unwrap_or_default(), policy.name_any());
    let summary = format!("the NetworkPolicy {namespace}/{name} may have no effect");
    let chain = config.chain();
    Fault::new(Code::NetworkPolicyNotEnforced, summary)
        .evidence("with --network cni, berth leaves policies to the network")
        .evidence(format!("none of its plugins ({chain}) is known to enforce them"))
        .fix("unless a separate agent enforces them, use Calico, Cilium or --network builtin")
}
