//! Who holds which range on a host.
//!
//! A tag holds one range, as an unreachable route with the tag for its metric. That one route is the
//! record, warns other programs off, and keeps addresses that nobody has from the default route.

use std::net::{IpAddr, Ipv4Addr};

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::Ipv4Route;
use nlink::netlink::messages::RouteMessage;
use nlink::netlink::types::route::{RouteScope, RouteType};

use crate::Namespace;
use crate::netlink::{self, Attempt, Links};
use crate::tag::Tag;
use crate::worker::Worker;

/// Where free ranges are sought, in order. All are clear of Kubernetes' customary 10.96.0.0/12 and
/// 10.244.0.0/16. There is one in each private block, because a VPN often routes a whole block.
const POOLS: [Ipv4Net; 3] = [
    Ipv4Net::new_assert(Ipv4Addr::new(10, 248, 0, 0), 14),
    Ipv4Net::new_assert(Ipv4Addr::new(172, 24, 0, 0), 14),
    Ipv4Net::new_assert(Ipv4Addr::new(192, 168, 128, 0), 17),
];

/// What no pod or node can have: "this network", loopback, link-local, and multicast with all
/// above it.
pub(crate) const RESERVED: [Ipv4Net; 4] = [
    Ipv4Net::new_assert(Ipv4Addr::UNSPECIFIED, 8),
    Ipv4Net::new_assert(Ipv4Addr::new(127, 0, 0, 0), 8),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 0, 0), 16),
    Ipv4Net::new_assert(Ipv4Addr::new(224, 0, 0, 0), 3),
];

/// Claims a private range that overlaps none of the host's routes, or returns the one that `tag`
/// already holds. [`Vpc::remove`](crate::Vpc::remove) frees it.
pub async fn claim_range(
    namespace: &Namespace,
    tag: &str,
    prefix_len: u8,
) -> Result<Ipv4Net, Fault> {
    let (namespace, tag) = (namespace.clone(), Tag::parse(tag)?);
    let job = async move {
        claim(&netlink::links(&namespace)?, tag, prefix_len, RangeChoice::default()).await
    };
    Worker::start()?.run(job).await
}

/// Claims the very range that `tag` had before a reboot, if nothing has taken it since.
pub async fn reclaim_range(namespace: &Namespace, tag: &str, range: Ipv4Net) -> Result<(), Fault> {
    let (namespace, tag) = (namespace.clone(), Tag::parse(tag)?);
    let job = async move {
        let links = netlink::links(&namespace)?;
        let routes = read(&links).await?;
        // Nobody has asked for this range, so even a wider route, such as a VPN's, comes first.
        match routes.iter().find(|route| route.owner == Owner::Host && route.overlaps(range)) {
            Some(obstacle) if !routes.iter().any(|route| route.is_held_by(tag)) => {
                Err(obstacle.collision(range))
            }
            _ => hold(&links, tag, range).await,
        }
    };
    Worker::start()?.run(job).await
}

/// The networks that the host has a route for, in any table. A default route is none.
pub async fn routed_ranges(namespace: &Namespace) -> Result<Vec<Ipv4Net>, Fault> {
    let namespace = namespace.clone();
    let job = async move { read(&netlink::links(&namespace)?).await };
    Ok(Worker::start()?.run(job).await?.iter().map(|route| route.range).collect())
}

pub fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

/// What to heed, beyond the host's routes, in choosing a range.
#[derive(Clone, Debug, Default)]
pub struct RangeChoice {
    /// Taken if it is free.
    pub preferred: Option<Ipv4Net>,
    /// Spoken for, though the host has no route to show it.
    pub reserved: Vec<Ipv4Net>,
}

pub(crate) async fn claim(
    links: &Links,
    tag: Tag,
    prefix_len: u8,
    RangeChoice { preferred, reserved }: RangeChoice,
) -> Result<Ipv4Net, Fault> {
    let mut routes = read(links).await?;
    if let Some(held) = routes.iter().find(|route| route.is_held_by(tag)) {
        return Ok(held.range);
    }
    let is_open = |&range: &Ipv4Net| !reserved.iter().any(|&other| overlap(range, other));
    for range in preferred.into_iter().chain(candidates(tag, prefix_len).filter(is_open)) {
        let taken = |routes: &[Routed]| {
            routes.iter().any(|route| route.overlaps(range) && !route.is_held_by(tag))
        };
        if taken(&routes) {
            continue;
        }
        // Add, then look again. Of two processes that race for a range, the later one always sees
        // the earlier one's route and gives way.
        add(links, tag, range).await?;
        routes = read(links).await?;
        if !taken(&routes) {
            return Ok(range);
        }
        delete(links, tag, range).await?;
    }
    let in_the_way = routes.iter().filter(|route| POOLS.iter().any(|&pool| route.overlaps(pool)));
    let in_the_way = Ipv4Net::aggregate(&in_the_way.map(|route| route.range).collect());
    Err(Fault::new(Code::AddressRangeCollides, format!("no private /{prefix_len} range is free"))
        .evidence(format!("berth chooses from {POOLS:?}"))
        .evidence(format!("the host routes {in_the_way:?}"))
        .fix("delete clusters that you no longer need, or narrow those routes"))
}

/// Makes `range` the one that `tag` holds. A wider route, such as the whole cluster's, is no
/// obstacle; one that leads into the range, or another tag's claim, is.
pub(crate) async fn hold(links: &Links, tag: Tag, range: Ipv4Net) -> Result<(), Fault> {
    let routes = read(links).await?;
    if routes.iter().any(|route| route.is_held_by(tag) && route.range == range) {
        return Ok(());
    }
    add(links, tag, range).await?;
    let routes = read(links).await?;
    // The gateway's address has a route, and may have outlived the claim.
    let own: Vec<Ipv4Net> =
        own_addresses(links, tag).await?.iter().map(|&(_, own)| own.into()).collect();
    let obstacle = routes.iter().find(|route| match route.owner {
        Owner::Claim { metric } => metric != tag.metric() && route.overlaps(range),
        Owner::Berth { .. } => false,
        Owner::Host => range.contains(&route.range) && !own.contains(&route.range),
    });
    if let Some(obstacle) = obstacle {
        delete(links, tag, range).await?;
        return Err(obstacle.collision(range));
    }
    for former in routes.iter().filter(|route| route.is_held_by(tag) && route.range != range) {
        delete(links, tag, former.range).await?;
    }
    Ok(())
}

/// Removes the tag's claim, and its routes and addresses on links that are not its own.
pub(crate) async fn release(links: &Links, tag: Tag) -> Result<(), Fault> {
    for held in read(links).await? {
        let metric = tag.metric();
        if held.is_held_by(tag) {
            delete(links, tag, held.range).await?;
        } else if let Owner::Berth { metric: found, link } = held.owner
            && found == metric
        {
            let route = netlink::route(held.range).metric(metric).dev_index(link);
            let route = route.scope(RouteScope::Nowhere);
            netlink::unless_gone(links.del_route(route).await)
                .to(|| format!("delete the route to {}", held.range))?;
        }
    }
    for (link, address) in own_addresses(links, tag).await? {
        netlink::unless_gone(links.del_address_by_index(link, address.into(), 32).await)
            .to(|| format!("delete the address {address}"))?;
    }
    Ok(())
}

/// The addresses that the tag has added, each with its link's index.
pub(crate) async fn own_addresses(links: &Links, tag: Tag) -> Result<Vec<(u32, Ipv4Addr)>, Fault> {
    let all = netlink::host_addresses(links).await?;
    // An address that was given no label has its link's name.
    let is_ours = |label: &str| label == tag.address_label() || tag.owns_link(label);
    let ours = all.iter().filter(|found| found.label().is_some_and(is_ours));
    Ok(ours.filter_map(|found| Some((found.ifindex(), netlink::ipv4(found.local())?))).collect())
}

/// Every range of that size in the pools. Each tag starts at a place of its own, so it tends to get
/// the same range again after a reboot.
fn candidates(tag: Tag, prefix_len: u8) -> impl Iterator<Item = Ipv4Net> {
    POOLS.into_iter().filter_map(move |pool| pool.subnets(prefix_len).ok()).flat_map(move |all| {
        let start = tag.metric() as usize % all.count();
        all.skip(start).chain(all.take(start))
    })
}

fn claim_route(tag: Tag, range: Ipv4Net) -> Ipv4Route {
    netlink::route(range).route_type(RouteType::Unreachable).metric(tag.metric())
}

pub(crate) async fn add(links: &Links, tag: Tag, range: Ipv4Net) -> Result<(), Fault> {
    match links.add_route(claim_route(tag, range)).await {
        Err(error) if error.is_already_exists() => Ok(()),
        result => result.to(|| format!("claim the range {range}")),
    }
}

async fn delete(links: &Links, tag: Tag, range: Ipv4Net) -> Result<(), Fault> {
    netlink::unless_gone(links.del_route(claim_route(tag, range)).await)
        .to(|| format!("free the range {range}"))
}

async fn read(links: &Links) -> Result<Vec<Routed>, Fault> {
    let routes = netlink::host_routes(links).await?;
    Ok(routes.iter().filter_map(Routed::parse).collect())
}

/// A range that the host has a route for, in any table.
struct Routed {
    range: Ipv4Net,
    owner: Owner,
}

#[derive(PartialEq)]
enum Owner {
    Claim {
        metric: u32,
    },
    /// Any other route of ours, such as a pod's or another node's.
    Berth {
        metric: u32,
        link: u32,
    },
    Host,
}

impl Routed {
    fn parse(route: &RouteMessage) -> Option<Self> {
        let &IpAddr::V4(network) = route.destination()? else { return None };
        let range = Ipv4Net::new(network, route.dst_len()).ok()?;
        let owner = match (route.protocol().number(), route.route_type()) {
            (netlink::PROTOCOL, RouteType::Unreachable) => {
                Owner::Claim { metric: route.priority().unwrap_or(0) }
            }
            (netlink::PROTOCOL, _) => Owner::Berth {
                metric: route.priority().unwrap_or(0),
                link: route.oif().unwrap_or(0),
            },
            _ => Owner::Host,
        };
        // Anything wider than a private block stands for "everything", like a VPN's 0.0.0.0/1.
        (range.prefix_len() >= 8).then_some(Self { range, owner })
    }

    fn is_held_by(&self, tag: Tag) -> bool {
        self.owner == Owner::Claim { metric: tag.metric() }
    }

    fn overlaps(&self, range: Ipv4Net) -> bool {
        overlap(self.range, range)
    }

    fn collision(&self, wanted: Ipv4Net) -> Fault {
        let fault = Fault::new(Code::AddressRangeCollides, format!("the range {wanted} is in use"));
        match self.owner {
            Owner::Claim { metric } => fault
                .evidence(format!("another berth, tagged {metric:08x}, holds {}", self.range))
                .fix("stop the other berth, or give this node another pod range"),
            Owner::Berth { .. } | Owner::Host => {
                let list = format!("ip route show table all root {wanted}");
                fault
                    .evidence(format!("the host has a route to {}", self.range))
                    .fix(format!("give this node another pod range, or remove what `{list}` shows"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn candidates_start_at_the_tag_and_cover_every_pool_that_is_large_enough() {
        let ranges: Vec<_> = candidates(Tag::parse("00000003").unwrap(), 15).collect();
        assert_eq!(
            format!("{ranges:?}"),
            "[10.250.0.0/15, 10.248.0.0/15, 172.26.0.0/15, 172.24.0.0/15]"
        );
    }
}
