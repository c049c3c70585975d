//! Exec, attach and port-forward: requests that turn their connection into several byte streams.
//!
//! `upgrade` agrees on SPDY or a WebSocket, `remote` sorts either into a process's streams, and
//! `command` joins those to a container. All that a session holds ends with its connection.

mod command;
mod port_forward;
mod remote;
mod upgrade;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;

use crate::tenant::Tenant;

/// How long a SPDY client has to open the streams that belong together.
const STREAM_CREATION: Duration = Duration::from_secs(30);

/// SPDY clients POST, and WebSocket clients GET.
pub fn routes() -> Router<Arc<Tenant>> {
    use self::command::{attach, exec};
    use self::port_forward::forward;
    Router::new()
        .route("/exec/{namespace}/{pod}/{container}", get(exec).post(exec))
        .route("/attach/{namespace}/{pod}/{container}", get(attach).post(attach))
        .route("/portForward/{namespace}/{pod}", get(forward).post(forward))
}

/// A query whose names may repeat.
type Parameters = axum::extract::Query<Vec<(String, String)>>;

fn values<'a>(query: &'a Parameters, name: &'a str) -> impl Iterator<Item = &'a str> {
    query.iter().filter(move |(each, _)| each == name).map(|(_, value)| value.as_str())
}
