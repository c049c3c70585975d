//! Cluster-wide work that a node may not do, under an identity of its own.
//!
//! Any number of controllers may run. Each serves `metrics.k8s.io`, and the one that holds the
//! lease provisions volumes. They keep no state, and reach a node only through its kubelet API.

mod election;
mod kubelet;
mod metrics;
mod storage;

use std::convert::Infallible;

use berth_fault::{Code, Fault, OrFault};
use kube::{Client, Config};

use crate::election::Election;
use crate::kubelet::Kubelets;
pub use crate::metrics::{METRICS_HOSTNAME, Serving, metrics_manifests};

/// The user that [`MANIFESTS`] gives the controller's rights to.
pub const USER: &str = "berth:controller";

/// The controller's roles, the default StorageClass and the RuntimeClasses, as YAML.
pub const MANIFESTS: &str = include_str!("manifests.yaml");

#[derive(Debug)]
pub struct Settings {
    pub config: Config,
    /// Its name in the lease. A controller takes over from one of the same name at once.
    pub name: String,
    pub metrics: Option<Serving>,
}

/// Returns only if it cannot begin.
pub async fn run(Settings { config, name, metrics }: Settings) -> Result<Infallible, Fault> {
    let client = Client::try_from(config.clone())
        .or_fault(Code::ApiUnreachable, || "cannot use the kubeconfig")?;
    let kubelets = Kubelets::new(config);
    if let Some(serving) = metrics {
        metrics::start(serving, client.clone(), kubelets.clone()).await?;
    }
    let election = Election::new(client.clone(), name);
    Ok(election.while_leading(|| storage::run(client.clone(), kubelets.clone())).await)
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
