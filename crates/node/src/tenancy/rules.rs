//! What a tenant's pod may not ask for, and what it gets without asking. Pure.
//!
//! The tenant runs its API server, so nothing here relies on that having validated anything.

use std::collections::HashSet;

use berth_fault::Fault;
use berth_tenancy::Rule;
use k8s_openapi::api::core::v1::{
    AppArmorProfile, Container, PodSecurityContext, PodSpec, SeccompProfile, SecurityContext,
};

use crate::container::{APPARMOR_ANNOTATION, DEFAULT_CAPABILITIES};
use crate::key::is_plain_name;
use crate::pod::{Desired, Member, Role, sysctls};

/// What may be added, beside the default ones.
const CAPABILITIES: &str = "IPC_LOCK NET_ADMIN NET_BROADCAST SYS_NICE SYS_RESOURCE";

/// Holds `pod` if it breaks a rule, and gives it a tenant's defaults. The source never sees this.
pub fn confine(mut pod: Desired) -> Desired {
    pod.unsupported = breach(&pod).or(pod.unsupported.take());
    pod.is_confined = true;
    keep_nameable(&mut pod.members, Member::name);
    let is_vm = pod.is_vm();
    let spec = pod.pod.spec.get_or_insert_default();
    // A pod that was running before its spec changed is still probed, measured and dialled.
    (spec.host_network, spec.host_pid, spec.host_ipc) = (None, None, None);
    spec.volumes.iter_mut().for_each(|all| keep_nameable(all, |volume| &volume.name));
    spec.host_users = (!is_vm).then_some(false);
    // Or it could have another tenant's pods evicted in place of its own.
    spec.priority = spec.priority.map(|priority| priority.min(0));
    let security = spec.security_context.get_or_insert_default();
    security.seccomp_profile.get_or_insert_default().type_ = "RuntimeDefault".into();
    if pod.unsupported.is_some() {
        security.sysctls = None;
    }
    pod
}

/// The next version of a confined pod, less the edits that upstream's API server would refuse and
/// that admission has therefore not seen.
pub fn revise(old: &Desired, mut new: Desired) -> Desired {
    let (spec, was) = (new.pod.spec.get_or_insert_default(), old.spec().clone());
    (spec.volumes, spec.overhead, spec.resources) = (was.volumes, was.overhead, was.resources);
    let is_lasting = |member: &&Member| member.role != Role::Ephemeral;
    let revised = |was: &Member| {
        new.member(was.name()).filter(|is| is.role == was.role).unwrap_or(was).clone()
    };
    let lasting = old.members.iter().filter(is_lasting).map(revised);
    let ephemeral = new.members.iter().filter(|member| !is_lasting(member)).cloned();
    new.members = lasting.chain(ephemeral).collect();
    let new = confine(new);
    // What broke a rule may be what `old` no longer has.
    Desired { unsupported: old.unsupported.clone().or(new.unsupported.clone()), ..new }
}

/// Each name becomes that of a folder.
fn keep_nameable<T>(all: &mut Vec<T>, name: fn(&T) -> &str) {
    let mut seen = HashSet::new();
    all.retain(|each| is_plain_name(name(each)) && seen.insert(name(each).to_owned()));
}

/// An ephemeral container is checked by itself, so that it holds up no other.
fn breach(pod: &Desired) -> Option<Fault> {
    let PodSpec { host_network, host_pid, host_ipc, host_users, volumes, .. } = pod.spec();
    let PodSecurityContext { seccomp_profile, app_armor_profile, .. } = pod.security();
    let shared = [
        ("hostNetwork", host_network),
        ("hostPID", host_pid),
        ("hostIPC", host_ipc),
        ("hostUsers", host_users),
    ];
    if let Some((field, _)) = shared.iter().find(|(_, is_shared)| **is_shared == Some(true)) {
        return Some(Rule::HostNamespaces.forbids(format!("spec.{field}")));
    }
    if let Some(volume) = volumes.iter().flatten().find(|volume| volume.host_path.is_some()) {
        return Some(
            Rule::HostPath.forbids(format!("the hostPath of the volume {:?}", volume.name)),
        );
    }
    if let Some(name) = sysctls::unsafe_one(pod) {
        return Some(Rule::Sysctls.forbids(format!("the sysctl {name:?}")));
    }
    if let Some(field) = loosening(seccomp_profile, app_armor_profile) {
        return Some(Rule::Confinement.forbids(format!("spec.securityContext.{field}")));
    }
    let mut annotations = pod.pod.metadata.annotations.iter().flatten();
    let loosens = |(key, value): &(&String, &String)| {
        key.starts_with(APPARMOR_ANNOTATION) && !matches!(value.as_str(), "" | "runtime/default")
    };
    if let Some((key, _)) = annotations.find(loosens) {
        return Some(Rule::Confinement.forbids(format!("the annotation {key}")));
    }
    pod.members.iter().filter(|member| member.role != Role::Ephemeral).find_map(in_member)
}

pub fn in_member(member: &Member) -> Option<Fault> {
    let Container { security_context, volume_mounts, .. } = &member.spec;
    let SecurityContext {
        privileged,
        capabilities,
        proc_mount,
        seccomp_profile,
        app_armor_profile,
        ..
    } = security_context.clone().unwrap_or_default();
    let forbid =
        |rule: Rule, field: &str| Some(rule.forbids(format!("{}.{field}", member.field_path())));
    let mut propagations =
        volume_mounts.iter().flatten().flat_map(|mount| &mount.mount_propagation);
    let mut added = capabilities.into_iter().flat_map(|lists| lists.add).flatten();
    let is_allowed = |name: &str| {
        let mut allowed = DEFAULT_CAPABILITIES.split(' ').chain(CAPABILITIES.split(' '));
        allowed.any(|it| it.eq_ignore_ascii_case(name))
    };

    if privileged == Some(true) {
        return forbid(Rule::Privileged, "securityContext.privileged");
    }
    if propagations.any(|kind| kind == "Bidirectional") {
        return forbid(Rule::Privileged, "volumeMounts.mountPropagation: Bidirectional");
    }
    if let Some(name) = added.find(|name| !is_allowed(name.trim_start_matches("CAP_"))) {
        return forbid(Rule::Capabilities, &format!("securityContext.capabilities.add: {name}"));
    }
    let unmasked = (proc_mount.as_deref() == Some("Unmasked")).then_some("procMount");
    let field = loosening(&seccomp_profile, &app_armor_profile).or(unmasked)?;
    forbid(Rule::Confinement, &format!("securityContext.{field}"))
}

/// A `Localhost` profile was written for the operator's pods, and may allow anything.
fn loosening(
    seccomp: &Option<SeccompProfile>,
    apparmor: &Option<AppArmorProfile>,
) -> Option<&'static str> {
    let kinds = [
        ("seccompProfile", seccomp.as_ref().map(|profile| &profile.type_)),
        ("appArmorProfile", apparmor.as_ref().map(|profile| &profile.type_)),
    ];
    let mut loose =
        kinds.into_iter().filter(|(_, kind)| kind.is_some_and(|kind| kind != "RuntimeDefault"));
    loose.next().map(|(field, _)| field)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};

    use super::*;

    fn pod(annotations: Value, mut spec: Value) -> Pod {
        spec["containers"] = json!([{"name": "main"}]);
        let pod = json!({"metadata": {"uid": "1-1", "annotations": annotations}, "spec": spec});
        serde_json::from_value(pod).unwrap()
    }

    #[test]
    fn an_edit_that_no_api_server_should_allow_frees_nothing() {
        let first = confine(Desired::new(pod(json!({}), json!({"priority": 2_000_001_000}))));
        assert!(first.unsupported.is_none() && !first.is_critical());

        let as_vm = json!({"kubernetes.io/target-runtime": "virtlet.cloud"});
        for (annotations, spec) in
            [(as_vm, json!({})), (json!({}), json!({"runtimeClassName": "vm"}))]
        {
            let next = first.updated(pod(annotations, spec));
            assert_eq!((next.is_vm(), next.spec().host_users), (false, Some(false)));
        }

        let volumes = json!([{"name": "../../other", "emptyDir": {}}]);
        let next = first.updated(pod(json!({}), json!({"hostNetwork": true, "volumes": volumes})));
        assert!(!next.host_network() && next.spec().volumes.is_none());
        let summary = next.unsupported.unwrap().summary;
        assert_eq!(summary, "the tenant rule host-namespaces forbids spec.hostNetwork");
    }

    #[test]
    fn an_edit_takes_no_room_that_was_not_admitted() {
        let first = confine(Desired::new(pod(json!({}), json!({}))));
        let much = json!({"requests": {"cpu": "90"}});
        let edit = json!({
            "overhead": {"cpu": "90"},
            "resources": much,
            "initContainers": [{"name": "more", "resources": much}],
            "ephemeralContainers": [{"name": "debug"}],
        });
        let next = first.updated(pod(json!({}), edit));
        assert_eq!(crate::resources::pod_request(&next, "cpu"), 0);
        assert_eq!(Vec::from_iter(next.members.iter().map(Member::name)), ["main", "debug"]);
    }

    #[test]
    fn each_name_is_that_of_one_folder() {
        let spec = json!({
            "volumes": [{"name": "../x"}, {"name": "x", "emptyDir": {}}, {"name": "x", "secret": {}}],
            "ephemeralContainers": [{"name": "/etc"}, {"name": "main"}],
        });
        let pod = confine(Desired::new(pod(json!({}), spec)));
        assert_eq!(json!(pod.spec().volumes), json!([{"name": "x", "emptyDir": {}}]));
        assert_eq!(Vec::from_iter(pod.members.iter().map(|it| it.role)), [Role::App]);
    }
}
