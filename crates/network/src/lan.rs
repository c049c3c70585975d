//! The wire of a local cluster: a bridge in a namespace of its own, with one uplink to the host.
//!
//! ```text
//! host             the cluster's namespace       its nodes
//! x.y.1.1 ─veth─ x.y.1.2    bridge x.y.0.1 ─veth─ x.y.0.2, x.y.0.3, ...
//! ```
//!
//! The host sees only that /23. Pod and service ranges stay inside, so every cluster may use the
//! same ones.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::Ipv4Address;
use nlink::netlink::link::BridgeLink;
use nlink::netlink::types::route::RouteType;

use crate::addresses::{self, nth};
use crate::fabric::{Fabric, Part};
use crate::firewall::Firewall;
use crate::netlink::{self, Attempt, Links};
use crate::tag::Tag;
use crate::veth::{self, OuterEnd, Veth};
use crate::worker::Worker;
use crate::{Namespace, RangeChoice, Watchdog, egress, ranges, sweep};

const BRIDGE: &str = "lan";

/// A cluster's network. Its namespaces last while a handle or a process holds them.
#[derive(Debug)]
pub struct Lan {
    namespace: Namespace,
    plan: Plan,
    bridge: u32,
    mtu: u32,
    worker: Worker,
}

impl Lan {
    /// Claims a range on `host` and builds the network, cutting off any that `tag` had before.
    /// A failure leaves nothing behind. No [`Vpc`](crate::Vpc) on `host` may have the same tag.
    pub async fn create(host: &Namespace, tag: &str) -> Result<Self, Fault> {
        Self::create_in(host, tag, RangeChoice::default()).await
    }

    /// The same, with a say in the range.
    pub async fn create_in(
        host: &Namespace,
        tag: &str,
        choice: RangeChoice,
    ) -> Result<Self, Fault> {
        let tag = Tag::parse(tag)?;
        let worker = Worker::start()?;
        match worker.run(build(host.clone(), tag, choice)).await {
            Ok((namespace, plan, bridge, mtu)) => Ok(Self { namespace, plan, bridge, mtu, worker }),
            Err(fault) => Err(match sweep::sweep(host, tag).await {
                Ok(()) => fault,
                Err(leftover) => fault.evidence(format!("cleaning up: {}", leftover.summary)),
            }),
        }
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// All of the host's addresses that this network has claimed.
    pub fn range(&self) -> Ipv4Net {
        self.plan.0
    }

    /// The bridge's address, which the host and every node can reach.
    pub fn address(&self) -> Ipv4Addr {
        self.plan.bridge().addr()
    }

    /// The address at which the cluster reaches the host.
    pub fn host_address(&self) -> Ipv4Addr {
        self.plan.uplink_gateway()
    }

    /// A new namespace with `eth0` on the bridge. Its address follows from `index`, and an earlier
    /// namespace with that index is cut off.
    pub async fn add_host(&self, index: u8) -> Result<(Namespace, Ipv4Addr), Fault> {
        let address = self.plan.host(index)?;
        let (lan, gateway, mtu) = (self.namespace.clone(), self.address(), self.mtu);
        let outer_end = OuterEnd::Bridged(self.bridge);
        let job = async move {
            let (links, inner) = (netlink::links(&lan)?, Namespace::create()?);
            let name = port(index);
            let veth = Veth { name: &name, inner: &inner, address, gateway, mtu, outer_end };
            veth.connect(&links).await?;
            // A bridge has a carrier only while it has a port.
            netlink::await_carrier(&links, BRIDGE).await?;
            Ok((inner, address.addr()))
        };
        self.worker.run(job).await
    }

    /// Gives the bridge itself the address that a host with `index` would have.
    pub async fn add_address(&self, index: u8) -> Result<Ipv4Addr, Fault> {
        let (own, lan, bridge) =
            (self.plan.host(index)?.addr(), self.namespace.clone(), self.bridge);
        let job = async move {
            let links = netlink::links(&lan)?;
            let added = links.add_address(Ipv4Address::with_index(bridge, own, 32)).await;
            added.to(|| format!("give the bridge the address {own}"))
        };
        self.worker.run(job).await.map(|()| own)
    }

    /// Cuts off the namespace that has `index`, if there is one.
    pub async fn remove_host(&self, index: u8) -> Result<(), Fault> {
        let lan = self.namespace.clone();
        let job = async move { netlink::delete_link(&netlink::links(&lan)?, &port(index)).await };
        self.worker.run(job).await
    }

    /// Sends `range` to the host at `via`, replacing any earlier route for it.
    pub async fn route(&self, range: Ipv4Net, via: Ipv4Addr) -> Result<(), Fault> {
        let route = netlink::route(range).gateway(via).dev_index(self.bridge);
        let lan = self.namespace.clone();
        let job = async move {
            let links = netlink::links(&lan)?;
            links.replace_route(route).await.to(|| format!("route {range} to {via}"))
        };
        self.worker.run(job).await
    }

    /// Undoes [`route`](Self::route), if that has been done.
    pub async fn unroute(&self, range: Ipv4Net) -> Result<(), Fault> {
        let route = netlink::route(range).dev_index(self.bridge);
        let lan = self.namespace.clone();
        let job = async move {
            let links = netlink::links(&lan)?;
            netlink::unless_gone(links.del_route(route).await)
                .to(|| format!("remove the route to {range}"))
        };
        self.worker.run(job).await
    }

    /// Keeps `range` off the uplink: what no [`route`](Self::route) covers is unreachable.
    pub async fn reject(&self, range: Ipv4Net) -> Result<(), Fault> {
        let route = netlink::route(range).route_type(RouteType::Unreachable).metric(u32::MAX);
        let lan = self.namespace.clone();
        let job = async move {
            let links = netlink::links(&lan)?;
            links.replace_route(route).await.to(|| format!("make {range} unreachable"))
        };
        self.worker.run(job).await
    }

    /// Starts to listen for damage to what [`create`](Self::create) put on `host`.
    pub async fn watchdog(&self, host: &Namespace, tag: &str) -> Result<Watchdog, Fault> {
        let (host, lan, tag) = (host.clone(), self.namespace.clone(), Tag::parse(tag)?);
        let (plan, mtu) = (self.plan, self.mtu);
        let job = async move {
            let mut fabric = Fabric::new(&host, tag, plan.0, plan.uplink_gateway(), mtu)?;
            let (range, address) = (plan.bridge().trunc(), plan.uplink().addr());
            fabric.adopt(tag.uplink(), &lan, address).await?;
            fabric.fixtures =
                vec![Part::Route { range, link: tag.uplink(), via: Some(address), metric: 0 }];
            fabric.settle().await
        };
        Watchdog::start(self.worker.run(job).await?, self.worker.clone()).await
    }

    /// Removes the uplink, routes and table of `tag` from the host, and frees its range.
    pub async fn remove(host: &Namespace, tag: &str) -> Result<(), Fault> {
        sweep::sweep(host, Tag::parse(tag)?).await
    }
}

/// Returns the cluster's namespace, its addresses, the bridge's index and the MTU.
async fn build(
    host: Namespace,
    tag: Tag,
    choice: RangeChoice,
) -> Result<(Namespace, Plan, u32, u32), Fault> {
    let outer = netlink::links(&host)?;
    let range = ranges::claim(&outer, tag, Plan::PREFIX_LEN, choice).await?;
    let plan = Plan(range);
    let mtu = egress::mtu(&outer).await?;
    Firewall::open(&host, tag)?.install(range, plan.uplink_gateway()).await?;
    netlink::set_sysctl(&host, "ip_forward", "1")?;

    let namespace = Namespace::create()?;
    netlink::set_sysctl(&namespace, "ip_forward", "1")?;
    // Traffic between nodes may enter and leave by the bridge, which would draw redirects.
    netlink::set_sysctl(&namespace, "conf/all/send_redirects", "0")?;
    netlink::set_sysctl(&namespace, "conf/default/send_redirects", "0")?;
    let inner = netlink::links(&namespace)?;
    let bridge =
        add_bridge(&inner, plan.bridge(), mtu).await.to(|| "create the cluster's bridge")?;

    let name = tag.uplink();
    let (address, gateway) = (plan.uplink(), plan.uplink_gateway());
    let outer_end = OuterEnd::Routed;
    Veth { name: &name, inner: &namespace, address, gateway, mtu, outer_end }
        .connect(&outer)
        .await?;
    let route = netlink::route(plan.bridge()).gateway(address.addr()).dev(name).onlink();
    outer
        .add_route(route)
        .await
        .to(|| format!("route {} to the cluster", plan.bridge().trunc()))?;
    Ok((namespace, plan, bridge, mtu))
}

/// The bridge's end of a host's link.
fn port(index: u8) -> String {
    format!("host{index}")
}

async fn add_bridge(links: &Links, address: Ipv4Net, mtu: u32) -> nlink::Result<u32> {
    // Without a MAC address of its own, a bridge changes it as ports come and go.
    links.add_link(BridgeLink::new(BRIDGE).mtu(mtu).address(veth::mac(address.addr()))).await?;
    let index = links.resolve_interface(&BRIDGE.into()).await?;
    links.add_address(Ipv4Address::with_index(index, address.addr(), address.prefix_len())).await?;
    links.set_link_up_by_index(index).await?;
    Ok(index)
}

/// How the claimed range is divided: the lower half for the bridge, the upper for the uplink.
#[derive(Clone, Copy, Debug)]
struct Plan(Ipv4Net);

impl Plan {
    const PREFIX_LEN: u8 = 23;

    fn bridge(self) -> Ipv4Net {
        Ipv4Net::new_assert(nth(self.0, 1), 24)
    }

    fn host(self, index: u8) -> Result<Ipv4Net, Fault> {
        let address = nth(self.0, 2 + u32::from(index));
        if addresses::is_for_pods(self.bridge(), address) {
            return Ok(Ipv4Net::new_assert(address, 24));
        }
        Err(Fault::new(Code::AddressRangeFull, format!("there is no address for node {index}"))
            .evidence(format!("{} has room for 253 nodes", self.bridge().trunc()))
            .fix("create the cluster with fewer nodes"))
    }

    fn uplink_gateway(self) -> Ipv4Addr {
        nth(self.0, 256 + 1)
    }

    fn uplink(self) -> Ipv4Net {
        nth(self.0, 256 + 2).into()
    }
}
