//! `berth check`, on healthy networks and on ones that another program has broken.

use std::process::Stdio;

use berth_rig::{eventually, run, scratch, sealed, sh};
use serde_json::Value;

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, parts};
use crate::kube::Kube;

/// Runs the check until its rows that do not pass are `expected`, and returns its report. It tries
/// again because on a busy machine a sound path can outlast so short a timeout.
#[track_caller]
fn await_verdict(host: &Host, expected: &[&str]) -> String {
    eventually("the verdict", || {
        let mut check = host.berth(&["check", "--cluster", "dev", "--timeout", "24", "-o", "json"]);
        let (status, stdout, stderr) = parts(check.output().unwrap());
        let report: Value = serde_json::from_str(&stdout).map_err(|_| stderr)?;
        assert_eq!(status, i32::from(report["passed"] == false));
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let mut lines = Vec::new();
        for row in report["checks"].as_array().unwrap() {
            if row["result"] == "blocked" {
                lines.push(format!("{} is blocked", text(&row["name"])));
            }
            for finding in row["findings"].as_array().unwrap() {
                let parts = [&row["name"], &finding["hop"], &finding["summary"]];
                lines.push(parts.map(text).join(": "));
            }
        }
        if lines == expected { Ok(stdout) } else { Err(format!("{lines:#?}\n{stdout}")) }
    })
}

/// Gives the node numbered `node` a foreign table with these rules, in place of the last one.
fn sabotage(host: &Host, node: usize, rules: &[&str]) {
    let chain = "chain c { type filter hook prerouting priority -300; }";
    let rules: String =
        rules.iter().map(|rule| format!("add rule ip foreign c {rule}\n")).collect();
    let script = format!(
        "table ip foreign\ndelete table ip foreign\ntable ip foreign {{ {chain}; }}\n{rules}"
    );
    run(&mut host.berth(&[
        "cluster",
        "exec",
        "dev",
        &format!("node-{node}"),
        "--",
        "nft",
        &script,
    ]));
}

#[test]
fn on_three_nodes_it_passes_and_names_each_hop_that_is_broken() {
    sealed(|| {
        let host = Host { state: scratch() };
        let kube = Kube::create_with(&host, &["--nodes", "3", "--no-ingress"]);
        kube.run("taint node dev-node-2 reserved=yes:NoExecute");
        let table =
            run(host.berth(&["check", "--timeout", "3m", "--kubeconfig"]).arg(&kube.kubeconfig));
        assert_eq!(table.matches("   pass   ").count(), 11, "{table}");
        assert!(table.contains("on 3 nodes") && table.contains("6 paths"), "{table}");

        let field = |node, pointer| {
            let node = kube.get(&format!("node/dev-node-{node}"));
            node.pointer(pointer).unwrap().as_str().unwrap().to_owned()
        };
        let pods = [0, 1, 2].map(|node| field(node, "/spec/podCIDR"));
        let first = field(0, "/status/addresses/0/address");

        // One way only, so the answers to the other node's pods are lost too.
        sabotage(&host, 1, &[&format!("ip saddr {{ {first}, {} }} drop", pods[0])]);
        sabotage(&host, 2, &[&format!("ip saddr {} drop", pods[1])]);
        await_verdict(
            &host,
            &[
                "across-nodes: node-to-node: dev-node-0 cannot reach dev-node-1",
                "across-nodes: node-to-remote-pod: \
                 packets from pods on dev-node-1 do not reach the pods on dev-node-2",
                "across-nodes-mtu is blocked",
                "cluster-ip is blocked",
                "node-port is blocked",
                "policy-allows is blocked",
                "policy-denies is blocked",
            ],
        );

        sabotage(&host, 0, &["fib daddr type local tcp dport 30000-32767 drop"]);
        sabotage(&host, 1, &[&format!("ip saddr {} ip length gt 1200 drop", pods[0])]);
        sabotage(&host, 2, &["udp dport 53 drop", "ip daddr 10.96.0.1 drop"]);
        let report = await_verdict(
            &host,
            &[
                "across-nodes-mtu: node-to-node: \
                 full-size packets are lost from dev-node-0 to dev-node-1",
                "node-port: service-translation: \
                 dev-node-0 does not pass a node port on to its Service",
                "dns: dns-server: the DNS server does not answer pods on dev-node-2",
                "api-service: service-translation: \
                 dev-node-2 does not translate the API service address",
            ],
        );
        assert!(report.contains("the largest packet that comes back has 1200 bytes"), "{report}");

        // The faults keep this one busy until it is interrupted.
        let ours = || kube.run("get namespaces --field-selector status.phase=Active -o name");
        let mut check = host.berth(&["check", "--cluster", "dev", "--timeout", "10m"]);
        let check = check.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        eventually("its namespace", || ours().contains("berth-check").then_some(()).ok_or(ours()));
        sh(&format!("kill -INT {}", check.id()));
        let said = parts(check.wait_with_output().unwrap());
        assert_eq!(said, (1, String::new(), "error: interrupted\n".into()));
        assert!(!ours().contains("berth-check"), "{}", ours());
    });
}

#[test]
fn with_no_cluster_it_checks_the_network_of_berth_run() {
    sealed(|| {
        let host = Host { state: scratch() };
        let before = footprint();
        let table = run(&mut host.berth(&["check", "--timeout", "3m"]));
        assert_eq!(table.matches("   pass   ").count(), 8, "{table}");
        assert_eq!(table.matches("skipped   there is only one node").count(), 2, "{table}");
        assert_leaves(&before);

        // No pod can start without its image, which is made under this lock.
        let lock = host.state.join("images/builtin.lock");
        run(&mut host.berth(&["image", "remove", "localhost/berth/probe"]));
        sh(&format!("rm {0}; mkdir {0}", lock.display()));
        eventually("a pod's own fault", || {
            let (status, table, stderr) =
                parts(host.berth(&["check", "--timeout", "15"]).output().unwrap());
            let is_named = table.contains("the pod server-0 on localhost is StateUnusable")
                && table.contains("builtin.lock")
                && table.matches(r#"needs "pods start""#).count() == 7;
            (status == 1 && is_named).then_some(()).ok_or(table + &stderr)
        });
        assert_leaves(&before);

        for wrong in [&["check", "--timeout", "soon"][..], &["check", "--kubeconfig", "/absent"]] {
            assert_eq!(host.berth(wrong).output().unwrap().status.code(), Some(2));
        }
    });
}
