//! All that the node believes about tenants. None of it comes from a tenant's own API server.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use berth_manifest::placement::is_virtual;
use berth_network::tenant::{Gate, Lodger};
use berth_network::{IpNet, Ipv4Net};
use berth_state::{Durability, Record};
use berth_tenancy::{Charter, Grant, POOL_LABEL};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::key::TenantName;
use crate::network::peer;
use crate::node::NodeFolder;
use crate::source::Lookup;
use crate::tenant::Tenant;
use crate::view::Listing;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    charter: Charter,
    nodes: BTreeMap<String, Member>,
    /// The nodes, and the pods, Services and API server of `system`.
    operators: Vec<Ipv4Net>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Member {
    address: Ipv4Addr,
    pool: Option<String>,
}

impl Member {
    /// A virtual node serves no tenant, so it has no place in their tunnels.
    fn of(node: &Node) -> Option<Self> {
        let address = ipv4(peer(node).addresses.into_iter().map(IpNet::from)).next()?.addr();
        (!is_virtual(node)).then(|| Self { address, pool: node.labels().get(POOL_LABEL).cloned() })
    }
}

impl Record for Roster {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

/// The part of the roster that concerns one tenant.
#[derive(Debug, PartialEq)]
pub struct Terms {
    pub uid: String,
    pub server: SocketAddrV4,
    pub grant: Grant,
    /// The nodes that serve it, by name.
    pub nodes: BTreeMap<String, Ipv4Addr>,
    /// What it may never reach, whatever networks it is granted.
    pub barred: Vec<Ipv4Net>,
}

impl Roster {
    /// `None` until all of it is known. A charter that is missing is not an empty one, since that
    /// would erase every tenant's volumes.
    pub fn read(system: &Tenant, secret: &Lookup, server: Option<Ipv4Addr>) -> Option<Self> {
        let (Lookup::Found(secret), view) = (secret, system.source.view()) else { return None };
        if view.nodes.listing() != Listing::Complete
            || view.service_ranges.listing() == Listing::Pending
        {
            return None;
        }
        let charter: Charter = serde_json::from_slice(secret.values.get(Charter::KEY)?)
            .inspect_err(|error| tracing::warn!("cannot read the node's charter: {error}"))
            .ok()?;
        if charter.tenants.is_empty() {
            return Some(Self { charter, nodes: BTreeMap::new(), operators: Vec::new() });
        }
        let services = view.service_ranges.all();
        let services = services
            .iter()
            .flat_map(|it| it.spec.iter().flat_map(|spec| spec.cidrs.iter().flatten()));
        let mut operators: Vec<IpNet> = services.flat_map(|range| range.parse()).collect();
        operators.extend(server.map(|server| IpNet::V4(server.into())));
        operators.extend(system.network.site.iter().flat_map(|site| &site.pod_ranges));
        let mut nodes = BTreeMap::new();
        for node in view.nodes.all() {
            let peer = peer(&node);
            operators.extend(peer.addresses.into_iter().map(IpNet::from).chain(peer.pod_ranges));
            nodes.extend(Member::of(&node).map(|member| (peer.name, member)));
        }
        Some(Self { charter, nodes, operators: Ipv4Net::aggregate(&ipv4(operators).collect()) })
    }

    pub fn recall(folder: &NodeFolder) -> Option<Self> {
        Some(Self::load(&record(folder)).ok()??.value)
    }

    pub fn remember(&self, folder: &NodeFolder) {
        let outcome = match self.charter.tenants.is_empty() {
            true => berth_state::remove_tree(&record(folder)),
            false => self.save(&record(folder)).map_err(std::io::Error::other),
        };
        if let Err(error) = outcome {
            tracing::warn!("cannot record the tenants: {}", berth_fault::chain(&error));
        }
    }

    /// That of the tenant which now has the name, if any has.
    pub fn uid(&self, name: &TenantName) -> Option<&str> {
        Some(&self.charter.tenants.get(name.as_str())?.uid)
    }

    /// `None` unless this node is to serve it.
    pub fn terms(&self, name: &TenantName) -> Option<Terms> {
        let standing = self.charter.tenants.get(name.as_str())?;
        let grant = standing.grant.clone()?;
        let serving = self.nodes.iter().filter(|(_, node)| grant.spec.has_pool(node.pool.as_ref()));
        let servers = self.charter.tenants.values().map(|each| Ipv4Net::from(*each.server.ip()));
        Some(Terms {
            uid: standing.uid.clone(),
            server: standing.server,
            nodes: serving.map(|(name, node)| (name.clone(), node.address)).collect(),
            barred: Ipv4Net::aggregate(&servers.chain(self.operators.iter().copied()).collect()),
            grant,
        })
    }

    pub fn granted(&self) -> impl Iterator<Item = (TenantName, Terms)> {
        let names = self.charter.tenants.keys().filter_map(|name| TenantName::guest(name));
        names.filter_map(|name| self.terms(&name).map(|terms| (name, terms)))
    }

    pub fn gate(&self, address: Ipv4Addr) -> Gate {
        let lodgers = self.charter.tenants.values().filter_map(|standing| {
            let Grant { id, spec, .. } = standing.grant.as_ref()?;
            Some(Lodger {
                id: (*id).into(),
                api_server: standing.server,
                ranges: spec.ranges().collect(),
            })
        });
        let nodes = self.nodes.values().map(|node| node.address).collect();
        Gate { address, nodes, lodgers: lodgers.collect() }
    }
}

fn record(folder: &NodeFolder) -> PathBuf {
    folder.path().join("roster.json")
}

fn ipv4(ranges: impl IntoIterator<Item = IpNet>) -> impl Iterator<Item = Ipv4Net> {
    ranges.into_iter().filter_map(|range| match range {
        IpNet::V4(range) => Some(range),
        IpNet::V6(_) => None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_virtual_node_is_no_member() {
        let member = |labels| {
            let status = json!({"addresses": [{"type": "InternalIP", "address": "10.0.0.5"}]});
            let node = json!({"metadata": {"labels": labels}, "status": status});
            Member::of(&serde_json::from_value(node).unwrap())
        };
        let real = Member { address: Ipv4Addr::new(10, 0, 0, 5), pool: Some("a".into()) };
        assert_eq!(member(json!({POOL_LABEL: "a"})), Some(real));
        assert_eq!(member(json!({POOL_LABEL: "a", "berth/provider": "zun"})), None);
    }
}
