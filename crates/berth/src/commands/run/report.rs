//! Tells on standard error how the pods of a foreground run are doing.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::time::Instant;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

use crate::summary;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Going,
    Succeeded,
    Failed,
    /// Nothing runs, and what is left cannot start.
    Stuck,
}

/// A terminal that has gone must not keep the pods from being cleaned up.
pub fn say(line: &str) {
    _ = writeln!(std::io::stderr(), "{line}");
}

pub struct Report {
    began: Instant,
    expected: usize,
    started: HashSet<String>,
    /// For each container, the last hindrance that was told.
    told: HashMap<String, String>,
}

fn name(pod: &Pod) -> &str {
    pod.metadata.name.as_deref().unwrap_or_default()
}

impl Report {
    pub fn begin(expected: usize) -> Self {
        Self { began: Instant::now(), expected, started: HashSet::new(), told: HashMap::new() }
    }

    pub fn update(&mut self, pods: &[&Pod]) -> Standing {
        for pod in pods {
            let mut apps = pod
                .status
                .iter()
                .flat_map(|status| status.container_statuses.iter().flatten())
                .peekable();
            let has_run = apps.peek().is_some() && apps.all(has_run);
            if has_run && self.started.insert(pod.metadata.uid.clone().unwrap_or_default()) {
                say(&format!(
                    "pod/{} started in {} ms",
                    name(pod),
                    self.began.elapsed().as_millis()
                ));
            }
            for container in summary::statuses(pod) {
                let Some((reason, message)) = summary::hindrance(container) else { continue };
                let line = format!("pod/{}: {}: {reason}: {message}", name(pod), container.name);
                if self
                    .told
                    .insert(format!("{}/{}", name(pod), container.name), line.clone())
                    .as_ref()
                    != Some(&line)
                {
                    say(&line);
                }
            }
        }
        if pods.iter().all(|pod| summary::is_finished(pod)) {
            // A pod that someone else deleted has not succeeded.
            let succeeded = pods.iter().filter(|pod| {
                summary::phase(pod) == "Succeeded" && pod.metadata.deletion_timestamp.is_none()
            });
            return if succeeded.count() >= self.expected.max(pods.len()) {
                Standing::Succeeded
            } else {
                Standing::Failed
            };
        }
        match pods.iter().all(|pod| summary::is_finished(pod) || is_stuck(pod)) {
            true => Standing::Stuck,
            false => Standing::Going,
        }
    }

    pub fn conclude(&self, pods: &[&Pod]) {
        for pod in pods.iter().filter(|pod| summary::phase(pod) != "Succeeded") {
            let failures = summary::statuses(pod).filter_map(|container| {
                let ended = container
                    .state
                    .as_ref()?
                    .terminated
                    .as_ref()
                    .filter(|ended| ended.exit_code != 0)?;
                let message = ended
                    .message
                    .as_ref()
                    .map(|message| format!(": {}", message.trim()))
                    .unwrap_or_default();
                Some(format!(
                    "{} exited with {} ({}){message}",
                    container.name,
                    ended.exit_code,
                    ended.reason.as_ref()?
                ))
            });
            let own = pod.status.iter().flat_map(|status| status.message.clone());
            match summary::is_finished(pod) {
                true => say(&format!(
                    "pod/{} failed: {}",
                    name(pod),
                    own.chain(failures).collect::<Vec<_>>().join("; ")
                )),
                false => say(&format!("pod/{} cannot start", name(pod))),
            }
        }
        if pods.len() < self.expected {
            say("some pods were deleted before they had finished");
        }
    }
}

fn has_run(container: &ContainerStatus) -> bool {
    let mut states = container.state.iter().chain(&container.last_state);
    states.any(|state| {
        state.running.is_some()
            || state.terminated.as_ref().is_some_and(|ended| ended.started_at.is_some())
    })
}

/// A container that crashes has started, and may yet succeed.
fn is_held(container: &ContainerStatus) -> bool {
    summary::hindrance(container).is_some_and(|(reason, _)| match reason {
        "CrashLoopBackOff" => !has_run(container),
        // It waits for `berth vm start`.
        reason => reason != berth_manifest::vm::STOPPED,
    })
}

/// Running, or on its way to that with nothing but time in between.
fn is_active(container: &ContainerStatus) -> bool {
    let Some(state) = &container.state else { return false };
    let reason = state.waiting.as_ref().and_then(|waiting| waiting.reason.as_deref());
    state.running.is_some()
        || (!is_held(container) && reason.is_some_and(|reason| reason != "PodInitializing"))
}

fn is_stuck(pod: &Pod) -> bool {
    // A sidecar that has done its part only waits for the others.
    let waits =
        |each: &ContainerStatus| each.started == Some(true) && summary::is_sidecar(pod, &each.name);
    summary::statuses(pod).any(is_held)
        && !summary::statuses(pod).any(|each| is_active(each) && !waits(each))
}
