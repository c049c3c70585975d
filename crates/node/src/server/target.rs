//! Finds the pod or the container that a request's path names.

use axum::http::StatusCode;

use super::Refusal;
use crate::key::PodKey;
use crate::pod::PodFolder;
use crate::pods::Entry;
use crate::tenancy::Lodging;
use crate::tenant::Tenant;

pub struct Target {
    pub key: PodKey,
    pub entry: Entry,
    pub folder: PodFolder,
    pub lodging: Option<Lodging>,
}

impl Target {
    pub fn pod(tenant: &Tenant, namespace: &str, pod: &str) -> Result<Self, Refusal> {
        let (key, entry) = (tenant.node.pods.find(&tenant.name, namespace, pod))
            .ok_or_else(|| (StatusCode::NOT_FOUND, format!("pod {pod:?} does not exist")))?;
        Ok(Self {
            folder: PodFolder::of(&tenant.node.folder, &key),
            key,
            entry,
            lodging: tenant.lodging().cloned(),
        })
    }

    /// The pod, provided that its spec has `container`.
    pub fn container(
        tenant: &Tenant,
        namespace: &str,
        pod: &str,
        container: &str,
    ) -> Result<Self, Refusal> {
        let target = Self::pod(tenant, namespace, pod)?;
        if target.entry.desired.borrow().member(container).is_none() {
            let message = format!("container {container:?} not found in pod {pod:?}");
            return Err((StatusCode::NOT_FOUND, message));
        }
        Ok(target)
    }

    /// Why a container that has never run cannot be reached.
    pub fn waiting(&self, container: &str) -> Refusal {
        let (pod, reason) = (&self.key.name, self.entry.waiting_reason(container));
        let message =
            format!("container {container:?} in pod {pod:?} is waiting to start: {reason}");
        (StatusCode::BAD_REQUEST, message)
    }
}
