//! What the files source makes of Services, with no node and no kernel.

use std::collections::BTreeMap;

use berth_manifest::Object;
use k8s_openapi::api::core::v1::{Pod, Service};
use serde_json::{Value, json};

use super::allocate::{allocate, inherit};
use super::store::{Outcome, Store};
use super::{endpoints, publish};
use crate::node::NodeFolder;
use crate::view::View;

const RANGE: &str = "10.250.0.0/22";

fn objects(yaml: &str) -> Vec<Object> {
    let documents = berth_manifest::parse("m", yaml.as_bytes()).unwrap();
    let objects = berth_manifest::objects(&documents, "default").unwrap();
    objects.into_iter().map(|located| located.value).collect()
}

fn manifest(name: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{{spec}}}}}\n"
    )
}

fn service(name: &str, spec: &str) -> Service {
    let Some(Object::Service(service)) = objects(&manifest(name, spec)).pop() else { panic!() };
    *service
}

/// On a host where another program has every port from 30100 up.
fn allocated(mut services: Vec<Service>) -> Result<Vec<Service>, String> {
    let rival = |port: &super::ports::Port| (port.number >= 30100).then_some("a program");
    allocate(services.iter_mut().collect(), RANGE.parse().unwrap(), rival)
        .map_err(|fault| fault.summary)?;
    Ok(services)
}

fn node_ports(service: &Service) -> Vec<i32> {
    let ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
    ports.filter_map(|port| port.node_port).collect()
}

#[test]
fn what_cannot_be_had_is_refused_with_its_reason() {
    let first = "clusterIP: 10.250.0.5, type: LoadBalancer, ports: [{port: 80, nodePort: 30001}]";
    for (spec, expected) in [
        ("clusterIP: 10.250.0.5", "address 10.250.0.5: service default/a has it"),
        ("clusterIP: 10.250.0.10", "address 10.250.0.10: it is the address of DNS"),
        ("clusterIP: 10.96.0.5", "of the service range 10.250.0.0/22"),
        ("clusterIP: 10.250.3.255", "of the service range 10.250.0.0/22"),
        ("type: LoadBalancer", "port 80/TCP: service default/a has it"),
        ("type: NodePort, ports: [{port: 1, nodePort: 30001}]", "service default/a has it"),
        ("type: NodePort, ports: [{port: 1, nodePort: 30100}]", "30100/TCP: a program has it"),
    ] {
        let ports = if spec.contains("ports") { "" } else { ", ports: [{port: 80}]" };
        let both = vec![service("a", first), service("b", &format!("{spec}{ports}"))];
        let refusal = allocated(both).unwrap_err();
        assert!(refusal.ends_with(expected), "{refusal}");
    }
}

#[test]
fn every_address_but_that_of_dns_is_given_once() {
    let template = service("a", "ports: [{port: 80}]");
    let many = |count: usize| {
        let mut all = vec![template.clone(); count];
        (all.iter_mut().zip(0..)).for_each(|(each, n)| each.metadata.name = Some(format!("s{n}")));
        allocated(all)
    };
    let given = many(1021).unwrap().into_iter().map(|each| each.spec.unwrap().cluster_ip.unwrap());
    let given: std::collections::BTreeSet<_> = given.collect();
    assert!(given.len() == 1021 && !given.contains("10.250.0.10"));
    assert!(many(1022).unwrap_err().starts_with("no address of 10.250.0.0/22 is free"));
}

#[test]
fn node_ports_avoid_the_hosts_and_outlive_edits() {
    let ports = "{name: a, port: 53}, {name: b, port: 53, protocol: UDP}, {name: c, port: 80}";
    let old = service("a", &format!("type: NodePort, ports: [{ports}]"));
    let old = allocated(vec![old]).unwrap().remove(0);
    let [tcp, udp, web] = node_ports(&old)[..] else { panic!("{old:?}") };
    assert!(tcp == udp && tcp != web && [tcp, web].iter().all(|n| (30086..30100).contains(n)));

    let edited = |spec: &str| {
        let mut new = service("a", spec);
        inherit(new.spec.as_mut().unwrap(), old.spec.as_ref().unwrap());
        assert_eq!(new.spec.as_ref().unwrap().cluster_ip, old.spec.as_ref().unwrap().cluster_ip);
        node_ports(&new)
    };
    let renamed = "type: LoadBalancer, ports: [{name: c, port: 81}, {name: dns, port: 53}]";
    assert_eq!(edited(renamed), [web, tcp]);
    let taken = format!("type: NodePort, ports: [{{name: a, port: 53, nodePort: {web}}}, ");
    assert_eq!(edited(&(taken + "{name: c, port: 80}]")), [web]);
    assert_eq!(edited("ports: [{name: c, port: 80}]"), [0; 0]);
}

#[test]
fn addresses_are_stored_and_follow_a_new_range() {
    let folder = tempfile::tempdir().unwrap();
    let folder = NodeFolder::new(folder.path().into());
    // As it was written before there were Services.
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {"name": "old", "namespace": "shop"}});
    let record = json!({"version": 1, "boot": "", "record": [map]});
    std::fs::write(super::store::path(&folder), record.to_string()).unwrap();

    let apply = |spec| {
        let (mut store, web) = (Store::open(&folder).unwrap(), objects(&manifest("web", spec)));
        let outcomes = store.apply(web, false, RANGE.parse().unwrap()).unwrap();
        (outcomes[0].1, store.service_address().unwrap().to_string())
    };
    let fixed = "10.250.1.7".to_owned();
    assert_eq!(apply("clusterIP: 10.250.1.7, ports: [{port: 80}]").0, Outcome::Created);
    assert_eq!(apply("ports: [{port: 80}]"), (Outcome::Unchanged, fixed.clone()));
    assert_eq!(apply("ports: [{port: 81}]"), (Outcome::Configured, fixed));

    Store::open(&folder).unwrap().settle_in("172.24.8.0/22".parse().unwrap()).unwrap();
    let (store, view) = (Store::open(&folder).unwrap(), View::default());
    assert_eq!(store.service_address(), Some([172, 24, 9, 7].into()));

    publish::objects(&view, &store, &BTreeMap::new(), [192, 0, 2, 1].into());
    let labels = view.namespaces.all().into_iter().map(|each| json!(each.metadata.labels));
    let label = |name| json!({"kubernetes.io/metadata.name": name});
    assert_eq!(labels.collect::<Vec<_>>(), ["default", "kube-system", "shop"].map(label));
}

/// A ready pod with the label `app: web` and the port `http`, but for the JSON pointers in `edits`.
fn pod(last_byte: u8, edits: &[(&str, Value)]) -> Pod {
    let mut pod = json!({
        "metadata": {"namespace": "default", "labels": {"app": "web"}, "deletionTimestamp": null},
        "spec": {"hostname": "db", "subdomain": null, "containers": [{"name": "main",
            "ports": [{"name": "http", "containerPort": 80, "protocol": "TCP"}]}]},
        "status": {"phase": "Running", "podIP": format!("10.0.0.{last_byte}"),
            "conditions": [{"type": "Ready", "status": "True"}]},
    });
    edits.iter().for_each(|(at, value)| *pod.pointer_mut(at).unwrap() = value.clone());
    serde_json::from_value(pod).unwrap()
}

/// A line for each endpoint: its address, ports, conditions and hostname.
fn listed(spec: &str, pods: &[Pod]) -> Vec<String> {
    let mut lines = Vec::new();
    for slice in endpoints::slices(&service("web", spec), pods.iter()) {
        let ports: Vec<_> = slice.ports.iter().flatten().filter_map(|port| port.port).collect();
        for endpoint in slice.endpoints {
            let all = endpoint.conditions.unwrap();
            let words =
                [(all.ready, "ready"), (all.serving, "serving"), (all.terminating, "ending")];
            let words = words.iter().filter(|(is, _)| is.unwrap()).map(|(_, word)| *word);
            let words: Vec<_> = words.chain(endpoint.hostname.as_deref()).collect();
            lines.push(format!("{} {ports:?} {}", endpoint.addresses[0], words.join(" ")));
        }
    }
    lines.sort();
    lines
}

#[test]
fn endpoints_follow_the_selector_and_the_statuses() {
    let port = "/spec/containers/0/ports/0";
    let pods = [
        pod(1, &[("/spec/subdomain", json!("web"))]),
        pod(2, &[(&format!("{port}/containerPort"), json!(8080))]),
        pod(3, &[(&format!("{port}/protocol"), json!("UDP"))]),
        pod(4, &[("/status/conditions/0/status", json!("False"))]),
        pod(5, &[("/metadata/deletionTimestamp", json!("2025-01-01T00:00:00Z"))]),
        pod(6, &[("/status/phase", json!("Succeeded"))]),
        pod(7, &[("/status/podIP", Value::Null)]),
        pod(8, &[("/metadata/labels/app", json!("other"))]),
        pod(9, &[("/metadata/namespace", json!("other"))]),
    ];
    assert_eq!(
        listed("selector: {app: web}, ports: [{port: 1, targetPort: http}]", &pods),
        [
            "10.0.0.1 [80] ready serving db",
            "10.0.0.2 [8080] ready serving",
            "10.0.0.3 [] ready serving",
            "10.0.0.4 [80] ",
            "10.0.0.5 [80] serving ending",
        ]
    );
    let eager = "selector: {app: web}, clusterIP: None, publishNotReadyAddresses: true";
    assert_eq!(
        listed(eager, &pods[3..]),
        ["10.0.0.4 [] ready", "10.0.0.5 [] ready serving ending"]
    );
    assert_eq!(listed("ports: [{port: 80}]", &pods), [""; 0]);
}
