//! A pod, as the request that makes its capsule.

use std::collections::BTreeMap;

use berth_node::elsewhere::{Environment, limit, request};
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::capsule::{NAME_LABEL, OWNER_LABEL, UID_LABEL};
use crate::report::{containers, restart_policy};

/// The least that Zun takes, unless its operator says otherwise.
const LEAST_MILLICORES: i64 = 100;
const LEAST_MEBIBYTES: u64 = 4;

pub fn template(pod: &Pod, owner: &str, environments: &BTreeMap<String, Environment>) -> Value {
    let (uid, name) = (pod.uid().unwrap_or_default(), berth_daemon::Name::of(pod));
    let mut spec = json!({"restartPolicy": restart_policy(pod)});
    for (each, is_init) in containers(pod) {
        let list = &mut spec[if is_init { "initContainers" } else { "containers" }];
        let mut all = list.as_array().cloned().unwrap_or_default();
        all.push(container(each, environments.get(&each.name).unwrap_or(&Environment::default())));
        *list = all.into();
    }
    // Only for people. It is short enough for Zun to make the containers' names from it.
    let title = format!("{}_{:.100}_{uid:.8}", name.namespace, name.name);
    let labels = json!({OWNER_LABEL: owner, UID_LABEL: uid, NAME_LABEL: name.to_string()});
    json!({"template": {"kind": "capsule", "metadata": {"name": title, "labels": labels}, "spec": spec}})
}

/// It has no name, since Zun would give it another. Its place in the list tells which it is.
fn container(spec: &Container, environment: &Environment) -> Value {
    let words = |words: &Option<Vec<String>>| {
        words.as_ref().filter(|words| !words.is_empty()).map(|words| environment.expand_all(words))
    };
    let ports = spec.ports.iter().flatten().map(|port| {
        json!({"containerPort": port.container_port, "protocol": port.protocol.as_deref().unwrap_or("TCP")})
    });
    let (cpu, memory) = size(spec);
    let requests = present(json!({"cpu": cpu, "memory": memory}));
    present(json!({
        "image": spec.image,
        "imagePullPolicy": spec.image_pull_policy,
        "command": words(&spec.command),
        "args": words(&spec.args),
        "env": environment.0,
        "workDir": spec.working_dir,
        "ports": Some(Vec::from_iter(ports)).filter(|ports| !ports.is_empty()),
        "resources": (requests != json!({})).then(|| json!({"requests": requests})),
        "stdin": spec.stdin.filter(|&stdin| stdin),
        "tty": spec.tty.filter(|&tty| tty),
    }))
}

/// Cores and MiB. Zun has one figure for each, which is the limit if the container has one.
pub fn size(spec: &Container) -> (Option<f64>, Option<u64>) {
    let of = |name| limit(spec.resources.as_ref(), name).or(request(spec.resources.as_ref(), name));
    let cores = of("cpu").map(|millis| millis.max(LEAST_MILLICORES) as f64 / 1000.0);
    (cores, of("memory").map(|bytes| bytes.unsigned_abs().div_ceil(1 << 20).max(LEAST_MEBIBYTES)))
}

fn present(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_becomes_a_template_in_zuns_own_units_and_names() {
        let resources =
            json!({"requests": {"cpu": "10m", "memory": "1M"}, "limits": {"memory": "100M"}});
        let pod = json!({"metadata": {"name": "web", "namespace": "shop", "uid": "0123456789"}, "spec": {
            "restartPolicy": "OnFailure",
            "initContainers": [{"name": "i", "image": "first"}],
            "containers": [{"name": "c", "image": "web", "args": ["$(A); `x`", "$$(A)"], "workingDir": "/w",
                "ports": [{"name": "h", "containerPort": 80}], "resources": resources}],
        }});
        let environments =
            [("c".into(), Environment([("A".into(), "\"1\"".into())].into()))].into();
        let made = template(&serde_json::from_value(pod).unwrap(), "us", &environments);
        assert_eq!(made["template"]["metadata"]["name"], "shop_web_01234567");
        assert_eq!(
            made["template"]["spec"],
            json!({
                "restartPolicy": "OnFailure",
                "initContainers": [{"image": "first", "env": {}}],
                "containers": [{"image": "web", "args": ["\"1\"; `x`", "$(A)"], "env": {"A": "\"1\""}, "workDir": "/w",
                    "ports": [{"containerPort": 80, "protocol": "TCP"}], "resources": {"requests": {"cpu": 0.1, "memory": 96}}}],
            })
        );
    }
}
