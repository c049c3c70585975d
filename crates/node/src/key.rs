//! What names a pod. Each part that goes into a path is checked here, once.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};

/// Whether `name` can stand as one component of a path, and mean only itself.
pub fn is_plain_name(name: &str) -> bool {
    (1..=253).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TenantName(String);

impl TenantName {
    /// The tenant that owns the node, and whose network is the host's own.
    pub fn system() -> Self {
        Self(berth_tenancy::SYSTEM.into())
    }

    /// Any other tenant. `None` if no tenant can have the name.
    pub fn guest(name: &str) -> Option<Self> {
        let name = berth_tenancy::check_name(name).ok().map(|()| Self(name.into()));
        name.filter(|name| !name.is_system())
    }

    pub fn is_system(&self) -> bool {
        self.0 == berth_tenancy::SYSTEM
    }

    /// Who pulls for it. Clusters share a store, and each may have a tenant of this name.
    pub fn image_owner(&self, uid: &str) -> String {
        format!("{self}/{uid}")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for TenantName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One pod of one tenant. A pod that is deleted and made again has a new `uid`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodKey {
    pub tenant: TenantName,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// Whose list a pod is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Source,
    /// The node's own folder of manifests.
    Static,
}

impl Origin {
    /// A static pod's uid is a bare hash, as under the kubelet. Every other is a UUID.
    pub fn of(uid: &str) -> Self {
        if uid.contains('-') { Self::Source } else { Self::Static }
    }
}

impl PodKey {
    /// `None` for a pod that no API server would have accepted.
    pub fn of(tenant: &TenantName, pod: &Pod) -> Option<Self> {
        let plain = |part: &Option<String>| part.clone().filter(|part| is_plain_name(part));
        Some(Self {
            tenant: tenant.clone(),
            namespace: plain(&pod.metadata.namespace)?,
            name: plain(&pod.metadata.name)?,
            uid: plain(&pod.metadata.uid)
                .filter(|uid| uid.len() <= 64)
                .filter(|uid| tenant.is_system() || Origin::of(uid) == Origin::Source)?,
        })
    }

    pub fn origin(&self) -> Origin {
        Origin::of(&self.uid)
    }

    /// Unique on the node, for folders, cgroups and leases.
    pub fn slug(&self) -> String {
        format!("{}_{}", self.tenant.0, self.uid)
    }
}

impl fmt::Display for PodKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.tenant.0, self.namespace, self.name)
    }
}
