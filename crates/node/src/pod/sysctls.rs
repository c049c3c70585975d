//! The sysctls that a pod may set: those that cannot harm another pod.

use std::collections::BTreeMap;

use super::{Desired, Verdict};

/// The kubelet's list, and forwarding. k3s allows that too, since nothing else can give it to an
/// unprivileged pod whose network plugin turns it off.
const SAFE: [&str; 13] = [
    "kernel.shm_rmid_forced",
    "net.ipv4.ip_forward",
    "net.ipv4.ip_local_port_range",
    "net.ipv4.ip_local_reserved_ports",
    "net.ipv4.ip_unprivileged_port_start",
    "net.ipv4.ping_group_range",
    "net.ipv4.tcp_fin_timeout",
    "net.ipv4.tcp_keepalive_intvl",
    "net.ipv4.tcp_keepalive_probes",
    "net.ipv4.tcp_keepalive_time",
    "net.ipv4.tcp_rmem",
    "net.ipv4.tcp_syncookies",
    "net.ipv4.tcp_wmem",
];

/// In a network of its own, any user may listen on a low port and ping, as under containerd 2.
const NETWORK_DEFAULTS: [(&str, &str); 2] =
    [("net.ipv4.ip_unprivileged_port_start", "0"), ("net.ipv4.ping_group_range", "0 2147483647")];

/// A name may be written with slashes.
fn asked(pod: &Desired) -> impl Iterator<Item = (String, &str)> {
    let sysctls = pod.security().sysctls.iter().flatten();
    sysctls.map(|sysctl| (sysctl.name.replace('/', "."), sysctl.value.as_str()))
}

fn objection(pod: &Desired, name: &str) -> Option<&'static str> {
    match name.starts_with("net.") {
        _ if !SAFE.contains(&name) => Some("not allowlisted"),
        true => pod.host_network().then_some("not allowed with host net enabled"),
        false => (pod.spec().host_ipc == Some(true)).then_some("not allowed with host ipc enabled"),
    }
}

/// One that no pod may set.
pub fn unsafe_one(pod: &Desired) -> Option<String> {
    asked(pod).map(|(name, _)| name).find(|name| !SAFE.contains(&name.as_str()))
}

/// Why the pod must be turned down, in the kubelet's words.
pub fn forbidden(pod: &Desired) -> Option<String> {
    asked(pod).find_map(|(name, _)| {
        Some(format!("Pod was rejected: forbidden sysctl: {name:?} {}", objection(pod, &name)?))
    })
}

pub fn verdict(pod: &Desired) -> Option<Verdict> {
    forbidden(pod).map(|message| Verdict::Failed { reason: "SysctlForbidden".into(), message })
}

/// What to set in the pod's namespaces. Never one that is forbidden, which could be the host's.
pub fn to_set(pod: &Desired) -> BTreeMap<String, &str> {
    let defaults = NETWORK_DEFAULTS.into_iter().map(|(name, value)| (name.to_owned(), value));
    defaults.chain(asked(pod)).filter(|(name, _)| objection(pod, name).is_none()).collect()
}

/// Those of its network namespace that the pod itself asks for.
pub fn of_network(pod: &Desired) -> impl Iterator<Item = (String, &str)> {
    asked(pod).filter(|(name, _)| name.starts_with("net.") && objection(pod, name).is_none())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[track_caller]
    fn check(mut spec: Value, name: &str, expected: Option<&str>) {
        spec["securityContext"] = json!({"sysctls": [{"name": name, "value": "1"}]});
        let pod = crate::pod::tests::pod(spec);
        let message = |why| format!("Pod was rejected: forbidden sysctl: {name:?} {why}");
        assert_eq!(forbidden(&pod), expected.map(message));
        assert_eq!(to_set(&pod).values().any(|&value| value == "1"), expected.is_none());
    }

    #[test]
    fn only_safe_sysctls_of_the_pods_own_namespaces_pass() {
        let (network, ipc) = (json!({"hostNetwork": true}), json!({"hostIPC": true}));
        check(json!({}), "net/ipv4/tcp_syncookies", None);
        check(json!({}), "kernel.msgmax", Some("not allowlisted"));
        check(network.clone(), "kernel.shm_rmid_forced", None);
        check(network, "net.ipv4.tcp_syncookies", Some("not allowed with host net enabled"));
        check(ipc, "kernel.shm_rmid_forced", Some("not allowed with host ipc enabled"));
    }
}
