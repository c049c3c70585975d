//! How a node's CPU, memory, storage and pod slots are divided between its tenants.

use std::io;

use berth_tenancy::Quota;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::host::{self, Capacity};
use crate::pod::Desired;
use crate::resources::{self, Allowance, Qos};
use crate::tenant::Tenant;

/// An amount of each, in the unit of [`resources::amount`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share(pub [i64; 4]);

impl Share {
    const RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pods"];

    pub(crate) fn of(pod: &Desired) -> Self {
        let request = |name| if name == "pods" { 1 } else { resources::pod_request(pod, name) };
        Self(Self::RESOURCES.map(request))
    }

    pub(crate) fn whole(capacity: Capacity) -> Self {
        Self(Self::RESOURCES.map(|name| capacity.of(name).unwrap_or(0)))
    }

    /// All that `tenant` may request, with what it has: what the others have left, up to its quota.
    pub(crate) fn open_to(tenant: &Tenant) -> Self {
        let Self(mut room) = Self::whole(tenant.node.capacity.allocatable());
        for Self(taken) in tenant.node.pods.shares_of_others(&tenant.name) {
            room.iter_mut().zip(taken).for_each(|(left, taken)| *left = (*left - taken).max(0));
        }
        let quota = quota(tenant);
        for (name, left) in Self::RESOURCES.into_iter().zip(&mut room) {
            *left = quota.of(name).map_or(*left, |most| most.min(*left));
        }
        Self(room)
    }

    pub fn amounts(self) -> impl Iterator<Item = (&'static str, i64)> {
        Self::RESOURCES.into_iter().zip(self.0)
    }

    /// As a Node's status has them.
    pub fn quantities(self) -> impl Iterator<Item = (&'static str, String)> {
        self.amounts().map(|(name, amount)| match name {
            "cpu" if amount % 1000 == 0 => (name, (amount / 1000).to_string()),
            "cpu" => (name, format!("{amount}m")),
            "pods" => (name, amount.to_string()),
            _ => (name, format!("{}Ki", amount / 1024)),
        })
    }
}

fn quota(tenant: &Tenant) -> Quota {
    tenant.lodging().map(|lodging| lodging.terms().grant.spec.quota.clone()).unwrap_or_default()
}

/// Weighs the Burstable class by what its pods request, as the kubelet does, and a tenant by what
/// all of its pods do.
pub fn weigh(tenant: &Tenant) -> io::Result<()> {
    let (pods, cgroup) = (tenant.node.pods.occupants(&tenant.name, None), tenant.cgroup());
    let request = |class: Option<Qos>| {
        let pods = pods.iter().filter(|pod| class.is_none_or(|class| Qos::of(pod) == class));
        pods.fold(0_i64, |sum, pod| sum.saturating_add(resources::pod_request(pod, "cpu")))
    };
    Qos::Burstable.weigh(&cgroup, request(Some(Qos::Burstable)))?;
    match tenant.lodging() {
        Some(_) => {
            cgroup.limit(&Allowance { cpu_request: request(None), ..<_>::default() }.to_oci())
        }
        None => Ok(()),
    }
}

/// Has the kernel hold a tenant to its quota, since a pod can use more than it requests.
pub fn enforce_quota(tenant: &Tenant) -> io::Result<()> {
    let quota = quota(tenant);
    let limits = [
        // So that no one tenant can leave the others without processes.
        json!({"pids": {"limit": host::share_of_process_ids(4)}}),
        json!({"memory": {"limit": quota.of("memory").unwrap_or(-1)}}),
        json!({"cpu": {"period": 100_000, "quota": quota.of("cpu").map_or(-1, |millis| millis.min(1 << 36) * 100)}}),
    ];
    let outcomes = limits.map(|limit| tenant.cgroup().limit(&serde_json::from_value(limit)?));
    outcomes.into_iter().collect()
}
