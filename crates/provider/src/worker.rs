//! One pod's task: it asks the provider, and tells the API server.

use std::sync::Arc;
use std::time::Duration;

use berth_daemon::{fault, patiently, release_pod};
use berth_fault::{Code, Fault, OrFault};
use berth_node::elsewhere::share_of;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::Patch;
use kube::{Api, Resource, ResourceExt};
use serde_json::json;
use tokio::sync::{Semaphore, watch};

use crate::bound::Bound;
use crate::report::has_run;
use crate::room::Claim;
use crate::{Fleet, Provider, Report, TAINT, events, status};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// Returns `uid` once the pod has gone, and nothing of it is left.
pub async fn work<P: Provider>(
    fleet: Arc<Fleet<P>>,
    turns: Arc<Semaphore>,
    uid: String,
    mut versions: watch::Receiver<Option<Arc<Bound>>>,
) -> String {
    let mut worker = Worker { fleet, uid, announced: Vec::new(), claim: None };
    let mut retry = FIRST_RETRY;
    loop {
        // The turn comes first, so that only the pods that have one are parsed.
        let turn = turns.acquire().await;
        let bound = versions.borrow_and_update().clone();
        let is_gone = bound.is_none();
        // Boxed, so that a pod at rest does not hold the room for a request.
        let outcome = Box::pin(worker.step(bound)).await;
        drop(turn);
        let pause = match outcome {
            Ok(None) if is_gone => return worker.uid,
            Ok(pause) => {
                retry = FIRST_RETRY;
                pause
            }
            Err(fault) => {
                tracing::warn!("pod {}: {fault}", worker.uid);
                retry = (retry * 2).min(LONGEST_RETRY);
                Some(retry)
            }
        };
        let changed = tokio::time::timeout(pause.unwrap_or(Duration::MAX), versions.changed());
        if let Ok(Err(_)) = changed.await {
            return worker.uid;
        }
    }
}

struct Worker<P> {
    fleet: Arc<Fleet<P>>,
    uid: String,
    /// The faults that have their event.
    announced: Vec<Fault>,
    claim: Option<Claim>,
}

impl<P: Provider> Worker<P> {
    /// Says when to look again, if ever.
    async fn step(&mut self, bound: Option<Arc<Bound>>) -> Result<Option<Duration>, Fault> {
        let pod = bound.map(|bound| bound.pod()).transpose();
        let pod = pod.or_fault(Code::ApiUnreachable, || "cannot read the pod")?;
        let pod = match pod {
            Some(pod) if pod.metadata.deletion_timestamp.is_none() && !status::is_over(&pod) => pod,
            ended => return self.end(ended).await,
        };
        if self.fleet.room.is_shared() && self.claim.is_none() {
            let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
            self.claim = node.map(|node| self.fleet.room.claim(node, share_of(pod.clone())));
        }
        let report = match stray_daemon(&pod, P::TAINT_VALUE) {
            Some(fault) => Report::held(fault, None),
            None => match self.fleet.provider.run(&pod).await {
                Ok(report) => report,
                // As far as anyone knows, it still runs.
                Err(fault) if has_run(&pod) => {
                    self.announce(&pod, vec![fault]).await?;
                    return Ok(Some(self.fleet.provider.period()));
                }
                Err(fault) => Report::held(fault, Some(self.fleet.provider.period())),
            },
        };
        self.write(&pod, &report).await?;
        self.announce(&pod, report.fault.into_iter().chain(report.notices).collect()).await?;
        Ok(report.recheck)
    }

    /// For a pod that has finished, is being deleted, or has gone.
    async fn end(&mut self, pod: Option<Pod>) -> Result<Option<Duration>, Fault> {
        let removed = self.fleet.provider.remove(&self.uid).await;
        if let (Err(fault), Some(pod)) = (&removed, &pod) {
            self.announce(pod, vec![fault.clone()]).await?;
        }
        if !removed? {
            return Ok(Some(self.fleet.provider.period()));
        }
        self.claim = None;
        let Some(pod) = pod.filter(|pod| pod.metadata.deletion_timestamp.is_some()) else {
            return Ok(None);
        };
        // Whoever keeps the pod, as a Job does, waits for its last phase.
        if !pod.finalizers().is_empty() && !status::is_over(&pod) {
            self.write(&pod, &Report::lost(&pod, None)).await?;
        }
        // An API server that dies in the middle of a deletion leaves it with no grace period.
        if pod.metadata.deletion_grace_period_seconds != Some(0) || pod.finalizers().is_empty() {
            let (api, name) = (self.api(&pod), pod.name_any());
            let node = pod.spec.and_then(|spec| spec.node_name).unwrap_or_default();
            let released = patiently(release_pod(&api, &node, &name, &self.uid)).await;
            released.map_err(|error| fault("delete it", &error))?;
        }
        Ok(None)
    }

    async fn write(&self, pod: &Pod, report: &Report) -> Result<(), Fault> {
        let new = status::of(pod, report, *self.fleet.kubelet.ip(), P::NAME, Timestamp::now());
        let Some(status) = status::patch(pod, &new) else { return Ok(()) };
        let patch = Patch::Strategic(json!({"metadata": {"uid": self.uid}, "status": status}));
        let (api, name, params) = (self.api(pod), pod.name_any(), <_>::default());
        match patiently(api.patch_status(&name, &params, &patch)).await {
            // The pod is gone, or replaced.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            other => other.map(drop).map_err(|error| fault("report its status", &error)),
        }
    }

    /// Gives an event to each of the pod's present faults that has none.
    async fn announce(&mut self, pod: &Pod, faults: Vec<Fault>) -> Result<(), Fault> {
        self.announced.retain(|fault| faults.contains(fault));
        for fault in faults {
            if !self.announced.contains(&fault) {
                events::warn(&self.fleet.client, pod.object_ref(&()), &fault).await?;
                self.announced.push(fault);
            }
        }
        Ok(())
    }

    /// An answer is not worth parsing in full.
    fn api(&self, pod: &Pod) -> Api<Bound> {
        Api::namespaced(self.fleet.client.clone(), &pod.namespace().unwrap_or_default())
    }
}

/// A DaemonSet's pod that is here only because it tolerates everything. It must stay Pending: its
/// controller would replace a pod that failed, for ever.
fn stray_daemon(pod: &Pod, taint_value: &str) -> Option<Fault> {
    let owner = pod.owner_references().iter().find(|owner| owner.kind == "DaemonSet")?;
    let mut tolerations = pod.spec.iter().flat_map(|spec| spec.tolerations.iter().flatten());
    if tolerations.any(|toleration| toleration.key.as_deref() == Some(TAINT)) {
        return None;
    }
    let summary = format!(
        "the DaemonSet {} is held here, since a virtual node has no machine for it to serve",
        owner.name
    );
    let fix = format!(
        "give it a node affinity of `type NotIn [virtual-kubelet]` or, to run it here, a toleration of {TAINT}={taint_value}"
    );
    let evidence = format!("it tolerates the node's taint without naming {TAINT}");
    Some(Fault::new(Code::DaemonsetOnVirtualNode, summary).evidence(evidence).fix(fix))
}
