//! What the check creates. Each node gets a pod of each [`Role`], and a Service for its server.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::commands::probe::trial::Trial;

pub const CONTAINER: &str = "probe";
/// Of the pods, over both TCP and UDP, and of the Services.
pub const PORT: u16 = 8080;

/// Pods end by themselves after this long, should the command be killed. It outlasts any timeout.
const LIFETIME: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone, Copy)]
pub enum Role {
    Server,
    /// A server that the policy selects.
    Guarded,
    /// Makes the trials, prints their outcomes and ends.
    Client,
}

impl Role {
    fn word(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Guarded => "guarded",
            Self::Client => "client",
        }
    }

    /// That of the pod on the node numbered `node`. A server's Service has the same.
    pub fn name(self, node: usize) -> String {
        format!("{}-{node}", self.word())
    }
}

pub fn is_client(pod: &Pod) -> bool {
    pod.labels().get("role").is_some_and(|role| role == Role::Client.word())
}

pub fn namespace(name: &str) -> Value {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    json!({"metadata": {"name": name, "labels": labels}})
}

/// Admits the clients over TCP. UDP is admitted too, but only from pods that send none.
pub fn policy() -> Value {
    let having = |role: Role| json!({"matchLabels": {"role": role.word()}});
    let rule = |role, protocol: &str| {
        let port = json!({"protocol": protocol, "port": PORT});
        json!({"from": [{"podSelector": having(role)}], "ports": [port]})
    };
    let ingress = [rule(Role::Client, "TCP"), rule(Role::Server, "UDP")];
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "guard"},
        "spec": {"podSelector": having(Role::Guarded), "ingress": ingress},
    })
}

pub fn servers(node: usize, node_name: &str) -> [Value; 3] {
    let name = Role::Server.name(node);
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name},
        "spec": {"type": "NodePort", "selector": {"name": name}, "ports": [{"port": PORT}]},
    });
    let serve = || vec!["serve".into(), "--udp".into(), format!("--port={PORT}")];
    let [server, guarded] = [Role::Server, Role::Guarded].map(|r| pod(r, node, node_name, serve()));
    [service, server, guarded]
}

pub fn client<'a>(
    node: usize,
    node_name: &str,
    trials: impl Iterator<Item = &'a Trial>,
    patience: Duration,
) -> Value {
    let command = ["try".into(), format!("--patience={}", patience.as_millis())];
    let trials = trials.map(|trial| json!(trial).to_string());
    pod(Role::Client, node, node_name, command.into_iter().chain(trials).collect())
}

fn pod(role: Role, node: usize, node_name: &str, arguments: Vec<String>) -> Value {
    let name = role.name(node);
    let container = json!({
        "name": CONTAINER,
        "image": berth_image::BUILTIN,
        "imagePullPolicy": "Never",
        "args": arguments,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let security = json!({
        "runAsNonRoot": true,
        "runAsUser": 65534,
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let resolver = [("timeout", "1"), ("attempts", "1")];
    let resolver = resolver.map(|(name, value)| json!({"name": name, "value": value}));
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"name": name, "role": role.word()}},
        "spec": {
            "nodeName": node_name,
            "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": LIFETIME.as_secs(),
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "dnsConfig": {"options": resolver},
            "securityContext": security,
            "containers": [container],
        },
    })
}
