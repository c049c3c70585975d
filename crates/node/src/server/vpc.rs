//! The way from a tenant's control plane into its VPC: `GET /vpc/ADDRESS:PORT`, as an upgrade.

use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Router};
use hyper_util::rt::TokioIo;

use super::Refusal;
use super::access::Peer;
use crate::network;
use crate::tenant::Tenant;

const PATIENCE: Duration = Duration::from_secs(10);

pub fn routes() -> Router<Arc<Tenant>> {
    Router::new().route("/vpc/{address}", get(dial))
}

/// The certificate alone decides. To ask the API server could call a webhook, by way of this.
async fn dial(
    State(tenant): State<Arc<Tenant>>,
    Extension(peer): Extension<Peer>,
    Path(address): Path<SocketAddrV4>,
    request: Request,
) -> Result<impl IntoResponse, Refusal> {
    let lodging = tenant.lodging().filter(|_| peer.is(berth_tenancy::CONTROLLER));
    let lodging = lodging.ok_or((StatusCode::FORBIDDEN, "Forbidden".into()))?;
    let dialled = tokio::time::timeout(PATIENCE, network::dial(Some(lodging), address)).await;
    let mut inner = (dialled.unwrap_or_else(|elapsed| Err(elapsed.into()))).map_err(|error| {
        (StatusCode::BAD_GATEWAY, format!("dial tcp {address} in the VPC: {}", error.kind()))
    })?;
    _ = inner.set_nodelay(true);
    tokio::spawn(async move {
        if let Ok(outer) = hyper::upgrade::on(request).await {
            _ = tokio::io::copy_bidirectional(&mut TokioIo::new(outer), &mut inner).await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, "tcp")],
    ))
}
