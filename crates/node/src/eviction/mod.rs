//! Ends pods that pass their own storage limits, and pods that the node can no longer afford.
//!
//! The kernel sends no word of a filling disk, so this polls. An idle node pays for a few small
//! reads: pods are measured only if they have a storage limit, or once something is short.

mod choice;
mod hoard;
mod threshold;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::choice::Sentence;
use self::hoard::Hoard;
use self::threshold::Shortage;
pub use self::threshold::{Signal, Thresholds};
use crate::node::Node;
use crate::pod::{Desired, Observed, PodFolder, Verdict};
use crate::pods::Entry;
use crate::pressure::{History, Pressure};
use crate::stats::PodStorage;
use crate::stats::disk::Filesystem;
use crate::{blocking, host};

const PERIOD: Duration = Duration::from_secs(2);

/// After walking pods' files, rest this many times as long.
const REST: u32 = 100;
const LONGEST_REST: Duration = Duration::from_secs(30);

/// How long an evicted pod gets to give back what it holds, before the next one is chosen.
const CLEARING: Duration = Duration::from_secs(30);

/// When a node counts itself as under pressure.
#[derive(Clone, Debug)]
pub struct EvictionPolicy {
    pub thresholds: Thresholds,
    /// How long a condition outlasts its shortage.
    pub transition: Duration,
}

/// Evicts each pod that passes a storage limit of its own, for ever.
pub async fn enforce_limits(node: Arc<Node>) {
    let mut rest = PERIOD;
    loop {
        tokio::time::sleep(rest).await;
        let began = Instant::now();
        for pod in Suspect::all(&node, choice::has_storage_limit) {
            let (here, copy) = (node.clone(), pod.clone());
            let used = blocking(move || copy.storage(&here)).await;
            if let Some(sentence) = choice::for_excess(&pod.desired, &used) {
                pod.evict(&node, sentence);
            }
        }
        rest = (began.elapsed() * REST).clamp(PERIOD, LONGEST_REST);
    }
}

/// Keeps the node's pressures true, and evicts one pod at a time while anything is short, for ever.
pub async fn relieve_pressure(node: Arc<Node>, policy: EvictionPolicy) {
    let (thresholds, mut history) = (Arc::new(policy.thresholds), History::new(policy.transition));
    loop {
        let (here, thresholds) = (node.clone(), thresholds.clone());
        let shortages = blocking(move || lasting_shortages(&here, &thresholds)).await;
        let present = history.note(shortages.iter().map(|it| it.signal.pressure()), Instant::now());
        node.pressures.send_if_modified(|shown| std::mem::replace(shown, present) != *shown);

        let evicted = match shortages.first() {
            Some(&shortage) => evict_one(&node, shortage).await,
            None => None,
        };
        if let Some(mut entry) = evicted {
            _ = tokio::time::timeout(CLEARING, entry.observed.wait_for(Observed::is_over)).await;
        }
        // The kernel frees a pod's memory and files a moment after the pod has gone.
        tokio::time::sleep(PERIOD).await;
    }
}

/// What is still short once the node has thrown away all that no pod needs.
fn lasting_shortages(node: &Node, thresholds: &Thresholds) -> Vec<Shortage> {
    let measure = || thresholds.shortages(|signal| supply(node, signal));
    let lacks_disk = |all: &[Shortage]| all.iter().any(|it| it.signal.pressure() == Pressure::Disk);
    let shortages = measure();
    if !lacks_disk(&shortages) {
        return shortages;
    }
    match node.images.store.reclaim(|| !lacks_disk(&measure())) {
        Ok(removed) => {
            node.counters.counts().collected_images += removed.len() as u64;
            removed.iter().for_each(|image| tracing::info!("removed {image} to make room"));
        }
        Err(fault) => tracing::warn!("cannot remove images to make room: {fault}"),
    }
    if lacks_disk(&measure()) {
        remove_finished_logs(node);
    }
    measure()
}

fn supply(node: &Node, signal: Signal) -> Option<host::Supply> {
    let (own, images) = (node.folder.path(), node.images.store.folder());
    match signal {
        Signal::Memory => host::memory(),
        Signal::NodeBytes => Some(Filesystem::of(own)?.bytes),
        Signal::NodeInodes => Some(Filesystem::of(own)?.inodes),
        Signal::ImageBytes => Some(Filesystem::of(images)?.bytes),
        Signal::ImageInodes => Some(Filesystem::of(images)?.inodes),
        Signal::ProcessIds => host::process_ids(),
    }
}

fn remove_finished_logs(node: &Node) {
    let pods = node.pods.all().into_iter().map(|entry| entry.observed.borrow().clone());
    for pod in pods.filter(Observed::is_over) {
        let folder = PodFolder::of(&node.folder, &pod.key);
        for name in pod.containers.keys() {
            if let Err(error) = berth_state::remove_tree(&folder.container(name)) {
                tracing::warn!("{}: cannot remove the logs of {name}: {error}", pod.key);
            }
        }
    }
}

async fn evict_one(node: &Arc<Node>, shortage: Shortage) -> Option<Entry> {
    let (here, pods) = (node.clone(), Suspect::all(node, |_| true));
    let (pod, used) = blocking(move || {
        let hoard = Hoard::largest(&here, shortage.signal);
        let uses = pods.into_iter().map(|pod| (pod.usage(&here, shortage.signal), pod));
        let uses = uses.filter(|(used, pod)| {
            !hoard.as_ref().is_some_and(|hoard| hoard.excuses(&pod.observed.key.tenant, *used))
        });
        let (used, pod) = uses.max_by_key(|(used, pod)| {
            choice::guilt(&pod.desired, shortage.signal.resource(), *used)
        })?;
        Some((pod, used))
    })
    .await?;
    pod.evict(node, choice::for_shortage(shortage, &pod.desired, used));
    Some(pod.entry)
}

/// A pod that may be evicted, as it was when it was listed.
#[derive(Clone)]
struct Suspect {
    entry: Entry,
    desired: Arc<Desired>,
    observed: Observed,
}

impl Suspect {
    fn all(node: &Node, wanted: impl Fn(&Desired) -> bool) -> Vec<Self> {
        let suspect = |entry: Entry| {
            let desired = entry.desired.borrow().clone();
            (wanted(&desired) && !desired.is_critical() && Self::is_open(&entry)).then(|| {
                let observed = entry.observed.borrow().clone();
                Self { entry, desired, observed }
            })
        };
        node.pods.all().into_iter().filter_map(suspect).collect()
    }

    /// Whether an eviction would change anything. A pod may take years over any other end.
    fn is_open(entry: &Entry) -> bool {
        let observed = entry.observed.borrow();
        entry.desired.borrow().sentence.is_none()
            && (observed.is_active() || observed.verdict.is_none() && observed.ending.is_none())
    }

    fn storage(&self, node: &Node) -> PodStorage {
        PodStorage::of(node, &self.desired, &self.observed)
    }

    fn usage(&self, node: &Node, signal: Signal) -> u64 {
        let cgroup = self.observed.qos.pod_cgroup(&node.cgroup, &self.observed.key);
        match signal {
            Signal::Memory => cgroup.memory_use().unwrap_or_default().working_set,
            Signal::NodeBytes | Signal::ImageBytes => self.storage(node).total().bytes,
            Signal::NodeInodes | Signal::ImageInodes => self.storage(node).total().inodes,
            Signal::ProcessIds => cgroup.tasks().unwrap_or(0),
        }
    }

    fn evict(&self, node: &Node, Sentence { cause, message }: Sentence) {
        // It may have finished while it was being measured.
        if Self::is_open(&self.entry) {
            tracing::info!("{}: evicted: {message}", self.observed.key);
            *node.counters.counts().evictions.entry(cause).or_default() += 1;
            self.entry.condemn(Verdict::EVICTED, message);
        }
    }
}
