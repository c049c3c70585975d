//! The daemon behind `berth run`: HTTP on a Unix socket that only root can reach.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use berth_fault::{Code, Fault, OrFault};
use berth_manifest::{Object, ObjectKey};
use berth_network::Namespace;
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::FileSource;
use super::store::{Outcomes, Store};
use crate::key::TenantName;
use crate::node::Node;
use crate::server;
use crate::tenant::Tenant;

pub(super) const SOCKET: &str = "node.sock";

const ADOPTION: Duration = Duration::from_secs(5);

/// Room for a thousand pods.
const RANGE_PREFIX: u8 = 22;

#[derive(Serialize, Deserialize)]
pub(super) struct Apply {
    pub objects: Vec<Object>,
    pub only_new: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Delete {
    pub keys: Vec<ObjectKey>,
    pub grace: Option<i64>,
}

#[derive(Clone)]
struct Service {
    source: Arc<FileSource>,
    tenant: Arc<Tenant>,
    retired: Arc<Notify>,
}

/// Runs what has been applied until a client retires the daemon, and then gives the host back all
/// that the node took. Calls `ready` once clients can connect.
pub async fn serve(node: Arc<Node>, ready: impl FnOnce()) -> Result<(), Fault> {
    let source = Arc::new(FileSource::new(Store::open(&node.folder)?));
    let tenant = Tenant::new(TenantName::system(), node.clone(), source.clone());
    let folder = berth_state::Folder::open(node.folder.path())
        .or_fault(Code::StateUnusable, || "cannot open the node's folder")?;
    let socket = folder.short_path(SOCKET);
    let listen = async {
        let range =
            berth_network::claim_range(&Namespace::current()?, &node.folder.tag(), RANGE_PREFIX)
                .await?;
        tenant.network.open(range).await?;
        _ = std::fs::remove_file(&socket);
        UnixListener::bind(&socket)
            .or_fault(Code::StateUnusable, || "cannot create the node's socket")
    };
    let listener = match listen.await {
        Ok(listener) => listener,
        Err(fault) => {
            if source.state().store.is_empty() {
                _ = node.dismantle().await;
            }
            return Err(fault);
        }
    };
    let network = AbortOnDropHandle::new(tokio::spawn({
        let tenant = tenant.clone();
        async move { crate::network::serve(&tenant).await }
    }));
    source.resume(&tenant);
    // The client that is waiting must not see a running pod as Pending.
    let mut pods = source.pods.subscribe();
    let has_reported =
        |pod: &Arc<Pod>| pod.status.as_ref().is_some_and(|status| status.start_time.is_some());
    _ = tokio::time::timeout(ADOPTION, pods.wait_for(|pods| pods.values().all(has_reported))).await;
    ready();

    let service = Service { source, tenant: tenant.clone(), retired: Arc::default() };
    let routes = Router::new()
        .route("/apply", post(apply))
        .route("/delete", post(delete))
        .route("/retire", post(retire))
        .route("/watch", get(watch))
        .layer(DefaultBodyLimit::disable())
        .with_state(service.clone())
        .merge(server::log_routes().with_state(tenant));
    tokio::select! {
        served = axum::serve(listener, routes) => served.or_fault(Code::StateUnusable, || "the node's socket has failed")?,
        () = service.retired.notified() => {}
    }
    _ = std::fs::remove_file(&socket);
    node.pods.emptied().await;
    // It would put back what is about to be removed.
    network.abort();
    _ = network.await;
    node.dismantle().await
}

async fn apply(State(service): State<Service>, Json(request): Json<Apply>) -> Json<Outcomes> {
    Json(service.source.apply(&service.tenant, request.objects, request.only_new))
}

async fn delete(State(service): State<Service>, Json(request): Json<Delete>) -> Json<Outcomes> {
    Json(service.source.delete(&service.tenant, &request.keys, request.grace).await)
}

/// Ends the daemon, if it has nothing to run.
async fn retire(State(service): State<Service>) -> StatusCode {
    if !service.source.state().store.is_empty() || !service.source.pods.borrow().is_empty() {
        return StatusCode::CONFLICT;
    }
    service.retired.notify_one();
    StatusCode::OK
}

/// A line of JSON for each change: the pods that differ, and the uids of those that are gone.
#[derive(Serialize, Deserialize)]
pub(super) struct Changes<P> {
    pub changed: Vec<P>,
    pub gone: Vec<String>,
}

async fn watch(State(service): State<Service>) -> Body {
    let mut pods = service.source.pods.subscribe();
    pods.mark_changed();
    Body::from_stream(futures::stream::unfold(
        (pods, Default::default()),
        |(mut pods, sent)| async move {
            pods.changed().await.ok()?;
            let (sent, now): (std::collections::BTreeMap<_, Arc<Pod>>, _) =
                (sent, pods.borrow_and_update().clone());
            let changed = now
                .iter()
                .filter(|(name, pod)| !sent.get(*name).is_some_and(|old| Arc::ptr_eq(old, pod)));
            let gone = sent.iter().filter(|(name, old)| {
                now.get(*name).is_none_or(|pod| pod.metadata.uid != old.metadata.uid)
            });
            let changes = Changes {
                changed: changed.map(|(_, pod)| &**pod).collect(),
                gone: gone.filter_map(|(_, pod)| pod.metadata.uid.clone()).collect(),
            };
            Some((serde_json::to_string(&changes).map(|line| line + "\n"), (pods, now)))
        },
    ))
}
