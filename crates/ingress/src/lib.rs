//! The default Ingress controller: an HTTP reverse proxy that runs as a pod, because a node may not
//! read Secrets. It only serves. berth's controller scales it, exposes it and writes status.

mod backend;
mod certificates;
mod class;
mod follow;
mod hosts;
mod proxy;
mod routes;

use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use kube::{Client, Config};
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use crate::class::{Class, asked_class, is_served};
use crate::follow::Follower;
use crate::proxy::Proxy;

/// The class, the roles, and an idle Deployment with its Service, as YAML.
pub const MANIFESTS: &str = include_str!("manifests.yaml");

/// Where [`MANIFESTS`] puts the Deployment and the Service.
pub const NAMESPACE: &str = "kube-system";
/// What it calls them.
pub const NAME: &str = "berth-ingress";

/// How long requests in progress get at shutdown. The pod's grace period is a little longer.
const DRAIN: Duration = Duration::from_secs(20);

#[derive(Debug)]
pub struct Settings {
    pub config: Config,
    pub http_port: u16,
    pub https_port: u16,
}

/// Serves until `stop` returns, and then finishes the requests that have begun.
pub async fn run(settings: Settings, stop: impl Future) -> Result<(), Fault> {
    let client = Client::try_from(settings.config)
        .or_fault(Code::ApiUnreachable, || "cannot make a client for the API server")?;
    let mut stop = pin!(stop);
    // The ports open only when every route is known, so an open port means ready.
    let mut follower = tokio::select! {
        follower = Follower::start(client) => follower,
        _ = &mut stop => return Ok(()),
    };
    let plain = listen(settings.http_port).await?;
    let secure = listen(settings.https_port).await?;
    let acceptor = certificates::acceptor(follower.tables())?;
    let (stopping, stopped) = watch::channel(false);
    let proxy = Proxy::new(follower.tables(), stopped);
    tracing::info!("listening on ports {} and {}", settings.http_port, settings.https_port);
    tokio::select! {
        () = proxy.serve(plain, secure, acceptor) => {}
        () = follower.follow() => {}
        _ = stop => {}
    }
    tracing::info!("stopping, after the requests in progress");
    stopping.send_replace(true);
    // Every connection and tunnel holds the proxy, and so its end of this channel.
    if tokio::time::timeout(DRAIN, stopping.closed()).await.is_err() {
        tracing::warn!("closing the connections that are still in use after {DRAIN:?}");
    }
    Ok(())
}

async fn listen(port: u16) -> Result<TcpListener, Fault> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await;
    listener
        .or_fault(Code::IngressUnavailable, || format!("cannot listen on port {port}"))
        .map_err(|fault| fault.fix("set --http-port and --https-port to free ports"))
}
