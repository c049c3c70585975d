//! The fields of a pod that Zun cannot honour. Whatever is not known to be fine is one of them.

use berth_fault::{Code, Fault};
use berth_manifest::FieldPath;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

/// Carried to Zun, or settled before the pod comes to a node.
const OF_A_POD: [&str; 19] = [
    "affinity",
    "containers",
    "enableServiceLinks",
    "initContainers",
    "nodeName",
    "nodeSelector",
    "os",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "readinessGates",
    "restartPolicy",
    "schedulerName",
    "schedulingGates",
    "serviceAccount",
    "serviceAccountName",
    "tolerations",
    "topologySpreadConstraints",
    "volumes",
];
const OF_A_CONTAINER: [&str; 10] = [
    "args",
    "command",
    "env",
    "envFrom",
    "image",
    "name",
    "ports",
    "resources",
    "volumeMounts",
    "workingDir",
];

/// The microversions that brought these.
const INIT_CONTAINERS: u32 = 34;
const PORTS: u32 = 35;
const TERMINALS: u32 = 37;

/// Names all that is in the way, not only the first.
pub fn refusal(pod: &Pod, microversion: u32) -> Option<Fault> {
    let fields = unsupported(&json!(pod.spec), microversion);
    (!fields.is_empty()).then(|| {
        Fault::new(
            Code::ProviderLacksPodFeature,
            format!("Zun cannot honour {}", fields.join(", ")),
        )
        .evidence(format!(
            "berth has no way to ask that of a capsule, at microversion 1.{microversion}"
        ))
        .fix("take that out of the pod, or run it on a real node")
    })
}

/// Nearly every pod has this volume without asking, so it is left out instead of refused.
pub fn token_notice(pod: &Pod) -> Option<Fault> {
    let spec = json!(pod.spec);
    items(&spec["volumes"]).any(|(_, volume)| is_token(volume)).then(|| {
        Fault::new(Code::ProviderLacksPodFeature, "the capsule has no service account token")
            .evidence("Zun cannot mount the volume that the API server added")
            .fix("set spec.automountServiceAccountToken to false, or run the pod on a real node")
    })
}

fn unsupported(spec: &Value, microversion: u32) -> Vec<String> {
    let (root, mut found) = (FieldPath::from(["spec"]), Vec::new());
    for (key, value) in asked(spec) {
        let is_fine = match key {
            "initContainers" => microversion >= INIT_CONTAINERS,
            "dnsPolicy" => value == "ClusterFirst" || value == "Default",
            "terminationGracePeriodSeconds" => value.as_u64() <= Some(30),
            "hostUsers" => value == true,
            _ => OF_A_POD.contains(&key) || value == false,
        };
        found.extend((!is_fine).then(|| root.key(key)));
    }
    let (tokens, volumes): (Vec<_>, Vec<_>) =
        items(&spec["volumes"]).partition(|(_, it)| is_token(it));
    for &(index, volume) in &volumes {
        let kind = volume.as_object().and_then(|all| all.keys().find(|key| *key != "name"));
        found.extend(kind.map(|kind| root.key("volumes").index(index).key(kind)));
    }
    for list in ["initContainers", "containers"] {
        for (index, container) in items(&spec[list]) {
            let path = root.key(list).index(index);
            of_container(container, &path, microversion, &mut found);
            let mounts = items(&container["volumeMounts"]);
            let mounts = mounts
                .filter(|(_, mount)| tokens.iter().all(|(_, it)| it["name"] != mount["name"]));
            found.extend(mounts.map(|(index, _)| path.key("volumeMounts").index(index)));
        }
    }
    found.iter().map(ToString::to_string).collect()
}

fn of_container(
    container: &Value,
    path: &FieldPath,
    microversion: u32,
    found: &mut Vec<FieldPath>,
) {
    for (key, value) in asked(container) {
        let is_fine = match key {
            // Unless its policy says otherwise, Zun drops this and always pulls.
            "imagePullPolicy" => value != "Never",
            "ports" => microversion >= PORTS,
            "stdin" | "tty" => value == false || microversion >= TERMINALS,
            "terminationMessagePath" => value == "/dev/termination-log",
            "terminationMessagePolicy" => value == "File",
            _ => OF_A_CONTAINER.contains(&key) || value == false,
        };
        found.extend((!is_fine).then(|| path.key(key)));
    }
    for (index, port) in items(&container["ports"]) {
        let keys = asked(port).filter(|&(key, value)| key.starts_with("host") || value == "SCTP");
        found.extend(keys.map(|(key, _)| path.key("ports").index(index).key(key)));
    }
    for (kind, amounts) in asked(&container["resources"]) {
        let path = path.key("resources").key(kind);
        let others = asked(amounts).filter(|(name, _)| !matches!(*name, "cpu" | "memory"));
        found.extend(others.map(|(name, _)| path.key(name)));
        found.extend(amounts.is_array().then_some(path));
    }
    for (index, variable) in items(&container["env"]) {
        let (source, path) =
            (&variable["valueFrom"], path.key("env").index(index).key("valueFrom"));
        // A capsule gets its address after its variables.
        let field = source["fieldRef"]["fieldPath"].as_str().unwrap_or_default();
        found.extend(field.starts_with("status.podIP").then(|| path.key("fieldRef")));
        found.extend(source.get("fileKeyRef").map(|_| path.key("fileKeyRef")));
    }
}

/// The fields of an object that are not empty.
fn asked(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let is_empty = |value: &Value| [json!({}), json!([]), json!("")].contains(value);
    let fields = object.as_object().into_iter().flatten();
    fields.filter(move |(_, value)| !is_empty(value)).map(|(key, value)| (key.as_str(), value))
}

fn items(list: &Value) -> impl Iterator<Item = (usize, &Value)> {
    list.as_array().into_iter().flatten().enumerate()
}

fn is_token(volume: &Value) -> bool {
    let name = volume["name"].as_str().unwrap_or_default();
    name.starts_with("kube-api-access-") && volume.get("projected").is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_api_server_adds_is_no_obstacle() {
        let spec = json!({
            "containers": [{"name": "a", "image": "a", "resources": {}, "terminationMessagePolicy": "File",
                "terminationMessagePath": "/dev/termination-log", "volumeMounts": [{"name": "kube-api-access-x"}]}],
            "volumes": [{"name": "kube-api-access-x", "projected": {}}], "dnsPolicy": "ClusterFirst",
            "securityContext": {}, "terminationGracePeriodSeconds": 30, "priority": 0, "hostNetwork": false,
        });
        assert_eq!(unsupported(&spec, 32), [""; 0]);
    }

    #[test]
    fn every_obstacle_is_named() {
        let spec = json!({
            "hostUsers": false, "automountServiceAccountToken": true,
            "volumes": [{"name": "v", "emptyDir": {}}],
            "initContainers": [{"restartPolicy": "Always"}],
            "containers": [{"livenessProbe": {"exec": {}}, "tty": true, "volumeMounts": [{"name": "v"}],
                "ports": [{"hostPort": 80}, {"protocol": "SCTP"}], "resources": {"limits": {"cpu": "1", "gpu": "1"}},
                "env": [{"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]}],
        });
        let sorted = |microversion| {
            let mut fields = unsupported(&spec, microversion);
            fields.sort();
            fields.join(" ").replace("spec.containers[0].", ".").replace("spec.", "")
        };
        assert_eq!(
            sorted(37),
            "automountServiceAccountToken .env[0].valueFrom.fieldRef .livenessProbe .ports[0].hostPort \
             .ports[1].protocol .resources.limits.gpu .volumeMounts[0] hostUsers \
             initContainers[0].restartPolicy volumes[0].emptyDir"
        );
        for field in [" .ports ", " .tty ", " initContainers "] {
            assert!(sorted(33).contains(field), "{field}");
        }
    }
}
