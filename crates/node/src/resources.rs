//! Requests and limits: a pod's totals, its QoS class, and what they mean for cgroups.

use std::collections::BTreeMap;
use std::io;

use berth_runtime::Cgroup;
use k8s_openapi::api::core::v1::ResourceRequirements;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use oci_spec::runtime::{LinuxCpu, LinuxMemory, LinuxResources};
use serde::{Deserialize, Serialize};

use crate::key::{PodKey, TenantName};
use crate::pod::{Desired, Role};

const CPU_PERIOD: i64 = 100_000;

/// A quantity in the unit that its resource is counted in: thousandths for CPU, else whole ones.
pub fn amount(resource: &str, quantity: &Quantity) -> i64 {
    let amount = berth_manifest::quantity::parse(&quantity.0);
    amount.map_or(0, |amount| if resource == "cpu" { amount.millis() } else { amount.units() })
}

/// Whether someone other than Kubernetes has named the resource.
pub fn is_extended(resource: &str) -> bool {
    resource.contains('/') && !resource.contains("kubernetes.io/")
}

fn lookup(list: Option<&BTreeMap<String, Quantity>>, resource: &str) -> Option<i64> {
    list?.get(resource).map(|quantity| amount(resource, quantity)).filter(|&amount| amount > 0)
}

pub fn request(requirements: Option<&ResourceRequirements>, resource: &str) -> Option<i64> {
    lookup(requirements?.requests.as_ref(), resource)
}

pub fn limit(requirements: Option<&ResourceRequirements>, resource: &str) -> Option<i64> {
    lookup(requirements?.limits.as_ref(), resource)
}

/// The most of `resource` that the pod requests at any one time.
pub fn pod_request(pod: &Desired, resource: &str) -> i64 {
    let own = request(pod.spec().resources.as_ref(), resource);
    let total = own.or_else(|| peak(pod, |each| request(each, resource).or(Some(0))));
    total.unwrap_or(0).saturating_add(overhead(pod, resource))
}

/// `None` if any container may use `resource` without limit.
pub fn pod_limit(pod: &Desired, resource: &str) -> Option<i64> {
    let own = limit(pod.spec().resources.as_ref(), resource);
    let total = own.or_else(|| peak(pod, |each| limit(each, resource)))?;
    // A VM of `berth run`, or one of Virtlet's, has no RuntimeClass to make room for QEMU.
    let qemu =
        if pod.is_vm() && resource == "memory" { berth_vm::OVERHEAD + total / 256 } else { 0 };
    Some(total.saturating_add(overhead(pod, resource).max(qemu)))
}

fn overhead(pod: &Desired, resource: &str) -> i64 {
    lookup(pod.spec().overhead.as_ref(), resource).unwrap_or(0)
}

/// Init containers run one at a time, each beside the sidecars that come before it.
fn peak(
    pod: &Desired,
    amount: impl Fn(Option<&ResourceRequirements>) -> Option<i64>,
) -> Option<i64> {
    let (mut lasting, mut peak) = (0_i64, 0);
    for member in pod.members.iter().filter(|member| member.role != Role::Ephemeral) {
        let with_it = lasting.saturating_add(amount(member.spec.resources.as_ref())?);
        peak = peak.max(with_it);
        if member.role != Role::Init {
            lasting = with_it;
        }
    }
    Some(peak)
}

/// The cgroup of all of a tenant's pods. That of `system` holds the others'.
pub fn pods_cgroup(node: &Cgroup, tenant: &TenantName) -> Cgroup {
    match tenant.is_system() {
        true => node.child("pods"),
        false => node.child(&format!("pods/tenant-{tenant}")),
    }
}

/// What a cgroup is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub cpu_request: i64,
    pub cpu_limit: Option<i64>,
    pub memory_limit: Option<i64>,
}

impl Allowance {
    pub fn of_container(requirements: Option<&ResourceRequirements>) -> Self {
        Self {
            cpu_request: request(requirements, "cpu").unwrap_or(0),
            cpu_limit: limit(requirements, "cpu"),
            memory_limit: limit(requirements, "memory"),
        }
    }

    pub fn of_pod(pod: &Desired) -> Self {
        Self {
            cpu_request: pod_request(pod, "cpu"),
            cpu_limit: pod_limit(pod, "cpu"),
            memory_limit: pod_limit(pod, "memory"),
        }
    }

    /// Enough for both. A limit that only `other` has is left off, since it may not hold yet.
    pub fn covering(self, other: Self) -> Self {
        let higher = |a: Option<i64>, b: Option<i64>| Some(a?.max(b?));
        Self {
            cpu_request: self.cpu_request.max(other.cpu_request),
            cpu_limit: higher(self.cpu_limit, other.cpu_limit),
            memory_limit: higher(self.memory_limit, other.memory_limit),
        }
    }

    pub fn to_oci(self) -> LinuxResources {
        let mut cpu = LinuxCpu::default();
        cpu.set_shares(Some(
            (self.cpu_request.saturating_mul(1024) / 1000).clamp(2, 262_144).cast_unsigned(),
        ));
        if let Some(millis) = self.cpu_limit {
            // The kernel takes no quota under a millisecond, nor one past 2^44 microseconds.
            cpu.set_quota(Some((millis.saturating_mul(CPU_PERIOD) / 1000).clamp(1000, 1 << 43)));
            cpu.set_period(Some(CPU_PERIOD.cast_unsigned()));
        }
        let memory = self
            .memory_limit
            .map(|bytes| *LinuxMemory::default().set_limit(Some(bytes)).set_swap(Some(bytes)));
        let mut resources = LinuxResources::default();
        resources.set_cpu(Some(cpu)).set_memory(memory);
        resources
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Qos {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl Qos {
    /// The first holds the others' cgroups.
    pub const ALL: [Self; 3] = [Self::Guaranteed, Self::Burstable, Self::BestEffort];

    pub fn of(pod: &Desired) -> Self {
        let own =
            pod.spec().resources.as_ref().filter(|own| **own != ResourceRequirements::default());
        let containers = pod.members.iter().filter(|member| member.role != Role::Ephemeral);
        let all: Vec<_> = match own {
            Some(own) => vec![Some(own)],
            None => containers.map(|member| member.spec.resources.as_ref()).collect(),
        };
        let pairs = || {
            all.iter().flat_map(|&each| {
                ["cpu", "memory"].map(|name| (request(each, name), limit(each, name)))
            })
        };
        if pairs().all(|pair| pair == (None, None)) {
            Self::BestEffort
        } else if pairs().all(|(request, limit)| limit.is_some() && request == limit) {
            Self::Guaranteed
        } else {
            Self::Burstable
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::BestEffort => "BestEffort",
            Self::Burstable => "Burstable",
            Self::Guaranteed => "Guaranteed",
        }
    }

    /// The cgroup that holds the pods of this class, among those of a [`pods_cgroup`].
    fn cgroup(self, pods: &Cgroup) -> Cgroup {
        match self {
            Self::Guaranteed => pods.clone(),
            Self::Burstable => pods.child("burstable"),
            Self::BestEffort => pods.child("besteffort"),
        }
    }

    pub fn pod_cgroup(self, node: &Cgroup, pod: &PodKey) -> Cgroup {
        self.cgroup(&pods_cgroup(node, &pod.tenant)).child(&pod.slug())
    }

    pub fn create_cgroups(pods: &Cgroup) -> io::Result<()> {
        for class in Self::ALL {
            class.cgroup(pods).create_branch()?;
        }
        Self::BestEffort.weigh(pods, 0)
    }

    /// Gives this class the share of CPU time that `request` thousandths of a CPU stand for.
    pub fn weigh(self, pods: &Cgroup, request: i64) -> io::Result<()> {
        self.cgroup(pods)
            .limit(&Allowance { cpu_request: request, ..Allowance::default() }.to_oci())
    }

    /// The kubelet's scale: the less a container was promised, the sooner the kernel kills it.
    pub fn oom_score(self, memory_request: i64, node_memory: i64) -> i64 {
        match self {
            Self::Guaranteed => -997,
            Self::BestEffort => 1000,
            Self::Burstable => {
                (1000 - memory_request.saturating_mul(1000) / node_memory.max(1)).clamp(3, 999)
            }
        }
    }
}
