//! The fields of a pod that mean nothing for a virtual machine.

use k8s_openapi::api::core::v1::{Container, Lifecycle, PodSpec, Probe};

use crate::pod::support::{self, Unsupported, any, first, within};
use crate::pod::{Member, Role};

const ALONE: &str = "the guest has the pod's network to itself, so a VM's pod has one container";
const OWN_KERNEL: &str = "a guest has a kernel of its own";
const NO_EXEC: &str = "the node cannot run a command in a guest; use httpGet or tcpSocket";
const BOOTS: &str = "a VM boots its disk; to run something in it, use cloud-init's user data";

pub fn in_spec(spec: &PodSpec) -> Option<Unsupported> {
    let sysctls = spec.security_context.as_ref().and_then(|security| security.sysctls.as_ref());
    first([
        (spec.containers.len() > 1, "containers[1]", ALONE),
        (any(spec.init_containers.as_ref()), "initContainers", ALONE),
        (spec.host_network == Some(true), "hostNetwork", OWN_KERNEL),
        (spec.host_pid == Some(true), "hostPID", OWN_KERNEL),
        (spec.host_ipc == Some(true), "hostIPC", OWN_KERNEL),
        (spec.host_users == Some(false), "hostUsers", OWN_KERNEL),
        (spec.share_process_namespace == Some(true), "shareProcessNamespace", OWN_KERNEL),
        (any(sysctls), "securityContext.sysctls", OWN_KERNEL),
        (any(spec.host_aliases.as_ref()), "hostAliases", "the guest writes its own /etc/hosts"),
    ])
    .or_else(|| {
        within("volumes", spec.volumes.as_ref(), |volume| {
            first([(volume.image.is_some(), "image", "an image's files make no disk")])
        })
    })
    .or_else(|| within("containers", Some(&spec.containers), in_container))
}

/// An ephemeral container comes after the pod's spec has been checked.
pub fn in_member(member: &Member) -> Option<Unsupported> {
    first([(member.role == Role::Ephemeral, "image", ALONE)])
}

fn in_container(container: &Container) -> Option<Unsupported> {
    let executes = |probe: &Option<Probe>| probe.as_ref().is_some_and(|it| it.exec.is_some());
    let Lifecycle { post_start, pre_stop, .. } = container.lifecycle.clone().unwrap_or_default();
    first([
        (any(container.command.as_ref()), "command", BOOTS),
        (any(container.args.as_ref()), "args", BOOTS),
        (executes(&container.startup_probe), "startupProbe.exec", NO_EXEC),
        (executes(&container.liveness_probe), "livenessProbe.exec", NO_EXEC),
        (executes(&container.readiness_probe), "readinessProbe.exec", NO_EXEC),
        (post_start.is_some_and(|it| it.exec.is_some()), "lifecycle.postStart.exec", NO_EXEC),
        (pre_stop.is_some_and(|it| it.exec.is_some()), "lifecycle.preStop.exec", NO_EXEC),
    ])
    .or_else(|| support::in_container(&Container { volume_devices: None, ..container.clone() }))
}
