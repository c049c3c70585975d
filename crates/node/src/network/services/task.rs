//! Follows the view, and hands the proxy what has changed.
//!
//! Nothing limits its rate. What arrives during one transaction makes up the next.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_daemon::SERVICE_LABEL;
use berth_fault::Fault;
use berth_network::Vpc;
use berth_network::services::{Frontend, Protocol, Proxy, Route};
use berth_tenancy::TenantId;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use tokio::sync::watch;

use super::claims::{Claim, Claims, Owner, Rank};
use super::health::HealthServers;
use super::host_ports::{Holding, Holdings};
use super::ports::Port;
use super::{RETRY, frontends, is_listed, tenancy};
use crate::key::TenantName;
use crate::network::dns::Redirect;
use crate::source::Event;
use crate::tenancy::Lodging;
use crate::tenant::Tenant;
use crate::view::{Follower, Listing, Name};

pub async fn serve(tenant: &Tenant) {
    let (network, view) = (&tenant.network, tenant.source.view());
    let (mut vpc, mut redirect) = (network.watch_vpc(), network.dns.watch_redirect());
    let (barrier, mut holdings) =
        (&network.services.barrier, network.services.holdings.subscribe());
    let (mut task, mut leases) = (Task::new(tenant), network.watch_leases());
    let (mut ledger, mut terms) =
        (tenant.node.ports.watch(), tenant.lodging().map(Lodging::watch_terms));
    ledger.mark_changed();
    if let Some(lodging) = tenant.lodging() {
        task.claims.set(&Owner::Tenancy, tenancy::api_server(&lodging.terms()));
    }
    loop {
        tokio::select! {
            () = task.services.changed() => {}
            () = task.slices.changed() => {}
            () = barrier.requested() => {}
            () = tokio::time::sleep(RETRY), if task.failure.is_some() => {}
            _ = redirect.changed() => {}
            _ = holdings.changed() => {}
            _ = leases.changed(), if task.lists_pods => {}
            _ = ledger.changed() => {}
            Some(_) = OptionFuture::from(terms.as_mut().map(watch::Receiver::changed)) => {}
            _ = vpc.changed() => vpc.mark_changed(),
        }
        let lists_pods = network.has_scattered_pods();
        if vpc.borrow_and_update().has_changed()
            | (std::mem::replace(&mut task.lists_pods, lists_pods) != lists_pods)
        {
            task.proxy = None;
        }
        if !is_listed(view) {
            continue;
        }
        let round = barrier.begin();
        let outcome = match network.vpc() {
            Ok(vpc) => {
                task.take_services(&vpc);
                task.take_holdings(&holdings.borrow_and_update());
                task.take_redirect(*redirect.borrow_and_update());
                task.share_ports();
                task.write(&vpc).await
            }
            Err(fault) => Err(fault),
        };
        round.finish(&outcome);
    }
}

struct Task<'a> {
    tenant: &'a Tenant,
    services: Follower<'a, Service>,
    slices: Follower<'a, EndpointSlice>,
    /// Each Service's slices, by their names.
    slices_of: BTreeMap<Name, BTreeMap<String, Arc<EndpointSlice>>>,
    holdings: Holdings,
    redirect: Option<Redirect>,
    claims: Claims,
    /// Whether the proxy is told of each pod, since they are in no one range.
    lists_pods: bool,
    /// Those that it has been told of.
    pods: BTreeSet<Ipv4Addr>,
    health: HealthServers,
    /// In `system`, the ports that lead to other tenants.
    lent: BTreeMap<TenantName, (TenantId, BTreeSet<Port>)>,
    /// `None` when the table is to be written afresh.
    proxy: Option<Proxy>,
    failure: Option<Fault>,
}

impl<'a> Task<'a> {
    fn new(tenant: &'a Tenant) -> Self {
        let view = tenant.source.view();
        Self {
            tenant,
            services: view.services.follow(),
            slices: view.slices.follow(),
            slices_of: BTreeMap::new(),
            holdings: Holdings::new(),
            redirect: None,
            claims: Claims::default(),
            pods: BTreeSet::new(),
            lists_pods: false,
            lent: BTreeMap::new(),
            health: HealthServers::default(),
            proxy: None,
            failure: None,
        }
    }

    fn take_services(&mut self, vpc: &Vpc) {
        let view = self.tenant.source.view();
        if !self.tenant.network.serves_services() {
            return drop((self.services.take(), self.slices.take()));
        }
        // Without the slices we could only refuse what another proxy on this host may serve.
        if view.slices.listing() != Listing::Complete {
            return;
        }
        let mut changed = self.take_slices();
        for change in self.services.take() {
            if let Some(refusal) = change.new.as_deref().and_then(frontends::refusal) {
                self.warn(refusal.code.reason(), refusal.to_string());
            }
            changed.insert(change.name);
        }
        for name in changed {
            let slices = self.slices_of.get(&name).into_iter().flat_map(BTreeMap::values);
            let slices: Vec<_> = slices.map(Arc::as_ref).collect();
            let plan = (view.services.get(&name))
                .map(|service| frontends::plan(&service, &slices, &self.tenant.node.name))
                .unwrap_or_default();
            self.health.set(vpc.namespace(), &name, plan.health);
            self.claim(Owner::Service(name), plan.claims);
        }
    }

    /// Returns the Services whose slices have changed.
    fn take_slices(&mut self) -> BTreeSet<Name> {
        let mut changed = BTreeSet::new();
        for change in self.slices.take() {
            let service = |slice: &EndpointSlice| {
                Some(Name::new(&change.name.namespace, slice.labels().get(SERVICE_LABEL)?))
            };
            if let Some(service) = change.old.as_deref().and_then(service) {
                let slices = self.slices_of.entry(service.clone()).or_default();
                slices.remove(&change.name.name);
                if slices.is_empty() {
                    self.slices_of.remove(&service);
                }
                changed.insert(service);
            }
            if let Some((service, slice)) = change.new.as_deref().and_then(service).zip(change.new)
            {
                self.slices_of.entry(service.clone()).or_default().insert(change.name.name, slice);
                changed.insert(service);
            }
        }
        changed
    }

    fn take_holdings(&mut self, holdings: &Holdings) {
        if *holdings == self.holdings {
            return;
        }
        let old = std::mem::replace(&mut self.holdings, holdings.clone());
        for pod in old.keys().chain(holdings.keys()).filter(|pod| old.get(pod) != holdings.get(pod))
        {
            let claims = holdings.get(pod).map(Holding::claims).unwrap_or_default();
            self.claim(Owner::Pod(pod.clone()), claims);
        }
    }

    fn take_redirect(&mut self, redirect: Option<Redirect>) {
        if std::mem::replace(&mut self.redirect, redirect) == redirect {
            return;
        }
        let claims = redirect.into_iter().flat_map(|Redirect { address, server }| {
            [Protocol::Udp, Protocol::Tcp].map(|protocol| Claim {
                frontend: Frontend { address: Some(address.into()), protocol, port: 53 },
                rank: Rank::Dns,
                route: Route::to([server.into()]),
            })
        });
        self.claim(Owner::Dns, claims.collect());
    }

    /// Tells the node which of its ports this tenant wants.
    fn share_ports(&mut self) {
        let Tenant { node, name, network, source, .. } = self.tenant;
        let checks = self
            .health
            .ports()
            .map(|(name, port)| ((Protocol::Tcp, port), Owner::Service(name.clone())));
        let claimed =
            self.claims.node_ports(node.address.into()).map(|(port, owner)| (port, owner.clone()));
        let owners: BTreeMap<Port, Owner> = checks.chain(claimed).collect();
        let wanted = owners.keys().copied().collect();
        let Some(lodging) = self.tenant.lodging() else {
            node.ports.give_system(wanted);
            let ledger = node.ports.watch().borrow().clone();
            if ledger.tenants != self.lent {
                self.claims.set(&Owner::Tenancy, tenancy::lent(&ledger));
                self.lent = ledger.tenants;
            }
            return;
        };
        let refused = node.ports.take(name, &lodging.terms(), &wanted);
        let known = network.services.refused_ports.send_replace(refused.clone());
        for (port, fault) in refused.into_iter().filter(|(port, _)| !known.contains_key(port)) {
            let fault = fault.evidence(format!("{} wants it", owners[&port]));
            match &owners[&port] {
                Owner::Pod(pod) => source.announce(pod, Event::fault(&fault)),
                _ => source.announce_node(Event::fault(&fault)),
            }
        }
    }

    fn claim(&mut self, owner: Owner, mut claims: Vec<Claim>) {
        if let Some(lodging) = self.tenant.lodging() {
            let (node, terms) = (self.tenant.node.address.into(), lodging.terms());
            let fault = tenancy::adapt(&mut claims, &owner, node, &terms);
            fault.iter().for_each(|fault| self.tenant.source.announce_node(Event::fault(fault)));
        }
        for conflict in self.claims.set(&owner, claims) {
            self.warn("ServiceAddressConflict", conflict);
        }
    }

    async fn write(&mut self, vpc: &Vpc) -> Result<(), Fault> {
        let mut outcome = self.apply(vpc).await;
        if outcome.is_err() && self.failure.is_none() {
            // Another program may have changed the table. The second attempt writes all of it.
            self.failure = outcome.err();
            outcome = self.apply(vpc).await;
            if let Err(fault) = &outcome {
                self.warn(fault.code.reason(), fault.to_string());
            }
        }
        self.failure = outcome.clone().err();
        outcome
    }

    async fn apply(&mut self, vpc: &Vpc) -> Result<(), Fault> {
        let network = &self.tenant.network;
        let leases = self.lists_pods.then(|| network.leases.borrow().values().copied().collect());
        let old_pods = std::mem::replace(&mut self.pods, leases.unwrap_or_default());
        let is_current = self.proxy.is_some() && self.failure.is_none() && old_pods == self.pods;
        let proxy = match &mut self.proxy {
            Some(proxy) => proxy,
            none => {
                self.claims.touch_all();
                none.insert(match self.lists_pods {
                    true => Proxy::for_listed_pods(vpc.namespace(), &network.tag)?,
                    false => Proxy::new(vpc.namespace(), &network.tag, vpc.pod_range())?,
                })
            }
        };
        let changes = self.claims.take_changes();
        if is_current && changes.is_empty() {
            return Ok(());
        }
        proxy.apply_with(changes, self.pods.clone()).await
    }

    fn warn(&self, reason: &str, message: String) {
        tracing::warn!("{message}");
        self.tenant.source.announce_node(Event::warning(reason, message));
    }
}
