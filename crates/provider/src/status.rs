//! Words a provider's report as a pod's status. It is pure: what must be remembered, such as when a
//! container started and how often, is read from the status that the pod already shows.

use std::net::Ipv4Addr;

use berth_node::elsewhere::status_patch;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerState, ContainerStateRunning, ContainerStateTerminated,
    ContainerStateWaiting, ContainerStatus, HostIP, Pod, PodCondition, PodIP, PodStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;

use crate::report::{containers, is_sidecar, restart_policy, restarts};
use crate::{Instance, Provider, Report, Simulated, State};

#[cfg(test)]
mod tests;

const SIMULATED: &str = "simulated: no container runs";

pub fn is_over(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    matches!(phase, Some("Succeeded" | "Failed"))
}

/// The part of the status that a node owns.
pub fn of(pod: &Pod, report: &Report, host: Ipv4Addr, provider: &str, now: Timestamp) -> PodStatus {
    // The API server keeps whole seconds, and what is written must equal what is read back.
    let now = Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
    let shown = pod.status.clone().unwrap_or_default();
    let instances = report.instances.iter().cloned().chain(std::iter::repeat(Instance::default()));
    let members: Vec<Member> = (containers(pod).zip(instances))
        .map(|((spec, is_init), instance)| Member::new(pod, &shown, spec, is_init, instance))
        .collect();
    let (init, apps) = members.split_at(members.iter().filter(|it| it.is_init).count());
    let phase = phase(pod, &shown, init, apps);
    let is_over = matches!(phase, "Succeeded" | "Failed");
    let is_initialized = init.iter().all(Member::lets_others_start);
    let are_ready = !is_over && is_initialized && apps.iter().all(Member::is_running);
    let mut gates = pod.spec.iter().flat_map(|spec| spec.readiness_gates.iter().flatten());
    let is_ready =
        are_ready && gates.all(|gate| shows(&shown, &gate.condition_type, "True").is_some());
    let unready = if phase == "Succeeded" { "PodCompleted" } else { "ContainersNotReady" };
    let conditions = [
        ("PodReadyToStartContainers", !is_over && !report.addresses.is_empty(), None),
        ("Initialized", is_initialized, Some("ContainersNotInitialized")),
        ("ContainersReady", are_ready, Some(unready)),
        ("Ready", is_ready, Some(if are_ready { "ReadinessGatesNotReady" } else { unready })),
    ];
    let conditions = conditions.map(|(kind, holds, reason)| {
        let status = if holds { "True" } else { "False" };
        let since = shows(&shown, kind, status).and_then(|old| old.last_transition_time.clone());
        PodCondition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.filter(|_| !holds).map(String::from),
            last_transition_time: since.or(Some(now.clone())),
            ..PodCondition::default()
        }
    });
    let waiting = match &report.fault {
        Some(fault) => waiting(fault.code.reason(), Some(fault.to_string())),
        None => waiting(if is_initialized { "ContainerCreating" } else { "PodInitializing" }, None),
    };
    let statuses = |members: &[Member]| {
        let statuses = members.iter().map(|member| member.status(&waiting, is_over, &now));
        Some(Vec::from_iter(statuses)).filter(|statuses| !statuses.is_empty())
    };
    let addresses = report.addresses.iter().map(|ip| PodIP { ip: ip.to_string() });
    let simulated = (provider == Simulated::NAME).then(|| SIMULATED.into());
    PodStatus {
        phase: Some(phase.into()),
        message: report.fault.as_ref().map(ToString::to_string).or(simulated),
        conditions: Some(conditions.into()),
        host_ip: Some(host.to_string()),
        host_ips: Some(vec![HostIP { ip: host.to_string() }]),
        pod_ip: report.addresses.first().map(ToString::to_string),
        pod_ips: Some(Vec::from_iter(addresses)).filter(|all| !all.is_empty()),
        start_time: shown.start_time.clone().or(Some(now.clone())),
        init_container_statuses: statuses(init),
        container_statuses: statuses(apps),
        ..PodStatus::default()
    }
}

/// What makes `pod` show `new`, unless it does.
pub fn patch(pod: &Pod, new: &PodStatus) -> Option<Value> {
    let is_shown = pod.status.as_ref().is_some_and(|shown| {
        let has = |ours| shown.conditions.iter().flatten().any(|theirs| theirs == ours);
        (&shown.phase, &shown.message, &shown.host_ip, &shown.pod_ips)
            == (&new.phase, &new.message, &new.host_ip, &new.pod_ips)
            && shown.init_container_statuses == new.init_container_statuses
            && shown.container_statuses == new.container_statuses
            && new.conditions.iter().flatten().all(has)
    });
    (!is_shown).then(|| {
        let mut patch = status_patch(new);
        // A merge leaves what it does not name.
        for field in ["message", "podIP", "podIPs"] {
            patch[field] = patch[field].take();
        }
        patch
    })
}

fn shows<'a>(shown: &'a PodStatus, kind: &str, status: &str) -> Option<&'a PodCondition> {
    shown.conditions.iter().flatten().find(|old| old.type_ == kind && old.status == status)
}

fn phase(pod: &Pod, shown: &PodStatus, init: &[Member], apps: &[Member]) -> &'static str {
    let failed = |it: &Member| matches!(it.instance.state, State::Exited(code) if code != Some(0));
    if restart_policy(pod) == "Never" && init.iter().any(failed) {
        "Failed"
    } else if apps.iter().all(|app| matches!(app.instance.state, State::Exited(_)) && !app.restarts)
    {
        let succeeded = apps.iter().all(|app| app.instance.state == State::Exited(Some(0)));
        if succeeded { "Succeeded" } else { "Failed" }
    } else if shown.phase.as_deref() == Some("Running")
        || apps.iter().any(|app| app.instance.state != State::Waiting)
    {
        "Running"
    } else {
        "Pending"
    }
}

fn waiting(reason: &str, message: Option<String>) -> ContainerStateWaiting {
    ContainerStateWaiting { reason: Some(reason.into()), message }
}

/// A container: what is wanted, what is reported, and what the pod shows.
struct Member<'a> {
    spec: &'a Container,
    is_init: bool,
    instance: Instance,
    /// It has exited, and will run again.
    restarts: bool,
    /// It has ended for good, and the API server would refuse to hear otherwise.
    is_final: bool,
    shown: ContainerStatus,
}

impl<'a> Member<'a> {
    fn new(
        pod: &Pod,
        shown: &PodStatus,
        spec: &'a Container,
        is_init: bool,
        mut instance: Instance,
    ) -> Self {
        let all = [&shown.init_container_statuses, &shown.container_statuses];
        let shown = all.into_iter().flatten().flatten().find(|old| old.name == spec.name);
        let shown = shown.cloned().unwrap_or_default();
        let code =
            shown.state.as_ref().and_then(|it| it.terminated.as_ref()).map(|it| it.exit_code);
        let is_final = code.is_some_and(|code| !restarts(pod, false, Some(code)));
        if is_final {
            let is_known = shown.state.iter().flat_map(|it| &it.terminated).all(is_known);
            instance.state = State::Exited(code.filter(|_| is_known));
        }
        let restarts = matches!(instance.state, State::Exited(code) if restarts(pod, is_init, code))
            && pod.metadata.deletion_timestamp.is_none();
        Self { spec, is_init, instance, restarts, is_final, shown }
    }

    fn is_running(&self) -> bool {
        self.instance.state == State::Running
    }

    fn lets_others_start(&self) -> bool {
        let mut shown = self.shown.state.iter().flat_map(|state| &state.terminated);
        match self.instance.state {
            State::Exited(Some(0)) | State::Unchecked => true,
            // To lose it does not undo what it has done.
            State::Exited(None) => !self.restarts && shown.any(|ending| ending.exit_code == 0),
            State::Running => is_sidecar(self.spec),
            State::Exited(_) | State::Waiting => false,
        }
    }

    fn status(&self, why: &ContainerStateWaiting, is_over: bool, now: &Time) -> ContainerStatus {
        if self.is_final {
            return self.shown.clone();
        }
        let id = self.instance.id.clone().or(self.shown.container_id.clone());
        let old = self.shown.state.clone().unwrap_or_default();
        let mut last = self.shown.last_state.clone().and_then(|last| last.terminated);
        let began = old.running.and_then(|running| running.started_at);
        // How the run that the pod shows has ended, or ends now with `code`.
        let ended = |code| {
            let recorded = last.clone().filter(|last| last.container_id == self.shown.container_id);
            let ending = |began| ending(&self.shown.container_id, Some(began), code, now);
            old.terminated.clone().or(began.clone().map(ending)).or(recorded)
        };
        let is_same = id == self.shown.container_id;
        // A provider may also restart a container in place.
        let is_back = self.is_running() && old.waiting.is_some();
        let replaced = ended(None).filter(|_| !is_same || is_back);
        let ends = |code| ended(code).filter(|_| is_same).unwrap_or(ending(&id, None, code, now));
        let mut state = ContainerState::default();
        let mut crash = None;
        match self.instance.state {
            State::Running if is_over => state.terminated = Some(ends(None)),
            State::Running => {
                let started_at = began.clone().filter(|_| is_same).or(Some(now.clone()));
                state.running = Some(ContainerStateRunning { started_at });
            }
            State::Exited(code) if self.restarts => {
                crash = Some(ends(code));
                let message = why.message.clone().or(Some("it is run again after a pause".into()));
                state.waiting = Some(waiting("CrashLoopBackOff", message));
            }
            State::Exited(code) => state.terminated = Some(ends(code)),
            // A status must have a code, and any other would say that the pod is not initialized.
            State::Unchecked => {
                state.terminated = Some(ContainerStateTerminated {
                    exit_code: 0,
                    reason: Some("ExitCodeUnknown".into()),
                    message: Some(UNCHECKED.into()),
                    ..ends(None)
                });
            }
            State::Waiting => {
                // So that its next run still counts as a restart.
                crash = ended(None).filter(|_| self.instance.id.is_none());
                state.waiting = Some(why.clone());
            }
        }
        let restart_count = self.shown.restart_count + i32::from(replaced.is_some());
        last = crash.or(replaced).or(last);
        let is_done = self.is_init && self.lets_others_start();
        ContainerStatus {
            name: self.spec.name.clone(),
            image: self.instance.image.clone().or(self.spec.image.clone()).unwrap_or_default(),
            container_id: id,
            ready: is_done || !self.is_init && state.running.is_some(),
            started: Some(state.running.is_some()),
            restart_count,
            state: Some(state),
            last_state: Some(ContainerState { terminated: last, ..ContainerState::default() }),
            ..ContainerStatus::default()
        }
    }
}

const UNCHECKED: &str = "it may have failed: the provider gave no exit code, and went on";
const UNKNOWN: &str = "ContainerStatusUnknown";

fn is_known(ending: &ContainerStateTerminated) -> bool {
    ending.reason.as_deref() != Some(UNKNOWN)
}

/// An exit code that is not known is the kubelet's 137, and never 0.
fn ending(
    id: &Option<String>,
    started_at: Option<Time>,
    code: Option<i32>,
    now: &Time,
) -> ContainerStateTerminated {
    let reason = code.map_or(UNKNOWN, |code| if code == 0 { "Completed" } else { "Error" });
    ContainerStateTerminated {
        container_id: id.clone(),
        exit_code: code.unwrap_or(137),
        reason: Some(reason.into()),
        started_at,
        finished_at: Some(now.clone()),
        ..ContainerStateTerminated::default()
    }
}
