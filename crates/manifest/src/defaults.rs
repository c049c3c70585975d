//! The defaults of the Kubernetes 1.34 API server.
//!
//! As upstream, they hang on a type and apply wherever that type appears. Those on `Pod` itself
//! therefore miss a Deployment's template, and reach its pods only when they are made.

use serde_json::{Value, json};

use crate::quantity::{self, Amount, Notation};
use crate::shape::Shape;

/// The label by which a selector can name a namespace.
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Fills in `value` and everything under it.
pub(crate) fn apply(value: &mut Value, shape: &Shape) {
    match (shape, &mut *value) {
        (Shape::List(shape), Value::Array(items)) => {
            items.iter_mut().for_each(|item| apply(item, shape));
        }
        (Shape::Struct(name, fields), Value::Object(_)) => {
            fill(name, value);
            for (field, shape) in fields {
                if let Some(value) = value.get_mut(field) {
                    apply(value, shape);
                }
            }
        }
        _ => {}
    }
}

fn fill(type_name: &str, value: &mut Value) {
    match type_name {
        "PodTemplateSpec" => default(value, "metadata", json!({})),
        "DeploymentSpec" => {
            default(value, "replicas", 1);
            default(value, "revisionHistoryLimit", 10);
            default(value, "progressDeadlineSeconds", 600);
            default(value, "strategy", json!({}));
        }
        "DeploymentStrategy" => {
            default(value, "type", "RollingUpdate");
            if value["type"] == "RollingUpdate" {
                default(value, "rollingUpdate", json!({}));
            }
        }
        "RollingUpdateDeployment" => {
            default(value, "maxSurge", "25%");
            default(value, "maxUnavailable", "25%");
        }
        "Secret" => default(value, "type", "Opaque"),
        "Pod" => value.get_mut("spec").into_iter().for_each(pod),
        "PodSpec" => pod_spec(value),
        "Container" => {
            let policy = pull_policy(&value["image"]);
            default(value, "imagePullPolicy", policy);
            default(value, "terminationMessagePath", "/dev/termination-log");
            default(value, "terminationMessagePolicy", "File");
            default(value, "resources", json!({}));
        }
        "ContainerPort" | "NetworkPolicyPort" => default(value, "protocol", "TCP"),
        "ResourceRequirements" => round_resources(value),
        "Probe" => {
            default_if_zero(value, "timeoutSeconds", 1);
            default_if_zero(value, "periodSeconds", 10);
            default_if_zero(value, "successThreshold", 1);
            default_if_zero(value, "failureThreshold", 3);
        }
        "HTTPGetAction" => {
            default(value, "path", "/");
            default(value, "scheme", "HTTP");
        }
        "GRPCAction" => default(value, "service", ""),
        "ObjectFieldSelector" => default(value, "apiVersion", "v1"),
        "ResourceFieldSelector" => default(value, "divisor", "0"),
        "Volume" if value.as_object().is_some_and(|map| map.keys().all(|key| key == "name")) => {
            default(value, "emptyDir", json!({}));
        }
        "ConfigMapVolumeSource"
        | "SecretVolumeSource"
        | "DownwardAPIVolumeSource"
        | "ProjectedVolumeSource" => default(value, "defaultMode", 0o644),
        "ServiceAccountTokenProjection" => default(value, "expirationSeconds", 3600),
        "HostPathVolumeSource" => default(value, "type", ""),
        "ImageVolumeSource" => {
            let policy = pull_policy(&value["reference"]);
            default(value, "pullPolicy", policy);
        }
        "PersistentVolumeClaimSpec" => default(value, "volumeMode", "Filesystem"),
        "Service" | "NetworkPolicy" => default(value, "spec", json!({})),
        "ServiceSpec" => service_spec(value),
        "ServicePort" => {
            default(value, "protocol", "TCP");
            if let Some(port) = value.get("port").cloned() {
                default_if_zero(value, "targetPort", port);
            }
            remove_if_zero(value, "nodePort");
        }
        "EndpointPort" => {
            default(value, "name", "");
            default(value, "protocol", "TCP");
        }
        "NetworkPolicySpec" => {
            let types = if value["egress"].is_array() { 2 } else { 1 };
            default(value, "policyTypes", &["Ingress", "Egress"][..types]);
            default(value, "podSelector", json!({}));
        }
        "Namespace" => {
            if let Some(name) = value["metadata"].get("name").cloned() {
                value["metadata"]["labels"][NAMESPACE_NAME_LABEL] = name;
            }
            default(&mut value["spec"], "finalizers", json!(["kubernetes"]));
        }
        _ => {}
    }
}

/// Those of a cluster that has only IPv4. Addresses and node ports are left to whoever runs it.
fn service_spec(spec: &mut Value) {
    default(spec, "type", "ClusterIP");
    default(spec, "sessionAffinity", "None");
    remove_if_zero(spec, "healthCheckNodePort");
    match spec["sessionAffinity"] == "ClientIP" {
        true => default(&mut spec["sessionAffinityConfig"]["clientIP"], "timeoutSeconds", 10800),
        false => remove(spec, "sessionAffinityConfig"),
    }
    if spec["type"] == "ExternalName" {
        return remove(spec, "internalTrafficPolicy");
    }
    default(spec, "internalTrafficPolicy", "Cluster");
    if spec["type"] != "ClusterIP" || spec["externalIPs"].is_array() {
        default(spec, "externalTrafficPolicy", "Cluster");
    }
    if spec["type"] == "LoadBalancer" {
        default(spec, "allocateLoadBalancerNodePorts", true);
    }
    if let Some(address) = spec.get("clusterIP").cloned() {
        default(spec, "clusterIPs", json!([address]));
    }
    // Such a Service is only a name for addresses that are given by hand, of either family.
    if spec["clusterIP"] == "None" && spec["selector"].is_null() {
        default(spec, "ipFamilyPolicy", "RequireDualStack");
        if spec["ipFamilyPolicy"] != "SingleStack" {
            default(spec, "ipFamilies", json!(["IPv4", "IPv6"]));
        }
    }
    default(spec, "ipFamilyPolicy", "SingleStack");
    default(spec, "ipFamilies", json!(["IPv4"]));
}

fn pod_spec(spec: &mut Value) {
    default(spec, "restartPolicy", "Always");
    default(spec, "dnsPolicy", "ClusterFirst");
    default(spec, "schedulerName", "default-scheduler");
    default(spec, "terminationGracePeriodSeconds", 30);
    default(spec, "securityContext", json!({}));
    // `serviceAccount` is the old spelling, and the two are kept equal.
    if let Some(name) = spec.get("serviceAccountName").or(spec.get("serviceAccount")).cloned() {
        spec["serviceAccount"] = name.clone();
        spec["serviceAccountName"] = name;
    }
}

fn pod(spec: &mut Value) {
    default(spec, "enableServiceLinks", true);
    if spec["terminationGracePeriodSeconds"].as_i64().is_some_and(i64::is_negative) {
        spec["terminationGracePeriodSeconds"] = 1.into();
    }
    let host_network = spec["hostNetwork"] == true;
    for list in ["initContainers", "containers"] {
        for container in items(spec, list) {
            container.get_mut("resources").into_iter().for_each(requests_from_limits);
            for port in items(container, "ports").filter(|_| host_network) {
                default_if_zero(port, "hostPort", port["containerPort"].clone());
            }
        }
    }
    // A pod with limits of its own requests what its containers do, or else those limits.
    if spec["resources"]["limits"].is_object() {
        for (resource, notation) in [("cpu", Notation::Decimal), ("memory", Notation::Binary)] {
            if let Some(total) = total_request(spec, resource) {
                default(&mut spec["resources"]["requests"], resource, total.canonical(notation));
            }
        }
        requests_from_limits(&mut spec["resources"]);
    }
}

fn requests_from_limits(resources: &mut Value) {
    for (resource, limit) in resources["limits"].as_object().cloned().unwrap_or_default() {
        default(&mut resources["requests"], &resource, limit);
    }
}

/// The most that the containers request at any one time. Sidecars run beside all that follows them.
fn total_request(spec: &Value, resource: &str) -> Option<Amount> {
    let (mut running, mut peak) = (Amount::ZERO, None);
    for list in ["initContainers", "containers"] {
        for container in spec[list].as_array().into_iter().flatten() {
            let request = container["resources"]["requests"][resource].as_str();
            let Some(Ok(request)) = request.map(quantity::parse) else { continue };
            peak = peak.max(Some(running + request));
            if list == "containers" || container["restartPolicy"] == "Always" {
                running = running + request;
            }
        }
    }
    peak
}

fn round_resources(resources: &mut Value) {
    for list in ["limits", "requests"] {
        let entries = resources.get_mut(list).and_then(Value::as_object_mut);
        for value in entries.into_iter().flat_map(|entries| entries.values_mut()) {
            if let Some(Ok((amount, notation))) = value.as_str().map(quantity::parse_with_notation)
            {
                *value = amount.rounded_to_millis().canonical(notation).into();
            }
        }
    }
}

/// `Always` for the tag `latest`, which is implied where there is neither tag nor digest.
fn pull_policy(image: &Value) -> &'static str {
    let image = image.as_str().unwrap_or_default();
    let (name, has_digest) = image.split_once('@').map_or((image, false), |(name, _)| (name, true));
    // A colon before the last slash is a registry's port.
    match name.rsplit('/').next().and_then(|last| last.split_once(':')) {
        Some((_, "latest")) => "Always",
        None if !has_digest => "Always",
        _ => "IfNotPresent",
    }
}

fn items<'a>(value: &'a mut Value, field: &str) -> impl Iterator<Item = &'a mut Value> + use<'a> {
    value.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten()
}

fn default(value: &mut Value, field: &str, default: impl Into<Value>) {
    if value.get(field).is_none() {
        value[field] = default.into();
    }
}

/// For the numbers that Go holds by value, where zero and absent are one.
fn default_if_zero(value: &mut Value, field: &str, default: impl Into<Value>) {
    if value.get(field).is_none_or(|number| number == 0) {
        value[field] = default.into();
    }
}

fn remove(value: &mut Value, field: &str) {
    value.as_object_mut().map(|fields| fields.remove(field));
}

fn remove_if_zero(value: &mut Value, field: &str) {
    if value[field] == 0 {
        remove(value, field);
    }
}
