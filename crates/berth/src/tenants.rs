//! A cluster's tenants, as `system` tells of them.

use std::pin::pin;

use berth_fault::{Code, Fault};
use berth_tenancy::{NAMESPACE, Phase, Tenant};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Secret;
use kube::config::Kubeconfig;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client, ResourceExt};

pub fn name(text: &str) -> Result<String, String> {
    berth_tenancy::check_name(text).map(|()| text.into())
}

pub async fn list(system: &Client) -> anyhow::Result<Vec<Tenant>> {
    match Api::<Tenant>::all(system.clone()).list(&<_>::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            let fault = Fault::new(Code::TenantUnavailable, "this control plane has no tenants")
                .evidence("it does not serve tenants.tenancy.berth")
                .fix("use --cluster, or the kubeconfig of the tenant system of a cluster that berth made");
            Err(fault.into())
        }
        listed => Ok(listed?.items),
    }
}

pub async fn find(system: &Client, name: &str) -> anyhow::Result<Tenant> {
    let all = list(system).await?;
    let names: Vec<_> = all.iter().map(Tenant::name_any).collect();
    let hint = berth_manifest::did_you_mean(name, names.iter().map(String::as_str));
    let missing = Fault::new(Code::TenantUnavailable, format!("there is no tenant {name}{hint}"));
    let found = all.into_iter().find(|tenant| tenant.name_any() == name);
    Ok(found.ok_or_else(|| missing.fix(format!("berth tenant create {name}")))?)
}

/// An administrator's.
pub async fn kubeconfig(system: &Client, name: &str) -> anyhow::Result<Kubeconfig> {
    let tenant = find(system, name).await?;
    let secret =
        Api::<Secret>::namespaced(system.clone(), NAMESPACE).get_opt(&Tenant::secret(name)).await?;
    let bytes = secret.and_then(|secret| secret.data?.remove(Tenant::KUBECONFIG));
    let bytes = bytes.ok_or_else(|| unready(&tenant))?;
    berth_tenancy::portable(&String::from_utf8_lossy(&bytes.0))
        .map_err(|why| anyhow::anyhow!("cannot use the kubeconfig of the tenant {name}: {why}"))
}

pub fn unready(tenant: &Tenant) -> Fault {
    let (name, status) = (tenant.name_any(), &tenant.status);
    let fault =
        Fault::new(Code::TenantUnavailable, format!("the tenant {name} is {:?}", status.phase));
    status.message.iter().fold(fault, Fault::evidence)
}

/// Shows `is_done` the Tenant, at once and after each change, until it is content.
pub async fn watch<T>(
    system: &Client,
    name: &str,
    mut is_done: impl FnMut(Option<Tenant>) -> Option<T>,
) -> T {
    let mut versions = pin!(watch_object(Api::all(system.clone()), name).default_backoff());
    loop {
        // An error is tried again.
        if let Some(done) = versions.next().await.and_then(Result::ok).and_then(&mut is_done) {
            return done;
        }
    }
}

/// Returns when a pod can start in the tenant, or when it is clear that none soon will.
pub async fn await_ready(system: &Client, name: &str) -> Result<(), Fault> {
    const LIMIT: std::time::Duration = std::time::Duration::from_secs(180);
    let mut last = Fault::new(Code::TenantUnavailable, format!("the tenant {name} is gone"));
    let settled = watch(system, name, |tenant| {
        let Some(tenant) = tenant else { return Some(false) };
        last = unready(&tenant);
        let status = &tenant.status;
        let is_current = status.observed_generation == tenant.metadata.generation;
        let is_settled = status.phase != Phase::Pending || status.nodes == Some(0);
        (is_current && is_settled).then_some(status.phase == Phase::Ready)
    });
    match tokio::time::timeout(LIMIT, settled).await {
        Ok(true) => Ok(()),
        Ok(false) => {
            Err(last.fix(format!("correct the Tenant, or run: berth tenant delete {name}")))
        }
        Err(_) => Err(last
            .evidence(format!("it has not become ready in {} s", LIMIT.as_secs()))
            .fix("it may yet: watch `berth tenant list`")),
    }
}
