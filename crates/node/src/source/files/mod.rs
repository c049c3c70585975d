//! Manifest files as a source: what `berth run` and `berth apply` have been given, with no control
//! plane. It does the work of the API server and the controllers itself, and keeps the pods'
//! statuses in memory.

mod allocate;
mod client;
mod endpoints;
mod ports;
mod publish;
mod range;
mod service;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_fault::{Code, Fault};
use berth_manifest::{Object, ObjectKey};
use berth_network::Ipv4Net;
use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus, ServiceAccountTokenProjection};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tokio::sync::watch;

pub use self::client::{Client, PodStream};
pub use self::service::{Services, serve};
pub use self::store::{Outcome, is_among};
use self::store::{Outcomes, PodName, Store};
use super::{DataKey, Event, Lookup, Source, Token};
use crate::key::{Origin, PodKey};
use crate::pod::support::{self, Unsupported};
use crate::pod::{Desired, Sandbox};
use crate::tenant::Tenant;
use crate::view::{Listing, View};

/// The first field of `spec` that cannot be honoured, by any node or without a control plane.
pub fn unsupported_field(spec: &PodSpec) -> Option<Unsupported> {
    support::unsupported_field(spec).or_else(|| crate::volume::support::needs_control_plane(spec))
}

struct FileSource {
    state: Mutex<State>,
    /// The pods that the node has, with their statuses.
    pods: watch::Sender<BTreeMap<PodName, Arc<Pod>>>,
    view: View,
    service_range: Ipv4Net,
    /// Where node ports and LoadBalancers are reached.
    host: Ipv4Addr,
}

struct State {
    store: Store,
    /// The pods that the store's objects call for.
    wanted: BTreeMap<PodName, Pod>,
    followed: HashMap<DataKey, watch::Sender<Lookup>>,
}

fn name_of(pod: &PodKey) -> PodName {
    (pod.namespace.clone(), pod.name.clone())
}

fn has_reported(pod: &Arc<Pod>) -> bool {
    pod.status.as_ref().is_some_and(|status| status.start_time.is_some())
}

impl FileSource {
    fn new(store: Store, service_range: Ipv4Net, host: Ipv4Addr) -> Self {
        let state = State { store, wanted: BTreeMap::new(), followed: HashMap::new() };
        let view = View { names_pods: true, ..View::default() };
        Self { state: state.into(), pods: watch::Sender::default(), view, service_range, host }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hands the node the stored pods, and has it remove any others that it finds. Returns
    /// the uids of those that an earlier daemon left running.
    fn resume(&self, tenant: &Arc<Tenant>) -> BTreeSet<String> {
        let running = (tenant.node.pods.recovered().values())
            .filter(|observed| observed.sandbox == Sandbox::Ready)
            .map(|observed| observed.key.uid.clone())
            .collect();
        let mut state = self.state();
        state.wanted = state.store.pods(&tenant.node.name);
        self.pods.send_replace(
            state.wanted.iter().map(|(name, pod)| (name.clone(), pod.clone().into())).collect(),
        );
        publish::objects(&self.view, &state.store, &self.pods.borrow(), self.host);
        tenant.replace(Origin::Source, state.wanted.values().cloned().collect());
        running
    }

    /// Keeps the view's pods and endpoints true, from when the pods with the uids `running` have
    /// been adopted. Other pods are not waited for, since they may be waiting for the view.
    async fn publish_pods(&self, running: BTreeSet<String>) {
        let mut pods = self.pods.subscribe();
        let is_known = |pod: &Arc<Pod>| {
            has_reported(pod) || !pod.metadata.uid.as_ref().is_some_and(|uid| running.contains(uid))
        };
        _ = pods.wait_for(|pods| pods.values().all(is_known)).await;
        loop {
            publish::pods(&self.view, &self.state().store, &pods.borrow_and_update());
            _ = pods.changed().await;
        }
    }

    fn services(&self) -> Services {
        let state = self.state();
        let all = state.store.services().map(|each| publish::with_status(each, self.host));
        Services { host: self.host, all: all.collect() }
    }

    fn apply(&self, tenant: &Arc<Tenant>, objects: Vec<Object>, only_new: bool) -> Outcomes {
        let outcomes = self.state().store.apply(objects, only_new, self.service_range)?;
        self.refresh(tenant, |_| None);
        Ok(outcomes)
    }

    /// Returns once the objects' pods are gone.
    async fn delete(
        &self,
        tenant: &Arc<Tenant>,
        keys: &[ObjectKey],
        grace: Option<i64>,
    ) -> Outcomes {
        let outcomes = self.state().store.delete(keys)?;
        self.refresh(tenant, |pod| grace.filter(|_| is_among(pod, keys)));
        let is_leaving =
            |pod: &Arc<Pod>| pod.metadata.deletion_timestamp.is_some() && is_among(pod, keys);
        _ = self.pods.subscribe().wait_for(|pods| !pods.values().any(is_leaving)).await;
        Ok(outcomes)
    }

    /// Brings the followers, the pods and the view into line with the store. `grace` may override the
    /// period of a pod that has to go.
    fn refresh(&self, tenant: &Arc<Tenant>, grace: impl Fn(&Pod) -> Option<i64>) {
        let state = &mut *self.state();
        state.followed.retain(|key, lookup| {
            let new = state.store.lookup(key);
            lookup.send_if_modified(|old| std::mem::replace(old, new) != *old);
            !lookup.is_closed()
        });
        state.wanted = state.store.pods(&tenant.node.name);
        self.pods.send_modify(|pods| {
            for (name, pod) in pods.iter_mut() {
                let mut new = Pod::clone(pod);
                match state
                    .wanted
                    .get(name)
                    .filter(|wanted| wanted.metadata.uid == pod.metadata.uid)
                {
                    Some(wanted) if pod.metadata.deletion_timestamp.is_none() => {
                        new.metadata = wanted.metadata.clone()
                    }
                    _ => {
                        let own = pod
                            .spec
                            .as_ref()
                            .and_then(|spec| spec.termination_grace_period_seconds);
                        new.metadata
                            .deletion_timestamp
                            .get_or_insert_with(|| Time(Timestamp::now()));
                        new.metadata.deletion_grace_period_seconds =
                            grace(pod).or(pod.metadata.deletion_grace_period_seconds).or(own);
                    }
                }
                if new != **pod {
                    tenant.apply(new.clone());
                    *pod = new.into();
                }
            }
            // One that replaces a pod of the same name waits until `forget`.
            for (name, wanted) in &state.wanted {
                if !pods.contains_key(name) {
                    tenant.apply(wanted.clone());
                    pods.insert(name.clone(), wanted.clone().into());
                }
            }
        });
        // The new pods' workers share this thread, so none of them has run yet.
        let pods = self.pods.borrow();
        publish::objects(&self.view, &state.store, &pods, self.host);
        if self.view.pods.listing() == Listing::Complete {
            publish::pods(&self.view, &state.store, &pods);
        }
    }
}

impl Source for FileSource {
    fn follow(&self, object: &DataKey) -> watch::Receiver<Lookup> {
        let state = &mut *self.state();
        state
            .followed
            .entry(object.clone())
            .or_insert_with(|| watch::Sender::new(state.store.lookup(object)))
            .subscribe()
    }

    fn token<'a>(
        &'a self,
        _: &'a Desired,
        _: &'a ServiceAccountTokenProjection,
    ) -> BoxFuture<'a, Result<Token, Fault>> {
        let fault =
            Fault::new(Code::UnsupportedPodField, "a service account token needs a control plane");
        ready(Err(
            fault.fix("remove the volume, or run the pod in a cluster: berth cluster create dev")
        ))
        .boxed()
    }

    fn fetch(&self, path: String) -> BoxFuture<'_, Result<Option<String>, Fault>> {
        ready(Ok(crate::pod::runtime_class::built_in(&path))).boxed()
    }

    fn view(&self) -> &View {
        &self.view
    }

    fn announce_node(&self, event: Event) {
        tracing::warn!("{}: {}", event.reason, event.message);
    }

    fn report<'a>(
        &'a self,
        key: &'a PodKey,
        status: &'a PodStatus,
    ) -> BoxFuture<'a, Result<(), Fault>> {
        self.pods.send_modify(|pods| {
            if let Some(pod) = pods
                .get_mut(&name_of(key))
                .filter(|pod| pod.metadata.uid.as_ref() == Some(&key.uid))
            {
                Arc::make_mut(pod).status = Some(status.clone());
            }
        });
        ready(Ok(())).boxed()
    }

    fn announce(&self, pod: &PodKey, event: Event) {
        if event.warning {
            tracing::warn!("{pod}: {}: {}", event.reason, event.message);
        }
    }

    fn release<'a>(&'a self, _: &'a PodKey) -> BoxFuture<'a, Result<(), Fault>> {
        ready(Ok(())).boxed()
    }

    fn forget(self: Arc<Self>, tenant: &Arc<Tenant>, key: &PodKey) {
        let (state, name) = (self.state(), name_of(key));
        self.pods.send_modify(|pods| {
            if pods.get(&name).is_some_and(|pod| pod.metadata.uid.as_ref() == Some(&key.uid)) {
                pods.remove(&name);
                if let Some(successor) = state.wanted.get(&name) {
                    tenant.apply(successor.clone());
                    pods.insert(name, successor.clone().into());
                }
            }
        });
    }
}
