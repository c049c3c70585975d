//! The node explains itself. Each fault is injected for real, read from `kubectl describe`, and
//! then repaired. `bench/faults` measures how long both take.

mod emulator;
mod hosts;
mod programs;
mod waits;

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use berth_rig::{eventually, run, scratch, sealed};
use serde_json::{Value, json};

use crate::host::{Host, pod};
use crate::kube::Kube;

/// A control plane, and the host of its one node, `worker`.
struct Site {
    host: Host,
    kube: Kube,
    folder: PathBuf,
}

/// A node's daemon, which ends when this is dropped.
struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Site {
    fn new() -> Self {
        let (host, folder) = (Host::new(), scratch());
        let kube = crate::join::start_control_plane(&host, &folder);
        kube.apply(run(&mut host.berth(&["manifests"])));
        Self { host, kube, folder }
    }

    /// The node has addresses for five pods.
    fn daemon(&self) -> Command {
        let log = File::options().create(true).append(true).open(self.folder.join("node.log"));
        let mut node = self.host.berth(&["node", "--pod-cidr", "10.244.7.0/29", "--kubeconfig"]);
        node.arg(self.folder.join("node.conf")).stdout(Stdio::null()).stderr(log.unwrap());
        node
    }

    fn start(&self) -> Daemon {
        Daemon(self.daemon().spawn().unwrap())
    }

    /// Waits until `kubectl describe` shows all of `words`, and returns what it shows.
    #[track_caller]
    fn describes(&self, object: &str, words: &[&str]) -> String {
        eventually(&format!("{object} to show {words:?}"), || {
            let text = self.kube.run(&format!("describe {object}"));
            if words.iter().all(|word| text.contains(word)) { Ok(text) } else { Err(text) }
        })
    }

    /// Waits until the pod's status has `reason`, and it and an event each give `words` and a fix.
    #[track_caller]
    fn explains(&self, pod: &str, reason: &str, words: &[&str]) {
        let explains = |line: &str| words.iter().chain(&["Fix: "]).all(|it| line.contains(it));
        let object = format!("pod/{pod}");
        eventually(&format!("{pod} to have {reason} and {words:?}"), || {
            let status = self.kube.get(&object)["status"].take();
            let mut states =
                status["containerStatuses"][0]["state"].as_object().into_iter().flatten();
            let is_it = |(_, state): (_, &Value)| {
                state["reason"] == reason && state["message"].as_str().is_some_and(explains)
            };
            states.any(is_it).then_some(()).ok_or_else(|| format!("{status:#}"))
        });
        // `describe` leaves out the message of a container that waits.
        eventually(&format!("an event of {pod} to have {words:?}"), || {
            let text = self.kube.run(&format!("describe {object}"));
            let mut events = text.lines().skip_while(|line| !line.starts_with("Events:"));
            if events.any(explains) { Ok(()) } else { Err(text) }
        });
    }

    #[track_caller]
    fn await_running(&self, pod: &str) -> Value {
        self.kube.await_field(&format!("pod/{pod}"), "/status/containerStatuses/0/ready", true)
    }

    /// Waits until the node's conditions about starting pods read `expected`.
    #[track_caller]
    fn await_conditions(&self, expected: &str) {
        eventually(expected, || {
            let node = self.kube.get("node/worker");
            let all = node["status"]["conditions"].as_array().into_iter().flatten();
            let text =
                |each: &Value, field: &str| each[field].as_str().unwrap_or_default().to_owned();
            let mut found: Vec<_> = all
                .filter(|each| each["type"] == "Ready" || each["status"] == "True")
                .map(|it| {
                    format!("{}={} {}", text(it, "type"), text(it, "status"), text(it, "reason"))
                })
                .collect();
            found.sort();
            (found.join(", ") == expected)
                .then_some(())
                .ok_or_else(|| format!("{:#}", node["status"]))
        });
    }

    fn apply(&self, objects: &[Value]) {
        self.kube.apply(json!({"apiVersion": "v1", "kind": "List", "items": objects}));
    }
}

const READY: &str = "Ready=True KubeletReady";

/// A pod of the node that waits to be deleted.
fn idle(name: &str, mut patch: Value) -> Value {
    patch["nodeName"] = "worker".into();
    pod(name, "sleep 600", patch)
}

/// The same on the host's network, where it takes none of the few addresses.
fn on_host(name: &str, mut patch: Value) -> Value {
    patch["hostNetwork"] = true.into();
    idle(name, patch)
}

#[test]
fn each_pod_says_why_and_starts_once_that_is_repaired() {
    sealed(|| {
        let site = Site::new();
        let _daemon = site.start();
        site.await_conditions(READY);
        programs::that_cannot_run(&site);
        programs::a_helper_for_another_cpu(&site);
        waits::for_objects_and_files(&site);
        waits::for_an_image(&site);
        waits::for_a_port_or_an_address(&site);
        emulator::runs_an_image_for_another_cpu(&site);
        site.await_conditions(READY);
    });
}

#[test]
fn a_broken_host_is_the_nodes_condition() {
    sealed(|| {
        let site = Site::new();
        hosts::a_folder_that_cannot_back_an_overlay(&site);
        hosts::a_missing_cgroup_controller(&site);
        hosts::missing_parts_of_the_kernel(&site);
        hosts::missing_kinds_of_link(&site);
    });
}

#[test]
fn the_daemons_own_logs_are_bounded() {
    sealed(|| {
        let host = Host::new();
        let (daemon, keeper) = ("run/daemon.log", "run/runtime/keeper.log");
        std::fs::create_dir_all(host.state.join("run/runtime")).unwrap();
        for log in [daemon, keeper] {
            File::create(host.state.join(log)).unwrap().set_len(4 << 20).unwrap();
        }
        let mut apply = host.berth(&["apply", "-f", "-"]);
        let manifest = pod("chatty", "sleep 600", json!({})).to_string();
        crate::host::succeeded(crate::host::feed(apply.env("BERTH_LOG", "debug"), manifest));
        host.await_running("chatty");
        // The keeper complains when it cannot record an exit.
        let containers = host.state.join("run/memory/+bundles");
        berth_rig::sh(&format!("mount --bind -o ro {0} {0}", containers.display()));
        crate::host::kill(&["sleep", "600"]);
        for (log, words) in [(daemon, "CreateSandbox"), (keeper, "run.json")] {
            eventually(&format!("{log} to begin again"), || {
                let text = std::fs::read_to_string(host.state.join(log)).unwrap_or_default();
                let is_new = text.len() < 1 << 20 && text.contains(words);
                is_new.then_some(()).ok_or(text.trim_start_matches('\0').into())
            });
            assert_eq!(host.state.join(format!("{log}.1")).metadata().unwrap().len(), 4 << 20);
        }
    });
}
