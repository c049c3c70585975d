//! All that the planner must be told, and how to wait for any of it to change.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_network::policy::Ruleset;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use tokio::sync::watch;

use super::directory::Endpoint;
use super::planner::Planner;
use crate::key::PodKey;
use crate::network::Leases;
use crate::network::dns::Redirect;
use crate::pod::Desired;
use crate::pods::Entry;
use crate::tenant::Tenant;
use crate::view::{Change, Follower, Listing};

pub struct Inputs<'a> {
    tenant: &'a Tenant,
    policies: Follower<'a, NetworkPolicy>,
    /// `None` while there is no policy, so that nothing else is watched.
    subjects: Option<Subjects<'a>>,
}

/// What policies speak of.
struct Subjects<'a> {
    planner: Planner,
    pods: Follower<'a, Pod>,
    namespaces: Follower<'a, Namespace>,
    resolver: watch::Receiver<Option<Redirect>>,
    leases: watch::Receiver<Leases>,
    entries: watch::Receiver<BTreeMap<PodKey, Entry>>,
    /// Of each pod that has a lease, for its labels.
    desired: Vec<watch::Receiver<Arc<Desired>>>,
}

/// What the source has yet to list. Until it has, the kernel's rules are better than any new ones.
pub fn awaited(tenant: &Tenant) -> Option<&'static str> {
    let view = tenant.source.view();
    if view.policies.listing() == Listing::Pending {
        return Some("NetworkPolicies");
    }
    if view.policies.all().is_empty() {
        return None;
    }
    let leases = tenant.network.leases.borrow();
    let unadopted = tenant.node.pods.recovered().keys().any(|pod| leases.contains_key(pod));
    if unadopted || view.pods.listing() == Listing::Pending {
        return Some("Pods");
    }
    (view.namespaces.listing() == Listing::Pending).then_some("Namespaces")
}

impl<'a> Inputs<'a> {
    pub fn new(tenant: &'a Tenant) -> Self {
        Self { tenant, policies: tenant.source.view().policies.follow(), subjects: None }
    }

    /// The ruleset for things as they are now, or `None` while something is [`awaited`].
    pub fn plan(&mut self) -> Option<Ruleset> {
        for Change { name, new, .. } in self.policies.take() {
            let subjects = self.subjects.get_or_insert_with(|| Subjects::follow(self.tenant));
            subjects.planner.set_policy(name, new.as_deref());
        }
        self.subjects.take_if(|subjects| subjects.planner.has_no_policy());
        let planner = self.subjects.as_mut().map(|subjects| subjects.read(self.tenant));
        awaited(self.tenant).is_none().then(|| planner.map(Planner::ruleset).unwrap_or_default())
    }

    pub async fn changed(&mut self) {
        let Some(subjects) = &mut self.subjects else { return self.policies.changed().await };
        let mut edits: FuturesUnordered<_> =
            subjects.desired.iter_mut().map(watch::Receiver::changed).collect();
        tokio::select! {
            () = self.policies.changed() => {}
            () = subjects.pods.changed() => {}
            () = subjects.namespaces.changed() => {}
            _ = subjects.resolver.changed() => {}
            _ = subjects.leases.changed() => {}
            _ = subjects.entries.changed() => {}
            Some(_) = edits.next() => {}
        }
    }
}

impl<'a> Subjects<'a> {
    fn follow(tenant: &'a Tenant) -> Self {
        let view = tenant.source.view();
        Self {
            planner: Planner::default(),
            pods: view.pods.follow(),
            namespaces: view.namespaces.follow(),
            resolver: tenant.network.dns.watch_redirect(),
            leases: tenant.network.watch_leases(),
            entries: tenant.node.pods.watch(),
            desired: Vec::new(),
        }
    }

    fn read(&mut self, tenant: &Tenant) -> &mut Planner {
        for Change { name, new, .. } in self.namespaces.take() {
            self.planner.set_namespace(&name.name, new.as_deref());
        }
        for Change { name, old, new } in self.pods.take() {
            let remote = |pod: Option<Arc<Pod>>| Endpoint::remote(&*pod?, &tenant.node.name);
            self.planner.move_remote(name, remote(old).map(|(address, _)| address), remote(new));
        }
        let (leases, entries) = (self.leases.borrow_and_update(), self.entries.borrow_and_update());
        let desired = |pod| entries.get(pod).map(|entry: &Entry| &entry.desired);
        self.desired = leases.keys().filter_map(desired).map(watch::Sender::subscribe).collect();
        let local = leases.iter().map(|(pod, &address)| {
            let desired = desired(pod).map(|desired| desired.borrow().clone());
            (address, Endpoint::local(&pod.namespace, desired.as_deref()))
        });
        self.planner.set_local(local.collect(), *self.resolver.borrow_and_update());
        &mut self.planner
    }
}
