//! A pod as a fleet keeps it. Its spec and status stay JSON until they are needed, which takes a
//! tenth of the memory of their parsed form.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use kube::Resource;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

#[derive(Clone, Debug, Deserialize)]
pub struct Bound {
    #[serde(deserialize_with = "without_managed_fields")]
    pub metadata: ObjectMeta,
    spec: Box<RawValue>,
    status: Box<RawValue>,
}

impl Bound {
    pub fn pod(&self) -> serde_json::Result<Pod> {
        let (spec, status) = (self.spec.get(), self.status.get());
        let (spec, status) = (serde_json::from_str(spec)?, serde_json::from_str(status)?);
        Ok(Pod { metadata: self.metadata.clone(), spec, status })
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn node(&self) -> Option<String> {
        #[derive(Deserialize)]
        struct Spec {
            #[serde(rename = "nodeName")]
            node: String,
        }
        serde_json::from_str(self.spec.get()).ok().map(|Spec { node }| node)
    }

    /// `None` once the pod has finished, when another may have its address.
    pub fn address(&self) -> Option<IpAddr> {
        #[derive(Deserialize)]
        struct Status {
            #[serde(rename = "podIP")]
            address: IpAddr,
            phase: String,
        }
        let Status { address, phase } = serde_json::from_str(self.status.get()).ok()?;
        (!matches!(phase.as_str(), "Succeeded" | "Failed")).then_some(address)
    }
}

/// They are most of an object's metadata, and slow to parse.
fn without_managed_fields<'de, D: Deserializer<'de>>(input: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Kept {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        owner_references: Option<Vec<OwnerReference>>,
        finalizers: Option<Vec<String>>,
        deletion_timestamp: Option<Time>,
        deletion_grace_period_seconds: Option<i64>,
    }
    let kept = Kept::deserialize(input)?;
    Ok(ObjectMeta {
        name: kept.name,
        namespace: kept.namespace,
        uid: kept.uid,
        resource_version: kept.resource_version,
        labels: kept.labels,
        annotations: kept.annotations,
        owner_references: kept.owner_references,
        finalizers: kept.finalizers,
        deletion_timestamp: kept.deletion_timestamp,
        deletion_grace_period_seconds: kept.deletion_grace_period_seconds,
        ..ObjectMeta::default()
    })
}

impl Resource for Bound {
    type DynamicType = ();
    type Scope = NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        Pod::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        Pod::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        Pod::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        Pod::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
