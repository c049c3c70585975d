//! Services and host ports on this node.

mod claims;
mod frontends;
mod health;
mod host_ports;
mod listeners;
mod ports;
mod task;
mod tenancy;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use berth_fault::{Code, Fault};
use tokio::sync::watch;

pub(super) use self::frontends::protocol;
pub use self::host_ports::HostPort;
use self::host_ports::{Holding, Holdings};
use self::ports::Port;
pub use self::ports::Ports;
pub use self::task::serve;
use super::barrier::Barrier;
use crate::key::PodKey;
use crate::pod::{Observed, PodContext, Sandbox};
use crate::view::{Listing, View};

/// How long after a failure the kernel is asked again.
const RETRY: Duration = Duration::from_secs(1);

/// How long a pod waits for the Services before it says so.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Services {
    barrier: Barrier,
    holdings: watch::Sender<Holdings>,
    /// The node's ports that the tenant wants and cannot have.
    refused_ports: watch::Sender<BTreeMap<Port, Fault>>,
}

impl Services {
    /// Takes over the host ports of a pod that an earlier daemon left.
    pub fn adopt(&self, pod: &Observed) {
        if pod.sandbox == Sandbox::Ready {
            _ = self.hold(&pod.key, pod.host_ports.clone(), pod.address);
        }
    }

    /// For an adopted pod whose ports a plugin forwards. They stay taken.
    pub fn leave_to_plugin(&self, pod: &PodKey) {
        self.holdings
            .send_modify(|all| all.get_mut(pod).into_iter().for_each(|own| own.address = None));
    }

    /// Called before a pod gets its link. Takes its host ports, and waits until the kernel has
    /// them and every Service that the node has seen.
    pub async fn admit(&self, pod: &PodContext) -> Result<(), Fault> {
        let ports = HostPort::all_of(&pod.desired);
        // A pod on the host's network takes nothing from a listener: its own bind fails.
        if !ports.is_empty() && !pod.desired.host_network() {
            let wanted = Holding { ports: ports.clone(), address: pod.address };
            wanted.check(&pod.key, &self.holdings.borrow())?;
            // Another tenant's pod is checked as it takes the port, and is not told who has it.
            if pod.tenant.name.is_system() {
                crate::blocking(move || HostPort::check_listeners(&wanted.ports)).await?;
            }
        }
        self.hold(&pod.key, ports.clone(), pod.address)?;
        // These may be what brings the API server or the network up.
        let is_early = pod.desired.is_static() || pod.desired.host_network();
        if is_early && !is_listed(pod.tenant.source.view()) {
            return Ok(());
        }
        let passed = tokio::time::timeout(PATIENCE, self.barrier.pass()).await;
        let passed = passed.unwrap_or_else(|_| {
            Err(Fault::new(Code::ApiUnreachable, "the node has not yet applied the Services")
                .evidence("the pod would find their addresses closed")
                .fix("check that the node can list Services and EndpointSlices"))
        });
        let refused = self.refused_ports.borrow();
        let mut wanted = ports.iter().filter_map(HostPort::frontend);
        match wanted.find_map(|wanted| refused.get(&(wanted.protocol, wanted.port))) {
            Some(fault) => Err(fault.clone()),
            None if pod.desired.host_network() => Ok(()),
            None => passed,
        }
    }

    /// Called once a pod has its link.
    pub async fn attached(&self, pod: &PodContext, address: Ipv4Addr) -> Result<(), Fault> {
        if let Some(cni) = &pod.tenant.network.cni {
            // Only now is the address known, which the table needs for its host ports and hairpins.
            let address = Some(address).filter(|_| !cni.forwards_ports_of(&pod.key));
            return self.admit(&PodContext { address, ..pod.clone() }).await;
        }
        if pod.tenant.name.is_system()
            && HostPort::all_of(&pod.desired).iter().any(HostPort::is_on_loopback)
        {
            pod.tenant.network.vpc()?.route_loopback(address).await?;
        }
        Ok(())
    }

    /// Called once a pod is cut off, and before its address is free. Can be repeated.
    ///
    /// It need not wait for the kernel: the next pod to have that address does, in `admit`.
    pub fn release(&self, pod: &PodContext) {
        self.holdings.send_if_modified(|holdings| holdings.remove(&pod.key).is_some());
    }

    fn hold(
        &self,
        pod: &PodKey,
        ports: Vec<HostPort>,
        address: Option<Ipv4Addr>,
    ) -> Result<(), Fault> {
        if !ports.is_empty() {
            let holding = Holding { ports, address };
            holding.check(pod, &self.holdings.borrow())?;
            self.holdings.send_modify(|holdings| _ = holdings.insert(pod.clone(), holding));
        }
        Ok(())
    }
}

fn is_listed(view: &View) -> bool {
    view.services.listing() != Listing::Pending && view.slices.listing() != Listing::Pending
}
