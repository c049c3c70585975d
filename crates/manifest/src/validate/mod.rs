//! The API server's rules for the fields that a node relies on.
//!
//! Rules hang on a type and run wherever it appears, after the defaults. Those that only a
//! scheduler or a storage driver needs, such as affinity's, are left out.

mod container;
mod data;
mod deployment;
mod env;
mod field;
pub(crate) mod format;
mod metadata;
mod pod;
mod policy;
mod resources;
mod security;
mod service;
mod slice;
mod volume;

use std::cell::RefCell;

use serde_json::Value;

use self::field::Field;
use crate::shape::Shape;
use crate::{Document, Errors};

/// Adds what is invalid in `value` to `malformed`, the errors from decoding it.
pub(crate) fn validate(
    value: &Value,
    shape: &Shape,
    document: &Document,
    malformed: Errors,
) -> Errors {
    let invalid = RefCell::default();
    let object = Field::root(value, shape, document, &invalid);
    metadata::object(&object);
    walk(&object);

    let mut errors = malformed.clone();
    for error in invalid.into_inner() {
        // What failed to decode is missing from `value`. The rules that miss it have no news.
        let is_consequence = malformed.iter().any(|cause| {
            cause.field.is_within(&error.field) || error.field.is_within(&cause.field)
        });
        if !is_consequence {
            errors.push(error);
        }
    }
    errors
}

fn walk(field: &Field) {
    match field.shape {
        Shape::List(_) => field.items().for_each(|item| walk(&item)),
        Shape::Struct(name, _) if field.is_set() => {
            check(name, field);
            field.set_fields().for_each(|(_, child)| walk(&child));
        }
        _ => {}
    }
}

fn check(type_name: &str, field: &Field) {
    match type_name {
        "ObjectMeta" => metadata::labels_and_annotations(field),
        "LabelSelector" => metadata::selector(field),
        "ConfigMap" => data::config_map(field),
        "Secret" => data::secret(field),
        "Pod" | "Deployment" | "PodTemplateSpec" => _ = field.get("spec").required(),
        "DeploymentSpec" => deployment::spec(field),
        "DeploymentStrategy" => deployment::strategy(field),
        "PodSpec" => pod::spec(field),
        "PodDNSConfig" => pod::dns_config(field),
        "HostAlias" => pod::host_alias(field),
        "Toleration" => pod::toleration(field),
        "Container" => container::container(field),
        "ContainerPort" => container::port(field),
        "Probe" => container::probe(field),
        "LifecycleHandler" => field.exactly_one_of(&["exec", "httpGet", "tcpSocket", "sleep"]),
        "ExecAction" => _ = field.get("command").required(),
        "HTTPGetAction" => container::http_get(field),
        "TCPSocketAction" | "GRPCAction" => container::target_port(field),
        "ResourceRequirements" => resources::requirements(field),
        "EnvVar" => env::variable(field),
        "EnvFromSource" => env::from_source(field),
        "ConfigMapKeySelector" | "SecretKeySelector" => env::key_selector(field),
        "ResourceFieldSelector" => env::resource_selector(field),
        "PodSecurityContext" => security::pod(field),
        "SecurityContext" => security::container(field),
        "SeccompProfile" | "AppArmorProfile" => security::profile(field),
        "Volume" => volume::volume(field),
        "VolumeMount" => volume::mount(field),
        "VolumeProjection" => volume::projection(field),
        "KeyToPath" => volume::key_to_path(field),
        "DownwardAPIVolumeFile" => volume::downward_file(field),
        "ServiceSpec" => service::spec(field),
        "ServicePort" => service::port(field),
        "EndpointSlice" => slice::slice(field),
        "NetworkPolicySpec" => policy::spec(field),
        "NetworkPolicyPeer" => policy::peer(field),
        "NetworkPolicyPort" => policy::port(field),
        "IPBlock" => policy::block(field),
        _ => {}
    }
}
