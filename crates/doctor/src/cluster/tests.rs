//! The states that are slow or impossible to bring about in a real cluster. The end-to-end tests
//! have the rest.

use serde_json::{Value, json};

use super::{Scope, Snapshot};
use crate::Report;

const LONG_AGO: &str = "2020-01-01T00:00:00Z";

fn merge(base: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) => fields.into_iter().for_each(|(key, it)| merge(&mut base[key], it)),
        other => *base = other,
    }
}

/// A pod on the node `a`, whose one container is in `state`.
fn pod(name: &str, state: Value, patch: Value) -> Value {
    let ready = state.get("running").is_some();
    let mut pod = json!({
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "shop", "uid": name, "creationTimestamp": LONG_AGO},
        "spec": {"nodeName": "a", "containers": [{"name": "app"}]},
        "status": {
            "phase": if ready { "Running" } else { "Pending" },
            "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }}],
            "containerStatuses": [{"name": "app", "ready": ready, "state": state}],
        },
    });
    merge(&mut pod, patch);
    pod
}

fn running(name: &str, patch: Value) -> Value {
    pod(name, json!({"running": {"startedAt": LONG_AGO}}), patch)
}

fn creating(name: &str) -> Value {
    pod(name, json!({"waiting": {"reason": "ContainerCreating"}}), json!({}))
}

/// Its log is its termination message.
fn crashed(name: &str, log: &str, patch: Value) -> Value {
    pod(name, json!({"terminated": {"exitCode": 1, "reason": "Error", "message": log}}), patch)
}

fn unscheduled(name: &str, said: &str, spec: Value) -> Value {
    let conditions = json!([{"type": "PodScheduled", "status": "False", "message": said}]);
    let status = json!({"conditions": conditions, "containerStatuses": null});
    let mut pod = pod(name, json!({}), json!({"spec": {"nodeName": null}, "status": status}));
    merge(&mut pod["spec"], spec);
    pod
}

fn node(name: &str, ready: (&str, &str), taints: Value) -> Value {
    let conditions = json!([{"type": "Ready", "status": ready.0, "message": ready.1}]);
    let status = json!({"conditions": conditions, "allocatable": {"cpu": "2", "pods": "110"}});
    json!({"kind": "Node", "metadata": {"name": name}, "spec": {"taints": taints}, "status": status})
}

fn warning(pod: &str, reason: &str, message: &str) -> Value {
    json!({"kind": "Event", "metadata": {}, "involvedObject": {"uid": pod}, "type": "Warning",
        "reason": reason, "message": message})
}

/// `expected` has a line for each finding, in order: its code, and words that it holds.
#[track_caller]
fn check(objects: &[Value], expected: &[&str]) {
    fn all<K: serde::de::DeserializeOwned>(objects: &[Value], kind: &str) -> Vec<K> {
        let objects = objects.iter().filter(|object| object["kind"] == kind);
        objects.map(|object| serde_json::from_value(object.clone()).unwrap()).collect()
    }
    let mut snapshot = Snapshot::new(all(objects, "Pod"));
    (snapshot.nodes, snapshot.has_every_pod) = (Some(all(objects, "Node")), true);
    snapshot.add_events(all(objects, "Event"));
    let report = Report::new(snapshot.findings(&Scope::Cluster));
    let text = report.to_string();
    assert_eq!(report.findings().len(), expected.len(), "{text}");
    for (shown, expected) in text.split("\n\n").zip(expected) {
        assert!(expected.split("; ").all(|words| shown.contains(words)), "{expected}\n{text}");
    }
}

#[test]
fn a_crashing_agent_is_the_cause_of_its_node_and_of_all_that_waits() {
    let said = "container runtime network not ready: cni plugin not initialized";
    let taint = json!([{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]);
    check(
        &[
            node("a", ("False", said), taint),
            creating("web"),
            warning("web", "NetworkNotReady", said),
            unscheduled("dns", "0/1 nodes are available", json!({})),
            crashed(
                "kube-flannel-x",
                "node \"a\" pod cidr not assigned",
                json!({"spec": {"hostNetwork": true}}),
            ),
        ],
        &[
            "node-has-no-pod-cidr (confirmed); the pod shop/kube-flannel-x; holds up the node a and 2 pods",
        ],
    );
}

#[test]
fn a_silent_node_explains_its_pods() {
    let deleted = running("old", json!({"metadata": {"deletionTimestamp": LONG_AGO}}));
    let objects =
        [node("a", ("Unknown", "Kubelet stopped posting"), json!([])), deleted, creating("new")];
    check(&objects, &["node-unavailable (confirmed); stopped reporting; 2 pods"]);
}

#[test]
fn a_missing_proxy_is_certain_only_where_it_would_be_a_pod() {
    let client = crashed("dns", "dial tcp 10.96.0.1:443: i/o timeout", json!({}));
    let host = json!({"spec": {"hostNetwork": true}});
    check(std::slice::from_ref(&client), &["service-proxy-missing (suspected)"]);
    let server = running("kube-apiserver-a", host.clone());
    check(
        &[client.clone(), server],
        &["service-proxy-missing (confirmed); no pod on a is kube-proxy"],
    );
    let proxy = crashed("kube-proxy-x", "the gizmo broke", host);
    check(&[client, proxy], &["unknown; kube-proxy-x; the gizmo broke; holds up the pod shop/dns"]);
}

#[test]
fn a_full_range_is_no_leak() {
    let full = "no IP addresses available in range set: 10.0.0.1-10.0.0.2";
    let mut objects = vec![creating("late"), warning("late", "FailedCreatePodSandBox", full)];
    check(&objects, &["ipam-leaked-leases (confirmed); hold 0 of its 1"]);
    objects.push(running("early", json!({"status": {"podIP": "10.0.0.2"}})));
    check(&objects, &["address-range-full (confirmed); hold 1 of its 1"]);
}

#[test]
fn like_unknown_failures_are_one_finding_and_others_are_apart() {
    let event = |pod: &str, id: u32, why: &str| {
        warning(pod, "FailedCreatePodSandBox", &format!("sandbox {id}f for {pod}: {why}"))
    };
    check(
        &[
            creating("one"),
            creating("two"),
            creating("three"),
            event("one", 1, "too cold"),
            event("two", 2, "subnet.env: no such file or directory"),
            event("two", 2, "too cold"),
            event("three", 3, "too hot"),
        ],
        &["unknown; too cold; 2 pods", "unknown; too hot"],
    );
}

#[test]
fn what_is_over_is_no_finding() {
    let owner = json!({"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j", "controller": true}]});
    let attempt =
        |name, phase| crashed(name, "", json!({"metadata": owner, "status": {"phase": phase}}));
    check(&[attempt("first", "Failed")], &["unknown; the Job shop/j exits with 1"]);
    check(&[attempt("first", "Failed"), attempt("second", "Succeeded")], &[]);
    check(&[running("web", json!({})), warning("web", "FailedMount", "stale file handle")], &[]);
    let mut new = creating("new");
    new["metadata"]["creationTimestamp"] = json!(jiff::Timestamp::now());
    check(&[new], &[]);
    check(&[creating("old")], &["unknown; does not start; --host` on a"]);
}

#[test]
fn a_finalizer_is_named() {
    let metadata = json!({"deletionTimestamp": LONG_AGO, "finalizers": ["example.test/keep"]});
    check(
        &[crashed("web", "", json!({"metadata": metadata}))],
        &["pod-held-by-finalizer; example.test/keep"],
    );
}

#[test]
fn the_advice_is_for_the_node_that_is_nearest_to_fitting() {
    let taint = |key: &str| json!([{"key": key, "effect": "NoSchedule"}]);
    let cpu = |cpu: &str| json!({"containers": [{"name": "app", "resources": {"requests": {"cpu": cpu}}}]});
    let master = node("master", ("True", ""), taint("node-role.kubernetes.io/control-plane"));
    let (worker, busy) =
        (node("a", ("True", ""), json!([])), running("busy", json!({"spec": cpu("1500m")})));
    let waiting = |said, spec| unscheduled("web", said, spec);
    check(
        &[master.clone(), worker.clone(), busy, waiting("0/2", cpu("1"))],
        &["a has 500m of its 2 cpu free; master has the taint; to 500m or less"],
    );
    check(
        &[master, waiting("0/1", json!({}))],
        &["control-plane\", operator: Exists, effect: NoSchedule"],
    );
    let cordoned = node("a", ("True", ""), taint("node.kubernetes.io/unschedulable"));
    check(&[cordoned, waiting("0/1", json!({}))], &["kubectl uncordon a"]);
    let said = "0/1 nodes are available: 1 node(s) didn't match pod anti-affinity rules.";
    check(&[worker, waiting(said, json!({}))], &["pod-unschedulable; run fewer replicas"]);
    check(&[waiting("", json!({"schedulingGates": [{"name": "quota"}]}))], &["the gate quota"]);
}
