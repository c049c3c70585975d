//! From objects to routes, and who wins a frontend.

use std::net::SocketAddr;

use berth_network::services::{Changes, Route};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde_json::{Value, json};

use super::claims::{Claim, Claims, Owner, Rank};
use super::frontends::{self, Plan};
use crate::view::Name;

/// `spec` is merged into that of a Service at 10.96.0.20:80.
fn service(spec: Value) -> Service {
    let mut service = json!({
        "metadata": {"namespace": "shop", "name": "web"},
        "spec": {"clusterIP": "10.96.0.20", "ports": [{"port": 80, "nodePort": 30080}]},
        "status": {"loadBalancer": {"ingress": [
            {"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}, {"hostname": "lb.test"},
        ]}},
    });
    service["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    serde_json::from_value(service).unwrap()
}

/// Each endpoint is the last byte of its address, its node, and its state.
fn slice(ports: Value, endpoints: &[(u8, &str, &str)]) -> EndpointSlice {
    let endpoint = |&(host, node, state): &(u8, &str, &str)| {
        let conditions = match state {
            "ready" => json!({}),
            "unready" => json!({"ready": false, "serving": false}),
            "draining" => json!({"ready": false, "serving": true, "terminating": true}),
            _ => json!({"ready": false, "serving": false, "terminating": true}),
        };
        json!({"addresses": [format!("10.0.0.{host}")], "nodeName": node, "conditions": conditions})
    };
    let endpoints: Vec<_> = endpoints.iter().map(endpoint).collect();
    serde_json::from_value(json!({"addressType": "IPv4", "ports": ports, "endpoints": endpoints}))
        .unwrap()
}

fn plan(spec: Value, endpoints: &[(u8, &str, &str)]) -> Plan {
    frontends::plan(&service(spec), &[&slice(json!([{"port": 8080}]), endpoints)], "here")
}

fn describe(route: &Route) -> String {
    let list = |all: &[SocketAddr]| format!("{all:?}").replace("10.0.0.", "").replace(":8080", "");
    let parts = [
        Some(list(&route.endpoints)),
        route.outside.as_ref().map(|outside| format!("outside {}", list(outside))),
        (!route.draining.is_empty()).then(|| format!("draining {}", list(&route.draining))),
        route.affinity.as_ref().map(|affinity| format!("for {:?}", affinity.timeout)),
        route.sources.as_ref().map(|sources| format!("from {sources:?}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn check(plan: Plan, expected: &[&str]) {
    let line = |claim: &Claim| format!("{} {}", claim.frontend, describe(&claim.route));
    assert_eq!(plan.claims.iter().map(line).collect::<Vec<_>>(), expected);
}

#[test]
fn terminating_endpoints_get_connections_only_when_none_is_ready() {
    let endpoints = [
        (1, "here", "ready"),
        (2, "here", "draining"),
        (3, "here", "unready"),
        (4, "here", "gone"),
    ];
    check(plan(json!({}), &endpoints), &["10.96.0.20:80/TCP [1] draining [2]"]);
    check(plan(json!({}), &endpoints[1..]), &["10.96.0.20:80/TCP [2] draining [2]"]);
    check(plan(json!({}), &endpoints[2..]), &["10.96.0.20:80/TCP []"]);
}

#[test]
fn each_traffic_policy_governs_only_its_own_frontends() {
    let endpoints = [(1, "here", "ready"), (2, "there", "ready")];
    let spec = json!({"type": "NodePort", "internalTrafficPolicy": "Local"});
    check(plan(spec, &endpoints), &["10.96.0.20:80/TCP [1]", "*:30080/TCP [1, 2]"]);
    let spec = json!({"type": "NodePort", "externalTrafficPolicy": "Local"});
    check(plan(spec, &endpoints), &["10.96.0.20:80/TCP [1, 2]", "*:30080/TCP [1, 2] outside [1]"]);
}

#[test]
fn a_draining_node_fails_its_health_check_and_still_serves() {
    let spec = json!({
        "type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 31000,
    });
    let plan = plan(spec, &[(1, "here", "draining"), (2, "there", "ready")]);
    assert_eq!(plan.health.map(|health| (health.port, health.local_endpoints)), Some((31000, 0)));
    assert_eq!(describe(&plan.claims[1].route), "[2] outside [1] draining [1]");
}

#[test]
fn source_ranges_guard_only_the_balancers_addresses() {
    let spec = json!({
        "type": "LoadBalancer",
        "externalIPs": ["203.0.113.9", "127.0.0.1", "fd00::1", "nonsense"],
        "loadBalancerSourceRanges": [" 10.0.0.0/8 ", "nonsense"],
    });
    let lines = [
        "10.96.0.20:80/TCP []",
        "*:30080/TCP []",
        "203.0.113.9:80/TCP []",
        "192.0.2.1:80/TCP [] from [10.0.0.0/8]",
    ];
    check(plan(spec, &[]), &lines);
}

#[test]
fn ports_are_matched_by_name_and_protocol_across_slices() {
    let service = service(json!({"sessionAffinity": "ClientIP", "ports": [
        {"name": "a", "port": 53}, {"name": "b", "port": 53, "protocol": "UDP"},
        {"name": "c", "port": 70000}, {"name": "d", "port": 9, "protocol": "SCTP"},
    ]}));
    let (a, b) =
        (json!({"name": "a", "port": 1}), json!({"name": "b", "port": 2, "protocol": "UDP"}));
    let first = slice(json!([a, b, {"name": "d", "port": 3}]), &[(1, "here", "ready")]);
    let second = slice(json!([a]), &[(2, "here", "ready"), (1, "here", "ready")]);
    let lines = [
        "10.96.0.20:53/TCP [1:1, 2:1] for 10800s",
        "10.96.0.20:53/UDP [1:2] for 10800s",
        "10.96.0.20:9/SCTP [] for 10800s",
    ];
    check(frontends::plan(&service, &[&first, &second], "here"), &lines);
}

#[test]
fn only_the_ipv4_half_of_our_own_services_is_served() {
    let dual = json!({"clusterIP": "fd00::1", "clusterIPs": ["fd00::1", "10.96.0.20"]});
    assert_eq!(frontends::refusal(&service(dual.clone())), None);
    check(plan(dual, &[]), &["10.96.0.20:80/TCP []"]);

    let ipv6 = json!({"type": "NodePort", "clusterIP": "fd00::1"});
    let refusal = frontends::refusal(&service(ipv6.clone())).unwrap();
    assert_eq!(refusal.summary, "berth cannot serve the Service shop/web");
    for spec in [ipv6, json!({"clusterIP": "None"}), json!({"type": "ExternalName"})] {
        check(plan(spec, &[]), &[]);
    }

    let mut foreign = service(json!({}));
    let label = ("service.kubernetes.io/service-proxy-name".into(), "other".into());
    foreign.metadata.labels = Some([label].into());
    check(frontends::plan(&foreign, &[], "here"), &[]);
}

fn winners(changes: Changes) -> Vec<String> {
    changes.values().map(|route| route.as_ref().map_or("none".into(), describe)).collect()
}

#[test]
fn an_external_ip_never_takes_a_cluster_ip_whichever_came_first() {
    let owner = |name| Owner::Service(Name::new("shop", name));
    let thief = json!({"clusterIP": "10.96.0.21", "externalIPs": ["10.96.0.20"]});
    let mut both = [
        (owner("a"), plan(thief, &[(1, "here", "ready")]).claims),
        (owner("b"), plan(json!({}), &[(2, "here", "ready")]).claims),
    ];
    for _ in 0..2 {
        let mut claims = Claims::default();
        let mut set_both = || both.clone().map(|(owner, all)| claims.set(&owner, all)).concat();
        let conflicts = set_both();
        assert!(conflicts[0].starts_with("10.96.0.20:80/TCP leads to the Service shop/b, though"));
        assert_eq!(set_both(), [""; 0]);
        assert_eq!(winners(claims.take_changes()), ["[2]", "[1]"]);
        claims.set(&owner("b"), Vec::new());
        assert_eq!(winners(claims.take_changes()), ["[1]"]);
        claims.set(&owner("a"), Vec::new());
        assert_eq!(winners(claims.take_changes()), ["none", "none"]);
        both.reverse();
    }
}

#[test]
fn the_nodes_dns_server_gives_way_to_a_service_with_endpoints() {
    let (mut claims, owner) = (Claims::default(), Owner::Service(Name::new("shop", "web")));
    let own =
        Claim { rank: Rank::Dns, ..plan(json!({}), &[(9, "here", "ready")]).claims.remove(0) };
    claims.set(&Owner::Dns, vec![own]);
    for (state, winner) in [("unready", "[9]"), ("ready", "[1]")] {
        assert_eq!(claims.set(&owner, plan(json!({}), &[(1, "here", state)]).claims), [""; 0]);
        assert_eq!(winners(claims.take_changes()), [winner]);
    }
}
