//! Decides which nodes' pods are routed, and how. No I/O.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use ipnet::{IpNet, Ipv4Net};

use crate::ranges::RESERVED;
use crate::{Cluster, Peer, Reach, netlink, overlap};

/// What the host has, apart from our own.
#[derive(Debug, Default)]
pub(super) struct Host {
    /// Each address with its subnet, and its link.
    pub subnets: Vec<(Ipv4Net, String)>,
    /// Each route in any table, with its gateway.
    pub routes: Vec<(Ipv4Net, Option<Ipv4Addr>)>,
    /// The ranges that we already route, and to which node's address.
    pub incumbents: BTreeMap<Ipv4Net, Ipv4Addr>,
}

/// The way to one node's pods.
#[derive(Debug)]
pub(super) struct Path {
    pub range: Ipv4Net,
    pub via: Ipv4Addr,
    /// The link that the node is on, or `None` for the tunnel.
    pub link: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub paths: Vec<Path>,
    /// Every range that is some node's by right, whether or not there is a way to it.
    pub pod_ranges: Vec<Ipv4Net>,
    pub faults: Vec<Fault>,
}

pub(super) fn ipv4(ranges: &[IpNet]) -> impl Iterator<Item = Ipv4Net> {
    ranges.iter().filter_map(|range| match range {
        IpNet::V4(range) => Some(range.trunc()),
        IpNet::V6(_) => None,
    })
}

pub(super) fn plan(own_range: Ipv4Net, reach: Reach, cluster: &Cluster, host: &Host) -> Plan {
    let mut claims: Vec<_> = cluster.peers.iter().filter_map(Claim::of).collect();
    // Of two that overlap, a newcomer never displaces the one in use, nor a wide one a narrow one.
    claims
        .sort_by_key(|claim| (!claim.is_incumbent(host), claim.range.hostmask(), &claim.peer.name));
    let mut taken = Taken::default();
    taken.ranges.insert(own_range, "this node");
    let mut plan = Plan::default();
    for claim in claims {
        let Claim { peer, range, address } = claim;
        if let Some(objection) = claim.objection(cluster, host).or_else(|| taken.objection(claim)) {
            let summary = format!("the pods of the node {} are not routed", peer.name);
            let fault = Fault::new(Code::AddressRangeCollides, summary)
                .evidence(format!("it has the address {address} and the pod range {range}"))
                .evidence(objection)
                .fix("delete that Node if it is stale, or register it again with a free range");
            plan.faults.push(fault);
            continue;
        }
        taken.ranges.insert(range, &peer.name);
        taken.addresses.insert(address, &peer.name);
        plan.pod_ranges.push(range);
        match claim.path(reach, host) {
            Ok(path) => plan.paths.push(path),
            Err(fault) => plan.faults.push(fault),
        }
    }
    let strays =
        cluster.strays.iter().filter(|(address, _)| taken.overlap((**address).into()).is_none());
    plan.paths.extend(strays.map(|(&address, &via)| Path {
        range: address.into(),
        via,
        link: None,
    }));
    plan
}

/// A node's word that it has a range. Nothing but these checks stands behind it.
#[derive(Clone, Copy)]
struct Claim<'a> {
    peer: &'a Peer,
    range: Ipv4Net,
    address: Ipv4Addr,
}

impl<'a> Claim<'a> {
    fn of(peer: &'a Peer) -> Option<Self> {
        let address = peer.addresses.iter().find_map(|address| netlink::ipv4(Some(address)))?;
        Some(Self { peer, range: ipv4(&peer.pod_ranges).next()?, address })
    }

    fn is_incumbent(self, host: &Host) -> bool {
        host.incumbents.get(&self.range) == Some(&self.address)
    }

    fn objection(self, cluster: &Cluster, host: &Host) -> Option<String> {
        let Self { range, address, .. } = self;
        let overlaps = |other: &Ipv4Net| overlap(range, *other);
        if range.prefix_len() < 8 || RESERVED.iter().any(overlaps) {
            return Some("no pods can have that range".into());
        }
        if range.contains(&address) || RESERVED.iter().any(|block| block.contains(&address)) {
            return Some("no node can have that address".into());
        }
        if host.subnets.iter().any(|(own, _)| own.addr() == address) {
            return Some("that address is this host's".into());
        }
        let allowed: Vec<_> = ipv4(&cluster.pod_ranges).collect();
        if !allowed.is_empty() && !allowed.iter().any(|wide| wide.contains(&range)) {
            return Some(format!("the cluster's pods are in {allowed:?}"));
        }
        if let Some(services) = ipv4(&cluster.service_ranges).find(overlaps) {
            return Some(format!("the cluster's Services are in {services}"));
        }
        if let Some((subnet, link)) = host.subnets.iter().find(|(subnet, _)| overlaps(subnet)) {
            return Some(format!("this host has {subnet} on {link}"));
        }
        if self.is_incumbent(host) {
            return None;
        }
        // A wider route is no obstacle, nor is one that leads where ours would.
        let mut others = host.routes.iter().filter(|(_, via)| *via != Some(address));
        let (covered, _) = others.find(|(routed, _)| range.contains(routed))?;
        Some(format!("this host has a route to {covered}"))
    }

    fn path(self, ours: Reach, host: &Host) -> Result<Path, Fault> {
        let Self { peer, range, address: via } = self;
        let alike = IpNet::new_assert(via.into(), ours.address.prefix_len().min(32));
        let published = peer.reach.filter(|reach| reach.address.addr() == via);
        if ours.tunnels_to(published.unwrap_or(Reach { address: alike, ..ours })) {
            return Ok(Path { range, via, link: None });
        }
        let shared = host.subnets.iter().filter(|(subnet, _)| subnet.contains(&via));
        match shared.max_by_key(|(subnet, _)| subnet.prefix_len()) {
            Some((_, link)) => Ok(Path { range, via, link: Some(link.clone()) }),
            None => {
                let summary = format!("there is no direct route to the node {}", peer.name);
                Err(Fault::new(Code::NetworkSetupFailed, summary)
                    .evidence(format!("{via} is on none of this host's links"))
                    .fix("run both nodes with --routing auto or --routing vxlan"))
            }
        }
    }
}

/// What the nodes that have been accepted so far have, with their names.
#[derive(Default)]
struct Taken<'a> {
    /// These never overlap.
    ranges: BTreeMap<Ipv4Net, &'a str>,
    addresses: BTreeMap<Ipv4Addr, &'a str>,
}

impl Taken<'_> {
    fn objection(&self, Claim { range, address, .. }: Claim) -> Option<String> {
        if let Some((held, name)) = self.overlap(range).or_else(|| self.overlap(address.into())) {
            return Some(format!("{name} has the pod range {held}"));
        }
        let (covered, name) = self.addresses.range(range.network()..=range.broadcast()).next()?;
        Some(format!("{name} has the address {covered}"))
    }

    fn overlap(&self, range: Ipv4Net) -> Option<(&Ipv4Net, &&str)> {
        let last = self.ranges.range(..=Ipv4Net::from(range.broadcast())).next_back();
        last.filter(|(held, _)| held.broadcast() >= range.network())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each peer is `NAME ADDRESS RANGE`. The node `old` is routed already.
    #[track_caller]
    fn check(routing: &str, peers: &[&str], expected: &[&str]) {
        let net = |text: &str| text.parse::<Ipv4Net>().unwrap();
        let peer = |text: &&str| {
            let words: Vec<_> = text.split(' ').collect();
            Peer {
                name: words[0].into(),
                addresses: vec!["fd00::1".parse().unwrap(), words[1].parse().unwrap()],
                pod_ranges: vec!["fd01::/64".parse().unwrap(), words[2].parse().unwrap()],
                reach: None,
            }
        };
        let cluster = Cluster {
            peers: peers.iter().map(peer).collect(),
            service_ranges: vec![net("10.96.0.0/16").into()],
            ..Cluster::default()
        };
        let host = Host {
            subnets: vec![(net("192.0.2.1/24"), "eth0".into())],
            routes: vec![(net("10.0.0.0/8"), None), (net("172.20.3.0/24"), None)],
            incumbents: [(net("10.244.8.0/23"), "192.0.2.8".parse().unwrap())].into(),
        };
        let reach = format!("{routing} 192.0.2.1/24").parse().unwrap();
        let Plan { paths, faults, .. } = plan(net("10.244.0.0/24"), reach, &cluster, &host);
        let paths = paths.iter().map(|Path { range, link, .. }| {
            format!("{range} by {}", link.as_deref().unwrap_or("tunnel"))
        });
        let faults = faults.iter().filter_map(|fault| fault.evidence.last().cloned());
        assert_eq!(paths.chain(faults).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn the_way_follows_from_the_mode_and_the_link() {
        let peers = ["a 192.0.2.2 10.244.1.0/24", "b 203.0.113.2 10.244.2.0/24"];
        check("auto", &peers, &["10.244.1.0/24 by eth0", "10.244.2.0/24 by tunnel"]);
        check("vxlan", &peers, &["10.244.1.0/24 by tunnel", "10.244.2.0/24 by tunnel"]);
        let off_link = "203.0.113.2 is on none of this host's links";
        check("direct", &peers, &["10.244.1.0/24 by eth0", off_link]);
    }

    #[test]
    fn a_bad_node_takes_nothing_and_blocks_nobody() {
        for (bad, objection) in [
            ("192.0.2.9 0.0.0.0/0", "no pods can have that range"),
            ("192.0.2.9 169.254.169.0/24", "no pods can have that range"),
            ("127.0.0.1 10.244.2.0/24", "no node can have that address"),
            ("10.244.2.9 10.244.2.0/24", "no node can have that address"),
            ("192.0.2.1 10.244.2.0/24", "that address is this host's"),
            ("192.0.2.9 192.0.2.128/25", "this host has 192.0.2.1/24 on eth0"),
            ("192.0.2.9 172.20.0.0/16", "this host has a route to 172.20.3.0/24"),
            ("192.0.2.9 10.96.4.0/24", "the cluster's Services are in 10.96.0.0/16"),
            ("192.0.2.9 10.244.0.128/25", "this node has the pod range 10.244.0.0/24"),
            ("192.0.2.9 10.244.9.0/24", "old has the pod range 10.244.8.0/23"),
            ("192.0.2.9 10.244.4.0/22", "good has the pod range 10.244.5.0/24"),
            ("10.244.8.7 10.244.2.0/24", "old has the pod range 10.244.8.0/23"),
            ("192.0.2.9 203.0.112.0/23", "good has the address 203.0.113.2"),
        ] {
            let bad = format!("bad {bad}");
            let peers = [&bad, "good 203.0.113.2 10.244.5.0/24", "old 192.0.2.8 10.244.8.0/23"];
            check("auto", &peers, &["10.244.8.0/23 by eth0", "10.244.5.0/24 by tunnel", objection]);
        }
    }
}
