//! What a virtual node, whose pods run elsewhere, has in common with this one.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use berth_daemon::{fault, patiently};
use berth_fault::{Code, Fault};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret, Service};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use crate::container::downward::Facts;
pub use crate::container::environment::Environment;
use crate::container::environment::complete;
pub use crate::host::architecture;
use crate::key::{PodKey, TenantName};
use crate::pod::{Desired, Inputs};
pub use crate::resources::{amount, limit, request};
pub use crate::server::listen;
pub use crate::share::Share;
pub use crate::source::api::{KUBELET_VERSION, LEASE_RENEWAL, condition, lease, status_patch};
use crate::source::{Data, DataKey, DataKind, Lookup};

/// The room that `pod` takes on its node.
pub fn share_of(pod: Pod) -> Share {
    Share::of(&Desired::new(pod))
}

/// Each container's variables, by its name, on a node of that address and room. The pod has no
/// address yet, so the caller must refuse a reference to it.
pub async fn environments(
    client: &Client,
    pod: &Pod,
    host_ip: Ipv4Addr,
    allocatable: Share,
) -> Result<BTreeMap<String, Environment>, Fault> {
    let key = PodKey::of(&TenantName::system(), pod)
        .ok_or_else(|| Fault::new(Code::UnsupportedPodField, "the pod has no name or uid"))?;
    let desired = Desired::new(pod.clone());
    let links = service_links(client, &desired).await;
    let links = links.map_err(|error| fault("list the pod's Services", &error))?;
    let inputs = Inputs::read_once(&desired, |key| async move {
        match key.kind {
            DataKind::ConfigMap => read::<ConfigMap>(client, &key).await,
            DataKind::Secret => read::<Secret>(client, &key).await,
        }
    });
    let inputs = inputs.await;
    let (node, pod_ip) =
        (desired.spec().node_name.as_deref().unwrap_or_default(), Ipv4Addr::UNSPECIFIED);
    let facts = Facts { key: &key, desired: &desired, node, host_ip, pod_ip, allocatable };
    let mut all = BTreeMap::new();
    for member in &desired.members {
        all.insert(member.name().into(), complete(links.clone(), &facts, &inputs, member).await?);
    }
    Ok(all)
}

async fn service_links(client: &Client, pod: &Desired) -> kube::Result<Environment> {
    let services = |namespace| Api::<Service>::namespaced(client.clone(), namespace);
    let api = patiently(services("default").get_opt("kubernetes")).await?;
    let neighbours = match pod.spec().enable_service_links {
        Some(false) => Vec::new(),
        _ => patiently(services(pod.namespace()).list(&<_>::default())).await?.items,
    };
    Ok(Environment::of_services(api.iter().chain(&neighbours)))
}

async fn read<K>(client: &Client, key: &DataKey) -> Lookup
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Into<Data>,
    K: Clone + DeserializeOwned + std::fmt::Debug,
{
    let api = Api::<K>::namespaced(client.clone(), &key.namespace);
    let mut pauses = (0..6).map(|doublings| Duration::from_millis(20 << doublings));
    loop {
        match (patiently(api.get_opt(&key.name)).await, pauses.next()) {
            (Ok(Some(object)), _) => return Lookup::Found(Arc::new(object.into())),
            (Ok(None), _) => return Lookup::Missing,
            // The Node authorizer learns of a new pod a moment after the node does.
            (Err(kube::Error::Api(status)), Some(pause)) if status.code == 403 => {
                tokio::time::sleep(pause).await;
            }
            (Err(error), _) => return Lookup::Failed(fault(&format!("read {key}"), &error)),
        }
    }
}
