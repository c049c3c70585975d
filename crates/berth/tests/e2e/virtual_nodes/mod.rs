//! `berth node --provider`, against real API servers.

mod simulated;
mod zun;

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command};

use berth_rig::{eventually, scratch, sealed};
use serde_json::{Value, json};

use crate::host::{Host, parts};
use crate::kube::Kube;

/// A `berth node` that runs until it is dropped. A test that fails shows its log.
struct Daemon {
    process: Child,
    log: PathBuf,
}

impl Daemon {
    fn start(command: &mut Command) -> Self {
        let log = scratch().join("log");
        Self { process: command.stderr(File::create(&log).unwrap()).spawn().unwrap(), log }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if std::thread::panicking() {
            let log = std::fs::read_to_string(&self.log).unwrap_or_default();
            let last: Vec<_> = log.lines().rev().take(20).collect();
            last.iter().rev().for_each(|line| {
                _ = std::io::Write::write_all(
                    &mut std::io::stderr(),
                    format!("{line}\n").as_bytes(),
                )
            });
        }
    }
}

fn node(host: &Host, kubeconfig: &std::path::Path, flags: &str) -> Command {
    let mut command = host.berth(&["node", "--kubeconfig"]);
    command.arg(kubeconfig).args(flags.split(' '));
    command
}

/// Repeats kubectl until what it prints, on either stream, is acceptable.
#[track_caller]
fn await_kubectl(kube: &Kube, arguments: &str, accepts: impl Fn(&str) -> bool) -> String {
    eventually(arguments, || {
        let (_, stdout, stderr) =
            parts(kube.kubectl(&Vec::from_iter(arguments.split(' '))).output().unwrap());
        let said = stdout + &stderr;
        if accepts(&said) { Ok(said) } else { Err(said) }
    })
}

#[track_caller]
fn await_text(kube: &Kube, arguments: &str, expected: &str) -> String {
    await_kubectl(kube, arguments, |said| said.contains(expected))
}

/// A controller of that `kind`, whose pods have `spec` and the label `app=NAME`.
fn workload(kind: &str, name: &str, mut spec: Value) -> Value {
    let labels = json!({"app": name});
    spec["containers"] =
        json!([{"name": "main", "image": "app", "resources": {"requests": {"cpu": "100m"}}}]);
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}})
}

/// Its pod on `node` is held, with one event, and is not replaced.
fn check_a_daemon_set_is_held(kube: &Kube, node: &str) -> String {
    let on_node = format!("get pods -l app=proxy --field-selector=spec.nodeName={node}");
    await_text(kube, &on_node, "DaemonsetOnVirtualNode");
    let name = kube.run(&format!("{on_node} -o jsonpath={{.items[*].metadata.name}}"));
    assert_eq!(kube.get(&format!("pod/{name}"))["status"]["phase"], "Pending");
    let warnings = format!(
        "get events --field-selector=involvedObject.name={name},type=Warning -o jsonpath={{.items[*].message}}"
    );
    let said = await_text(kube, &warnings, "Fix: give it a node affinity");
    assert_eq!(said.matches("the DaemonSet proxy is held").count(), 1, "{said}");
    name
}

#[test]
fn wrong_usage_is_named_before_anything_is_registered() {
    sealed(|| {
        let (host, kubeconfig) = (Host { state: scratch() }, scratch().join("kubeconfig"));
        let cluster = json!({"name": "c", "cluster": {"server": "http://127.0.0.1:1"}});
        let context = json!({"name": "c", "context": {"cluster": "c"}});
        let config = json!({"current-context": "c", "clusters": [cluster], "contexts": [context]});
        std::fs::write(&kubeconfig, config.to_string()).unwrap();
        for (flags, status, expected) in [
            ("--provider zoon", 2, "possible values: zun, simulated"),
            ("--nodes 2", 2, "--provider"),
            ("--provider zun --nodes 2", 2, "--nodes is only for --provider simulated"),
            ("--provider simulated --network cni", 2, "cannot be used with"),
            ("--provider simulated --nodes 2 --pools 3", 2, "3 pools need 3 nodes"),
            ("--provider simulated --node-name a/../b", 2, r#"unlike "a/../b""#),
            ("--provider simulated --capacity cpu=lots", 2, "lots"),
            ("--provider zun", 2, "OS_AUTH_URL is not set"),
            ("--provider zun --os-cloud lab", 2, "there is no clouds.yaml"),
            ("--provider simulated", 1, "cannot list the Nodes"),
        ] {
            let (found, _, stderr) = parts(node(&host, &kubeconfig, flags).output().unwrap());
            assert!(found == status && stderr.contains(expected), "{flags}: {found} {stderr}");
        }
    });
}
