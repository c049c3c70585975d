//! Takes a running container through its postStart hook and its probes.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Probe};
use tokio::time::{Instant, MissedTickBehavior};

use super::action::Site;
use crate::pod::{Health, PodContext, Run};
use crate::source::Event;

/// A container that is not ready yet is asked again this soon, then half as often each time, until
/// its own period is reached. Such early failures count for nothing.
const FIRST_RETRY: Duration = Duration::from_millis(20);

/// Where a container stands the moment it runs.
pub fn at_launch(container: &Container) -> Health {
    match container.lifecycle.as_ref().and_then(|hooks| hooks.post_start.as_ref()) {
        Some(_) => Health::Hooking,
        None => after_hook(container),
    }
}

fn after_hook(container: &Container) -> Health {
    container.startup_probe.as_ref().map_or_else(|| after_startup(container), |_| Health::Starting)
}

fn after_startup(container: &Container) -> Health {
    container.readiness_probe.as_ref().map_or(Health::Ready, |_| Health::Unready)
}

/// Tells each change in the container's health, going on from where `run` has come to.
pub async fn check_health(pod: PodContext, name: String, run: Run, tell: impl Fn(Health)) {
    let Some(container) = pod.desired.member(&name).map(|member| &member.spec) else { return };
    let site = Site { pod: &pod, container, id: &run.id };
    let started = run.started.map_or_else(Timestamp::now, |started| started.at);
    let prober = |kind, probe| Prober::new(site, kind, probe, started);
    let failed = |check: &str, grace: Option<i64>| {
        let message = format!("Container {name} failed {check}, will be restarted");
        pod.announce(Some(&name), Event::normal("Killing", message));
        tell(Health::Failed(grace.unwrap_or(pod.desired.grace().as_secs())));
    };

    let mut health = run.health;
    if let Some(hook) = container
        .lifecycle
        .as_ref()
        .and_then(|hooks| hooks.post_start.as_ref())
        .filter(|_| health == Health::Hooking)
    {
        if let Err(why) = site.run_hook(hook).await {
            pod.announce(
                Some(&name),
                Event::warning("FailedPostStartHook", format!("PostStartHook failed: {why}")),
            );
            return failed("postStart hook", None);
        }
        health = after_hook(container);
        tell(health);
    }
    if let Some(probe) = container.startup_probe.as_ref().filter(|_| health == Health::Starting) {
        let mut prober = prober("Startup", probe).hurried();
        tokio::select! {
            () = stopping(&pod, &name) => return,
            passed = prober.settle() => if !passed {
                return failed("startup probe", probe.termination_grace_period_seconds);
            }
        }
        health = after_startup(container);
        tell(health);
    }
    let liveness = async {
        let Some(probe) = &container.liveness_probe else { return };
        let mut prober = prober("Liveness", probe);
        tokio::select! {
            () = stopping(&pod, &name) => {}
            () = async { while prober.settle().await {} } => {
                failed("liveness probe", probe.termination_grace_period_seconds);
            }
        }
    };
    let readiness = async {
        let Some(probe) = &container.readiness_probe else { return };
        let mut prober = prober("Readiness", probe).hurried();
        loop {
            let now = if prober.settle().await { Health::Ready } else { Health::Unready };
            if std::mem::replace(&mut health, now) != now {
                tell(now);
            }
        }
    };
    tokio::join!(liveness, readiness);
}

/// Ends when the container is asked to stop. One that closes its port to drain has not failed.
async fn stopping(pod: &PodContext, name: &str) {
    let Some(mut entry) = pod.node().pods.get(&pod.key) else { return };
    let is_stopping = |run: &Run| run.stop.is_some();
    _ = entry.observed.wait_for(|pod| pod.container(name).running().is_some_and(is_stopping)).await;
}

struct Prober<'a> {
    site: Site<'a>,
    kind: &'static str,
    probe: &'a Probe,
    ticks: tokio::time::Interval,
    /// The pause before the next early try, while there are to be any.
    hurry: Option<Duration>,
    /// The last result, and how many times in a row it has come.
    streak: (bool, i32),
}

fn seconds(value: Option<i32>, default: u64) -> Duration {
    Duration::from_secs(
        value.and_then(|value| value.try_into().ok()).filter(|&value| value > 0).unwrap_or(default),
    )
}

impl<'a> Prober<'a> {
    fn new(site: Site<'a>, kind: &'static str, probe: &'a Probe, started: Timestamp) -> Self {
        let age = Timestamp::now().duration_since(started).try_into().unwrap_or_default();
        let period = seconds(probe.period_seconds, 10);
        let delay = seconds(probe.initial_delay_seconds, 0).saturating_sub(age);
        // We would ask within a millisecond of the exec, which no kubelet does and no program
        // expects, and a failure then would count against the container.
        let delay = delay.max(Duration::from_secs(1).saturating_sub(age));
        let mut ticks = tokio::time::interval_at(Instant::now() + delay, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { site, kind, probe, ticks, hurry: None, streak: (false, 0) }
    }

    /// Also tries between the first ticks, where one success is all that the probe asks for.
    fn hurried(self) -> Self {
        let at_once = self.probe.initial_delay_seconds.unwrap_or(0) == 0
            && self.probe.success_threshold.unwrap_or(1) <= 1;
        Self { hurry: at_once.then_some(FIRST_RETRY), ..self }
    }

    /// Probes until a result has come as many times in a row as its threshold, and returns it.
    async fn settle(&mut self) -> bool {
        loop {
            let early = tokio::select! {
                biased;
                _ = self.ticks.tick() => false,
                () = tokio::time::sleep(self.hurry.unwrap_or_default()), if self.hurry.is_some() => true,
            };
            let limit = seconds(self.probe.timeout_seconds, 1);
            let verdict = tokio::time::timeout(limit, self.site.run_probe(self.probe)).await;
            let verdict = verdict.unwrap_or_else(|_| Err(format!("timed out after {limit:?}")));
            let passed = verdict.is_ok();
            let next = self.hurry.map(|pause| if early { pause * 2 } else { pause });
            self.hurry = next.filter(|&pause| !passed && pause < self.ticks.period());
            match verdict {
                Err(_) if early => continue,
                Err(why) => {
                    let event =
                        Event::warning("Unhealthy", format!("{} probe failed: {why}", self.kind));
                    self.site.pod.announce(Some(&self.site.container.name), event);
                }
                Ok(()) => {}
            }
            self.streak =
                (passed, if self.streak.0 == passed { self.streak.1.saturating_add(1) } else { 1 });
            let threshold = if passed {
                self.probe.success_threshold.unwrap_or(1)
            } else {
                self.probe.failure_threshold.unwrap_or(3)
            };
            if self.streak.1 >= threshold {
                return passed;
            }
        }
    }
}
