//! Changes the limits of a running pod in place.

use berth_fault::{Code, Fault, OrFault};
use berth_runtime::Cgroup;
use k8s_openapi::api::core::v1::ResourceRequirements;

use super::observed::{Observed, Run};
use super::{Desired, Member, PodContext};
use crate::blocking;
use crate::resources::{self, Allowance};

/// The running containers whose resources are not what the pod has been allocated.
pub fn outdated<'a>(
    desired: &'a Desired,
    observed: &'a Observed,
) -> impl Iterator<Item = (&'a Member, &'a Run)> {
    let running = desired
        .members
        .iter()
        .filter_map(|member| Some((member, observed.container(member.name()).running()?)));
    running.filter(|(member, run)| run.resources != member.spec.resources)
}

pub fn is_due(desired: &Desired, observed: &Observed) -> bool {
    observed.allowance != Allowance::of_pod(desired) || outdated(desired, observed).next().is_some()
}

/// Whether the container's `resizePolicy` asks for a restart over what has changed.
pub fn needs_restart(member: &Member, run: &Run) -> bool {
    let amounts = |all: &Option<ResourceRequirements>, name| {
        (resources::request(all.as_ref(), name), resources::limit(all.as_ref(), name))
    };
    let mut policies = member
        .spec
        .resize_policy
        .iter()
        .flatten()
        .filter(|policy| policy.restart_policy == "RestartContainer");
    policies.any(|policy| {
        amounts(&run.resources, &policy.resource_name)
            != amounts(&member.spec.resources, &policy.resource_name)
    })
}

/// The pod's own limits never fall below its containers': they rise first, and fall last.
pub fn apply(
    pod: PodContext,
    observed: &Observed,
) -> impl Future<Output = Result<(), Fault>> + use<> {
    let (old, new) = (observed.allowance, Allowance::of_pod(&pod.desired));
    let containers: Vec<_> = outdated(&pod.desired, observed)
        .map(|(member, run)| {
            (
                pod.cgroup().child(run.id.as_str()),
                Allowance::of_container(member.spec.resources.as_ref()),
            )
        })
        .collect();
    blocking(move || {
        let steps = [(pod.cgroup(), old.covering(new))]
            .into_iter()
            .chain(containers)
            .chain([(pod.cgroup(), new)]);
        let steps: Vec<_> = steps.collect();
        steps.iter().try_for_each(|(cgroup, allowance)| check_memory(cgroup, allowance))?;
        for (cgroup, allowance) in steps {
            cgroup
                .limit(&allowance.to_oci())
                .or_fault(Code::CgroupUnusable, || "cannot resize the pod")?;
        }
        Ok(())
    })
}

/// Under cgroup v2 the kernel would meet a limit below the present use by killing the container.
fn check_memory(cgroup: &Cgroup, allowance: &Allowance) -> Result<(), Fault> {
    let used = cgroup.memory_use().map_or(0, |memory| memory.working_set);
    match allowance.memory_limit.filter(|limit| limit.cast_unsigned() < used) {
        Some(limit) => Err(Fault::new(
            Code::CgroupUnusable,
            format!("cannot lower a memory limit to {limit} bytes, below current usage"),
        )
        .fix("wait until the pod uses less, or give memory the resizePolicy RestartContainer")),
        None => Ok(()),
    }
}
