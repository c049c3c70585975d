//! How a pod's state moves as steps begin and end. Pure, so the planner can be run without a machine.

use jiff::Timestamp;

use super::observed::{Container, Hindrance, Observed, Remains, Run, Sandbox, Stop, StopStage};
use super::plan::Step;
use super::{Desired, Role};
use crate::resources::Allowance;
use crate::vm::guest::Request;

impl Observed {
    /// Notes that `step` is under way, so that the planner does not ask for it again.
    pub(super) fn begin(&mut self, step: &Step, desired: &Desired, now: Timestamp) {
        let mut on_run = |name: &str, change: &dyn Fn(&mut Run)| {
            self.container_mut(name).run.iter_mut().for_each(change)
        };
        match step {
            Step::Supersede(name) => on_run(name, &|run| run.superseded = true),
            Step::Stop { container, deadline } => on_run(container, &|run| {
                let stage = run.stop.map_or(StopStage::Hooking, |stop| stop.stage);
                run.stop = Some(Stop { deadline: *deadline, stage });
            }),
            Step::Signal(name) => on_run(name, &|run| run.stop_reached(StopStage::Signalled(now))),
            Step::Kill(name) => on_run(name, &|run| run.stop_reached(StopStage::Killed)),
            Step::Collect(name) => on_run(name, &|run| run.remains = Remains::Going),
            Step::CreateSandbox => {
                (self.sandbox, self.sandbox_work.busy, self.initialized) =
                    (Sandbox::Partial, true, false);
                self.allowance = Allowance::of_pod(desired);
                // In a new sandbox, the init containers have their work to do again.
                for member in desired.with_role(Role::Init) {
                    let run =
                        self.containers.get_mut(member.name()).and_then(|each| each.run.as_mut());
                    run.into_iter().for_each(|run| run.superseded = true);
                }
            }
            Step::RemoveSandbox => {
                (self.sandbox, self.sandbox_work.busy) = (Sandbox::Partial, true)
            }
            Step::WriteVolumes => (self.volumes.work.busy, self.volumes.stale_at) = (true, None),
            Step::Prepare(name) => self.container_mut(name).preparation.busy = true,
            Step::Launch(name) => self.container_mut(name).prepared = false,
            Step::Resize => self.resizing.busy = true,
            Step::Accept(text) => {
                self.guest.request = Some(Request::accept(text.clone(), desired, self));
            }
            Step::MarkInitialized => self.initialized = true,
            Step::Judge(verdict) => self.verdict = Some(verdict.clone()),
            Step::BeginEnding => {
                self.ending = Some(now);
                self.sandbox_work.hold = None;
                self.containers
                    .values_mut()
                    .for_each(|each| (each.preparation.busy, each.prepared) = (false, false));
            }
            Step::Refuse => self.sandbox_work.busy = true,
            Step::Finish => {}
        }
    }

    pub(super) fn sandbox_became(&mut self, sandbox: Sandbox) {
        self.sandbox = sandbox;
        self.sandbox_work.succeed();
    }

    /// The cgroups now have the limits of `desired`.
    pub(super) fn resized(&mut self, desired: &Desired) {
        self.resizing.succeed();
        self.allowance = Allowance::of_pod(desired);
        for member in &desired.members {
            let run = self.containers.get_mut(member.name()).and_then(|each| each.run.as_mut());
            if let Some(run) = run.filter(|run| run.ended.is_none()) {
                run.resources.clone_from(&member.spec.resources);
            }
        }
    }

    pub(super) fn volumes_written(&mut self, renew_at: Option<Timestamp>) {
        self.volumes.work.succeed();
        self.volumes.ready = true;
        // An input may have changed while they were being written.
        self.volumes.stale_at = self.volumes.stale_at.or(renew_at);
        // The script or library that was at fault may be among the new files.
        for container in self.containers.values_mut() {
            if container.run.as_ref().is_some_and(|run| run.fault.is_some()) {
                container.short_runs = container.short_runs.min(1);
            }
        }
    }
}

impl Container {
    pub(super) fn become_prepared(&mut self) {
        (self.preparation.busy, self.prepared) = (false, true);
    }

    /// The node could not launch it, which is no run of the container's.
    pub(super) fn fail_launch(&mut self, hindrance: Hindrance, now: Timestamp) {
        self.launching = None;
        self.preparation.fail(hindrance, now);
    }

    /// What it was backing off from has changed, so it waits no longer.
    pub(super) fn reprieve(&mut self, now: Timestamp) {
        self.short_runs = self.short_runs.min(1);
        self.preparation.hold.iter_mut().for_each(|hold| hold.retry_at = now);
    }

    /// What an earlier daemon began may not have been done, so the planner is to ask for it again.
    pub(super) fn resume(&mut self) {
        let Some(run) = &mut self.run else { return };
        run.stop = None;
        if run.remains == Remains::Going {
            run.remains = Remains::Present;
        }
    }
}

impl Run {
    fn stop_reached(&mut self, stage: StopStage) {
        self.stop.iter_mut().for_each(|stop| stop.stage = stage);
    }

    /// Its preStop hook has returned, which counts only if the hook has not been given up.
    pub(super) fn hook_returned(&mut self) {
        if self.stop.is_some_and(|stop| stop.stage == StopStage::Hooking) {
            self.stop_reached(StopStage::Hooked);
        }
    }
}
