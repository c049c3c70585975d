//! What is known of a pod's machine, and how its status says so. Pure.

use berth_manifest::vm::{self as api, Action, Power};
use berth_runtime::ContainerId;
use k8s_openapi::api::core::v1::PodCondition;
use serde::{Deserialize, Serialize};

use crate::pod::{Desired, Observed, Run};

/// A request is kept in the record and echoed in the status, and no good one is this long.
const LONGEST_REQUEST: usize = 200;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Guest {
    /// `None` unless QEMU runs and has been heard from.
    pub sighting: Option<Sighting>,
    /// Recorded before it is carried out, so that no daemon carries it out again.
    pub request: Option<Request>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    pub activity: Activity,
    pub kvm: bool,
    pub snapshots: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Running,
    Paused,
    /// QEMU holds the guest until a write to its disk can go through.
    DiskFull,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The annotation's value.
    pub text: String,
    pub progress: Progress,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// QEMU is at it, and the guest stands still.
    Working,
    /// This run is to end, and another to follow.
    Rebooting(ContainerId),
    Done,
    Failed(String),
}

/// What the pod asks for. A value that means nothing holds only a start, and is named then.
pub fn power(pod: &Desired) -> Power {
    if pod.is_vm() { Power::of(&pod.pod.metadata).unwrap_or_default() } else { Power::Running }
}

pub fn is_stopped(pod: &Desired) -> bool {
    power(pod) == Power::Stopped
}

fn running<'a>(desired: &Desired, observed: &'a Observed) -> Option<&'a Run> {
    observed.container(desired.members.first()?.name()).running()
}

impl Guest {
    pub fn is_blank(&self) -> bool {
        *self == Self::default()
    }

    fn progress(&self) -> Option<&Progress> {
        self.request.as_ref().map(|request| &request.progress)
    }

    pub fn is_paused(&self) -> bool {
        self.sighting.as_ref().is_some_and(|seen| seen.activity != Activity::Running)
    }

    /// Whether a probe would fail through no fault of the guest's.
    pub fn stands_still(&self, desired: &Desired) -> bool {
        let began_paused = self.sighting.is_none() && power(desired) == Power::Paused;
        began_paused || self.is_paused() || self.progress() == Some(&Progress::Working)
    }

    /// Whether `run` must end so that the machine can be stopped, or rebooted.
    pub fn must_end(&self, desired: &Desired, run: &Run) -> bool {
        matches!(self.progress(), Some(Progress::Rebooting(id)) if *id == run.id)
            || is_stopped(desired)
    }

    pub fn has_rebooted_into(&self, run: &Run) -> bool {
        matches!(self.progress(), Some(Progress::Rebooting(id)) if *id != run.id)
    }

    /// The pod's request, if it is new and its turn has come.
    pub fn next_request(&self, desired: &Desired) -> Option<String> {
        if !desired.is_vm() || self.progress() == Some(&Progress::Working) {
            return None;
        }
        let text = api::annotation(&desired.pod.metadata, api::ACTION)?;
        let text = String::from_iter(text.chars().take(LONGEST_REQUEST));
        self.request.as_ref().is_none_or(|last| last.text != text).then_some(text)
    }

    /// Ends the request that is under way, and returns it.
    pub fn conclude(&mut self, outcome: Result<(), String>) -> Option<&Request> {
        let request = self.request.as_mut()?;
        let is_open = matches!(request.progress, Progress::Working | Progress::Rebooting(_));
        is_open.then(|| {
            request.progress = outcome.map_or_else(Progress::Failed, |()| Progress::Done);
            &*request
        })
    }

    /// A new daemon cannot know how far QEMU came.
    pub fn resume(&mut self) {
        if self.progress() == Some(&Progress::Working) {
            self.conclude(Err("the node's daemon restarted, and the outcome is unknown".into()));
        }
    }
}

impl Request {
    pub fn accept(text: String, desired: &Desired, observed: &Observed) -> Self {
        let run = running(desired, observed).filter(|run| run.stop.is_none());
        let progress = match (text.parse(), run) {
            (Err(why), _) => Progress::Failed(why),
            (_, None) => Progress::Failed("the VM is not running".into()),
            (Ok(Action::Reboot), Some(run)) => Progress::Rebooting(run.id.clone()),
            (Ok(_), Some(_)) => Progress::Working,
        };
        Self { text, progress }
    }

    pub fn condition(&self) -> PodCondition {
        let (status, reason, outcome) = match &self.progress {
            Progress::Working | Progress::Rebooting(_) => ("Unknown", "InProgress", "under way"),
            Progress::Done => ("True", "Succeeded", "done"),
            Progress::Failed(why) => ("False", "Failed", why.as_str()),
        };
        condition(api::ACTION_CONDITION, status, reason, format!("{}: {outcome}", self.text))
    }
}

/// None for a pod of containers.
pub fn conditions(desired: &Desired, observed: &Observed) -> Vec<PodCondition> {
    if !desired.is_vm() {
        return Vec::new();
    }
    let Guest { sighting, request } = &observed.guest;
    let is_off = observed.ending.is_some() || is_stopped(desired);
    let reason = match (running(desired, observed), sighting.as_ref().map(|seen| seen.activity)) {
        (Some(run), _) if run.stop.is_some() => "Stopping",
        (Some(_), Some(Activity::Running)) => Power::Running.name(),
        (Some(_), Some(Activity::Paused)) => Power::Paused.name(),
        (Some(_), Some(Activity::DiskFull)) => "DiskFull",
        _ if is_off && !observed.is_active() => Power::Stopped.name(),
        _ => "Starting",
    };
    let mut notes = Vec::from_iter(Power::of(&desired.pod.metadata).err());
    if let Some(Sighting { kvm, snapshots, .. }) = sighting {
        notes.push(if *kvm { "KVM" } else { "software emulation" }.into());
        notes.extend(
            (!snapshots.is_empty()).then(|| format!("snapshots: {}", snapshots.join(", "))),
        );
    }
    let status = if reason == Power::Running.name() { "True" } else { "False" };
    let power = condition(api::RUNNING_CONDITION, status, reason, notes.join("; "));
    [power].into_iter().chain(request.as_ref().map(Request::condition)).collect()
}

fn condition(name: &str, status: &str, reason: &str, message: String) -> PodCondition {
    PodCondition {
        type_: name.into(),
        status: status.into(),
        reason: Some(reason.into()),
        message: Some(message).filter(|message| !message.is_empty()),
        ..PodCondition::default()
    }
}
