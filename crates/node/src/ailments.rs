//! Faults of the whole node, which keep it from starting pods. They become its conditions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_fault::{Code, Fault};
use tokio::sync::{Notify, watch};

use crate::blocking;
use crate::node::{Node, NodeFolder};

/// How often a broken host is looked at again: a mount or a loaded module sends no signal.
pub const RECHECK: Duration = Duration::from_millis(500);

/// What is broken. Causes come before their symptoms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// The host is going down. No container can start.
    Shutdown,
    /// The kernel, its cgroups or the node's folder. No container can start.
    Host,
    /// Pods on the host's network still start.
    Network,
}

#[derive(Default)]
pub struct Ailments {
    present: watch::Sender<BTreeMap<Subject, Fault>>,
    repairs: watch::Sender<()>,
    suspicion: Notify,
}

impl Ailments {
    /// Says what is wrong with `subject` now, if anything is.
    pub fn set(&self, subject: Subject, fault: Option<Fault>) {
        let changed = self.present.send_if_modified(|present| match &fault {
            Some(fault) => present.insert(subject, fault.clone()).as_ref() != Some(fault),
            None => present.remove(&subject).is_some(),
        });
        if changed {
            match fault {
                Some(fault) => tracing::warn!("the node cannot start pods: {fault}"),
                None => tracing::info!("repaired: {subject:?}"),
            }
            self.retry_waiting();
        }
    }

    pub fn check(&self, subject: Subject) -> Result<(), Fault> {
        self.present.borrow().get(&subject).cloned().map_or(Ok(()), Err)
    }

    /// Whether any container could start.
    pub fn check_start(&self) -> Result<(), Fault> {
        self.check(Subject::Shutdown).and(self.check(Subject::Host))
    }

    pub fn first(&self) -> Option<(Subject, Fault)> {
        self.present.borrow().first_key_value().map(|(&subject, fault)| (subject, fault.clone()))
    }

    pub fn watch(&self) -> watch::Receiver<BTreeMap<Subject, Fault>> {
        self.present.subscribe()
    }

    /// Something has been freed or mended, so each pod that the node holds tries again at once.
    pub fn retry_waiting(&self) {
        self.repairs.send_replace(());
    }

    pub fn watch_repairs(&self) -> watch::Receiver<()> {
        self.repairs.subscribe()
    }

    /// Takes one pod's fault. If it may be every pod's, the host is examined.
    pub fn consider(&self, fault: &Fault) {
        if matches!(
            fault.code,
            Code::KernelFeatureMissing
                | Code::CgroupUnusable
                | Code::OverlayUnsupportedOnDataDir
                | Code::StateUnusable
                | Code::SandboxSetupFailed
                | Code::LaunchFailed
                | Code::KeeperUnreachable
        ) {
            self.suspicion.notify_one();
        }
    }
}

/// The first reason why no container could start from `folder`.
pub async fn examine(folder: &NodeFolder) -> Option<Fault> {
    let containers = berth_runtime::Runtime::containers_folder(&folder.runtime());
    blocking(move || {
        let kernel = berth_runtime::host::kernel().into_iter().next();
        kernel.or_else(|| berth_runtime::host::overlay(&containers).err())
    })
    .await
}

/// Examines the host after a pod's failure, and then until it is well. A healthy node pays nothing.
pub async fn watch_host(node: Arc<Node>) {
    loop {
        if node.ailments.check(Subject::Host).is_ok() {
            node.ailments.suspicion.notified().await;
        }
        node.ailments.set(Subject::Host, examine(&node.folder).await);
        tokio::time::sleep(RECHECK).await;
    }
}
