//! Why a pod was never scheduled, and the least change that would place it.

use std::collections::HashMap;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use super::group::some_of;
use super::obstacles::{self, Obstacle};
use super::pod::PodExt;
use super::trouble::{PATIENCE, seconds_since};
use super::{Snapshot, events};
use crate::{Finding, log};

const KVM: &str = "devices.kubevirt.io/kvm";
/// Lines of evidence about the nodes.
const MAX_LINES: usize = 5;

pub fn diagnose(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    let spec = pod.spec.as_ref()?;
    let gates: Vec<_> = spec.scheduling_gates.iter().flatten().map(|gate| &*gate.name).collect();
    if !gates.is_empty() {
        let fault = unschedulable(format!("it is held by the gate {}", gates.join(", "))).fix(
            "repair the controller that should lift the gate, or remove `spec.schedulingGates`",
        );
        return Some(Finding::confirmed(fault));
    }
    let Some(said) = pod.condition("PodScheduled").and_then(|it| it.message.as_deref()) else {
        if seconds_since(pod.metadata.creation_timestamp.as_ref(), snapshot.now) < PATIENCE {
            return None;
        }
        return Some(claim(snapshot, pod).map_or_else(|| unanswered(pod), Finding::confirmed));
    };
    // What follows is about preemption, and only repeats the rest.
    let said = said.split(" preemption:").next()?.split(" no new claims").next()?;
    let of_claim =
        said.to_lowercase().contains("persistentvolumeclaim") || said.contains("VolumeBinding");
    let fault = of_claim.then(|| claim(snapshot, pod)).flatten();
    let Some(fault) = fault.or_else(|| by_nodes(snapshot, pod)).or_else(|| by_rule(said)) else {
        return log::recognise(&format!("Warning FailedScheduling {said}"));
    };
    Some(Finding::confirmed(fault.evidence(format!("the scheduler says: {said}"))))
}

fn unschedulable(why: String) -> Fault {
    Fault::new(Code::PodUnschedulable, format!("no node can take the pod: {why}"))
}

fn unanswered(pod: &Pod) -> Finding {
    let name = pod.spec.as_ref().and_then(|spec| spec.scheduler_name.as_deref());
    let name = name.unwrap_or("default-scheduler");
    let fault = unschedulable(format!("the scheduler {name} has not answered, and may not run"))
        .fix("start that scheduler, or correct the pod's `schedulerName`");
    let check = "kubectl get leases -A | grep -i sched";
    Finding::suspected(fault, check, "a scheduler that waits for a volume to be made")
}

/// The first of the pod's claims that is missing or has no volume.
fn claim(snapshot: &Snapshot, pod: &Pod) -> Option<Fault> {
    let namespace = pod.namespace()?;
    let claims = snapshot.claims.get(&namespace)?;
    pod.spec.as_ref()?.volumes.iter().flatten().find_map(|volume| {
        let ephemeral = volume.ephemeral.as_ref().map(|_| format!("{}-{}", pod.name_any(), volume.name));
        let name = volume.persistent_volume_claim.as_ref().map(|it| it.claim_name.clone()).or(ephemeral)?;
        let Some(claim) = claims.iter().find(|claim| claim.name_any() == name) else {
            let fault = unschedulable(format!("its claim {namespace}/{name} does not exist"));
            return Some(fault.fix("create the PersistentVolumeClaim, or correct `claimName`"));
        };
        claim.status.as_ref().filter(|status| status.phase.as_deref() != Some("Bound"))?;
        let (why, fix) = match claim.spec.as_ref()?.storage_class_name.as_deref() {
            None | Some("") => (
                "a claim has no StorageClass, and no volume matches it".into(),
                "make a StorageClass the default, name one in the claim, or create a PersistentVolume".into(),
            ),
            Some(class) => (
                format!("the StorageClass {class} has not given a claim its volume"),
                format!("see that `kubectl get storageclass {class}` finds it, and that its provisioner runs"),
            ),
        };
        let last = snapshot.events_of(claim).last().map(|it| format!(": {}", events::message(it)));
        let evidence = format!("the claim {namespace}/{name} is not bound{}", last.unwrap_or_default());
        Some(unschedulable(why).evidence(evidence).fix(fix))
    })
}

/// Each node with what stands in the way there, the likeliest home of the pod first.
pub fn survey<'a>(snapshot: &'a Snapshot, pod: &Pod) -> Vec<(&'a Node, Vec<Obstacle>)> {
    let mut by_node = HashMap::<&str, Vec<&Pod>>::new();
    for other in snapshot.pods.iter().filter(|other| !other.is_finished()) {
        by_node.entry(other.node().unwrap_or_default()).or_default().push(other);
    }
    let nodes = snapshot.nodes.iter().flatten().map(|node| {
        let others = by_node.get(node.name_any().as_str()).map_or(&[][..], Vec::as_slice);
        (node, obstacles::between(pod, node, others))
    });
    let mut nodes: Vec<_> = nodes.collect();
    nodes.sort_by_key(|(_, obstacles)| obstacles.iter().map(Obstacle::weight).sum::<u32>());
    nodes
}

/// `None` if a node passes every rule that is checked here.
fn by_nodes(snapshot: &Snapshot, pod: &Pod) -> Option<Fault> {
    if snapshot.nodes.as_ref()?.is_empty() {
        return Some(unschedulable("the cluster has no nodes".into()).fix("join a node"));
    }
    let survey = survey(snapshot, pod);
    let (node, obstacles) = survey.first().filter(|(_, obstacles)| !obstacles.is_empty())?;
    let words =
        |all: &[Obstacle]| Vec::from_iter(all.iter().map(Obstacle::to_string)).join(", and ");
    let node = node.name_any();
    let fixes: Vec<_> = obstacles.iter().map(|obstacle| obstacle.fix(&node)).collect();
    let mut fault = unschedulable(format!("{node} {}", words(obstacles))).fix(fixes.join("; and "));
    let is_kvm = |it: &Obstacle| matches!(it, Obstacle::Shortage { resource, total: 0, .. } if resource == KVM);
    if obstacles.iter().any(is_kvm) {
        fault.code = Code::KvmDeviceUnavailable;
        fault.fix = Some("give a node /dev/kvm and see that virt-handler runs there, or set KubeVirt's `useEmulation`".into());
    } else if obstacles.iter().all(|it| matches!(it, Obstacle::Port { .. })) {
        fault.code = Code::HostPortTaken;
    }
    let mut alike: Vec<(String, Vec<String>)> = Vec::new();
    for (other, obstacles) in &survey[1..] {
        let words = words(obstacles);
        match alike.iter_mut().find(|(known, _)| *known == words) {
            Some((_, names)) => names.push(other.name_any()),
            None => alike.push((words, vec![other.name_any()])),
        }
    }
    let line = |(words, names): &(String, Vec<String>)| match &names[..] {
        [name] => format!("{name} {words}"),
        _ => format!("each of {} {words}", some_of(names)),
    };
    fault.evidence.extend(alike.iter().take(MAX_LINES).map(line));
    Some(fault)
}

/// The rules that take other pods and volumes into account are left to the scheduler's word.
fn by_rule(said: &str) -> Option<Fault> {
    const RULES: [(&str, &str, &str); 5] = [
        (
            "anti-affinity",
            "pod anti-affinity rules out every node that would do",
            "add a node, run fewer replicas, or make the rule `preferredDuringSchedulingIgnoredDuringExecution`",
        ),
        (
            "pod affinity",
            "no node that would do has the pods that its affinity asks for",
            "start those pods, or correct the rule's `labelSelector` and `topologyKey`",
        ),
        (
            "topology spread",
            "it would break its topology spread constraint",
            "label the nodes with the `topologyKey`, raise `maxSkew`, or set `whenUnsatisfiable: ScheduleAnyway`",
        ),
        (
            "volume node affinity",
            "its volume is tied to a node or a zone that cannot take it",
            "make room where `kubectl describe pv` says that the volume is, or use a new claim",
        ),
        (
            "persistent volumes to bind",
            "no node that would do has a volume for its claim",
            "create a PersistentVolume of the claim's class and size on such a node",
        ),
    ];
    let (_, why, fix) = RULES.iter().find(|(words, ..)| said.contains(words))?;
    Some(unschedulable((*why).into()).fix(*fix))
}
