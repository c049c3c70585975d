//! Our defaults against the real ones. Each `NAME.json` in `data` is what the API server 1.34.3
//! answered to `kubectl create --dry-run=server -o json -f NAME.yaml`.

use std::path::Path;

use berth_manifest::Object;
use serde_json::{Value, json};

use crate::load;

/// What the Priority and DefaultTolerationSeconds admission plugins add to a pod's spec.
const FROM_ADMISSION: [&str; 3] = ["preemptionPolicy", "priority", "tolerations"];

#[track_caller]
fn check(name: &str, key: &str) {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/manifest/data").join(name);
    let read = |extension| std::fs::read(data.with_extension(extension)).unwrap();
    let mut answer: Value = serde_json::from_slice(&read("json")).unwrap();
    if let Some(Value::Object(spec)) = answer.get_mut("spec") {
        spec.retain(|field, _| !FROM_ADMISSION.contains(&field.as_str()));
    }
    let printed = answer.to_string();
    answer.as_object_mut().unwrap().remove("status");
    for field in ["creationTimestamp", "generation", "uid"] {
        answer["metadata"].as_object_mut().unwrap().remove(field);
    }

    let ours = load(read("yaml")).unwrap();
    assert_eq!(json!(ours), json!([answer]));
    assert_eq!(ours[0].key().to_string(), key);
    assert_eq!(serde_json::from_value::<Object>(answer).unwrap(), ours[0]);
    assert_eq!(load(printed).unwrap(), ours, "what the server prints reads as the same object");
}

#[test]
fn pod() {
    check("pod", "pod/rich");
}

#[test]
fn pod_with_its_own_limits() {
    check("budget", "pod/budget");
}

#[test]
fn deployment() {
    check("deployment", "deployment.apps/web");
}

#[test]
fn config_map() {
    check("configmap", "configmap/settings");
}

#[test]
fn secret() {
    check("secret", "secret/login");
}

#[test]
fn services_and_their_endpoints() {
    check("service", "service/web");
    check("headless", "service/database");
    check("slice", "endpointslice.discovery.k8s.io/database");
}

#[test]
fn policy_and_namespace() {
    check("policy", "networkpolicy.networking.k8s.io/guard");
    check("namespace", "namespace/shop");
}

#[test]
fn generated_names_differ_and_fit_a_hostname() {
    let prefix = "a".repeat(70);
    let text = format!("---\napiVersion: v1\nkind: Secret\nmetadata: {{generateName: {prefix}}}\n");
    let names: Vec<_> = load(text.repeat(2)).unwrap().iter().map(|one| one.key().name).collect();
    assert_ne!(names[0], names[1]);
    assert!(names.iter().all(|name| name.len() == 63 && name.starts_with(&prefix[..58])));
}
