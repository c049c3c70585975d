//! The planner and the status, run against a machine that exists only in memory.

mod cases;
mod machine;
mod properties;

use serde_json::{Value, json};

use super::Desired;

/// A pod with one container, `app`, and whatever else `spec` has.
pub fn pod(mut spec: Value) -> Desired {
    spec.as_object_mut().unwrap().entry("containers").or_insert(json!([container("app")]));
    let metadata = json!({"name": "web", "namespace": "default", "uid": "1-1"});
    Desired::new(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
}

fn container(name: &str) -> Value {
    json!({"name": name, "image": "image:1"})
}

fn sidecar(name: &str) -> Value {
    json!({"name": name, "image": "image:1", "restartPolicy": "Always"})
}
