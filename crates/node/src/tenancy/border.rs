//! Keeps a tenant's border true to its terms, and tells the tenant what the border has refused.

use std::net::Ipv4Addr;
use std::time::Duration;

use berth_fault::Fault;
use berth_network::tenant::{Breach, Refused, exits};
use berth_tenancy::Rule;

use super::Lodging;
use crate::source::Event;
use crate::tenant::Tenant;

/// The kernel sends no word of a refusal.
const PERIOD: Duration = Duration::from_secs(2);

pub async fn open(lodging: &Lodging) -> Result<(), Fault> {
    let terms = lodging.terms();
    let spec = &terms.grant.spec;
    let barred: Vec<_> = terms.barred.iter().copied().chain(spec.ranges()).collect();
    lodging.router.set_exits(&exits(&spec.egress, &barred)).await
}

/// The border must have been [opened](open).
pub async fn serve(tenant: &Tenant, lodging: &Lodging) {
    let (mut terms, mut told) = (lodging.watch_terms(), Vec::new());
    let (mut network, mut failure) = (tenant.network.watch_vpc(), None::<Fault>);
    loop {
        let has_changed = tokio::select! {
            _ = terms.changed() => true,
            // After a repair.
            _ = network.changed() => true,
            () = tokio::time::sleep(PERIOD) => false,
        };
        let round = async {
            let refusals = lodging.router.refusals().await;
            for refused in refusals.iter().flatten().filter(|it| !told.contains(*it)) {
                tell(tenant, *refused);
            }
            // The notes are in the border's table, so they tell whether it is still there.
            let is_due = has_changed || failure.is_some() || refusals.is_err();
            told = refusals.unwrap_or_default();
            match is_due {
                true => open(lodging).await,
                false => lodging.router.mend().await,
            }
        };
        let fault = round.await.err();
        if let Some(fault) = fault.as_ref().filter(|_| fault != failure) {
            tracing::warn!("{}: {fault}", tenant.name);
            tenant.source.announce_node(Event::fault(fault));
        }
        failure = fault;
    }
}

fn tell(tenant: &Tenant, Refused { breach, sender, address }: Refused) {
    let is_nodes = |sender: Ipv4Addr| {
        sender.is_link_local()
            || sender == tenant.node.address
            || tenant.network.vpc().is_ok_and(|vpc| vpc.gateway() == sender)
    };
    let what = match breach {
        Breach::ForgedSource => format!("a packet of {sender} that claims to be from {address}"),
        _ if is_nodes(sender) => {
            format!("the node to dial {address} for a probe, a hook or the API server")
        }
        _ => format!("a packet from {sender} to {address}"),
    };
    let rule = match breach {
        Breach::ForgedSource => Rule::ForgedSource,
        Breach::LinkLocal => Rule::LinkLocal,
        Breach::NodeServices => Rule::NodeServices,
        Breach::Outside => Rule::OutsideVpc,
    };
    let (event, leases) = (Event::fault(&rule.forbids(what)), tenant.network.watch_leases());
    match leases.borrow().iter().find(|(_, address)| **address == sender) {
        Some((pod, _)) => tenant.source.announce(pod, event),
        None => tenant.source.announce_node(event),
    }
}
