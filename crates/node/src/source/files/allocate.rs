//! Gives Services their addresses and node ports, as the API server would.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use berth_fault::{Code, Fault};
use berth_manifest::limits::NODE_PORTS;
use berth_network::Ipv4Net;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use kube::ResourceExt;

use super::ports::Port;

/// The place in the range of the address that pods send DNS queries to.
const DNS_OFFSET: u32 = 10;

/// As upstream, the bottom of each range is chosen last, so that manifests can count on it.
const STATIC_ADDRESSES: u32 = 64;
const STATIC_PORTS: u32 = 86;

/// What no two Services can share.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Address(Ipv4Addr),
    Port(Port),
}

pub fn address(spec: &ServiceSpec) -> Option<Ipv4Addr> {
    spec.cluster_ip.as_ref()?.parse().ok()
}

fn set_address(spec: &mut ServiceSpec, address: Ipv4Addr) {
    spec.cluster_ip = Some(address.to_string());
    spec.cluster_ips = Some(vec![address.to_string()]);
}

/// Moves the address to the same place in `range`.
pub fn renumber(spec: &mut ServiceSpec, range: Ipv4Net) {
    if let Some(old) = address(spec) {
        set_address(spec, range.network() | (old & range.hostmask()));
    }
}

fn is(spec: &ServiceSpec, kind: &str) -> bool {
    spec.type_.as_deref() == Some(kind)
}

/// Whether this host is the Service's load balancer.
pub fn is_balanced_here(spec: &ServiceSpec) -> bool {
    is(spec, "LoadBalancer") && spec.load_balancer_class.is_none()
}

fn lacks_address(spec: &ServiceSpec) -> bool {
    spec.cluster_ip.is_none() && !is(spec, "ExternalName")
}

fn wants_node_ports(spec: &ServiceSpec) -> bool {
    is(spec, "NodePort") || spec.allocate_load_balancer_node_ports == Some(true)
}

fn lacks_health_port(spec: &ServiceSpec) -> bool {
    is(spec, "LoadBalancer")
        && spec.external_traffic_policy.as_deref() == Some("Local")
        && spec.health_check_node_port.is_none()
}

fn port(number: i32, protocol: Option<&String>) -> Port {
    let protocol = protocol.map_or("TCP", String::as_str).into();
    Port { number: number.try_into().unwrap_or_default(), protocol }
}

/// The ports of the host that the Service takes over.
pub fn host_ports(spec: &ServiceSpec) -> BTreeSet<Port> {
    let of_port = |each: &ServicePort| {
        let numbers = each.node_port.into_iter().chain(is_balanced_here(spec).then_some(each.port));
        numbers.map(|number| port(number, each.protocol.as_ref())).collect::<Vec<_>>()
    };
    let health = spec.health_check_node_port.map(|number| port(number, None));
    spec.ports.iter().flatten().flat_map(of_port).chain(health).collect()
}

/// Keeps what `old` was given, wherever `spec` does not ask for something else.
pub fn inherit(spec: &mut ServiceSpec, old: &ServiceSpec) {
    if let Some(address) = address(old).filter(|_| lacks_address(spec)) {
        set_address(spec, address);
    }
    let mut used = host_ports(spec);
    if lacks_health_port(spec) {
        spec.health_check_node_port =
            old.health_check_node_port.filter(|&number| used.insert(port(number, None)));
    }
    if !wants_node_ports(spec) {
        return;
    }
    // By name first. A port that has only been renamed is then still the same port.
    let likenesses: [fn(&ServicePort, &ServicePort) -> bool; 2] =
        [|a, b| a.name == b.name, |a, b| (a.port, &a.protocol) == (b.port, &b.protocol)];
    for is_like in likenesses {
        for new in spec.ports.iter_mut().flatten().filter(|new| new.node_port.is_none()) {
            let former = old.ports.iter().flatten().find(|old| is_like(old, new));
            new.node_port = (former.and_then(|old| old.node_port))
                .filter(|&number| used.insert(port(number, new.protocol.as_ref())));
        }
    }
}

/// Checks what `services` have or ask for, and then gives them what they lack. `rival` says who
/// else on the host has a port.
pub fn allocate(
    services: Vec<&mut Service>,
    range: Ipv4Net,
    rival: impl Fn(&Port) -> Option<&'static str>,
) -> Result<(), Fault> {
    let mut ledger = Ledger { range, rival: &rival, owners: BTreeMap::new() };
    let label = |service: &Service| {
        format!("service {}/{}", service.namespace().unwrap_or_default(), service.name_any())
    };
    let mut specs: Vec<_> = (services.into_iter())
        .map(|each| (label(each), each.spec.get_or_insert_default()))
        .collect();
    specs.iter().try_for_each(|(owner, spec)| ledger.enter(owner, spec))?;
    specs.iter_mut().try_for_each(|(owner, spec)| ledger.complete(owner, spec))
}

struct Ledger<'a> {
    range: Ipv4Net,
    rival: &'a dyn Fn(&Port) -> Option<&'static str>,
    owners: BTreeMap<Claim, String>,
}

impl Ledger<'_> {
    fn addresses(&self) -> RangeInclusive<u32> {
        self.range.network().to_bits() + 1..=self.range.broadcast().to_bits() - 1
    }

    fn dns(&self) -> Ipv4Addr {
        (self.range.network().to_bits() + DNS_OFFSET).into()
    }

    fn enter(&mut self, owner: &str, spec: &ServiceSpec) -> Result<(), Fault> {
        let (range, dns) = (self.range, self.dns());
        let refusal = |what: String, why: String, fix: &str| {
            let summary = format!("{owner} cannot have the {what}: {why}");
            Fault::new(Code::ObjectConflict, summary).fix(fix)
        };
        if let Some(address) = address(spec) {
            let why = match self.owners.insert(Claim::Address(address), owner.into()) {
                Some(other) => Some(format!("{other} has it")),
                None if address == dns => Some("it is the address of DNS".into()),
                None if self.addresses().contains(&address.to_bits()) => None,
                None => Some(format!("it is not a usable address of the service range {range}")),
            };
            if let Some(why) = why {
                let fix = format!("leave clusterIP out, or choose a free address in {range}");
                return Err(refusal(format!("address {address}"), why, &fix));
            }
        }
        for port in host_ports(spec) {
            let other = self.owners.insert(Claim::Port(port.clone()), owner.into());
            if let Some(other) = other.as_deref().or_else(|| (self.rival)(&port)) {
                let fix = "choose another nodePort or, for a LoadBalancer, another port";
                return Err(refusal(format!("host's port {port}"), format!("{other} has it"), fix));
            }
        }
        Ok(())
    }

    fn complete(&mut self, owner: &str, spec: &mut ServiceSpec) -> Result<(), Fault> {
        if lacks_address(spec) {
            set_address(spec, self.take_address(owner)?);
        }
        if lacks_health_port(spec) {
            spec.health_check_node_port = Some(self.take_port(owner, None, None)?);
        }
        if !wants_node_ports(spec) {
            return Ok(());
        }
        let ports = spec.ports.get_or_insert_default();
        for index in 0..ports.len() {
            if ports[index].node_port.is_none() {
                // The same port over TCP and UDP gets the same node port.
                let twins = ports.iter().filter(|other| other.port == ports[index].port);
                let liked = twins.filter_map(|twin| twin.node_port).next();
                let number = self.take_port(owner, ports[index].protocol.as_ref(), liked)?;
                ports[index].node_port = Some(number);
            }
        }
        Ok(())
    }

    fn take(&mut self, owner: &str, claim: Claim) -> bool {
        let Entry::Vacant(slot) = self.owners.entry(claim) else { return false };
        slot.insert(owner.into());
        true
    }

    fn take_address(&mut self, owner: &str) -> Result<Ipv4Addr, Fault> {
        let (range, dns) = (self.range, self.dns());
        (self.search_order(owner, self.addresses(), STATIC_ADDRESSES).map(Ipv4Addr::from))
            .find(|&address| address != dns && self.take(owner, Claim::Address(address)))
            .ok_or_else(|| full(format!("no address of {range} is free for {owner}")))
    }

    fn take_port(
        &mut self,
        owner: &str,
        protocol: Option<&String>,
        liked: Option<i32>,
    ) -> Result<i32, Fault> {
        let all = (*NODE_PORTS.start()).into()..=(*NODE_PORTS.end()).into();
        let others = self.search_order(owner, all, STATIC_PORTS).map(u32::cast_signed);
        (liked.into_iter().chain(others))
            .find(|&number| {
                let port = port(number, protocol);
                (self.rival)(&port).is_none() && self.take(owner, Claim::Port(port))
            })
            .ok_or_else(|| full(format!("no node port is free for {owner}")))
    }

    /// Each Service starts at a place of its own, so it tends to get the same again on the next
    /// run, and a new one does not inherit the connections of one that has just gone.
    fn search_order(
        &self,
        owner: &str,
        all: RangeInclusive<u32>,
        reserved: u32,
    ) -> impl Iterator<Item = u32> + use<> {
        let seed = format!("{} {owner}", self.range);
        let digest = ring::digest::digest(&ring::digest::SHA256, seed.as_bytes());
        let hash = digest.as_ref().first_chunk().copied().map_or(0, u32::from_be_bytes);
        let (first, last) = all.into_inner();
        let low = first + reserved;
        let start = low + hash % (last + 1 - low);
        (start..=last).chain(low..start).chain(first..low)
    }
}

fn full(summary: String) -> Fault {
    Fault::new(Code::AddressRangeFull, summary).fix("delete Services that you no longer need")
}
