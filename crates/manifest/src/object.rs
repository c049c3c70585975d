//! The objects that a node runs without a control plane, and their identity.

use std::fmt;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Pod, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::Kind;

/// Serialized as the plain Kubernetes JSON.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Object {
    Pod(Box<Pod>),
    Deployment(Box<Deployment>),
    ConfigMap(Box<ConfigMap>),
    Secret(Box<Secret>),
    Service(Box<Service>),
    EndpointSlice(Box<EndpointSlice>),
    NetworkPolicy(Box<NetworkPolicy>),
    Namespace(Box<Namespace>),
}

/// What makes two objects the same one. It displays as in kubectl: `deployment.apps/web`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectKey {
    pub kind: Kind,
    /// Empty for a Namespace.
    pub namespace: String,
    pub name: String,
}

impl Object {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Pod(_) => Kind::Pod,
            Self::Deployment(_) => Kind::Deployment,
            Self::ConfigMap(_) => Kind::ConfigMap,
            Self::Secret(_) => Kind::Secret,
            Self::Service(_) => Kind::Service,
            Self::EndpointSlice(_) => Kind::EndpointSlice,
            Self::NetworkPolicy(_) => Kind::NetworkPolicy,
            Self::Namespace(_) => Kind::Namespace,
        }
    }

    pub fn key(&self) -> ObjectKey {
        let metadata = self.metadata();
        ObjectKey {
            kind: self.kind(),
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
        }
    }

    /// The pods that this object calls for.
    pub fn pods(&self) -> Vec<Pod> {
        match self {
            Self::Pod(pod) => vec![Pod::clone(pod)],
            Self::Deployment(deployment) => crate::replicas(deployment),
            _ => Vec::new(),
        }
    }

    pub fn metadata(&self) -> &ObjectMeta {
        match self {
            Self::Pod(pod) => &pod.metadata,
            Self::Deployment(deployment) => &deployment.metadata,
            Self::ConfigMap(config_map) => &config_map.metadata,
            Self::Secret(secret) => &secret.metadata,
            Self::Service(service) => &service.metadata,
            Self::EndpointSlice(slice) => &slice.metadata,
            Self::NetworkPolicy(policy) => &policy.metadata,
            Self::Namespace(namespace) => &namespace.metadata,
        }
    }

    pub fn metadata_mut(&mut self) -> &mut ObjectMeta {
        match self {
            Self::Pod(pod) => &mut pod.metadata,
            Self::Deployment(deployment) => &mut deployment.metadata,
            Self::ConfigMap(config_map) => &mut config_map.metadata,
            Self::Secret(secret) => &mut secret.metadata,
            Self::Service(service) => &mut service.metadata,
            Self::EndpointSlice(slice) => &mut slice.metadata,
            Self::NetworkPolicy(policy) => &mut policy.metadata,
            Self::Namespace(namespace) => &mut namespace.metadata,
        }
    }

    pub(crate) fn from_value(kind: Kind, value: Value) -> serde_json::Result<Self> {
        match kind {
            Kind::Pod => serde_json::from_value(value).map(Self::Pod),
            Kind::Deployment => serde_json::from_value(value).map(Self::Deployment),
            Kind::ConfigMap => serde_json::from_value(value).map(Self::ConfigMap),
            Kind::Secret => serde_json::from_value(value).map(Self::Secret),
            Kind::Service => serde_json::from_value(value).map(Self::Service),
            Kind::EndpointSlice => serde_json::from_value(value).map(Self::EndpointSlice),
            Kind::NetworkPolicy => serde_json::from_value(value).map(Self::NetworkPolicy),
            Kind::Namespace => serde_json::from_value(value).map(Self::Namespace),
        }
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        Kind::deserialize(&value["kind"])
            .and_then(|kind| Self::from_value(kind, value))
            .map_err(D::Error::custom)
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}
