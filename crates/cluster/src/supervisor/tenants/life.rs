//! One tenant, from its creation to its deletion.

use std::sync::Arc;
use std::time::Duration;

use berth_daemon::patiently;
use berth_fault::Fault;
use berth_network::overlap;
use berth_tenancy::{NAMESPACE, Phase, SYSTEM, Spec, Status, Tenant};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::record::Kept;
use super::{Host, enrol, external, hosted, status, unavailable};
use crate::api::{Api, reason};
use crate::supervisor::services::Services;

const FINALIZER: &str = "berth/tenant";
const RETRY: Duration = Duration::from_secs(3);

/// For certificates that are growing old.
const REVIEW: Duration = Duration::from_secs(3600);

/// A control plane that answers. Dropping it ends whatever berth runs of it.
pub struct Plane {
    pub api: Api,
    pub _services: Services,
    pub _forwarder: Option<AbortOnDropHandle<()>>,
}

/// Returns once neither the Tenant nor anything of it is left.
pub async fn live(host: Arc<Host>, name: String, mut latest: watch::Receiver<Option<Tenant>>) {
    let (mut plane, mut nodes) = (None, host.nodes.subscribe());
    loop {
        let tenant = latest.borrow_and_update().clone();
        let uid = tenant.as_ref().and_then(Tenant::uid);
        let is_wanted = |it: &Option<Tenant>| {
            it.as_ref()
                .is_some_and(|it| it.uid() == uid && it.metadata.deletion_timestamp.is_none())
        };
        let is_stale = host
            .recall(&name)
            .is_some_and(|kept| kept.is_deleted || Some(&kept.uid) != uid.as_ref());
        nodes.mark_unchanged();
        let outcome = match &tenant {
            Some(own) if name == SYSTEM => {
                let ready = Status {
                    nodes: Some(host.members().await.len()),
                    observed_generation: own.metadata.generation,
                    ..status(Phase::Ready, None)
                };
                host.report(own, ready).await.then_some(()).ok_or(None)
            }
            Some(wanted) if is_wanted(&tenant) && !is_stale => tokio::select! {
                outcome = serve(&host, wanted, &mut plane) => outcome,
                _ = async { latest.clone().wait_for(|now| !is_wanted(now)).await.map(drop) } => continue,
            },
            _ => match remove(
                &host,
                &name,
                tenant.as_ref().filter(|_| !is_wanted(&tenant)),
                plane.take(),
            )
            .await
            {
                Ok(()) if latest.borrow().is_none() => return,
                Ok(()) if is_wanted(&tenant) => continue,
                outcome => outcome.map_err(Some),
            },
        };
        if let Err(Some(fault)) = &outcome {
            tracing::warn!("the tenant {name}: {fault}");
            let phase = if is_wanted(&tenant) { Phase::Failed } else { Phase::Deleting };
            if let Some(tenant) = &tenant {
                host.report(tenant, described(&host, tenant, phase, Some(fault.to_string()))).await;
            }
        }
        tokio::select! {
            _ = latest.changed() => {}
            _ = nodes.changed() => {}
            () = tokio::time::sleep(if outcome.is_ok() { REVIEW } else { RETRY }) => {}
        }
    }
}

fn described(host: &Host, tenant: &Tenant, phase: Phase, message: Option<String>) -> Status {
    let kept = host.recall(&tenant.name_any());
    Status {
        observed_generation: tenant.metadata.generation,
        id: kept.as_ref().map(|kept| kept.id),
        server: kept.as_ref().and_then(|kept| kept.server),
        nodes: kept.map(|kept| kept.nodes.len()),
        ..status(phase, message)
    }
}

/// `Err(None)` is for what only needs another try.
async fn serve(
    host: &Host,
    tenant: &Tenant,
    plane: &mut Option<Plane>,
) -> Result<(), Option<Fault>> {
    let name = tenant.name_any();
    // A mistake leaves a tenant that runs as it was.
    let spec = accept(host, tenant);
    set_finalizer(host, tenant, true).await?;
    let mut kept = match host.recall(&name) {
        Some(kept) => {
            let spec = spec.clone().unwrap_or(kept.spec.clone());
            // Its API server reads this range only as it starts.
            plane.take_if(|_| !spec.external && spec.node_ports() != kept.spec.node_ports());
            Kept { spec, ..kept }
        }
        None => host.register(&name, tenant.uid().unwrap_or_default(), spec.clone()?)?,
    };
    host.keep(&kept)?;
    let is_starting = plane.is_none();
    let plane = match plane {
        Some(plane) => plane,
        None if kept.spec.external => plane.insert(external::reach(host, &mut kept).await?),
        None => plane.insert(hosted::start(host, &mut kept).await?),
    };
    let waiting = enrol::nodes(host, &mut kept, &plane.api, is_starting).await?;
    spec?;
    let phase = if waiting.is_some() { Phase::Pending } else { Phase::Ready };
    let is_reported = host.report(tenant, described(host, tenant, phase, waiting)).await;
    (is_reported && phase == Phase::Ready).then_some(()).ok_or(None)
}

fn accept(host: &Host, tenant: &Tenant) -> Result<Spec, Fault> {
    let invalid = |why: String| {
        unavailable(why).fix(format!("kubectl edit tenant {}, or delete it", tenant.name_any()))
    };
    let spec = Spec::read(&tenant.spec).map_err(invalid)?;
    let clash = spec.ranges().find(|&range| overlap(range, host.lan));
    clash.map_or(Ok(spec), |range| {
        Err(invalid(format!("{range} overlaps the nodes' own addresses, {}", host.lan)))
    })
}

/// Removes all that there is under `name`, and lets the Tenant go if that is being `deleted`.
async fn remove(
    host: &Host,
    name: &str,
    deleted: Option<&Tenant>,
    plane: Option<Plane>,
) -> Result<(), Fault> {
    if let Some(kept) = host.recall(name) {
        let kept = Kept { is_deleted: true, ..kept };
        host.keep(&kept)?;
        // One that is down will find the tenant gone from its charter.
        let mut nodes = host.nodes.subscribe();
        loop {
            let mut holders = host.members().await;
            holders
                .retain(|_, node| node.is_ready && node.guests.iter().any(|guest| guest == name));
            let holders = Vec::from_iter(holders.into_keys()).join(", ");
            let message = (!holders.is_empty())
                .then(|| format!("waiting for {holders} to remove its pods and volumes"));
            if let Some(tenant) = deleted {
                host.report(tenant, described(host, tenant, Phase::Deleting, message.clone()))
                    .await;
            }
            if holders.is_empty() {
                break;
            }
            _ = nodes.changed().await;
        }
        if let Some(Plane { api, .. }) = plane.as_ref().filter(|_| kept.spec.external) {
            external::leave(api, &kept).await;
        }
        drop(plane);
        hosted::end(host, &kept).await?;
        let secrets = kube::Api::<Secret>::namespaced(host.system.clone(), NAMESPACE);
        // A new Tenant of this name may have brought its own.
        if deleted.is_some() || !kept.spec.external {
            match patiently(secrets.delete(&Tenant::secret(name), &<_>::default())).await {
                Err(kube::Error::Api(status)) if status.code == 404 => {}
                deleted => drop(deleted.map_err(|error| {
                    unavailable("cannot delete its Secret").evidence(reason(error))
                })?),
            }
        }
        host.forget(name)?;
    }
    match deleted {
        Some(tenant) => set_finalizer(host, tenant, false).await,
        None => Ok(()),
    }
}

async fn set_finalizer(host: &Host, tenant: &Tenant, is_wanted: bool) -> Result<(), Fault> {
    let (tenants, name) = (host.tenants(), tenant.name_any());
    let set = async {
        let Some(now) = tenants.get_opt(&name).await?.filter(|now| now.uid() == tenant.uid())
        else {
            return Ok(());
        };
        let mut all = now.finalizers().to_vec();
        all.retain(|each| each != FINALIZER);
        all.extend(is_wanted.then(|| FINALIZER.into()));
        if all.len() != now.finalizers().len() {
            let patch =
                json!({"metadata": {"resourceVersion": now.resource_version(), "finalizers": all}});
            tenants.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        Ok(())
    };
    patiently(set)
        .await
        .map_err(|error| unavailable("cannot change its finalizer").evidence(reason(error)))
}
