//! Stands where the worker does: it begins each step, and ends it when and how a test says.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use berth_runtime::Started;
use berth_state::ProcessId;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::PodStatus;

use crate::key::{PodKey, TenantName};
use crate::pod::desired::Deletion;
use crate::pod::observed::{Remains, Sandbox};
use crate::pod::plan::{Step, plan};
use crate::pod::{Desired, Ended, Hindrance, Observed, Run, status};

pub struct Machine {
    pub desired: Desired,
    pub observed: Observed,
    pub now: Timestamp,
    pub wake: Option<Timestamp>,
    /// The steps that have begun and not ended.
    pub pending: Vec<Step>,
    pub finished: bool,
    pub hooks_hang: bool,
}

impl Machine {
    pub fn new(desired: Desired) -> Self {
        let (key, now) =
            (PodKey::of(&TenantName::system(), &desired.pod).unwrap(), Timestamp::UNIX_EPOCH);
        let observed = Observed::new(key, &desired, now);
        Self {
            desired,
            observed,
            now,
            wake: None,
            pending: Vec::new(),
            finished: false,
            hooks_hang: false,
        }
    }

    /// Plans until there is nothing more to begin. `check` sees each step before it begins.
    pub fn begin_all(&mut self, mut check: impl FnMut(&Self, &Step)) -> Vec<Step> {
        let mut begun = Vec::new();
        while !self.finished {
            let plan = plan(&self.desired, &self.observed, self.now);
            self.wake = plan.wake;
            if plan.steps.is_empty() {
                break;
            }
            for step in plan.steps {
                check(self, &step);
                self.begin(&step);
                begun.push(step);
            }
            assert!(begun.len() < 100, "the planner never rests: {begun:?}");
        }
        begun
    }

    fn begin(&mut self, step: &Step) {
        self.observed.begin(step, &self.desired, self.now);
        match step {
            Step::Launch(name) => {
                let (member, container) =
                    (self.desired.member(name).unwrap(), self.observed.container_mut(name));
                let number = container.run.as_ref().map_or(0, |last| last.number + 1);
                container.launching = Some(Run {
                    number,
                    resources: member.spec.resources.clone(),
                    ..Run::new(member.image())
                });
            }
            Step::BeginEnding => {
                return self.pending.retain(|step| !matches!(step, Step::Prepare(_)));
            }
            Step::Finish => return self.finished = true,
            Step::Stop { container, .. } if !self.hooks_hang => {
                return self
                    .observed
                    .container_mut(container)
                    .run
                    .iter_mut()
                    .for_each(Run::hook_returned);
            }
            Step::Signal(_)
            | Step::Accept(_)
            | Step::MarkInitialized
            | Step::Supersede(_)
            | Step::Stop { .. }
            | Step::Judge(_) => {
                return;
            }
            _ => {}
        }
        self.pending.push(step.clone());
    }

    pub fn end(&mut self, index: usize, succeeds: bool) {
        let (observed, now) = (&mut self.observed, self.now);
        let hindrance = Hindrance::from(Fault::new(Code::StateUnusable, "it failed"));
        match (self.pending.remove(index), succeeds) {
            (Step::Refuse, _) => {
                observed.sandbox_work.fail(self.desired.unsupported.clone().unwrap().into(), now)
            }
            (Step::CreateSandbox, true) => observed.sandbox_became(Sandbox::Ready),
            (Step::RemoveSandbox, true) => observed.sandbox_became(Sandbox::Absent),
            (Step::CreateSandbox | Step::RemoveSandbox, false) => {
                observed.sandbox_work.fail(hindrance, now)
            }
            (Step::WriteVolumes, true) => observed.volumes_written(None),
            (Step::WriteVolumes, false) => observed.volumes.work.fail(hindrance, now),
            (Step::Resize, true) => observed.resized(&self.desired),
            (Step::Resize, false) => observed.resizing.fail(hindrance, now),
            (Step::Prepare(name), true) => observed.container_mut(&name).become_prepared(),
            (Step::Prepare(name), false) => {
                observed
                    .container_mut(&name)
                    .preparation
                    .fail(Hindrance { reason: Hindrance::PULL, ..hindrance }, now);
            }
            (Step::Launch(name), true) => {
                observed.container_mut(&name).launched(Some(Started {
                    process: ProcessId { pid: 1, start_time: 1 },
                    at: now,
                }));
            }
            (Step::Launch(name), false) => {
                observed.container_mut(&name).fail_launch(hindrance, now)
            }
            (Step::Collect(name), _) => {
                observed.container_mut(&name).run.as_mut().unwrap().remains = Remains::Gone
            }
            (Step::Kill(name), _) => self.exit(&name, 137),
            (other, _) => unreachable!("{other:?} ends as it begins"),
        }
    }

    /// Does nothing to a container that is not running.
    pub fn exit(&mut self, name: &str, code: i32) {
        if self.observed.container(name).running().is_some() {
            self.pending.retain(|step| *step != Step::Kill(name.into()));
            self.observed.container_mut(name).end(Ended {
                code,
                reason: "Exited".into(),
                message: None,
                at: self.now,
            });
        }
    }

    pub fn delete(&mut self, grace: i64) {
        self.desired.deletion =
            Some(Deletion { grace: SignedDuration::from_secs(grace), withdrawn: false });
    }

    pub fn pass(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    /// The daemon dies, and the next one has only the record.
    pub fn restart_daemon(&mut self) {
        self.observed =
            serde_json::from_str(&serde_json::to_string(&self.observed).unwrap()).unwrap();
        self.pending.clear();
        self.observed.guest.resume();
        for container in self.observed.containers.values_mut() {
            container.launching = None;
            container.resume();
        }
    }

    pub fn status(&self) -> PodStatus {
        status::status(
            &self.desired,
            &self.observed,
            Ipv4Addr::LOCALHOST,
            &PodStatus::default(),
            self.now,
        )
    }
}
