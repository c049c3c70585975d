//! The pods of a Deployment.

use berth_manifest::{Object, replicas};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::load;

fn pods(name: &str, count: u32, image: &str) -> Vec<Pod> {
    let objects = load(format!(
        "
apiVersion: apps/v1
kind: Deployment
metadata: {{name: {name}, namespace: shop}}
spec:
  replicas: {count}
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}, annotations: {{note: a}}}}
    spec: {{containers: [{{name: web, image: {image}, resources: {{limits: {{cpu: 1}}}}}}]}}"
    ));
    let [Object::Deployment(deployment)] = &objects.unwrap()[..] else { panic!("one Deployment") };
    replicas(deployment)
}

fn name(pod: &Pod) -> &str {
    pod.metadata.name.as_deref().unwrap()
}

/// If this fails, an upgrade of berth would replace every running replica.
#[test]
fn names_and_labels_never_change() {
    assert_eq!(
        json!(pods("web", 2, "nginx")[1].metadata),
        json!({
            "name": "web-sjprthj7qp-1",
            "namespace": "shop",
            "labels": {"app": "web", "pod-template-hash": "sjprthj7qp"},
            "annotations": {"note": "a"},
        })
    );
}

#[test]
fn scaling_keeps_pods_and_a_new_template_replaces_them() {
    assert_eq!(pods("web", 3, "nginx")[..2], pods("web", 2, "nginx"));
    assert_eq!(pods("web", 0, "nginx"), []);
    assert_ne!(name(&pods("web", 1, "nginx")[0]), name(&pods("web", 1, "httpd")[0]));
}

#[test]
fn long_names_give_valid_distinct_and_defaulted_pods() {
    let last = |end| {
        let long = format!("{}.{}{end}", "a".repeat(46), "b".repeat(200));
        pods(&long, 1000, "nginx").pop().unwrap()
    };
    let (pod, other) = (last("x"), last("y"));
    assert_ne!(name(&pod), name(&other));
    assert!(name(&pod).len() <= 63 && name(&pod).ends_with("-999"), "{}", name(&pod));
    assert_eq!(load(json!(pod).to_string()), Ok(vec![Object::Pod(Box::new(pod))]));
}
