//! The table of a node's pods: the door through which sources reach the pods' workers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_runtime::Runtime;
use berth_state::Record;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use crate::key::{PodKey, TenantName};
use crate::network::{Leases, PodNetwork};
use crate::node::{Node, NodeFolder};
use crate::pod::{Desired, Observed, PodFolder, Verdict, worker};
use crate::source::Source;

/// A node as one tenant sees it.
pub struct Tenant {
    pub name: TenantName,
    pub node: Arc<Node>,
    pub source: Arc<dyn Source>,
    pub network: PodNetwork,
}

pub struct Pods {
    running: watch::Sender<BTreeMap<PodKey, Entry>>,
    /// Pods that an earlier daemon left, until their source speaks for them or fails to.
    recovered: Mutex<BTreeMap<PodKey, Observed>>,
}

#[derive(Clone)]
pub struct Entry {
    pub desired: watch::Sender<Arc<Desired>>,
    pub observed: watch::Receiver<Observed>,
}

impl Entry {
    /// Ends the pod as Failed.
    pub fn condemn(&self, reason: &str, message: String) {
        let verdict = Verdict::Failed { reason: reason.into(), message };
        self.desired
            .send_modify(|desired| _ = Arc::make_mut(desired).sentence.get_or_insert(verdict));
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
            match Observed::load(&pod.record()) {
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
        Self { running: watch::Sender::default(), recovered: recovered.into() }
    }

    fn recovered(&self) -> MutexGuard<'_, BTreeMap<PodKey, Observed>> {
        self.recovered.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A tenant's pods, oldest key first.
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

impl Tenant {
    pub fn new(name: TenantName, node: Arc<Node>, source: Arc<dyn Source>) -> Arc<Self> {
        let leases: Leases = (node.pods.recovered().values())
            .filter(|observed| observed.key.tenant == name)
            .filter_map(|observed| Some((observed.key.clone(), observed.leased_address()?)))
            .collect();
        Arc::new(Self { network: PodNetwork::new(node.folder.tag(), leases), name, node, source })
    }

    /// Runs `pod`, or brings it up to date. One with a deletion timestamp is stopped.
    pub fn apply(self: &Arc<Self>, pod: Pod) {
        let Some(key) = PodKey::of(&self.name, &pod) else {
            return tracing::warn!(
                "ignoring the pod {:?}: its name or uid is malformed",
                pod.metadata.name
            );
        };
        let known = self.node.pods.running.borrow().get(&key).map(|entry| entry.desired.clone());
        match known {
            Some(desired) => {
                desired.send_modify(|desired| *desired = Arc::new(desired.updated(pod)))
            }
            None => self.start(key, Desired::new(pod)),
        }
    }

    /// The source no longer has this pod. `last` is its final version, if that was seen.
    pub fn withdraw(&self, key: &PodKey, last: Option<Pod>) {
        if let Some(entry) = self.node.pods.running.borrow().get(key) {
            entry.desired.send_modify(|desired| {
                *desired =
                    Arc::new(last.map_or_else(
                        || desired.withdrawn(),
                        |last| desired.updated(last).withdrawn(),
                    ));
            });
        }
    }

    /// Takes the source's whole list of pods, and removes every other pod of this tenant.
    pub fn replace(self: &Arc<Self>, mut pods: Vec<Pod>) {
        let listed: BTreeSet<PodKey> =
            pods.iter().filter_map(|pod| PodKey::of(&self.name, pod)).collect();
        for (key, _) in
            self.node.pods.of(&self.name).iter().filter(|(key, _)| !listed.contains(key))
        {
            self.withdraw(key, None);
        }
        let unlisted = |key: &&PodKey| key.tenant == self.name && !listed.contains(key);
        let orphans: Vec<PodKey> =
            self.node.pods.recovered().keys().filter(unlisted).cloned().collect();
        for key in orphans {
            self.start(key.clone(), Desired::orphan(&key));
        }
        pods.sort_by(|a, b| a.metadata.creation_timestamp.cmp(&b.metadata.creation_timestamp));
        pods.into_iter().for_each(|pod| self.apply(pod));
        self.sweep_folders();
    }

    /// Removes the folders of pods that have neither a worker nor a readable record.
    fn sweep_folders(self: &Arc<Self>) {
        let live: HashSet<String> =
            self.node.pods.of(&self.name).iter().map(|(key, _)| key.slug()).collect();
        for key in PodFolder::all(&self.node.folder)
            .iter()
            .filter_map(|folder| folder.nameless_key(&self.name))
        {
            if !live.contains(&key.slug()) {
                self.start(key.clone(), Desired::orphan(&key));
            }
        }
    }

    fn start(self: &Arc<Self>, key: PodKey, desired: Desired) {
        let recovered = self.node.pods.recovered().remove(&key);
        let observed = recovered
            .unwrap_or_else(|| Observed::new(key.clone(), &desired, jiff::Timestamp::now()));
        let (desired, wanted) = watch::channel(Arc::new(desired));
        let (seen, observed) = watch::channel(observed);
        self.node
            .pods
            .running
            .send_modify(|running| _ = running.insert(key.clone(), Entry { desired, observed }));

        let tenant = self.clone();
        tokio::spawn(async move {
            worker::run(tenant.clone(), wanted, seen).await;
            tenant.node.pods.running.send_modify(|running| _ = running.remove(&key));
            tenant.source.clone().forget(&tenant, &key);
        });
    }
}
