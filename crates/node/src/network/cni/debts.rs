//! The DELs that are owed. Each has a task that tries until it succeeds, and no pod's deletion
//! waits for that.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use berth_cni::{Attachment, Caller, STALL};
use berth_fault::Fault;
use futures::FutureExt;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Cni;
use super::troubles::steady;
use crate::blocking;
use crate::key::PodKey;
use crate::pod::{PodContext, PodFolder, Sandbox};
use crate::source::Event;
use crate::tenant::Tenant;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// How long a deletion waits for its DEL's turn.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Debt {
    attachment: Arc<Attachment>,
    /// Why it is still owed, once a call has failed or stalled.
    problem: Option<Fault>,
    urge: Arc<Notify>,
}

impl Debt {
    /// A plugin may know a pod by its name, and would then undo a namesake's ADD.
    fn concerns(&self, key: &PodKey) -> bool {
        let pod = &self.attachment.pod;
        pod.uid == key.uid || (&pod.namespace, &pod.name) == (&key.namespace, &key.name)
    }
}

impl Cni {
    /// Sends the pod's DEL, and waits for it unless it fails or stalls.
    pub async fn detach(&self, pod: &PodContext) {
        give_up(pod, self);
        self.note(pod.node(), |troubles| troubles.forget(&pod.key.uid));
        let is_own = |debt: &Debt| debt.attachment.pod.uid == pod.key.uid;
        if let Ok(Some((problem, _))) = timeout(PATIENCE, self.first_problem(is_own)).await {
            let (namespace, name) = (&pod.key.namespace, &pod.key.name);
            let owed = format!("the pod {namespace}/{name} has gone, and its DEL will be retried");
            let event = Event::fault(&problem.evidence(owed));
            pod.announce(None, event.clone());
            pod.tenant.source.announce_node(event);
        }
    }

    /// Waits until the chosen debts are paid, or one has a problem. Gives that, and its record.
    async fn first_problem(&self, chosen: impl Fn(&Debt) -> bool) -> Option<(Fault, PathBuf)> {
        let mut debts = self.debts.subscribe();
        loop {
            {
                let debts = debts.borrow_and_update();
                let mut owed = debts.values().filter(|debt| chosen(debt)).peekable();
                owed.peek()?;
                if let Some(debt) = owed.find(|debt| debt.problem.is_some()) {
                    return debt
                        .problem
                        .clone()
                        .zip(Some(debt.attachment.record_in(&self.records)));
                }
            }
            debts.changed().await.ok()?;
        }
    }
}

/// Sorts an earlier daemon's attachments into those that pods still use, and debts.
pub fn recover(tenant: &Arc<Tenant>, cni: &Cni) {
    for attachment in Attachment::all_in(&cni.records) {
        let is_pinned = berth_runtime::is_mount(&attachment.namespace());
        let user = (tenant.node.pods.recovered().values())
            .filter(|pod| pod.key.tenant == tenant.name)
            .find(|pod| pod.key.uid == attachment.pod.uid && pod.sandbox == Sandbox::Ready)
            .map(|pod| PodFolder::of(&tenant.node.folder, &pod.key).namespaces());
        let own = user.map(|sandbox| sandbox.path(berth_runtime::Namespace::Network));
        if is_pinned && own.is_some_and(|own| is_same_file(&own, &attachment.namespace())) {
            cni.live
                .send_modify(|live| _ = live.insert(attachment.pod.uid.clone(), attachment.into()));
            continue;
        }
        if !is_pinned {
            _ = std::fs::remove_file(attachment.namespace());
        }
        attachment.end_stray_calls();
        owe(tenant, cni, attachment.into());
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| rustix::fs::stat(path).ok().map(|file| (file.st_dev, file.st_ino));
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// The pod has no more use for its attachment, if it has one.
pub fn give_up(pod: &PodContext, cni: &Cni) {
    let mut given_up = None;
    cni.live.send_if_modified(|live| {
        given_up = live.remove(&pod.key.uid);
        given_up.is_some()
    });
    given_up.into_iter().for_each(|attachment| owe(&pod.tenant, cni, attachment));
}

/// Fails while the installed network is owed a DEL for this pod. A debt to another network is no
/// obstacle: that network may be gone for good.
pub async fn clear_before_add(pod: &PodContext, cni: &Cni) -> Result<(), Fault> {
    let installed = cni.installed()?;
    let is_due = |debt: &Debt| {
        let network = debt.attachment.config.as_ref();
        debt.concerns(&pod.key) && network.is_none_or(|old| old.name == installed.config.name)
    };
    let mut debts = cni.debts.subscribe();
    debts.borrow().values().filter(|debt| is_due(debt)).for_each(|debt| debt.urge.notify_one());
    _ = timeout(STALL, debts.wait_for(|debts| !debts.values().any(is_due)).map(drop)).await;
    let Some((problem, record)) = cni.first_problem(is_due).await else { return Ok(()) };
    let way_out = format!("to forgo that DEL, remove {}", record.display());
    let added = cni.troubles().of(&pod.key.uid);
    Err(match added {
        Some(added) => {
            let also = format!(
                "the DEL that must precede another ADD is held up too: {}",
                problem.summary
            );
            added.evidence(also).evidence(way_out)
        }
        None => problem.evidence("a DEL must succeed before this pod's ADD").evidence(way_out),
    })
}

pub fn owe(tenant: &Arc<Tenant>, cni: &Cni, attachment: Arc<Attachment>) {
    let urge = Arc::new(Notify::new());
    let debt = Debt { attachment: attachment.clone(), problem: None, urge: urge.clone() };
    cni.debts.send_modify(|debts| _ = debts.insert(attachment.id.clone(), debt));
    let tenant = tenant.clone();
    tokio::spawn(async move {
        if let Some(cni) = &tenant.network.cni {
            pay(&tenant, cni, &attachment, &urge).await;
        }
    });
}

async fn pay(tenant: &Tenant, cni: &Cni, attachment: &Attachment, urge: &Notify) {
    let (record, pod) = (attachment.record_in(&cni.records), &attachment.pod);
    let (mut touched, mut pause) = (cni.touched.subscribe(), FIRST_PAUSE);
    let set_problem = |fault| {
        cni.debts.send_modify(|debts| {
            if let Some(Debt { problem, .. }) = debts.get_mut(&attachment.id) {
                *problem = Some(steady(problem.take(), fault));
            }
        });
    };
    while record.exists() {
        let Err(fault) = delete(cni, attachment, &set_problem).await else {
            if pause > FIRST_PAUSE {
                let message =
                    format!("The DEL for the pod {}/{} has succeeded", pod.namespace, pod.name);
                tenant.source.announce_node(Event::normal("PodNetworkReleased", message));
            }
            break;
        };
        if pause == FIRST_PAUSE {
            tracing::warn!("{}/{}: a DEL is owed: {fault}", pod.namespace, pod.name);
        }
        set_problem(fault);
        tokio::select! {
            () = urge.notified() => {}
            _ = touched.changed() => {}
            () = sleep(pause) => {}
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    let namespace = attachment.namespace();
    blocking(move || {
        _ = berth_runtime::unmount(&namespace);
        _ = [namespace, record].map(std::fs::remove_file);
    })
    .await;
    cni.debts.send_modify(|debts| _ = debts.remove(&attachment.id));
}

/// With the ADD's config. A mistake in that would fail every DEL, so the network's present config
/// is tried next.
async fn delete(
    cni: &Cni,
    attachment: &Attachment,
    on_stall: &(impl Fn(Fault) + Sync),
) -> Result<(), Fault> {
    let (installed, reinstalled) = (cni.installed(), cni.reinstalled().shared());
    let turn = cni.turn(|fault| {
        on_stall(fault);
        reinstalled.clone().boxed()
    });
    let turn = turn.await;
    let Some(old) = &attachment.config else {
        return turn.caller().delete(&installed?.config, attachment).await;
    };
    let successor = installed.ok().filter(|now| now.config.name == old.name && now.config != *old);
    let Some(successor) = successor else { return turn.caller().delete(old, attachment).await };
    // A plugin that never finished the ADD may be one that hangs, and has been configured away.
    let deadline = if attachment.result.is_some() { cni.settings.deadline } else { STALL };
    match (Caller { deadline, ..turn.caller() }).delete(old, attachment).await {
        Ok(()) => Ok(()),
        Err(_) => turn.caller().delete(&successor.config, attachment).await,
    }
}
