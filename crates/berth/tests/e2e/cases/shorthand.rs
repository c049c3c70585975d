//! Turning what a case writes into what the API server takes.

use std::collections::BTreeMap;

use berth_rig::images::BUSYBOX;
use serde_json::{Value, json};

/// Replaces each `{{name}}` in every key and text of `value`.
pub fn fill_in(value: &Value, variables: &BTreeMap<String, String>) -> Value {
    let fill = |text: &String| {
        variables.iter().fold(text.clone(), |text, (name, value)| {
            text.replace(&["{{", name, "}}"].concat(), value)
        })
    };
    match value {
        Value::String(text) => fill(text).into(),
        Value::Array(items) => items.iter().map(|item| fill_in(item, variables)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| (fill(key), fill_in(value, variables))).collect()
        }
        other => other.clone(),
    }
}

/// A whole pod, from its `metadata`, `spec`, `volumes` and `main`.
pub fn pod(mut written: Value) -> Value {
    let [metadata, mut spec, volumes, mut main] =
        ["metadata", "spec", "volumes", "main"].map(|part| written[part].take());
    default(&mut spec["restartPolicy"], "Never");
    default(&mut spec["automountServiceAccountToken"], false);
    default(&mut main["name"], "main");
    if ["run", "image", "command"].iter().all(|field| main.get(field).is_none()) {
        default(&mut main["serve"], "");
    }
    default(&mut main["image"], BUSYBOX);
    list(&mut spec["containers"]).insert(0, main);

    let mut mounts = Vec::new();
    for (name, mut volume) in volumes.as_object().cloned().unwrap_or_default() {
        mounts.push(json!({"name": name, "mountPath": format!("/{name}")}));
        volume["name"] = name.into();
        list(&mut spec["volumes"]).push(volume);
    }
    for kind in ["initContainers", "containers"] {
        for container in list(&mut spec[kind]) {
            default(&mut container["volumeMounts"], mounts.clone());
        }
    }
    json!({"metadata": metadata, "spec": spec})
}

/// Makes a busybox container of whatever has a script to `run` or to `serve`, at any depth.
pub fn scripts(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(scripts),
        Value::Object(fields) => {
            fields.values_mut().for_each(scripts);
            let script = match (fields.remove("run"), fields.remove("serve")) {
                (Some(Value::String(script)), _) => script,
                // A container's first process ignores SIGTERM unless it has a handler.
                (_, Some(Value::String(script))) => {
                    format!("trap 'exit 0' TERM\n{script}\nsleep 3600 & wait")
                }
                _ => return,
            };
            value["command"] = json!(["sh", "-ec", script]);
            default(&mut value["image"], BUSYBOX);
        }
        _ => {}
    }
}

fn default(field: &mut Value, value: impl Into<Value>) {
    if field.is_null() {
        *field = value.into();
    }
}

fn list(field: &mut Value) -> &mut Vec<Value> {
    default(field, json!([]));
    field.as_array_mut().expect("a list")
}
