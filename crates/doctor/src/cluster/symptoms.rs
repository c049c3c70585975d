//! What is wrong with one pod, by its own status, events and log.

use berth_fault::{Code, Fault};
use berth_manifest::quantity;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, Event, Pod};
use kube::ResourceExt;

use super::chart::Chart;
use super::events::{message, reason};
use super::pod::PodExt;
use super::trouble::{self, PATIENCE, Trouble, seconds_since};
use super::{Snapshot, scheduling};
use crate::{Certainty, Finding, log};

pub fn diagnose(snapshot: &Snapshot, pod: &Pod) -> Option<Finding> {
    let trouble = trouble::of(pod, snapshot.now)?;
    if let Trouble::Unscheduled = trouble {
        return scheduling::diagnose(snapshot, pod);
    }
    let chart = Chart::new(snapshot, pod, trouble);
    let in_status = || chart.in_status().or_else(|| chart.in_events());
    (chart.in_berths_words().or_else(|| millibytes(pod)).or_else(|| chart.out_of_memory()))
        .or_else(|| chart.in_catalogue())
        .or_else(in_status)
        .or_else(|| chart.unknown())
}

impl Chart<'_> {
    fn out_of_memory(&self) -> Option<Finding> {
        let Trouble::Crashing(status, ended) = self.trouble else { return None };
        ended.reason.as_ref().filter(|reason| *reason == "OOMKilled")?;
        let resources = self.pod.container(&status.name)?.resources.as_ref();
        let limit = resources.and_then(|all| all.limits.as_ref()?.get("memory"));
        let (whose, workload) = (&status.name, self.pod.workload());
        let (cause, fix) = match limit {
            Some(limit) => (format!("outgrows its limit of {}", limit.0), "raise that limit"),
            None => {
                ("is killed when the node runs out of memory".into(), "give it a memory request")
            }
        };
        let summary = format!("the container {whose} of {workload} {cause}");
        let fault = Fault::new(Code::ContainerOutOfMemory, summary)
            .evidence(format!(
                "its last run ended as OOMKilled, after {} restarts",
                status.restart_count
            ))
            .fix(format!(
                "{fix}, or make it use less; if it takes gigabytes at once, see nofile-limit-huge"
            ));
        Some(Finding::confirmed(fault))
    }

    fn in_status(&self) -> Option<Finding> {
        let finalizers = self.pod.finalizers().join(", ");
        let runs = self.pod.statuses().flat_map(|it| &it.state).any(|it| it.running.is_some());
        if !matches!(self.trouble, Trouble::Terminating) || finalizers.is_empty() || runs {
            return None;
        }
        let fault =
            Fault::new(Code::PodHeldByFinalizer, format!("a deleted pod is kept by {finalizers}"))
                .evidence("none of its containers runs")
                .fix(format!(
                    "repair the controller that owns that finalizer; if it is gone for good, run \
                 `kubectl patch pod {} --type=merge -p '{{\"metadata\":{{\"finalizers\":null}}}}'`",
                    self.pod.arguments()
                ));
        Some(Finding::confirmed(fault))
    }

    fn in_events(&self) -> Option<Finding> {
        let is_kill =
            |event: &&Event| reason(event) == "Killing" && message(event).contains("probe");
        let status = match self.trouble {
            Trouble::Unready(status) => status,
            Trouble::Crashing(status, _) if self.events.iter().any(is_kill) => status,
            _ => return None,
        };
        let failure = self.remarks.iter().rfind(|remark| remark.reason == "Unhealthy");
        let probe = match failure {
            Some(failure) => failure.message.split(' ').next()?.to_lowercase(),
            None => self
                .pod
                .container(&status.name)?
                .readiness_probe
                .as_ref()
                .map(|_| "readiness")?
                .into(),
        };
        let (name, workload) = (&status.name, self.pod.workload());
        let summary = format!("the container {name} of {workload} fails its {probe} probe");
        let evidence = failure.map(|failure| self.quote(failure, &failure.message));
        let fault = Fault::new(Code::ProbeFailing, summary)
            .evidence(evidence.unwrap_or("it runs, and is not ready".into()))
            .fix(format!(
                "check the probe's port, path or command, allow a slow start with a startupProbe, \
                 and {}",
                self.read_log(name)
            ));
        Some(Finding::confirmed(fault))
    }

    fn read_log(&self, container: &str) -> String {
        let program = if self.snapshot.is_of_files { "berth" } else { "kubectl" };
        format!("read `{program} logs {} -c {container}`", self.pod.arguments())
    }

    fn unknown(&self) -> Option<Finding> {
        let (pod, workload) = (self.pod, self.pod.workload());
        let mut warnings =
            self.warnings().filter(|remark| !remark.message.to_lowercase().starts_with("back-off"));
        let warning =
            warnings.next().map(|it| self.quote(it, &format!("{}: {}", it.reason, it.message)));
        let last_words =
            self.log.as_ref().and_then(|log| Some(self.quote(log, &last_words(&log.message)?)));
        let describe = match self.snapshot.is_of_files {
            true => format!("read `berth get pods {} -o yaml`", pod.arguments()),
            false => format!("read `kubectl describe pod {}`", pod.arguments()),
        };
        let of_node = |node| format!("{describe}, and run `berth doctor --host` on {node}");
        let of_node = pod.node().map_or(describe.clone(), of_node);
        let is_recent = |condition| {
            let since = pod.condition(condition).and_then(|it| it.last_transition_time.as_ref());
            let since = since.or(pod.metadata.creation_timestamp.as_ref());
            warning.is_none() && seconds_since(since, self.snapshot.now) < PATIENCE
        };
        let (summary, fix) = match self.trouble {
            Trouble::Crashing(status, ended) => (
                format!("the container {} of {workload} {}", status.name, ending(ended)),
                self.read_log(&status.name),
            ),
            Trouble::Unready(status) => (
                format!(
                    "the container {} of {workload} runs, but keeps the pod waiting",
                    status.name
                ),
                self.read_log(&status.name),
            ),
            Trouble::Terminating => (format!("{workload} is deleted, but does not go"), of_node),
            _ if pod.phase() == "Failed" => (format!("{workload} has failed"), describe),
            Trouble::Disowned if is_recent("Ready") => return None,
            Trouble::Disowned => (format!("{workload} runs, but is not Ready"), describe),
            _ if is_recent("Ready") => return None,
            _ => (format!("{workload} does not start"), of_node),
        };
        let mut evidence: Vec<_> = last_words.into_iter().chain(warning.clone()).collect();
        evidence.dedup();
        if evidence.is_empty() {
            let last = self
                .remarks
                .last()
                .map(|it| format!("its last event is: {}", self.quote(it, &it.message)));
            let unready = pod.condition("Ready").and_then(|ready| ready.message.clone());
            evidence.extend(last.or(unready));
        }
        let fault = Fault { code: Code::Unknown, summary, evidence, fix: Some(fix) };
        Some(Finding::new(fault, Certainty::Suspected))
    }
}

fn ending(ended: &ContainerStateTerminated) -> String {
    match (ended.reason.as_deref(), ended.exit_code) {
        (Some("StartError" | "ContainerCannotRun"), _) => "cannot be started".into(),
        (_, 0) => "ends with 0, though its pod's restartPolicy expects it to run on".into(),
        (_, code @ 129..=192) => format!("is killed by signal {}", code - 128),
        (_, code) => format!("exits with {code}"),
    }
}

/// The error in a log, or else its last line. The whole is redacted first: a key has many lines.
fn last_words(log: &str) -> Option<String> {
    let error = log::recognise(log).and_then(|finding| finding.evidence.into_iter().next());
    error.or_else(|| crate::redact::last_line(log))
}

fn millibytes(pod: &Pod) -> Option<Finding> {
    let limits = pod.containers().filter_map(|it| it.resources.as_ref()?.limits.as_ref());
    // The API server also writes 1.1Gi with an `m`.
    let is_tiny = |limit: &str| quantity::parse(limit).is_ok_and(|it| it.units() < 1 << 20);
    let mut limits = limits.filter_map(|limits| Some(limits.get("memory")?.0.as_str()));
    let amount = limits.find_map(|limit| limit.strip_suffix('m').filter(|_| is_tiny(limit)))?;
    let summary =
        format!("a memory limit is written as {amount}m, which is in thousandths of a byte");
    let fault = Fault::new(Code::MemoryLimitInMillibytes, summary);
    Some(Finding::confirmed(fault.fix(format!("write the limit as {amount}Mi"))))
}
