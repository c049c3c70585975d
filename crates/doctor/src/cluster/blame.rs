//! Links each case to the one that causes it, and settles the suspicions that a pod's own words
//! leave open.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;

use super::obstacles::Obstacle;
use super::pod::PodExt;
use super::trouble::{self, Trouble};
use super::{Case, Snapshot, Subject, nodes, scheduling, services};
use crate::catalogue::CATALOGUE;
use crate::{Certainty, Finding};

const AGENTS: [&str; 11] = [
    "antrea",
    "aws-node",
    "calico",
    "canal",
    "cilium",
    "flannel",
    "kube-router",
    "kuryr",
    "multus",
    "ovn",
    "weave",
];
/// kube-proxy, and the agents that can take its place.
const PROXIES: [&str; 6] = ["kube-proxy", "antrea", "calico", "cilium", "kube-router", "ovn"];

/// For each case, the case at the end of its chain of causes, which may be itself. The nodes'
/// cases come first.
pub fn roots(snapshot: &Snapshot, cases: &mut [Case<'_>]) -> Vec<usize> {
    let mut causes: Vec<usize> = (0..cases.len()).collect();
    let root = |causes: &[usize], mut at: usize| {
        while causes[at] != at {
            at = causes[at];
        }
        at
    };
    for at in 0..cases.len() {
        // Two pods may each wait for the other.
        match cause(snapshot, cases, &cases[at]).filter(|&cause| root(&causes, cause) != at) {
            Some(cause) => causes[at] = cause,
            None => settle(snapshot, &mut cases[at]),
        }
    }
    (0..cases.len()).map(|at| root(&causes, at)).collect()
}

fn cause(snapshot: &Snapshot, cases: &[Case<'_>], case: &Case<'_>) -> Option<usize> {
    let of_node = |name: &str| {
        (cases.iter().take_while(|case| case.pod().is_none()))
            .position(|it| matches!(it.subject, Subject::Node(node) if node.name_any() == name))
    };
    let stuck_on = |node: &str, is_it: &dyn Fn(&Pod, Code) -> bool| {
        cases.iter().position(|other| {
            let pod = other.pod().filter(|pod| pod.node() == Some(node));
            !std::ptr::eq(other, case) && pod.is_some_and(|pod| is_it(pod, other.finding.code))
        })
    };
    let code = case.finding.code;
    let pod = match case.subject {
        Subject::Pod(pod) => pod,
        Subject::Node(node) if nodes::lacks_network(node) => {
            return stuck_on(&node.name_any(), &|pod, _| is_agent(pod));
        }
        Subject::Node(_) => return None,
    };
    let Some(name) = pod.node() else {
        // The survey is dear, and of no use if every node is well.
        cases.first().filter(|first| first.pod().is_none())?;
        let (node, obstacles) = scheduling::survey(snapshot, pod).into_iter().next()?;
        let only_its_health = obstacles.iter().all(|it| matches!(it, Obstacle::Condition(_)));
        return of_node(&node.name_any()).filter(|_| only_its_health && !obstacles.is_empty());
    };
    let is_waiting = matches!(trouble::of(pod, snapshot.now), Some(Trouble::Waiting));
    let lacks_network = is_waiting && !pod.has_sandbox() && !pod.uses_host_network();
    if let (Some(at), Some(node)) = (of_node(name), snapshot.node(name)) {
        let is_spared = nodes::lacks_network(node) && !lacks_network;
        let is_unexplained = is_waiting && code == Code::Unknown && !is_spared;
        if nodes::is_silent(node) || is_unexplained || cases[at].finding.code == code {
            return Some(at);
        }
    }
    let needs_agent = code == Code::LeftoverCniConfig
        || (lacks_network && matches!(code, Code::Unknown | Code::CniPluginNotInBinDir));
    let needs_proxy = matches!(code, Code::ServiceProxyMissing | Code::ServiceAddressNotRouted);
    let on_the_node = stuck_on(name, &|other, its_code| {
        (needs_agent && is_agent(other))
            || (needs_proxy && is_called(other, &["kube-proxy"]))
            || (other.uses_host_network() && CATALOGUE.explains(its_code, code))
    });
    on_the_node.or_else(|| {
        let service = services::unserved(snapshot, pod).filter(|_| is_open(&case.finding))?;
        cases.iter().position(|other| other.pod().is_some_and(|it| services::selects(service, it)))
    })
}

/// Whether a better explanation would take its place.
fn is_open(finding: &Finding) -> bool {
    finding.certainty == Certainty::Suspected || finding.code == Code::ProbeFailing
}

fn is_called(pod: &Pod, names: &[&str]) -> bool {
    pod.uses_host_network() && names.iter().any(|name| pod.name_any().contains(name))
}

/// Whether the pod brings the node its network.
fn is_agent(pod: &Pod) -> bool {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let mut folders = volumes.filter_map(|volume| volume.host_path.as_ref());
    let is_per_node = pod.controller().is_none_or(|owner| owner.kind == "DaemonSet");
    (is_called(pod, &AGENTS) && is_per_node)
        || (pod.uses_host_network() && folders.any(|folder| folder.path.contains("/cni")))
}

fn settle(snapshot: &Snapshot, case: &mut Case<'_>) {
    let Some((pod, node)) = case.pod().and_then(|pod| Some((pod, pod.node()?))) else { return };
    let finding = &mut case.finding;
    if let Some(service) = services::unserved(snapshot, pod).filter(|_| is_open(finding)) {
        *finding = Finding { evidence: finding.evidence.clone(), ..no_endpoints(service) };
    }
    let api = snapshot.services.iter().find(|it| it.name_any() == "kubernetes");
    if let Some(address) = api.and_then(|api| services::ready_addresses(snapshot, api)?.pop()) {
        finding.fix = finding.fix.replace("API-SERVER-ADDRESS", address);
    }
    if !snapshot.has_every_pod || finding.certainty == Certainty::Confirmed {
        return;
    }
    let none_there = |is_it: fn(&Pod) -> bool| !snapshot.pods_on(node).any(is_it);
    match finding.code {
        Code::LeftoverCniConfig if none_there(is_agent) => {
            finding.confirm(format!("no pod on {node} is a network's agent"));
        }
        Code::ServiceProxyMissing if none_there(|pod| is_called(pod, &PROXIES)) => {
            let evidence = format!("no pod on {node} is kube-proxy, or an agent that replaces it");
            // Elsewhere it may be a process of the host, as it is in k3s.
            let would_be_a_pod = |pod| is_called(pod, &["kube-proxy", "kube-apiserver"]);
            match snapshot.pods.iter().any(would_be_a_pod) {
                true => finding.confirm(evidence),
                false => finding.evidence.push(evidence),
            }
        }
        Code::IpamLeakedLeases => count_leases(snapshot, node, finding),
        _ => {}
    }
}

fn no_endpoints(service: &Service) -> Finding {
    let (namespace, name) = (service.namespace().unwrap_or_default(), service.name_any());
    let selector = service.spec.iter().flat_map(|spec| spec.selector.iter().flatten());
    let selector: Vec<_> = selector.map(|(key, value)| format!("{key}={value}")).collect();
    let summary =
        format!("the Service {namespace}/{name}, which a pod cannot reach, has no ready endpoint");
    let fix = match selector.join(",").as_str() {
        "" => "give it a selector or an EndpointSlice".into(),
        labels => format!("start pods with the labels {labels}, or correct its selector"),
    };
    Finding::confirmed(Fault::new(Code::ServiceHasNoEndpoints, summary).fix(fix))
}

/// Tells a leak from a range that is really full.
fn count_leases(snapshot: &Snapshot, node: &str, finding: &mut Finding) {
    let bounds = |word: &str| {
        let (first, last) = word.split_once('-')?;
        Some((first.parse::<Ipv4Addr>().ok()?, last.parse::<Ipv4Addr>().ok()?))
    };
    let Some((first, last)) = finding.summary.split(' ').find_map(bounds) else { return };
    let addresses =
        snapshot.pods_on(node).filter_map(|pod| pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok());
    let held = addresses.filter(|address: &Ipv4Addr| (first..=last).contains(address)).count();
    // The gateway takes one.
    let size = last.to_bits().saturating_sub(first.to_bits()) as usize;
    let evidence = format!("the pods on {node} hold {held} of its {size} addresses");
    if held >= size {
        finding.code = Code::AddressRangeFull;
        finding.summary = format!("the pod range {first}-{last} is full");
        finding.fix =
            "give the node a wider range, or lower the kubelet's `maxPods` to fit it".into();
    }
    // Pods that are just starting or ending hold a few that their status does not show.
    let is_leak = held * 10 < size * 9;
    if is_leak {
        finding.summary = format!("the pod range {first}-{last} is used up by leaked leases");
        finding.fix = format!("run `berth doctor --host` on {node}, which lists those to remove");
    }
    match held >= size || is_leak {
        true => finding.confirm(evidence),
        false => finding.evidence.push(evidence),
    }
}
