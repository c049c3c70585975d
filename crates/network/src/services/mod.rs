//! Translates connections to Services and host ports, in an nftables table of its own.
//!
//! `parts` says what a route needs in the kernel, `rules` spells each part out, `table` commits the
//! difference, and `flows` then ends the UDP flows that lead where they no longer should.

mod flows;
mod model;
mod parts;
mod rules;
mod sets;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use tokio::sync::Mutex;

pub use self::model::{Affinity, Frontend, Protocol, Route};
use self::parts::{Delta, Part, Parts};
use self::table::Table;
use crate::Namespace;
use crate::tag::Tag;
use crate::worker::Worker;

/// New routes for some frontends. `None` withdraws one.
pub type Changes = BTreeMap<Frontend, Option<Route>>;

type Routes = BTreeMap<Frontend, Route>;

/// One namespace's translations, for IPv4. Dropping it changes nothing in the kernel.
pub struct Proxy {
    worker: Worker,
    /// Only jobs on `worker` use it.
    state: Arc<Mutex<State>>,
}

struct State {
    namespace: Namespace,
    tag: Tag,
    pods: Option<Ipv4Net>,
    listed: BTreeSet<Ipv4Addr>,
    routes: Routes,
    parts: Parts,
    /// `None` unless the kernel is known to hold `parts`.
    table: Option<Table>,
    /// UDP frontends that may have stale flows.
    unswept: BTreeSet<Frontend>,
}

impl Proxy {
    /// `pods` is the range of the pods that `namespace` routes. Nothing is written yet.
    pub fn new(namespace: &Namespace, tag: &str, pods: Ipv4Net) -> Result<Self, Fault> {
        Self::with(namespace, tag, Some(pods.trunc()))
    }

    /// For pods whose addresses are in no range of their own, and are given with the changes.
    pub fn for_listed_pods(namespace: &Namespace, tag: &str) -> Result<Self, Fault> {
        Self::with(namespace, tag, None)
    }

    fn with(namespace: &Namespace, tag: &str, pods: Option<Ipv4Net>) -> Result<Self, Fault> {
        let state = State {
            namespace: namespace.clone(),
            tag: Tag::parse(tag)?,
            pods,
            listed: BTreeSet::new(),
            routes: Routes::new(),
            parts: Parts::default(),
            table: None,
            unswept: BTreeSet::new(),
        };
        Ok(Self { worker: Worker::start()?, state: Arc::new(state.into()) })
    }

    /// Makes `changes` in one transaction, whose cost does not depend on the other routes.
    ///
    /// The first call replaces whatever table there was. So does the call after a failure, which
    /// need not repeat the changes. Open connections and clients' affinity outlast both.
    pub async fn apply(&self, changes: Changes) -> Result<(), Fault> {
        self.apply_with(changes, BTreeSet::new()).await
    }

    /// The same, with the addresses of all the [listed](Self::for_listed_pods) pods.
    pub async fn apply_with(
        &self,
        changes: Changes,
        pods: BTreeSet<Ipv4Addr>,
    ) -> Result<(), Fault> {
        let state = self.state.clone();
        self.worker.run(async move { state.lock().await.apply(changes, pods).await }).await
    }
}

impl State {
    async fn apply(&mut self, changes: Changes, listed: BTreeSet<Ipv4Addr>) -> Result<(), Fault> {
        let delta = self.take(changes, listed);
        self.table = Some(match self.table.take() {
            Some(table) => table.change(&delta, &self.parts).await.map(|()| table)?,
            None => {
                let table = Table::open(&self.namespace, self.tag, self.pods)?;
                let known = table.frontends().await.into_iter().chain(self.routes.keys().copied());
                self.unswept.extend(known.filter(|frontend| frontend.protocol == Protocol::Udp));
                table.rewrite(&self.parts).await.map(|()| table)?
            }
        });
        if !self.unswept.is_empty() {
            // New connections are right already, so this holds up nothing. The next change retries.
            match flows::sweep(&self.namespace, &self.unswept, &self.routes).await {
                Ok(()) => self.unswept.clear(),
                Err(fault) => tracing::warn!("{fault}"),
            }
        }
        Ok(())
    }

    fn take(&mut self, changes: Changes, listed: BTreeSet<Ipv4Addr>) -> Delta {
        let hairpin = |&pod: &Ipv4Addr| Part::Hairpin(pod.into());
        let mut before: Vec<_> = self.listed.difference(&listed).map(hairpin).collect();
        let mut after: Vec<_> = listed.difference(&self.listed).map(hairpin).collect();
        self.listed = listed;
        for (frontend, new) in changes {
            if frontend.address.is_some_and(|address| address.is_ipv6()) {
                continue;
            }
            let (old, new) = (self.routes.remove(&frontend), new.map(Route::ipv4_half));
            if frontend.protocol == Protocol::Udp && flows::may_strand(old.as_ref(), new.as_ref()) {
                self.unswept.insert(frontend);
            }
            before.extend(old.iter().flat_map(|route| parts::of(frontend, route, self.pods)));
            after.extend(new.iter().flat_map(|route| parts::of(frontend, route, self.pods)));
            self.routes.extend(new.map(|route| (frontend, route)));
        }
        self.parts.exchange(before, after)
    }
}
