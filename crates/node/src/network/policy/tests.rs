//! Objects in, rules out.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_network::policy::{Direction, Group, Peer, Ports, Rule};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, from_value, json};

use super::directory::Endpoint;
use super::planner::Planner;
use crate::network::dns::Redirect;
use crate::pod::Desired;
use crate::view::Name;

/// The node `here`, whose pod `shop/web` is at .1. Other nodes' pods come and go.
struct Cluster {
    planner: Planner,
}

fn address(last: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, last)
}

/// Labelled `app=NAME`. Its port `http` is 8000 plus the last byte of its address.
fn pod(namespace: &str, name: &str, last: u8) -> Value {
    let ports = json!([{"name": "http", "containerPort": 8000 + u16::from(last)}]);
    json!({
        "metadata": {"namespace": namespace, "name": name, "labels": {"app": name}},
        "spec": {"nodeName": "there", "containers": [{"name": "main", "ports": ports}]},
        "status": {"phase": "Running", "podIP": address(last)},
    })
}

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

fn web() -> BTreeMap<Ipv4Addr, Endpoint> {
    let desired = Desired::new(from_value(pod("shop", "web", 1)).unwrap());
    [(address(1), Endpoint::local("shop", Some(&desired)))].into()
}

impl Cluster {
    fn with(spec: Value) -> Self {
        let mut cluster = Self { planner: Planner::default() };
        cluster.planner.set_local(web(), None);
        for name in ["shop", "kube-system"] {
            let namespace = json!({"metadata": {"labels": {"kubernetes.io/metadata.name": name}}});
            cluster.planner.set_namespace(name, Some(&from_value(namespace).unwrap()));
        }
        cluster.policy("shop", spec);
        cluster
    }

    fn with_resolver(mut self) -> Self {
        let server = "10.0.0.254:5300".parse().unwrap();
        self.planner.set_local(web(), Some(Redirect { address: [10, 96, 0, 10].into(), server }));
        self
    }

    fn policy(&mut self, namespace: &str, spec: Value) {
        let policy = from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        self.planner.set_policy(Name::new(namespace, "policy"), Some(&policy));
    }

    fn add(&mut self, pod: Value) {
        let pod: Pod = from_value(pod).unwrap();
        self.planner.move_remote(Name::of(&pod), None, Endpoint::remote(&pod, "here"));
    }

    /// Each filter, with addresses in 10.0.0.0/24 cut to their last byte.
    #[track_caller]
    fn check(&mut self, expected: &str) {
        let ruleset = self.planner.ruleset();
        let members = |group: &Group| {
            let members = ruleset.groups[group].iter().map(|member| match member.port {
                Some(port) => format!("{}:{port}", member.address),
                None => member.address.to_string(),
            });
            format!("{{{}}}", members.collect::<Vec<_>>().join(" "))
        };
        let rule = |Rule { peer, ports, allows, .. }: &Rule| {
            let peer = match peer {
                Peer::Any => "any".into(),
                Peer::Blocks(blocks) => format!("{blocks:?}"),
                Peer::Group(group) => members(group),
            };
            let ports = match ports {
                Ports::All => String::new(),
                Ports::Range { protocol, first, last } => format!(" {protocol:?} {first}-{last}"),
                Ports::Listed(protocol, group) => format!(" {protocol:?} {}", members(group)),
            };
            format!("{}{peer}{ports}", if *allows { "" } else { "not " })
        };
        let filters = ruleset.filters.iter().map(|((direction, address), filter)| {
            let rules: Vec<_> = filter.iter().map(rule).collect();
            format!("{direction:?} {address} [{}]", rules.join(", "))
        });
        assert_eq!(filters.collect::<Vec<_>>().join(" ").replace("10.0.0.", "."), expected);
    }
}

#[test]
fn policy_types_have_their_defaults() {
    for (spec, expected) in [
        (json!({}), "Ingress .1 []"),
        (json!({"podSelector": app("other")}), ""),
        (json!({"egress": []}), "Ingress .1 []"),
        (json!({"egress": [{}], "policyTypes": []}), "Ingress .1 [] Egress .1 [any]"),
        (json!({"ingress": [{}], "policyTypes": ["Egress"]}), "Egress .1 []"),
        (json!({"ingress": [{"from": [], "ports": []}]}), "Ingress .1 [any]"),
    ] {
        Cluster::with(spec).check(expected);
    }
}

#[test]
fn a_list_whose_entries_match_nothing_is_not_an_empty_list() {
    for rule in [
        json!({"from": [{"ipBlock": {"cidr": "::/0"}}]}),
        json!({"from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": ["nonsense"]}}]}),
        json!({"from": [{}]}),
        json!({"ports": [{"port": "unknown"}]}),
        json!({"ports": [{"port": "http", "protocol": "UDP"}]}),
        json!({"ports": [{"port": 70000}]}),
    ] {
        Cluster::with(json!({"ingress": [rule]})).check("Ingress .1 []");
    }
}

#[test]
fn a_port_name_is_the_destinations() {
    let ports = json!([{"port": "http"}, {"protocol": "SCTP"}, {"port": 7, "endPort": 9}]);
    let mut cluster = Cluster::with(json!({"ingress": [{"ports": ports}]}));
    cluster.add(pod("bank", "db", 2));
    cluster.check("Ingress .1 [any Tcp 8001-8001, any Sctp 0-65535, any Tcp 7-9]");
    cluster.policy("shop", json!({"egress": [{"ports": [ports[0]]}]}));
    cluster.check("Ingress .1 [] Egress .1 [any Tcp {.1:8001 .2:8002}]");
}

#[test]
fn only_the_pod_that_has_an_address_gives_it_rights() {
    let mut cluster = Cluster::with(json!({"ingress": [{"from": [{"podSelector": app("db")}]}]}));
    let edits = [
        ("status", "phase", json!("Succeeded")),
        ("status", "phase", json!("Failed")),
        ("spec", "hostNetwork", json!(true)),
        ("spec", "nodeName", json!("here")),
    ];
    for (part, field, value) in edits {
        let mut db = pod("shop", "db", 2);
        db[part][field] = value;
        cluster.add(db);
    }
    cluster.add(pod("shop", "db", 1));
    cluster.add(pod("bank", "db", 3));
    cluster.check("Ingress .1 [{}]");

    cluster.add(pod("shop", "db", 4));
    cluster.check("Ingress .1 [{.4}]");
    cluster.add(pod("shop", "heir", 4));
    cluster.check("Ingress .1 [{}]");
    cluster.planner.move_remote(Name::new("shop", "heir"), Some(address(4)), None);
    cluster.check("Ingress .1 [{.4}]");
}

#[test]
fn a_pod_whose_labels_are_lost_is_shut_in() {
    let mut cluster = Cluster::with(json!({"podSelector": app("db"), "ingress": [{}]}));
    cluster.planner.set_local([(address(1), Endpoint::local("shop", None))].into(), None);
    cluster.check("Ingress .1 []");
}

#[test]
fn a_namespace_that_is_unknown_matches_no_selector() {
    let untainted = json!({"matchExpressions": [{"key": "taint", "operator": "DoesNotExist"}]});
    let rule = json!({"from": [{"namespaceSelector": untainted}]});
    let mut cluster = Cluster::with(json!({"ingress": [rule]}));
    cluster.add(pod("bank", "db", 2));
    cluster.check("Ingress .1 [{.1}]");
}

#[test]
fn equal_peers_share_a_group_that_changes_alone() {
    let peers = json!([{"namespaceSelector": {"matchLabels": {"trusted": "yes"}}}]);
    let spec = json!({"ingress": [{"from": peers}], "egress": [{"to": peers}]});
    let mut cluster = Cluster::with(spec);
    cluster.add(pod("bank", "db", 2));
    cluster.check("Ingress .1 [{}] Egress .1 [{}]");
    let bank = from_value(json!({"metadata": {"labels": {"trusted": "yes"}}})).unwrap();
    cluster.planner.set_namespace("bank", Some(&bank));

    let before = cluster.planner.ruleset();
    cluster.add(pod("bank", "cache", 3));
    cluster.check("Ingress .1 [{.2 .3}] Egress .1 [{.2 .3}]");
    let (after, key) = (cluster.planner.ruleset(), (Direction::Ingress, address(1)));
    assert!(Arc::ptr_eq(&before.filters[&key], &after.filters[&key]));
    assert_eq!(after.groups.len(), 1);

    cluster.policy("shop", json!({}));
    assert!(cluster.planner.ruleset().groups.is_empty());
}

#[test]
fn the_dns_server_counts_as_kube_dns() {
    let system = json!({"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}});
    let labels = json!({"matchLabels": {"k8s-app": "kube-dns"}});
    let kube_dns = json!([{"namespaceSelector": system, "podSelector": labels}]);
    for (rule, expected) in [
        (json!({"to": kube_dns}), [true, true]),
        (json!({"to": kube_dns, "ports": [{"port": "dns-tcp"}]}), [false, true]),
        (json!({"ports": [{"port": 53, "protocol": "UDP"}]}), [true, false]),
        (json!({"to": [{"ipBlock": {"cidr": "10.96.0.10/32"}}]}), [true, true]),
        (json!({"to": [{"podSelector": labels}]}), [false, false]),
        (json!({"ports": [{"port": 5300}]}), [false, false]),
    ] {
        let ruleset = Cluster::with(json!({"egress": [rule]})).with_resolver().planner.ruleset();
        let filter = &ruleset.filters[&(Direction::Egress, address(1))];
        assert_eq!([filter[0].allows, filter[1].allows], expected, "{rule}");
    }

    let mut cluster = Cluster::with(json!({"podSelector": app("other")})).with_resolver();
    let rule = json!({"from": [{"namespaceSelector": {}}], "ports": [{"port": "dns-tcp"}]});
    cluster.policy("kube-system", json!({"ingress": [rule]}));
    cluster.check(
        "Ingress .254 [not any Udp 5300-5300, {.1} Tcp 5300-5300, not any Tcp 5300-5300, any]",
    );
}
