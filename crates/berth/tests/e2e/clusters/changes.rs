//! What happens to the cluster `dev` over time: nodes come and go, it stops, and its host reboots.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};

use berth_network::Namespace;
use berth_rig::{eventually, sh};
use serde_json::json;

use super::{Dev, await_page, check_web_is_reached, server};
use crate::download::failure;
use crate::host::{kill, parts, pids, pod};

const ADDRESSES: &str = "get nodes -o jsonpath={.items[*].status.addresses[0].address}";

pub fn check_resizing(dev: &Dev) {
    assert_eq!(dev.cluster("add-node dev --node-label new=yes"), "Added node dev-node-3\n");
    assert_eq!(dev.kube.run("get nodes -o name -l tier=web,new=yes"), "node/dev-node-3\n");
    dev.on_node(3, "test -e /shared/note");
    dev.kube.apply(server("guarded", 3, json!({})));
    dev.kube.run("create poddisruptionbudget guard --selector=app=guarded --min-available=1");
    dev.kube.await_field("poddisruptionbudget/guard", "/status/currentHealthy", 1);
    dev.await_output("get --raw /api/v1/namespaces/default/pods/guarded:80/proxy/", "guarded\n");

    // On a slow machine, the time may be up before the first eviction has been refused.
    eventually("the budget to be named", || {
        let refusal = failure(&mut dev.command("remove-node dev node-3 --timeout 1s"));
        refusal.contains("default/guarded: Cannot evict").then_some(()).ok_or(refusal)
    });
    assert!(dev.kube.get("pod/guarded")["metadata"]["deletionTimestamp"].is_null());
    assert!(dev.kube.get("node/dev-node-3")["spec"]["unschedulable"].is_null());

    dev.kube.run("delete poddisruptionbudget guard");
    // The first node is also the one that Services were routed to.
    for node in ["node-3", "dev-node-0"] {
        dev.cluster(&format!("remove-node dev {node} --timeout 60s"));
    }
    assert_eq!(dev.kube.run("get nodes -o name"), "node/dev-node-1\nnode/dev-node-2\n");
    assert!(dev.kube.get("pod/guarded").is_null());
    assert_eq!(pids(&["--node-name"]).len(), 2);
    let folder = dev.host.state.join("clusters/dev");
    let left = "find /sys/fs/cgroup . -name '*node-[03]*' ! -path './logs/*'";
    assert_eq!(sh(&format!("cd {}; {left} 2>/dev/null || true", folder.display())), "");
    check_web_is_reached(dev);
}

pub fn check_stop_and_start(dev: &Dev) {
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
    dev.kube.apply(json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": {"name": "data"}, "spec": claim,
    }));
    let hook = json!({"preStop": {"exec": {"command": ["sh", "-c", "echo ended >>/data/life"]}}});
    let spec = json!({
        "restartPolicy": "OnFailure",
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
        "container": {"volumeMounts": [{"name": "data", "mountPath": "/data"}], "lifecycle": hook},
    });
    dev.kube.apply(pod("store", "echo began >>/data/life; sleep 600", spec));
    dev.kube.apply(pod("once", "sleep 600", json!({})));
    await_life(dev, "began\n");
    dev.kube.await_field("pod/once", "/status/phase", "Running");
    let (addresses, listed) = (dev.kube.run(ADDRESSES), dev.cluster("list"));

    for _ in 0..2 {
        dev.cluster("stop dev --timeout 60s");
    }
    assert_eq!(dev.cluster("list"), listed.replace("running", "stopped"));
    assert!(pids(&["--data-dir=etcd"]).is_empty() && pids(&["sleep", "600"]).is_empty());
    assert!(failure(&mut dev.command("add-node dev")).contains("berth cluster start dev"));
    let taken = failure(&mut dev.command("create other --port 8080:80"));
    assert!(taken.contains("127.0.0.1:8080 belongs to the cluster dev"), "{taken}");
    let squatter = TcpListener::bind("127.0.0.1:8080").unwrap();
    assert!(failure(&mut dev.command("start dev")).contains("127.0.0.1:8080 is in use"));
    drop(squatter);

    dev.cluster("create other --merge-kubeconfig --no-ingress");
    dev.cluster("start dev --timeout 5m");
    assert_eq!(dev.cluster("start dev"), "Cluster dev is already running\n");
    assert_eq!(dev.with_own_kubeconfig("get nodes -o name"), "node/other-node-0\n");
    assert!(failure(&mut dev.command("remove-node other node-0")).contains("the only node"));
    dev.cluster("delete other");
    assert_eq!(dev.with_own_kubeconfig(ADDRESSES), addresses);
    assert_eq!(dev.cluster("list"), listed);
    await_life(dev, "began\nended\nbegan\n");
    // It exited with 0 when it was asked to end, and yet its work was not done.
    dev.kube.await_field("pod/once", "/status/phase", "Failed");
    check_web_is_reached(dev);
}

/// The host comes back with a route into the nodes' range.
pub fn check_reboot(dev: &Dev) {
    let addresses = dev.kube.run(ADDRESSES);
    kill(&["cluster", "supervise", "dev"]);
    eventually("the cluster's processes and cgroups to go", || {
        let left = sh("cd /sys/fs/cgroup
            kill -9 $(find . -path '*/berth-*' -name cgroup.procs -exec cat {} +) || true
            find . -depth -type d -path '*/berth-*' -exec rmdir {} + 2>&1 || true");
        left.is_empty().then_some(()).ok_or(left)
    });
    let state = dev.host.state.display();
    let stamp = r#"s/"boot":"[^"]*"/"boot":"earlier"/"#;
    sh(&format!("find {state} -name '*.json' -type f -exec sed -i '{stamp}' {{}} +"));
    sh("nft flush ruleset; ip route flush proto 98");
    let old: Ipv4Addr = addresses.split(' ').next().unwrap().parse().unwrap();
    sh(&format!("ip route add {old} dev eth0"));
    assert!(dev.cluster("list").contains("stopped"));

    let (status, _, said) = parts(dev.command("start dev").output().unwrap());
    assert!(status == 0 && said.contains("the nodes have moved to"), "{said}");
    assert_ne!(dev.kube.run(ADDRESSES), addresses);
    sh(&format!("ip route del {old} dev eth0"));
    await_life(dev, "began\nended\nbegan\nbegan\n");
    assert_eq!(dev.on_node(1, "cat /kept-on-a-node/new"), "pod\n");
    assert_eq!(fs::read_to_string(dev.project.join("shared/new")).unwrap(), "pod\n");
    check_web_is_reached(dev);
    await_page(&Namespace::current().unwrap(), "127.0.0.1:8081", "batch");
    dev.kube.run("get --raw /apis/metrics.k8s.io/v1beta1");
}

#[track_caller]
fn await_life(dev: &Dev, expected: &str) {
    dev.await_output("exec store -- cat /data/life", expected);
}
