//! The Tenant resource.

use std::borrow::Cow;
use std::net::SocketAddrV4;

use berth_manifest::quoted;
use k8s_openapi::ClusterResourceScope;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::TypeMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Spec, TenantId};

const LONGEST_NAME: usize = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tenant {
    #[serde(flatten)]
    pub types: Option<TypeMeta>,
    pub metadata: ObjectMeta,
    /// As it was written, so that one Tenant's mistake cannot break the list of them all.
    #[serde(default)]
    pub spec: Value,
    #[serde(default)]
    pub status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: Phase,
    /// What it waits for, or why it has failed.
    pub message: Option<String>,
    pub observed_generation: Option<i64>,
    pub id: Option<TenantId>,
    /// Where nodes reach its API server.
    pub server: Option<SocketAddrV4>,
    /// How many nodes are granted to it.
    pub nodes: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    /// A pod can start.
    Ready,
    /// It is tried again, and whatever of it runs is left running.
    Failed,
    Deleting,
}

impl Tenant {
    /// The key of its kubeconfig in its [`secret`](Self::secret).
    pub const KUBECONFIG: &str = "kubeconfig";

    pub fn new(name: &str, spec: &Spec) -> Self {
        Self {
            types: Some(TypeMeta::resource::<Self>()),
            metadata: ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() },
            spec: json!(spec),
            status: Status::default(),
        }
    }

    /// The Secret that has an administrator's kubeconfig for the tenant `name`.
    pub fn secret(name: &str) -> String {
        format!("tenant-{name}")
    }
}

/// A tenant's name goes into paths, cgroups and etcd's keys.
pub fn check_name(name: &str) -> Result<(), String> {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let is_valid = (1..=LONGEST_NAME).contains(&name.len())
        && name.bytes().all(allowed)
        && name.trim_matches('-') == name;
    is_valid.then_some(()).ok_or_else(|| {
        format!(
            "{} cannot name a tenant: use up to {LONGEST_NAME} lowercase letters, digits and inner \
             hyphens",
            quoted(name)
        )
    })
}

impl kube::Resource for Tenant {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Tenant".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "tenancy.berth".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "tenants".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
