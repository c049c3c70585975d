//! Gives LoadBalancer Services the nodes' own addresses, which the nodes then translate like any
//! other address of a Service.

mod ledger;
mod plan;

use std::collections::BTreeSet;

use berth_daemon::{Mirror, Name, Slices, Warnings};
use berth_fault::Fault;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client};

use self::ledger::Ledger;
pub use self::plan::published;
use self::plan::{Host, Subject};
use crate::{RETRY, publish};

struct Balancer {
    client: Client,
    nodes: Mirror<Host>,
    services: Mirror<Subject>,
    /// The Services whose addresses follow their endpoints.
    local: BTreeSet<Name>,
    /// Watched only while there are such Services.
    slices: Option<Slices>,
    ledger: Ledger,
    warnings: Warnings,
    /// The Services whose status may be wrong.
    stale: BTreeSet<Name>,
}

/// Never returns.
pub async fn run(client: Client) {
    let mut balancer = Balancer {
        nodes: Mirror::all(Api::all(client.clone()), Host::of),
        services: Mirror::all(Api::all(client.clone()), Subject::of),
        local: BTreeSet::new(),
        slices: None,
        ledger: Ledger::default(),
        warnings: Warnings::new(client.clone(), "berth/load-balancer"),
        stale: BTreeSet::new(),
        client,
    };
    balancer.nodes.listed().await;
    balancer.nodes_changed();
    loop {
        balancer.observe().await;
        balancer.act().await;
    }
}

impl Balancer {
    async fn observe(&mut self) {
        let slices = OptionFuture::from(self.slices.as_mut().map(Slices::changed));
        tokio::select! {
            _ = self.nodes.changed() => self.nodes_changed(),
            changed = self.services.changed() => {
                self.services_changed(changed.into_iter().map(|(name, _)| name).collect());
            }
            Some(services) = slices => {
                self.stale.extend(services.into_iter().filter(|name| self.local.contains(name)));
            }
            () = tokio::time::sleep(RETRY), if !self.stale.is_empty() => {}
        }
        if self.local.is_empty() {
            self.slices = None;
        } else if self.slices.is_none() {
            self.slices = Some(Slices::listed(self.client.clone()).await);
        }
    }

    fn nodes_changed(&mut self) {
        self.ledger.reserve(self.nodes.objects().values().filter_map(Host::kubelet_port).collect());
        self.stale.extend(self.services.objects().keys().cloned());
    }

    fn services_changed(&mut self, names: Vec<Name>) {
        let mut claims = Vec::new();
        for name in names {
            let service = self.services.objects().get(&name);
            match service.is_some_and(|service| service.is_local) {
                true => self.local.insert(name.clone()),
                false => self.local.remove(&name),
            };
            claims.push((name, service.and_then(Subject::claim)));
        }
        self.stale.extend(self.ledger.update(claims));
    }

    async fn act(&mut self) {
        // A port is given up before it is given to another.
        let (served, refused): (Vec<_>, Vec<_>) = (std::mem::take(&mut self.stale).into_iter())
            .partition(|name| self.ledger.obstacle(name).is_none());
        for name in refused.into_iter().chain(served) {
            if let Err(fault) = self.reconcile(&name).await {
                tracing::warn!("{fault}");
                self.stale.insert(name);
            }
        }
    }

    /// The API server itself clears the status of a Service that is no longer a LoadBalancer.
    async fn reconcile(&mut self, name: &Name) -> Result<(), Fault> {
        let Some(service) = self.services.objects().get(name) else {
            self.warnings.clear(name);
            return Ok(());
        };
        let refusal = service.refusal().or_else(|| self.ledger.obstacle(name));
        let slices = self.slices.as_ref().map(|slices| slices.of(name)).unwrap_or_default();
        let addresses = match refusal {
            Some(_) => Vec::new(),
            None => service.addresses(self.nodes.objects(), &slices),
        };
        self.warnings.set(name, &service.reference, Vec::from_iter(refusal));
        if service.is_balanced && service.published != addresses {
            publish::<Service>(&self.client, &service.reference, &addresses).await?;
        }
        Ok(())
    }
}
