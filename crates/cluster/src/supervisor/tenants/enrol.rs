//! Makes the nodes that a tenant is granted its own: a Node each, and credentials.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;
use std::time::Duration;

use berth_controller::{Granted, Kubelet};
use berth_daemon::patiently;
use berth_fault::Fault;
use berth_manifest::Label;
use berth_network::NetworkKind;
use berth_state::Record;
use berth_tenancy::{Credentials, POOL_LABEL};
use k8s_openapi::api::core::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ListParams;
use tokio::time::{Instant, sleep, timeout};

use super::record::{Enrolment, Kept};
use super::{Host, Member, Members, external, hosted, unavailable};
use crate::api::Api;
use crate::files::bad_record;
use crate::pki;
use crate::settings::NodeSettings;

/// The record of the tenant's [`Granted`] nodes, in its folder.
pub const GRANTED: &str = "run/granted.json";

/// How long to look for readiness before looking for other work.
const WATCH: Duration = Duration::from_secs(10);

/// For a node to hear that it is dismissed. Until then it would register again.
const NOTICE: Duration = Duration::from_secs(2);

/// Returns what a pod would still have to wait for.
pub async fn nodes(
    host: &Host,
    kept: &mut Kept,
    api: &Api,
    is_starting: bool,
) -> Result<Option<String>, Fault> {
    let mut granted = host.members().await;
    granted.retain(|_, node| kept.spec.has_pool(node.pool.as_ref()));
    granted
        .retain(|_, node| node.reserved_for.is_empty() || node.reserved_for.contains(&kept.name));
    // With a certificate for that address, a node could pose as the tenant's API server.
    granted.retain(|name, node| {
        node.address != *host.plane.address.ip() || *name == host.plane.server
    });
    // Before anything is asked of its API server, which may not answer.
    let dismissed = kept.nodes.extract_if(.., |name, _| !granted.contains_key(name));
    kept.dismissed.extend(dismissed.map(|(name, _)| name));
    kept.dismissed.retain(|name| !granted.contains_key(name));
    host.keep(kept)?;

    let mut stale = BTreeMap::new();
    for (name, node) in &granted {
        let is_current = |old: &Enrolment| old.address == node.address && !is_old(&old.credentials);
        // Only in a local cluster do the pods end with the control plane.
        if is_starting && !kept.spec.external && host.plane.is_local
            || !kept.nodes.contains_key(name)
        {
            let before = ask(register(api, kept, name, node), &format!("register {name}")).await?;
            stale.extend(before.map(|time| (name, time)));
        }
        if !kept.nodes.get(name).is_some_and(is_current) {
            let credentials = match kept.spec.external {
                true => external::credentials(host, kept, api, name, node.address).await?,
                false => hosted::credentials(host, kept, name, node.address)?,
            };
            kept.nodes.insert(name.clone(), Enrolment { address: node.address, credentials });
            host.keep(kept)?;
        }
    }
    if !kept.dismissed.is_empty() {
        sleep(NOTICE).await;
        for name in &kept.dismissed {
            ask(api.forget_node(name), &format!("delete the Node {name}")).await?;
        }
        kept.dismissed.clear();
        host.keep(kept)?;
    }

    let deadline = Instant::now() + WATCH;
    loop {
        let waiting =
            timeout(berth_daemon::CALL_TIMEOUT, survey(host, kept, api, &granted, &stale)).await;
        let waiting =
            waiting.unwrap_or_else(|_| Ok(Some("its API server does not answer".into())))?;
        match waiting {
            Some(_) if granted.is_empty() => return Ok(waiting),
            Some(what) if Instant::now() > deadline => {
                return Ok(Some(complaint(host, kept).await.unwrap_or(what)));
            }
            Some(_) => {}
            None => return Ok(None),
        }
        sleep(Duration::from_millis(100)).await;
    }
}

/// A node that cannot serve a tenant can say so only in `system`.
async fn complaint(host: &Host, kept: &Kept) -> Option<String> {
    let events = kube::Api::<Event>::namespaced(host.system.clone(), "default");
    let of_nodes = ListParams::default().fields("involvedObject.kind=Node,type=Warning");
    let (events, start) =
        (patiently(events.list(&of_nodes)).await.ok()?, format!("for the tenant {}: ", kept.name));
    let said = events.into_iter().filter_map(|event| {
        let words = event.message?.strip_prefix(&start)?.to_owned();
        Some((event.last_timestamp, format!("{} has said: {words}", event.involved_object.name?)))
    });
    said.max().map(|(_, words)| words)
}

async fn register(
    api: &Api,
    kept: &Kept,
    name: &str,
    node: &Member,
) -> Result<Option<Time>, String> {
    let labels = node.pool.iter().flat_map(|pool| Label::new(POOL_LABEL, pool)).collect();
    api.register_node(
        name,
        &NodeSettings { labels, ..NodeSettings::default() },
        kept.spec.pod_range,
    )
    .await
}

/// Tells the tenant's controller where its nodes are, and says what is not ready.
async fn survey(
    host: &Host,
    kept: &Kept,
    api: &Api,
    nodes: &Members,
    stale: &BTreeMap<&String, Time>,
) -> Result<Option<String>, Fault> {
    let (mut granted, mut waiting) = (Granted::default(), None);
    for (name, node) in nodes {
        let pods = api.ready_node(name, stale.get(name), NetworkKind::Builtin).await;
        if let (Err(why), true) = (&pods, node.is_ready) {
            waiting.get_or_insert(format!("waiting for {name}: {why}"));
        }
        let address = SocketAddrV4::new(node.address, kept.id.kubelet_port());
        granted
            .nodes
            .insert(name.clone(), Kubelet { address, is_ready: node.is_ready, pods: pods.ok() });
    }
    granted.save(&host.folder(&kept.name).join(GRANTED)).map_err(bad_record)?;
    if nodes.is_empty() {
        return Ok(Some(format!("no node is in the pools {}", kept.spec.pools.join(", "))));
    }
    let defaults = api.has_pod_defaults().await.err();
    Ok(waiting.or(defaults.map(|why| format!("waiting for the controller manager: {why}"))))
}

/// A call to the tenant's API server, which need never answer.
pub async fn ask<T>(call: impl Future<Output = Result<T, String>>, what: &str) -> Result<T, Fault> {
    let answer = timeout(2 * berth_daemon::CALL_TIMEOUT, call).await;
    (answer.unwrap_or_else(|_| Err("it does not answer".into())))
        .map_err(|why| unavailable(format!("cannot {what} in its API server")).evidence(why))
}

/// Whether either certificate has had half of its life.
fn is_old(credentials: &Credentials) -> bool {
    let midlife = |pem: &String| pki::validity(pem).map(|(begins, ends)| begins.midpoint(ends));
    [&credentials.client_certificate, &credentials.serving_certificate]
        .into_iter()
        .any(|pem| midlife(pem) < Some(pki::unix_time()))
}
