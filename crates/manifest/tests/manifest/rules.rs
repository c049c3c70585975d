//! What is refused, and in which words.

use crate::load;

/// A valid object on one line, with `yaml` added to the mapping that `place` names.
fn manifest(place: &str, yaml: &str) -> String {
    let object = |version, kind, rest: &str| {
        format!("apiVersion: {version}, kind: {kind}, metadata: {{name: a}}, {rest}")
    };
    let pod = |spec: String| object("v1", "Pod", &format!("spec: {{{spec}}}"));
    let template = "{metadata: {labels: {app: a}}, spec: {containers: [{name: a, image: a}]}}";
    let fields = match place {
        "container" => {
            pod(format!("volumes: [{{name: data}}], containers: [{{name: app, image: a, {yaml}}}]"))
        }
        "pod" => pod(format!("containers: [{{name: app, image: a}}], {yaml}")),
        "deployment" => {
            object("apps/v1", "Deployment", &format!("spec: {{template: {template}, {yaml}}}"))
        }
        "configmap" => object("v1", "ConfigMap", yaml),
        "secret" => object("v1", "Secret", yaml),
        "service" => object("v1", "Service", &format!("spec: {{{yaml}}}")),
        "slice" => object("discovery.k8s.io/v1", "EndpointSlice", yaml),
        "policy" => object("networking.k8s.io/v1", "NetworkPolicy", &format!("spec: {{{yaml}}}")),
        "metadata" => format!("apiVersion: v1, kind: ConfigMap, metadata: {{{yaml}}}"),
        "object" => yaml.to_owned(),
        _ => panic!("no place is called {place}"),
    };
    format!("{{{fields}}}")
}

#[track_caller]
fn check(text: &str, expected: &[&str]) {
    let errors = load(text).err().unwrap_or_default();
    assert_eq!(errors.lines().collect::<Vec<_>>(), expected, "for {text:.500}");
}

#[test]
fn each_case_gets_its_verdict() {
    let lines = include_str!("data/rules.txt").lines();
    let lines: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
    for case in lines.chunk_by(|_, next| next.starts_with(' ')) {
        let (place, yaml) = case[0].split_once(' ').unwrap();
        let errors: Vec<_> = case[1..].iter().map(|line| format!("m:1: {}", line.trim())).collect();
        check(&manifest(place, yaml), &errors.iter().map(String::as_str).collect::<Vec<_>>());
    }
}

#[test]
fn every_mistake_is_reported_at_its_line() {
    check(
        "\
apiVersion: v1
kind: Pod
metadata:
  name: Web_
  namespace: shop
spec:
  containers:
    - name: web
      comand: [serve]
      resources:
        limits:
          cpu: 1
      requests:
        cpu: 1
---
apiVersion: batch/v1
kind: Job
",
        &[
            "m:4: metadata.name: \"Web_\" must be at most 253 of a-z, 0-9, '-' and '.', with a \
             letter or digit at each end and beside each '.'",
            "m:8: spec.containers[0].image: required",
            "m:9: spec.containers[0].comand: unknown field; did you mean \"command\"?",
            "m:13: spec.containers[0].requests: unknown field; it belongs one level down, in \
             spec.containers[0].resources",
            "m:17: kind: \"Job\" needs a control plane; make one with `berth cluster create dev`",
        ],
    );
}

#[test]
fn an_object_may_be_given_once_in_each_namespace() {
    let metadata = ["name: a", "name: a, namespace: b", "name: a, namespace: default"];
    check(
        &metadata.map(|yaml| manifest("metadata", yaml)).join("\n---\n"),
        &["m:5: metadata.name: configmap/a is already given at m:1"],
    );
}

#[test]
fn data_is_limited_to_one_mebibyte() {
    let text = "x".repeat((1 << 20) - 2);
    check(&manifest("secret", &format!("data: {{a: eHg=}}, stringData: {{b: {text}}}")), &[]);
    check(
        &manifest("configmap", &format!("binaryData: {{a: eHh4}}, data: {{b: {text}}}")),
        &["m:1: data: 1048577 bytes in all is more than the limit of 1 MiB"],
    );
}

#[test]
fn errors_are_capped() {
    let errors = load(manifest("container", &format!("args: [{}]", "1, ".repeat(60)))).unwrap_err();
    assert_eq!(errors.lines().count(), 51);
    assert_eq!(errors.lines().last(), Some("and 10 more"));
}
