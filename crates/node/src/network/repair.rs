//! Keeps the network whole against other programs, and says what they did.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use berth_fault::Fault;
use berth_network::{Namespace, Vpc};

use super::wishes;
use crate::key::PodKey;
use crate::pod::PodFolder;
use crate::source::Event;
use crate::tenant::Tenant;

const RETRY: Duration = Duration::from_secs(10);

/// iptables-legacy announces no change, and an event is forgotten after an hour.
const FIREWALL_CHECK: Duration = Duration::from_secs(120);

pub async fn serve(tenant: &Tenant) {
    let mut network = tenant.network.watch_vpc();
    loop {
        let current = network.borrow_and_update().clone();
        let Ok(vpc) = current else {
            _ = network.changed().await;
            continue;
        };
        let is_replaced =
            |now: &Result<Arc<Vpc>, Fault>| !now.as_ref().is_ok_and(|now| Arc::ptr_eq(now, &vpc));
        tokio::select! {
            _ = async { network.wait_for(is_replaced).await.map(drop) } => {}
            () = async {
                let Err(fault) = guard(tenant, &vpc).await;
                tenant.source.announce_node(Event::fault(&fault));
                tokio::time::sleep(RETRY).await;
            } => {}
        }
    }
}

async fn guard(tenant: &Tenant, vpc: &Vpc) -> Result<Infallible, Fault> {
    let leases = tenant.network.watch_leases().borrow().clone();
    for pod in leases.keys() {
        if let Ok(namespace) = namespace(tenant, pod) {
            vpc.adopt(&namespace, leases[pod]).await?;
        }
    }
    let mut watchdog = vpc.watchdog().await?;
    loop {
        let repair = watchdog.next().await;
        if repair.rewrite_tables {
            tenant.network.vpc.send_modify(|_| ());
        }
        if !repair.restored.is_empty() {
            limit_again(tenant, vpc).await;
            tenant.source.announce_node(Event::warning("NetworkRepaired", &repair));
        }
        repair.faults.iter().for_each(|fault| tenant.source.announce_node(Event::fault(fault)));
    }
}

fn namespace(tenant: &Tenant, pod: &PodKey) -> Result<Namespace, Fault> {
    let sandbox = PodFolder::of(&tenant.node.folder, pod).namespaces();
    Namespace::open(sandbox.path(berth_runtime::Namespace::Network))
}

/// A link that has been made again has lost its bandwidth limits.
async fn limit_again(tenant: &Tenant, vpc: &Vpc) {
    for (pod, entry) in tenant.node.pods.of(&tenant.name) {
        let limits = wishes::bandwidth(&entry.desired.borrow()).unwrap_or_default();
        let address = tenant.network.address_of(&pod).filter(|_| limits != <_>::default());
        if let Some((address, Ok(namespace))) = address.map(|it| (it, namespace(tenant, &pod))) {
            _ = vpc.limit(&namespace, address, limits).await;
        }
    }
}

/// Names each rule of the host's firewall that is in the way, for as long as it is. Where there
/// is no Node to take an event, the command that applies the pods does that.
pub async fn warn_of_firewall(tenant: &Tenant) {
    let network = &tenant.network;
    let mut known = Vec::new();
    while network.site.is_some() && network.cni.is_none() {
        if tokio::time::timeout(FIREWALL_CHECK, network.peers_changed.notified()).await.is_err() {
            known.clear();
        }
        let Ok(vpc) = network.vpc() else { continue };
        let found = berth_network::obstacles(vpc.namespace(), &network.tag).await;
        let new = found.iter().filter(|fault| !known.contains(*fault));
        new.for_each(|fault| tenant.source.announce_node(Event::fault(fault)));
        known = found;
    }
}
