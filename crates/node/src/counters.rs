//! What the daemon has done since it started, for its own metrics.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;

use crate::pod::{Desired, Observed, Role};

#[derive(Default)]
pub struct Counters(Mutex<Counts>);

#[derive(Clone, Default)]
pub struct Counts {
    pub started_containers: u64,
    pub pod_starts: Histogram,
    pub pulls: Histogram,
    pub failed_pulls: u64,
    pub collected_images: u64,
    /// By the kubelet's name for the cause.
    pub evictions: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Default)]
pub struct Histogram {
    /// How many took no longer than each of [`Self::BOUNDS`].
    pub within: [u64; Self::BOUNDS.len()],
    pub count: u64,
    pub sum: Duration,
}

impl Histogram {
    /// In seconds.
    pub const BOUNDS: [f64; 14] =
        [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0, 600.0];

    fn observe(&mut self, took: Duration) {
        for (count, bound) in self.within.iter_mut().zip(Self::BOUNDS) {
            *count += u64::from(took.as_secs_f64() <= bound);
        }
        self.count += 1;
        self.sum += took;
    }
}

impl Counters {
    pub fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A pod has started once the last of its app containers first runs.
    pub fn launched(
        &self,
        container: &str,
        desired: &Desired,
        observed: &Observed,
        now: Timestamp,
    ) {
        let apps = || desired.with_role(Role::App).map(|member| member.name());
        let run = |name| observed.container(name).run.as_ref();
        let mut counts = self.counts();
        counts.started_containers += 1;
        if apps().any(|name| name == container)
            && run(container).is_some_and(|run| run.number == 0)
            && apps().all(|name| run(name).is_some())
        {
            counts.pod_starts.observe(now.duration_since(observed.accepted).unsigned_abs());
        }
    }

    pub fn pulled(&self, took: Duration, succeeded: bool) {
        match succeeded {
            true => self.counts().pulls.observe(took),
            false => self.counts().failed_pulls += 1,
        }
    }
}
