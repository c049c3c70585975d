//! A cluster, as stock kubectl reaches it.

use std::path::PathBuf;
use std::process::Command;

use berth_rig::run;
use serde_json::Value;

use crate::download::cache;
use crate::host::{Host, await_field, feed, succeeded};

pub struct Kube {
    pub kubeconfig: PathBuf,
    /// The folder of upstream programs, which has kubectl.
    pub programs: PathBuf,
}

/// The folder of upstream programs, which `make test` has downloaded.
pub fn programs(host: &Host) -> PathBuf {
    run(host.berth(&["cluster", "download"]).env("BERTH_CACHE_DIR", cache())).trim().into()
}

impl Kube {
    /// Creates the cluster `dev`, whose node is `dev-node-0`.
    pub fn create(host: &Host) -> Self {
        Self::create_with(host, &[])
    }

    /// The same, with more flags for `berth cluster create`.
    pub fn create_with(host: &Host, flags: &[&str]) -> Self {
        Self::bring_up(host, host.berth(&["cluster", "create", "dev"]).args(flags))
    }

    /// Runs a `command` that creates or starts the cluster `dev`.
    pub fn bring_up(host: &Host, command: &mut Command) -> Self {
        let programs = programs(host);
        run(command.env("BERTH_CONTROL_PLANE_DIR", &programs));
        Self { kubeconfig: host.state.join("clusters/dev/kubeconfig"), programs }
    }

    /// The control plane of a tenant of this cluster.
    pub fn tenant(&self, name: &str) -> Self {
        let kubeconfig = self.kubeconfig.with_file_name(format!("tenants/{name}/kubeconfig"));
        Self { kubeconfig, programs: self.programs.clone() }
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.programs.join("kubectl"));
        command.env("KUBECONFIG", &self.kubeconfig).args(arguments);
        command
    }

    /// Runs kubectl, which must succeed, with `arguments` split at spaces.
    #[track_caller]
    pub fn run(&self, arguments: &str) -> String {
        run(&mut self.kubectl(&arguments.split(' ').collect::<Vec<_>>()))
    }

    #[track_caller]
    pub fn apply(&self, manifest: impl ToString) -> String {
        succeeded(feed(&mut self.kubectl(&["apply", "-f", "-"]), manifest.to_string()))
    }

    /// Deletes a pod that comes back under the same name, and waits until the next one runs.
    /// kubectl's own wait would hang if it missed the moment between the two.
    #[track_caller]
    pub fn replace_pod(&self, name: &str) -> Value {
        let pod = format!("pod/{name}");
        let old = self.get(&pod)["metadata"]["uid"].take();
        self.run(&format!("delete --wait=false {pod}"));
        berth_rig::eventually("the next pod to run", || match self.get(&pod) {
            new if new["metadata"]["uid"] != old && new["status"]["phase"] == "Running" => Ok(new),
            other => Err(format!("{other:#}")),
        })
    }

    /// Null if there is no such object. `object` is written as `pod/web`.
    pub fn get(&self, object: &str) -> Value {
        let output = self.kubectl(&["get", object, "-o", "json"]).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_field(&self, object: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        await_field(|| self.get(object), pointer, expected)
    }
}
