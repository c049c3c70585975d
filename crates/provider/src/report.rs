//! What a provider says of a pod.

use std::net::IpAddr;
use std::time::Duration;

use berth_fault::Fault;
use k8s_openapi::api::core::v1::{Container, Pod};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// At most one of each family, IPv4 first.
    pub addresses: Vec<IpAddr>,
    /// One for each of [`containers`], in that order. Those left out are waiting.
    pub instances: Vec<Instance>,
    /// Why the pod does not run.
    pub fault: Option<Fault>,
    /// What does not stop the pod, and is worth an event.
    pub notices: Vec<Fault>,
    /// When to ask again. With `None`, only an edit of the pod can change anything.
    pub recheck: Option<Duration>,
}

/// One run of a container.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Instance {
    /// As `PROVIDER://ID`. Another id is a restart.
    pub id: Option<String>,
    /// `None` for the one in the pod's spec.
    pub image: Option<String>,
    pub state: State,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Waiting,
    Running,
    /// With its exit code, if that is known.
    Exited(Option<i32>),
    /// An init container has ended, and the provider goes on without saying how.
    Unchecked,
}

impl Report {
    /// Nothing of the pod runs, because of `fault`.
    pub fn held(fault: Fault, recheck: Option<Duration>) -> Self {
        Self { fault: Some(fault), recheck, ..Self::default() }
    }

    /// Whatever ran has ended, nobody knows how.
    pub fn lost(pod: &Pod, fault: Option<Fault>) -> Self {
        let lost = Instance { state: State::Exited(None), ..Instance::default() };
        Self { instances: vec![lost; containers(pod).count()], fault, ..Self::default() }
    }
}

/// Init containers, then the others, each with whether it is one of the former.
pub fn containers(pod: &Pod) -> impl Iterator<Item = (&Container, bool)> {
    let init = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    let others = pod.spec.iter().flat_map(|spec| &spec.containers);
    init.map(|each| (each, true)).chain(others.map(|each| (each, false)))
}

pub fn is_sidecar(init: &Container) -> bool {
    init.restart_policy.as_deref() == Some("Always")
}

pub fn restart_policy(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()).unwrap_or("Always")
}

/// Whether the pod's restart policy has a container run again after it exits with `code`.
pub fn restarts(pod: &Pod, is_init: bool, code: Option<i32>) -> bool {
    match (restart_policy(pod), is_init) {
        ("Never", _) => false,
        (_, true) | ("OnFailure", _) => code != Some(0),
        _ => true,
    }
}

/// Whether the pod's status shows that any container has run.
pub fn has_run(pod: &Pod) -> bool {
    let lists =
        pod.status.iter().flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
    let states = lists.flatten().flatten().flat_map(|it| [&it.state, &it.last_state]).flatten();
    states.into_iter().any(|state| state.running.is_some() || state.terminated.is_some())
        || pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Running"))
}
