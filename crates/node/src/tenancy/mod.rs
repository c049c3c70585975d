//! The tenants that a node serves beside `system`.
//!
//! All that the node believes about them comes from `system`, as a `roster`. Each has a `lodging`:
//! a thread, a router and a folder. The `rules` hold its pods, and the `border` its packets.

pub mod border;
mod lodging;
mod roster;
pub mod rules;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_fault::Fault;
use berth_network::Namespace;
use berth_network::tenant::Gate;
use berth_tenancy::{Charter, GUESTS_ANNOTATION};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::sync::Notify;

use self::lodging::Lodger;
pub use self::lodging::{Lodging, Premises, folder};
use self::roster::Roster;
pub use self::roster::Terms;
use crate::key::TenantName;
use crate::source::{DataKey, DataKind, Event};
use crate::tenant::Tenant;

const RETRY: Duration = Duration::from_secs(1);

/// Serves whichever tenants `system` names, for ever. `server` is the address of its API server.
pub async fn serve(system: &Tenant, server: Option<Ipv4Addr>) {
    let (node, view) = (&system.node, system.source.view());
    let (namespace, name) = (berth_tenancy::NAMESPACE.into(), Charter::secret(&node.name));
    let mut charter = system.source.follow(&DataKey { kind: DataKind::Secret, namespace, name });
    let (nodes, ranges) = (view.nodes.follow(), view.service_ranges.follow());
    let mut network = system.network.watch_vpc();
    let mut landlord = Landlord {
        system,
        lodgers: BTreeMap::new(),
        gate: None,
        departure: Arc::default(),
        resting: BTreeMap::new(),
    };
    // Until `system` answers, what it said last stands.
    let (mut roster, mut told) = (Roster::recall(&node.folder), None);
    let keep = async {
        loop {
            drop((nodes.take(), ranges.take()));
            let read = Roster::read(system, &charter.borrow_and_update(), server);
            if let Some(new) = read.filter(|new| roster.as_ref() != Some(new)) {
                roster.insert(new).remember(&node.folder);
            }
            let fault = match &roster {
                Some(roster) => landlord.follow(roster).await.err(),
                None => None,
            };
            if let Some(fault) = fault.as_ref().filter(|_| fault != told) {
                told = Some(fault.clone());
                tracing::warn!("{fault}");
                system.source.announce_node(Event::fault(fault));
            }

            tokio::select! {
                Ok(()) = charter.changed() => {}
                () = nodes.changed() => {}
                () = ranges.changed() => {}
                // After a repair.
                _ = network.changed() => landlord.gate = None,
                () = landlord.departure.notified() => {}
                () = tokio::time::sleep(RETRY), if fault.is_some() => {}
            }
        }
    };
    tokio::join!(keep, publish_guests(system));
}

struct Landlord<'a> {
    system: &'a Tenant,
    lodgers: BTreeMap<TenantName, Lodger>,
    /// As it was last written.
    gate: Option<Gate>,
    /// A lodger's thread has ended by itself.
    departure: Arc<Notify>,
    /// Each tenant that has just failed, and when it is to be tried again.
    resting: BTreeMap<TenantName, (Instant, Fault)>,
}

impl Landlord<'_> {
    /// Carries on past one tenant's failure, and reports the first.
    async fn follow(&mut self, roster: &Roster) -> Result<(), Fault> {
        let node = &self.system.node;
        self.resting.retain(|_, (until, _)| *until > Instant::now());
        let rest = |name: TenantName, fault: Fault| {
            let summary = format!("for the tenant {name}: {}", fault.summary);
            (name, (Instant::now() + RETRY, Fault { summary, ..fault }))
        };
        for (name, lodger) in std::mem::take(&mut self.lodgers) {
            match roster.terms(&name).filter(|terms| lodger.can_take(terms)) {
                Some(terms) => self.lodgers.entry(name).or_insert(lodger).take(terms),
                None => {
                    self.resting.extend(lodger.stop().await.err().map(|fault| rest(name, fault)))
                }
            }
        }
        for premises in Premises::all(node) {
            if !self.lodgers.contains_key(&premises.tenant) {
                let fault = premises.settle(self.system, roster).await.err();
                self.resting.extend(fault.map(|fault| rest(premises.tenant, fault)));
            }
        }

        let gate = roster.gate(node.address);
        if self.gate.as_ref() != Some(&gate) {
            gate.write(&Namespace::current()?, &node.folder.tag()).await?;
            self.gate = Some(gate);
        }
        for (name, terms) in roster.granted() {
            if !self.lodgers.contains_key(&name) && !self.resting.contains_key(&name) {
                match Lodger::start(self.system, &name, terms, self.departure.clone()).await {
                    Ok(lodger) => _ = self.lodgers.insert(name, lodger),
                    Err(fault) => self.resting.extend([rest(name, fault)]),
                }
            }
        }
        let present = Premises::all(node).into_iter().map(|it| it.tenant.as_str().to_owned());
        let present = Vec::from_iter(present).join(",");
        node.guests.send_if_modified(|old| old.replace(present) != *old);
        self.resting.values().next().map_or(Ok(()), |(_, fault)| Err(fault.clone()))
    }
}

/// A tenant's deletion waits until no Node names it.
async fn publish_guests(system: &Tenant) {
    let Some(client) = system.source.client() else { return };
    let (nodes, params) = (kube::Api::<Node>::all(client), PatchParams::default());
    let mut guests = system.node.guests.subscribe();
    guests.mark_changed();
    while guests.changed().await.is_ok() {
        let Some(list) = guests.borrow_and_update().clone() else { continue };
        let list = Some(list).filter(|list| !list.is_empty());
        let patch = Patch::Merge(json!({"metadata": {"annotations": {GUESTS_ANNOTATION: list}}}));
        if berth_daemon::patiently(nodes.patch(&system.node.name, &params, &patch)).await.is_err() {
            tokio::time::sleep(RETRY).await;
            guests.mark_changed();
        }
    }
}
