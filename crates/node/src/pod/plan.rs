//! Decides what a pod needs next. Pure: time is an input, and a restart of the daemon is only
//! another observation.

use jiff::{SignedDuration, Timestamp};

use super::observed::{
    Container, Health, Observed, Remains, Run, Sandbox, Stop, StopStage, Verdict, Work,
};
use super::{Desired, Member, Role, resize};
use crate::vm::guest;

/// Even a forced deletion gives a container this long, as the kubelet does.
const SHORTEST_GRACE: SignedDuration = SignedDuration::from_secs(2);

/// Keeps the sum of a time and any period that a user can write within the range of a timestamp.
const LONGEST_PERIOD: SignedDuration = SignedDuration::from_hours(24 * 365 * 100);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Hold the pod over a field that cannot be honoured.
    Refuse,
    CreateSandbox,
    WriteVolumes,
    /// Fetch the container's image and work out its spec.
    Prepare(String),
    Launch(String),
    MarkInitialized,
    /// Give the cgroups of the pod and its running containers their new limits.
    Resize,
    /// Stop the container so that it can run again as its spec now is.
    Supersede(String),
    /// Run its preStop hook; or, if its stop has begun, bring the deadline forward.
    Stop {
        container: String,
        deadline: Timestamp,
    },
    Signal(String),
    Kill(String),
    /// Remove the cgroup and root of a run that has ended.
    Collect(String),
    /// Take on what has been asked of a virtual machine.
    Accept(String),
    Judge(Verdict),
    /// Give up all that is being fetched or prepared.
    BeginEnding,
    RemoveSandbox,
    /// Tell the source that a deleted pod is over, and remove its last files.
    Finish,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// When to plan again, if nothing happens first.
    pub wake: Option<Timestamp>,
}

pub fn plan(desired: &Desired, observed: &Observed, now: Timestamp) -> Plan {
    let mut planner = Planner { desired, observed, now, plan: Plan::default() };
    planner.finish_runs();
    match observed.ending {
        Some(since) => planner.end(since),
        None if desired.deletion.is_some() || observed.verdict.is_some() => {
            planner.push(Step::BeginEnding)
        }
        None if conclusion(desired, observed).is_some() => planner.push(Step::BeginEnding),
        None => match planner.verdict() {
            Some(verdict) => planner.push(Step::Judge(verdict)),
            None if desired.halted => planner.halt(),
            None => planner.run(),
        },
    }
    planner.plan
}

/// Whether the pod succeeded, once its own containers have nothing more to do.
pub fn conclusion(desired: &Desired, observed: &Observed) -> Option<bool> {
    let last_word = |member: &Member| {
        let container = observed.container(member.name());
        container
            .ended()
            .filter(|_| !wants_to_run(desired, member, container))
            .map(|ended| ended.code == 0)
    };
    if desired.with_role(Role::Init).any(|member| last_word(member) == Some(false)) {
        return Some(false);
    }
    desired.with_role(Role::App).try_fold(true, |all, member| Some(last_word(member)? && all))
}

/// Whether the restart policy calls for a run of this container that it does not have.
pub fn wants_to_run(desired: &Desired, member: &Member, container: &Container) -> bool {
    let Some(run) = &container.run else { return true };
    let Some(ended) = &run.ended else { return false };
    let failed = ended.code != 0 || matches!(run.health, Health::Failed(_));
    match (member.role, desired.spec().restart_policy.as_deref()) {
        (Role::Ephemeral, _) => false,
        _ if run.superseded => true,
        (Role::Sidecar, _) => true,
        (_, Some("Never")) => false,
        (Role::Init, _) | (_, Some("OnFailure")) => failed,
        _ => true,
    }
}

/// When a container that has ended may start again. A new image need not wait.
pub fn restart_time(member: &Member, container: &Container) -> Option<Timestamp> {
    let run =
        container.run.as_ref().filter(|run| !run.superseded && run.image == member.image())?;
    Some(run.ended.as_ref()?.at + container.backoff())
}

/// Whether it takes a restart to honour what the container's spec now is.
pub fn is_outdated(member: &Member, run: &Run) -> bool {
    run.image != member.image() || resize::needs_restart(member, run)
}

/// Whether the containers after this init container or sidecar may start.
pub fn has_initialized(member: &Member, container: &Container) -> bool {
    container.run.as_ref().is_some_and(|run| match member.role {
        Role::Sidecar => run.has_started(),
        _ => !run.superseded && run.ended.as_ref().is_some_and(|ended| ended.code == 0),
    })
}

struct Planner<'a> {
    desired: &'a Desired,
    observed: &'a Observed,
    now: Timestamp,
    plan: Plan,
}

impl Planner<'_> {
    fn push(&mut self, step: Step) {
        self.plan.steps.push(step);
    }

    /// Whether `time` has come. If not, the plan wakes then.
    fn reached(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.plan.wake = Some(self.plan.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= self.now
    }

    fn may_try(&mut self, work: &Work) -> bool {
        !work.busy && work.hold.as_ref().is_none_or(|hold| self.reached(hold.retry_at))
    }

    /// Sees through the stops that have begun, and clears up after the runs that have ended.
    fn finish_runs(&mut self) {
        for (name, container) in &self.observed.containers {
            match &container.run {
                Some(Run { ended: Some(_), remains: Remains::Present, .. }) => {
                    self.push(Step::Collect(name.clone()))
                }
                Some(Run { ended: None, stop: Some(Stop { deadline, stage }), .. }) => match *stage
                {
                    StopStage::Hooked => self.push(Step::Signal(name.clone())),
                    // A hook that takes all the time is given up, and the container still gets its signal.
                    StopStage::Hooking if self.reached(*deadline) => {
                        self.push(Step::Signal(name.clone()))
                    }
                    StopStage::Signalled(at)
                        if self.reached((at + SHORTEST_GRACE).max(*deadline)) =>
                    {
                        self.push(Step::Kill(name.clone()));
                    }
                    _ => {}
                },
                _ => {}
            }
        }
    }

    fn verdict(&mut self) -> Option<Verdict> {
        if self.desired.is_settled() {
            return Some(Verdict::Settled);
        }
        if self.desired.sentence.is_some() {
            return self.desired.sentence.clone();
        }
        if let Some(verdict) = super::sysctls::verdict(self.desired) {
            return Some(verdict);
        }
        let allowed = SignedDuration::from_secs(self.desired.spec().active_deadline_seconds?);
        self.reached(self.observed.accepted + allowed.clamp(SignedDuration::ZERO, LONGEST_PERIOD))
            .then(|| Verdict::Failed {
                reason: "DeadlineExceeded".into(),
                message: "Pod was active on the node longer than the specified deadline".into(),
            })
    }

    fn run(&mut self) {
        let Self { desired, observed, .. } = *self;
        if let Some(request) = observed.guest.next_request(desired) {
            return self.push(Step::Accept(request));
        }
        if desired.unsupported.is_some() && !observed.is_active() {
            if self.may_try(&observed.sandbox_work) {
                self.push(Step::Refuse);
            }
            return;
        }
        if observed.sandbox != Sandbox::Ready {
            // What runs in a sandbox that has been lost cannot be joined by anything new.
            for (name, _) in observed.containers.iter().filter(|(_, each)| each.running().is_some())
            {
                self.stop(name, self.now, desired.grace());
            }
            if observed.is_active() {
                return;
            }
            if self.may_try(&observed.sandbox_work) {
                self.push(Step::CreateSandbox);
            }
        }
        let volumes = &observed.volumes;
        let is_owed = !volumes.ready || volumes.work.hold.is_some();
        if (is_owed || volumes.stale_at.is_some_and(|time| self.reached(time)))
            && self.may_try(&volumes.work)
        {
            self.push(Step::WriteVolumes);
        }
        if observed.sandbox == Sandbox::Ready {
            desired.members.iter().for_each(|member| self.check_running(member));
            if !self.resize() && volumes.ready {
                self.start_containers();
            }
        }
    }

    /// Stops each container so that it is owed another run, the sidecars last.
    fn halt(&mut self) {
        let Self { desired, observed, .. } = *self;
        let run = |member: &Member| observed.container(member.name()).running();
        let (sidecars, others): (Vec<_>, Vec<_>) = (desired.members.iter())
            .filter(|member| run(member).is_some())
            .partition(|member| member.role == Role::Sidecar);
        for member in if others.is_empty() { sidecars } else { others } {
            if run(member).is_some_and(|run| run.stop.is_none()) {
                self.push(Step::Supersede(member.name().into()));
                self.stop(member.name(), self.now, desired.grace());
            }
        }
    }

    /// True while a resize is on its way, since a container must not start under the old limits.
    fn resize(&mut self) -> bool {
        let Self { desired, observed, .. } = *self;
        if !resize::is_due(desired, observed) {
            return false;
        }
        let restarting = resize::outdated(desired, observed)
            .any(|(member, run)| resize::needs_restart(member, run));
        let launching = observed.containers.values().any(|each| each.launching.is_some());
        if !restarting && !launching && self.may_try(&observed.resizing) {
            self.push(Step::Resize);
        }
        observed.resizing.hold.is_none()
    }

    /// Stops a container that has failed a probe, or whose new spec it takes a restart to honour.
    fn check_running(&mut self, member: &Member) {
        let running = self.observed.container(member.name()).running();
        let Some(run) = running.filter(|run| run.stop.is_none()) else { return };
        if let Health::Failed(grace) = run.health {
            self.stop(member.name(), self.now, SignedDuration::from_secs(grace));
        } else if is_outdated(member, run) || self.observed.guest.must_end(self.desired, run) {
            self.push(Step::Supersede(member.name().into()));
            self.stop(member.name(), self.now, self.desired.grace());
        }
    }

    fn start_containers(&mut self) {
        let Self { desired, observed, .. } = *self;
        desired.with_role(Role::Ephemeral).for_each(|member| _ = self.start(member, true));

        for member in desired
            .members
            .iter()
            .filter(|member| matches!(member.role, Role::Init | Role::Sidecar))
        {
            if !observed.initialized || member.role == Role::Sidecar {
                self.start(member, true);
            }
            if !observed.initialized && !has_initialized(member, observed.container(member.name()))
            {
                return;
            }
        }
        if !observed.initialized {
            self.push(Step::MarkInitialized);
        }
        // They are prepared together but launched in order, each after the last one's postStart
        // hook, which is how a proxy holds back the application behind it.
        let mut turn = true;
        for member in desired.with_role(Role::App) {
            turn &= !self.start(member, turn);
        }
    }

    /// Moves a container towards running, if it should be. True while it is on its way.
    fn start(&mut self, member: &Member, may_launch: bool) -> bool {
        let container = self.observed.container(member.name());
        if container.launching.is_some()
            || container.running().is_some_and(|run| run.health == Health::Hooking)
        {
            return true;
        }
        if !wants_to_run(self.desired, member, container)
            || guest::is_stopped(self.desired)
            || container.run.as_ref().is_some_and(|run| run.remains != Remains::Gone)
            || restart_time(member, container).is_some_and(|time| !self.reached(time))
        {
            return false;
        }
        if container.prepared && may_launch {
            self.push(Step::Launch(member.name().into()));
        } else if !container.prepared && self.may_try(&container.preparation) {
            self.push(Step::Prepare(member.name().into()));
        }
        // One that keeps failing holds back no other.
        container.preparation.hold.is_none()
    }

    fn stop(&mut self, name: &str, since: Timestamp, grace: SignedDuration) {
        let deadline = since + grace.clamp(SHORTEST_GRACE, LONGEST_PERIOD);
        let Some(run) = self.observed.container(name).running() else { return };
        if run.stop.is_none_or(|stop| deadline < stop.deadline) {
            self.push(Step::Stop { container: name.into(), deadline });
        }
    }

    fn end(&mut self, since: Timestamp) {
        let Self { desired, observed, .. } = *self;
        let is_evicted = observed.verdict.iter().chain(&desired.sentence).any(Verdict::is_eviction);
        let grace = match desired.deletion {
            // The node needs what the pod holds, now, even if it was ending already.
            _ if is_evicted => SignedDuration::ZERO,
            Some(deletion) => deletion.grace,
            None => desired.grace(),
        };
        let is_sidecar =
            |name: &str| desired.member(name).is_some_and(|member| member.role == Role::Sidecar);
        let is_active = |each: &Container| each.launching.is_some() || each.running().is_some();

        let mut turn = true;
        for (name, container) in observed.containers.iter().filter(|(name, _)| !is_sidecar(name)) {
            self.stop(name, since, grace);
            turn &= !is_active(container);
        }
        // Sidecars outlast the others, and go in reverse order, unless the time is up.
        for member in desired.with_role(Role::Sidecar).rev() {
            let container = observed.container(member.name());
            if container.running().is_none() {
                continue;
            }
            if turn || self.reached(since + grace.clamp(SignedDuration::ZERO, LONGEST_PERIOD)) {
                self.stop(member.name(), since, grace);
            }
            turn = false;
        }

        if observed.container_ids().next().is_some()
            || observed.volumes.work.busy
            || observed.resizing.busy
        {
            return;
        }
        if observed.sandbox != Sandbox::Absent {
            if self.may_try(&observed.sandbox_work) {
                self.push(Step::RemoveSandbox);
            }
        } else if desired.deletion.is_some() {
            self.push(Step::Finish);
        }
    }
}
