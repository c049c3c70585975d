//! Pods whose network a third party's CNI plugins make.
//!
//! `survey` follows what is installed, `attach` sends a pod's ADD, and `debts` sees that every ADD
//! gets its DEL, long after the pod if need be. Nothing here replaces a sandbox that works.

mod attach;
mod debts;
pub mod forwarding;
mod notes;
mod policy;
mod request;
mod survey;
mod troubles;
mod upkeep;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_cni::{Attachment, Caller, Config, Fingerprint, Folders, OnStall};
use berth_fault::{Code, Fault};
use berth_network::Ipv4Net;
use futures::future::BoxFuture;
use tokio::sync::{Notify, RwLock, RwLockReadGuard, Semaphore, watch};

use self::debts::Debt;
use self::troubles::Troubles;
use crate::ailments::Subject;
use crate::key::PodKey;
use crate::node::{Node, NodeFolder};
use crate::tenant::Tenant;

/// How many pods' calls run at once. More would only queue on the plugins' own locks.
const TURNS: usize = 6;

#[derive(Clone, Debug)]
pub struct CniSettings {
    pub folders: Folders,
    /// For each call to a plugin.
    pub deadline: Duration,
}

/// A config whose programs can all run.
#[derive(Debug, PartialEq)]
struct Installed {
    config: Config,
    programs: Fingerprint,
}

pub struct Cni {
    settings: CniSettings,
    records: PathBuf,
    /// The Node's `podCIDR`, which few networks need from us.
    pod_range: watch::Sender<Option<Ipv4Net>>,
    installed: watch::Sender<Result<Arc<Installed>, Fault>>,
    /// Wakes on any change in the folders: a new token is a repair, too.
    touched: watch::Sender<()>,
    /// The attachments that are in use, by their pods' uids.
    live: watch::Sender<BTreeMap<String, Arc<Attachment>>>,
    /// The others, by their ids.
    debts: watch::Sender<BTreeMap<String, Debt>>,
    troubles: Mutex<Troubles>,
    wants_survey: Notify,
    wants_collection: Notify,
    turns: Semaphore,
    /// Written by GC, and read by ADD and DEL.
    collection: RwLock<()>,
}

/// It exists from the first time that the node runs with plugins.
pub fn records_of(node: &NodeFolder) -> PathBuf {
    node.path().join("cni")
}

pub async fn serve(tenant: &Tenant, cni: &Cni) {
    tokio::join!(
        survey::follow(tenant, cni),
        upkeep::check(tenant, cni),
        upkeep::collect(tenant, cni),
        policy::warn(tenant, cni),
    );
}

impl Cni {
    pub fn new(settings: CniSettings, node: &NodeFolder) -> Self {
        let unseen = Fault::new(Code::CniConfigMissing, "the node has only just started");
        let records = records_of(node);
        berth_state::remove_unfinished(&records);
        Self {
            settings,
            records,
            pod_range: <_>::default(),
            installed: watch::Sender::new(Err(unseen)),
            touched: <_>::default(),
            live: <_>::default(),
            debts: <_>::default(),
            troubles: <_>::default(),
            wants_survey: Notify::new(),
            wants_collection: Notify::new(),
            turns: Semaphore::new(TURNS),
            collection: RwLock::new(()),
        }
    }

    /// Takes over from an earlier daemon. Call it before any pod has a worker.
    pub async fn start(&self, tenant: &Arc<Tenant>) {
        debts::recover(tenant, self);
        survey::look(tenant, self).await;
    }

    pub async fn take_range(&self, tenant: &Tenant, range: Ipv4Net) {
        if self.pod_range.send_replace(Some(range)) != Some(range) {
            survey::look(tenant, self).await;
        }
    }

    /// Why no plugin can be called, if none can.
    pub fn check_installed(&self) -> Result<(), Fault> {
        self.installed().map(drop)
    }

    /// Whether a plugin of the pod's has taken on its host ports.
    pub fn forwards_ports_of(&self, pod: &PodKey) -> bool {
        let live = self.live.borrow();
        live.get(&pod.uid).is_some_and(|own| own.capabilities.contains_key(request::PORTS))
    }

    fn installed(&self) -> Result<Arc<Installed>, Fault> {
        self.installed.borrow().clone()
    }

    /// Ends when the config or a program is no longer as it was at this call.
    fn reinstalled(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut installed = self.installed.subscribe();
        async move { _ = installed.changed().await }
    }

    fn caller(&self) -> Caller<'_> {
        Caller { folders: &self.settings.folders, deadline: self.settings.deadline, on_stall: None }
    }

    /// Waits for the right to make an ADD or a DEL. A call that stalls gives its turn back, so that
    /// it delays no other pod, and is killed when the future that `on_stall` returns ends.
    async fn turn<'a>(
        &'a self,
        on_stall: impl Fn(Fault) -> BoxFuture<'static, ()> + Send + Sync + 'a,
    ) -> Turn<'a> {
        let permit = Mutex::new(self.turns.acquire().await.ok());
        let on_stall = Box::new(move |fault| {
            drop(permit.lock().map(|mut permit| permit.take()));
            on_stall(fault)
        });
        Turn { caller: self.caller(), on_stall, _no_collection: self.collection.read().await }
    }

    /// Changes what is known to be wrong, and with it the node's condition.
    fn note<T>(&self, node: &Node, change: impl FnOnce(&mut Troubles) -> T) -> T {
        let mut troubles = self.troubles();
        let outcome = change(&mut troubles);
        node.ailments.set(Subject::Network, self.installed().err().or(troubles.of_the_node()));
        outcome
    }

    fn troubles(&self) -> MutexGuard<'_, Troubles> {
        self.troubles.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Turn<'a> {
    caller: Caller<'a>,
    on_stall: Box<OnStall<'a>>,
    _no_collection: RwLockReadGuard<'a, ()>,
}

impl Turn<'_> {
    fn caller(&self) -> Caller<'_> {
        Caller { on_stall: Some(&*self.on_stall), ..self.caller }
    }
}
