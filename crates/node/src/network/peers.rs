//! The rest of the cluster's address space: other nodes' pods, and the service ranges.

use berth_network::Ipv4Net;

use crate::tenant::Tenant;
use crate::view::Listing;

fn ipv4(ranges: Option<&Vec<String>>) -> impl Iterator<Item = Ipv4Net> {
    ranges.into_iter().flatten().filter_map(|range| range.parse().ok())
}

pub async fn serve(tenant: &Tenant) {
    let view = tenant.source.view();
    let (nodes, ranges) = (view.nodes.follow(), view.service_ranges.follow());
    let mut network = tenant.network.watch_vpc();
    loop {
        tokio::select! {
            () = nodes.changed() => drop(nodes.take()),
            () = ranges.changed() => drop(ranges.take()),
            _ = network.changed() => {}
        }
        let listed = [view.nodes.listing(), view.service_ranges.listing()];
        let (Ok(vpc), [Listing::Complete, Listing::Complete]) = (tenant.network.vpc(), listed)
        else {
            continue;
        };
        let (nodes, ranges) = (view.nodes.all(), view.service_ranges.all());
        let pods = nodes.iter().flat_map(|node| &node.spec);
        let pods: Vec<_> = pods.flat_map(|spec| ipv4(spec.pod_cidrs.as_ref())).collect();
        let services = ranges.iter().flat_map(|range| &range.spec);
        let services: Vec<_> = services.flat_map(|spec| ipv4(spec.cidrs.as_ref())).collect();
        if let Err(fault) = vpc.set_cluster_ranges(&pods, &services).await {
            tracing::warn!("{fault}");
        }
    }
}
