//! Puts one [`Part`] into the kernel, or takes it out. Both can be repeated.

use berth_fault::Fault;
use nlink::Ipv4Address;
use nlink::netlink::fdb::FdbEntryBuilder;
use nlink::netlink::neigh::Neighbor;
use nlink::netlink::route::RouteMetrics;
use nlink::netlink::types::addr::Scope;

use super::{Fabric, LOOPBACK, Part, tunnel};
use crate::netlink::{self, Attempt};
use crate::{ranges, veth};

impl Fabric {
    pub(super) async fn add(&self, part: &Part) -> Result<(), Fault> {
        let links = &self.links;
        let index = async |link: &str| netlink::link_index(links, link).await;
        let added = match part {
            Part::Forwarding => return netlink::set_sysctl(&self.namespace, "ip_forward", "1"),
            Part::Claim(range) => return ranges::add(links, self.tag, *range).await,
            Part::Veth(link) => return self.reconnect(link).await,
            Part::Tunnel { link, mac, mtu } => {
                tunnel::create(self, link, *mac, *mtu).await?;
                return self.watch_link(link).await;
            }
            Part::Up(link) => links.set_link_up(link.as_str()).await,
            Part::Address { link, address } => {
                let mut address = Ipv4Address::with_index(index(link).await?, *address, 32);
                if link == LOOPBACK {
                    // In a wider scope, it would be lent to any link that has no address.
                    address = address.scope(Scope::Host).label(self.tag.address_label());
                }
                links.replace_address(address).await
            }
            Part::Neighbor { link, address } => {
                let mac = self.mac_behind(link, *address);
                links.replace_neighbor(veth::neighbor(index(link).await?, *address, mac)).await
            }
            Part::Destination(node) => links.replace_fdb(self.destination(*node)).await,
            Part::Route { range, link, via, metric } => {
                let route = netlink::route(*range).dev_index(index(link).await?).metric(*metric);
                let route = match *via {
                    // From an address in the pod range, so that the answer takes the tunnel too.
                    Some(via) if *link == self.tag.tunnel() => {
                        route.gateway(via).onlink().prefsrc(self.gateway)
                    }
                    Some(via) => route.gateway(via).onlink(),
                    // A socket keeps this route's MTU after its packets have been translated.
                    None if link == LOOPBACK => {
                        route.prefsrc(self.gateway).metrics(RouteMetrics::new().mtu(self.mtu))
                    }
                    None => route,
                };
                links.replace_route(route).await
            }
        };
        added.to(|| format!("set up {part}"))
    }

    /// Removes `part` if it is of a kind that only this fabric makes. A pod's parts go with the pod.
    pub(super) async fn discard(&self, part: &Part) -> Result<(), Fault> {
        let (links, knows_cluster) = (&self.links, self.cluster.is_some());
        let removed = match part {
            Part::Address { link, address } if link == LOOPBACK => {
                links.del_address_v4(LOOPBACK, *address, 32).await
            }
            // Until then, what an earlier daemon left is the best guess.
            _ if !knows_cluster => Ok(()),
            Part::Tunnel { link, .. } => links.del_link(link.as_str()).await,
            Part::Neighbor { link, address } if *link == self.tag.tunnel() => {
                links.del_neighbor(Neighbor::new_v4(link, *address)).await
            }
            Part::Destination(node) => links.del_fdb_entry(self.destination(*node)).await,
            Part::Route { range, link, via, metric } if *metric == self.tag.metric() => {
                let route = netlink::route(*range).dev(link).metric(*metric);
                links.del_route(via.iter().fold(route, |route, &via| route.gateway(via))).await
            }
            _ => Ok(()),
        };
        netlink::unless_gone(removed).to(|| format!("remove {part}"))
    }

    fn destination(&self, node: std::net::Ipv4Addr) -> FdbEntryBuilder {
        let entry = FdbEntryBuilder::new(tunnel::mac(node)).dev(self.tag.tunnel());
        entry.dst(node.into()).self_().permanent()
    }
}
