//! Cluster-wide work that a node may not do, under an identity of its own.
//!
//! Any number of controllers may run. Each serves `metrics.k8s.io`, and the one that holds the
//! lease does the rest. They keep no state, and reach a node only through its kubelet API.

mod balancer;
mod egress;

mod ingress;
mod kubelet;
mod metrics;
mod storage;

use std::convert::Infallible;
use std::fmt::Debug;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use berth_daemon::{Election, patiently};
use berth_fault::{Code, Fault, OrFault};
use futures::future::OptionFuture;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::kubelet::Kubelets;
pub use crate::kubelet::{Granted, Kubelet};
pub use crate::metrics::{METRICS_HOSTNAME, Serving, metrics_manifests};

/// The user that [`MANIFESTS`] gives the controller's rights to.
pub const USER: &str = berth_tenancy::CONTROLLER;

/// The controller's roles, the default StorageClass and the RuntimeClasses, as YAML.
pub const MANIFESTS: &str = include_str!("manifests.yaml");

/// Between tries of what has failed.
const RETRY: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Settings {
    pub config: Config,
    /// Its name in the lease. A controller takes over from one of the same name at once.
    pub name: String,
    pub metrics: Option<Serving>,
    /// Whether LoadBalancer Services get the nodes' addresses. A cloud has its own way.
    pub load_balancers: bool,
    /// Whether to run the proxy of `berth_ingress::MANIFESTS` while it is needed.
    pub ingress: bool,
    /// For a tenant: the record of its [`Granted`] nodes, which are the only ones to be dialled.
    pub granted: Option<PathBuf>,
    /// For a tenant: the socket at which to take its API server's connections.
    pub egress: Option<PathBuf>,
}

/// Returns only if it cannot begin.
pub async fn run(settings: Settings) -> Result<Infallible, Fault> {
    let Settings { config, name, metrics, load_balancers, ingress, granted, egress } = settings;
    let client = Client::try_from(config.clone())
        .or_fault(Code::ApiUnreachable, || "cannot use the kubeconfig")?;
    let kubelets = Kubelets::new(config, granted);
    if let Some(socket) = egress {
        egress::start(&socket, kubelets.clone(), metrics.as_ref().map(|serving| serving.address))?;
    }
    if let Some(serving) = metrics {
        metrics::start(serving, client.clone(), kubelets.clone()).await?;
    }
    let lead = || async {
        tokio::join!(
            storage::run(client.clone(), kubelets.clone()),
            OptionFuture::from(load_balancers.then(|| balancer::run(client.clone()))),
            OptionFuture::from(ingress.then(|| ingress::run(client.clone()))),
        )
    };
    Ok(Election::new(client.clone(), "berth-controller", 30, name).while_leading(lead).await)
}

/// Writes `status.loadBalancer`, which has the same shape in a Service and an Ingress.
async fn publish<K>(
    client: &Client,
    object: &ObjectReference,
    addresses: &[String],
) -> Result<(), Fault>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + DeserializeOwned + Debug,
{
    let [namespace, name] =
        [&object.namespace, &object.name].map(|part| part.as_deref().unwrap_or_default());
    // Another load balancer may have given the proxy a name.
    let entry = |address: &String| match address.parse::<IpAddr>() {
        Ok(_) => json!({"ip": address}),
        Err(_) => json!({"hostname": address}),
    };
    let ingress: Vec<Value> = addresses.iter().map(entry).collect();
    // The uid keeps this from a namesake that has replaced the object.
    let patch = Patch::Merge(
        json!({"metadata": {"uid": object.uid}, "status": {"loadBalancer": {"ingress": ingress}}}),
    );
    let objects = Api::<K>::namespaced(client.clone(), namespace);
    let written = patiently(objects.patch_status(name, &PatchParams::default(), &patch)).await;
    written.map(drop).or_refused(&format!("write the addresses of {namespace}/{name}"))
}

/// Names the request to the API server that failed.
trait OrRefused<T> {
    fn or_refused(self, what: &str) -> Result<T, Fault>;
}

impl<T> OrRefused<T> for kube::Result<T> {
    fn or_refused(self, what: &str) -> Result<T, Fault> {
        self.map_err(|error| failure(Code::ApiUnreachable, format!("cannot {what}"), &error))
    }
}

fn failure(code: Code, summary: String, error: &kube::Error) -> Fault {
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
            Fault::new(Code::ApiForbidden, summary).evidence(&status.message).fix(format!(
                "run it as {USER}, after: berth controller --print-manifests | kubectl apply -f -"
            ))
        }
        kube::Error::Api(status) => {
            Fault::new(code, summary).evidence(format!("status {} {}", status.code, status.message))
        }
        _ => Fault::new(code, summary).caused_by(error),
    }
}
