//! All that was said of a stuck pod, and which of it may be quoted.

use berth_fault::Code;
use k8s_openapi::api::core::v1::{Event, Pod};

use super::events::{self, message, reason};
use super::pod::PodExt;
use super::trouble::Trouble;
use super::{Snapshot, output, own};
use crate::{Finding, log};

/// Events that repeat what a command in the container printed.
const WITH_OUTPUT: [&str; 3] = ["Unhealthy", "FailedPostStartHook", "FailedPreStopHook"];
const MAX_QUOTE: usize = 600;

/// Something that was said of the pod.
pub struct Remark {
    pub reason: String,
    pub message: String,
    is_warning: bool,
    /// It has what a container printed, which may be a Secret.
    is_private: bool,
}

/// All that is known of a stuck pod.
pub struct Chart<'a> {
    pub snapshot: &'a Snapshot,
    pub pod: &'a Pod,
    pub trouble: Trouble<'a>,
    pub events: Vec<&'a Event>,
    /// Oldest first: the events, then the status.
    pub remarks: Vec<Remark>,
    pub log: Option<Remark>,
}

impl<'a> Chart<'a> {
    pub fn new(snapshot: &'a Snapshot, pod: &'a Pod, trouble: Trouble<'a>) -> Self {
        let has_secrets = |name: &str| {
            pod.container(name).is_some_and(|container| output::is_given_secrets(pod, container))
        };
        let any_has_secrets = pod.containers().any(|container| has_secrets(&container.name));
        let remark = |reason: Option<&str>, message: &str, is_private| Remark {
            reason: reason.unwrap_or("Failed").into(),
            message: output::without_literals(pod, message.trim()),
            is_warning: true,
            is_private,
        };
        let events = snapshot.current_events(pod);
        let of_event = |event: &&Event| {
            let is_private = any_has_secrets && WITH_OUTPUT.contains(&reason(event));
            let remark = remark(Some(reason(event)), message(event), is_private);
            Remark { is_warning: events::is_warning(event), ..remark }
        };
        let mut remarks: Vec<_> = events.iter().map(of_event).collect();
        for waiting in pod.statuses().filter_map(|status| status.state.as_ref()?.waiting.as_ref()) {
            let message = waiting.message.iter();
            remarks.extend(message.map(|it| remark(waiting.reason.as_deref(), it, false)));
        }
        if let Trouble::Crashing(status, ended) = trouble {
            let is_private =
                has_secrets(&status.name) && ended.reason.as_deref() != Some("StartError");
            let message = ended.message.iter();
            remarks.extend(message.map(|it| remark(ended.reason.as_deref(), it, is_private)));
        }
        if let Some(status) = &pod.status {
            remarks.extend(
                status.message.iter().map(|it| remark(status.reason.as_deref(), it, false)),
            );
        }
        let log = match trouble {
            Trouble::Crashing(status, _) | Trouble::Unready(status) => (snapshot
                .log(pod, &status.name))
            .map(|text| remark(None, text, has_secrets(&status.name))),
            _ => None,
        };
        Self { snapshot, pod, trouble, events, remarks, log }
    }

    /// Newest first, back to the last time that a container started.
    pub fn warnings(&self) -> impl Iterator<Item = &Remark> {
        let recent = self.remarks.iter().rev().take_while(|remark| remark.reason != "Started");
        recent.filter(|remark| remark.is_warning)
    }

    pub fn in_berths_words(&self) -> Option<Finding> {
        let public = self.warnings().filter(|remark| !remark.is_private);
        let found = public.filter_map(|remark| own::read(&remark.reason, &remark.message));
        found.min_by_key(|finding| finding.code == Code::Unknown)
    }

    /// As `kubectl describe` and `kubectl logs` would show it.
    fn paste(&self, with_private: bool) -> String {
        let shown = |remark: &&Remark| with_private || !remark.is_private;
        let mut paste = String::new();
        for Remark { reason, message, is_warning, .. } in self.remarks.iter().filter(shown) {
            paste +=
                &format!("{} {reason} {message}\n", if *is_warning { "Warning" } else { "Normal" });
        }
        if let Trouble::Crashing(_, ended) = self.trouble {
            paste += &format!("$ kubectl describe\nExit Code: {}\n", ended.exit_code);
        }
        for log in self.log.iter().filter(shown) {
            paste += &format!("$ kubectl logs\n{}\n", log.message);
        }
        paste
    }

    pub fn in_catalogue(&self) -> Option<Finding> {
        let (whole, public) = (self.paste(true), self.paste(false));
        let mut finding = log::known_fault(&whole)?;
        if whole != public {
            let in_public = log::recognise(&public).filter(|found| found.code == finding.code);
            finding.evidence = in_public.map_or_else(|| vec![self.withheld()], |it| it.evidence);
        }
        finding.evidence.truncate(1);
        finding.fix = finding.fix.replace(" POD ", &format!(" {} ", self.pod.arguments()));
        Some(finding)
    }

    fn withheld(&self) -> String {
        format!("what {} prints is not quoted, since it is given Secrets", self.pod.label())
    }

    pub fn quote(&self, remark: &Remark, text: &str) -> String {
        if remark.is_private {
            return self.withheld();
        }
        // Before it is cut, since half a secret has neither its name nor its shape.
        let text = crate::redact::redact(text);
        let end = text.floor_char_boundary(MAX_QUOTE);
        format!("{}{}", &text[..end], if end < text.len() { "..." } else { "" })
    }
}
