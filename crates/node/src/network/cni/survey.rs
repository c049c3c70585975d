//! Follows what is installed, and whether it says that it is ready.

use std::sync::Arc;
use std::time::Duration;

use berth_cni::{Attachment, Caller, Config, Fingerprint, Watcher};
use berth_fault::{Code, Fault};
use tokio::time::sleep;

use super::{Cni, Installed, request};
use crate::blocking;
use crate::source::Event;
use crate::tenant::Tenant;

/// How often STATUS is sent and the programs are read, for what inotify cannot see: an agent, or a
/// library in another folder.
const WHILE_WELL: Duration = Duration::from_secs(5);
const WHILE_BROKEN: Duration = Duration::from_millis(750);

/// Against a plugin that writes to its own folders at each call.
const PACE: Duration = Duration::from_millis(200);

/// For VERSION, STATUS and GC, which hold up other work.
const SHORT_DEADLINE: Duration = Duration::from_secs(5);

pub async fn follow(tenant: &Tenant, cni: &Cni) {
    let mut watcher = Watcher::new();
    loop {
        watcher.follow(&cni.settings.folders);
        look(tenant, cni).await;
        let ask_and_rest = async {
            let pause = if is_ready(tenant, cni).await { WHILE_WELL } else { WHILE_BROKEN };
            sleep(PACE).await;
            _ = tokio::time::timeout(pause - PACE, cni.wants_survey.notified()).await;
        };
        let touch = async {
            sleep(PACE).await;
            watcher.changed().await;
        };
        tokio::select! {
            () = ask_and_rest => {}
            () = touch => {
                look(tenant, cni).await;
                cni.touched.send_replace(());
                tenant.node.ailments.retry_waiting();
            }
        }
    }
}

pub async fn look(tenant: &Tenant, cni: &Cni) {
    let found = read(tenant, cni).await;
    if found == cni.installed() {
        return;
    }
    let name = |installed: &Arc<Installed>| {
        let config @ Config { name, path, version, .. } = &installed.config;
        format!("the network {name} of {}: {}, CNI {version}", path.display(), config.chain())
    };
    let old = cni.installed.send_replace(found.clone());
    if let Some(new) = found.iter().map(name).find(|new| old.as_ref().map(name).as_ref() != Ok(new))
    {
        tracing::info!("new pods join {new}");
        tenant
            .source
            .announce_node(Event::normal("CniConfigLoaded", format!("New pods join {new}")));
    }
    // Those that an earlier daemon attached are the only sign that its programs worked.
    let is_proven = found.is_ok_and(|found| {
        let uses = |attachment: &Arc<Attachment>| attachment.config.as_ref() == Some(&found.config);
        old.is_err() && cni.live.borrow().values().any(uses)
    });
    cni.note(&tenant.node, |troubles| troubles.begin_afresh(is_proven));
    cni.wants_collection.notify_one();
    tenant.node.ailments.retry_waiting();
}

async fn read(tenant: &Tenant, cni: &Cni) -> Result<Arc<Installed>, Fault> {
    tenant.network.open_beside_plugins().await?;
    let folders = cni.settings.folders.clone();
    let (mut config, programs) = blocking(move || {
        let config = folders.choose()?;
        let programs = Fingerprint::of(&folders, &config);
        folders.examine(&config).into_iter().next().map_or(Ok((config, programs)), Err)
    })
    .await?;
    if config.has_capability(request::RANGES) && cni.pod_range.borrow().is_none() {
        let why = format!("{} asks for it, by the capability ipRanges", config.path.display());
        return Err(crate::network::no_range().evidence(why));
    }
    let known = cni
        .installed()
        .ok()
        .filter(|known| known.programs == programs && known.config.versions == config.versions);
    config.version = match known {
        Some(known) => known.config.version,
        None => hurried(cni).negotiate(&config).await,
    };
    Ok(Arc::new(Installed { config, programs }))
}

/// Sends STATUS. Its answer is the node's condition, and holds up no ADD.
async fn is_ready(tenant: &Tenant, cni: &Cni) -> bool {
    let Ok(installed) = cni.installed() else { return false };
    let mut refusal = hurried(cni).status(&installed.config).await.err();
    // A full range never makes a node unfit.
    refusal.take_if(|fault| fault.code == Code::AddressRangeFull);
    if let Some(fault) = refusal.take() {
        refusal = Some(tenant.network.api_address.blame(tenant, fault).await);
    }
    let is_ready = refusal.is_none();
    cni.note(&tenant.node, |troubles| troubles.set_status(refusal));
    is_ready
}

pub fn hurried(cni: &Cni) -> Caller<'_> {
    Caller { deadline: cni.settings.deadline.min(SHORT_DEADLINE), ..cni.caller() }
}
