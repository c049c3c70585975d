//! A pod as it is. This is also its record, written before each step that makes something,
//! so that a new daemon can find all of it. What is only in flight is left out.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use berth_fault::Fault;
use berth_runtime::{ContainerId, Started};
use berth_state::{Durability, Record};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStatus, LinuxContainerUser, ResourceRequirements};
use serde::{Deserialize, Serialize};

use super::Desired;
use crate::key::PodKey;
use crate::network::HostPort;
use crate::resources::{Allowance, Qos};
use crate::share::Share;
use crate::vm::guest::Guest;

/// The kubelet's back-off for crashes and pulls: 10 s, doubling to 5 minutes.
const FIRST_BACKOFF: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_BACKOFF: SignedDuration = SignedDuration::from_mins(5);

/// A container that ran this long starts its back-off afresh.
const HEALTHY_RUN: SignedDuration = SignedDuration::from_mins(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observed {
    pub key: PodKey,
    pub qos: Qos,
    pub accepted: Timestamp,
    pub sandbox: Sandbox,
    /// What the pod's cgroup has been given.
    pub allowance: Allowance,
    /// What it requests, which stays taken for as long as its source is out of touch.
    #[serde(default)]
    pub share: Share,
    /// Stays after the sandbox has gone, for the status of a finished pod.
    pub address: Option<Ipv4Addr>,
    #[serde(default)]
    pub host_ports: Vec<HostPort>,
    /// Set once the init containers have all done their part in this sandbox.
    pub initialized: bool,
    /// When the pod began to stop.
    pub ending: Option<Timestamp>,
    pub verdict: Option<Verdict>,
    pub containers: BTreeMap<String, Container>,
    #[serde(default, skip_serializing_if = "Guest::is_blank")]
    pub guest: Guest,
    #[serde(skip)]
    pub sandbox_work: Work,
    #[serde(skip)]
    pub volumes: Volumes,
    #[serde(skip)]
    pub resizing: Work,
}

impl Record for Observed {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

/// The pod's namespaces, address, cgroup and mounts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sandbox {
    Absent,
    /// Any part of it may exist.
    Partial,
    Ready,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volumes {
    /// They have all been written at least once.
    pub ready: bool,
    /// When they must next be written. `None` while they are current.
    pub stale_at: Option<Timestamp>,
    pub work: Work,
}

/// An end that the pod's own containers did not choose.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The node ends the pod, or turns it down.
    Failed { reason: String, message: String },
    /// The source already shows a final phase, which must stand.
    Settled,
}

impl Verdict {
    pub const EVICTED: &str = "Evicted";

    pub fn is_eviction(&self) -> bool {
        matches!(self, Self::Failed { reason, .. } if reason == Self::EVICTED)
    }
}

/// A job that can fail, and is then tried again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Work {
    pub busy: bool,
    /// Stays while the next attempt runs, so that the reason never flickers out of the status.
    pub hold: Option<Hold>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub hindrance: Hindrance,
    pub failures: u32,
    pub since: Timestamp,
    pub retry_at: Timestamp,
}

/// A fault, under the reason that the pod's status gives for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Hindrance {
    pub reason: &'static str,
    pub fault: Fault,
}

impl Hindrance {
    pub const PULL: &str = "ErrImagePull";

    /// For the failures that Kubernetes has its own word for, which tools match on.
    pub fn called(reason: &'static str) -> impl Fn(Fault) -> Self {
        move |fault| Self { reason, fault }
    }
}

impl From<Fault> for Hindrance {
    fn from(fault: Fault) -> Self {
        Self { reason: fault.code.reason(), fault }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    /// A run that has been asked for, and may or may not have started.
    pub launching: Option<Run>,
    pub run: Option<Run>,
    pub previous: Option<Run>,
    /// How many runs in a row have ended soon after they began.
    pub short_runs: u32,
    /// Fetching the image and working out the spec.
    #[serde(skip)]
    pub preparation: Work,
    #[serde(skip)]
    pub prepared: bool,
}

/// One run of a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: ContainerId,
    /// The restart count.
    pub number: u32,
    /// As the spec named it.
    pub image: String,
    pub image_name: String,
    pub image_id: String,
    pub user: Option<LinuxContainerUser>,
    pub resources: Option<ResourceRequirements>,
    pub stop_signal: i32,
    /// `None` if its program could not be executed.
    pub started: Option<Started>,
    pub health: Health,
    pub stop: Option<Stop>,
    pub ended: Option<Ended>,
    /// Why it ended, if it never got to do its work and the node knows the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<Fault>,
    /// It must run again at once, whatever the restart policy and its exit code.
    pub superseded: bool,
    pub remains: Remains,
}

/// How far a running container has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// Its postStart hook has not returned.
    Hooking,
    /// Its startup probe has not passed.
    Starting,
    Unready,
    Ready,
    /// A hook or a probe has failed it, and it has this many seconds to stop.
    Failed(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub deadline: Timestamp,
    pub stage: StopStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopStage {
    /// Its preStop hook runs.
    Hooking,
    Hooked,
    Signalled(Timestamp),
    Killed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    pub code: i32,
    pub reason: String,
    pub message: Option<String>,
    pub at: Timestamp,
}

/// A run's cgroup and root filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Remains {
    Present,
    Going,
    Gone,
}

impl Observed {
    /// A pod that this node has no record of. If it has run here all the same, and the record was
    /// lost, its status tells which containers must not run again.
    pub fn new(key: PodKey, desired: &Desired, now: Timestamp) -> Self {
        let status = desired.pod.status.as_ref();
        let known = status.into_iter().flat_map(|status| {
            [
                &status.init_container_statuses,
                &status.container_statuses,
                &status.ephemeral_container_statuses,
            ]
        });
        let recall = |status: &ContainerStatus| {
            let run = Run::recalled(status, desired.member(&status.name)?.image(), now)?;
            Some((status.name.clone(), Container { run: Some(run), ..Container::default() }))
        };
        Self {
            key,
            qos: Qos::of(desired),
            accepted: status
                .and_then(|status| status.start_time.as_ref())
                .map_or(now, |time| time.0),
            sandbox: Sandbox::Absent,
            allowance: Allowance::default(),
            share: Share::of(desired),
            address: None,
            host_ports: HostPort::all_of(desired),
            initialized: false,
            ending: None,
            verdict: desired.is_settled().then_some(Verdict::Settled),
            containers: known.flatten().flatten().filter_map(recall).collect(),
            guest: Guest::default(),
            sandbox_work: Work::default(),
            volumes: Volumes::default(),
            resizing: Work::default(),
        }
    }

    pub fn container(&self, name: &str) -> &Container {
        const NONE: Work = Work { busy: false, hold: None };
        static NEW: Container = Container {
            launching: None,
            run: None,
            previous: None,
            short_runs: 0,
            preparation: NONE,
            prepared: false,
        };
        self.containers.get(name).unwrap_or(&NEW)
    }

    pub fn container_mut(&mut self, name: &str) -> &mut Container {
        self.containers.entry(name.into()).or_default()
    }

    /// The latest run of any container, if it is `id`.
    pub fn run_mut(&mut self, id: &ContainerId) -> Option<&mut Run> {
        self.containers.values_mut().filter_map(|each| each.run.as_mut()).find(|run| run.id == *id)
    }

    /// Every container that may exist in the runtime.
    pub fn container_ids(&self) -> impl Iterator<Item = &ContainerId> {
        let runs = self.containers.values().flat_map(|each| each.launching.iter().chain(&each.run));
        runs.filter(|run| run.remains != Remains::Gone).map(|run| &run.id)
    }

    pub fn leased_address(&self) -> Option<Ipv4Addr> {
        self.address.filter(|_| self.sandbox != Sandbox::Absent)
    }

    /// Whether any container runs, or may be about to.
    pub fn is_active(&self) -> bool {
        self.containers.values().any(|each| each.launching.is_some() || each.running().is_some())
    }

    /// Whether the pod has stopped for good, and holds nothing but its logs.
    pub fn is_over(&self) -> bool {
        self.ending.is_some() && self.sandbox == Sandbox::Absent
    }

    /// The namespaces are gone, as after a reboot.
    pub fn lose_sandbox(&mut self) {
        if self.sandbox == Sandbox::Ready {
            self.sandbox = Sandbox::Partial;
        }
    }

    /// Something that the pod reads has changed, so whatever waits on it may now go ahead.
    pub fn inputs_changed(&mut self, now: Timestamp) {
        self.volumes.stale_at = Some(now);
        self.holds().for_each(|hold| hold.retry_at = now);
    }

    /// Something on the node has been freed or mended, which is no reason to ask a registry again.
    pub fn retry(&mut self, now: Timestamp) {
        let local = self.holds().filter(|hold| hold.hindrance.reason != Hindrance::PULL);
        local.for_each(|hold| hold.retry_at = now);
    }

    pub fn holds(&mut self) -> impl Iterator<Item = &mut Hold> {
        let preparations = self.containers.values_mut().map(|each| &mut each.preparation);
        preparations
            .chain([&mut self.sandbox_work, &mut self.volumes.work, &mut self.resizing])
            .filter_map(|work| work.hold.as_mut())
    }
}

fn doubling(first: SignedDuration, doublings: u32, longest: SignedDuration) -> SignedDuration {
    (first * (1 << doublings.min(16))).min(longest)
}

impl Work {
    pub fn succeed(&mut self) {
        *self = Self::default();
    }

    /// Whether failing with `hindrance` deserves an event. One that is tried every second does
    /// only every few minutes, which keeps it in `kubectl describe` as older events expire.
    pub fn is_worth_telling(&self, hindrance: &Hindrance) -> bool {
        let same = self.hold.as_ref().filter(|hold| hold.hindrance == *hindrance);
        same.is_none_or(|hold| hindrance.reason == Hindrance::PULL || hold.failures % 200 == 0)
    }

    pub fn fail(&mut self, hindrance: Hindrance, now: Timestamp) {
        let same = self.hold.take().filter(|hold| hold.hindrance.reason == hindrance.reason);
        let failures = same.map_or(0, |hold| hold.failures) + 1;
        let delay = match hindrance.reason {
            Hindrance::PULL => doubling(FIRST_BACKOFF, failures - 1, LONGEST_BACKOFF),
            // These cost nothing to try, and most repairs send no signal.
            _ => doubling(
                SignedDuration::from_millis(250),
                failures - 1,
                SignedDuration::from_secs(1),
            ),
        };
        *self = Self {
            busy: false,
            hold: Some(Hold { hindrance, failures, since: now, retry_at: now + delay }),
        };
    }
}

impl Container {
    pub fn running(&self) -> Option<&Run> {
        self.run.as_ref().filter(|run| run.ended.is_none())
    }

    pub fn ended(&self) -> Option<&Ended> {
        self.run.as_ref()?.ended.as_ref()
    }

    /// The launch is over, and is now the latest run.
    pub fn launched(&mut self, started: Option<Started>) {
        if let Some(run) = self.launching.take() {
            self.previous = self.run.replace(Run { started, ..run });
            self.preparation.succeed();
        }
    }

    pub fn end(&mut self, ended: Ended) {
        let Some(run) = &mut self.run else { return };
        let lasted = run.started.map(|started| ended.at.duration_since(started.at));
        if run.superseded || lasted.is_some_and(|lasted| lasted >= HEALTHY_RUN) {
            self.short_runs = 0;
        }
        self.short_runs += u32::from(!run.superseded);
        run.ended = Some(ended);
    }

    /// How long it must wait after its last exit. The first restart is immediate.
    pub fn backoff(&self) -> SignedDuration {
        match self.short_runs.checked_sub(2) {
            Some(doublings) => doubling(FIRST_BACKOFF, doublings, LONGEST_BACKOFF),
            None => SignedDuration::ZERO,
        }
    }
}

impl Run {
    pub fn new(image: &str) -> Self {
        Self {
            id: ContainerId::random(),
            number: 0,
            image: image.into(),
            image_name: image.into(),
            image_id: String::new(),
            user: None,
            resources: None,
            stop_signal: rustix::process::Signal::TERM.as_raw(),
            started: None,
            health: Health::Ready,
            stop: None,
            ended: None,
            fault: None,
            superseded: false,
            remains: Remains::Present,
        }
    }

    /// The last run that a status tells of. It cannot be running, or there would be a record.
    fn recalled(status: &ContainerStatus, image: &str, now: Timestamp) -> Option<Self> {
        let state = status.state.as_ref()?;
        let last = status.last_state.as_ref().and_then(|last| last.terminated.as_ref());
        let ended = match state.terminated.as_ref().or(last) {
            _ if state.running.is_some() => Ended::unknown(now),
            Some(ended) => Ended {
                code: ended.exit_code,
                reason: ended.reason.clone().unwrap_or_default(),
                message: ended.message.clone(),
                at: ended.finished_at.as_ref().map_or(now, |time| time.0),
            },
            None => return None,
        };
        Some(Self {
            number: status.restart_count.try_into().unwrap_or(0),
            image_id: status.image_id.clone(),
            ended: Some(ended),
            remains: Remains::Gone,
            ..Self::new(image)
        })
    }

    pub fn is_signalled(&self) -> bool {
        self.stop.is_some_and(|stop| matches!(stop.stage, StopStage::Signalled(_)))
    }

    pub fn has_started(&self) -> bool {
        self.ended.is_none() && matches!(self.health, Health::Unready | Health::Ready)
    }
}

impl Ended {
    /// The kubelet's words for an exit that no one saw. Never a success.
    pub fn unknown(at: Timestamp) -> Self {
        let message = Some("The container could not be located, and its exit code is lost".into());
        Self { code: 137, reason: "ContainerStatusUnknown".into(), message, at }
    }
}
