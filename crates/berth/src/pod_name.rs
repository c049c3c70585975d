//! The ways in which a command may name a pod.

use anyhow::Context as _;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client};

use crate::{Context, local};

/// `NAME`, from that or from `pod/NAME`.
pub fn bare(name: &str) -> &str {
    ["pod/", "pods/", "po/"].iter().find_map(|kind| name.strip_prefix(kind)).unwrap_or(name)
}

fn deployment(name: &str) -> Option<&str> {
    match name.split_once('/')? {
        ("deploy" | "deployment" | "deployments" | "deployment.apps", name) => Some(name),
        _ => None,
    }
}

fn stays(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_none()
}

/// The pod `NAME` or `pod/NAME`, or a replica of `deployment/NAME`, among those of `berth run`.
pub async fn find_here(context: &Context, namespace: &str, name: &str) -> anyhow::Result<Pod> {
    let is_it = |pod: &Pod| match deployment(name) {
        Some(name) => {
            stays(pod)
                && pod.metadata.owner_references.iter().flatten().any(|owner| owner.name == name)
        }
        None => pod.metadata.name.as_deref() == Some(bare(name)),
    };
    let found = local::pods(context)
        .await?
        .into_iter()
        .find(|pod| pod.metadata.namespace.as_deref() == Some(namespace) && is_it(pod));
    found.with_context(|| {
        format!(
            "there is no pod {name:?} in the namespace {namespace}; berth get pods -A lists them"
        )
    })
}

/// The same in a cluster, in the client's namespace.
pub async fn find_in(client: &Client, name: &str) -> anyhow::Result<Pod> {
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let Some(name) = deployment(name) else { return Ok(pods.get(bare(name)).await?) };
    let found = Api::<Deployment>::default_namespaced(client.clone()).get(name).await?;
    let selector = found.spec.unwrap_or_default().selector.try_into()?;
    let replicas = pods.list(&ListParams::default().labels_from(&selector)).await?;
    replicas.into_iter().find(stays).with_context(|| format!("the deployment {name} has no pods"))
}
