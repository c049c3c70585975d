//! Words whether the node can start pods as its `Ready` and `NetworkUnavailable` conditions.
//!
//! Either one keeps the scheduler away, but only a node that is not Ready has its pods evicted. So
//! the node stays Ready for as long as it has pods that the fault does not touch.

use berth_fault::{Code, Fault};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::NodeCondition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::ailments::Subject;
use crate::pod::{Observed, Sandbox};
use crate::tenant::Tenant;

const READY: &str = "Ready";
const UNAVAILABLE: &str = "NetworkUnavailable";

pub enum Fitness {
    Fit,
    /// It starts no pod, and some that it has still work.
    Closed(Fault),
    Unfit(Fault),
}

impl Fitness {
    pub fn of(tenant: &Tenant) -> Self {
        let network = || Some((Subject::Network, tenant.network.vpc().err()?));
        // A tenant's VPC needs none of the plugins of `system`.
        let ailment = tenant
            .node
            .ailments
            .first()
            .filter(|(subject, _)| *subject != Subject::Network || tenant.name.is_system());
        let Some((subject, fault)) = ailment.or_else(network) else {
            return Self::Fit;
        };
        let works = |pod: &Observed| {
            let is_spared = match subject {
                Subject::Shutdown => false,
                Subject::Host => pod.containers.values().any(|each| each.running().is_some()),
                // An address that is now another's is of no use, and an eviction ends that.
                Subject::Network if fault.code == Code::AddressRangeCollides => false,
                Subject::Network => pod.address.is_some(),
            };
            is_spared && pod.sandbox == Sandbox::Ready && pod.key.tenant == tenant.name
        };
        let pods = &tenant.node.pods;
        let any_works = pods.all().iter().any(|pod| works(&pod.observed.borrow()))
            || pods.recovered().values().any(works);
        if any_works { Self::Closed(fault) } else { Self::Unfit(fault) }
    }

    pub fn is_fit(&self) -> bool {
        matches!(self, Self::Fit)
    }

    /// `shown` are the conditions that the Node has now.
    pub fn conditions(&self, shown: &[NodeCondition]) -> Vec<NodeCondition> {
        let because = |kind, holds, fault: &Fault| {
            condition(shown, kind, holds, fault.code.reason(), &fault.to_string())
        };
        let ready = match self {
            Self::Unfit(fault) => because(READY, false, fault),
            _ => condition(shown, READY, true, "KubeletReady", "berth is posting ready status"),
        };
        // Network plugins write this condition too, and what they say is theirs to take back.
        let is_ours = |old: &NodeCondition| {
            let is_code = Code::ALL.iter().any(|code| old.reason.as_deref() == Some(code.reason()));
            old.type_ == UNAVAILABLE && old.status == "True" && is_code
        };
        let was_closed = shown.iter().any(is_ours);
        let unavailable = match self {
            Self::Closed(fault) => Some(because(UNAVAILABLE, true, fault)),
            Self::Unfit(fault) => was_closed.then(|| because(UNAVAILABLE, true, fault)),
            Self::Fit => was_closed
                .then(|| condition(shown, UNAVAILABLE, false, "Repaired", "berth starts pods")),
        };
        unavailable.into_iter().chain([ready]).collect()
    }
}

/// A condition as of now, which keeps the time of its last transition from those `shown`.
pub fn condition(
    shown: &[NodeCondition],
    kind: &str,
    holds: bool,
    reason: &str,
    message: &str,
) -> NodeCondition {
    let (now, status) = (Time(Timestamp::now()), if holds { "True" } else { "False" });
    let unchanged = shown.iter().find(|old| old.type_ == kind && old.status == status);
    NodeCondition {
        type_: kind.into(),
        status: status.into(),
        reason: Some(reason.into()),
        message: Some(message.into()),
        last_heartbeat_time: Some(now.clone()),
        last_transition_time: unchanged
            .and_then(|old| old.last_transition_time.clone())
            .or(Some(now)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(fitness: Fitness, unavailable_for: Option<&str>, expected: &str) {
        let shown = unavailable_for.map(|reason| condition(&[], UNAVAILABLE, true, reason, ""));
        let words = fitness.conditions(shown.as_slice()).into_iter().map(|each| {
            format!("{}={} {}", each.type_, each.status, each.reason.unwrap_or_default())
        });
        assert_eq!(words.collect::<Vec<_>>().join(", "), expected);
    }

    #[test]
    fn only_its_own_network_condition_is_taken_back() {
        let fault = || Fault::new(Code::CgroupUnusable, "broken");
        check(Fitness::Fit, None, "Ready=True KubeletReady");
        check(Fitness::Unfit(fault()), None, "Ready=False CgroupUnusable");
        check(
            Fitness::Closed(fault()),
            None,
            "NetworkUnavailable=True CgroupUnusable, Ready=True KubeletReady",
        );
        check(
            Fitness::Fit,
            Some("CgroupUnusable"),
            "NetworkUnavailable=False Repaired, Ready=True KubeletReady",
        );
        check(Fitness::Fit, Some("CalicoIsDown"), "Ready=True KubeletReady");
    }
}
