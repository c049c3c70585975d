//! What keeps one pod off one node, by the scheduler's rules.

use std::collections::BTreeMap;
use std::fmt;

use berth_manifest::placement::{collide, required_nodes, selects, tolerates};
use berth_manifest::quantity;
use k8s_openapi::api::core::v1::{
    Container, ContainerPort, Node, NodeSelectorRequirement, Pod, PodSpec, Taint,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use super::pod::PodExt;

const CORDON: &str = "node.kubernetes.io/unschedulable";

#[derive(Clone, PartialEq)]
pub enum Obstacle {
    Cordon,
    /// A taint that stands for a condition of the node. Tolerating it would be no cure.
    Condition(String),
    Taint(Taint),
    Label {
        key: String,
        value: String,
    },
    Affinity(String),
    /// In thousandths.
    Shortage {
        resource: String,
        wanted: i64,
        free: i64,
        total: i64,
    },
    Port {
        number: i32,
        holder: String,
    },
}

/// `others` are the pods on the node.
pub fn between(pod: &Pod, node: &Node, others: &[&Pod]) -> Vec<Obstacle> {
    let Some(spec) = &pod.spec else { return Vec::new() };
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    let taints = taints.filter(|taint| {
        taint.effect != "PreferNoSchedule"
            && !spec.tolerations.iter().flatten().any(|each| tolerates(each, taint))
    });
    let mut found: Vec<_> = taints
        .map(|taint| match taint.key.strip_prefix("node.kubernetes.io/") {
            _ if taint.key == CORDON => Obstacle::Cordon,
            Some(condition) => Obstacle::Condition(condition.into()),
            None => Obstacle::Taint(taint.clone()),
        })
        .collect();
    found.dedup();
    for (key, value) in spec.node_selector.iter().flatten() {
        if node.labels().get(key) != Some(value) {
            found.push(Obstacle::Label { key: key.clone(), value: value.clone() });
        }
    }
    found.extend(affinity(spec, node));
    found.extend(shortages(pod, node, others));
    found.extend(host_ports(pod).filter_map(|port| {
        let holder = others.iter().find(|other| host_ports(other).any(|it| collide(port, it)))?;
        Some(Obstacle::Port { number: port.host_port?, holder: holder.label() })
    }));
    found
}

fn affinity(spec: &PodSpec, node: &Node) -> Option<Obstacle> {
    let required =
        required_nodes(spec).filter(|it| !selects(it, &node.name_any(), node.labels()))?;
    let rule = |rule: &NodeSelectorRequirement| {
        let values = rule.values.as_ref().map(|values| format!(" [{}]", values.join(", ")));
        format!("{} {}{}", rule.key, rule.operator, values.unwrap_or_default())
    };
    let terms = required.node_selector_terms.iter().map(|term| {
        let rules = [&term.match_expressions, &term.match_fields].into_iter().flatten().flatten();
        rules.map(rule).collect::<Vec<_>>().join(" and ")
    });
    Some(Obstacle::Affinity(terms.collect::<Vec<_>>().join(", or ")))
}

fn shortages(pod: &Pod, node: &Node, others: &[&Pod]) -> Vec<Obstacle> {
    let allocatable = node.status.as_ref().and_then(|status| status.allocatable.as_ref());
    let named = pod.containers().flat_map(requests).flat_map(BTreeMap::keys).map(String::as_str);
    let mut resources: Vec<_> = named.chain(["cpu", "memory", "pods"]).collect();
    resources.sort_unstable();
    resources.dedup();
    let shortage = |resource: &str| {
        let (wanted, total) = (request(pod, resource), amount(allocatable, resource));
        let used = others.iter().map(|other| request(other, resource));
        let free = used.fold(total, i64::saturating_sub).max(0);
        (wanted > free).then(|| Obstacle::Shortage {
            resource: resource.into(),
            wanted,
            free,
            total,
        })
    };
    resources.into_iter().filter_map(shortage).collect()
}

fn requests(container: &Container) -> Option<&BTreeMap<String, Quantity>> {
    container.resources.as_ref()?.requests.as_ref()
}

fn amount(list: Option<&BTreeMap<String, Quantity>>, resource: &str) -> i64 {
    let quantity = list.and_then(|list| quantity::parse(&list.get(resource)?.0).ok());
    quantity.map_or(0, quantity::Amount::millis)
}

/// Init containers run one at a time, each beside the sidecars that come before it.
fn request(pod: &Pod, resource: &str) -> i64 {
    let Some(spec) = pod.spec.as_ref().filter(|_| resource != "pods") else { return 1000 };
    let inits = spec.init_containers.iter().flatten().map(|it| (it, it.restart_policy.is_some()));
    let (mut lasting, mut peak) = (0_i64, 0);
    for (container, lasts) in inits.chain(spec.containers.iter().map(|it| (it, true))) {
        let with_it = lasting.saturating_add(amount(requests(container), resource));
        peak = peak.max(with_it);
        lasting = if lasts { with_it } else { lasting };
    }
    let own = amount(spec.resources.as_ref().and_then(|all| all.requests.as_ref()), resource);
    peak.max(own).saturating_add(amount(spec.overhead.as_ref(), resource))
}

fn host_ports(pod: &Pod) -> impl Iterator<Item = &ContainerPort> {
    let ports = pod.containers().flat_map(|container| container.ports.iter().flatten());
    ports.filter(|port| port.host_port.is_some_and(|port| port != 0))
}

/// Thousandths of `resource`, as a manifest would have them. It rounds down.
fn shown(resource: &str, thousandths: i64) -> String {
    let is_bytes = ["memory", "storage", "hugepages"].iter().any(|it| resource.contains(it));
    match (thousandths / 1000, thousandths % 1000) {
        (bytes @ 1.., _) if is_bytes && bytes % (1 << 30) == 0 => format!("{}Gi", bytes >> 30),
        (bytes, _) if is_bytes && bytes >= 1 << 20 => format!("{}Mi", bytes >> 20),
        (units, 0) => units.to_string(),
        _ => format!("{thousandths}m"),
    }
}

impl Obstacle {
    /// How unlikely it is that the pod was meant for a node with this obstacle.
    pub fn weight(&self) -> u32 {
        match self {
            Self::Label { .. } | Self::Affinity(_) | Self::Shortage { total: 0, .. } => 8,
            Self::Taint(taint) if taint.key.starts_with("node-role.kubernetes.io/") => 4,
            Self::Taint(_) => 3,
            Self::Shortage { wanted, total, .. } if wanted > total => 2,
            _ => 1,
        }
    }

    pub fn fix(&self, node: &str) -> String {
        match self {
            Self::Cordon => format!("run `kubectl uncordon {node}`"),
            Self::Condition(_) => {
                format!("repair the node: `kubectl describe node {node}` says why")
            }
            Self::Taint(Taint { key, value, effect, .. }) => {
                let test = match value.as_deref() {
                    None | Some("") => "operator: Exists".into(),
                    Some(value) => format!("operator: Equal, value: {value:?}"),
                };
                format!(
                    "give the pod `tolerations: [{{key: {key:?}, {test}, effect: {effect}}}]`, or \
                     run `kubectl taint node {node} {key}:{effect}-`"
                )
            }
            Self::Label { key, value } => format!(
                "correct the pod's nodeSelector, or run `kubectl label --overwrite node {node} {key}={value}`"
            ),
            Self::Affinity(_) => "correct the pod's node affinity, or label a node to match".into(),
            Self::Shortage { resource, .. } if resource == "pods" => {
                "add a node, or raise the kubelet's `maxPods`".into()
            }
            Self::Shortage { resource, total: 0, .. } => {
                format!(
                    "install what offers {resource}, such as its device plugin, or ask for none"
                )
            }
            Self::Shortage { resource, free: 0, .. } => {
                format!("free some {resource}, or add a node")
            }
            Self::Shortage { resource, free, .. } => format!(
                "lower the pod's request for {resource} to {} or less, or add a node with room",
                shown(resource, *free)
            ),
            Self::Port { holder, .. } => {
                format!("change the host port, or remove the pod {holder}")
            }
        }
    }
}

/// Completes the sentence "the node ...".
impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cordon => f.write_str("is cordoned"),
            Self::Condition(condition) => write!(f, "is marked {condition}"),
            Self::Taint(Taint { key, value, effect, .. }) => {
                let value = value.as_ref().filter(|it| !it.is_empty()).map(|it| format!("={it}"));
                write!(f, "has the taint {key}{}:{effect}", value.unwrap_or_default())
            }
            Self::Label { key, value } => write!(f, "lacks the label {key}={value}"),
            Self::Affinity(rule) => write!(f, "does not match {rule}"),
            Self::Shortage { resource, total: 0, .. } => write!(f, "offers no {resource}"),
            Self::Shortage { resource, total, .. } if resource == "pods" => {
                write!(f, "has all of the {} pods that it allows", shown(resource, *total))
            }
            Self::Shortage { resource, wanted, free, total } => {
                let [wanted, free, total] = [wanted, free, total].map(|it| shown(resource, *it));
                write!(
                    f,
                    "has {free} of its {total} {resource} free, and the pod asks for {wanted}"
                )
            }
            Self::Port { number, holder } => {
                write!(f, "has given the host port {number} to {holder}")
            }
        }
    }
}
