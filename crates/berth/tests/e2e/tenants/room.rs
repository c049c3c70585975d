//! How the tenants divide a node.

use berth_rig::{eventually, sh};
use serde_json::{Value, json};

use super::{Estate, address_of, list, server};
use crate::host::pod;

fn requesting(name: &str, resource: &str, amount: &str) -> Value {
    server(name, 0, "big", json!({"container": {"resources": {"requests": {resource: amount}}}}))
}

pub fn check(estate: &Estate) {
    only_one_has_the_last_room(estate);
    a_quota_holds(estate);
}

fn only_one_has_the_last_room(estate: &Estate) {
    let Estate { system, a, b, .. } = estate;
    let (node, cpu) = ("node/dev-node-0", "/status/allocatable/cpu");
    let whole = system.get(node)["status"]["capacity"]["cpu"].take();
    let most = format!("{}m", whole.as_str().unwrap().parse::<u32>().unwrap() * 1000 - 250);
    std::thread::scope(|scope| {
        for kube in [a, b] {
            scope.spawn(|| kube.apply(requesting("big", "cpu", &most)));
        }
    });
    let (winner, loser) = eventually("one to run and one to fail", || {
        let [of_a, of_b] = [a, b].map(|kube| kube.get("pod/big")["status"].take());
        match [&of_a, &of_b].map(|status| status["reason"].as_str().or(status["phase"].as_str())) {
            [Some("Running"), Some("OutOfcpu")] => Ok((a, b)),
            [Some("OutOfcpu"), Some("Running")] => Ok((b, a)),
            other => Err(format!("{other:?}")),
        }
    });
    assert!(loser.run("get pod big").contains(" OutOfcpu "));
    loser.await_field(node, cpu, "250m");
    system.await_field(node, cpu, "250m");
    assert_eq!(winner.get(node).pointer(cpu), Some(&whole));

    // Its scheduler now knows, and takes the other node.
    let mut replacement = requesting("replacement", "cpu", &most);
    replacement["spec"]["nodeName"].take();
    loser.apply(replacement);
    address_of(loser, "replacement");
    assert_eq!(loser.get("pod/replacement")["spec"]["nodeName"], "dev-node-1");
    winner.run("delete pod big");
    loser.run("delete pod big replacement");
    loser.await_field(node, cpu, whole);
}

fn a_quota_holds(estate: &Estate) {
    let (b, node) = (&estate.b, "node/dev-node-0");
    let allocatable = b.get(node)["status"]["allocatable"].take();
    assert_eq!([&allocatable["memory"], &allocatable["pods"]], ["1Gi", "20"]);
    estate.grant("b", json!({"quota": {"memory": "64Mi", "cpu": "500m"}}));
    b.await_field(node, "/status/allocatable/memory", "64Mi");

    let above = json!({"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "1"}}});
    let hungry = "dd if=/dev/zero of=/dev/null bs=200M count=1";
    b.apply(list([
        requesting("asks", "memory", "65Mi"),
        pod("takes", hungry, json!({"nodeName": "dev-node-0"})),
        server("limited", 0, "b", json!({"container": above})),
    ]));
    b.await_field("pod/asks", "/status/reason", "OutOfmemory");
    b.await_field("pod/takes", "/status/containerStatuses/0/state/terminated/reason", "OOMKilled");
    address_of(b, "limited");
    let limits = sh(
        "cat $(find /sys/fs/cgroup -path '*/node-0/pods/tenant-b/cpu.*' -name cpu.max -o -path '*/node-0/pods/tenant-b/cpu.cfs_quota_us')",
    );
    assert!(limits.starts_with("50000"), "{limits}");
    b.run("delete pod asks takes limited");
    estate.grant("b", json!({"quota": null}));
}
