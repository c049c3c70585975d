//! A node as one tenant sees it: the door through which a source's pods are admitted and reach
//! their workers.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use berth_runtime::Cgroup;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::{Notify, watch};

use crate::admission::{self, Offer, Refusal};
use crate::key::{Origin, PodKey, TenantName};
use crate::network::{PodNetwork, Site};
use crate::node::Node;
use crate::pod::{Desired, Observed, PodFolder, Verdict, worker};
use crate::pods::Entry;
use crate::resources;
use crate::share::{self, Share};
use crate::source::Source;
use crate::stats::Meter;
use crate::tenancy::{Lodging, rules};

pub struct Tenant {
    pub name: TenantName,
    pub node: Arc<Node>,
    pub source: Arc<dyn Source>,
    pub network: PodNetwork,
    /// What the tenant's cluster says of the node. With no cluster, every pod is admitted.
    pub offer: watch::Sender<Option<Offer>>,
    /// A pod was refused for want of room, so the scheduler needs news at once.
    pub shortage: Notify,
    pub meter: Meter,
}

impl Tenant {
    pub fn new(
        name: TenantName,
        node: Arc<Node>,
        source: Arc<dyn Source>,
        site: Option<Site>,
    ) -> Arc<Self> {
        let leases = (node.pods.recovered().values())
            .filter(|observed| observed.key.tenant == name)
            .filter_map(|observed| Some((observed.key.clone(), observed.leased_address()?)))
            .collect();
        let network = PodNetwork::new(&node.folder, leases, site);
        (node.pods.recovered().values())
            .filter(|observed| observed.key.tenant == name)
            .for_each(|observed| network.services.adopt(observed));
        Arc::new(Self {
            name,
            node,
            source,
            network,
            offer: watch::Sender::default(),
            shortage: Notify::new(),
            meter: Meter::default(),
        })
    }

    /// `None` for `system`.
    pub fn lodging(&self) -> Option<&Lodging> {
        self.network.lodging()
    }

    /// That of all its pods.
    pub fn cgroup(&self) -> Cgroup {
        resources::pods_cgroup(&self.node.cgroup, &self.name)
    }

    /// Under which the image store keeps what it pulls.
    pub fn image_owner(&self) -> String {
        let own = |lodging: &Lodging| self.name.image_owner(&lodging.terms().uid);
        self.lodging().map_or_else(|| self.name.to_string(), own)
    }

    fn desire(&self, pod: Pod) -> Desired {
        let pod = Desired::new(pod);
        if self.name.is_system() { pod } else { rules::confine(pod) }
    }

    /// Runs `pod`, or brings it up to date. One with a deletion timestamp is stopped.
    pub fn apply(self: &Arc<Self>, pod: Pod) {
        let Some(key) = PodKey::of(&self.name, &pod) else {
            return tracing::warn!(
                "ignoring the pod {:?}: its name or uid is malformed",
                pod.metadata.name
            );
        };
        let Some(entry) = self.node.pods.get(&key) else {
            return self.start(key, self.desire(pod));
        };
        let held = entry.desired.borrow().clone();
        let wanted = held.updated(pod);
        let frees_room =
            wanted.is_settled() != held.is_settled() || !wanted.has_resources_of(&held);
        self.allocate(&key, &entry, wanted, &held);
        if frees_room {
            self.share_out();
            self.node.pods.note_turnover();
        }
    }

    /// The source no longer has this pod. `last` is its final version, if that was seen.
    pub fn withdraw(&self, key: &PodKey, last: Option<Pod>) {
        let Some(entry) = self.node.pods.get(key) else { return };
        entry.desired.send_modify(|desired| {
            *desired = Arc::new(
                last.map_or_else(|| desired.withdrawn(), |last| desired.updated(last).withdrawn()),
            );
        });
    }

    /// Takes the whole list of this tenant's pods of one origin, and removes any other of them.
    pub fn replace(self: &Arc<Self>, origin: Origin, mut pods: Vec<Pod>) {
        let listed: BTreeSet<PodKey> =
            pods.iter().filter_map(|pod| PodKey::of(&self.name, pod)).collect();
        let is_unlisted = |key: &PodKey| {
            key.tenant == self.name && key.origin() == origin && !listed.contains(key)
        };
        for (key, _) in self.node.pods.of(&self.name).iter().filter(|(key, _)| is_unlisted(key)) {
            self.withdraw(key, None);
        }
        let recovered: BTreeSet<PodKey> = self.node.pods.recovered().keys().cloned().collect();
        for key in recovered.iter().filter(|key| is_unlisted(key)) {
            self.start(key.clone(), Desired::orphan(key));
        }
        // Those that run already have their room, and the oldest of the others has first claim.
        let is_new =
            |pod: &Pod| PodKey::of(&self.name, pod).is_none_or(|key| !recovered.contains(&key));
        pods.sort_by_cached_key(|pod| (is_new(pod), pod.metadata.creation_timestamp.clone()));
        pods.into_iter().for_each(|pod| self.apply(pod));

        // A folder whose record was lost has no worker yet.
        let live: HashSet<String> =
            self.node.pods.of(&self.name).into_iter().map(|(key, _)| key.uid).collect();
        for key in PodFolder::all(&self.node.folder)
            .iter()
            .filter_map(|folder| folder.nameless_key(&self.name))
        {
            if key.origin() == origin && !live.contains(&key.uid) {
                self.start(key.clone(), Desired::orphan(&key));
            }
        }
    }

    /// Whether `pod` is new, and would be turned down as things stand.
    pub fn would_refuse(&self, pod: &Pod) -> bool {
        let new = PodKey::of(&self.name, pod).filter(|key| self.node.pods.get(key).is_none());
        new.is_some_and(|key| self.refuse(&key, &self.desire(pod.clone())).is_some())
    }

    fn refuse(&self, key: &PodKey, pod: &Desired) -> Option<Refusal> {
        let offer = self.offer.borrow();
        let offer = offer.as_ref().filter(|_| pod.deletion.is_none() && !pod.is_settled())?;
        admission::refuse_under(&crate::pressure::present(&self.node), pod).or_else(|| {
            let others = self.node.pods.occupants(&self.name, Some(key));
            admission::refuse(pod, &others, &offer.with_room(Share::open_to(self)))
        })
    }

    fn allocate(&self, key: &PodKey, entry: &Entry, wanted: Desired, held: &Desired) {
        let _turn = self.node.pods.admission();
        entry.want(self.allocation(key, wanted, held));
    }

    fn allocation(&self, key: &PodKey, wanted: Desired, held: &Desired) -> Desired {
        match &*self.offer.borrow() {
            Some(offer) if !wanted.has_resources_of(held) => {
                let others = self.node.pods.occupants(&self.name, Some(key));
                admission::allocate(wanted, held, &others, &offer.with_room(Share::open_to(self)))
            }
            _ => wanted,
        }
    }

    /// After room has been freed or taken: tries the resizes that had to wait, and weighs the pods.
    pub fn share_out(&self) {
        for (key, entry) in self.node.pods.of(&self.name) {
            let held = entry.desired.borrow().clone();
            if let Some(wanted) = held.as_asked() {
                self.allocate(&key, &entry, wanted, &held);
            }
        }
        if let Err(error) = share::weigh(self) {
            tracing::warn!("cannot weigh the pods of {}: {error}", self.name);
        }
    }

    fn start(self: &Arc<Self>, key: PodKey, mut desired: Desired) {
        let turn = self.node.pods.admission();
        let recovered = self.node.pods.recovered().remove(&key);
        // Only a finalizer keeps such a pod, and this node has already said its last word on it.
        let is_over = desired.is_settled()
            && desired.deletion.is_some_and(|deletion| deletion.grace.is_zero());
        if is_over && recovered.is_none() {
            return;
        }
        // It is not admitted, so it must not run even if its phase is changed back.
        if desired.is_settled() && recovered.is_none() {
            desired.sentence = Some(Verdict::Settled);
        }
        let refusal = self.refuse(&key, &desired).filter(|_| recovered.is_none());
        let observed = recovered
            .unwrap_or_else(|| Observed::new(key.clone(), &desired, jiff::Timestamp::now()));
        // A resize may have been asked for, or been waiting, while the daemon was down.
        let held = desired.as_running(&observed);
        let has_share = resources::Qos::of(&desired) != resources::Qos::BestEffort;
        let (desired, wanted) = watch::channel(self.allocation(&key, desired, &held).into());
        let (seen, observed) = watch::channel(observed);
        let entry = Entry { desired, observed };
        if let Some(Refusal { reason, message }) = refusal {
            if reason.starts_with("OutOf") {
                self.shortage.notify_one();
            }
            entry.condemn(&reason, message);
        }
        self.node.pods.insert(key.clone(), entry);
        drop(turn);
        self.node.pods.note_turnover();
        if has_share {
            self.share_out();
        }

        let tenant = self.clone();
        tokio::spawn(async move {
            worker::run(tenant.clone(), wanted, seen).await;
            tenant.node.pods.remove(&key);
            tenant.node.pods.note_turnover();
            if has_share {
                tenant.share_out();
            }
            tenant.source.clone().forget(&tenant, &key);
        });
    }
}
