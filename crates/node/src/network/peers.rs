//! The rest of the cluster's address space: other nodes' pods, and the service ranges.

use std::time::Duration;

use berth_network::{Cluster, IpNet, Peer};
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::watch;

use super::subnets;
use crate::source::Event;
use crate::tenancy::{Lodging, Terms};
use crate::tenant::Tenant;
use crate::view::{Follower, Listing, Name, REACH_ANNOTATION};

const RETRY: Duration = Duration::from_secs(1);

pub async fn serve(tenant: &Tenant) {
    let view = tenant.source.view();
    // Plugins have their own ways to other nodes.
    let nodes = tenant.network.cni.is_none().then(|| view.nodes.follow());
    let ranges = view.service_ranges.follow();
    let mut network = tenant.network.watch_vpc();
    let (mut written, mut has_failed) = (None, false);
    let (mut terms, mut addresses) = (tenant.lodging().map(Lodging::watch_terms), None);
    loop {
        if tenant.lodging().is_some() && tenant.network.has_scattered_pods() {
            addresses.get_or_insert_with(|| view.addresses.follow());
        }
        tokio::select! {
            Some(()) = OptionFuture::from(addresses.as_ref().map(Follower::changed)) => {
                drop(addresses.as_ref().map(Follower::take));
            }
            Some(_) = OptionFuture::from(terms.as_mut().map(watch::Receiver::changed)) => {}
            Some(()) = OptionFuture::from(nodes.as_ref().map(Follower::changed)) => {
                drop(nodes.as_ref().map(Follower::take));
            }
            () = ranges.changed() => drop(ranges.take()),
            _ = network.changed() => written = None,
            () = tokio::time::sleep(RETRY), if has_failed => {}
        }
        let (Ok(vpc), Some(cluster)) = (tenant.network.vpc(), cluster(tenant)) else { continue };
        if written.as_ref() == Some(&cluster) {
            continue;
        }
        let outcome = vpc.set_cluster(cluster.clone()).await;
        has_failed = outcome.is_err();
        written = outcome.is_ok().then_some(cluster);
        match outcome {
            Ok(faults) => {
                faults.iter().for_each(|fault| tenant.source.announce_node(Event::fault(fault)));
                tenant.network.peers_changed.notify_one();
            }
            Err(fault) => tracing::warn!("{fault}"),
        }
    }
}

/// `None` while what an earlier daemon left in the kernel is the better guess.
fn cluster(tenant: &Tenant) -> Option<Cluster> {
    let view = tenant.source.view();
    if let Some(lodging) = tenant.lodging() {
        return within(tenant, &lodging.terms());
    }
    if view.service_ranges.listing() == Listing::Pending {
        return None;
    }
    let services = view.service_ranges.all();
    let services = services.iter().flat_map(|range| &range.spec);
    let mut service_ranges: Vec<_> = services.flat_map(|spec| parse(spec.cidrs.as_ref())).collect();
    if tenant.network.cni.is_some() {
        // A network that serves Services itself may do so beyond the node.
        service_ranges.retain(|_| tenant.network.serves_services());
        return Some(Cluster { service_ranges, ..Cluster::default() });
    }
    let nodes = (view.nodes.listing() == Listing::Complete).then(|| view.nodes.all())?;
    let real = nodes.iter().filter(|node| !berth_manifest::placement::is_virtual(node));
    let peers = real.map(|node| peer(node)).filter(|peer| peer.name != tenant.node.name);
    Some(Cluster {
        peers: peers.collect(),
        pod_ranges: tenant.network.site.iter().flat_map(|site| site.pod_ranges.clone()).collect(),
        service_ranges,
        ..Cluster::default()
    })
}

/// Of a tenant's Nodes, only the pod ranges are believed. Those can mislead no one else.
fn within(tenant: &Tenant, terms: &Terms) -> Option<Cluster> {
    let (view, spec) = (tenant.source.view(), &terms.grant.spec);
    let awaits_addresses = !spec.subnets.is_empty() && view.addresses.listing() == Listing::Pending;
    if view.nodes.listing() != Listing::Complete || awaits_addresses {
        return None;
    }
    let others = terms.nodes.iter().filter(|(name, _)| **name != tenant.node.name);
    let peers = others.clone().filter_map(|(name, &address)| {
        let node = view.nodes.get(&Name::new("", name))?;
        Some(Peer { addresses: vec![address.into()], reach: None, ..peer(&node) })
    });
    // A node's address leads to the tenant's router there, which has its node ports.
    let routers = others.map(|(_, &address)| (address, address));
    Some(Cluster {
        peers: peers.collect(),
        pod_ranges: vec![spec.pod_range.into()],
        service_ranges: vec![spec.service_range.into()],
        strays: routers.chain(subnets::elsewhere(tenant, terms)).collect(),
    })
}

pub fn peer(node: &Node) -> Peer {
    let shown = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    let of_kind = |kind| shown.clone().filter(move |address| address.type_ == kind);
    let addresses = of_kind("InternalIP").chain(of_kind("ExternalIP"));
    Peer {
        name: node.name_any(),
        addresses: addresses.filter_map(|address| address.address.parse().ok()).collect(),
        pod_ranges: node.spec.iter().flat_map(|spec| parse(spec.pod_cidrs.as_ref())).collect(),
        reach: node.annotations().get(REACH_ANNOTATION).and_then(|text| text.parse().ok()),
    }
}

fn parse(ranges: Option<&Vec<String>>) -> impl Iterator<Item = IpNet> {
    ranges.into_iter().flatten().filter_map(|range| range.parse().ok())
}
