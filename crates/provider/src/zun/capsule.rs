//! A capsule as Zun lists it, and what that says of its pod.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_manifest::FieldPath;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::Value;

use super::template::size;
use crate::report::{containers, restart_policy, restarts};
use crate::{Instance, Report, State};

#[cfg(test)]
mod tests;

/// The cluster and the node that made a capsule.
pub const OWNER_LABEL: &str = "berth/owner";
pub const UID_LABEL: &str = "berth/pod-uid";
pub const NAME_LABEL: &str = "berth/pod";

/// For scheduling and pulls.
const CREATION: Duration = Duration::from_secs(30 * 60);
/// How long Zun itself waits for each, with the capsule still `Creating`.
const INIT_CONTAINER: Duration = Duration::from_secs(60 * 60);

/// It takes anyone's capsule, so that a stranger's cannot break the list.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Capsule {
    pub uuid: String,
    labels: Value,
    status: Option<String>,
    status_reason: Option<String>,
    /// By network.
    addresses: Option<BTreeMap<String, Vec<Value>>>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Container {
    uuid: String,
    image: Option<String>,
    status: Option<String>,
    status_reason: Option<String>,
    status_detail: Option<String>,
    cpu: Option<f64>,
    memory: Option<String>,
}

impl Capsule {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels[key].as_str()
    }

    /// Whether the pod's status has one of its containers.
    pub fn is_shown_by(&self, pod: &Pod) -> bool {
        let lists =
            pod.status.iter().flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
        let mut ids = lists.flatten().flatten().filter_map(|it| it.container_id.as_ref());
        ids.any(|id| self.members().any(|member| member.id() == *id))
    }

    /// Nothing shows that a host has taken it up.
    pub fn is_only_stored(&self) -> bool {
        self.is_creating() && !self.has_run()
    }

    /// Its `report`, unless it is still `Creating` at an `age` when it cannot be.
    /// It then counts as one in error.
    pub fn report_at(&self, pod: &Pod, age: Duration) -> (Report, bool) {
        let limit = self.init_containers.iter().fold(CREATION, |sum, _| sum + INIT_CONTAINER);
        if !self.is_creating() || age <= limit {
            return self.report(pod);
        }
        let (report, is_spent) = Self { status: Some("Error".into()), ..self.clone() }.report(pod);
        let words = format!("it is still Creating after {} minutes", limit.as_secs() / 60);
        let fault = Some(reading("Zun has not started the capsule".into(), &words));
        (Report { fault, ..report }, is_spent)
    }

    /// Also says whether the pod needs another capsule in place of this one.
    fn report(&self, pod: &Pod) -> (Report, bool) {
        let status = self.status.as_deref().unwrap_or("Unknown");
        let is_dead = matches!(status, "Error" | "Dead" | "Stopped" | "Deleting" | "Deleted");
        let is_steady = matches!(status, "Creating" | "Created" | "Running");
        let is_last = self.has_run() && restart_policy(pod) == "Never";
        let instances = self.members().enumerate().map(|(place, member)| Instance {
            id: Some(member.id()),
            image: member.image.clone(),
            // What Zun says of a container can be older than what it says of the capsule.
            state: match member.state() {
                State::Running if is_dead => State::Exited(None),
                State::Waiting if is_dead && is_last => State::Exited(None),
                State::Running if !is_steady => State::Waiting,
                State::Exited(None)
                    if place < self.init_containers.len()
                        && member.status.as_deref() == Some("Stopped") =>
                {
                    State::Unchecked
                }
                state => state,
            },
        });
        let instances: Vec<_> = instances.collect();
        let mut members = containers(pod).zip(&instances);
        let needs_restart = members.any(|((_, is_init), instance)| {
            matches!(instance.state, State::Exited(code) if restarts(pod, is_init, code))
        });
        let mut report = Report { addresses: self.addresses(), instances, ..Report::default() };
        let reasons = self.members().map(|member| &member.status_reason);
        let reason =
            [&self.status_reason].into_iter().chain(reasons).flatten().find(|it| !it.is_empty());
        let summary = format!("Zun reports the capsule as {status}");
        let is_up = report.instances.iter().all(|instance| instance.state != State::Waiting);
        match reason {
            Some(reason) if status == "Running" && is_up => {
                report.notices.push(reading(summary, reason))
            }
            Some(reason) => report.fault = Some(reading(summary, reason)),
            None if is_steady || is_up => {}
            None => report.fault = Some(reading(summary, "it gives no status_reason")),
        }
        report.notices.extend(self.edits(pod));
        (report, needs_restart || is_dead && !is_last)
    }

    fn is_creating(&self) -> bool {
        self.status.as_deref() == Some("Creating")
    }

    fn has_run(&self) -> bool {
        self.members().any(|member| member.state() != State::Waiting)
    }

    fn members(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }

    fn addresses(&self) -> Vec<IpAddr> {
        let ports = self.addresses.iter().flatten().flat_map(|(_, ports)| ports);
        let all = ports.filter_map(|port| port["addr"].as_str()?.parse().ok());
        [IpAddr::is_ipv4, IpAddr::is_ipv6].iter().filter_map(|is| all.clone().find(is)).collect()
    }

    /// What has been changed in the pod since.
    fn edits(&self, pod: &Pod) -> Option<Fault> {
        let mut fields = Vec::new();
        for (place, ((spec, is_init), made)) in containers(pod).zip(self.members()).enumerate() {
            let path = match is_init {
                true => FieldPath::from(["spec", "initContainers"]).index(place),
                false => FieldPath::from(["spec", "containers"])
                    .index(place.saturating_sub(self.init_containers.len())),
            };
            let (cpu, memory) = size(spec);
            let is_resized = (cpu.unwrap_or(0.0) - made.cpu.unwrap_or(0.0)).abs() > 0.0005
                || memory.map(|memory| memory.to_string()) != made.memory;
            fields.extend((spec.image != made.image).then(|| path.key("image").to_string()));
            fields.extend(is_resized.then(|| path.key("resources").to_string()));
        }
        if pod.spec.iter().any(|spec| spec.ephemeral_containers.is_some()) {
            fields.push("spec.ephemeralContainers".into());
        }
        // A pod that has it from the start gets no capsule.
        if pod.spec.iter().any(|spec| spec.active_deadline_seconds.is_some()) {
            fields.push("spec.activeDeadlineSeconds".into());
        }
        (!fields.is_empty()).then(|| {
            let summary = format!("Zun cannot honour a change to {}", fields.join(", "));
            Fault::new(Code::ProviderLacksPodFeature, summary)
                .evidence("a capsule stays as it was made")
                .fix("replace the pod")
        })
    }
}

impl Container {
    fn id(&self) -> String {
        format!("zun://{}", self.uuid)
    }

    fn state(&self) -> State {
        match self.status.as_deref() {
            Some("Running") => State::Running,
            Some("Stopped" | "Error" | "Dead" | "Deleted") => State::Exited(self.exit_code()),
            _ => State::Waiting,
        }
    }

    /// Zun has it only in words, such as `Exited(3) 5 seconds ago`.
    fn exit_code(&self) -> Option<i32> {
        self.status_detail.as_deref()?.strip_prefix("Exited(")?.split_once(')')?.0.parse().ok()
    }
}

/// Zun's own `words`, with the doctor's cause and fix if it knows them.
pub fn reading(summary: String, words: &str) -> Fault {
    let mut quoted = berth_doctor::redact(words.trim().trim_end_matches('.'));
    quoted.truncate(quoted.floor_char_boundary(600));
    let fault = match berth_doctor::log::known_fault(words) {
        Some(finding) => Fault::new(finding.code, finding.summary).fix(finding.fix),
        None => Fault::new(Code::ProviderPodFailed, &summary)
            .fix("correct what Zun names, or ask the cloud's operator; berth tries again"),
    };
    match fault.summary == summary {
        true => fault.evidence(quoted),
        false => fault.evidence(format!("{summary}: {quoted}")),
    }
}
