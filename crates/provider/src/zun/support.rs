//! The fields of a pod that Zun cannot honour. Whatever is not known to be fine is one of them.

use berth_fault::{Code, Fault};
use berth_manifest::FieldPath;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::report::{containers, restart_policy};

/// Carried to Zun, or settled before the pod comes to a node.
const OF_A_POD: [&str; 18] = [
    "affinity",
    "containers",
    "enableServiceLinks",
    "initContainers",
    "nodeName",
    "nodeSelector",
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

/// What a capsule does otherwise than a pod, and is too common to refuse.
pub fn notices(pod: &Pod) -> Vec<Fault> {
    let spec = json!(pod.spec);
    let all = [
        (
            items(&spec["volumes"]).any(|(_, volume)| is_token(volume)),
            "the capsule has no service account token",
            "Zun cannot mount the volume that the API server added",
            "set spec.automountServiceAccountToken to false",
        ),
        (
            restart_policy(pod) != "Always",
            "the pod may never finish",
            "Zun does not notice when a container that it has started exits",
            "delete the pod when its work is done",
        ),
        (
            containers(pod).any(|(_, is_init)| is_init),
            "an init container that fails does not stop the capsule",
            "Zun does not check its exit code, and by default does not report it",
            "have the other containers check its work",
        ),
        (
            containers(pod).any(|(it, _)| it.command.as_ref().is_some_and(|it| !it.is_empty())),
            "a container's command does not replace its image's entrypoint",
            "Zun passes it to the entrypoint as arguments",
            "use args, or an image with no entrypoint",
        ),
    ];
    let notices = all.into_iter().filter(|it| it.0).map(|(_, summary, evidence, fix)| {
        Fault::new(Code::ProviderLacksPodFeature, summary)
            .evidence(evidence)
            .fix(format!("{fix}, or run the pod on a real node"))
    });
    notices.collect()
}

fn unsupported(spec: &Value, microversion: u32) -> Vec<String> {
    let (root, mut found) = (FieldPath::from(["spec"]), Vec::new());
    for (key, value) in asked(spec) {
        let is_fine = match key {
            "initContainers" => microversion >= INIT_CONTAINERS,
            "dnsPolicy" => value == "ClusterFirst" || value == "Default",
            "terminationGracePeriodSeconds" => value.as_u64() <= Some(30),
            "os" => value["name"] == "linux",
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

/// Whether it is the volume that the API server adds, with nothing of the user's in it.
fn is_token(volume: &Value) -> bool {
    let name = volume["name"].as_str().unwrap_or_default();
    let sources = volume["projected"]["sources"].as_array().map(Vec::as_slice);
    let Some([token, authority, namespace]) = sources else { return false };
    let (token, fields) = (&token["serviceAccountToken"], &namespace["downwardAPI"]["items"]);
    name.starts_with("kube-api-access-")
        && token["path"] == "token"
        && token.get("audience").is_none()
        && authority["configMap"]["name"] == "kube-root-ca.crt"
        && items(fields).map(|(_, it)| &it["fieldRef"]["fieldPath"]).eq(["metadata.namespace"])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token() -> Value {
        let namespace =
            json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
        json!({"name": "kube-api-access-x", "projected": {"sources": [
            {"serviceAccountToken": {"path": "token", "expirationSeconds": 3607}},
            {"configMap": {"name": "kube-root-ca.crt"}},
            {"downwardAPI": {"items": [namespace]}},
        ]}})
    }

    #[test]
    fn another_system_and_a_volume_that_is_only_named_like_the_token_are_obstacles() {
        let (mut other, mut longer) = (token(), token());
        other["projected"]["sources"][1]["configMap"]["name"] = "mine".into();
        longer["projected"]["sources"].as_array_mut().unwrap().push(json!({"secret": {}}));
        let spec = json!({"os": {"name": "windows"}, "volumes": [token(), other, longer]});
        assert_eq!(
            unsupported(&spec, 37),
            ["spec.os", "spec.volumes[1].projected", "spec.volumes[2].projected"]
        );
    }

    #[test]
    fn each_difference_has_its_notice() {
        for (key, value, expected) in [
            ("volumes", json!([token()]), "service account token"),
            ("restartPolicy", json!("Never"), "never finish"),
            ("restartPolicy", json!("OnFailure"), "never finish"),
            ("initContainers", json!([{"name": "i"}]), "init container"),
            ("containers", json!([{"name": "a", "command": ["x"]}]), "entrypoint"),
        ] {
            let mut pod = json!({"spec": {"containers": [{"name": "a", "args": ["x"]}]}});
            pod["spec"][key] = value;
            let found = notices(&serde_json::from_value(pod).unwrap());
            assert!(matches!(&found[..], [it] if it.summary.contains(expected)), "{found:?}");
        }
    }

    #[test]
    fn what_the_api_server_adds_is_no_obstacle() {
        let spec = json!({
            "containers": [{"name": "a", "image": "a", "resources": {}, "terminationMessagePolicy": "File",
                "terminationMessagePath": "/dev/termination-log", "volumeMounts": [{"name": "kube-api-access-x"}]}],
            "volumes": [token()], "os": {"name": "linux"}, "dnsPolicy": "ClusterFirst",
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
