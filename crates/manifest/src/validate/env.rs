//! Environment variables, and the downward API's selectors.

use super::field::Field;
use super::format::{ANNOTATION_KEY, DATA_KEY, DNS_SUBDOMAIN, ENV_NAME, QUALIFIED_NAME};

const ENV_FIELDS: [&str; 9] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];

const RESOURCES: [&str; 6] = [
    "limits.cpu",
    "limits.memory",
    "limits.ephemeral-storage",
    "requests.cpu",
    "requests.memory",
    "requests.ephemeral-storage",
];

const BYTE_DIVISORS: [&str; 13] =
    ["1", "1k", "1M", "1G", "1T", "1P", "1E", "1Ki", "1Mi", "1Gi", "1Ti", "1Pi", "1Ei"];

pub(super) fn variable(variable: &Field) {
    variable.get("name").required().matches(ENV_NAME);
    let source = variable.get("valueFrom");
    if variable.get("value").is_set() {
        source.forbidden("cannot be used together with value");
    }
    source.exactly_one_of(&["fieldRef", "resourceFieldRef", "configMapKeyRef", "secretKeyRef"]);
    field_selector(&source.get("fieldRef"), &ENV_FIELDS);
}

pub(super) fn from_source(source: &Field) {
    source.get("prefix").matches(ENV_NAME);
    let kinds = ["configMapRef", "secretRef"];
    source.exactly_one_of(&kinds);
    for reference in kinds.map(|kind| source.get(kind)).iter().filter(|field| field.is_set()) {
        reference.get("name").required().matches(DNS_SUBDOMAIN);
    }
}

pub(super) fn key_selector(selector: &Field) {
    selector.get("name").required().matches(DNS_SUBDOMAIN);
    selector.get("key").required().matches(DATA_KEY);
}

/// A `fieldRef`, which may name one label, one annotation, or one of `allowed`.
pub(super) fn field_selector(selector: &Field, allowed: &[&str]) {
    if !selector.is_set() {
        return;
    }
    selector.get("apiVersion").one_of(&["v1"]);
    let path = selector.get("fieldPath");
    match path.required().text().and_then(|path| path.strip_suffix("']")?.split_once("['")) {
        Some(("metadata.labels", key)) => path.check_text(key, QUALIFIED_NAME),
        Some(("metadata.annotations", key)) => path.check_text(key, ANNOTATION_KEY),
        _ => path.one_of(allowed),
    }
}

pub(super) fn resource_selector(selector: &Field) {
    let (resource, divisor) = (selector.get("resource"), selector.get("divisor"));
    let name = resource.required().text().unwrap_or_default();
    if !name.starts_with("limits.hugepages-") && !name.starts_with("requests.hugepages-") {
        resource.one_of(&RESOURCES);
    }
    if !divisor.is("0") {
        divisor.one_of(if name.ends_with(".cpu") { &["1m", "1"] } else { &BYTE_DIVISORS });
    }
}
