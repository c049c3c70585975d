//! Carries a pod's latest status to its source, so that a slow source never holds up the pod.

use std::sync::Arc;
use std::time::Duration;

use berth_fault::Fault;
use k8s_openapi::api::core::v1::PodStatus;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::status::{CREATING, INITIALIZING};
use crate::key::PodKey;
use crate::source::Source;

/// Most pods run before this has passed, and so cost the API server one write instead of several.
const QUIET_START: Duration = Duration::from_secs(1);

pub struct Reporter {
    latest: watch::Sender<PodStatus>,
    task: JoinHandle<()>,
}

impl Reporter {
    /// `known` is what the source has already.
    pub fn start(source: Arc<dyn Source>, key: PodKey, known: PodStatus) -> Self {
        let (latest, mut statuses) = watch::channel(known);
        let task = tokio::spawn(async move {
            while statuses.changed().await.is_ok() {
                _ = tokio::time::timeout(QUIET_START, statuses.wait_for(is_news)).await;
                insist(&key, || {
                    let (status, source, key) =
                        (statuses.borrow_and_update().clone(), &source, &key);
                    async move { source.report(key, &status).await }
                })
                .await;
            }
        });
        Self { latest, task }
    }

    pub fn latest(&self) -> watch::Ref<'_, PodStatus> {
        self.latest.borrow()
    }

    pub fn publish(&self, status: PodStatus) {
        if *self.latest() != status {
            self.latest.send_replace(status);
        }
    }

    /// Sends the latest status again, because someone else has changed it at the source.
    pub fn repeat(&self) {
        self.latest.send_modify(|_| {});
    }

    /// Returns once the source has the last status.
    pub async fn flush(self) {
        drop(self.latest);
        _ = self.task.await;
    }
}

/// Whether a status says more than that the pod is on its way.
fn is_news(status: &PodStatus) -> bool {
    let all = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let mut reasons = all.map(|each| {
        each.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref())
    });
    status.phase.as_deref() != Some("Pending")
        || !reasons.all(|reason| matches!(reason, Some(CREATING | INITIALIZING)))
}

/// Repeats a call to the source until it succeeds.
pub async fn insist<F>(key: &PodKey, mut call: impl FnMut() -> F)
where
    F: Future<Output = Result<(), Fault>>,
{
    let mut pause = Duration::from_millis(50);
    while let Err(fault) = call().await {
        tracing::warn!("{key}: {fault}");
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(5));
    }
}
