//! How a host reaches the outside: from which address, and with what MTU.

use std::net::{IpAddr, Ipv4Addr};

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::netlink::messages::RouteMessage;

use crate::fabric::tunnel;
use crate::netlink::{self, Attempt, Links};
use crate::worker::Worker;
use crate::{Namespace, Reach, Routing};

/// An address that no network uses (RFC 5737). Looking it up finds the default route as the kernel
/// would choose it, policy rules and VPNs included. Nothing is sent to it.
pub(crate) const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 113);

const ETHERNET_MTU: u32 = 1500;

/// How a node meets the other nodes.
#[derive(Clone, Copy, Debug)]
pub struct Uplink {
    pub(crate) address: Ipv4Addr,
    pub(crate) reach: Reach,
    mtu: u32,
}

impl Uplink {
    /// Looks at the link that has the node's `address`.
    pub async fn find(
        namespace: &Namespace,
        address: Ipv4Addr,
        routing: Routing,
    ) -> Result<Self, Fault> {
        let namespace = namespace.clone();
        let job = async move {
            let links = netlink::links(&namespace)?;
            let found = (netlink::host_addresses(&links).await?.into_iter())
                .filter(|found| found.ifindex() != netlink::LOOPBACK)
                .find(|found| netlink::ipv4(found.local()) == Some(address));
            let link = match &found {
                Some(found) => links.get_link_by_index(found.ifindex()).await,
                None => Ok(None),
            };
            let mtu = match link.to(|| "read the uplink's MTU")?.and_then(|link| link.mtu()) {
                Some(mtu) => mtu,
                None => mtu(&links).await?,
            };
            let subnet = Ipv4Net::new_assert(address, found.map_or(32, |found| found.prefix_len()));
            Ok(Self { address, reach: Reach { routing, address: subnet.into() }, mtu })
        };
        Worker::start()?.run(job).await
    }

    /// What the other nodes need to know of it.
    pub fn reach(&self) -> Reach {
        self.reach
    }

    /// As a tenant's router uses it.
    pub(crate) fn tunnelled(self) -> Self {
        Self { reach: Reach { routing: Routing::Vxlan, ..self.reach }, ..self }
    }

    /// A running pod's MTU cannot follow the cluster, so it leaves room for any tunnel to come.
    pub(crate) fn pod_mtu(&self) -> u32 {
        match self.reach.routing {
            Routing::Direct => self.mtu,
            Routing::Auto | Routing::Vxlan => self.mtu.saturating_sub(tunnel::OVERHEAD),
        }
    }
}

/// The source address that the host would use toward `toward`, or else on its default route.
/// It is never a loopback address.
pub async fn default_address(
    namespace: &Namespace,
    toward: Option<IpAddr>,
) -> Result<Option<Ipv4Addr>, Fault> {
    let namespace = namespace.clone();
    let job = async move {
        let links = netlink::links(&namespace)?;
        for destination in toward.filter(IpAddr::is_ipv4).into_iter().chain([ELSEWHERE.into()]) {
            let route = route_to(&links, destination).await?;
            if let Some(&IpAddr::V4(source)) = route.as_ref().and_then(RouteMessage::prefsrc)
                && !source.is_loopback()
            {
                return Ok(Some(source));
            }
        }
        Ok(None)
    };
    Worker::start()?.run(job).await
}

/// The largest packet that the default route carries.
pub(crate) async fn mtu(links: &Links) -> Result<u32, Fault> {
    let Some(route) = route_to(links, ELSEWHERE.into()).await? else {
        return Ok(ETHERNET_MTU);
    };
    let link = match route.oif().filter(|&index| index != netlink::LOOPBACK) {
        Some(index) => links.get_link_by_index(index).await.to(|| "read the uplink's MTU")?,
        None => None,
    };
    let of_link = link.and_then(|link| link.mtu());
    let of_route = route.metrics().and_then(|metrics| metrics.mtu);
    Ok(of_link.into_iter().chain(of_route).min().unwrap_or(ETHERNET_MTU))
}

pub(crate) async fn route_to(
    links: &Links,
    destination: IpAddr,
) -> Result<Option<RouteMessage>, Fault> {
    // No route at all, and routes of type unreachable, prohibit and blackhole.
    const NO_WAY: [i32; 4] = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];
    match links.lookup_route(destination).await {
        Err(error) if error.errno().is_some_and(|errno| NO_WAY.contains(&errno)) => Ok(None),
        result => result.map(Some).to(|| format!("look up the route to {destination}")),
    }
}
