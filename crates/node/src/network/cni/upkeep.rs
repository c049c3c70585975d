//! CHECK and GC. What they find is told, and no pod is disturbed for it.

use std::time::Duration;

use berth_cni::Attachment;
use tokio::time::{sleep, timeout};

use super::{Cni, survey};
use crate::blocking;
use crate::source::Event;
use crate::tenant::Tenant;

const CHECK_PERIOD: Duration = Duration::from_secs(300);
const COLLECTION_PERIOD: Duration = Duration::from_secs(3600);

/// How often GC looks for a moment with no ADD or DEL. To queue for one would put every later pod
/// behind a call that hangs.
const GAP_SEARCH: Duration = Duration::from_millis(130);

/// Checks one pod at a time: first those of an earlier daemon, and then all, every few minutes.
pub async fn check(tenant: &Tenant, cni: &Cni) {
    let mut workers = tenant.node.pods.watch();
    let adopted = workers
        .wait_for(|_| !tenant.node.pods.recovered().keys().any(|pod| pod.tenant == tenant.name));
    drop(timeout(CHECK_PERIOD, adopted).await);
    loop {
        let attached = cni.live.borrow().clone();
        for (key, _) in tenant.node.pods.of(&tenant.name) {
            let Some(attachment) = attached.get(&key.uid) else { continue };
            let (mut live, caller) = (cni.live.subscribe(), cni.caller());
            let given_up = async {
                let id = Some(&attachment.id);
                drop(live.wait_for(|live| live.get(&key.uid).map(|now| &now.id) != id).await);
            };
            tokio::select! {
                biased;
                () = given_up => {}
                checked = caller.check(attachment) => match checked {
                    Ok(doubts) => doubts.iter().for_each(|doubt| tracing::debug!("{key}: {doubt}")),
                    Err(fault) => {
                        let fault = fault.fix("if the pod's network does not work, delete the pod");
                        tenant.source.announce(&key, Event::warning("NetworkCheckFailed", fault));
                    }
                },
            }
        }
        sleep(CHECK_PERIOD).await;
    }
}

/// When a network is installed, when its range is full, and every hour.
pub async fn collect(tenant: &Tenant, cni: &Cni) {
    loop {
        _ = timeout(COLLECTION_PERIOD, cni.wants_collection.notified()).await;
        let Some(installed) = cni.installed().ok().filter(|it| it.config.has_collection()) else {
            continue;
        };
        let _alone = loop {
            match cni.collection.try_write() {
                Ok(alone) => break alone,
                Err(_) => sleep(GAP_SEARCH).await,
            }
        };
        // Debts too, since GC is no substitute for their DELs.
        let records = cni.records.clone();
        let recorded = blocking(move || Attachment::all_in(&records)).await;
        let mut ids: Vec<_> = recorded.into_iter().map(|attachment| attachment.id).collect();
        ids.extend(cni.live.borrow().values().map(|attachment| attachment.id.clone()));
        ids.sort_unstable();
        ids.dedup();
        if let Err(fault) = survey::hurried(cni).collect(&installed.config, &ids).await {
            tenant.source.announce_node(Event::fault(&fault));
        }
    }
}
