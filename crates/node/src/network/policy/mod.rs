//! NetworkPolicy on this node: a task that feeds the planner and hands its rulesets to the kernel.

mod directory;
mod filters;
mod groups;
mod inputs;
mod planner;
mod spec;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_network::policy::{Enforcer, Ruleset};

use self::inputs::{Inputs, awaited};
pub(super) use self::spec::Spec;
use super::barrier::Barrier;
use crate::pod::PodContext;
use crate::source::Event;
use crate::tenant::Tenant;

/// How long a pod waits for the source before its status says so.
const PATIENCE: Duration = Duration::from_secs(10);

const RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Policy {
    barrier: Barrier,
    /// The addresses of the pods at the barrier.
    arrivals: Mutex<BTreeSet<Ipv4Addr>>,
}

impl Policy {
    /// Called before a pod gets its link. Returns once every policy that the node has heard of is
    /// in force for it, and its neighbours' rules know it.
    pub async fn admit(&self, pod: &PodContext) -> Result<(), Fault> {
        let Some(address) = pod.address else { return Ok(()) };
        loop {
            self.arrivals().insert(address);
            if let Ok(outcome) = tokio::time::timeout(PATIENCE, self.barrier.pass()).await {
                return outcome;
            }
            if let Some(kind) = awaited(&pod.tenant) {
                let summary = "cannot tell which network policies apply to the pod";
                return Err(Fault::new(Code::ApiUnreachable, summary)
                    .evidence(format!("the API server has not listed the {kind}"))
                    .fix("check that this node can reach the API server"));
            }
        }
    }

    fn arrivals(&self) -> MutexGuard<'_, BTreeSet<Ipv4Addr>> {
        self.arrivals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn serve(tenant: &Tenant) {
    let policy = &tenant.network.policy;
    let mut inputs = Inputs::new(tenant);
    let mut vpc = tenant.network.watch_vpc();
    let mut enforcer = None;
    let mut failure = None;
    loop {
        // Nothing may be awaited between reading the inputs and beginning the round.
        if let Some(ruleset) = inputs.plan() {
            let (round, arrivals) =
                (policy.barrier.begin(), std::mem::take(&mut *policy.arrivals()));
            let outcome = enforce(tenant, &mut enforcer, ruleset, arrivals).await;
            round.finish(&outcome);
            // That the node has no network is reported elsewhere, and trying again cannot help.
            let fault = outcome.err().filter(|_| enforcer.is_some());
            if let Some(fault) = fault.as_ref().filter(|_| failure.is_none()) {
                tracing::warn!("{fault}");
                tenant.source.announce_node(Event::fault(fault));
            }
            failure = fault;
        }
        tokio::select! {
            biased;
            _ = vpc.changed() => enforcer = None,
            () = policy.barrier.requested() => {}
            () = inputs.changed() => {}
            () = tokio::time::sleep(RETRY), if failure.is_some() => {}
        }
    }
}

async fn enforce(
    tenant: &Tenant,
    enforcer: &mut Option<Enforcer>,
    ruleset: Ruleset,
    arrivals: BTreeSet<Ipv4Addr>,
) -> Result<(), Fault> {
    let network = &tenant.network;
    let enforcer = match enforcer {
        Some(enforcer) => enforcer,
        None => enforcer.insert(Enforcer::new(network.vpc()?.namespace(), &network.tag)?),
    };
    enforcer.enforce(ruleset).await?;
    for address in arrivals {
        enforcer.forget(address).await?;
    }
    Ok(())
}
