//! Where the check's pods run: in a cluster, or under `berth run`.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::pin::pin;

use anyhow::{Context as _, Result};
use berth_manifest::ObjectKey;
use berth_node::LogOptions;
use berth_node::source::files;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service, ServiceAccount};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::objects;
use super::plan::{ApiServer, Machine};
use crate::commands::apply::delete_here;
use crate::local::{self, Daemon};
use crate::{Context, summary};

/// How many objects are created at a time.
const PARALLEL: usize = 16;

pub struct Site<'a> {
    pub namespace: String,
    cluster: Option<Client>,
    context: &'a Context,
    /// What `berth run` has been given. A cluster's objects go with their namespace.
    applied: Vec<ObjectKey>,
}

impl<'a> Site<'a> {
    pub fn new(cluster: Option<Client>, context: &'a Context, namespace: String) -> Self {
        Self { namespace, cluster, context, applied: Vec::new() }
    }

    pub async fn open(&self) -> Result<()> {
        let Some(client) = &self.cluster else {
            return local::warn_of_firewall(self.context).await;
        };
        let namespace = serde_json::from_value(objects::namespace(&self.namespace))?;
        let namespaces = Api::<Namespace>::all(client.clone());
        let created = namespaces.create(&<_>::default(), &namespace).await;
        created.context("cannot create a namespace for the check")?;
        // No pod is admitted without it. If the controller has been quicker, so much the better.
        let account: ServiceAccount =
            serde_json::from_value(json!({"metadata": {"name": "default"}}))?;
        let accounts = Api::namespaced(client.clone(), &self.namespace);
        _ = accounts.create(&<_>::default(), &account).await;
        Ok(())
    }

    /// Does not wait for a cluster to finish with the namespace, which takes it some seconds.
    pub async fn close(&self) -> Result<()> {
        let Some(client) = &self.cluster else {
            return delete_here(self.applied.clone(), None, self.context).await.map(drop);
        };
        Api::<Namespace>::all(client.clone()).delete(&self.namespace, &<_>::default()).await?;
        let pods = Api::<Pod>::namespaced(client.clone(), &self.namespace);
        Ok(pods.delete_collection(&<_>::default(), &<_>::default()).await.map(drop)?)
    }

    /// The ready nodes, and the names of the others.
    pub async fn nodes(&self) -> Result<(Vec<Machine>, Vec<String>)> {
        let Some(client) = &self.cluster else {
            let host = Daemon::start(self.context).await?.client.services().await?.host;
            let machine = Machine { name: "localhost".into(), address: Some(host), port: None };
            return Ok((vec![machine], Vec::new()));
        };
        let real = format!("!{}", berth_manifest::placement::PROVIDER_LABEL);
        let real = kube::api::ListParams::default().labels(&real);
        let all = Api::<Node>::all(client.clone()).list(&real).await?;
        let (ready, others): (Vec<_>, Vec<_>) = all.into_iter().partition(summary::is_node_ready);
        Ok((ready.iter().map(machine).collect(), others.iter().map(Node::name_any).collect()))
    }

    pub async fn api_server(&self) -> Result<Option<ApiServer>> {
        let Some(client) = &self.cluster else { return Ok(None) };
        let service =
            Api::<Service>::namespaced(client.clone(), "default").get("kubernetes").await?;
        let slices = Api::<EndpointSlice>::namespaced(client.clone(), "default");
        let its = ListParams::default().labels("kubernetes.io/service-name=kubernetes");
        let endpoint = slices.list(&its).await?.iter().find_map(|slice| {
            let address = slice.endpoints.first()?.addresses.first()?;
            socket(address, slice.ports.as_ref()?.first()?.port?)
        });
        let service = (service.spec)
            .and_then(|spec| socket(&spec.cluster_ip?, spec.ports?.first()?.port))
            .context("the Service kubernetes has no IPv4 address, and berth checks only IPv4")?;
        Ok(Some(ApiServer { service, endpoint }))
    }

    pub async fn create(&mut self, objects: Vec<Value>) -> Result<()> {
        let Some(client) = &self.cluster else {
            let list = json!({"kind": "List", "items": objects}).to_string();
            let documents = berth_manifest::parse("berth check", list.as_bytes())?;
            let objects = berth_manifest::objects(&documents, &self.namespace)?;
            let objects: Vec<_> = objects.into_iter().map(|located| located.value).collect();
            self.applied.extend(objects.iter().map(berth_manifest::Object::key));
            Daemon::start(self.context).await?.client.apply(objects, true).await?;
            return Ok(());
        };
        let creations = objects.into_iter().map(|object| create(client, &self.namespace, object));
        futures::stream::iter(creations).buffer_unordered(PARALLEL).try_collect().await
    }

    pub async fn services(&self) -> Result<Vec<Service>> {
        let Some(client) = &self.cluster else {
            let mut all = self.daemon().services().await?.all;
            all.retain(|service| service.metadata.namespace.as_ref() == Some(&self.namespace));
            return Ok(all);
        };
        Ok(Api::namespaced(client.clone(), &self.namespace).list(&<_>::default()).await?.items)
    }

    /// Shows `is_done` the namespace's pods, at once and after each change, until it is content.
    pub async fn watch(&self, mut is_done: impl FnMut(Vec<Pod>) -> bool) -> Result<()> {
        let Some(client) = &self.cluster else {
            let mut stream = self.daemon().watch().await?;
            let is_ours = |pod: &&Pod| pod.metadata.namespace.as_ref() == Some(&self.namespace);
            while !is_done(stream.next().await?.filter(is_ours).cloned().collect()) {}
            return Ok(());
        };
        let (pods, writer) = reflector::store::<Pod>();
        let changes = watcher(Api::namespaced(client.clone(), &self.namespace), <_>::default());
        let mut changes = pin!(changes.default_backoff().reflect(writer));
        // An error is tried again. If it lasts, the caller's time runs out.
        while changes.next().await.is_some()
            && !is_done(pods.state().iter().map(|pod| Pod::clone(pod)).collect())
        {}
        Ok(())
    }

    pub async fn log(&self, pod: &str) -> Result<String> {
        let Some(client) = &self.cluster else {
            let (mut text, whole) = (String::new(), LogOptions::default());
            let mut log =
                self.daemon().logs(&self.namespace, pod, objects::CONTAINER, &whole).await?;
            log.read_to_string(&mut text).await?;
            return Ok(text);
        };
        Ok(Api::<Pod>::namespaced(client.clone(), &self.namespace)
            .logs(pod, &<_>::default())
            .await?)
    }

    fn daemon(&self) -> files::Client {
        files::Client::new(local::folder(self.context))
    }
}

async fn create(client: &Client, namespace: &str, object: Value) -> Result<()> {
    let object: DynamicObject = serde_json::from_value(object)?;
    let kind = GroupVersionKind::try_from(object.types.as_ref().context("an object has no kind")?)?;
    let api = Api::namespaced_with(client.clone(), namespace, &ApiResource::from_gvk(&kind));
    (api.create(&<_>::default(), &object).await.map(drop))
        .with_context(|| format!("cannot create the {} {}", kind.kind, object.name_any()))
}

fn socket(address: &str, port: i32) -> Option<SocketAddrV4> {
    Some(SocketAddrV4::new(address.parse().ok()?, port.try_into().ok()?))
}

fn machine(node: &Node) -> Machine {
    let status = node.status.clone().unwrap_or_default();
    let internal = status.addresses.iter().flatten().filter(|each| each.type_ == "InternalIP");
    let address = internal.filter_map(|each| each.address.parse::<Ipv4Addr>().ok()).next();
    let kubelet = status.daemon_endpoints.and_then(|endpoints| endpoints.kubelet_endpoint);
    let port = kubelet.and_then(|endpoint| endpoint.port.try_into().ok());
    // A tenant's pods are refused there.
    let port = port.filter(|&port| !berth_tenancy::TenantId::reserves(port));
    Machine { name: node.name_any(), address, port }
}
