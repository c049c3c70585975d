//! The task that owns one pod. It alone changes the pod's state: it plans, records what it is about
//! to do, hands the steps to other tasks, and takes in what comes of them.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use super::observed::{Observed, Sandbox};
use super::plan::{Step, plan};
use super::recorder::Recorder;
use super::reporter::{self, Reporter};
use super::status::is_ready;
use super::steps::{Job, Outcome, Slot};
use super::{Desired, Inputs, PodContext, PodFolder, sandbox, status};
use crate::blocking;
use crate::container::Prepared;
use crate::share::Share;
use crate::tenant::Tenant;
use crate::volume::Volumes;

pub(super) struct Worker {
    pub tenant: Arc<Tenant>,
    pub folder: PodFolder,
    pub desired: Arc<Desired>,
    pub observed: Observed,
    pub inputs: Inputs,
    pub volumes: Volumes,
    pub prepared: HashMap<String, Prepared>,
    /// The jobs that can be given up. Dropping one ends it.
    pub tasks: HashMap<Slot, AbortOnDropHandle<()>>,
    pub outcomes: mpsc::UnboundedSender<Outcome>,
    reporter: Reporter,
    recorder: Recorder,
}

/// Looks after a pod until it has been deleted and nothing of it is left.
pub async fn run(
    tenant: Arc<Tenant>,
    mut wanted: watch::Receiver<Arc<Desired>>,
    seen: watch::Sender<Observed>,
) {
    let (desired, observed) = (wanted.borrow_and_update().clone(), seen.borrow().clone());
    let (outcomes, mut results) = mpsc::unbounded_channel();
    let (mut network, mut leases) = (tenant.network.watch_vpc(), tenant.network.watch_leases());
    let mut repairs = tenant.node.ailments.watch_repairs();
    let names_pods = tenant.source.view().names_pods;
    let mut worker = Worker {
        folder: PodFolder::of(&tenant.node.folder, &observed.key),
        reporter: Reporter::start(
            tenant.source.clone(),
            observed.key.clone(),
            desired.pod.status.clone().unwrap_or_default(),
        ),
        tenant,
        desired: desired.clone(),
        observed,
        inputs: Inputs::default(),
        volumes: Volumes::default(),
        prepared: HashMap::new(),
        tasks: HashMap::new(),
        outcomes,
        recorder: Recorder::default(),
    };
    worker.want(desired);
    worker.adopt().await;

    loop {
        let now = Timestamp::now();
        let plan = plan(&worker.desired, &worker.observed, now);
        let finished = plan.steps.contains(&Step::Finish);
        let settled = plan.steps.is_empty();
        let jobs: Vec<Job> =
            plan.steps.into_iter().filter_map(|step| worker.begin(step, now)).collect();
        seen.send_replace(worker.observed.clone());
        if settled || finished {
            worker.publish(now);
        }
        if finished {
            return worker.finish().await;
        }
        let recorded = worker.recorder.note(&worker.folder, &worker.observed).await;
        worker.recorder.keep(&worker.folder, &worker.desired, &worker.observed).await;
        jobs.into_iter().for_each(|job| worker.spawn(job, &recorded));
        if !settled {
            continue;
        }

        let wake = plan.wake.into_iter().chain(status::next_change(&worker.observed, now)).min();
        let pause =
            wake.map(|time| time.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let in_sandbox =
            worker.observed.sandbox == Sandbox::Ready && worker.observed.ending.is_none();
        let is_held = worker.observed.holds().next().is_some();
        tokio::select! {
            Some(outcome) = results.recv() => worker.take(outcome, Timestamp::now()),
            Ok(()) = wanted.changed() => worker.want(wanted.borrow_and_update().clone()),
            () = worker.inputs.changed() => worker.observed.inputs_changed(Timestamp::now()),
            Ok(()) = network.changed() => worker.observed.inputs_changed(Timestamp::now()),
            Ok(()) = repairs.changed(), if is_held => worker.observed.retry(Timestamp::now()),
            Ok(()) = leases.changed(), if names_pods && in_sandbox => {
                let pod = worker.context();
                _ = blocking(move || sandbox::write_hosts(&pod)).await;
            }
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
}

impl Worker {
    pub fn context(&self) -> PodContext {
        PodContext {
            tenant: self.tenant.clone(),
            key: self.observed.key.clone(),
            folder: self.folder.clone(),
            desired: self.desired.clone(),
            inputs: self.inputs.clone(),
            qos: self.observed.qos,
            address: self.observed.address,
        }
    }

    /// Takes a new version of the pod.
    fn want(&mut self, desired: Arc<Desired>) {
        let old = std::mem::replace(&mut self.desired, desired);
        let new = self.desired.clone();
        self.observed.share = Share::of(&new);
        if self.observed.ending.is_none() && new.deletion.is_none() {
            self.inputs.extend(&*self.tenant.source, &new);
        }
        for member in &new.members {
            if old.member(member.name()).is_some_and(|was| was.spec != member.spec) {
                self.abandon_preparation(member.name());
            }
        }
        let (was, is) = (&old.pod.metadata, &new.pod.metadata);
        let relabelled = (&was.labels, &was.annotations) != (&is.labels, &is.annotations);
        if relabelled || was.generation != is.generation || !old.has_resources_of(&new) {
            self.observed.inputs_changed(Timestamp::now());
        }
        // While a node is out of touch, the node controller marks its pods unready.
        if is_ready(old.pod.status.as_ref())
            && !is_ready(new.pod.status.as_ref())
            && is_ready(Some(&self.reporter.latest()))
        {
            self.reporter.repeat();
        }
    }

    /// Picks up where an earlier daemon left off. Does nothing for a new pod.
    async fn adopt(&mut self) {
        // A folder with no record in it: whatever the pod had may still be there.
        if self.folder.path().exists()
            && self.folder.record().load::<Observed>().ok().flatten().is_none()
        {
            self.observed.sandbox = Sandbox::Partial;
        }
        if self.observed.sandbox == Sandbox::Ready
            && !self.folder.namespaces().holds(&sandbox::namespaces(&self.desired))
        {
            self.observed.lose_sandbox();
        }
        self.observed.guest.resume();
        let names: Vec<String> = self.observed.containers.keys().cloned().collect();
        for name in names {
            let container = self.observed.container_mut(&name);
            if let Some(id) = container.launching.as_ref().map(|run| run.id.clone()) {
                match self.tenant.node.runtime.find(&id).await {
                    Some(started) => container.launched(Some(started)),
                    None => {
                        container.launching = None;
                        let node = self.tenant.node.clone();
                        _ = blocking(move || node.runtime.remove(&id)).await;
                    }
                }
            }
            container.resume();
            self.watch_over(&name);
            self.keep_vigil(&name);
        }
    }

    fn publish(&mut self, now: Timestamp) {
        if self.desired.deletion.is_none_or(|deletion| !deletion.withdrawn) {
            let status = status::status(
                &self.desired,
                &self.observed,
                self.tenant.node.address,
                &self.reporter.latest(),
                now,
            );
            self.reporter.publish(status);
        }
    }

    async fn finish(self) {
        let Self { tenant, folder, desired, observed: Observed { key, .. }, reporter, .. } = self;
        reporter.flush().await;
        if desired.deletion.is_some_and(|deletion| !deletion.withdrawn) {
            reporter::insist(&key, || tenant.source.release(&key)).await;
        }
        if let Err(error) = blocking(move || folder.remove()).await {
            tracing::warn!("{key}: cannot remove its folder: {error}");
        }
    }
}
