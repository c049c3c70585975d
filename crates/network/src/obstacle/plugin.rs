//! The packets that the pods of a third-party network depend on.

use std::net::Ipv4Addr;

use berth_fault::Fault;
use ipnet::Ipv4Net;

use super::packet::{End, Hook, Packet, SOME_PORT, State};
use crate::{Namespace, egress, netlink};

/// Where a plugin's pods meet the host.
pub struct PluginLinks {
    /// The bridge's name, or how the name of each pod's link starts.
    pub prefix: String,
    pub range: Ipv4Net,
    /// The API server's, if it runs on this host.
    pub api_port: Option<u16>,
}

pub(super) async fn typical(
    namespace: &Namespace,
    pods: PluginLinks,
) -> Result<Vec<Packet>, Fault> {
    let PluginLinks { prefix, range, api_port } = pods;
    let links = netlink::links(namespace)?;
    let index = netlink::find_link(&links, &prefix).await?.map_or(u32::MAX, |link| link.ifindex());
    // The last address, because rules for single pods are likelier to name the first.
    let address = range.hosts().next_back().unwrap_or(range.network());
    let inside = End { link: prefix.clone(), index, address };

    let route = egress::route_to(&links, egress::ELSEWHERE.into()).await?;
    let outside = End::behind(&links, route.as_ref(), egress::ELSEWHERE).await;

    // The name comes from a file, and goes into a command.
    let plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    let name = if prefix.chars().all(plain) { &prefix } else { "LINK" };
    let mut packets = super::packet::egress_packets(name, false, &inside, &outside);
    let (purpose, to) = ("what pods send to each other", inside);
    packets.push(Packet { purpose, to, port: SOME_PORT, ..packets[0].clone() });
    if let Some(port) = api_port {
        let own = route.and_then(|route| netlink::ipv4(route.prefsrc()));
        let to = End::host(own.unwrap_or(Ipv4Addr::LOCALHOST));
        let (purpose, hook) = ("what pods send to the API server", Hook::Input);
        packets.push(Packet {
            purpose,
            hook,
            state: State::Translated,
            to,
            port,
            ..packets[0].clone()
        });
    }
    Ok(packets)
}
