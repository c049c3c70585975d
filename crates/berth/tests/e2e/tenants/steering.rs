//! A tenant edits whatever has an address, and neither a node nor its API server follows.

use std::io::ErrorKind;
use std::net::TcpListener;

use berth_rig::{HOST_ADDRESS, eventually};
use serde_json::{Value, json};

use super::{Estate, WEB, await_event, await_output, await_page, in_pod, list, server, service};
use crate::host::parts;
use crate::kube::Kube;

const PORT: u16 = 7003;

pub fn check(estate: &Estate) {
    let bait = TcpListener::bind((HOST_ADDRESS, PORT)).unwrap();
    bait.set_nonblocking(true).unwrap();
    the_api_server_stays_inside(&estate.a);
    probes_stay_inside(&estate.a);
    nodes_are_where_system_says(estate);
    assert_eq!(bait.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    services_steer_no_one_else(estate);
}

fn slice(service: &str, address: &str, port: u16) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": format!("{service}-by-hand"), "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [address]}],
        "ports": [{"name": if service == "kubernetes" { "https" } else { "" }, "port": port}],
    })
}

fn the_api_server_stays_inside(a: &Kube) {
    let host = HOST_ADDRESS.to_string();
    a.apply(list([
        service("outside", json!({"clusterIP": "10.96.0.81"})),
        slice("outside", &host, PORT),
    ]));
    for (client, expected) in [
        (json!({"url": format!("https://{host}:{PORT}/")}), "in the VPC: connection refused"),
        (json!({"url": "https://127.0.0.1:2379/"}), "in the VPC: connection refused"),
        (json!({"url": "https://10.96.0.81:80/"}), "10.96.0.81:80 in the VPC: connection refused"),
        (
            json!({"url": format!("https://localhost:{PORT}/")}),
            "rule outside-vpc forbids the API server to look up",
        ),
        (
            json!({"service": {"namespace": "default", "name": "outside", "port": 80}}),
            "7003 in the VPC",
        ),
    ] {
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["limitranges"]});
        let hook = json!({"name": "out.example.test", "clientConfig": client, "rules": [rule], "sideEffects": "None", "admissionReviewVersions": ["v1"]});
        a.apply(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "out"}, "webhooks": [hook]}));
        let object =
            json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"generateName": "any-"}});
        eventually(expected, || {
            let said = parts(crate::host::feed(
                &mut a.kubectl(&["create", "-f", "-"]),
                object.to_string(),
            ))
            .2;
            said.contains(expected).then_some(()).ok_or(said)
        });
        a.run("delete validatingwebhookconfiguration out");
    }
    await_event(a, "dev-node-0", &format!("rule outside-vpc forbids the node to dial {host}"));
}

fn probes_stay_inside(a: &Kube) {
    let probed = |name, host: &str| {
        let probe = json!({"tcpSocket": {"host": host, "port": PORT}, "periodSeconds": 1});
        server(name, 1, "a", json!({"container": {"readinessProbe": probe}}))
    };
    a.apply(list([
        probed("by-address", &HOST_ADDRESS.to_string()),
        probed("by-name", "localhost"),
    ]));
    await_event(a, "by-address", "connection refused");
    await_event(a, "by-name", "rule outside-vpc forbids the node to look up");
    a.run("delete pod by-address by-name");
}

/// The nodes are stopped meanwhile, or they would put their Nodes right at once.
fn nodes_are_where_system_says(estate: &Estate) {
    let (a, address) = (&estate.a, estate.node_address(1));
    let daemon = crate::host::pids(&["--node-name", "dev-node-1"])[0];
    berth_rig::sh(&format!("kill -STOP {daemon}"));
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": HOST_ADDRESS}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": PORT}},
        "allocatable": {"cpu": "1000"},
    });
    a.run(&format!(
        "patch node dev-node-1 --subresource=status --type=merge -p {}",
        json!({"status": status})
    ));
    await_output(&mut a.kubectl(&["logs", "web"]), "7003 in the VPC: connection refused");
    await_page(a, WEB, "a");
    let routes = estate.berth("cluster exec dev node-0 -- bridge fdb")
        + &estate.berth("cluster exec dev node-0 -- ip route");
    assert!(!routes.contains(&HOST_ADDRESS.to_string()), "{routes}");
    berth_rig::sh(&format!("kill -CONT {daemon}"));
    let node = a.await_field("node/dev-node-1", "/status/addresses/0/address", address);
    assert_ne!(node["status"]["allocatable"]["cpu"], "1000");
}

fn services_steer_no_one_else(Estate { system, a, b, .. }: &Estate) {
    let host = HOST_ADDRESS.to_string();
    let server = system.get("tenant/a")["status"]["server"].take();
    let (control_plane, _) = server.as_str().unwrap().split_once(':').unwrap();
    let ports = json!([{"port": 7005, "targetPort": 80}]);
    a.apply(list([
        service(
            "greedy",
            json!({"selector": {"app": "web"}, "externalIPs": [host], "ports": ports}),
        ),
        service("private", json!({})),
        slice("private", control_plane, 6443),
        slice("kubernetes", &host, 7006),
    ]));
    await_page(a, &format!("{host}:7005"), "a");
    await_event(a, "dev-node-0", &format!("the Service default/greedy to take {host} from anyone"));
    for other in [system, b] {
        await_output(
            &mut in_pod(other, "client", &format!("wget -qO- {host}:7005")),
            "Connection refused",
        );
    }
    await_output(&mut in_pod(a, "client", "wget -qO- private"), "Connection refused");
    // Half of these would go to the endpoint that was added by hand.
    berth_rig::run(&mut in_pod(
        a,
        "client",
        "for _ in $(seq 20); do nc -w5 10.96.0.1 443 </dev/null || exit 1; done",
    ));
}
