//! A network that a DaemonSet installs on two nodes, and then works.

use berth_rig::{eventually, require, run, scratch, sealed};
use serde_json::json;

use super::{Site, assert_has, pod};
use crate::host::{Host, parts};

/// Answers each request with the client's address.
const SERVE: &str = r#"mkdir -p /tmp/cgi-bin; cd /tmp
printf '#!/bin/sh\necho; echo $REMOTE_ADDR' >cgi-bin/me; chmod +x cgi-bin/me; httpd -f -p 0.0.0.0:80"#;

const LEASES: &str = "/var/lib/cni/networks";

#[test]
fn a_daemonset_installs_the_reference_plugins() {
    sealed(|| {
        require("iptables", "iptables");
        let config = scratch().join("cluster.yaml");
        std::fs::write(&config, "nodes: 2\nnetwork: cni\n").unwrap();
        let site = Site::create(Host::new(), &["--config", config.to_str().unwrap()]);
        let message = site.await_condition("Ready", "False", "CniConfigMissing");
        assert_has(&message, &["/etc/cni/net.d has no .conflist", "Fix: install one"]);

        let ports = json!([{"containerPort": 80, "hostPort": 8080}]);
        let mut web =
            pod("web", SERVE, json!({"restartPolicy": "Always", "container": {"ports": ports}}));
        web["metadata"]["labels"] = json!({"app": "web"});
        web["metadata"]["annotations"] = json!({"kubernetes.io/ingress-bandwidth": "10M"});
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
            "spec": {"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80, "nodePort": 30080}]},
        });
        let near = pod("near", "sleep 600", json!({"hostUsers": false}));
        let far = pod("far", "sleep 600", json!({"nodeName": "dev-node-1"}));
        site.kube.apply(format!("{web}\n{service}\n{near}\n{far}"));
        site.await_held("web", "CniConfigMissing", &[]);

        site.kube.apply(include_str!("agent.yaml"));
        site.await_condition("Ready", "True", "KubeletReady");
        let [web, near, far] = ["web", "near", "far"].map(|name| site.await_running(name));
        assert!(web.starts_with("10.244.0.") && far.starts_with("10.244.1."), "{web}, {far}");
        // These plugins do not speak 1.1.0.
        site.await_event("dev-node-0", "CniConfigLoaded", &["bandwidth, tuning, CNI 1.0.0"]);

        the_chain_has_done_its_work(&site, &web);
        services_work(&site, &near, &far);
        a_policy_is_not_ignored_in_silence(&site);
        pods_keep_their_sandboxes(&site, &web, &near);
        a_reboot_frees_what_it_ends(&site, &web);
    });
}

/// The address at which the server behind `target` sees the pod `client`.
#[track_caller]
fn seen_by(site: &Site, client: &str, target: &str) -> String {
    let url = format!("http://{target}/cgi-bin/me");
    let wget = ["exec", client, "--", "timeout", "5", "wget", "-qO-", &url];
    eventually(&url, || match parts(site.kube.kubectl(&wget).output().unwrap()) {
        (0, address, _) => Ok(address.trim().into()),
        (.., error) => Err(error),
    })
}

fn the_chain_has_done_its_work(site: &Site, web: &str) {
    let inside = site
        .exec("web", "cat /proc/sys/net/ipv4/tcp_keepalive_time /etc/hosts; ping -c1 127.0.0.1");
    assert_has(&inside, &["777\n", &format!("{web}\tweb")]);
    assert_has(&site.sh("tc qdisc"), &["tbf", "rate 10Mbit"]);
    assert_has(&site.sh("iptables -t nat -S"), &[&format!("--to-destination {web}:80")]);
    site.await_sh("curl -sSm 5 --noproxy dev-node-0 dev-node-0:8080/cgi-bin/me");
    assert!(!site.sh("nft list tables | grep services | xargs nft list").contains("8080"));

    // An agent that was there first sees each pod's namespace.
    let agents = "get pods -l app=agent --field-selector spec.nodeName=dev-node-0 -o name";
    let mounts = site.exec(site.kube.run(agents).trim(), "grep -c ' /netns/cni-' /proc/mounts");
    assert_eq!(mounts, "2\n");
    assert!(!std::fs::read_to_string("/proc/1/mounts").unwrap().contains("/run/agent"));
}

fn services_work(site: &Site, near: &str, far: &str) {
    assert_eq!(seen_by(site, "near", "web"), near);
    assert_eq!(seen_by(site, "far", "web.default.svc.cluster.local"), far);
    assert_eq!(seen_by(site, "web", "web.default"), "10.244.0.1");
    // By way of the node that does not have the endpoint, and so must hide the client.
    let other = site.kube.get("pod/far")["status"]["hostIP"].take();
    let other = other.as_str().unwrap();
    let url = format!("{other}:30080/cgi-bin/me");
    assert_eq!(
        run(require("curl", "curl").args(["-sSm", "5", "--noproxy", "*", &url])).trim(),
        other
    );
    let unused = site.exec("near", "timeout 5 nc 10.96.200.200 80 2>&1 || true");
    assert_has(&unused, &["Connection refused"]);
}

fn a_policy_is_not_ignored_in_silence(site: &Site) {
    site.kube.apply(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "deny"},
        "spec": {"podSelector": {"matchLabels": {"app": "web"}}},
    }));
    for subject in ["web", "dev-node-0"] {
        site.await_event(subject, "NetworkPolicyNotEnforced", &["default/deny", "bridge, portmap"]);
    }
    assert_eq!(site.events("near", "NetworkPolicyNotEnforced"), "");
}

fn pods_keep_their_sandboxes(site: &Site, web: &str, near: &str) {
    let before = site.kube.get("pod/web")["status"]["containerStatuses"].take();
    // The oldest version and the older form, with no portmap.
    let ipam = json!({"type": "host-local", "subnet": "10.244.200.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
    let config = json!({"cniVersion": "0.3.1", "name": "newer", "type": "ptp", "ipam": ipam});
    site.install("/etc/cni/net.d/05-newer.conf", config.to_string());
    site.await_event("dev-node-0", "CniConfigLoaded", &["ptp, CNI 0.3.1"]);
    let ports = json!([{"containerPort": 80, "hostPort": 8081}]);
    site.kube.apply(pod("later", SERVE, json!({"container": {"ports": ports}})));
    let later = site.await_running("later");
    assert!(later.starts_with("10.244.200."), "{later}");

    // The next daemon's CHECK finds what has been done to one pod, and leaves it running.
    site.sh(&format!("for ns in /run/netns/cni-*; do nsenter --net=$ns ip address del {near}/24 dev eth0 2>/dev/null || true; done"));
    site.kill_daemon();
    site.await_event("near", "NetworkCheckFailed", &["the plugin bridge failed CHECK"]);
    assert_eq!(seen_by(site, "later", "web"), later);
    site.await_sh("curl -sSm 5 --noproxy dev-node-0 dev-node-0:8081/cgi-bin/me");
    assert_eq!(site.kube.get("pod/web")["status"]["containerStatuses"], before);
    assert_eq!(site.kube.get("pod/near")["status"]["podIP"], near);

    assert_eq!(site.events("web", "NetworkCheckFailed"), "");

    // Each DEL goes to the network that had the ADD.
    site.kube.run("delete pod near later");
    site.await_sh(&format!("[ \"$(cd {LEASES}; ls -d */10.*)\" = pods/{web} ]"));
}

fn a_reboot_frees_what_it_ends(site: &Site, web: &str) {
    site.sh("rm /etc/cni/net.d/05-newer.conf");
    site.kube.run("delete daemonset agent");
    for verb in ["stop", "start"] {
        run(&mut site.host.berth(&["cluster", verb, "dev"]));
    }
    let after = eventually("web to have a new sandbox", || {
        let address = site.kube.get("pod/web")["status"]["podIP"].take();
        address.as_str().filter(|now| *now != web).map(String::from).ok_or(address.to_string())
    });
    site.await_sh(&format!("[ \"$(cd {LEASES}; ls -d */10.*)\" = pods/{after} ]"));
    site.await_sh("[ $(ls /run/netns | wc -l) = 1 ]");
}
