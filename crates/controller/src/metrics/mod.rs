//! `metrics.k8s.io`, which `kubectl top` and autoscalers read, as an aggregated API.
//!
//! Nothing is collected in the background: a request reads the summaries of the nodes that it needs.

mod access;
mod api;
mod summary;

use std::net::SocketAddrV4;
use std::path::PathBuf;

use berth_fault::{Code, Fault};
use hyper_util::service::TowerToHyperService;
use kube::Client;
use tokio::net::TcpListener;

use self::access::Door;
use crate::kubelet::Kubelets;

/// The name that the API server expects in the serving certificate.
pub const METRICS_HOSTNAME: &str = "berth-metrics.kube-system.svc";

#[derive(Debug)]
pub struct Serving {
    pub address: SocketAddrV4,
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authority behind the certificate with which the API server speaks for its users.
    pub front_proxy_authority: PathBuf,
    /// That certificate's common name.
    pub front_proxy_name: String,
}

/// The objects that register a controller at `address`, as YAML. `authority` has signed its
/// certificate, and is PEM in base64.
pub fn metrics_manifests(address: SocketAddrV4, authority: &str) -> String {
    include_str!("manifests.yaml")
        .replace("${ADDRESS}", &address.ip().to_string())
        .replace("${PORT}", &address.port().to_string())
        .replace("${AUTHORITY}", authority)
}

/// Returns once it listens.
pub async fn start(serving: Serving, client: Client, kubelets: Kubelets) -> Result<(), Fault> {
    let (door, address) = (Door::new(&serving)?, serving.address);
    let listener = TcpListener::bind(address).await.map_err(|error| {
        Fault::new(Code::ControllerStartFailed, format!("cannot serve metrics on {address}"))
            .caused_by(&error)
            .fix("set --metrics-address to a free port of this host")
    })?;
    let routes = api::routes(client, kubelets);
    tokio::spawn(berth_daemon::accept_tls(listener, door.acceptor(), move |stream, _| {
        let (is_admitted, routes) = (door.admits(&stream), routes.clone());
        async move {
            if is_admitted {
                let service = TowerToHyperService::new(routes);
                berth_daemon::serve_http1(stream, service, std::future::pending()).await;
            }
        }
    }));
    Ok(())
}
