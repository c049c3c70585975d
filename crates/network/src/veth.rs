//! A veth pair from an outer namespace to the `eth0` of an inner one: a pod's, a local node's or a
//! cluster's.

use std::net::Ipv4Addr;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::Ipv4Address;
use nlink::netlink::devconf::AddrGenMode;
use nlink::netlink::link::VethLink;
use nlink::netlink::neigh::Neighbor;

use crate::Namespace;
use crate::netlink::{self, Attempt, Links};

pub(crate) const INNER_NAME: &str = "eth0";
const MAC_PREFIX: [u8; 2] = [0x02, b'b'];

/// What a pair should look like.
pub(crate) struct Veth<'a> {
    /// The name of the outer end.
    pub name: &'a str,
    pub inner: &'a Namespace,
    /// The address of `eth0`, with the length of its subnet.
    pub address: Ipv4Net,
    pub gateway: Ipv4Addr,
    pub mtu: u32,
    pub outer_end: OuterEnd,
}

pub(crate) enum OuterEnd {
    /// It has the gateway's address and routes the inner end's.
    Routed,
    /// It is a port of the bridge with this index, which has the gateway's address.
    Bridged(u32),
}

impl Veth<'_> {
    /// Makes the pair, replacing an earlier one. It carries packets when this returns.
    pub async fn connect(&self, outer: &Links) -> Result<(), Fault> {
        let inner = netlink::links(self.inner)?;
        self.create(outer, &inner).await?;
        let outer_index = netlink::link_index(outer, self.name).await?;
        let inner_index = netlink::link_index(&inner, INNER_NAME).await?;
        self.set_up_outer(outer, outer_index).await.to(|| format!("set up {}", self.name))?;
        self.set_up_inner(&inner, inner_index)
            .await
            .to(|| format!("give {INNER_NAME} the address {}", self.address))?;
        // The end that came up first has only now gained its carrier.
        netlink::await_carrier(outer, self.name).await
    }

    async fn create(&self, outer: &Links, inner: &Links) -> Result<(), Fault> {
        let pair = || {
            VethLink::new(self.name, INNER_NAME)
                .mtu(self.mtu)
                .address(self.outer_mac())
                .peer_address(mac(self.address.addr()))
                .peer_netns_fd(self.inner)
        };
        let mut created = outer.add_link(pair()).await;
        if created.as_ref().is_err_and(nlink::Error::is_already_exists) {
            netlink::delete_link(outer, self.name).await?;
            if is_ours(inner).await? {
                netlink::delete_link(inner, INNER_NAME).await?;
            }
            created = outer.add_link(pair()).await;
        }
        created.to(|| format!("create the veth pair {} and {INNER_NAME}", self.name))
    }

    async fn set_up_outer(&self, outer: &Links, index: u32) -> nlink::Result<()> {
        // This only spares the host a link-local address, and fails where there is no IPv6.
        let _ = outer.set_addr_gen_mode_by_index(index, AddrGenMode::None).await;
        outer.set_link_up_by_index(index).await?;
        match self.outer_end {
            OuterEnd::Bridged(bridge) => outer.set_link_master_by_index(index, bridge).await,
            OuterEnd::Routed => {
                let address = self.address.addr();
                outer.add_address(Ipv4Address::with_index(index, self.gateway, 32)).await?;
                outer.add_neighbor(neighbor(index, address, mac(address))).await?;
                outer.add_route(netlink::route(address).dev_index(index)).await
            }
        }
    }

    async fn set_up_inner(&self, inner: &Links, index: u32) -> nlink::Result<()> {
        let address =
            Ipv4Address::with_index(index, self.address.addr(), self.address.prefix_len());
        inner.set_link_up_by_index(netlink::LOOPBACK).await?;
        inner.set_link_up_by_index(index).await?;
        inner.add_address(address).await?;
        if let OuterEnd::Routed = self.outer_end {
            inner.add_neighbor(neighbor(index, self.gateway, self.outer_mac())).await?;
        }
        let default = netlink::route(Ipv4Net::default()).gateway(self.gateway);
        inner.add_route(default.dev_index(index).onlink()).await
    }

    /// Set by us, because udev replaces a random address a moment after the link appears.
    fn outer_mac(&self) -> [u8; 6] {
        let mut mac = mac(self.address.addr());
        mac[0] = 0x06;
        mac
    }
}

/// Whether the namespace has an `eth0` that we made. Nobody else's is ever replaced.
async fn is_ours(inner: &Links) -> Result<bool, Fault> {
    let link = netlink::find_link(inner, INNER_NAME).await?;
    Ok(link.is_some_and(|link| link.address().is_some_and(|mac| mac.starts_with(&MAC_PREFIX))))
}

/// A locally administered MAC address that follows from `address`, so that a link made again is the
/// same to its neighbours.
pub(crate) fn mac(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [MAC_PREFIX[0], MAC_PREFIX[1], a, b, c, d]
}

/// A permanent entry needs no ARP exchange, and does not count against the limit of 1,024 learned
/// ones that all namespaces share.
pub(crate) fn neighbor(index: u32, address: Ipv4Addr, mac: [u8; 6]) -> Neighbor {
    Neighbor::with_index_v4(index, address).lladdr(mac).permanent()
}
