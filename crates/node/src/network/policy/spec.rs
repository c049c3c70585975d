//! What a NetworkPolicy means, with its defaults filled in.
//!
//! The source has validated it. Should a part be malformed all the same, that part allows nothing.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;

use berth_network::Ipv4Net;
use berth_network::policy::{Blocks, Direction, Protocol};
use k8s_openapi::api::networking::v1::{
    IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::Selector;

use crate::network::services::protocol;

pub struct Spec {
    /// Among the pods of its namespace.
    pub selects: Selector,
    /// For each direction in which it isolates them.
    pub grants: BTreeMap<Direction, Vec<Grant>>,
}

/// One entry of `ingress` or `egress`: any of the peers, on any of the ports.
pub struct Grant {
    pub peers: Vec<Party>,
    pub ports: Vec<Port>,
}

pub enum Party {
    Anyone,
    Blocks(Blocks),
    Pods(Pods),
}

#[derive(Clone)]
pub struct Pods {
    pub namespaces: Namespaces,
    pub labels: Selector,
}

#[derive(Clone)]
pub enum Namespaces {
    Named(String),
    Labelled(Selector),
}

pub enum Port {
    Any,
    Range(Protocol, RangeInclusive<u16>),
    Named(PortName),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortName {
    pub protocol: Protocol,
    pub name: String,
}

impl Spec {
    pub fn of(namespace: &str, policy: &NetworkPolicy) -> Self {
        let spec = policy.spec.clone().unwrap_or_default();
        let grant = |peers, ports| Grant::new(namespace, peers, ports);
        let ingress: Vec<_> =
            spec.ingress.into_iter().flatten().map(|rule| grant(rule.from, rule.ports)).collect();
        let egress: Vec<_> =
            spec.egress.into_iter().flatten().map(|rule| grant(rule.to, rule.ports)).collect();
        let types = spec.policy_types.filter(|types| !types.is_empty());
        let has = |name, default| {
            types.as_ref().map_or(default, |types| types.iter().any(|each| each == name))
        };
        let ingress = has("Ingress", true).then_some((Direction::Ingress, ingress));
        let egress = has("Egress", !egress.is_empty()).then_some((Direction::Egress, egress));
        Self {
            selects: selector(spec.pod_selector).unwrap_or_default(),
            grants: ingress.into_iter().chain(egress).collect(),
        }
    }
}

impl Grant {
    /// A list that is empty or missing means all.
    fn new(
        namespace: &str,
        peers: Option<Vec<NetworkPolicyPeer>>,
        ports: Option<Vec<NetworkPolicyPort>>,
    ) -> Self {
        let peers = match peers.filter(|peers| !peers.is_empty()) {
            Some(peers) => parties(namespace, peers),
            None => vec![Party::Anyone],
        };
        let ports = match ports.filter(|ports| !ports.is_empty()) {
            Some(ports) => ports.into_iter().filter_map(port).collect(),
            None => vec![Port::Any],
        };
        Self { peers, ports }
    }
}

fn parties(namespace: &str, peers: Vec<NetworkPolicyPeer>) -> Vec<Party> {
    let blocks = Blocks::new(peers.iter().filter_map(|peer| block(peer.ip_block.as_ref()?)));
    let blocks = (!blocks.ranges().is_empty()).then_some(Party::Blocks(blocks));
    let pods = peers.into_iter().filter_map(|peer| {
        let namespaces = match (peer.namespace_selector, &peer.pod_selector) {
            (None, None) => return None,
            (None, Some(_)) => Namespaces::Named(namespace.into()),
            (labels, _) => Namespaces::Labelled(selector(labels)?),
        };
        Some(Party::Pods(Pods { namespaces, labels: selector(peer.pod_selector)? }))
    });
    pods.chain(blocks).collect()
}

/// `None` for an IPv6 block.
fn block(block: &IPBlock) -> Option<(Ipv4Net, Vec<Ipv4Net>)> {
    let except = block.except.iter().flatten().map(|range| range.parse().ok());
    Some((block.cidr.parse().ok()?, except.collect::<Option<_>>()?))
}

fn selector(labels: Option<LabelSelector>) -> Option<Selector> {
    labels.unwrap_or_default().try_into().ok()
}

fn port(entry: NetworkPolicyPort) -> Option<Port> {
    let protocol = protocol(entry.protocol.as_deref())?;
    Some(match entry.port {
        None => Port::Range(protocol, 0..=u16::MAX),
        Some(IntOrString::String(name)) => Port::Named(PortName { protocol, name }),
        Some(IntOrString::Int(first)) => {
            let last = entry.end_port.unwrap_or(first);
            Port::Range(protocol, first.try_into().ok()?..=last.try_into().ok()?)
        }
    })
}

/// Peers that read the same select the same pods.
impl fmt::Display for Pods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = self.labels.to_string();
        match &self.namespaces {
            Namespaces::Named(name) => write!(f, "pods {labels:?} in {name:?}"),
            Namespaces::Labelled(of) => write!(f, "pods {labels:?} under {:?}", of.to_string()),
        }
    }
}
