//! Addresses in a tenant's subnets, which any of its nodes may give out.
//!
//! A node takes one by creating the IPAddress of that name, which only one can do. Its label tells
//! the other nodes where to route it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv4Addr;
use std::time::Duration;

use berth_daemon::{fault, patiently};
use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::IPAddress;
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::wishes::{self, Place};
use crate::key::is_plain_name;
use crate::pod::{Desired, PodContext};
use crate::tenancy::Terms;
use crate::tenant::Tenant;

const NODE: &str = "berth/node";
const POD: &str = "berth/pod-uid";

/// How many addresses one attempt asks for, if others keep being quicker.
const TRIES: usize = 16;
const RETRY: Duration = Duration::from_secs(1);

pub fn wanted_by(tenant: &Tenant, pod: &Desired) -> Result<Option<Place>, Fault> {
    // Under plugins, Mizar's annotations may be for Mizar.
    if pod.host_network() || tenant.network.cni.is_some() {
        return Ok(None);
    }
    let terms = tenant.lodging().map(|lodging| lodging.terms());
    wishes::place(pod, &tenant.name, terms.as_ref().map(|terms| &terms.grant.spec))
}

/// The pod's address, which this takes from a subnet if it has none yet. Can be repeated.
pub async fn settle(pod: &PodContext) -> Result<Option<Ipv4Addr>, Fault> {
    let (tenant, view) = (&pod.tenant, pod.tenant.source.view());
    let place = wanted_by(tenant, &pod.desired)?.filter(|_| pod.address.is_none());
    let (Some(place), Some(client)) = (place, tenant.source.client()) else {
        return Ok(pod.address);
    };
    let _ = tokio::time::timeout(berth_daemon::CALL_TIMEOUT, view.addresses.listed()).await;
    let known: BTreeMap<Ipv4Addr, _> = view
        .addresses
        .all()
        .into_iter()
        .filter_map(|it| Some((it.name_any().parse().ok()?, it)))
        .collect();

    let own = known.iter().filter(|(_, record)| is_for(record, pod)).map(|(&address, _)| address);
    let free = candidates(&place, &pod.key.uid).filter(|address| !known.contains_key(address));
    let wanted: Vec<_> = match place.fixed {
        Some(address) => vec![address],
        None => {
            own.filter(|address| place.range.contains(address)).chain(free).take(TRIES).collect()
        }
    };
    let mut holder = None;
    for address in wanted {
        // The tenant can delete an IPAddress, and the pod that has the address is still here.
        let local = || {
            let leases = tenant.network.leases.borrow();
            leases
                .iter()
                .find(|(_, held)| **held == address)
                .map(|(key, _)| format!("{}/{}", key.namespace, key.name))
        };
        holder = match local() {
            None => take(&client, pod, address).await?.or_else(local),
            here => here,
        };
        if holder.is_none() {
            tenant.network.note_lease(&pod.key, address);
            return Ok(Some(address));
        }
    }
    Err(match place.fixed.zip(holder) {
        Some((address, holder)) => {
            Fault::new(Code::NetworkRequestInvalid, format!("the address {address} is taken"))
                .evidence(format!("{holder} has it"))
                .fix("choose another, or delete that pod")
        }
        None => Fault::new(
            Code::AddressRangeFull,
            format!("the subnet {} has no free address", place.range),
        )
        .fix("delete some of its pods, or ask the operator for a larger subnet"),
    })
}

/// Each pod starts at a place of its own, so that nodes seldom ask for the same. The first address
/// is by custom a gateway's, and is given only to a pod that names it.
fn candidates(place: &Place, uid: &str) -> impl Iterator<Item = Ipv4Addr> {
    let (first, end) = (place.range.network().to_bits() + 2, place.range.broadcast().to_bits());
    let mut hasher = DefaultHasher::new();
    uid.hash(&mut hasher);
    let start = first + u32::try_from(hasher.finish() % u64::from(end - first)).unwrap_or(0);
    (start..end).chain(first..start).map(Ipv4Addr::from_bits)
}

fn is_for(record: &IPAddress, pod: &PodContext) -> bool {
    [(POD, &pod.key.uid), (NODE, &pod.node().name)]
        .iter()
        .all(|(key, ours)| record.labels().get(*key) == Some(ours))
}

/// Returns who has `address`, unless that is now `pod`.
async fn take(
    client: &Client,
    pod: &PodContext,
    address: Ipv4Addr,
) -> Result<Option<String>, Fault> {
    let (records, name) = (Api::<IPAddress>::all(client.clone()), address.to_string());
    let (key, node) = (&pod.key, &pod.node().name);
    let node_uid = pod.tenant.offer.borrow().as_ref().map(|offer| offer.uid.clone());
    let record = json!({
        "metadata": {
            "name": name,
            "labels": {NODE: node, POD: key.uid},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid.unwrap_or_default()}],
        },
        "spec": {"parentRef": {"resource": "pods", "namespace": key.namespace, "name": key.name}},
    });
    let attempt = async {
        let record = serde_json::from_value(record).map_err(kube::Error::SerdeError)?;
        match records.create(&PostParams::default(), &record).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            created => return created.map(|_| None),
        }
        let other = records.get(&name).await?;
        if is_for(&other, pod) {
            return Ok(None);
        }
        if let Some(holder) = holder(client, &other).await? {
            return Ok(Some(holder));
        }
        give_up(&records, &other).await?;
        records.create(&PostParams::default(), &record).await.map(|_| None)
    };
    patiently(attempt).await.map_err(|error| fault(&format!("take the address {address}"), &error))
}

/// `None` if its pod is gone, as when that was deleted by force from a node that is down.
async fn holder(client: &Client, record: &IPAddress) -> kube::Result<Option<String>> {
    let parent = record.spec.clone().unwrap_or_default().parent_ref;
    let (namespace, name) = (parent.namespace.unwrap_or_default(), parent.name);
    let holder = format!("{namespace}/{name}");
    let is_pods = is_plain_name(&namespace) && is_plain_name(&name);
    let Some(uid) = record.labels().get(POD).filter(|_| is_pods) else { return Ok(Some(holder)) };
    let pod = Api::<Pod>::namespaced(client.clone(), &namespace).get_metadata_opt(&name).await?;
    Ok(pod.filter(|pod| pod.uid().as_ref() == Some(uid)).map(|_| holder))
}

async fn give_up(records: &Api<IPAddress>, record: &IPAddress) -> kube::Result<()> {
    let this_one = Preconditions { uid: record.uid(), resource_version: None };
    match records.delete(&record.name_any(), &DeleteParams::default().preconditions(this_one)).await
    {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        deleted => deleted.map(drop),
    }
}

/// The subnets' addresses that other nodes have, and those nodes' addresses.
pub fn elsewhere(tenant: &Tenant, terms: &Terms) -> Vec<(Ipv4Addr, Ipv4Addr)> {
    let route = |record: &IPAddress| {
        let node = record.labels().get(NODE).filter(|node| **node != tenant.node.name)?;
        let address: Ipv4Addr = record.name_any().parse().ok()?;
        terms.grant.spec.subnets.iter().find(|subnet| subnet.range.contains(&address))?;
        Some((address, *terms.nodes.get(node)?))
    };
    tenant.source.view().addresses.all().iter().filter_map(|record| route(record)).collect()
}

/// Gives up each address of this node's whose pod is over, for ever.
pub async fn sweep(tenant: &Tenant) {
    let Some(client) = tenant.source.client() else { return };
    let (records, table) = (Api::<IPAddress>::all(client), &tenant.source.view().addresses);
    let (follower, mut leases) = (table.follow(), tenant.network.watch_leases());
    let (pods, mut turnover) = (&tenant.node.pods, tenant.node.pods.watch_turnover());
    loop {
        drop(follower.take());
        let mut has_failed = false;
        let live =
            pods.of(&tenant.name).into_iter().filter(|(_, it)| !it.observed.borrow().is_over());
        let mut users: BTreeSet<_> = live.map(|(key, _)| key.uid).collect();
        users.extend(leases.borrow_and_update().keys().map(|key| key.uid.clone()));
        for record in table.all() {
            let is_spare = record.labels().get(NODE) == Some(&tenant.node.name)
                && !record.labels().get(POD).is_some_and(|uid| users.contains(uid));
            has_failed |= is_spare && patiently(give_up(&records, &record)).await.is_err();
        }
        tokio::select! {
            () = follower.changed() => {}
            _ = leases.changed() => {}
            _ = turnover.changed() => {}
            () = tokio::time::sleep(RETRY), if has_failed => {}
        }
    }
}
