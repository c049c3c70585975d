//! Pods across nodes, on a host where other programs have their own ideas about the network.

use berth_rig::{eventually, run, sealed, sh};
use serde_json::json;

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, kill, parts, pod, succeeded};
use crate::kube::{Kube, programs};

/// Serves a file that takes many full-size packets.
const SERVER: &str = "mkdir /www; head -c 500000 /dev/zero >/www/file; httpd -f -p 80 -h /www";

fn fetch(address: &str) -> String {
    format!("timeout 5 wget -qO- http://{address}/file | wc -c")
}

#[track_caller]
fn await_text(expected: &str, read: impl Fn() -> String) {
    eventually(expected, || Some(read()).filter(|text| text.contains(expected)).ok_or_else(&read));
}

fn service() -> serde_json::Value {
    let spec = json!({"selector": {"app": "server"}, "ports": [{"port": 80}]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec})
}

fn server(spec: serde_json::Value) -> serde_json::Value {
    let mut server = pod("server", SERVER, spec);
    server["metadata"]["labels"] = json!({"app": "server"});
    server
}

#[test]
fn a_vxlan_cluster_carries_traffic_names_the_firewall_and_repairs_itself() {
    sealed(|| {
        let host = Host::new();
        sh("iptables -P FORWARD DROP; ip link set eth0 mtu 1400");
        let before = footprint();
        let kubeconfig = host.state.join("clusters/dev/kubeconfig");
        let kube = Kube { kubeconfig, programs: programs(&host) };
        let mut create = host.berth(&["cluster", "create", "dev", "--nodes=2", "--routing=vxlan"]);
        let created = create.env("BERTH_CONTROL_PLANE_DIR", &kube.programs).output().unwrap();
        let (status, _, said) = parts(created);
        assert!(status == 0 && said.contains("iptables -I FORWARD -i b"), "{said}");

        kube.apply(server(json!({"nodeName": "dev-node-0"})));
        kube.apply(service());
        kube.apply(pod("client", "sleep 999", json!({"nodeName": "dev-node-1"})));
        kube.await_field("pod/client", "/status/phase", "Running");
        let server = kube.await_field("pod/server", "/status/phase", "Running");
        let in_client =
            |script: &str| run(&mut kube.kubectl(&["exec", "client", "--", "sh", "-c", script]));
        let on = |node: &str, script: &str| {
            run(&mut host.berth(&["cluster", "exec", "dev", node, "--", "sh", "-c", script]))
        };
        let addresses = [&server["status"]["podIP"], &kube.get("service/web")["spec"]["clusterIP"]]
            .map(|address| address.as_str().unwrap().to_owned());
        let works = || {
            for address in &addresses {
                await_text("500000", || in_client(&fetch(address)));
                let curl = format!("curl -sm 5 http://{address}/file | wc -c");
                await_text("500000", || on("dev-node-1", &curl));
            }
        };
        let events = |reason| kube.run(&format!("get events --field-selector=reason={reason}"));
        works();
        assert_eq!(in_client("cat /sys/class/net/eth0/mtu"), "1350\n");
        assert!(on("dev-node-1", &format!("ip route get {}", addresses[0])).contains("dev vx"));
        assert_eq!(events("NetworkRepaired"), "");

        on("dev-node-1", "nft flush ruleset");
        on("dev-node-0", "ip route flush proto 98");
        await_text("Restored what nft removed", || events("NetworkRepaired"));
        await_text("node/dev-node-0", || events("NetworkRepaired"));
        works();

        // The API server is reached through a forwarded port, so only this shows the host's side.
        sh(
            "nft delete table $(nft list tables | grep -o 'inet berth-.*'); ip route flush proto 98",
        );
        let node = server["status"]["hostIP"].as_str().unwrap();
        await_text("masquerade", || sh("nft list ruleset"));
        await_text("uplink", || sh(&format!("ip route get {node} || :")));

        on("dev-node-0", "iptables -P FORWARD DROP");
        kube.apply(json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": "newcomer"},
            "spec": {"podCIDR": "198.18.0.0/24"},
            "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.9"}]},
        }));
        await_text("newcomer are not routed", || events("AddressRangeCollides"));
        await_text("has the policy drop", || events("HostFirewallRejectsPodTraffic"));

        run(&mut host.berth(&["cluster", "delete", "dev"]));
        assert_leaves(&before);
    });
}

#[test]
fn berth_run_repairs_the_pods_of_an_earlier_daemon() {
    sealed(|| {
        let host = Host::new();
        let client = pod("client", "sleep 999", json!({}));
        host.apply(format!("{}\n---\n{}\n---\n{client}", server(json!({})), service()));
        let address = host.await_running("client")["status"]["podIP"].take();
        let works = || await_text("500000", || host.exec("client", &fetch("web")));
        let log = || std::fs::read_to_string(host.state.join("run/daemon.log")).unwrap();
        works();
        kill(&["daemon"]);
        succeeded(host.berth(&["get", "pods"]).output().unwrap());
        works();
        assert!(!log().contains("NetworkRepaired"), "{}", log());

        sh("nft flush ruleset");
        await_text("Restored what nft removed", log);
        let address = address.as_str().unwrap();
        sh(&format!("ip link delete $(ip route get {address} | grep -o 'dev [^ ]*')"));
        await_text("the link b", log);
        works();
    });
}
