//! Which addresses a Service should have.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use berth_daemon::{Name, Slice};
use berth_fault::{Code, Fault};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, ObjectReference, Service, ServiceStatus};
use kube::{Resource, ResourceExt};

use super::ledger::{Claim, Port};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[derive(PartialEq)]
pub struct Host {
    /// `None` while it should get no traffic.
    address: Option<Ipv4Addr>,
    kubelet_port: Option<i32>,
}

impl Host {
    pub fn of(node: Node) -> Option<Self> {
        let is_excluded = node.labels().contains_key(EXCLUDED);
        let status = node.status?;
        let mut conditions = status.conditions.iter().flatten();
        let is_ready = conditions.any(|found| found.type_ == "Ready" && found.status == "True");
        let own = status.addresses.iter().flatten().filter(|found| found.type_ == "InternalIP");
        let address = own.filter_map(|found| found.address.parse().ok()).next();
        let kubelet = status.daemon_endpoints.and_then(|daemons| daemons.kubelet_endpoint);
        Some(Self {
            address: address.filter(|_| is_ready && !is_excluded),
            kubelet_port: kubelet.map(|kubelet| kubelet.port),
        })
    }

    pub fn kubelet_port(&self) -> Option<Port> {
        self.kubelet_port.map(|number| Port { number, protocol: "TCP".into() })
    }
}

/// A Service that gets addresses, or a warning.
#[derive(PartialEq)]
pub struct Subject {
    pub reference: ObjectReference,
    /// Whether its status is ours to write.
    pub is_balanced: bool,
    pub is_local: bool,
    pub published: Vec<String>,
    is_ipv6_only: bool,
    created: Option<Timestamp>,
    ports: BTreeSet<Port>,
}

impl Subject {
    pub fn of(service: Service) -> Option<Self> {
        let (reference, spec) = (service.object_ref(&()), service.spec?);
        let is_balanced =
            spec.type_.as_deref() == Some("LoadBalancer") && spec.load_balancer_class.is_none();
        let is_ipv6_only = spec.ip_families.is_some_and(|families| families == ["IPv6"]);
        let ports = spec.ports.into_iter().flatten().map(|port| Port {
            number: port.port,
            protocol: port.protocol.unwrap_or_else(|| "TCP".into()),
        });
        (is_balanced || is_ipv6_only).then(|| Self {
            reference,
            is_balanced,
            is_local: is_balanced && spec.external_traffic_policy.as_deref() == Some("Local"),
            published: published(service.status),
            is_ipv6_only,
            created: service.metadata.creation_timestamp.map(|time| time.0),
            ports: ports.collect(),
        })
    }

    pub fn refusal(&self) -> Option<Fault> {
        self.is_ipv6_only.then(|| {
            Fault::new(Code::AddressFamilyUnsupported, "berth is IPv4 only")
                .evidence("the Service's spec.ipFamilies is [IPv6], so no berth node serves it")
                .fix("create the Service again with IPv4 in spec.ipFamilies")
        })
    }

    pub fn claim(&self) -> Option<Claim> {
        (!self.is_ipv6_only).then(|| Claim {
            ports: self.ports.clone(),
            created: self.created,
            is_incumbent: !self.published.is_empty(),
        })
    }

    pub fn addresses(&self, nodes: &BTreeMap<Name, Host>, slices: &[&Slice]) -> Vec<String> {
        let ready = slices.iter().flat_map(|slice| &slice.endpoints).filter(|found| found.is_ready);
        let serving: BTreeSet<_> = ready.filter_map(|endpoint| endpoint.node.as_ref()).collect();
        let chosen =
            nodes.iter().filter(|(node, _)| !self.is_local || serving.contains(&node.name));
        let addresses: BTreeSet<_> = chosen.filter_map(|(_, host)| host.address).collect();
        addresses.iter().map(Ipv4Addr::to_string).collect()
    }
}

pub fn published(status: Option<ServiceStatus>) -> Vec<String> {
    let entries = status.and_then(|status| status.load_balancer?.ingress);
    entries.into_iter().flatten().filter_map(|entry| entry.ip.or(entry.hostname)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn service(spec: Value) -> Option<Subject> {
        Subject::of(from_value(json!({"spec": spec})).unwrap())
    }

    #[test]
    fn only_ready_included_nodes_count_and_under_local_only_those_with_a_ready_endpoint() {
        let node = |number: u8, ready: &str, labels: Value| {
            let addresses = json!([
                {"type": "ExternalIP", "address": "203.0.113.1"},
                {"type": "InternalIP", "address": "fd00::1"},
                {"type": "InternalIP", "address": format!("10.0.0.{number}")},
            ]);
            let conditions = json!([{"type": "Ready", "status": ready}]);
            let status = json!({"addresses": addresses, "conditions": conditions});
            let node = from_value(json!({"metadata": {"labels": labels}, "status": status}));
            (Name::new("", &format!("n{number}")), Host::of(node.unwrap()).unwrap())
        };
        let nodes = BTreeMap::from([
            node(10, "True", json!({})),
            node(2, "True", json!({})),
            node(3, "Unknown", json!({})),
            node(4, "True", json!({EXCLUDED: ""})),
        ]);
        let endpoints = [("n10", true), ("n2", false), ("n3", true)].map(|(node, ready)| {
            let conditions = json!({"ready": ready, "serving": true, "terminating": !ready});
            json!({"addresses": ["10.1.0.1"], "nodeName": node, "conditions": conditions})
        });
        let metadata = json!({"namespace": "a", "labels": {"kubernetes.io/service-name": "web"}});
        let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints});
        let slice = Slice::of(from_value(slice).unwrap()).unwrap();
        let under = |policy: &str| {
            let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": policy});
            service(spec).unwrap().addresses(&nodes, &[&slice])
        };
        assert_eq!(under("Cluster"), ["10.0.0.2", "10.0.0.10"]);
        assert_eq!(under("Local"), ["10.0.0.10"]);
    }

    #[test]
    fn another_class_is_left_alone_and_ipv6_alone_is_refused() {
        assert!(service(json!({"type": "LoadBalancer", "loadBalancerClass": "a/b"})).is_none());
        assert!(service(json!({"type": "ClusterIP", "ipFamilies": ["IPv6", "IPv4"]})).is_none());
        for type_ in ["ClusterIP", "LoadBalancer"] {
            let service = service(json!({"type": type_, "ipFamilies": ["IPv6"]})).unwrap();
            assert_eq!(service.refusal().unwrap().summary, "berth is IPv4 only");
            assert!(service.claim().is_none());
        }
    }
}
