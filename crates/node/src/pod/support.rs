//! The fields of a pod that berth cannot honour. Such a pod is held, with the field named: to run
//! it without, say, its SELinux label would be worse than not to run it.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::{Container, ContainerPort, PodSpec, SELinuxOptions};

use crate::key::is_plain_name;

/// A field, by its path from the pod's `spec`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported {
    pub field: String,
    pub reason: &'static str,
}

impl Unsupported {
    pub fn fault(&self) -> Fault {
        Fault::new(Code::UnsupportedPodField, format!("berth cannot honour spec.{}", self.field))
            .evidence(self.reason)
            .fix("remove the field, or run the pod on another kind of node")
    }

    fn beneath(self, list: &str, index: usize) -> Self {
        Self { field: format!("{list}[{index}].{}", self.field), ..self }
    }
}

pub fn first<const N: usize>(checks: [(bool, &str, &'static str); N]) -> Option<Unsupported> {
    let (_, field, reason) = checks.into_iter().find(|(applies, ..)| *applies)?;
    Some(Unsupported { field: field.into(), reason })
}

pub fn within<T>(
    list: &str,
    items: Option<&Vec<T>>,
    check: fn(&T) -> Option<Unsupported>,
) -> Option<Unsupported> {
    items?.iter().enumerate().find_map(|(index, item)| Some(check(item)?.beneath(list, index)))
}

pub fn any<T>(list: Option<&Vec<T>>) -> bool {
    list.is_some_and(|list| !list.is_empty())
}

/// The first such field. An ephemeral container is checked by itself, so that it holds up no other.
pub fn unsupported_field(spec: &PodSpec) -> Option<Unsupported> {
    in_spec(spec)
        .or_else(|| within("volumes", spec.volumes.as_ref(), crate::volume::support::in_volume))
        .or_else(|| match berth_manifest::vm::has_class(spec) {
            true => crate::vm::support::in_spec(spec),
            false => within("initContainers", spec.init_containers.as_ref(), in_container)
                .or_else(|| within("containers", Some(&spec.containers), in_container)),
        })
}

const NO_SELINUX: &str = "berth applies no SELinux labels";
const NO_CLAIMS: &str = "berth has no dynamic resource allocation";
pub const NOT_A_NAME: &str = "it is not a valid name";

/// Node agents such as Cilium ask for `spc_t`, the type that SELinux does not confine.
fn confines(options: SELinuxOptions) -> bool {
    options != SELinuxOptions::default() && options.type_.as_deref() != Some("spc_t")
}

fn in_spec(spec: &PodSpec) -> Option<Unsupported> {
    let security = spec.security_context.clone().unwrap_or_default();
    first([
        (spec.os.as_ref().is_some_and(|os| os.name != "linux"), "os.name", "this is a Linux node"),
        (any(spec.resource_claims.as_ref()), "resourceClaims", NO_CLAIMS),
        (spec.hostname_override.is_some(), "hostnameOverride", "it is an alpha field"),
        (
            spec.host_users == Some(false)
                && [spec.host_network, spec.host_pid, spec.host_ipc].contains(&Some(true)),
            "hostUsers",
            "a pod with users of its own can share no namespace with the host",
        ),
        (
            spec.share_process_namespace == Some(true) && spec.host_pid == Some(true),
            "shareProcessNamespace",
            "the pod also asks for hostPID",
        ),
        (
            security.se_linux_options.is_some_and(confines),
            "securityContext.seLinuxOptions",
            NO_SELINUX,
        ),
    ])
    .or_else(|| {
        // On the host's network a port is the pod's own affair.
        let ports = |each: &Container| within("ports", each.ports.as_ref(), in_port);
        let found = within("initContainers", spec.init_containers.as_ref(), ports);
        found
            .or_else(|| within("containers", Some(&spec.containers), ports))
            .filter(|_| spec.host_network != Some(true))
    })
}

fn in_port(port: &ContainerPort) -> Option<Unsupported> {
    let is_forwarded = port.host_port.is_some_and(|port| port != 0);
    let address = port.host_ip.as_deref().unwrap_or_default();
    let is_ipv4 = address.is_empty() || address.parse::<Ipv4Addr>().is_ok();
    first([(is_forwarded && !is_ipv4, "hostIP", "berth forwards host ports only over IPv4")])
}

pub fn in_container(container: &Container) -> Option<Unsupported> {
    let security = container.security_context.clone().unwrap_or_default();
    let resources = container.resources.clone().unwrap_or_default();
    let huge_pages =
        resources.limits.iter().flatten().any(|(name, _)| name.starts_with("hugepages-"));
    let from_file = container
        .env
        .iter()
        .flatten()
        .any(|each| each.value_from.as_ref().is_some_and(|from| from.file_key_ref.is_some()));
    first([
        (!is_plain_name(&container.name), "name", NOT_A_NAME),
        (
            any(container.volume_devices.as_ref()),
            "volumeDevices",
            "berth attaches block volumes only to VMs",
        ),
        (
            any(container.restart_policy_rules.as_ref()),
            "restartPolicyRules",
            "it is an alpha field",
        ),
        (
            container.restart_policy.as_deref().is_some_and(|policy| policy != "Always"),
            "restartPolicy",
            "that value is alpha",
        ),
        (
            container.lifecycle.as_ref().is_some_and(|hooks| hooks.stop_signal.is_some()),
            "lifecycle.stopSignal",
            "it is an alpha field",
        ),
        (from_file, "env", "fileKeyRef is an alpha field"),
        (any(resources.claims.as_ref()), "resources.claims", NO_CLAIMS),
        (huge_pages, "resources.limits", "berth offers no huge pages"),
        (
            security.se_linux_options.is_some_and(confines),
            "securityContext.seLinuxOptions",
            NO_SELINUX,
        ),
    ])
}
