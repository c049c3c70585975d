//! The daemon behind `berth run`: HTTP on a Unix socket that only root can reach.

use std::net::Ipv4Addr;
use std::path::PathBuf;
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
use berth_state::Folder;
use k8s_openapi::api::core::v1::{self, Pod};
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::store::{Outcomes, Store};
use super::{FileSource, has_reported, publish, range};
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

#[derive(Serialize, Deserialize)]
pub(super) struct Annotate {
    pub pod: ObjectKey,
    pub key: String,
    pub value: String,
}

/// The Services, with their addresses and statuses.
#[derive(Serialize, Deserialize)]
pub struct Services {
    /// Where their node ports are reached.
    pub host: Ipv4Addr,
    pub all: Vec<v1::Service>,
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
    let store = Store::open(&node.folder)?;
    let is_empty = store.is_empty();
    let Opened { source, tenant, listener, socket, _folder } = match open(&node, store).await {
        Ok(opened) => opened,
        Err(fault) => {
            if is_empty {
                _ = dismantle(&node).await;
            }
            return Err(fault);
        }
    };
    let running = source.resume(&tenant);
    let network = AbortOnDropHandle::new(tokio::spawn({
        let (tenant, source) = (tenant.clone(), source.clone());
        async move { tokio::join!(source.publish_pods(running), crate::network::serve(&tenant)) }
    }));
    // The client that is waiting must not see a running pod as Pending.
    let mut pods = source.pods.subscribe();
    _ = tokio::time::timeout(ADOPTION, pods.wait_for(|pods| pods.values().all(has_reported))).await;
    ready();

    let service = Service { source, tenant: tenant.clone(), retired: Arc::default() };
    let routes = Router::new()
        .route("/annotate", post(annotate))
        .route("/apply", post(apply))
        .route("/delete", post(delete))
        .route("/retire", post(retire))
        .route("/services", get(services))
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
    service.tenant.network.close().await;
    dismantle(&node).await
}

struct Opened {
    source: Arc<FileSource>,
    tenant: Arc<Tenant>,
    listener: UnixListener,
    socket: PathBuf,
    /// The socket's path leads through it.
    _folder: Folder,
}

/// Takes the ranges, brings the pod network up, and listens.
async fn open(node: &Arc<Node>, mut store: Store) -> Result<Opened, Fault> {
    // First, so that the pods cannot be given the range that stored Services are in.
    let services = range::claim(&node.folder, store.service_address()).await?;
    let pods = berth_network::claim_range(&Namespace::current()?, &node.folder.tag(), RANGE_PREFIX)
        .await?;
    store.settle_in(services)?;
    // A host with no address of its own still has the pods' gateway.
    let host = pods.hosts().next().filter(|_| node.address.is_loopback()).unwrap_or(node.address);
    let source = Arc::new(FileSource::new(store, services, host));
    publish::machine(&source.view, &node.name, host, pods, services);
    let tenant = Tenant::new(TenantName::system(), node.clone(), source.clone(), None);
    tenant.network.open(pods).await?;

    let folder = Folder::open(node.folder.path())
        .or_fault(Code::StateUnusable, || "cannot open the node's folder")?;
    let socket = folder.short_path(SOCKET);
    _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket)
        .or_fault(Code::StateUnusable, || "cannot create the node's socket")?;
    Ok(Opened { source, tenant, listener, socket, _folder: folder })
}

async fn dismantle(node: &Node) -> Result<(), Fault> {
    let released = range::release(&node.folder).await;
    node.dismantle().await.and(released)
}

async fn services(State(service): State<Service>) -> Json<Services> {
    Json(service.source.services())
}

async fn apply(State(service): State<Service>, Json(request): Json<Apply>) -> Json<Outcomes> {
    Json(service.source.apply(&service.tenant, request.objects, request.only_new))
}

async fn annotate(State(service): State<Service>, Json(request): Json<Annotate>) -> Json<Outcomes> {
    let Annotate { pod, key, value } = request;
    let stored = service.source.state().store.objects().find(|each| each.key() == pod).cloned();
    let Some(mut object) = stored else {
        let summary = format!("{pod} is a replica, which only a cluster lets differ from the rest");
        return Json(Err(Fault::new(Code::ObjectConflict, summary).fix("run it as a Pod")));
    };
    object.metadata_mut().annotations.get_or_insert_default().insert(key, value);
    Json(service.source.apply(&service.tenant, vec![object], false))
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
