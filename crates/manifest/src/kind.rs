//! Tells from `apiVersion` and `kind` whether a node can run a document by itself.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::suggest::{did_you_mean, nearest, quoted};
use crate::{Document, Error};

/// The kinds that need no control plane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Pod,
    Deployment,
    ConfigMap,
    Secret,
    Service,
    EndpointSlice,
    NetworkPolicy,
    Namespace,
}

/// Name and apiVersion of what we accept.
const ACCEPTED: [(&str, &str, Kind); 8] = [
    ("Pod", "v1", Kind::Pod),
    ("Deployment", "apps/v1", Kind::Deployment),
    ("ConfigMap", "v1", Kind::ConfigMap),
    ("Secret", "v1", Kind::Secret),
    ("Service", "v1", Kind::Service),
    ("EndpointSlice", "discovery.k8s.io/v1", Kind::EndpointSlice),
    ("NetworkPolicy", "networking.k8s.io/v1", Kind::NetworkPolicy),
    ("Namespace", "v1", Kind::Namespace),
];

/// The other kinds of the groups without a dot in their name. Any other group can be extended,
/// so no kind in it can be called a typo.
const BUILT_IN: [&str; 24] = [
    "Binding",
    "ComponentStatus",
    "ControllerRevision",
    "CronJob",
    "DaemonSet",
    "Endpoints",
    "Event",
    "Eviction",
    "HorizontalPodAutoscaler",
    "Ingress",
    "Job",
    "LimitRange",
    "Node",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "PodDisruptionBudget",
    "PodSecurityPolicy",
    "PodTemplate",
    "ReplicaSet",
    "ReplicationController",
    "ResourceQuota",
    "Scale",
    "ServiceAccount",
    "StatefulSet",
];

impl Kind {
    pub(crate) fn of(document: &Document) -> Result<Self, Error> {
        let (version, name) = (header(document, "apiVersion")?, header(document, "kind")?);
        let group = version.split_once('/').map_or("", |(group, _)| group);
        let is_custom = group.contains('.') && !group.ends_with(".k8s.io");
        let message = match ACCEPTED.iter().find(|(known, ..)| *known == name) {
            Some(&(_, expected, kind)) if version == expected => return Ok(kind),
            Some((_, expected, _)) if !is_custom => {
                let message = format!("a {name} needs {expected:?}, not {}", quoted(version));
                return Err(document.error(["apiVersion"].into(), message));
            }
            _ if group.contains('.') || BUILT_IN.contains(&name) => format!(
                "{} needs a control plane; make one with `berth cluster create dev`",
                quoted(name)
            ),
            _ => {
                let known = ACCEPTED.iter().map(|(name, ..)| *name).chain(BUILT_IN);
                let hint = did_you_mean(name, known);
                format!("no kind {} in {}{hint}", quoted(name), quoted(version))
            }
        };
        Err(document.error(["kind"].into(), message))
    }
}

/// Displays as kubectl names the kind: `pod`, `deployment.apps`.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pod => "pod",
            Self::Deployment => "deployment.apps",
            Self::ConfigMap => "configmap",
            Self::Secret => "secret",
            Self::Service => "service",
            Self::EndpointSlice => "endpointslice.discovery.k8s.io",
            Self::NetworkPolicy => "networkpolicy.networking.k8s.io",
            Self::Namespace => "namespace",
        })
    }
}

fn header<'a>(document: &'a Document, field: &str) -> Result<&'a str, Error> {
    let mut keys = document.value.as_object().into_iter().flat_map(|object| object.keys());
    let (at, message) = match &document.value[field] {
        Value::String(text) if !text.is_empty() => return Ok(text),
        Value::Null | Value::String(_) => {
            match keys.find(|key| *key != field && nearest(key, [field]).is_some()) {
                Some(typo) => (typo.as_str(), format!("unknown field; did you mean {field:?}?")),
                None => (field, "required".to_owned()),
            }
        }
        _ => (field, "expected a string".to_owned()),
    };
    Err(document.error([at].into(), message))
}
