//! Which pod goes, and in what words. Pure. The words are the kubelet's, which tools match on.

use k8s_openapi::api::core::v1::Volume;

use super::threshold::Shortage;
use crate::pod::{Desired, Member, Role};
use crate::resources;
use crate::stats::PodStorage;

const STORAGE: &str = "ephemeral-storage";

#[derive(Debug, PartialEq, Eq)]
pub struct Sentence {
    /// As the `eviction_signal` label has it.
    pub cause: &'static str,
    pub message: String,
}

/// The pod with the greatest guilt goes first. The kubelet's order is that of the fields.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Guilt {
    exceeds_request: bool,
    unimportance: i64,
    excess: i64,
}

/// `used` is how much the pod has of the resource that is short.
pub fn guilt(pod: &Desired, resource: &str, used: u64) -> Guilt {
    let excess = used.cast_signed().saturating_sub(resources::pod_request(pod, resource));
    Guilt {
        // No pod can request inodes or process ids, so there priority comes first.
        exceeds_request: excess > 0 && matches!(resource, "memory" | STORAGE),
        unimportance: -i64::from(pod.spec().priority.unwrap_or(0)),
        excess,
    }
}

pub fn for_shortage(shortage: Shortage, pod: &Desired, used: u64) -> Sentence {
    let resource = shortage.signal.resource();
    let request = resources::pod_request(pod, resource).cast_unsigned();
    let [floor, available, used, request] =
        [shortage.floor, shortage.available, used, request].map(quantity);
    let message = format!(
        "The node was low on resource: {resource}. Threshold quantity: {floor}, available: \
         {available}. The pod was using {used}, request is {request}."
    );
    Sentence { cause: shortage.signal.name(), message }
}

/// Whether the pod has any limit that [`for_excess`] enforces.
pub fn has_storage_limit(pod: &Desired) -> bool {
    pod.members.iter().any(|member| container_limit(member).is_some())
        || pod.spec().volumes.iter().flatten().any(|volume| volume_limit(volume).is_some())
}

/// The first of its own storage limits that the pod has passed.
pub fn for_excess(pod: &Desired, used: &PodStorage) -> Option<Sentence> {
    // A VM's is a disk of that size, whose file is a little larger when the guest has filled it.
    let volume = pod.spec().volumes.iter().flatten().filter(|_| !pod.is_vm()).find_map(|volume| {
        let (name, limit) = (&volume.name, volume_limit(volume)?);
        (used.volumes.get(name)?.bytes > limit).then(|| Sentence {
            cause: "emptydirfs.limit",
            message: format!(
                "Usage of EmptyDir volume {name:?} exceeds the limit {:?}. ",
                quantity(limit)
            ),
        })
    });
    let whole = pod_limit(pod).filter(|&limit| used.total().bytes > limit).map(|limit| Sentence {
        cause: "ephemeralpodfs.limit",
        message: format!(
            "Pod ephemeral local storage usage exceeds the total limit of containers {}. ",
            quantity(limit)
        ),
    });
    let container = pod.members.iter().find_map(|member| {
        let (name, limit) = (member.name(), container_limit(member)?);
        (used.containers.get(name)?.total().bytes > limit).then(|| Sentence {
            cause: "ephemeralcontainerfs.limit",
            message: format!(
                "Container {name} exceeded its local ephemeral storage limit {:?}. ",
                quantity(limit)
            ),
        })
    });
    volume.or(whole).or(container)
}

fn volume_limit(volume: &Volume) -> Option<u64> {
    // The kernel keeps one in memory within its size.
    let on_disk =
        volume.empty_dir.as_ref().filter(|dir| dir.medium.as_deref() != Some("Memory"))?;
    let limit = resources::amount(STORAGE, on_disk.size_limit.as_ref()?);
    (limit > 0).then_some(limit.cast_unsigned())
}

fn container_limit(member: &Member) -> Option<u64> {
    resources::limit(member.spec.resources.as_ref(), STORAGE).map(i64::cast_unsigned)
}

/// Unlike with memory, a container that has no limit does not lift the pod's: it counts as 0.
fn pod_limit(pod: &Desired) -> Option<u64> {
    let limits = |role| pod.with_role(role).filter_map(container_limit);
    let lasting = limits(Role::App).chain(limits(Role::Sidecar)).reduce(u64::saturating_add);
    lasting.max(limits(Role::Init).max())
}

/// In the largest binary unit that divides it.
fn quantity(amount: u64) -> String {
    let power = if amount == 0 { 0 } else { (amount.trailing_zeros() / 10).min(4) };
    format!("{}{}", amount >> (10 * power), ["", "Ki", "Mi", "Gi", "Ti"][power as usize])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::tests::pod;

    #[test]
    fn ranks_by_passing_the_request_then_priority_then_excess() {
        // Name, priority, request and use.
        let pods = [
            ("within", -5, "100", 90),
            ("important", 10, "0", 900),
            ("a little over", 0, "500", 510),
            ("far over", 0, "0", 50),
            ("well within", -5, "900", 100),
        ];
        let order = |resource| {
            let mut pods = pods;
            pods.sort_by_key(|&(_, priority, request, used)| {
                let app = json!({"name": "app", "resources": {"requests": {"memory": request}}});
                let pod = pod(json!({"priority": priority, "containers": [app]}));
                std::cmp::Reverse(guilt(&pod, resource, used))
            });
            pods.map(|(name, ..)| name).join(", ")
        };
        assert_eq!(order("memory"), "far over, a little over, important, within, well within");
        assert_eq!(order("pids"), "well within, within, a little over, far over, important");
    }
}
