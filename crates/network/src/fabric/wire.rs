//! The routed veths of a fabric: its pods', or a local cluster's uplink.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use nlink::netlink::devconf::Ipv4Devconf;

use super::part::Observed;
use super::{Fabric, Part};
use crate::Namespace;
use crate::namespace::Bookmark;
use crate::netlink::{self, Attempt};
use crate::veth::{OuterEnd, Veth};

/// The far end of one.
pub(super) struct Wire {
    inner: Bookmark,
    pub address: Ipv4Addr,
    routes_loopback: bool,
}

impl Wire {
    fn new(inner: &Namespace, address: Ipv4Addr) -> Self {
        Self { inner: inner.bookmark(), address, routes_loopback: false }
    }
}

impl Fabric {
    pub async fn attach(
        &mut self,
        link: String,
        inner: &Namespace,
        address: Ipv4Addr,
    ) -> Result<(), Fault> {
        self.forget(&link);
        self.connect(&link, inner, address).await?;
        self.held.extend(self.wire_parts(&link, address));
        self.wires.insert(link, Wire::new(inner, address));
        Ok(())
    }

    /// Takes over a wire that was made earlier, if its link is there.
    pub async fn adopt(
        &mut self,
        link: String,
        inner: &Namespace,
        address: Ipv4Addr,
    ) -> Result<(), Fault> {
        if let Some(found) = netlink::find_link(&self.links, &link).await? {
            let routes_loopback = found.ipv4_devconf(Ipv4Devconf::RouteLocalnet) == Some(1);
            self.wires.entry(link).or_insert(Wire { routes_loopback, ..Wire::new(inner, address) });
        }
        Ok(())
    }

    pub async fn detach(&mut self, link: &str, address: Ipv4Addr) -> Result<(), Fault> {
        self.forget(link);
        let Some(link) = netlink::find_link(&self.links, link).await? else { return Ok(()) };
        let route = netlink::route(address).dev_index(link.ifindex());
        netlink::unless_gone(self.links.del_route(route).await)
            .to(|| format!("delete the route to {address}"))
    }

    pub async fn route_loopback(&mut self, link: &str) -> Result<(), Fault> {
        self.wires.get_mut(link).into_iter().for_each(|wire| wire.routes_loopback = true);
        self.set_route_localnet(link).await
    }

    async fn set_route_localnet(&self, link: &str) -> Result<(), Fault> {
        let index = netlink::link_index(&self.links, link).await?;
        (self.links.set_ipv4_devconf_by_index(index, &[(Ipv4Devconf::RouteLocalnet, 1)]).await)
            .to(|| format!("set route_localnet on {link}"))
    }

    /// Makes both ends again. The sockets inside live on, because the address is the same.
    pub(super) async fn reconnect(&self, link: &str) -> Result<(), Fault> {
        let wire = &self.wires[link];
        let inner = wire.inner.open().ok_or_else(|| {
            Fault::new(Code::NetworkSetupFailed, format!("the namespace behind {link} is gone"))
        })?;
        self.connect(link, &inner, wire.address).await?;
        crate::tap::join(&netlink::links(&inner)?).await?;
        if wire.routes_loopback { self.set_route_localnet(link).await } else { Ok(()) }
    }

    async fn connect(&self, name: &str, inner: &Namespace, address: Ipv4Addr) -> Result<(), Fault> {
        let (address, outer_end) = (address.into(), OuterEnd::Routed);
        let veth = Veth { name, inner, address, gateway: self.gateway, mtu: self.mtu, outer_end };
        veth.connect(&self.links).await?;
        self.watch_link(name).await
    }

    pub(super) async fn watch_link(&self, name: &str) -> Result<(), Fault> {
        let index = netlink::link_index(&self.links, name).await?;
        self.watched.lock().insert(index, name.into());
        Ok(())
    }

    /// A link that goes with its namespace has not been lost.
    pub(super) fn forget_the_dead(&mut self, seen: &Observed) {
        let is_dead = |(link, wire): &(&String, &Wire)| {
            let parts = self.wire_parts(link, wire.address);
            !parts.iter().all(|part| seen.parts.contains(part)) && wire.inner.open().is_none()
        };
        let dead: Vec<_> =
            self.wires.iter().filter(is_dead).map(|(link, _)| link.clone()).collect();
        dead.iter().for_each(|link| self.forget(link));
    }

    fn forget(&mut self, link: &str) {
        let Some(wire) = self.wires.remove(link) else { return };
        self.watched.lock().retain(|_, name| name != link);
        for part in self.wire_parts(link, wire.address) {
            self.held.remove(&part);
        }
    }

    pub(super) fn wire_parts(&self, link: &str, address: Ipv4Addr) -> [Part; 5] {
        [
            Part::Veth(link.into()),
            Part::Up(link.into()),
            Part::Address { link: link.into(), address: self.gateway },
            Part::Neighbor { link: link.into(), address },
            Part::Route { range: address.into(), link: link.into(), via: None, metric: 0 },
        ]
    }
}
