//! The events that still say something about a pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::ResourceExt;

use super::Snapshot;
use super::pod::PodExt;

/// These are over once the pod has its sandbox. Only the last of each tells the present cause.
const OF_THE_SANDBOX: [&str; 5] = [
    "FailedCreatePodSandBox",
    "FailedCreatePodContainer",
    "FailedMount",
    "FailedAttachVolume",
    "NetworkNotReady",
];
/// Pods that run well have these too.
const HARMLESS: [&str; 5] = [
    "DNSConfigForming",
    "FailedScheduling",
    "FailedToRetrieveImagePullSecret",
    "MissingClusterDNS",
    "NodeNotReady",
];

pub fn reason(event: &Event) -> &str {
    event.reason.as_deref().unwrap_or_default()
}

pub fn message(event: &Event) -> &str {
    event.message.as_deref().unwrap_or_default().trim()
}

pub fn is_warning(event: &Event) -> bool {
    event.type_.as_deref() == Some("Warning")
}

fn last_seen(event: &Event) -> Option<Timestamp> {
    let in_series = event.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
    let precise = in_series.or(event.event_time.as_ref()).map(|time| time.0);
    precise.max(event.last_timestamp.as_ref().map(|time| time.0))
}

impl Snapshot {
    pub(super) fn add_events(&mut self, mut events: Vec<Event>) {
        // Times are whole seconds, within which a failure follows the step that it ends.
        events.sort_by_key(|event| (last_seen(event), is_warning(event)));
        for event in events {
            let uid = event.involved_object.uid.clone().unwrap_or_default();
            self.events.entry(uid).or_default().push(event);
        }
    }

    pub(super) fn events_of(&self, object: &impl ResourceExt) -> &[Event] {
        // The kubelet knows a static pod by another uid than its mirror has.
        let mirrored = object.annotations().get("kubernetes.io/config.mirror");
        let mut uids = mirrored.into_iter().chain(&object.meta().uid);
        uids.find_map(|uid| self.events.get(uid)).map_or(&[], Vec::as_slice)
    }

    /// Oldest first.
    pub(super) fn current_events(&self, pod: &Pod) -> Vec<&Event> {
        let all = self.events_of(pod);
        let is_current = |&(at, event): &(usize, &Event)| match reason(event) {
            reason if HARMLESS.contains(&reason) => false,
            // Every restart of a node replaces its sandboxes once.
            "SandboxChanged" => event.count.unwrap_or(1) > 2,
            own if OF_THE_SANDBOX.contains(&own) => {
                // Volumes come before the network, so a later failure of any of these ends it.
                let ends_it =
                    |later: &Event| OF_THE_SANDBOX.contains(&reason(later)) && !is_vague(later);
                !pod.has_sandbox() && !all[at + 1..].iter().any(ends_it)
            }
            _ => true,
        };
        all.iter().enumerate().filter(is_current).map(|(_, event)| event).collect()
    }
}

/// Older kubelets add this every two minutes, beside the event that has the cause.
pub fn is_vague(event: &Event) -> bool {
    message(event).starts_with("Unable to attach or mount volumes")
}
