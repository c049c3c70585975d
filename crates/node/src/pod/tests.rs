use serde_json::{Value, json};

use super::*;

/// A pod with one container, `app`, and whatever else `spec` has.
pub fn pod(mut spec: Value) -> Desired {
    spec.as_object_mut()
        .unwrap()
        .entry("containers")
        .or_insert(json!([{"name": "app", "image": "app:1"}]));
    let metadata = json!({"name": "web", "namespace": "default", "uid": "1-1"});
    Desired::new(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
}
