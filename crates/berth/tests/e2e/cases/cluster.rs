//! The cluster under test, as the API and kubectl reach it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::{apps, batch, discovery, node, scheduling};
use kube::api::{ApiResource, DynamicObject};
use kube::config::Kubeconfig;
use kube::{Api, Client, Config, ResourceExt};
use serde_json::json;
use tokio::process::Command;

use super::case::NodeKind;

pub struct Cluster {
    pub client: Client,
    pub node_name: String,
    pub node_kind: NodeKind,
    kubeconfig: PathBuf,
    context: kube::config::Context,
    search_path: OsString,
}

/// An object that may or may not exist.
pub struct Object {
    pub api: Api<DynamicObject>,
    pub resource: ApiResource,
    pub name: String,
}

impl Cluster {
    pub async fn connect(kubeconfig: &Path, programs: Option<&PathBuf>) -> Result<Self> {
        let file = Kubeconfig::read_from(kubeconfig)?;
        let current =
            file.contexts.iter().find(|each| Some(&each.name) == file.current_context.as_ref());
        let context = current.and_then(|each| each.context.clone()).context("no context")?;
        let client =
            Client::try_from(Config::from_custom_kubeconfig(file, &<_>::default()).await?)?;

        let nodes = Api::<core::Node>::all(client.clone()).list(&<_>::default()).await?.items;
        let [node] = &nodes[..] else { bail!("the cases need one node, not {}", nodes.len()) };
        let info = node.status.clone().and_then(|status| status.node_info).unwrap_or_default();
        let is_berth = info.container_runtime_version.starts_with("berth");

        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let folders = programs.cloned().into_iter().chain(std::env::split_paths(&inherited));
        Ok(Self {
            client,
            node_name: node.name_any(),
            node_kind: if is_berth { NodeKind::Berth } else { NodeKind::Stock },
            kubeconfig: kubeconfig.into(),
            context,
            search_path: std::env::join_paths(folders)?,
        })
    }

    /// `object` is `KIND/NAME`, or `KIND/NAMESPACE/NAME` for one outside `namespace`.
    pub fn object(&self, namespace: &str, object: &str) -> Result<Object> {
        let (kind, name) = object.split_once('/').context("an object is KIND/NAME")?;
        let (namespace, name) = name.split_once('/').unwrap_or((namespace, name));
        let (resource, is_namespaced) = match kind {
            "configmap" => (ApiResource::erase::<core::ConfigMap>(&()), true),
            "endpointslice" => (ApiResource::erase::<discovery::v1::EndpointSlice>(&()), true),
            "job" => (ApiResource::erase::<batch::v1::Job>(&()), true),
            "namespace" => (ApiResource::erase::<core::Namespace>(&()), false),
            "node" => (ApiResource::erase::<core::Node>(&()), false),
            "pod" => (ApiResource::erase::<core::Pod>(&()), true),
            "priorityclass" => (ApiResource::erase::<scheduling::v1::PriorityClass>(&()), false),
            "pv" => (ApiResource::erase::<core::PersistentVolume>(&()), false),
            "pvc" => (ApiResource::erase::<core::PersistentVolumeClaim>(&()), true),
            "replicaset" => (ApiResource::erase::<apps::v1::ReplicaSet>(&()), true),
            "runtimeclass" => (ApiResource::erase::<node::v1::RuntimeClass>(&()), false),
            "secret" => (ApiResource::erase::<core::Secret>(&()), true),
            "service" => (ApiResource::erase::<core::Service>(&()), true),
            "serviceaccount" => (ApiResource::erase::<core::ServiceAccount>(&()), true),
            _ => bail!("the runner does not know the kind {kind}"),
        };
        let api = match is_namespaced {
            true => Api::namespaced_with(self.client.clone(), namespace, &resource),
            false => Api::all_with(self.client.clone(), &resource),
        };
        Ok(Object { api, resource, name: name.into() })
    }

    /// A shell in `folder`, whose kubectl works in `namespace`. Errors go to its standard output.
    pub fn shell(&self, namespace: &str, folder: &Path, script: &str) -> Result<Command> {
        let context =
            kube::config::Context { namespace: Some(namespace.into()), ..self.context.clone() };
        let choice = folder.join(".kubeconfig");
        let contexts = json!([{"name": "case", "context": context}]);
        std::fs::write(
            &choice,
            json!({"current-context": "case", "contexts": contexts}).to_string(),
        )?;
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("exec 2>&1 </dev/null\n{script}")]);
        shell.env("KUBECONFIG", std::env::join_paths([&choice, &self.kubeconfig])?);
        shell.env("PATH", &self.search_path).current_dir(folder).kill_on_drop(true);
        Ok(shell)
    }
}
