//! What containers print: which logs to read, and whether they may be quoted.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Container, Pod, Volume};
use kube::ResourceExt;

use super::pod::PodExt;
use super::trouble::{self, Trouble};
use super::{Scope, Snapshot};
use crate::redact::names_a_secret;

/// The end of a log has the cause.
pub const LOG_LINES: u16 = 200;
/// Further pods are judged by the log of a replica, or by their status and events alone.
const MAX_LOGS: usize = 64;

/// A log that may explain a pod.
#[derive(Clone, Debug)]
pub struct Log {
    pub namespace: String,
    pub pod: String,
    pub container: String,
    pub previous: bool,
    workload: String,
}

impl Snapshot {
    pub fn wanted_logs(&self, scope: &Scope) -> Vec<Log> {
        let mut seen = HashSet::new();
        let wanted = self.pods.iter().filter_map(|pod| {
            let (status, previous) = match trouble::of(pod, self.now)? {
                Trouble::Crashing(status, _) => (status, status.state.as_ref()?.running.is_some()),
                Trouble::Unready(status) => (status, false),
                _ => return None,
            };
            let log = Log {
                namespace: pod.namespace()?,
                pod: pod.name_any(),
                container: status.name.clone(),
                previous,
                workload: pod.workload(),
            };
            let is_named = scope.names(pod);
            let is_repeat = !seen.insert(log.workload.clone()) && !is_named;
            // A node's agents use its network, and are the likeliest causes.
            Some(((is_repeat, !is_named, !pod.uses_host_network(), !scope.covers(pod)), log))
        });
        let mut wanted: Vec<_> = wanted.collect();
        wanted.sort_by_key(|(rank, _)| *rank);
        wanted.into_iter().take(MAX_LOGS).map(|(_, log)| log).collect()
    }

    pub fn add_log(&mut self, log: Log, text: &[u8]) {
        self.logs.push((log, String::from_utf8_lossy(text).into()));
    }

    /// The container's own, or else that of a replica.
    pub(super) fn log(&self, pod: &Pod, container: &str) -> Option<&str> {
        let (name, workload) = (pod.name_any(), pod.workload());
        let alike = (self.logs.iter())
            .filter(|(log, _)| log.workload == workload && log.container == container);
        alike.min_by_key(|(log, _)| log.pod != name).map(|(_, text)| text.as_str())
    }
}

/// Whether the container could print a Secret. The doctor reads none, and so could not know one.
pub fn is_given_secrets(pod: &Pod, container: &Container) -> bool {
    let holds_secret = |volume: &&Volume| {
        let mut sources = volume.projected.iter().flat_map(|it| it.sources.iter().flatten());
        volume.secret.is_some()
            || volume.csi.as_ref().is_some_and(|csi| csi.driver.contains("secret"))
            || sources.any(|source| source.secret.is_some())
    };
    let is_mounted = |volume: &Volume| {
        container.volume_mounts.iter().flatten().any(|mount| mount.name == volume.name)
    };
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let mut sources = container.env.iter().flatten().flat_map(|variable| &variable.value_from);
    volumes.filter(holds_secret).any(is_mounted)
        || sources.any(|source| source.secret_key_ref.is_some())
        || container.env_from.iter().flatten().any(|source| source.secret_ref.is_some())
}

/// `text` without the secrets that are written in the pod's own spec.
pub fn without_literals(pod: &Pod, text: &str) -> String {
    let variables = pod.containers().flat_map(|container| container.env.iter().flatten());
    let secrets = variables.filter(|variable| names_a_secret(&variable.name));
    let lines = secrets.flat_map(|variable| &variable.value).flat_map(|value| value.lines());
    // Shorter ones are switches, such as `AUTH=no`.
    let lines = lines.map(str::trim).filter(|line| line.len() > 3);
    lines.fold(text.into(), |text: String, secret| text.replace(secret, "[redacted]"))
}
