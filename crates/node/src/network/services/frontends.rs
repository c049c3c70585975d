//! What one Service asks of this node, given its slices. Whatever is malformed is left out.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_network::services::{Affinity, Frontend, Protocol, Route};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::ResourceExt;

use super::claims::{Claim, Rank};
use super::health::Health;
use crate::view::Name;

const OTHER_PROXY: &str = "service.kubernetes.io/service-proxy-name";
const DEFAULT_AFFINITY: u64 = 3 * 60 * 60;

#[derive(Debug, Default)]
pub struct Plan {
    pub claims: Vec<Claim>,
    pub health: Option<Health>,
}

pub fn plan(service: &Service, slices: &[&EndpointSlice], node: &str) -> Plan {
    let Some(spec) = proxied(service) else { return Plan::default() };
    let Some(cluster_ip) = cluster_ips(spec).find(IpAddr::is_ipv4) else { return Plan::default() };
    let is_balanced = spec.type_.as_deref() == Some("LoadBalancer");
    let has_node_ports = is_balanced || spec.type_.as_deref() == Some("NodePort");
    let [internal_is_local, external_is_local] =
        [&spec.internal_traffic_policy, &spec.external_traffic_policy]
            .map(|policy| policy.as_deref() == Some("Local"));

    let (mut claims, mut ready_here) = (Vec::new(), BTreeSet::new());
    for port in spec.ports.iter().flatten() {
        let Some(protocol) = protocol(port.protocol.as_deref()) else { continue };
        let backends = backends(port, slices, node);
        let here = || backends.iter().filter(|backend| backend.is_local);
        ready_here.extend(here().filter(|each| each.is_ready).map(|each| each.address.ip()));
        let (anywhere, local) = (usable(backends.iter()), usable(here()));
        let route = Route {
            draining: addresses(backends.iter().filter(|backend| !backend.is_ready)),
            affinity: affinity(service, spec, port),
            ..Route::to(anywhere)
        };
        let mut claim = |rank, address, port, route: &Route| {
            let frontend = number(port).map(|port| Frontend { address, protocol, port });
            claims.extend(frontend.map(|frontend| Claim { frontend, rank, route: route.clone() }));
        };

        let endpoints = if internal_is_local { &local } else { &route.endpoints }.clone();
        let rank = if endpoints.is_empty() { Rank::IdleClusterIp } else { Rank::ClusterIp };
        claim(rank, Some(cluster_ip), port.port, &Route { endpoints, ..route.clone() });

        let mut route = Route { outside: external_is_local.then_some(local), ..route };
        if let Some(node_port) = port.node_port.filter(|_| has_node_ports) {
            claim(Rank::NodePort, None, node_port, &route);
        }
        for address in spec.external_ips.iter().flatten().filter_map(|text| unicast(text)) {
            claim(Rank::ExternalIp, Some(address), port.port, &route);
        }
        // A range that cannot be read lets nobody in.
        let ranges = spec.load_balancer_source_ranges.as_ref().filter(|all| !all.is_empty());
        route.sources =
            ranges.map(|all| all.iter().filter_map(|range| range.trim().parse().ok()).collect());
        for address in balancer_addresses(service).filter(|_| is_balanced) {
            claim(Rank::LoadBalancer, Some(address), port.port, &route);
        }
    }
    let health = (spec.health_check_node_port.and_then(number))
        .filter(|_| is_balanced && external_is_local)
        .map(|port| Health { port, local_endpoints: ready_here.len() });
    Plan { claims, health }
}

/// Why the node serves nothing of a Service that has an address.
pub fn refusal(service: &Service) -> Option<Fault> {
    let addresses: Vec<_> = cluster_ips(proxied(service)?).collect();
    let address = addresses.first().filter(|_| addresses.iter().all(IpAddr::is_ipv6))?;
    let summary = format!("berth cannot serve the Service {}", Name::of(service));
    Some(
        Fault::new(Code::AddressFamilyUnsupported, summary)
            .evidence(format!("its only address is {address}, and berth is IPv4 only"))
            .fix("create the Service again with IPv4 in spec.ipFamilies"),
    )
}

pub fn protocol(name: Option<&str>) -> Option<Protocol> {
    match name {
        None | Some("" | "TCP") => Some(Protocol::Tcp),
        Some("UDP") => Some(Protocol::Udp),
        Some("SCTP") => Some(Protocol::Sctp),
        Some(_) => None,
    }
}

pub fn number(port: i32) -> Option<u16> {
    u16::try_from(port).ok().filter(|&port| port != 0)
}

fn proxied(service: &Service) -> Option<&ServiceSpec> {
    let spec = service.spec.as_ref().filter(|spec| spec.type_.as_deref() != Some("ExternalName"));
    spec.filter(|_| !service.labels().contains_key(OTHER_PROXY))
}

fn cluster_ips(spec: &ServiceSpec) -> impl Iterator<Item = IpAddr> {
    spec.cluster_ip.iter().chain(spec.cluster_ips.iter().flatten()).flat_map(|text| text.parse())
}

fn unicast(text: &str) -> Option<IpAddr> {
    let address: Ipv4Addr = text.parse().ok()?;
    let is_special = address.is_loopback() || address.is_unspecified() || address.is_multicast();
    (!is_special).then_some(address.into())
}

/// A balancer in the mode `Proxy` must see every connection itself.
fn balancer_addresses(service: &Service) -> impl Iterator<Item = IpAddr> {
    let status = service.status.iter().flat_map(|status| &status.load_balancer);
    (status.flat_map(|balancer| balancer.ingress.iter().flatten()))
        .filter(|ingress| ingress.ip_mode.as_deref() != Some("Proxy"))
        .filter_map(|ingress| unicast(ingress.ip.as_ref()?))
}

fn affinity(service: &Service, spec: &ServiceSpec, port: &ServicePort) -> Option<Affinity> {
    let config = spec.session_affinity_config.as_ref();
    let seconds = config.and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
    let seconds = seconds.and_then(|seconds| u64::try_from(seconds).ok()).filter(|&s| s > 0);
    (spec.session_affinity.as_deref() == Some("ClientIP")).then(|| Affinity {
        group: format!("{}:{}", Name::of(service), port.name.as_deref().unwrap_or("")),
        timeout: Duration::from_secs(seconds.unwrap_or(DEFAULT_AFFINITY)),
    })
}

/// An endpoint that is ready, or else is terminating and still serves.
struct Backend {
    address: SocketAddr,
    is_ready: bool,
    is_local: bool,
}

impl Backend {
    fn new(endpoint: &Endpoint, port: u16, node: &str) -> Option<Self> {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let is_ready = conditions.ready != Some(false);
        let drains = conditions.serving != Some(false) && conditions.terminating == Some(true);
        // Further addresses have no defined meaning.
        let address = (unicast(endpoint.addresses.first()?)?, port).into();
        let is_local = endpoint.node_name.as_deref() == Some(node);
        (is_ready || drains).then_some(Self { address, is_ready, is_local })
    }
}

fn backends(port: &ServicePort, slices: &[&EndpointSlice], node: &str) -> Vec<Backend> {
    let wanted = (port.name.as_deref().unwrap_or(""), protocol(port.protocol.as_deref()));
    let mut backends = Vec::new();
    for slice in slices.iter().filter(|slice| slice.address_type == "IPv4") {
        let target = slice.ports.iter().flatten().find(|each| {
            (each.name.as_deref().unwrap_or(""), protocol(each.protocol.as_deref())) == wanted
        });
        let Some(target) = target.and_then(|target| number(target.port?)) else { continue };
        backends.extend(slice.endpoints.iter().filter_map(|each| Backend::new(each, target, node)));
    }
    backends
}

/// Those that are ready or, if none is, those that still serve.
fn usable<'a>(backends: impl Iterator<Item = &'a Backend> + Clone) -> Vec<SocketAddr> {
    let any_is_ready = backends.clone().any(|backend| backend.is_ready);
    addresses(backends.filter(|backend| backend.is_ready == any_is_ready))
}

/// An endpoint that is moving between slices is in both for a while.
fn addresses<'a>(backends: impl Iterator<Item = &'a Backend>) -> Vec<SocketAddr> {
    let addresses: BTreeSet<_> = backends.map(|backend| backend.address).collect();
    addresses.into_iter().collect()
}
