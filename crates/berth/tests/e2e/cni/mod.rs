//! `--network cni`, with the real reference plugins.

mod faults;
mod installed;

use std::path::Path;

use berth_rig::{eventually, run};
use serde_json::{Value, json};

use crate::host::{self, Host, feed, succeeded};
use crate::kube::Kube;

/// Where Debian has the reference plugins.
const REFERENCE: &str = "/usr/lib/cni";

const WAITING: &str = "/status/containerStatuses/0/state/waiting";

/// The cluster `dev`. Unless a method says otherwise, it is about `dev-node-0`.
struct Site {
    host: Host,
    kube: Kube,
}

/// A pod that is bound to the first node, unless `patch` names another.
fn pod(name: &str, script: &str, mut patch: Value) -> Value {
    patch.as_object_mut().unwrap().entry("nodeName").or_insert("dev-node-0".into());
    host::pod(name, script, patch)
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

impl Site {
    fn create(host: Host, flags: &[&str]) -> Self {
        let needs = "this test needs the package containernetworking-plugins: run `make test`";
        assert!(Path::new(REFERENCE).join("bridge").exists(), "{needs}");
        Self { kube: Kube::create_with(&host, flags), host }
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        run(&mut self.host.berth(&["cluster", "exec", "dev", "node-0", "--", "sh", "-ec", script]))
    }

    /// By rename, so that the node never sees half of it.
    #[track_caller]
    fn install(&self, path: &str, contents: impl AsRef<[u8]>) {
        let script = format!("cat >{path}.new; chmod +x {path}.new; mv {path}.new {path}");
        let arguments = ["cluster", "exec", "dev", "node-0", "--", "sh", "-ec", &script];
        succeeded(feed(&mut self.host.berth(&arguments), contents));
    }

    #[track_caller]
    fn exec(&self, pod: &str, script: &str) -> String {
        run(&mut self.kube.kubectl(&["exec", pod, "--", "sh", "-ec", script]))
    }

    /// Waits until `script` succeeds on the node.
    #[track_caller]
    fn await_sh(&self, script: &str) {
        eventually(script, || match self.sh(&format!("{script} && echo yes || true")) {
            output if output.ends_with("yes\n") => Ok(()),
            output => Err(output),
        });
    }

    /// Returns its address.
    #[track_caller]
    fn await_running(&self, pod: &str) -> String {
        let pod = self.kube.await_field(&format!("pod/{pod}"), "/status/phase", "Running");
        pod["status"]["podIP"].as_str().unwrap().into()
    }

    #[track_caller]
    fn start(&self, name: &str) {
        self.kube.apply(pod(name, "sleep 600", json!({})));
    }

    /// Waits until the pod's status gives `reason`, and a message with all of `words`.
    #[track_caller]
    fn await_held(&self, pod: &str, reason: &str, words: &[&str]) {
        eventually(&format!("{pod} to wait with {reason} and {words:?}"), || {
            let found = self.kube.get(&format!("pod/{pod}"));
            let waiting = found.pointer(WAITING).cloned().unwrap_or_default();
            let message = waiting["message"].as_str().unwrap_or_default();
            let is_whole =
                words.iter().chain(&["Evidence: ", "Fix: "]).all(|it| message.contains(it));
            (waiting["reason"] == reason && is_whole)
                .then_some(())
                .ok_or(format!("{:#}", found["status"]))
        });
    }

    /// Returns the condition's message.
    #[track_caller]
    fn await_condition(&self, kind: &str, status: &str, reason: &str) -> String {
        eventually(&format!("{kind}={status}, {reason}"), || {
            let conditions = self.kube.get("node/dev-node-0")["status"]["conditions"].take();
            let found = conditions.as_array().into_iter().flatten().find(|each| {
                each["type"] == kind && each["status"] == status && each["reason"] == reason
            });
            found
                .and_then(|it| it["message"].as_str())
                .map(String::from)
                .ok_or(format!("{conditions:#}"))
        })
    }

    /// The messages of the events about the pod or node `name` that have `reason`.
    fn events(&self, name: &str, reason: &str) -> String {
        let selector = format!("involvedObject.name={name},reason={reason}");
        self.kube.run(&format!("get events --field-selector={selector} -o jsonpath={{..message}}"))
    }

    #[track_caller]
    fn await_event(&self, name: &str, reason: &str, words: &[&str]) {
        eventually(&format!("the event {reason} about {name}, with {words:?}"), || {
            let messages = self.events(name, reason);
            words.iter().all(|word| messages.contains(word)).then_some(()).ok_or(messages)
        });
    }

    /// The supervisor starts the next.
    fn kill_daemon(&self) {
        host::kill(&["--node-name", "dev-node-0"]);
    }
}
