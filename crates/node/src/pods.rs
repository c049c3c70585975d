//! The table of a node's pods, of every tenant.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_runtime::Runtime;
use tokio::sync::watch;

use crate::key::{PodKey, TenantName};
use crate::node::NodeFolder;
use crate::pod::{Desired, Observed, PodFolder, Verdict};
use crate::share::Share;

pub struct Pods {
    running: watch::Sender<BTreeMap<PodKey, Entry>>,
    /// Pods that an earlier daemon left, until their source speaks for them or fails to.
    recovered: Mutex<BTreeMap<PodKey, Observed>>,
    admissions: Mutex<()>,
    /// Tells that room has been taken or freed.
    turnover: watch::Sender<()>,
}

#[derive(Clone)]
pub struct Entry {
    pub desired: watch::Sender<Arc<Desired>>,
    pub observed: watch::Receiver<Observed>,
}

impl Entry {
    /// Takes a new version of the pod. Another thread may have passed sentence since it was made.
    pub fn want(&self, mut new: Desired) {
        self.desired.send_modify(|old| {
            (new.sentence, new.halted) = (old.sentence.clone(), old.halted);
            *old = Arc::new(new);
        });
    }

    /// Whether it holds its share of the node.
    fn occupies(&self) -> bool {
        let desired = self.desired.borrow().clone();
        let observed = self.observed.borrow();
        let is_ending =
            observed.ending.is_some() || desired.sentence.is_some() || desired.is_settled();
        observed.is_active() || !is_ending
    }

    /// Ends the pod as Failed.
    pub fn condemn(&self, reason: &str, message: String) {
        let verdict = Verdict::Failed { reason: reason.into(), message };
        self.desired
            .send_modify(|desired| _ = Arc::make_mut(desired).sentence.get_or_insert(verdict));
    }

    /// Ends the containers ahead of a shutdown. A pod that may not restart them fails, as it does
    /// under the kubelet, so that work cut short never counts as done.
    pub fn halt(&self) {
        let runs_once = self.desired.borrow().spec().restart_policy.as_deref() == Some("Never");
        if runs_once && self.observed.borrow().is_active() {
            let message = "Pod was terminated in response to imminent node shutdown.";
            self.condemn("Terminated", message.into());
        }
        self.desired.send_modify(|desired| Arc::make_mut(desired).halted = true);
    }

    /// The reason that the status gives for a container that has not started.
    pub fn waiting_reason(&self, container: &str) -> String {
        crate::pod::waiting_reason(&self.desired.borrow(), &self.observed.borrow(), container)
    }
}

impl Pods {
    /// Reads the pods' records, and removes whatever none of them accounts for.
    pub fn recover(folder: &NodeFolder, runtime: &Runtime) -> Self {
        let mut recovered = BTreeMap::new();
        for pod in PodFolder::all(folder) {
            match pod.record().load::<Observed>() {
                Ok(Some(stored)) => {
                    let mut observed = stored.value;
                    if !stored.this_boot {
                        observed.lose_sandbox();
                    }
                    recovered.insert(observed.key.clone(), observed);
                }
                // Its volumes stay, in case the source still has the pod.
                Ok(None) => {}
                Err(error) => tracing::warn!("{}", berth_fault::chain(&error)),
            }
        }
        let known: HashSet<_> = recovered.values().flat_map(Observed::container_ids).collect();
        for id in runtime.containers().iter().filter(|id| !known.contains(id)) {
            if let Err(error) = runtime.remove(id) {
                tracing::warn!("cannot remove the unrecorded container {id}: {error}");
            }
        }
        Self {
            running: watch::Sender::default(),
            recovered: recovered.into(),
            admissions: Mutex::default(),
            turnover: watch::Sender::default(),
        }
    }

    pub fn recovered(&self) -> MutexGuard<'_, BTreeMap<PodKey, Observed>> {
        self.recovered.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn insert(&self, key: PodKey, entry: Entry) {
        self.running.send_modify(|running| _ = running.insert(key, entry));
    }

    pub fn remove(&self, key: &PodKey) {
        self.running.send_modify(|running| _ = running.remove(key));
    }

    pub fn get(&self, key: &PodKey) -> Option<Entry> {
        self.running.borrow().get(key).cloned()
    }

    /// Held from looking for room until taking it, since each tenant has a thread.
    pub fn admission(&self) -> MutexGuard<'_, ()> {
        self.admissions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The pods of `tenant` that hold their share of the node.
    pub fn occupants(&self, tenant: &TenantName, except: Option<&PodKey>) -> Vec<Arc<Desired>> {
        let running = self.running.borrow();
        let own = running.iter().filter(|(key, _)| key.tenant == *tenant && Some(*key) != except);
        own.filter(|(_, entry)| entry.occupies())
            .map(|(_, entry)| entry.desired.borrow().clone())
            .collect()
    }

    /// What each pod of every other tenant holds, whether or not its source has spoken.
    pub fn shares_of_others(&self, tenant: &TenantName) -> Vec<Share> {
        let mut shares = Vec::from_iter(
            (self.recovered().values())
                .filter(|pod| {
                    pod.key.tenant != *tenant && (pod.is_active() || pod.ending.is_none())
                })
                .map(|pod| pod.share),
        );
        let running = self.running.borrow();
        let others =
            running.iter().filter(|(key, entry)| key.tenant != *tenant && entry.occupies());
        shares.extend(others.map(|(_, entry)| Share::of(&entry.desired.borrow())));
        shares
    }

    pub fn note_turnover(&self) {
        self.turnover.send_replace(());
    }

    pub fn watch_turnover(&self) -> watch::Receiver<()> {
        self.turnover.subscribe()
    }

    /// For a tenant whose workers have been dropped: its pods are as after a restart.
    pub fn set_aside(&self, folder: &NodeFolder, tenant: &TenantName) {
        let _turn = self.admission();
        for (key, _) in self.of(tenant) {
            if let Ok(Some(stored)) = PodFolder::of(folder, &key).record().load() {
                self.recovered().insert(key.clone(), stored.value);
            }
            self.remove(&key);
        }
    }

    /// For a tenant whose pods were set aside, and have been removed.
    pub fn forget(&self, tenant: &TenantName) {
        self.recovered().retain(|key, _| key.tenant != *tenant);
        self.note_turnover();
    }

    /// Waits until any of `keys` is no longer on the node.
    pub async fn gone(&self, keys: &[PodKey]) {
        _ = self
            .running
            .subscribe()
            .wait_for(|running| keys.iter().any(|key| !running.contains_key(key)))
            .await;
    }

    /// Wakes when a pod comes or goes.
    pub fn watch(&self) -> watch::Receiver<BTreeMap<PodKey, Entry>> {
        self.running.subscribe()
    }

    pub fn all(&self) -> Vec<Entry> {
        self.running.borrow().values().cloned().collect()
    }

    /// A tenant's pods.
    pub fn of(&self, tenant: &TenantName) -> Vec<(PodKey, Entry)> {
        let running = self.running.borrow();
        let own = running.iter().filter(|(key, _)| key.tenant == *tenant);
        own.map(|(key, entry)| (key.clone(), entry.clone())).collect()
    }

    /// The pod of that name, preferring one that is not on its way out.
    pub fn find(
        &self,
        tenant: &TenantName,
        namespace: &str,
        name: &str,
    ) -> Option<(PodKey, Entry)> {
        let running = self.running.borrow();
        let named = running.iter().filter(|(key, _)| {
            (&key.tenant, &*key.namespace, &*key.name) == (tenant, namespace, name)
        });
        let (key, entry) =
            named.min_by_key(|(_, entry)| entry.desired.borrow().deletion.is_some())?;
        Some((key.clone(), entry.clone()))
    }

    /// Waits until the node has no pod left.
    pub async fn emptied(&self) {
        _ = self.running.subscribe().wait_for(BTreeMap::is_empty).await;
    }
}
