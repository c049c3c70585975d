//! Which tenant has each of the node's own ports.
//!
//! `system` has any that it wants. Among the others, one that has a port keeps it, even across a
//! restart, so that no tenant can come by another's clients.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use berth_fault::Fault;
use berth_network::services::{Frontend, Protocol};
use berth_state::{Durability, Record};
use berth_tenancy::{Rule, TenantId};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::listeners;
use crate::key::TenantName;
use crate::node::NodeFolder;
use crate::tenancy::Terms;

/// It has no listener that a bind would find while no tunnel is up.
const VXLAN: Port = (Protocol::Udp, 4789);

pub type Port = (Protocol, u16);

pub struct Ports {
    ledger: watch::Sender<Ledger>,
    record: PathBuf,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    #[serde(skip)]
    system: BTreeSet<Port>,
    pub tenants: BTreeMap<TenantName, (TenantId, BTreeSet<Port>)>,
}

impl Record for Ledger {
    const VERSION: u32 = 1;
    // A sync would hold every tenant's Services up. It still outlasts all but a power cut.
    const DURABILITY: Durability = Durability::Volatile;
}

impl Ports {
    pub fn recall(folder: &NodeFolder) -> Self {
        let record = folder.path().join("ports.json");
        let ledger = Ledger::load(&record).ok().flatten().map(|stored| stored.value);
        Self { ledger: watch::Sender::new(ledger.unwrap_or_default()), record }
    }

    pub fn watch(&self) -> watch::Receiver<Ledger> {
        self.ledger.subscribe()
    }

    pub fn give_system(&self, wanted: BTreeSet<Port>) {
        self.edit(|ledger| {
            ledger
                .tenants
                .values_mut()
                .for_each(|(_, held)| held.retain(|port| !wanted.contains(port)));
            ledger.system = wanted;
        });
    }

    /// Gives `tenant` all that it may have of `wanted`, and nothing else. Says why not the rest.
    pub fn take(
        &self,
        tenant: &TenantName,
        terms: &Terms,
        wanted: &BTreeSet<Port>,
    ) -> BTreeMap<Port, Fault> {
        let held = self.ledger.borrow().tenants.get(tenant).cloned().map(|(_, held)| held);
        let is_new = |port: &Port| held.as_ref().is_none_or(|held| !held.contains(port));
        let mut refused = BTreeMap::new();
        for port in wanted {
            let why = ungranted(terms, *port).or_else(|| {
                (is_new(port) && is_the_hosts(*port)).then(|| "the node itself uses it".into())
            });
            refused.extend(why.map(|why| (*port, why)));
        }
        self.edit(|ledger| {
            ledger.tenants.remove(tenant);
            let is_taken = |port: &&Port| {
                ledger.system.contains(port)
                    || ledger.tenants.values().any(|(_, held)| held.contains(port))
            };
            refused.extend(
                wanted.iter().filter(is_taken).map(|&port| (port, "another tenant has it".into())),
            );
            let held: BTreeSet<_> =
                wanted.iter().filter(|port| !refused.contains_key(port)).copied().collect();
            if !held.is_empty() {
                ledger.tenants.insert(tenant.clone(), (terms.grant.id, held));
            }
        });
        let explain = |((protocol, number), why): (Port, String)| {
            let fault =
                Rule::NodePorts.forbids(format!("the port {number}/{protocol} of this node"));
            ((protocol, number), Fault { evidence: vec![why], ..fault })
        };
        refused.into_iter().map(explain).collect()
    }

    pub fn release(&self, tenant: &TenantName) {
        self.edit(|ledger| _ = ledger.tenants.remove(tenant));
    }

    /// The record is written under the lock, so that no write overtakes another.
    fn edit(&self, change: impl FnOnce(&mut Ledger)) {
        self.ledger.send_if_modified(|ledger| {
            let old = ledger.clone();
            change(ledger);
            if old.tenants != ledger.tenants
                && let Err(error) = ledger.save(&self.record)
            {
                tracing::warn!("{}", berth_fault::chain(&error));
            }
            old != *ledger
        });
    }
}

fn ungranted(terms: &Terms, (_, number): Port) -> Option<String> {
    let granted = terms.grant.spec.granted_ports();
    let shown = || Vec::from_iter(granted.iter().map(ToString::to_string)).join(", ");
    (!granted.iter().any(|range| range.contains(number)))
        .then(|| format!("the tenant is granted {}", shown()))
}

fn is_the_hosts(port @ (protocol, number): Port) -> bool {
    port == VXLAN
        || TenantId::reserves(number)
        || listeners::is_bound(Frontend { address: None, protocol, port: number })
}
