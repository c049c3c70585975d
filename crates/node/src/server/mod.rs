//! The kubelet API: HTTPS, for callers whom the cluster both knows and allows. Never anonymous.

mod access;
mod feed;
mod logs;
mod metrics;
mod streams;
mod target;
mod tls;
mod vpc;

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Json, Router};
use berth_fault::{Code, Fault};
use hyper_util::service::TowerToHyperService;
use k8s_openapi::List;
use k8s_openapi::api::core::v1::Pod;
use tokio::net::TcpListener;

pub use self::access::user_of;
use self::access::{Gate, Peer};
pub use self::logs::LogOptions;
pub use self::tls::Credentials;
use crate::tenant::Tenant;

/// An answer that the API server shows to its user as it stands.
pub type Refusal = (StatusCode, String);

pub async fn listen(address: Ipv4Addr, port: u16) -> Result<TcpListener, Fault> {
    TcpListener::bind((address, port)).await.map_err(|error| {
        Fault::new(
            Code::NodeUnreachable,
            format!("cannot serve the kubelet API on {address}:{port}"),
        )
        .caused_by(&error)
        .fix("stop the kubelet that has the port, or set --port or --node-ip")
    })
}

/// What the daemon behind `berth run` also serves.
pub fn log_routes() -> Router<Arc<Tenant>> {
    Router::new().route("/containerLogs/{namespace}/{pod}/{container}", get(logs::serve))
}

pub async fn serve_kubelet(
    listener: TcpListener,
    credentials: Credentials,
    client: kube::Client,
    tenant: Arc<Tenant>,
) {
    let gate = Arc::new(Gate::new(client, tenant.node.name.clone()));
    let routes = log_routes()
        .merge(streams::routes())
        .route("/healthz", get("ok"))
        .fallback(StatusCode::NOT_FOUND)
        .merge(crate::volume::provisioned::routes())
        .route("/pods", get(pods))
        .merge(metrics::routes())
        .layer(axum::middleware::from_fn_with_state(gate, access::guard))
        .merge(vpc::routes())
        .with_state(tenant);
    berth_daemon::accept_tls(listener, credentials.acceptor(), move |stream, _| {
        let peer = Peer::of(stream.get_ref().1.peer_certificates());
        let service = TowerToHyperService::new(routes.clone().layer(Extension(peer)));
        berth_daemon::serve_http1(stream, service, std::future::pending())
    })
    .await;
}

async fn pods(State(tenant): State<Arc<Tenant>>) -> Json<List<Pod>> {
    let items = tenant
        .node
        .pods
        .of(&tenant.name)
        .iter()
        .map(|(_, entry)| entry.desired.borrow().whole())
        .collect();
    Json(List { items, ..List::default() })
}
