//! Where a Service can be reached, in a few words.

use std::io::Write;
use std::net::Ipv4Addr;

use berth_manifest::{Kind, ObjectKey};
use berth_node::source::files::{Outcome, Services};
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;

use crate::{Context, local};

/// Says on standard error where each Service that was just applied is.
pub async fn tell(applied: &[(ObjectKey, Outcome)], context: &Context) -> anyhow::Result<()> {
    let keys: Vec<_> =
        applied.iter().map(|(key, _)| key).filter(|key| key.kind == Kind::Service).collect();
    if keys.is_empty() {
        return Ok(());
    }
    let Some(Services { host, all }) = local::services(context).await? else { return Ok(()) };
    for key in keys {
        let is_it = |service: &&Service| {
            service.name_any() == key.name && service.namespace().as_ref() == Some(&key.namespace)
        };
        for line in all.iter().filter(is_it).flat_map(|service| places(service, host)) {
            _ = writeln!(std::io::stderr(), "{key} is at {line}");
        }
    }
    Ok(())
}

/// The addresses that it has besides its ClusterIP.
pub fn external_addresses(service: &Service) -> Vec<String> {
    let balancer = service.status.iter().flat_map(|status| &status.load_balancer);
    let balanced = balancer.flat_map(|balancer| balancer.ingress.iter().flatten());
    let own = service.spec.iter().flat_map(|spec| spec.external_ips.iter().flatten());
    let balanced = balanced.filter_map(|each| each.ip.as_ref().or(each.hostname.as_ref()));
    balanced.chain(own).cloned().collect()
}

/// A line for each port.
fn places(service: &Service, host: Ipv4Addr) -> Vec<String> {
    let name = format!("{}.{}", service.name_any(), service.namespace().unwrap_or_default());
    let spec = service.spec.clone().unwrap_or_default();
    let address = match spec.cluster_ip.as_deref() {
        Some("None") => return vec![format!("{name} for pods, as the addresses of its endpoints")],
        Some(address) => address,
        None => {
            let target = spec.external_name.unwrap_or_default();
            return vec![format!("{name} for pods, as an alias of {target}")];
        }
    };
    let lines = spec.ports.iter().flatten().map(|port| {
        let number = port.port;
        let protocol = port.protocol.as_ref().filter(|protocol| *protocol != "TCP");
        let protocol = protocol.map(|protocol| format!(" ({protocol})")).unwrap_or_default();
        let external = external_addresses(service).into_iter();
        let outside: Vec<_> = (external.map(|address| format!("{address}:{number}")))
            .chain(port.node_port.map(|number| format!("{host}:{number}")))
            .collect();
        let inside = format!("{name}:{number}{protocol} for pods, {address}:{number} on this host");
        match outside.is_empty() {
            true => inside,
            false => format!("{inside}, {} from outside", outside.join(" or ")),
        }
    });
    lines.collect()
}
