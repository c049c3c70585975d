//! What a tenant has on a node: a thread while it is served, and files and a router beneath that.
//!
//! On a thread of its own, no API server can keep another tenant waiting. Ending the thread is to
//! that tenant as the daemon's death: its pods run on, and the next thread adopts them.

use std::io;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use berth_network::tenant::Router;
use berth_runtime::{Layout, Sandbox};
use berth_state::{Durability, Record, Twin};
use berth_tenancy::TenantId;
use futures::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot, watch};

use super::{Roster, Terms};
use crate::key::TenantName;
use crate::node::{Node, NodeFolder};
use crate::pod::PodFolder;
use crate::source::api;
use crate::tenant::Tenant;
use crate::volume::provisioned;
use crate::{blocking, resources};

const CRASHED: &str = "its thread has crashed";
const NETWORK: [berth_runtime::Namespace; 1] = [berth_runtime::Namespace::Network];

/// What a tenant's own tasks know of their place.
#[derive(Clone, Debug)]
pub struct Lodging {
    pub router: Router,
    /// Marks what is in the router.
    pub tag: String,
    terms: watch::Receiver<Arc<Terms>>,
}

impl Lodging {
    pub fn terms(&self) -> Arc<Terms> {
        self.terms.borrow().clone()
    }

    pub fn watch_terms(&self) -> watch::Receiver<Arc<Terms>> {
        self.terms.clone()
    }
}

/// A tenant that is being served.
pub struct Lodger {
    terms: watch::Sender<Arc<Terms>>,
    /// Dropping it ends the thread.
    running: oneshot::Sender<()>,
    ended: oneshot::Receiver<Result<(), Fault>>,
}

impl Lodger {
    pub async fn start(
        system: &Tenant,
        name: &TenantName,
        terms: Terms,
        departure: Arc<Notify>,
    ) -> Result<Self, Fault> {
        let premises =
            Premises { tenant: name.clone(), uid: terms.uid.clone(), id: terms.grant.id };
        let (node, made) = (system.node.clone(), premises.clone());
        blocking(move || made.furnish(&node))
            .await
            .or_fault(Code::StateUnusable, || "cannot make its folder, cgroup and router")?;
        let (terms, followed) = watch::channel(Arc::new(terms));
        let (router, tag) = (premises.router(system)?, premises.tag(&system.node));
        let lodging = Lodging { router, tag, terms: followed };

        let ((running, stopped), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let (node, name, uplink) = (system.node.clone(), name.clone(), uplink(system)?);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().max_blocking_threads(8).build();
        let not_begun = || "cannot start its thread";
        let runtime = runtime.or_fault(Code::TenantUnavailable, not_begun)?;
        let serve = move || {
            let work = async {
                tokio::select! {
                    failed = api::serve_guest(node.clone(), name.clone(), lodging, uplink) => failed.map(drop),
                    _ = stopped => Ok(()),
                }
            };
            let outcome = runtime
                .block_on(AssertUnwindSafe(work).catch_unwind())
                .unwrap_or_else(|_| Err(Fault::new(Code::TenantUnavailable, CRASHED)));
            // This waits for work on the disk, so that nothing is made after it has been removed.
            drop(runtime);
            node.pods.set_aside(&node.folder, &name);
            _ = end.send(outcome);
            departure.notify_one();
        };
        std::thread::Builder::new()
            .name("tenant".into())
            .spawn(serve)
            .or_fault(Code::TenantUnavailable, not_begun)?;
        Ok(Self { terms, running, ended })
    }

    /// Whether it runs, and can follow `terms` without starting afresh.
    pub fn can_take(&self, terms: &Terms) -> bool {
        let old = self.terms.borrow();
        !self.running.is_closed()
            && (&old.uid, old.server, &old.grant.credentials)
                == (&terms.uid, terms.server, &terms.grant.credentials)
    }

    pub fn take(&mut self, terms: Terms) {
        self.terms.send_if_modified(|old| std::mem::replace(old, terms.into()) != *old);
    }

    /// An `Err` is why it had stopped by itself.
    pub async fn stop(self) -> Result<(), Fault> {
        drop(self.running);
        self.ended.await.or_fault(Code::TenantUnavailable, || CRASHED)?
    }
}

/// The record that a node has something of a tenant's. It is written first and removed last.
#[derive(Clone, Serialize, Deserialize)]
pub struct Premises {
    pub tenant: TenantName,
    uid: String,
    id: TenantId,
}

impl Record for Premises {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

fn record(node: &NodeFolder, tenant: &str) -> Twin {
    let disk = node.path().join("tenants").join(tenant).join("tenant.json");
    node.twin(&format!("tenant.{tenant}"), disk)
}

/// For the records of a tenant as a whole.
pub fn folder(node: &NodeFolder, tenant: &TenantName) -> PathBuf {
    match tenant.is_system() {
        true => node.path().into(),
        false => node.path().join("tenants").join(tenant.as_str()),
    }
}

impl Premises {
    pub fn all(node: &Node) -> Vec<Self> {
        let entries = std::fs::read_dir(node.folder.path().join("tenants")).into_iter().flatten();
        let load = |name: &str| record(&node.folder, name).load::<Self>().ok()?;
        let records = entries.flatten().filter_map(|entry| load(entry.file_name().to_str()?));
        let mut all: Vec<_> = records.map(|stored| stored.value).collect();
        all.sort_by(|a, b| a.tenant.cmp(&b.tenant));
        all
    }

    /// For a tenant that has no thread. Removes its pods and its network unless it is to be served,
    /// and its volumes and images too if it is gone. Can be repeated.
    pub async fn settle(&self, system: &Tenant, roster: &Roster) -> Result<(), Fault> {
        let exists = roster.uid(&self.tenant) == Some(&self.uid);
        if exists && roster.terms(&self.tenant).is_some() {
            return Ok(());
        }
        if self.pin(&system.node).holds(&NETWORK) {
            self.router(system)?.remove().await?;
        }
        let (premises, node) = (self.clone(), system.node.clone());
        blocking(move || {
            premises.vacate(&node)?;
            if exists { Ok(()) } else { premises.erase(&node) }
        })
        .await
    }

    fn furnish(&self, node: &Node) -> io::Result<()> {
        let folder = folder(&node.folder, &self.tenant);
        std::fs::create_dir_all(&folder)?;
        berth_state::remove_unfinished(&folder);
        record(&node.folder, self.tenant.as_str()).ensure(self).map_err(io::Error::other)?;
        resources::Qos::create_cgroups(&resources::pods_cgroup(&node.cgroup, &self.tenant))?;
        let layout =
            Layout { namespaces: &NETWORK, ids: None, hostname: "", sysctls: <_>::default() };
        let pin = self.pin(node);
        if pin.holds(&NETWORK) { Ok(()) } else { pin.create(&layout) }
    }

    fn vacate(&self, node: &Node) -> Result<(), Fault> {
        (resources::pods_cgroup(&node.cgroup, &self.tenant).destroy())
            .or_fault(Code::CgroupUnusable, || "cannot end its pods")?;
        let remove = || {
            let mut containers = Vec::new();
            for pod in node.pods.recovered().values().filter(|pod| pod.key.tenant == self.tenant) {
                containers.extend(pod.container_ids().cloned());
            }
            containers.iter().try_for_each(|id| node.runtime.remove(id))?;
            let mut pods = PodFolder::all(&node.folder);
            pods.retain(|pod| pod.nameless_key(&self.tenant).is_some());
            pods.iter().try_for_each(PodFolder::remove)?;
            self.pin(node).remove()
        };
        remove().or_fault(Code::StateUnusable, || "cannot remove its pods")?;
        node.pods.forget(&self.tenant);
        node.ports.release(&self.tenant);
        node.images.store.release_prefix(&format!("{}_{}_", node.folder.tag(), self.tenant))
    }

    fn erase(&self, node: &Node) -> Result<(), Fault> {
        node.images.store.forget_tenant(&self.tenant.image_owner(&self.uid))?;
        let folders =
            [provisioned::folder(&node.folder, &self.tenant), folder(&node.folder, &self.tenant)];
        (folders.iter().try_for_each(|folder| berth_state::remove_tree(folder)))
            .and_then(|()| record(&node.folder, self.tenant.as_str()).remove())
            .or_fault(Code::StateUnusable, || "cannot remove its volumes")
    }

    /// No pod's folder has such a name.
    fn pin(&self, node: &Node) -> Sandbox {
        Sandbox::at(node.folder.memory().join(format!("@{}", self.tenant)))
    }

    fn tag(&self, node: &Node) -> String {
        berth_state::host_tag(&folder(&node.folder, &self.tenant))
    }

    fn router(&self, system: &Tenant) -> Result<Router, Fault> {
        let node = &system.node;
        let namespace = Namespace::open(self.pin(node).path(NETWORK[0]))?;
        let tags = [node.folder.tag(), self.tag(node)];
        let tags = tags.each_ref().map(String::as_str);
        Router::new(namespace, &Namespace::current()?, tags, self.id.into(), uplink(system)?)
    }
}

fn uplink(system: &Tenant) -> Result<berth_network::Uplink, Fault> {
    let uplink = system.network.site.as_ref().map(|site| site.uplink);
    uplink.ok_or_else(|| Fault::new(Code::TenantUnavailable, "the node is of no cluster"))
}
