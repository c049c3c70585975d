//! A cluster's pod and service ranges. The host has no route to either, but a pod could not reach
//! a network of the host's that lay inside one.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use berth_fault::{Code, Fault};
use berth_manifest::quoted;
use berth_network::{Namespace, overlap, routed_ranges};
use ipnet::Ipv4Net;

/// The size of each node's share of the pod range.
pub const NODE_PREFIX_LEN: u8 = 24;

const UNUSABLE: [Ipv4Net; 4] = [net(0, 0, 8), net(127, 0, 8), net(169, 254, 16), net(224, 0, 3)];

const fn net(a: u8, b: u8, prefix_len: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, 0, 0), prefix_len)
}

/// One of the two ranges.
#[derive(Debug)]
pub struct RangeKind {
    name: &'static str,
    prefix_lens: RangeInclusive<u8>,
    /// The customary range, and others in each private block: a VPN often routes a whole block.
    defaults: [Ipv4Net; 5],
}

impl RangeKind {
    pub const PODS: Self = Self {
        name: "pod",
        prefix_lens: 8..=NODE_PREFIX_LEN,
        defaults: [
            net(10, 244, 16),
            net(10, 245, 16),
            net(172, 28, 16),
            net(172, 29, 16),
            net(100, 96, 16),
        ],
    };
    /// The API server takes at most 20 bits, and DNS has the tenth address.
    pub const SERVICES: Self = Self {
        name: "service",
        prefix_lens: 12..=28,
        defaults: [
            net(10, 96, 16),
            net(10, 112, 16),
            net(172, 30, 16),
            net(172, 23, 16),
            net(100, 97, 16),
        ],
    };

    pub fn parse(&self, text: &str) -> Result<Ipv4Net, String> {
        let range: Ipv4Net = text.parse().map_err(|_| {
            format!("{} is not an IPv4 range, such as {}", quoted(text), self.defaults[0])
        })?;
        if !self.prefix_lens.contains(&range.prefix_len()) {
            let (widest, narrowest) = (self.prefix_lens.start(), self.prefix_lens.end());
            return Err(format!("a {} range is from a /{widest} to a /{narrowest}", self.name));
        }
        if range != range.trunc() {
            return Err(format!("{range} starts inside a range; did you mean {}?", range.trunc()));
        }
        match UNUSABLE.into_iter().find(|&special| overlap(special, range)) {
            Some(special) => Err(format!("{range} overlaps {special}, which is not for hosts")),
            None => Ok(range),
        }
    }

    /// `asked`, or else the first default that is clear of `other` and of the host's networks.
    fn choose(
        &self,
        asked: Option<Ipv4Net>,
        other: Option<Ipv4Net>,
        host: &HostNetworks,
    ) -> Result<Ipv4Net, Fault> {
        let flag = format!("--{}-range", self.name);
        if let Some(range) = asked {
            let fix = format!("give {flag} another range, or leave the choice to berth");
            return self.collision(range, host).map_or(Ok(range), |fault| Err(fault.fix(fix)));
        }
        let is_free = |&range: &Ipv4Net| {
            host.within(range).is_none() && !other.is_some_and(|other| overlap(range, other))
        };
        self.defaults.into_iter().find(is_free).ok_or_else(|| {
            let summary = format!("each default {} range is in use on this host", self.name);
            let reasons = self.defaults.into_iter().filter_map(|range| host.within(range));
            (reasons.fold(Fault::new(Code::AddressRangeCollides, summary), Fault::evidence))
                .fix(format!("name a free one with {flag}"))
        })
    }

    pub(crate) fn collision(&self, range: Ipv4Net, host: &HostNetworks) -> Option<Fault> {
        let summary =
            format!("the {} range {range} would hide a network of this host from pods", self.name);
        Some(Fault::new(Code::AddressRangeCollides, summary).evidence(host.within(range)?))
    }
}

/// The pod range and the service range.
pub(crate) fn choose(
    pods: Option<Ipv4Net>,
    services: Option<Ipv4Net>,
    host: &HostNetworks,
) -> Result<(Ipv4Net, Ipv4Net), Fault> {
    let pods = RangeKind::PODS.choose(pods, services, host)?;
    Ok((pods, RangeKind::SERVICES.choose(services, Some(pods), host)?))
}

pub(crate) fn check_room(pods: Ipv4Net, nodes: usize) -> Result<(), String> {
    let room = 1_usize << (NODE_PREFIX_LEN - pods.prefix_len());
    if nodes <= room {
        return Ok(());
    }
    Err(format!("the pod range {pods} has a /{NODE_PREFIX_LEN} for {room} of {nodes} nodes"))
}

/// What the host is known to reach.
#[derive(Debug)]
pub(crate) struct HostNetworks {
    routes: Vec<Ipv4Net>,
    /// A CI job that is itself a pod has only a default route to its resolver, often 10.96.0.10.
    resolvers: Vec<Ipv4Addr>,
}

impl HostNetworks {
    pub async fn read() -> Result<Self, Fault> {
        let settings = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        let resolver =
            |line: &str| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
        let resolvers = settings.lines().filter_map(resolver).collect();
        Ok(Self { routes: routed_ranges(&Namespace::current()?).await?, resolvers })
    }

    /// What `range` would hide, as evidence.
    fn within(&self, range: Ipv4Net) -> Option<String> {
        let route = self.routes.iter().find(|&&route| overlap(route, range));
        let resolver = self.resolvers.iter().find(|&resolver| range.contains(resolver));
        (route.map(|route| format!("the host has a route to {route}")))
            .or_else(|| resolver.map(|resolver| format!("the host's DNS server is {resolver}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_give_way_and_a_range_that_was_asked_for_is_refused() {
        let check = |pods: &str, services: &str, routes: &[&str], resolver: &str| {
            let routes = routes.iter().map(|route| route.parse().unwrap()).collect();
            let host = HostNetworks { routes, resolvers: resolver.parse().into_iter().collect() };
            let chosen = choose(pods.parse().ok(), services.parse().ok(), &host);
            chosen.map_or_else(|fault| fault.evidence.join("; "), |pair| format!("{pair:?}"))
        };
        assert_eq!(check("", "", &["10.0.0.0/24"], ""), "(10.244.0.0/16, 10.96.0.0/16)");
        assert_eq!(check("", "", &["10.244.7.0/24"], ""), "(10.245.0.0/16, 10.96.0.0/16)");
        assert_eq!(check("", "", &["10.0.0.0/8"], ""), "(172.28.0.0/16, 172.30.0.0/16)");
        assert_eq!(check("", "", &[], "10.96.0.10"), "(10.244.0.0/16, 10.112.0.0/16)");
        assert_eq!(check("", "10.244.0.0/20", &[], ""), "(10.245.0.0/16, 10.244.0.0/20)");
        assert_eq!(check("10.96.0.0/12", "", &[], ""), "(10.96.0.0/12, 10.112.0.0/16)");
        assert_eq!(
            check("10.1.0.0/16", "", &["10.1.2.0/24"], ""),
            "the host has a route to 10.1.2.0/24"
        );
    }

    #[test]
    fn a_range_is_whole_usable_and_large_enough() {
        let refusal = |text| RangeKind::PODS.parse(text).unwrap_err();
        assert!(refusal("fd00::/64").contains("not an IPv4 range"));
        assert_eq!(refusal("10.1.0.0/25"), "a pod range is from a /8 to a /24");
        assert!(refusal("10.1.2.0/16").ends_with("did you mean 10.1.0.0/16?"));
        assert!(refusal("127.1.0.0/16").contains("not for hosts"));
        let pods = RangeKind::PODS.parse("10.1.0.0/23").unwrap();
        assert!(check_room(pods, 2).is_ok() && check_room(pods, 3).is_err());
    }
}
