//! Services, DNS and policies under `berth run`, where there is no control plane.

use std::net::TcpListener;

use berth_rig::{HOST_ADDRESS, eventually, run, sealed, sh};
use serde_json::{Value, json};

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, feed, kill, parts, pod, succeeded};

const SHOP: &str = "\
{apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: sales}}}
---
apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop, labels: {app: web}}
spec:
  hostname: first
  subdomain: peers
  terminationGracePeriodSeconds: 0
  containers:
    - name: web
      image: localhost/busybox:test
      command: [httpd, -f, -p, '8080', -h, /etc]
      ports: [{name: http, containerPort: 8080}]
      readinessProbe: {exec: {command: [test, '!', -e, /tmp/closed]}, periodSeconds: 1,
        timeoutSeconds: 30, failureThreshold: 1}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec: {type: LoadBalancer, selector: {app: web}, ports: [{port: 80, targetPort: http}]}
---
apiVersion: v1
kind: Service
metadata: {name: peers, namespace: shop}
spec: {clusterIP: None, selector: {app: web}}
";

fn service(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

fn web_service(host: &Host) -> Value {
    let text = run(&mut host.berth(&["get", "service", "web", "-n", "shop", "-o", "json"]));
    serde_json::from_str(&text).unwrap()
}

/// What `script` prints, on the host or in a pod, once that is `expected`.
#[track_caller]
fn await_output(host: &Host, pod: Option<&str>, script: &str, expected: &str) {
    let script = format!("{script} 2>/dev/null || echo failed");
    eventually(&script, || {
        let output = pod.map_or_else(|| sh(&script), |pod| host.exec(pod, &script));
        (output.trim() == expected).then_some(()).ok_or(output)
    });
}

fn get(place: &str) -> String {
    format!("timeout 2 busybox wget -qO- http://{place}/hostname")
}

#[test]
fn a_service_is_reached_every_way_and_keeps_its_addresses() {
    sealed(|| {
        let host = Host::new();
        let before = footprint();
        let visitor = pod("visitor", "sleep 600", json!({}));
        host.apply(&visitor);
        let (_, _, told) = parts(feed(&mut host.berth(&["apply", "-f", "-"]), SHOP));
        let web = web_service(&host);
        let address = web["spec"]["clusterIP"].as_str().unwrap();
        let node_port = format!("{HOST_ADDRESS}:{}", web["spec"]["ports"][0]["nodePort"]);
        assert_eq!(
            told,
            format!(
                "service/web is at web.shop:80 for pods, {address}:80 on this host, \
                 {HOST_ADDRESS}:80 or {node_port} from outside\n\
                 service/peers is at peers.shop for pods, as the addresses of its endpoints\n"
            )
        );
        let table = run(&mut host.berth(&["get", "services", "-A"]));
        let row: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
        assert_eq!(row[..5], ["shop", "web", "LoadBalancer", address, &HOST_ADDRESS.to_string()]);

        host.await_running("visitor");
        for place in ["web.shop", "web.shop.svc.cluster.local", "first.peers.shop:8080"] {
            await_output(&host, Some("visitor"), &get(place), "first");
        }
        for place in [address, &node_port, &HOST_ADDRESS.to_string()] {
            await_output(&host, None, &get(place), "first");
        }

        check_a_restart_has_no_gap(&host, address);
        assert!(host.apply(SHOP).lines().all(|line| line.ends_with("unchanged")));
        assert_eq!(web_service(&host), web);
        check_the_policy(&host, address);

        run(&mut host.berth(&["exec", "-n", "shop", "web", "--", "touch", "/tmp/closed"]));
        await_output(&host, None, &get(address), "failed");
        host.delete(SHOP);
        host.delete(visitor);
        assert_leaves(&before);
    });
}

/// Requests go on while the daemon is killed and another takes over.
fn check_a_restart_has_no_gap(host: &Host, address: &str) {
    let stop = berth_rig::scratch().join("stop");
    let script = format!(
        "until [ -e {} ]; do curl -sSfm 30 -o /dev/null http://{address}/hostname; done",
        stop.display()
    );
    std::thread::scope(|scope| {
        scope.spawn(|| sh(&format!("timeout 120 sh -ec '{script}'")));
        kill(&["daemon"]);
        await_output(host, Some("visitor"), &get("web.shop"), "first");
        std::fs::write(&stop, "").unwrap();
    });
}

fn check_the_policy(host: &Host, address: &str) {
    let policy = |labels: Value| {
        let rule = json!({"from": [{"namespaceSelector": {"matchLabels": labels}}]});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
            "metadata": {"name": "guard", "namespace": "shop"}, "spec": {"ingress": [rule]}})
    };
    host.apply(policy(json!({"team": "sales"})));
    await_output(host, Some("visitor"), &get(address), "failed");
    // No manifest has given this namespace.
    host.apply(policy(json!({"kubernetes.io/metadata.name": "default"})));
    await_output(host, Some("visitor"), &get(address), "first");
    host.delete(policy(json!({})));
}

#[test]
fn what_a_service_cannot_have_is_refused_and_nothing_is_applied() {
    sealed(|| {
        let (host, other) = (Host::new(), Host { state: berth_rig::scratch() });
        let before = footprint();
        let on_node = |port| json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]});
        other.apply(service("theirs", on_node(30001)));
        let listener = TcpListener::bind("127.0.0.1:30002").unwrap();
        for (spec, expected) in [
            (on_node(30001), "30001/TCP: a Service of another state folder has it"),
            (on_node(30002), "30002/TCP: a program on this host has it"),
            (json!({"clusterIP": "10.96.0.5", "ports": [{"port": 80}]}), "service range 10.2"),
        ] {
            let both = format!("{}\n{}", pod("one", "true", json!({})), service("ours", spec));
            let (status, stdout, stderr) = parts(host.run(both));
            assert!(status == 1 && stdout.is_empty() && stderr.contains(expected), "{stderr}");
        }
        drop(listener);

        // As after a reboot, when another program has come first and taken the range.
        let address = || {
            let text = run(&mut other.berth(&["get", "svc", "theirs", "-o", "json"]));
            let service: Value = serde_json::from_str(&text).unwrap();
            service["spec"]["clusterIP"].as_str().unwrap().to_owned()
        };
        let old = address();
        kill(&["daemon"]);
        sh(&format!("ip route flush proto 98; ip route add {old} dev eth0"));
        assert_ne!(address(), old);
        sh(&format!("ip route delete {old}"));
        other.delete(service("theirs", on_node(30001)));
        assert_leaves(&before);
    });
}

#[test]
fn a_foreground_run_finds_pods_by_name_and_leaves_a_shared_namespace() {
    sealed(|| {
        let host = Host::new();
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "a"}});
        let server = pod("server", "httpd -f -p 80 -h /etc", json!({}));
        host.apply(format!("{namespace}\n{server}"));
        host.await_running("server");
        let script =
            format!("grep -q server /etc/hosts && until {}; do sleep 0.1; done", get("server"));
        let client = pod("client", &script, json!({"activeDeadlineSeconds": 60}));
        assert_eq!(succeeded(host.run(format!("{namespace}\n{client}"))), "server\n");
        assert_eq!(host.apply(&namespace), "namespace/a unchanged\n");
    });
}
