//! Words a pod's state as its Kubernetes status. Pure.

use std::net::Ipv4Addr;

use berth_fault::Fault;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{
    ContainerState, ContainerStateRunning, ContainerStateTerminated, ContainerStateWaiting,
    ContainerStatus, ContainerUser, HostIP, Pod, PodCondition, PodIP, PodStatus, VolumeMountStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::observed::{Ended, Health, Hindrance, Hold, Observed, Run, Sandbox, Verdict};
use super::{Desired, Member, Role, plan, resize};
use crate::key::PodKey;
use crate::vm::guest;

/// How long a failed pull shows as `ErrImagePull`, before it shows as `ImagePullBackOff`.
const PULL_ERROR_SHOWN: SignedDuration = SignedDuration::from_secs(5);

pub const RESIZE_CONDITIONS: [&str; 2] = ["PodResizePending", "PodResizeInProgress"];

pub const CREATING: &str = "ContainerCreating";
pub const INITIALIZING: &str = "PodInitializing";

/// `previous` is the status last reported, which keeps the times of unchanged conditions.
pub fn status(
    desired: &Desired,
    observed: &Observed,
    node: Ipv4Addr,
    previous: &PodStatus,
    now: Timestamp,
) -> PodStatus {
    let view = View { desired, observed, now };
    let statuses = |roles: &[Role]| {
        let members = desired.members.iter().filter(|member| roles.contains(&member.role));
        Some(members.map(|member| view.container(member)).collect::<Vec<_>>())
            .filter(|all| !all.is_empty())
    };
    let address = match desired.host_network() {
        true => Some(node),
        false => observed
            .address
            .filter(|_| observed.sandbox != Sandbox::Partial || observed.ending.is_some()),
    };
    let (reason, message) = match &observed.verdict {
        Some(Verdict::Failed { reason, message }) => (Some(reason.clone()), Some(message.clone())),
        _ => (None, None),
    };
    let phase = view.phase();
    let mut conditions = view.conditions(phase);
    conditions.extend(view.passing_conditions());
    conditions.extend(guest::conditions(desired, observed));
    for condition in &mut conditions {
        let same = |old: &&PodCondition| {
            (&old.type_, &old.status) == (&condition.type_, &condition.status)
        };
        let since = previous
            .conditions
            .iter()
            .flatten()
            .find(same)
            .and_then(|old| old.last_transition_time.clone());
        condition.last_transition_time = since.or(Some(time(now)));
        condition.observed_generation = desired.pod.metadata.generation;
    }
    PodStatus {
        phase: Some(phase.into()),
        reason,
        message,
        conditions: Some(conditions),
        observed_generation: desired.pod.metadata.generation,
        qos_class: Some(observed.qos.name().into()),
        start_time: Some(time(observed.accepted)),
        host_ip: Some(node.to_string()),
        host_ips: Some(vec![HostIP { ip: node.to_string() }]),
        pod_ip: address.map(|address| address.to_string()),
        pod_ips: address.map(|address| vec![PodIP { ip: address.to_string() }]),
        init_container_statuses: statuses(&[Role::Init, Role::Sidecar]),
        container_statuses: statuses(&[Role::App]),
        ephemeral_container_statuses: statuses(&[Role::Ephemeral]),
        ..PodStatus::default()
    }
}

/// The status of a pod that a node with `fault` cannot begin on.
pub fn held_status(key: PodKey, pod: Pod, fault: Fault, node: Ipv4Addr) -> PodStatus {
    let (desired, now) = (Desired::new(pod), Timestamp::now());
    let mut observed = Observed::new(key, &desired, now);
    observed.sandbox_work.fail(fault.into(), now);
    status(&desired, &observed, node, &desired.pod.status.clone().unwrap_or_default(), now)
}

pub fn waiting_reason(desired: &Desired, observed: &Observed, container: &str) -> String {
    let view = View { desired, observed, now: Timestamp::now() };
    let state = desired.member(container).and_then(|member| view.container(member).state);
    state.and_then(|state| state.waiting?.reason).unwrap_or_else(|| CREATING.into())
}

/// When the status will change with nothing but time.
pub fn next_change(observed: &Observed, now: Timestamp) -> Option<Timestamp> {
    let holds = observed.containers.values().filter_map(|each| each.preparation.hold.as_ref());
    holds.filter_map(pull_backoff_begins).filter(|&time| time > now).min()
}

fn pull_backoff_begins(hold: &Hold) -> Option<Timestamp> {
    (hold.hindrance.reason == Hindrance::PULL).then(|| hold.since + PULL_ERROR_SHOWN)
}

/// Whole seconds, as the API server stores them, so that a status compares equal to its echo.
fn time(at: Timestamp) -> Time {
    Time(Timestamp::from_second(at.as_second()).unwrap_or(at))
}

struct View<'a> {
    desired: &'a Desired,
    observed: &'a Observed,
    now: Timestamp,
}

impl View<'_> {
    /// Nothing runs, and nothing will.
    fn is_over(&self) -> bool {
        self.observed.ending.is_some() && !self.observed.is_active()
    }

    fn phase(&self) -> &str {
        let Self { desired, observed, .. } = *self;
        let apps = || desired.with_role(Role::App).map(|member| observed.container(member.name()));
        match &observed.verdict {
            Some(Verdict::Settled) => desired
                .pod
                .status
                .as_ref()
                .and_then(|status| status.phase.as_deref())
                .unwrap_or("Failed"),
            None if self.is_over()
                && apps().all(|each| each.ended().is_some_and(|ended| ended.code == 0)) =>
            {
                "Succeeded"
            }
            _ if self.is_over() => "Failed",
            _ if apps().all(|each| {
                each.run.as_ref().is_some_and(|run| run.health != Health::Hooking || run.number > 0)
            }) =>
            {
                "Running"
            }
            _ => "Pending",
        }
    }

    fn is_ready(&self, member: &Member) -> bool {
        let container = self.observed.container(member.name());
        match member.role {
            Role::Init => plan::has_initialized(member, container),
            Role::Ephemeral => false,
            Role::App | Role::Sidecar => {
                container.running().is_some_and(|run| run.health == Health::Ready)
                    && !self.observed.guest.is_paused()
            }
        }
    }

    fn conditions(&self, phase: &str) -> Vec<PodCondition> {
        let Self { desired, observed, .. } = *self;
        let lacking = |roles: [Role; 2], has: &dyn Fn(&Member) -> bool| {
            let members = desired
                .members
                .iter()
                .filter(|member| roles.contains(&member.role) && !has(member));
            Some(members.map(Member::name).collect::<Vec<_>>().join(" "))
                .filter(|names| !names.is_empty())
        };
        let incomplete = lacking([Role::Init, Role::Sidecar], &|member| {
            observed.initialized || plan::has_initialized(member, observed.container(member.name()))
        });
        let incomplete = incomplete.map(|names| {
            ("ContainersNotInitialized", format!("containers with incomplete status: [{names}]"))
        });
        let unready = match phase {
            "Succeeded" => Some(("PodCompleted", String::new())),
            "Failed" => Some(("PodFailed", String::new())),
            _ => {
                lacking([Role::Sidecar, Role::App], &|member| self.is_ready(member)).map(|names| {
                    ("ContainersNotReady", format!("containers with unready status: [{names}]"))
                })
            }
        };
        let no_sandbox = (observed.sandbox != Sandbox::Ready || self.is_over()).then(|| match self
            .pod_hindrance()
        {
            Some((reason, message)) if !self.is_over() => (reason, message),
            _ => ("", String::new()),
        });
        let mut initialized = condition("Initialized", incomplete);
        if phase == "Succeeded" {
            initialized.reason = Some("PodCompleted".into());
        }
        vec![
            condition("PodReadyToStartContainers", no_sandbox),
            initialized,
            condition("Ready", unready.clone().or_else(|| self.closed_gates())),
            condition("ContainersReady", unready),
            condition("PodScheduled", None),
        ]
    }

    /// The conditions that a pod has only while they hold.
    fn passing_conditions(&self) -> impl Iterator<Item = PodCondition> {
        let Self { desired, observed, .. } = *self;
        let holds = |name, reason: Option<&str>, message| PodCondition {
            reason: reason.map(String::from),
            message,
            ..condition(name, None)
        };
        let evicted = match &observed.verdict {
            Some(verdict @ Verdict::Failed { message, .. }) if verdict.is_eviction() => {
                Some(holds("DisruptionTarget", Some("TerminationByKubelet"), Some(message.clone())))
            }
            _ => None,
        };
        let [pending, in_progress] = RESIZE_CONDITIONS;
        let pending = desired
            .pending_resize
            .as_ref()
            .map(|resize| holds(pending, Some(resize.reason), Some(resize.message.clone())));
        let failure = observed.resizing.hold.as_ref().map(|hold| hold.hindrance.fault.to_string());
        let in_progress = resize::outdated(desired, observed)
            .next()
            .map(|_| holds(in_progress, failure.as_ref().map(|_| "Error"), failure));
        [evicted, pending, in_progress].into_iter().flatten()
    }

    fn closed_gates(&self) -> Option<(&'static str, String)> {
        let set =
            self.desired.pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let closed: Vec<String> = (self.desired.spec().readiness_gates.iter().flatten())
            .filter_map(|gate| {
                let name = &gate.condition_type;
                match set
                    .clone()
                    .find(|condition| condition.type_ == *name)
                    .map(|found| found.status.as_str())
                {
                    Some("True") => None,
                    Some(other) => Some(format!(
                        "the status of pod readiness gate {name:?} is not \"True\", but {other}"
                    )),
                    None => Some(format!(
                        "corresponding condition of pod readiness gate {name:?} does not exist."
                    )),
                }
            })
            .collect();
        (!closed.is_empty()).then(|| ("ReadinessGatesNotReady", closed.join(", ")))
    }

    /// What keeps every container of the pod from starting.
    fn pod_hindrance(&self) -> Option<(&'static str, String)> {
        let volumes =
            self.observed.volumes.work.hold.as_ref().filter(|_| !self.observed.volumes.ready);
        let Hindrance { reason, fault } =
            &self.observed.sandbox_work.hold.as_ref().or(volumes)?.hindrance;
        Some((reason, fault.to_string()))
    }

    /// Why a container that should run does not, if there is more to say than "not yet".
    fn hindrance(&self, member: &Member) -> Option<(&'static str, String)> {
        let container = self.observed.container(member.name());
        if guest::is_stopped(self.desired) {
            let message = format!("`berth vm start {}` starts it", self.observed.key.name);
            return Some((berth_manifest::vm::STOPPED, message));
        }
        if let Some(hold) = &container.preparation.hold {
            let Hindrance { reason, fault } = &hold.hindrance;
            return Some(match pull_backoff_begins(hold) {
                Some(time) if time <= self.now => (
                    "ImagePullBackOff",
                    format!("Back-off pulling image {:?}: {fault}", member.image()),
                ),
                _ => (reason, fault.to_string()),
            });
        }
        if plan::restart_time(member, container).is_some() && container.backoff().is_positive() {
            let key = &self.observed.key;
            let mut message = format!(
                "back-off {:#} restarting failed container={} pod={}_{}({})",
                container.backoff(),
                member.name(),
                key.name,
                key.namespace,
                key.uid
            );
            if let Some(Run { fault: Some(why), .. }) = &container.run {
                message = format!("{message}: {why}");
            }
            return Some(("CrashLoopBackOff", message));
        }
        self.pod_hindrance()
    }

    /// kubectl shows this in place of the pod's own reason.
    fn reason_for_no_run(&self) -> &str {
        let has_init = self.desired.members.iter().any(|each| each.list() == "initContainers");
        match &self.observed.verdict {
            Some(Verdict::Failed { reason, .. }) => reason,
            _ if has_init => INITIALIZING,
            _ => CREATING,
        }
    }

    fn container(&self, member: &Member) -> ContainerStatus {
        let container = self.observed.container(member.name());
        let (run, previous) = (container.run.as_ref(), container.previous.as_ref());
        // A launch that began before the pod's end is seen through.
        let may_start = self.observed.ending.is_none() || container.launching.is_some();
        let restarts = may_start && plan::wants_to_run(self.desired, member, container);
        let waiting = |(reason, message): (&str, Option<String>)| ContainerState {
            waiting: Some(ContainerStateWaiting { reason: Some(reason.into()), message }),
            ..ContainerState::default()
        };
        let hindrance = self.hindrance(member).map(|(reason, message)| (reason, Some(message)));
        let (state, last) = match (run, hindrance) {
            (Some(run), Some(hindrance)) if restarts => (waiting(hindrance), Some(run)),
            // The API server would never let it out of `terminated`, going by the restart policy.
            (Some(run), None)
                if restarts && (run.superseded || matches!(run.health, Health::Failed(_))) =>
            {
                (waiting((CREATING, None)), Some(run))
            }
            (Some(run), _) if run.ended.is_none() && run.health == Health::Hooking => {
                (waiting((CREATING, Some("its postStart hook has not returned".into()))), previous)
            }
            (Some(run), _) => (state_of(run), previous),
            // A Job counts a pod as finished only when each of its containers is.
            (None, _)
                if self.is_over()
                    && self.desired.deletion.is_some()
                    && member.role != Role::Ephemeral =>
            {
                (terminated(&Ended::unknown(self.observed.ending.unwrap_or(self.now)), None), None)
            }
            (None, Some(hindrance)) => (waiting(hindrance), None),
            (None, None) => (waiting((self.reason_for_no_run(), None)), None),
        };
        let mounts = member.spec.volume_mounts.iter().flatten().map(|mount| VolumeMountStatus {
            name: mount.name.clone(),
            mount_path: mount.mount_path.clone(),
            read_only: mount.read_only.filter(|&read_only| read_only),
            recursive_read_only: (mount.read_only == Some(true)).then(|| {
                match mount.recursive_read_only.as_deref() {
                    Some("Enabled" | "IfPossible") => "Enabled".into(),
                    _ => "Disabled".into(),
                }
            }),
        });
        let resources = run
            .filter(|_| member.role != Role::Ephemeral)
            .map(|run| run.resources.clone().unwrap_or_default());
        ContainerStatus {
            name: member.name().into(),
            container_id: run.map(container_id),
            image: run.map_or(member.image(), |run| &run.image_name).into(),
            image_id: run.map(|run| run.image_id.clone()).unwrap_or_default(),
            ready: self.is_ready(member),
            started: Some(run.is_some_and(Run::has_started)),
            restart_count: run.map_or(0, |run| run.number.cast_signed()),
            state: Some(state),
            last_state: Some(last.map(state_of).unwrap_or_default()),
            user: run
                .and_then(|run| run.user.clone())
                .map(|user| ContainerUser { linux: Some(user) }),
            allocated_resources: run
                .and(member.spec.resources.as_ref())
                .and_then(|all| all.requests.clone()),
            resources,
            volume_mounts: Some(mounts.collect::<Vec<_>>()).filter(|mounts| !mounts.is_empty()),
            ..ContainerStatus::default()
        }
    }
}

/// True, unless there is a reason why not.
fn condition(name: &str, lack: Option<(&str, String)>) -> PodCondition {
    let status = if lack.is_some() { "False" } else { "True" };
    let (reason, message) = lack.unzip();
    PodCondition {
        type_: name.into(),
        status: status.into(),
        reason: reason.filter(|reason| !reason.is_empty()).map(String::from),
        message: message.filter(|message| !message.is_empty()),
        ..PodCondition::default()
    }
}

fn container_id(run: &Run) -> String {
    format!("berth://{}", run.id)
}

fn state_of(run: &Run) -> ContainerState {
    match &run.ended {
        Some(ended) => terminated(ended, Some(run)),
        None => ContainerState {
            running: Some(ContainerStateRunning {
                started_at: run.started.map(|started| time(started.at)),
            }),
            ..ContainerState::default()
        },
    }
}

fn terminated(ended: &Ended, run: Option<&Run>) -> ContainerState {
    let terminated = ContainerStateTerminated {
        container_id: run.map(container_id),
        exit_code: ended.code,
        reason: Some(ended.reason.clone()),
        message: ended.message.clone(),
        started_at: run.and_then(|run| run.started).map(|started| time(started.at)),
        finished_at: Some(time(ended.at)),
        signal: None,
    };
    ContainerState { terminated: Some(terminated), ..ContainerState::default() }
}

pub fn is_ready(status: Option<&PodStatus>) -> bool {
    let mut conditions = status.into_iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}
