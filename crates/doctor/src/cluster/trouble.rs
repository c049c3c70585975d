//! Whether a pod's status shows it to be stuck, and at which step.

use berth_manifest::vm::{self, Power};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, Probe};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::pod::PodExt;

/// Seconds that a step may take with no complaint from anyone.
pub const PATIENCE: i64 = 60;
/// An init container may have real work to do.
const INIT_PATIENCE: i64 = 300;
/// The kubelet forgets a container's crashes after a run of this length.
const STABLE_RUN: i64 = 600;

#[derive(Clone, Copy)]
pub enum Trouble<'a> {
    Unscheduled,
    /// It may only be starting: its events and its age tell.
    Waiting,
    Crashing(&'a ContainerStatus, &'a ContainerStateTerminated),
    /// It runs, but fails a probe or is an init container that does not end.
    Unready(&'a ContainerStatus),
    /// The node or the control plane gave it up, or holds its Ready condition down.
    Disowned,
    Terminating,
}

pub fn seconds_since(time: Option<&Time>, now: Timestamp) -> i64 {
    time.map_or(0, |time| now.duration_since(time.0).as_secs())
}

pub fn of(pod: &Pod, now: Timestamp) -> Option<Trouble<'_>> {
    if let Some(deadline) = &pod.metadata.deletion_timestamp {
        return (seconds_since(Some(deadline), now) > PATIENCE).then_some(Trouble::Terminating);
    }
    if pod.phase() == "Succeeded" {
        return None;
    }
    // It is as it was asked to be.
    let power = pod.condition(vm::RUNNING_CONDITION).and_then(|it| it.reason.as_deref());
    let asked = Power::of(&pod.metadata).ok().filter(|&asked| asked != Power::Running);
    if power.is_some() && power == asked.map(Power::name) {
        return None;
    }
    // Under `berth run` a pod may have a status and no node.
    if pod.node().is_none() && pod.phase() == "Pending" && pod.statuses().next().is_none() {
        return Some(Trouble::Unscheduled);
    }
    let has_verdict = pod.status.as_ref().is_some_and(|status| status.reason.is_some());
    if pod.phase() == "Failed" && has_verdict {
        return Some(Trouble::Disowned);
    }
    let crash = |status| Some(Trouble::Crashing(status, crash(status, now)?));
    if let Some(crashing) = pod.statuses().find_map(crash) {
        return Some(crashing);
    }
    if pod.is_ready() {
        return None;
    }
    if let Some(unready) = pod.statuses().find(|status| is_overdue(pod, status, now)) {
        return Some(Trouble::Unready(unready));
    }
    let runs = |status: &ContainerStatus| status.state.iter().any(|it| it.running.is_some());
    let mut awaited = pod.statuses().filter(|status| !status.ready).peekable();
    match awaited.peek() {
        Some(first) if runs(first) && pod.phase() == "Pending" && !is_held(pod) => None,
        Some(_) => awaited.any(|status| !runs(status)).then_some(Trouble::Waiting),
        None if pod.statuses().next().is_none() => Some(Trouble::Waiting),
        None => Some(Trouble::Disowned),
    }
}

/// Whether a container waits for more than its turn.
fn is_held(pod: &Pod) -> bool {
    let mut waiting = pod.statuses().filter_map(|status| status.state.as_ref()?.waiting.as_ref());
    waiting.any(|waiting| waiting.message.is_some())
}

/// The failed run that the container has not got over.
fn crash(status: &ContainerStatus, now: Timestamp) -> Option<&ContainerStateTerminated> {
    let state = status.state.as_ref()?;
    if let Some(ended) = &state.terminated {
        return (ended.exit_code != 0).then_some(ended);
    }
    let last = status.last_state.as_ref()?.terminated.as_ref()?;
    if let Some(waiting) = &state.waiting {
        let is_launch =
            matches!(waiting.reason.as_deref()?, "CrashLoopBackOff" | "RunContainerError");
        return is_launch.then_some(last);
    }
    // Between two crashes it runs, and may even be ready. It counts until it outlives its last run.
    let lasted = seconds_since(last.started_at.as_ref(), last.finished_at.as_ref()?.0);
    let running = seconds_since(state.running.as_ref()?.started_at.as_ref(), now);
    let is_loop = status.restart_count > 1 && last.exit_code != 0 && lasted < STABLE_RUN;
    (is_loop && running <= lasted + 1).then_some(last)
}

fn is_overdue(pod: &Pod, status: &ContainerStatus, now: Timestamp) -> bool {
    let running = status.state.as_ref().and_then(|state| state.running.as_ref());
    let (Some(running), Some(spec)) = (running, pod.container(&status.name)) else { return false };
    let allowance = |probe: &Probe| {
        let [delay, period, failures] = [
            probe.initial_delay_seconds.unwrap_or(0),
            probe.period_seconds.unwrap_or(10),
            probe.failure_threshold.unwrap_or(3),
        ]
        .map(i64::from);
        delay + period * failures
    };
    let probes = spec.startup_probe.iter().chain(&spec.readiness_probe);
    let patience = probes.map(allowance).reduce(i64::saturating_add).unwrap_or(INIT_PATIENCE);
    !status.ready && seconds_since(running.started_at.as_ref(), now) > patience
}
