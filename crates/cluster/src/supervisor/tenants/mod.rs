//! Makes the Tenants of `system` true.
//!
//! Each has a task for its `life`, so that none waits for another. That keeps a `record`, runs a
//! `hosted` control plane on the shared `store` or reaches an `external` one, and `enrol`s its
//! nodes. The records make up each node's `charter`.

mod charter;
mod enrol;
mod external;
mod hosted;
mod life;
mod record;
pub mod store;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_daemon::{Change, patiently};
use berth_fault::{Code, Fault};
use berth_tenancy::{
    GUESTS_ANNOTATION, POOL_LABEL, Phase, RESERVED_PREFIX, SYSTEM, Status, Tenant,
};
use futures::StreamExt;
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::sync::{OnceCell, watch};

use self::record::Kept;
use self::store::Store;

use super::control_plane::ControlPlane;
use super::services::Services;
use crate::api::{Api, address_of, is_node_ready, reason};
use crate::layout::Home;
use crate::programs::API_SERVER;

/// What the tenants' tasks share.
struct Host {
    home: Home,
    /// That of `system`, on which the others are modelled.
    plane: ControlPlane,
    mutates: bool,
    /// The nodes' addresses, which no VPC may have.
    lan: Ipv4Net,
    system: Client,
    /// It starts with the first tenant that needs it.
    store: OnceCell<Store>,
    /// `None` until they have been listed.
    nodes: watch::Sender<Option<Members>>,
    records: watch::Sender<BTreeMap<String, Kept>>,
    /// The uid of each Tenant that is not being deleted. `None` until they have been listed.
    listed: watch::Sender<Option<BTreeMap<String, String>>>,
}

/// By name.
type Members = BTreeMap<String, Member>;

/// A Node of `system` that has an address.
#[derive(Clone, PartialEq)]
struct Member {
    uid: String,
    address: Ipv4Addr,
    pool: Option<String>,
    /// The only tenants that it may serve, unless there are none.
    reserved_for: Vec<String>,
    is_ready: bool,
    /// The tenants of which it still has something.
    guests: Vec<String>,
}

/// Returns once Tenants can be created, and none shows a status from before this start.
pub async fn start(
    plane: &ControlPlane,
    lan: Ipv4Net,
    services: &mut Services,
    api: &Api,
    mutates: bool,
) -> Result<(), Fault> {
    let home = Home(plane.stage.folder.clone());
    let host = Arc::new(Host {
        plane: plane.clone(),
        mutates,
        lan,
        system: api.client(),
        store: OnceCell::new(),
        nodes: watch::Sender::default(),
        listed: watch::Sender::default(),
        // One that was left out of the charters would be erased from the nodes.
        records: watch::Sender::new(Kept::load_all(&home)?),
        home,
    });
    let own = (berth_tenancy::SYSTEM_MANIFESTS)
        .replace("${POD_RANGE}", &plane.pod_range.to_string())
        .replace("${SERVICE_RANGE}", &plane.service_range.to_string());
    let prepare = || async {
        api.apply(berth_tenancy::DEFINITIONS).await?;
        let tenants = host.tenants().list(&<_>::default()).await.map_err(reason)?;
        for tenant in tenants.iter().filter(|tenant| tenant.name_any() != SYSTEM) {
            host.report(tenant, Status::default()).await;
        }
        api.apply(&own).await
    };
    services.wait_for(API_SERVER, "serve Tenants", prepare).await?;
    tokio::spawn(async move {
        tokio::join!(host.follow_nodes(), host.follow_tenants(), charter::publish(&host))
    });
    Ok(())
}

impl Host {
    fn tenants(&self) -> kube::Api<Tenant> {
        kube::Api::all(self.system.clone())
    }

    /// False if it did not arrive.
    async fn report(&self, tenant: &Tenant, status: Status) -> bool {
        let patch = Patch::Merge(json!({"metadata": {"uid": tenant.uid()}, "status": status}));
        let (tenants, name) = (self.tenants(), tenant.name_any());
        patiently(tenants.patch_status(&name, &PatchParams::default(), &patch)).await.is_ok()
    }

    async fn members(&self) -> Members {
        let mut nodes = self.nodes.subscribe();
        let listed = nodes.wait_for(Option::is_some).await;
        listed.ok().and_then(|nodes| nodes.clone()).unwrap_or_default()
    }

    async fn follow_nodes(&self) {
        let mut changes =
            Box::pin(berth_daemon::changes(kube::Api::<Node>::all(self.system.clone()), ""));
        let mut all = Members::new();
        while let Some(change) = changes.next().await {
            match change {
                Change::All(nodes) => all = nodes.iter().filter_map(Member::of).collect(),
                Change::Put(node) => all.extend(Member::of(&node)),
                Change::Gone(node) => _ = all.remove(&node.name_any()),
                Change::Failed(_) => continue,
            }
            self.nodes.send_if_modified(|old| old.replace(all.clone()) != *old);
        }
    }

    /// Hands each task the latest of its Tenant, or `None` once there is none.
    async fn follow_tenants(self: &Arc<Self>) {
        let mut changes = Box::pin(berth_daemon::changes(self.tenants(), ""));
        let mut tasks = BTreeMap::<String, watch::Sender<Option<Tenant>>>::new();
        while let Some(change) = changes.next().await {
            tasks.retain(|_, task| !task.is_closed());
            let is_whole = matches!(change, Change::All(_));
            let news: BTreeMap<_, _> = match change {
                Change::All(all) => {
                    let known = tasks
                        .keys()
                        .cloned()
                        .chain(self.records.borrow().keys().cloned())
                        .map(|name| (name, None))
                        .collect::<Vec<_>>();
                    known
                        .into_iter()
                        .chain(all.into_iter().map(|it| (it.name_any(), Some(it))))
                        .collect()
                }
                Change::Put(tenant) => BTreeMap::from([(tenant.name_any(), Some(tenant))]),
                Change::Gone(tenant) => BTreeMap::from([(tenant.name_any(), None)]),
                Change::Failed(_) => continue,
            };
            self.listed.send_if_modified(|listed| {
                let mut now = listed.clone().filter(|_| !is_whole).unwrap_or_default();
                for (name, tenant) in news.iter().filter(|(name, _)| *name != SYSTEM) {
                    match tenant
                        .as_ref()
                        .filter(|it| it.metadata.deletion_timestamp.is_none())
                        .and_then(Tenant::uid)
                    {
                        Some(uid) => now.insert(name.clone(), uid),
                        None => now.remove(name),
                    };
                }
                listed.replace(now) != *listed
            });
            for (name, tenant) in
                news.into_iter().filter(|(name, _)| berth_tenancy::check_name(name).is_ok())
            {
                let task = tasks.entry(name.clone()).or_insert_with(|| {
                    let (task, followed) = watch::channel(None);
                    tokio::spawn(life::live(self.clone(), name, followed));
                    task
                });
                // Its own status is no news to it.
                let gist = |it: &Tenant| (it.uid(), it.metadata.generation, it.finalizers().len());
                task.send_if_modified(|old| {
                    std::mem::replace(old, tenant).as_ref().map(gist) != old.as_ref().map(gist)
                });
            }
        }
    }
}

impl Member {
    fn of(node: &Node) -> Option<(String, Self)> {
        if berth_manifest::placement::is_virtual(node) {
            return None;
        }
        let guests = node.annotations().get(GUESTS_ANNOTATION).into_iter();
        let reservations = node.labels().keys().filter_map(|key| key.strip_prefix(RESERVED_PREFIX));
        let member = Self {
            uid: node.uid()?,
            address: address_of(node)?,
            pool: node.labels().get(POOL_LABEL).cloned(),
            reserved_for: reservations.map(String::from).collect(),
            is_ready: is_node_ready(node),
            guests: guests.flat_map(|list| list.split(',')).map(String::from).collect(),
        };
        Some((node.name_any(), member))
    }
}

fn unavailable(summary: impl Into<String>) -> Fault {
    Fault::new(Code::TenantUnavailable, summary)
}

fn status(phase: Phase, message: Option<String>) -> Status {
    Status { phase, message, ..Status::default() }
}
