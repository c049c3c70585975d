//! The packets that a tag's network depends on, judging by what it has in the kernel.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use berth_fault::Fault;
use nlink::netlink::messages::RouteMessage;
use nlink::netlink::types::route::RouteType;

use crate::fabric::tunnel;
use crate::netlink::{self, Links, ipv4};
use crate::tag::Tag;
use crate::{Namespace, egress, ranges};

pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;

/// Stands for any port that no rule is likely to name.
pub(super) const SOME_PORT: u16 = 47_113;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hook {
    Input = 1,
    Forward = 2,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    New,
    /// New, and translated on its way to a Service's pod.
    Translated,
    Established,
    Untracked,
}

#[derive(Clone)]
pub(super) struct End {
    pub link: String,
    pub index: u32,
    pub address: Ipv4Addr,
}

impl End {
    /// `address`, behind the link that `route` leaves by.
    pub async fn behind(links: &Links, route: Option<&RouteMessage>, address: Ipv4Addr) -> Self {
        let index = route.and_then(RouteMessage::oif).unwrap_or(0);
        let link = links.get_link_by_index(index).await.ok().flatten();
        Self { link: link.map(|link| link.name_or("").into()).unwrap_or_default(), index, address }
    }

    /// One of the host's own addresses.
    pub fn host(address: Ipv4Addr) -> Self {
        Self { link: String::new(), index: 0, address }
    }
}

#[derive(Clone)]
pub(super) struct Packet {
    /// Completes the sentence "this host's firewall drops ...".
    pub purpose: &'static str,
    pub hook: Hook,
    pub state: State,
    pub from: End,
    pub to: End,
    pub protocol: u8,
    pub port: u16,
    pub pass: Pass,
}

/// How each firewall is told to match a packet and all like it.
#[derive(Clone)]
pub(super) struct Pass {
    pub iptables: String,
    pub nftables: String,
    pub firewalld: Option<String>,
}

impl Pass {
    fn new(iptables: impl Into<String>, nftables: impl Into<String>) -> Self {
        Self { iptables: iptables.into(), nftables: nftables.into(), firewalld: None }
    }
}

/// A link's name as the kernel compares it.
pub(super) fn padded(link: &str) -> Vec<u8> {
    link.bytes().chain(std::iter::repeat(0)).take(libc::IFNAMSIZ).collect()
}

pub(super) async fn typical(namespace: &Namespace, tag: Tag) -> Result<Vec<Packet>, Fault> {
    let links = netlink::links(namespace)?;
    let first_pod = |route: &RouteMessage| {
        ipv4(route.destination()).map(|range| Ipv4Addr::from_bits(range.to_bits() | 2))
    };
    let mut routes = netlink::host_routes(&links).await?;
    routes.retain(|route| netlink::is_ours(route) && route.priority() == Some(tag.metric()));
    let claim = routes.iter().find(|route| route.route_type() == RouteType::Unreachable);
    let address = claim.and_then(first_pod).unwrap_or(Ipv4Addr::UNSPECIFIED);
    let is_cluster = netlink::find_link(&links, &tag.uplink()).await?.is_some();
    let link = if is_cluster { tag.uplink() } else { tag.pod_link(address) };
    let inside = End { link, index: u32::MAX, address };
    let default = egress::route_to(&links, egress::ELSEWHERE.into()).await?;
    let outside = End::behind(&links, default.as_ref(), egress::ELSEWHERE).await;

    let mut packets = egress_packets(&tag.link_prefix(), is_cluster, &inside, &outside);
    let (sample, ours) = (packets[0].clone(), tag.link_prefix());
    if !is_cluster {
        let gateway = Ipv4Addr::from_bits(address.to_bits() ^ 3);
        let purpose = "what pods send to each other";
        packets.push(Packet { purpose, to: inside.clone(), port: SOME_PORT, ..sample.clone() });
        let purpose = "what pods send to their node, such as DNS queries";
        let (hook, to, protocol, port) = (Hook::Input, End::host(gateway), UDP, SOME_PORT);
        packets.push(Packet { purpose, hook, to, protocol, port, ..sample.clone() });
    }
    // One of the other nodes for each link that leads to some.
    routes.retain(RouteMessage::has_gateway);
    routes.sort_by_key(RouteMessage::oif);
    routes.dedup_by_key(|route| route.oif());
    for route in &routes {
        let Some((pod, node)) = first_pod(route).zip(ipv4(route.gateway())) else { continue };
        let remote = End::behind(&links, Some(route), pod).await;
        let (from, to) = (remote.clone(), inside.clone());
        let pass = Pass::new(format!("-o {ours}+"), format!("oifname \"{ours}*\""));
        let purpose = "what other nodes' pods send to this one's";
        packets.push(Packet { purpose, from, to, pass, port: SOME_PORT, ..sample.clone() });

        let (from, to, state) = (outside.clone(), remote.clone(), State::Translated);
        let pass = Pass::new("-m conntrack --ctstate DNAT", "ct status dnat");
        let purpose = "what a node port passes on to another node";
        packets.push(Packet { purpose, state, from, to, pass, port: SOME_PORT, ..sample.clone() });

        if remote.link == tag.tunnel() {
            let way = egress::route_to(&links, node.into()).await?;
            let own = way.as_ref().and_then(|way| ipv4(way.prefsrc())).unwrap_or(address);
            let from = End::behind(&links, way.as_ref(), node).await;
            packets.push(tunnel_packet(from, End::host(own)));
        }
    }
    Ok(packets)
}

/// The tags that have pods on this host. One that only holds a range for Services has none.
pub(super) async fn tags(namespace: &Namespace) -> Result<Vec<Tag>, Fault> {
    let links = netlink::links(namespace)?;
    let routes = netlink::host_routes(&links).await?;
    let ours = routes.iter().filter(|route| netlink::is_ours(route));
    let metrics: BTreeSet<u32> = ours.filter_map(RouteMessage::priority).collect();
    let mut tags = Vec::new();
    for metric in metrics {
        let tag = Tag::parse(&format!("{metric:08x}"))?;
        let has_gateway = !ranges::own_addresses(&links, tag).await?.is_empty();
        if has_gateway || netlink::find_link(&links, &tag.uplink()).await?.is_some() {
            tags.push(tag);
        }
    }
    Ok(tags)
}

/// A connection to the outside, and its answer. The names of the pods' links start with `ours`.
pub(super) fn egress_packets(
    ours: &str,
    is_cluster: bool,
    inside: &End,
    outside: &End,
) -> Vec<Packet> {
    let request = Packet {
        purpose: match is_cluster {
            true => "what the cluster sends to the outside",
            false => "what pods send to the outside",
        },
        hook: Hook::Forward,
        state: State::New,
        from: inside.clone(),
        to: outside.clone(),
        protocol: TCP,
        port: 443,
        pass: Pass {
            firewalld: Some(format!("--zone=trusted --add-interface={ours}+")),
            ..Pass::new(format!("-i {ours}+"), format!("iifname \"{ours}*\""))
        },
    };
    let pass = Pass::new(
        format!("-o {ours}+ -m conntrack --ctstate RELATED,ESTABLISHED"),
        format!("oifname \"{ours}*\" ct state established,related"),
    );
    let (from, to, state, port) = (outside.clone(), inside.clone(), State::Established, SOME_PORT);
    let purpose = "answers from the outside";
    vec![request.clone(), Packet { purpose, state, from, to, port, pass, ..request }]
}

fn tunnel_packet(from: End, to: End) -> Packet {
    let port = tunnel::PORT;
    Packet {
        purpose: "the VXLAN packets of other nodes",
        hook: Hook::Input,
        state: State::Untracked,
        from,
        to,
        protocol: UDP,
        port,
        pass: Pass {
            firewalld: Some(format!("--add-port={port}/udp")),
            ..Pass::new(format!("-p udp --dport {port}"), format!("udp dport {port}"))
        },
    }
}
