//! From the view's objects to the zone's.

use std::net::Ipv4Addr;

use berth_daemon::SERVICE_LABEL;
use berth_dns::{Endpoint, Port, Slice, Target, Zone};
use berth_network::Ipv4Net;
use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;

use crate::view::{Change, Listing, Name, View};

/// The cluster's DNS address, and whether the view has said all that bears on it.
pub fn dns_address(chosen: Option<Ipv4Addr>, view: &View) -> (Option<Ipv4Addr>, bool) {
    let from_range = || {
        let range = view.service_ranges.get(&Name::new("", "kubernetes"))?;
        let mut ranges = range.spec.as_ref()?.cidrs.iter().flatten();
        Some(ranges.find_map(|range| range.parse::<Ipv4Net>().ok())?.network().to_bits())
    };
    // It has the first address of that range.
    let from_service = || {
        let service = view.services.get(&Name::new("default", "kubernetes"))?;
        cluster_ip(service.spec.as_ref()?)?.to_bits().checked_sub(1)
    };
    let tenth = || from_range().or_else(from_service)?.checked_add(10).map(Ipv4Addr::from);
    let listed = [view.services.listing(), view.service_ranges.listing()];
    match (view.slices.listing(), chosen.or_else(tenth)) {
        // Without slices the node translates no Service's address.
        (Listing::Refused(_), _) => (None, true),
        (slices, Some(address)) => (Some(address), slices == Listing::Complete),
        (_, None) => (None, !listed.contains(&Listing::Pending)),
    }
}

pub fn change_service(zone: &mut Zone, Change { name, new, .. }: &Change<Service>) {
    let service = new.as_ref().and_then(|service| self::service(service.spec.as_ref()?));
    zone.set_service(&name.namespace, &name.name, service);
}

/// A slice's label can be edited, which moves it to another Service.
pub fn change_slice(zone: &mut Zone, Change { name, old, new }: &Change<EndpointSlice>) {
    for (slice, contents) in [(old, None), (new, new.as_deref().map(slice))] {
        let owner = slice.as_ref().and_then(|it| it.labels().get(SERVICE_LABEL));
        if let Some(service) = owner {
            zone.set_slice(&name.namespace, service, &name.name, contents);
        }
    }
}

fn cluster_ip(spec: &ServiceSpec) -> Option<Ipv4Addr> {
    spec.cluster_ip.iter().chain(spec.cluster_ips.iter().flatten()).find_map(|ip| ip.parse().ok())
}

fn service(spec: &ServiceSpec) -> Option<berth_dns::Service> {
    let target = match (spec.type_.as_deref(), spec.cluster_ip.as_deref()) {
        (Some("ExternalName"), _) => Target::Alias(spec.external_name.as_ref()?.parse().ok()?),
        (_, Some("None")) => Target::Endpoints,
        _ => Target::Address(cluster_ip(spec)),
    };
    let ports = spec.ports.iter().flatten();
    let ports = ports.filter_map(|it| port(it.name.as_deref(), it.protocol.as_deref(), it.port));
    let publishes_unready = spec.publish_not_ready_addresses == Some(true);
    Some(berth_dns::Service { target, ports: ports.collect(), publishes_unready })
}

fn slice(slice: &EndpointSlice) -> Slice {
    let ports = slice.ports.iter().flatten();
    let ports = ports.filter_map(|it| port(it.name.as_deref(), it.protocol.as_deref(), it.port?));
    let endpoints = slice.endpoints.iter().flat_map(|endpoint| {
        let ready = endpoint.conditions.as_ref().and_then(|it| it.ready).unwrap_or(true);
        let hostname = endpoint.hostname.as_deref().filter(|name| !name.is_empty());
        let addresses = endpoint.addresses.iter().filter_map(|address| address.parse().ok());
        addresses.map(move |address| Endpoint {
            address,
            hostname: hostname.map(Into::into),
            ready,
        })
    });
    Slice { ports: ports.collect(), endpoints: endpoints.collect() }
}

fn port(name: Option<&str>, protocol: Option<&str>, number: i32) -> Option<Port> {
    let protocol = match protocol {
        Some("UDP") => "udp",
        Some("SCTP") => "sctp",
        _ => "tcp",
    };
    Some(Port { name: name.unwrap_or_default().into(), protocol, number: number.try_into().ok()? })
}

#[cfg(test)]
mod tests {
    use berth_fault::{Code, Fault};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_address_comes_from_the_flag_the_range_or_the_api_servers_service() {
        let view = View::default();
        let tenth = |second| Some(Ipv4Addr::new(10, second, 0, 10));
        assert_eq!(dns_address(None, &view), (None, false));

        let metadata = json!({"namespace": "default", "name": "kubernetes"});
        let service = json!({"metadata": metadata, "spec": {"clusterIP": "10.43.0.1"}});
        view.services.replace([from_value(service).unwrap()]);
        assert_eq!(dns_address(None, &view), (tenth(43), false));

        let cidrs = ["fd00::/108", "10.96.0.0/12"];
        let range = json!({"metadata": {"name": "kubernetes"}, "spec": {"cidrs": cidrs}});
        view.service_ranges.replace([from_value(range).unwrap()]);
        view.slices.replace([]);
        assert_eq!(dns_address(None, &view), (tenth(96), true));
        assert_eq!(dns_address(tenth(7), &view), (tenth(7), true));
    }

    #[test]
    fn a_node_that_may_not_list_slices_has_no_address_to_give() {
        let view = View::default();
        view.slices.refuse(Fault::new(Code::ApiForbidden, "no"));
        assert_eq!(dns_address(Some(Ipv4Addr::new(10, 96, 0, 10)), &view), (None, true));
    }
}
