//! The scheduler's rules for where a pod may run, which a node's admission and the doctor share.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    ContainerPort, Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, Taint,
    Toleration,
};

type Labels = BTreeMap<String, String>;

/// The label of a virtual node that names its provider.
pub const PROVIDER_LABEL: &str = "berth/provider";

/// Whether the node's pods run elsewhere, so that it has no part in the pod network or in tenants.
pub fn is_virtual(node: &Node) -> bool {
    node.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(PROVIDER_LABEL))
}

/// The nodes that the pod's affinity insists on.
pub fn required_nodes(spec: &PodSpec) -> Option<&NodeSelector> {
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    affinity.required_during_scheduling_ignored_during_execution.as_ref()
}

/// Whether `selector` selects the node of that name and those labels. An empty term selects none.
pub fn selects(selector: &NodeSelector, name: &str, labels: &Labels) -> bool {
    let satisfies = |term: &NodeSelectorTerm| {
        let by_label = term.match_expressions.iter().flatten();
        let by_label = by_label.map(|each| meets(each, labels.get(&each.key).map(String::as_str)));
        // `metadata.name` is the only field that a term may name.
        let by_name = term.match_fields.iter().flatten().map(|each| meets(each, Some(name)));
        by_label.chain(by_name).reduce(|all, one| all && one) == Some(true)
    };
    selector.node_selector_terms.iter().any(satisfies)
}

fn meets(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let listed = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| listed.iter().any(|each| each == value));
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(listed.first().map(String::as_str)));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |own: &Option<String>, theirs: &str| {
        own.as_deref().is_none_or(|own| own.is_empty() || own == theirs)
    };
    let same_value = toleration.value.as_deref().unwrap_or_default()
        == taint.value.as_deref().unwrap_or_default();
    covers(&toleration.effect, &taint.effect)
        && covers(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists") || same_value)
}

/// Whether two host ports cannot both be had on one node.
pub fn collide(a: &ContainerPort, b: &ContainerPort) -> bool {
    let everywhere =
        |port: &ContainerPort| matches!(port.host_ip.as_deref(), None | Some("" | "0.0.0.0"));
    (a.host_port, &a.protocol) == (b.host_port, &b.protocol)
        && (everywhere(a) || everywhere(b) || a.host_ip == b.host_ip)
}
