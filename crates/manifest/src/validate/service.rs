//! Services, as a cluster that has only IPv4 judges them.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use super::container::{PROTOCOLS, number_or_name};
use super::field::{Field, unique};
use super::format::{CIDR, DNS_LABEL, DNS_SUBDOMAIN, QUALIFIED_NAME, ROUTABLE_ADDRESS};
use super::metadata;
use crate::limits;
use crate::suggest::quoted;

const ONLY_IPV4: &str = "berth's network has only IPv4";
const TRAFFIC_POLICIES: &[&str] = &["Cluster", "Local"];

pub(super) fn spec(spec: &Field) {
    let kind = spec.get("type");
    kind.one_of(&["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"]);
    metadata::labels(&spec.get("selector"));
    spec.get("sessionAffinity").one_of(&["None", "ClientIP"]);
    spec.get("sessionAffinityConfig").get("clientIP").get("timeoutSeconds").within(1..=86400);
    spec.get("internalTrafficPolicy").one_of(TRAFFIC_POLICIES);
    spec.get("trafficDistribution").one_of(&["PreferClose", "PreferSameZone", "PreferSameNode"]);
    ports(spec);
    exposure(spec);
    if kind.is("ExternalName") {
        let name = spec.get("externalName");
        if let Some(text) = name.required().text() {
            name.check_text(text.strip_suffix('.').unwrap_or(text), DNS_SUBDOMAIN);
        }
        for field in ["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy"] {
            spec.get(field).forbidden("not allowed with the type ExternalName");
        }
    } else {
        address(spec);
        families(spec);
    }
}

fn address(spec: &Field) {
    let (address, all) = (spec.get("clusterIP"), spec.get("clusterIPs"));
    match address.text() {
        None => return all.forbidden("needs clusterIP too"),
        Some("None") if spec.get("type").is("ClusterIP") => {}
        Some("None") => address.refuse("only a Service of the type ClusterIP can be headless"),
        Some(text) if text.parse::<Ipv4Addr>().is_ok() => {}
        Some(text) if text.parse::<Ipv6Addr>().is_ok() => address.refuse(ONLY_IPV4),
        Some(text) => address.refuse(format!("{} must be an IPv4 address, or None", quoted(text))),
    }
    if all.items().map(|each| each.value).ne([address.value]) {
        all.refuse(format!("must hold clusterIP and nothing else: {ONLY_IPV4}"));
    }
}

fn families(spec: &Field) {
    let (policy, families) = (spec.get("ipFamilyPolicy"), spec.get("ipFamilies"));
    policy.one_of(&["SingleStack", "PreferDualStack", "RequireDualStack"]);
    families.items().for_each(|family| family.one_of(&["IPv4", "IPv6"]));
    unique(families.items());
    if spec.get("clusterIP").is("None") && !spec.get("selector").is_set() {
        return;
    }
    if policy.is("RequireDualStack") {
        policy.refuse(format!("{ONLY_IPV4}; use PreferDualStack"));
    } else if families.items().any(|family| family.is("IPv6")) {
        families.refuse(format!("{ONLY_IPV4}; leave this field out"));
    }
}

fn ports(spec: &Field) {
    let (kind, ports) = (spec.get("type"), spec.get("ports"));
    if !kind.is("ExternalName") && !spec.get("clusterIP").is("None") {
        ports.required();
    }
    let is_one_of_many = ports.items().count() > 1;
    unique(ports.items().map(|port| port.get("name")));
    let mut seen = HashSet::new();
    for port in ports.items() {
        if is_one_of_many && !port.get("name").is_set() {
            port.get("name").refuse("required, since there are several ports");
        }
        if kind.is("ClusterIP") {
            port.get("nodePort").forbidden("needs the type NodePort or LoadBalancer");
        }
        let protocol = port.get("protocol").text().unwrap_or_default();
        for name in ["port", "nodePort"] {
            let field = port.get(name);
            if let Some(number) = field.number().filter(|&n| !seen.insert((name, protocol, n))) {
                field.refuse(format!("{number}/{protocol} is used twice"));
            }
        }
    }
}

pub(super) fn port(port: &Field) {
    port.get("name").matches(DNS_LABEL);
    port.get("protocol").one_of(PROTOCOLS);
    port.get("appProtocol").matches(QUALIFIED_NAME);
    let (number, target) = (port.get("port"), port.get("targetPort"));
    number.required().within(1..=65535);
    if target.value != number.value {
        number_or_name(&target);
    }
    node_port(&port.get("nodePort"));
}

fn node_port(port: &Field) {
    port.within((*limits::NODE_PORTS.start()).into()..=(*limits::NODE_PORTS.end()).into());
}

/// How the Service is reached from outside.
fn exposure(spec: &Field) {
    let (kind, addresses) = (spec.get("type"), spec.get("externalIPs"));
    addresses.items().for_each(|address| address.matches(ROUTABLE_ADDRESS));
    let policy = spec.get("externalTrafficPolicy");
    match kind.is("ExternalName") || (kind.is("ClusterIP") && !addresses.is_set()) {
        true => policy.forbidden("needs the type NodePort or LoadBalancer, or externalIPs"),
        false => policy.one_of(TRAFFIC_POLICIES),
    }
    let health = spec.get("healthCheckNodePort");
    match kind.is("LoadBalancer") && policy.is("Local") {
        true => node_port(&health),
        false => health.forbidden("needs the type LoadBalancer and externalTrafficPolicy: Local"),
    }
    if !kind.is("LoadBalancer") {
        for field in
            ["allocateLoadBalancerNodePorts", "loadBalancerClass", "loadBalancerSourceRanges"]
        {
            spec.get(field).forbidden("needs the type LoadBalancer");
        }
    }
    spec.get("loadBalancerClass").matches(QUALIFIED_NAME);
    for range in spec.get("loadBalancerSourceRanges").items() {
        range.check_text(range.text().unwrap_or_default().trim(), CIDR);
    }
}
