//! Carries out the planner's steps. `begin` changes the state and describes the work, `spawn` starts
//! the work once that state is recorded, and `take` changes the state again when it is over.

use std::sync::Arc;

use berth_fault::{Code, Fault};
use berth_runtime::{ContainerId, Started};
use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use rustix::process::Signal;
use tokio_util::task::AbortOnDropHandle;

use super::observed::{Ended, Health, Hindrance, Remains, Run, Sandbox, StopStage, Verdict, Work};
use super::plan::Step;
use super::worker::Worker;
use super::{Desired, resize, sandbox};
use crate::container::{self, Autopsy, Prepared, Setback};
use crate::network::cni::forwarding;
use crate::network::subnets;
use crate::source::Event;
use crate::vm::guest::Sighting;
use crate::volume::{self, Volumes};

/// Work that a step has called for.
pub struct Job {
    /// Where it is held, if it may be given up before it ends.
    slot: Option<Slot>,
    work: BoxFuture<'static, Option<Outcome>>,
    /// What comes of it if the record cannot be written. Only for work that makes something:
    /// stopping and removing must go ahead on a full disk.
    unrecorded: Option<Box<dyn FnOnce(Fault) -> Outcome + Send>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Slot {
    Preparation(String),
    Health(String),
    Stop(String),
    Machine,
    Vigil(String),
    Forwarding(String),
}

pub enum Outcome {
    SandboxCreated(Result<(), Fault>),
    /// Its making goes on.
    SandboxStalled(Fault),
    /// This container cannot work in it, and could in a new one.
    SandboxOutdated(String),
    SandboxRemoved(Result<(), Fault>),
    VolumesWritten(Result<Volumes, Fault>),
    Prepared(String, Result<Box<Prepared>, Hindrance>),
    Launched(String, Result<Started, Fault>),
    Health(ContainerId, Health),
    Hooked(ContainerId),
    /// With the cause, if the run failed through no doing of its program.
    Exited(String, Ended, Option<Fault>),
    Repaired(String),
    Collected(ContainerId),
    Resized(Result<Arc<Desired>, Fault>),
    Sighted(ContainerId, Sighting),
    Acted(Result<(), String>),
}

impl Job {
    pub(super) fn new(work: impl Future<Output = Outcome> + Send + 'static) -> Self {
        Self { slot: None, work: work.map(Some).boxed(), unrecorded: None }
    }

    pub(super) fn silent(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self { slot: None, work: work.map(|()| None).boxed(), unrecorded: None }
    }

    pub(super) fn held_in(self, slot: Slot) -> Self {
        Self { slot: Some(slot), ..self }
    }

    pub(super) fn if_unrecorded(
        self,
        outcome: impl FnOnce(Fault) -> Outcome + Send + 'static,
    ) -> Self {
        Self { unrecorded: Some(Box::new(outcome)), ..self }
    }
}

impl Worker {
    pub(super) fn begin(&mut self, step: Step, now: Timestamp) -> Option<Job> {
        tracing::debug!("{}: {step:?}", self.observed.key);
        if step == Step::CreateSandbox
            && let Err(fault) = self.tenant.node.ailments.check_start()
        {
            self.take(Outcome::SandboxCreated(Err(fault)), now);
            return None;
        }
        if step == Step::CreateSandbox && !self.desired.host_network() {
            let place = subnets::wanted_by(&self.tenant, &self.desired);
            match place
                .and_then(|place| self.tenant.network.lease(&self.observed.key, place.is_some()))
            {
                Ok(address) => self.observed.address = address,
                Err(fault) => {
                    self.take(Outcome::SandboxCreated(Err(fault)), now);
                    return None;
                }
            }
        }
        let pod = self.context();
        self.observed.begin(&step, &self.desired, now);
        match step {
            Step::CreateSandbox => {
                if self.observed.sandbox_work.hold.is_none() {
                    pod.tenant.network.api_address.admit(&pod);
                }
                let outcomes = self.outcomes.clone();
                let on_stall = move |fault| _ = outcomes.send(Outcome::SandboxStalled(fault));
                let job = Job::new(sandbox::create(pod, on_stall).map(Outcome::SandboxCreated));
                Some(job.if_unrecorded(|fault| Outcome::SandboxCreated(Err(fault))))
            }
            Step::Refuse => {
                self.take(Outcome::SandboxCreated(Err(pod.desired.unsupported.clone()?)), now);
                None
            }
            Step::RemoveSandbox => {
                Some(Job::new(sandbox::remove(pod).map(Outcome::SandboxRemoved)))
            }
            Step::WriteVolumes => Some(Job::new(
                volume::write(pod, self.volumes.clone()).map(Outcome::VolumesWritten),
            )),
            Step::Prepare(name) => {
                self.tasks.remove(&Slot::Vigil(name.clone()));
                let slot = Slot::Preparation(name.clone());
                let (volumes, observed) = (self.volumes.clone(), self.observed.clone());
                let work = async move {
                    let prepared = container::prepare(&pod, &name, &volumes, &observed).await;
                    Outcome::Prepared(name, prepared.map(Box::new))
                };
                Some(Job::new(work).held_in(slot))
            }
            Step::Launch(name) => {
                let prepared = self.prepared.remove(&name)?;
                self.observed.container_mut(&name).launching = Some(prepared.run.clone());
                let failed = name.clone();
                let work = async move {
                    let started = container::launch(&pod, &name, prepared).await;
                    Outcome::Launched(name, started)
                };
                Some(Job::new(work).if_unrecorded(|fault| Outcome::Launched(failed, Err(fault))))
            }
            Step::Stop { container: name, .. } => {
                let slot = Slot::Stop(name.clone());
                let run = self.observed.container(&name).running()?.clone();
                let is_new =
                    run.stop?.stage == StopStage::Hooking && !self.tasks.contains_key(&slot);
                let id = run.id.clone();
                let hook = container::before_stop(pod, name, run).map(|()| Outcome::Hooked(id));
                is_new.then(|| Job::new(hook).held_in(slot))
            }
            Step::Signal(name) => {
                self.tasks.remove(&Slot::Stop(name.clone()));
                // Whoever tends a machine presses its power button instead.
                let run =
                    self.observed.container(&name).running().filter(|_| !pod.desired.is_vm())?;
                run.started?.process.signal(berth_runtime::signal_numbered(run.stop_signal));
                None
            }
            Step::Resize => {
                let desired = self.desired.clone();
                Some(Job::new(
                    resize::apply(pod, &self.observed)
                        .map(|done| Outcome::Resized(done.map(|()| desired))),
                ))
            }
            Step::Kill(name) => {
                self.observed.container(&name).running()?.started?.process.signal(Signal::KILL);
                None
            }
            Step::Collect(name) => {
                let run = self.observed.container(&name).run.clone()?;
                let id = run.id.clone();
                Some(Job::new(container::collect(pod, name, run).map(|()| Outcome::Collected(id))))
            }
            Step::Accept(_) => self.begin_request(),
            Step::Judge(Verdict::Failed { reason, message }) => {
                pod.announce(None, Event::warning(&reason, message));
                None
            }
            Step::BeginEnding => {
                self.tasks.retain(|slot, _| !matches!(slot, Slot::Preparation(_) | Slot::Vigil(_)));
                self.prepared.clear();
                self.inputs = super::Inputs::default();
                None
            }
            Step::Judge(Verdict::Settled)
            | Step::MarkInitialized
            | Step::Supersede(_)
            | Step::Finish => None,
        }
    }

    pub(super) fn spawn(&mut self, job: Job, recorded: &Result<(), Fault>) {
        let outcomes = self.outcomes.clone();
        if let (Err(fault), Some(outcome)) = (recorded, job.unrecorded) {
            _ = outcomes.send(outcome(fault.clone()));
            return;
        }
        let task = tokio::spawn(
            job.work.map(move |outcome| _ = outcome.map(|outcome| outcomes.send(outcome).ok())),
        );
        if let Some(slot) = job.slot {
            self.tasks.insert(slot, AbortOnDropHandle::new(task));
        }
    }

    pub(super) fn take(&mut self, outcome: Outcome, now: Timestamp) {
        let pod = self.context();
        let announce =
            |work: &Work, container: Option<&str>, event: &str, hindrance: &Hindrance| {
                if work.is_worth_telling(hindrance) {
                    pod.node().ailments.consider(&hindrance.fault);
                    pod.announce(container, Event::warning(event, &hindrance.fault));
                }
            };
        let fail = |work: &mut Work, container: Option<&str>, event: &str, hindrance: Hindrance| {
            announce(work, container, event, &hindrance);
            work.fail(hindrance, now);
        };
        let observed = &mut self.observed;
        match outcome {
            Outcome::SandboxCreated(Ok(())) => {
                observed.address = self.tenant.network.address_of(&observed.key);
                observed.sandbox_became(Sandbox::Ready);
            }
            Outcome::SandboxStalled(fault) => {
                fail(&mut observed.sandbox_work, None, "FailedCreatePodSandBox", fault.into());
                observed.sandbox_work.busy = true;
            }
            Outcome::SandboxOutdated(name) => {
                if observed.ending.is_none() && observed.container(&name).running().is_none() {
                    observed.container_mut(&name).short_runs = 0;
                    observed.lose_sandbox();
                    let why = "The network has a new config, so the pod gets a new sandbox";
                    pod.announce(None, Event::normal("SandboxChanged", why));
                }
            }
            Outcome::SandboxCreated(Err(fault)) => {
                fail(&mut observed.sandbox_work, None, "FailedCreatePodSandBox", fault.into())
            }
            Outcome::SandboxRemoved(Ok(())) => {
                observed.sandbox_became(Sandbox::Absent);
                self.tenant.network.release(&observed.key);
                // Another pod may be waiting for its address or its host ports.
                pod.node().ailments.retry_waiting();
            }
            Outcome::SandboxRemoved(Err(fault)) => {
                fail(&mut observed.sandbox_work, None, "FailedKillPod", fault.into())
            }
            Outcome::VolumesWritten(Ok(volumes)) => {
                observed.volumes_written(volumes.renew_at());
                self.volumes = volumes;
            }
            Outcome::VolumesWritten(Err(fault)) => {
                fail(&mut observed.volumes.work, None, "FailedMount", fault.into());
            }
            // It was given up after it had already answered.
            Outcome::Prepared(name, _)
                if self.tasks.remove(&Slot::Preparation(name.clone())).is_none() => {}
            Outcome::Prepared(name, Ok(prepared)) => {
                observed.container_mut(&name).become_prepared();
                self.prepared.insert(name, *prepared);
            }
            Outcome::Prepared(name, Err(hindrance)) => {
                fail(
                    &mut observed.container_mut(&name).preparation,
                    Some(&name),
                    "Failed",
                    hindrance,
                );
                self.keep_vigil(&name);
            }
            Outcome::Launched(name, Ok(started)) => {
                observed.container_mut(&name).launched(Some(started));
                pod.node().counters.launched(&name, &self.desired, observed, now);
                pod.announce(
                    Some(&name),
                    Event::normal("Created", format!("Created container: {name}")),
                );
                pod.announce(
                    Some(&name),
                    Event::normal("Started", format!("Started container {name}")),
                );
                self.watch_over(&name);
            }
            Outcome::Launched(name, Err(fault)) if is_own_doing(&fault) => {
                pod.node().ailments.consider(&fault);
                observed.container_mut(&name).launched(None);
                let ended =
                    Ended { code: 128, reason: "StartError".into(), message: None, at: now };
                self.take(Outcome::Exited(name, ended, Some(fault)), now);
            }
            Outcome::Launched(name, Err(fault)) => {
                // Only a subPath can fail here, and the kubelet has its own word for that.
                let hindrance = match fault.code {
                    Code::VolumeSetupFailed => Hindrance { reason: container::CONFIG_ERROR, fault },
                    _ => fault.into(),
                };
                let container = observed.container_mut(&name);
                announce(&container.preparation, Some(&name), "Failed", &hindrance);
                container.fail_launch(hindrance, now);
            }
            Outcome::Health(id, health) => {
                if let Some(run) =
                    observed.run_mut(&id).filter(|run| !matches!(run.health, Health::Failed(_)))
                {
                    run.health = health;
                }
            }
            Outcome::Hooked(id) => observed.run_mut(&id).into_iter().for_each(Run::hook_returned),
            Outcome::Exited(name, mut ended, fault) => {
                self.tasks.remove(&Slot::Health(name.clone()));
                self.tasks.remove(&Slot::Stop(name.clone()));
                self.tasks.remove(&Slot::Machine);
                observed.guest.sighting = None;
                let container = observed.container_mut(&name);
                let is_unexplained = ended.code != 0 && fault.is_none();
                let failed = container.running().filter(|run| is_unexplained && run.stop.is_none());
                let failed = failed.map(|run| run.number);
                if let (Some(run), Some(fault)) = (&mut container.run, fault) {
                    pod.announce(Some(&name), Event::warning("Failed", &fault));
                    let own = ended.message.map(|own| format!("{}\n", own.trim_end()));
                    ended.message = Some(format!("{}{fault}", own.unwrap_or_default()));
                    run.fault = Some(fault);
                }
                container.end(ended);
                failed.into_iter().for_each(|run| self.suspect_forwarding(&name, run));
                self.announce_backoff(&name);
                self.keep_vigil(&name);
            }
            Outcome::Repaired(name) => {
                if self.tasks.remove(&Slot::Vigil(name.clone())).is_some() {
                    observed.container_mut(&name).reprieve(now);
                }
            }
            Outcome::Resized(Ok(desired)) => {
                observed.resized(&desired);
                pod.announce(None, Event::normal("ResizeCompleted", "Pod resize completed"));
            }
            Outcome::Resized(Err(fault)) => {
                fail(&mut observed.resizing, None, "ResizeError", fault.into())
            }
            Outcome::Sighted(id, seen) => {
                if observed.run_mut(&id).is_some_and(|run| run.ended.is_none()) {
                    self.sighted(seen);
                }
            }
            Outcome::Acted(outcome) => self.conclude_request(outcome),
            Outcome::Collected(id) => {
                observed.run_mut(&id).into_iter().for_each(|run| run.remains = Remains::Gone)
            }
        }
    }

    fn suspect_forwarding(&mut self, name: &str, run: u32) {
        let Some(repair) = forwarding::explain_failure(self.context(), name.into(), run) else {
            return;
        };
        let outdated = Outcome::SandboxOutdated(name.into());
        let work = repair.map(|repair| repair.map(|()| outdated)).boxed();
        self.spawn(
            Job { slot: Some(Slot::Forwarding(name.into())), work, unrecorded: None },
            &Ok(()),
        );
    }

    fn is_crash_looping(&self, name: &str) -> bool {
        let container = self.observed.container(name);
        let restarts = self
            .desired
            .member(name)
            .is_some_and(|member| super::plan::wants_to_run(&self.desired, member, container));
        restarts && self.observed.ending.is_none() && container.backoff().is_positive()
    }

    /// If the container is backing off, watches for a repair that would end that early.
    pub(super) fn keep_vigil(&mut self, name: &str) {
        let container = self.observed.container(name);
        let setback = match (&container.preparation.hold, &container.run) {
            (Some(hold), _) if hold.hindrance.reason == Hindrance::PULL => {
                Setback::Pull(hold.hindrance.fault.code)
            }
            (None, Some(run)) if self.is_crash_looping(name) => Setback::Exit(run.clone().into()),
            _ => return,
        };
        let (slot, name) = (Slot::Vigil(name.into()), name.to_owned());
        let repair = container::await_repair(self.context(), name.clone(), setback);
        self.spawn(Job::new(repair.map(|()| Outcome::Repaired(name))).held_in(slot), &Ok(()));
    }

    fn announce_backoff(&self, name: &str) {
        let key = &self.observed.key;
        if self.is_crash_looping(name) {
            let message = format!(
                "Back-off restarting failed container {name} in pod {}_{}({})",
                key.name, key.namespace, key.uid
            );
            self.context().announce(Some(name), Event::warning("BackOff", message));
        }
    }

    /// Waits for a running container's exit, and meanwhile runs its hook and probes.
    pub(super) fn watch_over(&mut self, name: &str) {
        let Some(run) = self.observed.container(name).running().cloned() else { return };
        match self.desired.is_vm() {
            true => self.tend_machine(name, &run),
            false => self.check_health(name),
        }
        let exit = container::await_exit(&self.context(), name, &run);
        let (autopsy, name) = (Autopsy::of(&self.context(), name, &run), name.to_owned());
        let exit = async move {
            let ended = exit.await;
            let fault = autopsy.explain(&ended).await;
            Outcome::Exited(name, ended, fault)
        };
        self.spawn(Job::new(exit), &Ok(()));
    }

    pub(super) fn check_health(&mut self, name: &str) {
        let Some(run) = self.observed.container(name).running().cloned() else { return };
        let (outcomes, id) = (self.outcomes.clone(), run.id.clone());
        let tell = move |health| _ = outcomes.send(Outcome::Health(id.clone(), health));
        let health = container::check_health(self.context(), name.into(), run, tell);
        self.spawn(Job::silent(health).held_in(Slot::Health(name.into())), &Ok(()));
    }

    /// The container's spec has changed, so what was prepared from the old one is of no use.
    pub(super) fn abandon_preparation(&mut self, name: &str) {
        self.tasks.remove(&Slot::Preparation(name.into()));
        self.prepared.remove(name);
        let container = self.observed.container_mut(name);
        (container.preparation, container.prepared) = (Work::default(), false);
    }
}

/// Whether the container itself is what failed to start, which counts as a run of it. Any other
/// fault is the node's, and only holds the container.
pub fn is_own_doing(fault: &Fault) -> bool {
    matches!(
        fault.code,
        Code::LaunchFailed
            | Code::CommandNotFound
            | Code::MissingLoader
            | Code::ProgramMalformed
            | Code::ProgramNotExecutable
            | Code::WrongArchitectureImage
    )
}
