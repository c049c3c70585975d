//! What is wrong with a node, by its conditions.

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::ResourceExt;

use super::own;
use crate::{Finding, log};

/// Conditions that are bad when they are true.
const AILMENTS: [&str; 4] = ["NetworkUnavailable", "DiskPressure", "MemoryPressure", "PIDPressure"];

/// The condition that keeps the node from taking pods.
pub fn complaint(node: &Node) -> Option<&NodeCondition> {
    let all = node.status.as_ref()?.conditions.as_ref()?;
    let unready = all.iter().find(|it| it.type_ == "Ready" && it.status != "True");
    unready.or_else(|| all.iter().find(|it| AILMENTS.contains(&&*it.type_) && it.status == "True"))
}

pub fn is_silent(node: &Node) -> bool {
    complaint(node).is_some_and(|condition| condition.status == "Unknown")
}

pub fn lacks_network(node: &Node) -> bool {
    complaint(node).is_some_and(|condition| {
        let said = format!("{:?} {:?}", condition.reason, condition.message).to_lowercase();
        condition.type_ == "NetworkUnavailable" || said.contains("network") || said.contains("cni")
    })
}

pub fn diagnose(node: &Node) -> Option<Finding> {
    let NodeCondition { type_, status, reason, message, .. } = complaint(node)?;
    let [reason, message] = [reason, message].map(|text| text.as_deref().unwrap_or_default());
    let said = format!("{type_}={status} {reason}: {message}");
    if let Some(finding) = own::read(reason, message).or_else(|| log::known_fault(&said)) {
        return Some(finding);
    }
    let name = node.name_any();
    let on_host = format!("run `berth doctor --host` on {name}");
    let (summary, fix) = match type_.as_str() {
        _ if is_silent(node) => (
            "a node has stopped reporting",
            format!("see that {name} is up, and that its kubelet runs and reaches the API server"),
        ),
        _ if lacks_network(node) => (
            "a node has no pod network",
            format!("install a network add-on; if there is one, {on_host}"),
        ),
        "MemoryPressure" => {
            ("a node is short of memory", format!("move pods off {name}, or limit their memory"))
        }
        "PIDPressure" => (
            "a node is short of process ids",
            format!("find what forks on {name}, and set `podPidsLimit`"),
        ),
        _ => ("a node is not Ready", on_host),
    };
    Some(Finding::confirmed(Fault::new(Code::NodeUnavailable, summary).evidence(said).fix(fix)))
}
