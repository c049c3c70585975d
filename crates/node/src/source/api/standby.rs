//! What a daemon does on a host where the node cannot even open: it tells the cluster why, on the
//! Node and on each pod that waits for it, until the host has been repaired.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_manifest::Taint;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{self as core, Pod};
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::sync::watch;

use super::fitness::Fitness;
use super::statics::is_mirror;
use super::{ApiSource, Change, fault};
use crate::ailments::{self, RECHECK};
use crate::key::{PodKey, TenantName};
use crate::node::{Node, NodeFolder};
use crate::pod::{PodFolder, held_status};
use crate::source::Event;

/// With no lease, it is the status that shows that the node is alive.
const HEARTBEAT: Duration = Duration::from_secs(10);

/// Events expire, and `kubectl describe` shows a waiting pod's fault nowhere else.
const REMINDER: Duration = Duration::from_secs(600);

/// Who the node is, for as long as it cannot say so itself.
pub struct Standby<'a> {
    pub config: &'a kube::Config,
    /// The host name, if `None`.
    pub name: Option<String>,
    pub address: Ipv4Addr,
    pub taints: &'a [Taint],
    pub folder: &'a NodeFolder,
}

impl Standby<'_> {
    /// Repeats `open` for as long as it is the host that makes it fail.
    pub async fn until(
        self,
        open: impl AsyncFn() -> Result<Arc<Node>, Fault>,
    ) -> Result<Arc<Node>, Fault> {
        let attempt = async || {
            // A node with pods opens if it can at all, to look after them. One without holds on
            // to nothing, so that the repair may be to mount a disk over the whole state folder.
            if PodFolder::all(self.folder).is_empty() {
                ailments::examine(self.folder).await.map_or(Ok(()), Err)?;
            }
            open().await
        };
        let first = match attempt().await {
            Err(fault) if self.is_the_hosts(&fault) => fault,
            opened => return opened,
        };
        let name = self.name.clone().unwrap_or_else(crate::host::name);
        let source = ApiSource::connect(self.config.clone(), name.clone())?;
        let (latest, mut faults) = watch::channel(first);
        let retry = async {
            loop {
                tokio::time::sleep(RECHECK).await;
                match attempt().await {
                    Err(new) if self.is_the_hosts(&new) => {
                        latest.send_if_modified(|old| std::mem::replace(old, new) != *old);
                    }
                    opened => return opened,
                }
            }
        };
        let tell = async {
            loop {
                let fault = faults.borrow_and_update().clone();
                tracing::warn!("the node cannot start pods: {fault}");
                tokio::select! {
                    _ = tokio::time::timeout(REMINDER, faults.changed()) => {}
                    _ = insist(|| self.tell_node(&source, &name, &fault)) => {}
                    _ = insist(|| self.tell_pods(&source, &name, &fault)) => {}
                }
            }
        };
        tokio::select! {
            opened = retry => opened,
            never = tell => never,
        }
    }

    /// If another daemon has the folder, then the Node is that one's to speak for.
    fn is_the_hosts(&self, fault: &Fault) -> bool {
        let is_repairable = matches!(
            fault.code,
            Code::KernelFeatureMissing
                | Code::CgroupUnusable
                | Code::OverlayUnsupportedOnDataDir
                | Code::StateUnusable
                | Code::KeeperUnreachable
                | Code::NotRoot
        );
        is_repairable && !self.folder.has_daemon()
    }

    async fn tell_node(
        &self,
        source: &ApiSource,
        name: &str,
        why: &Fault,
    ) -> Result<Infallible, Fault> {
        let (calls, nodes) = (&source.calls, Api::<core::Node>::all(source.calls.client.clone()));
        let report = async || {
            let node = match calls.make(nodes.get_opt(name)).await? {
                Some(node) => node,
                None => {
                    let node = json!({"metadata": {"name": name}, "spec": {"taints": self.taints}});
                    let node = serde_json::from_value(node).map_err(kube::Error::SerdeError)?;
                    calls.make(nodes.create(&PostParams::default(), &node)).await?
                }
            };
            let shown = node.status.and_then(|status| status.conditions).unwrap_or_default();
            let conditions = Fitness::Unfit(why.clone()).conditions(&shown);
            let patch = Patch::Strategic(json!({"status": {"conditions": conditions}}));
            calls.make(nodes.patch_status(name, &PatchParams::default(), &patch)).await
        };
        loop {
            report().await.map_err(|error| fault("report the node's status", &error))?;
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    /// A pod that has ever started is left as it is: its containers may still run.
    async fn tell_pods(
        &self,
        source: &ApiSource,
        name: &str,
        why: &Fault,
    ) -> Result<Infallible, Fault> {
        let all = Api::<Pod>::all(source.calls.client.clone());
        let mut changes = source.calls.changes(all, &format!("spec.nodeName={name}"));
        let mut told = BTreeSet::new();
        loop {
            let pods = match changes.next().await {
                Some(Change::All(pods)) => pods,
                Some(Change::Put(pod)) => vec![pod],
                Some(Change::Gone(pod)) => {
                    PodKey::of(&TenantName::system(), &pod).inspect(|key| _ = told.remove(key));
                    continue;
                }
                Some(Change::Failed(fault)) => return Err(fault),
                None => std::future::pending().await,
            };
            for pod in pods.into_iter().filter(|pod| !is_mirror(pod) && is_unstarted(pod)) {
                let Some(key) = PodKey::of(&TenantName::system(), &pod) else { continue };
                if pod.metadata.deletion_timestamp.is_some() {
                    source.delete(&key).await?;
                } else if told.insert(key.clone()) {
                    let status = held_status(key.clone(), pod, why.clone(), self.address);
                    source.patch_status(&key, &status).await?;
                    source.events.about_pod(&key, Event::warning("FailedCreatePodSandBox", why));
                }
            }
        }
    }
}

fn is_unstarted(pod: &Pod) -> bool {
    pod.status.as_ref().is_none_or(|status| {
        let mut all =
            status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        status.phase.as_deref() == Some("Pending") && all.all(|each| each.container_id.is_none())
    })
}

async fn insist<F: Future<Output = Result<Infallible, Fault>>>(work: impl Fn() -> F) -> Infallible {
    loop {
        let Err(fault) = work().await;
        tracing::warn!("{fault}");
        tokio::time::sleep(2 * RECHECK).await;
    }
}
