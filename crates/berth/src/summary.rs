//! A pod or a node in a few words, as `kubectl get` has it.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus, Node, Pod};

/// Init containers first.
pub fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    let lists = pod
        .status
        .iter()
        .flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    lists.flatten().flatten()
}

pub fn phase(pod: &Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
}

pub fn is_finished(pod: &Pod) -> bool {
    matches!(phase(pod), "Succeeded" | "Failed")
}

/// The reason and message of a container that waits on something other than its turn.
pub fn hindrance(container: &ContainerStatus) -> Option<(&str, &str)> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    waiting.reason.as_deref().zip(waiting.message.as_deref())
}

fn reason(state: &ContainerState) -> Option<&str> {
    state
        .waiting
        .as_ref()
        .and_then(|waiting| waiting.reason.as_deref())
        .or(state.terminated.as_ref().and_then(|ended| ended.reason.as_deref()))
}

/// The STATUS column.
pub fn status(pod: &Pod) -> String {
    let Some(status) = &pod.status else { return "Pending".into() };
    if pod.metadata.deletion_timestamp.is_some() && !is_finished(pod) {
        return "Terminating".into();
    }
    if let Some(reason) = &status.reason {
        return reason.clone();
    }
    let initialized = status
        .conditions
        .iter()
        .flatten()
        .any(|each| each.type_ == "Initialized" && each.status == "True");
    let init =
        status.init_container_statuses.as_deref().filter(|_| !initialized).unwrap_or_default();
    let is_done = |each: &ContainerStatus| {
        each.ready || (each.started == Some(true) && is_sidecar(pod, &each.name))
    };
    if let Some(done) = init.iter().position(|each| !is_done(each)) {
        return match init[done]
            .state
            .as_ref()
            .and_then(reason)
            .filter(|&reason| reason != "PodInitializing")
        {
            Some(reason) => format!("Init:{reason}"),
            None => format!("Init:{done}/{}", init.len()),
        };
    }
    let reasons = || {
        status.container_statuses.iter().flatten().filter_map(|each| reason(each.state.as_ref()?))
    };
    let completed = reasons().next().filter(|_| is_finished(pod));
    reasons().find(|&reason| reason != "Completed").or(completed).unwrap_or(phase(pod)).into()
}

pub fn is_sidecar(pod: &Pod, name: &str) -> bool {
    let mut init = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    init.any(|each| each.name == name && each.restart_policy.is_some())
}

/// The READY column.
pub fn ready(pod: &Pod) -> String {
    let apps = || pod.spec.iter().flat_map(|spec| &spec.containers);
    let counts = |name: &str| is_sidecar(pod, name) || apps().any(|each| each.name == name);
    let init = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    let ready = statuses(pod).filter(|each| each.ready && counts(&each.name)).count();
    format!("{ready}/{}", init.chain(apps()).filter(|each| counts(&each.name)).count())
}

/// The container that `logs` and `exec` mean, as kubectl chooses it.
pub fn container<'a>(pod: &'a Pod, named: Option<&'a str>) -> &'a str {
    let annotated = pod
        .metadata
        .annotations
        .as_ref()
        .and_then(|all| all.get("kubectl.kubernetes.io/default-container"));
    let first =
        pod.spec.as_ref().and_then(|spec| spec.containers.first()).map(|container| &container.name);
    named.or(annotated.or(first).map(String::as_str)).unwrap_or_default()
}

pub fn is_node_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|each| each.type_ == "Ready" && each.status == "True")
}
