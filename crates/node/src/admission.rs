//! Whether a pod fits this node, when it arrives and when it asks for more. Pure.
//!
//! The scheduler has usually decided this already, but a pod can name its node, and two schedulers
//! can race for the last room.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_manifest::placement::{collide, required_nodes, selects, tolerates};
use k8s_openapi::api::core::v1::{Container, ContainerPort, Node, Taint};

use crate::pod::support::Unsupported;
use crate::pod::{Desired, PendingResize, Verdict};
use crate::pressure::{Pressure, Pressures};
use crate::resources::{self, Qos};
use crate::share::Share;

/// What the cluster says of this node. Others may label it, taint it and give it resources.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    pub name: String,
    pub uid: String,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
    allocatable: BTreeMap<String, i64>,
}

impl Offer {
    pub fn of(node: &Node) -> Self {
        let allocatable = node.status.iter().flat_map(|status| status.allocatable.iter().flatten());
        Self {
            name: node.metadata.name.clone().unwrap_or_default(),
            uid: node.metadata.uid.clone().unwrap_or_default(),
            labels: node.metadata.labels.clone().unwrap_or_default(),
            taints: node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default(),
            allocatable: allocatable
                .map(|(name, amount)| (name.clone(), resources::amount(name, amount)))
                .collect(),
        }
    }

    /// The node's own word on what there is counts, and not the Node's, which may be stale or edited.
    pub fn with_room(&self, room: Share) -> Self {
        let mut offer = self.clone();
        offer.allocatable.extend(room.amounts().map(|(name, amount)| (name.into(), amount)));
        offer
    }
}

/// Why a pod is turned down, under the kubelet's reason for it.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: String,
    pub message: String,
}

fn refusal(reason: impl Into<String>, why: impl std::fmt::Display) -> Refusal {
    Refusal { reason: reason.into(), message: format!("Pod was rejected: {why}") }
}

/// `others` are the tenant's pods that hold their share of the node.
pub fn refuse(pod: &Desired, others: &[Arc<Desired>], offer: &Offer) -> Option<Refusal> {
    if let Some(Shortage { resource, why, .. }) = shortage(pod, others, offer) {
        return Some(refusal(format!("OutOf{resource}"), why));
    }
    if !is_selected(pod, offer) {
        return Some(refusal(
            "NodeAffinity",
            "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector",
        ));
    }
    let taken = host_ports(pod).find_map(|port| {
        let holder =
            others.iter().find(|other| host_ports(other).any(|held| collide(port, held)))?;
        Some(format!(
            "the pod {}/{} has the port {}",
            holder.namespace(),
            holder.name(),
            port.host_port?
        ))
    });
    if let Some(taken) = taken {
        return Some(refusal(
            "NodePorts",
            format!(
                "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports: {taken}. \
                 Fix: choose another hostPort, or remove nodeName so that the scheduler waits for this one"
            ),
        ));
    }
    let tolerations = pod.spec().tolerations.as_deref().unwrap_or_default();
    let mut evicting =
        offer.taints.iter().filter(|taint| taint.effect == "NoExecute" && !pod.is_static());
    let taint = evicting
        .find(|taint| !tolerations.iter().any(|toleration| tolerates(toleration, taint)))?;
    Some(refusal(
        "TaintToleration",
        format!(
            "Predicate TaintToleration failed: the pod does not tolerate {}:NoExecute",
            taint.key
        ),
    ))
}

/// A resource that `container` asks for and the node does not offer, such as a device plugin's.
pub fn unoffered(container: &Container, offer: Option<&Offer>) -> Option<Unsupported> {
    let limits = container.resources.as_ref()?.limits.as_ref()?;
    let is_offered = |name: &str| offer.is_some_and(|offer| offer.allocatable.contains_key(name));
    let (name, _) = limits.iter().find(|(name, amount)| {
        resources::is_extended(name) && resources::amount(name, amount) > 0 && !is_offered(name)
    })?;
    let reason = "the node does not offer that resource, and berth runs no device plugins";
    Some(Unsupported { field: format!("resources.limits[{name:?}]"), reason })
}

/// A node under pressure takes only critical pods. One that is short of nothing but memory also
/// takes those that say what they need, and those that tolerate the shortage.
pub fn refuse_under(pressures: &Pressures, pod: &Desired) -> Option<Refusal> {
    let taint = Taint {
        key: "node.kubernetes.io/memory-pressure".into(),
        effect: "NoSchedule".into(),
        ..Taint::default()
    };
    let bears = |&pressure: &Pressure| {
        pressure == Pressure::Memory
            && (Qos::of(pod) != Qos::BestEffort
                || pod.spec().tolerations.iter().flatten().any(|each| tolerates(each, &taint)))
    };
    (!pod.is_critical() && !pressures.iter().all(bears)).then(|| {
        let names: Vec<_> = pressures.iter().map(|pressure| pressure.condition()).collect();
        refusal(Verdict::EVICTED, format!("The node had condition: [{}]. ", names.join(" ")))
    })
}

/// Gives `pod` the resources that it now asks for if they fit, and else leaves it those of `held`.
pub fn allocate(
    mut pod: Desired,
    held: &Desired,
    others: &[Arc<Desired>],
    offer: &Offer,
) -> Desired {
    let Some(Shortage { why, hopeless, .. }) =
        fixed_size(&pod, held).or_else(|| shortage(&pod, others, offer))
    else {
        return pod;
    };
    let asked = pod.members.iter().map(|member| member.spec.resources.clone()).collect();
    for member in &mut pod.members {
        member.spec.resources =
            held.member(member.name()).and_then(|held| held.spec.resources.clone());
    }
    let reason = if hopeless { "Infeasible" } else { "Deferred" };
    Desired { pending_resize: Some(PendingResize { reason, message: why, asked }), ..pod }
}

struct Shortage {
    resource: String,
    why: String,
    /// It would not fit an empty node either.
    hopeless: bool,
}

/// A guest learns of its CPUs and memory only as it boots.
fn fixed_size(pod: &Desired, held: &Desired) -> Option<Shortage> {
    let (new, old) =
        (&pod.members.first().filter(|_| pod.is_vm())?.spec, &held.members.first()?.spec);
    let is_fixed = |resource: &&str| {
        let amounts = |of: &Container| {
            let all = of.resources.as_ref();
            (resources::request(all, resource), resources::limit(all, resource))
        };
        let mut policies = new.resize_policy.iter().flatten();
        amounts(new) != amounts(old)
            && !policies
                .any(|it| it.resource_name == *resource && it.restart_policy == "RestartContainer")
    };
    let resource = ["cpu", "memory"].into_iter().find(is_fixed)?;
    let why = format!("A VM's {resource} changes only with the resizePolicy RestartContainer");
    Some(Shortage { resource: resource.into(), why, hopeless: true })
}

fn shortage(pod: &Desired, others: &[Arc<Desired>], offer: &Offer) -> Option<Shortage> {
    let requests = pod
        .members
        .iter()
        .flat_map(|member| &member.spec.resources)
        .flat_map(|each| each.requests.iter().flatten());
    let usual = ["pods", "cpu", "memory"];
    let more: BTreeSet<&str> =
        requests.map(|(name, _)| name.as_str()).filter(|name| !usual.contains(name)).collect();
    usual.into_iter().chain(more).find_map(|resource| {
        let share = |pod: &Desired| if resource == "pods" { 1 } else { resources::pod_request(pod, resource) };
        // One that the node has never heard of holds the container instead: see `unoffered`.
        let (requested, capacity) = (share(pod), *offer.allocatable.get(resource)?);
        let used = match requested {
            0 => return None,
            _ => others.iter().fold(0_i64, |used, other| used.saturating_add(share(other))),
        };
        let hopeless = requested > capacity;
        (requested > capacity - used).then(|| Shortage {
            why: format!("Node didn't have enough resource: {resource}, requested: {requested}, used: {used}, capacity: {capacity}"),
            resource: resource.into(),
            hopeless,
        })
    })
}

fn is_selected(pod: &Desired, offer: &Offer) -> bool {
    let mut labels = pod.spec().node_selector.iter().flatten();
    labels.all(|(key, value)| offer.labels.get(key) == Some(value))
        && required_nodes(pod.spec()).is_none_or(|nodes| selects(nodes, &offer.name, &offer.labels))
}

fn host_ports(pod: &Desired) -> impl Iterator<Item = &ContainerPort> {
    let ports = pod.members.iter().flat_map(|member| member.spec.ports.iter().flatten());
    ports.filter(|port| port.host_port.is_some_and(|port| port != 0))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pod::tests::pod;

    fn offer() -> Offer {
        let node = json!({
            "metadata": {"name": "n1", "labels": {"zone": "a", "cores": "8"}},
            "spec": {"taints": [{"key": "slow", "effect": "NoSchedule"}]},
            "status": {"allocatable": {"cpu": "2", "memory": "1Gi", "pods": "3", "example.test/key": "1"}},
        });
        Offer::of(&serde_json::from_value(node).unwrap())
    }

    fn asking(requests: Value) -> Value {
        json!({"containers": [{"name": "app", "resources": {"requests": requests}}]})
    }

    #[track_caller]
    fn check(spec: Value, others: &[Value], expected: Option<&str>) {
        let others: Vec<_> = others.iter().map(|spec| pod(spec.clone()).into()).collect();
        assert_eq!(
            refuse(&pod(spec), &others, &offer()).map(|refusal| refusal.reason).as_deref(),
            expected
        );
    }

    #[test]
    fn counts_what_the_others_hold() {
        let half = asking(json!({"cpu": "1", "example.test/key": "1"}));
        check(asking(json!({"cpu": "1"})), std::slice::from_ref(&half), None);
        check(asking(json!({"cpu": "1001m"})), std::slice::from_ref(&half), Some("OutOfcpu"));
        check(asking(json!({"example.test/key": "1"})), &[half], Some("OutOfexample.test/key"));
        check(asking(json!({"memory": "2Gi"})), &[], Some("OutOfmemory"));
        check(json!({}), &[json!({}), json!({}), json!({})], Some("OutOfpods"));
    }

    #[test]
    fn a_device_plugins_resource_is_named() {
        let field = |name: &str| {
            let container =
                json!({"name": "app", "resources": {"limits": {"cpu": "1", name: "1"}}});
            unoffered(&serde_json::from_value(container).unwrap(), Some(&offer()))
                .map(|found| found.field)
        };
        assert_eq!(field("example.test/key"), None);
        assert_eq!(field("example.test/gpu").unwrap(), r#"resources.limits["example.test/gpu"]"#);
    }

    #[test]
    fn an_init_container_counts_beside_earlier_sidecars_only() {
        let cpu = |name: &str, cpu: &str, policy: Option<&str>| json!({"name": name, "restartPolicy": policy, "resources": {"requests": {"cpu": cpu}}});
        let (init, sidecar) = (cpu("init", "1500m", None), cpu("proxy", "1", Some("Always")));
        check(json!({"initContainers": [init, sidecar]}), &[], None);
        check(json!({"initContainers": [sidecar, init]}), &[], Some("OutOfcpu"));
    }

    #[test]
    fn honours_selectors_and_ports() {
        let requiring = |term: Value| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}});
        check(json!({"nodeSelector": {"zone": "b"}}), &[], Some("NodeAffinity"));
        check(
            requiring(
                json!({"matchExpressions": [{"key": "cores", "operator": "Gt", "values": ["4"]}]}),
            ),
            &[],
            None,
        );
        check(
            requiring(
                json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n2"]}]}),
            ),
            &[],
            Some("NodeAffinity"),
        );
        check(requiring(json!({})), &[], Some("NodeAffinity"));

        let port = |protocol: &str| json!({"containers": [{"name": "app", "ports": [{"containerPort": 53, "hostPort": 53, "protocol": protocol}]}]});
        check(port("TCP"), &[port("UDP")], None);
        check(port("TCP"), &[port("TCP")], Some("NodePorts"));
    }

    #[test]
    fn a_resize_that_does_not_fit_keeps_what_the_pod_has() {
        let (held, other) =
            (pod(asking(json!({"cpu": "500m"}))), [pod(asking(json!({"cpu": "1"}))).into()]);
        let resize = |cpu: &str| {
            let resized = allocate(pod(asking(json!({"cpu": cpu}))), &held, &other, &offer());
            (
                resources::pod_request(&resized, "cpu"),
                resized.pending_resize.map(|pending| pending.reason),
            )
        };
        assert_eq!(resize("1"), (1000, None));
        assert_eq!(resize("1500m"), (500, Some("Deferred")));
        assert_eq!(resize("3"), (500, Some("Infeasible")));
    }
}
