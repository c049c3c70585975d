//! The pieces of a network that the kernel holds outside nftables, and how to read them back.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::netlink::messages::{LinkMessage, RouteMessage};
use nlink::netlink::types::route::RouteType;

use super::plan::Host;
use super::{Fabric, tunnel};
use crate::netlink::{self, Attempt, ipv4};
use crate::veth;

/// In the order in which they can be made. Links go by name, because one may be made again.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Forwarding,
    /// The unreachable route by which the tag holds its range.
    Claim(Ipv4Net),
    Veth(String),
    Tunnel {
        link: String,
        mac: [u8; 6],
        mtu: u32,
    },
    Up(String),
    Address {
        link: String,
        address: Ipv4Addr,
    },
    Neighbor {
        link: String,
        address: Ipv4Addr,
    },
    /// Where the tunnel sends frames for the node with this address.
    Destination(Ipv4Addr),
    Route {
        range: Ipv4Net,
        link: String,
        via: Option<Ipv4Addr>,
        metric: u32,
    },
}

impl Part {
    /// The link that it needs, or nothing.
    pub(super) fn link<'a>(&'a self, tunnel: &'a str) -> &'a str {
        match self {
            Self::Forwarding | Self::Claim(_) => "",
            Self::Destination(_) => tunnel,
            Self::Veth(link)
            | Self::Up(link)
            | Self::Tunnel { link, .. }
            | Self::Address { link, .. }
            | Self::Neighbor { link, .. }
            | Self::Route { link, .. } => link,
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Forwarding => write!(f, "net.ipv4.ip_forward"),
            Self::Claim(range) => write!(f, "the unreachable route for {range}"),
            Self::Veth(link) => write!(f, "the link {link}"),
            Self::Tunnel { link, .. } => write!(f, "the tunnel {link}"),
            Self::Up(link) => write!(f, "the up state of {link}"),
            Self::Address { link, address } => write!(f, "the address {address} on {link}"),
            Self::Neighbor { link, address } => write!(f, "the neighbour {address} on {link}"),
            Self::Destination(address) => write!(f, "the tunnel's FDB entry for {address}"),
            Self::Route { range, .. } => write!(f, "the route to {range}"),
        }
    }
}

#[derive(Default)]
pub(super) struct Observed {
    pub parts: BTreeSet<Part>,
    pub host: Host,
    /// The name of every link, by its index.
    pub names: BTreeMap<u32, String>,
}

impl Fabric {
    pub(super) async fn observe(&self) -> Result<Observed, Fault> {
        let mut seen = Observed::default();
        if netlink::sysctl(&self.namespace, "ip_forward")? != "0" {
            seen.parts.insert(Part::Forwarding);
        }
        let links = netlink::dump(|| self.links.get_links()).await;
        for link in links.to(|| "list the host's links")? {
            self.observe_link(&link, &mut seen);
        }
        self.observe_addresses(&mut seen).await.to(|| "list the host's addresses")?;
        self.observe_neighbors(&mut seen).await.to(|| "list the host's neighbours")?;
        for route in netlink::host_routes(&self.links).await? {
            self.observe_route(&route, &mut seen);
        }
        Ok(seen)
    }

    fn observe_link(&self, link: &LinkMessage, seen: &mut Observed) {
        let name = link.name_or("").to_owned();
        if name == self.tag.tunnel() {
            let mac = link.address().and_then(|mac| mac.try_into().ok()).unwrap_or_default();
            let mtu = link.mtu().unwrap_or_default();
            seen.parts.insert(Part::Tunnel { link: name.clone(), mac, mtu });
        } else if self.tag.owns_link(&name) {
            seen.parts.insert(Part::Veth(name.clone()));
        }
        if link.is_up() {
            seen.parts.insert(Part::Up(name.clone()));
        }
        seen.names.insert(link.ifindex(), name);
    }

    async fn observe_addresses(&self, seen: &mut Observed) -> nlink::Result<()> {
        let label = self.tag.address_label();
        for found in netlink::dump(|| self.links.get_addresses()).await? {
            let (Some(address), Some(link)) =
                (ipv4(found.primary_address()), seen.names.get(&found.ifindex()).cloned())
            else {
                continue;
            };
            if self.tag.owns_link(&link) || found.label() == Some(&label) {
                seen.parts.insert(Part::Address { link, address });
            } else if let Ok(subnet) = Ipv4Net::new(address, found.prefix_len()) {
                seen.host.subnets.push((subnet, link));
            }
        }
        Ok(())
    }

    /// An entry with the wrong MAC address counts as none.
    async fn observe_neighbors(&self, seen: &mut Observed) -> nlink::Result<()> {
        let tunnel = self.tag.tunnel();
        for found in netlink::dump(|| self.links.get_neighbors()).await? {
            let link = seen.names.get(&found.ifindex()).filter(|link| self.tag.owns_link(link));
            if let Some((link, address)) = link.zip(ipv4(found.destination()))
                && found.is_permanent()
                && found.lladdr() == Some(&self.mac_behind(link, address))
            {
                seen.parts.insert(Part::Neighbor { link: link.clone(), address });
            }
        }
        let Some((&index, _)) = seen.names.iter().find(|(_, name)| **name == tunnel) else {
            return Ok(());
        };
        for entry in netlink::dump(|| self.links.get_fdb_by_index(index)).await? {
            let node = ipv4(entry.dst().as_ref()).filter(|&node| entry.mac() == tunnel::mac(node));
            seen.parts.extend(node.map(Part::Destination));
        }
        Ok(())
    }

    pub(super) fn mac_behind(&self, link: &str, address: Ipv4Addr) -> [u8; 6] {
        if link == self.tag.tunnel() { tunnel::mac(address) } else { veth::mac(address) }
    }

    fn observe_route(&self, route: &RouteMessage, seen: &mut Observed) {
        let Some(Ok(range)) = ipv4(route.destination()).map(|to| Ipv4Net::new(to, route.dst_len()))
        else {
            return;
        };
        let (via, metric) = (ipv4(route.gateway()), route.priority().unwrap_or(0));
        let link = route.oif().and_then(|index| seen.names.get(&index)).cloned();
        let is_ours = netlink::is_ours(route)
            && (metric == self.tag.metric()
                || self.range.contains(&range)
                || self.underlay.is_some());
        match (is_ours, route.route_type(), link) {
            (true, RouteType::Unreachable, _) if metric == self.tag.metric() => {
                seen.parts.insert(Part::Claim(range));
            }
            (true, RouteType::Unicast, Some(link)) => {
                seen.host.incumbents.extend(via.map(|via| (range, via)));
                seen.parts.insert(Part::Route { range, link, via, metric });
            }
            // Something has replaced one of ours.
            _ if metric == self.tag.metric() => {}
            _ => seen.host.routes.push((range, via)),
        }
    }
}
