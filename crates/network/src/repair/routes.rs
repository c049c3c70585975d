//! Hears of changes to links, addresses, neighbours, routes and forwarding.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_fault::Fault;
use nlink::netlink::messages::{AddressMessage, NeighborMessage, RouteMessage};
use nlink::netlink::{FromNetlink, MessageIter, NetlinkSocket, NlMsgHdr, NlMsgType, Protocol};
use tokio::sync::watch;

use super::Signs;
use crate::fabric::Fabric;
use crate::netlink::{self, Attempt};
use crate::tag::Tag;

const GROUPS: [u32; 5] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_NETCONF,
];

/// The links that a fabric depends on, by index. A pod's joins when it is complete and leaves
/// before it is undone, so pods that come and go wake nobody.
#[derive(Clone, Default)]
pub(crate) struct Watched(Arc<Mutex<BTreeMap<u32, String>>>);

impl Watched {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct RouteListener {
    socket: NetlinkSocket,
    tag: Tag,
    gateway: std::net::Ipv4Addr,
    watched: Watched,
    /// The netlink port from which the fabric makes its own changes.
    own_port: u32,
}

impl RouteListener {
    pub fn open(fabric: &Fabric) -> Result<Self, Fault> {
        let what = || "listen for changes to links and routes";
        let socket =
            NetlinkSocket::new_in_namespace(Protocol::Route, fabric.namespace.as_fd()).to(what)?;
        GROUPS.into_iter().try_for_each(|group| socket.add_membership(group)).to(what)?;
        let (watched, own_port) = (fabric.watched.clone(), fabric.links.socket().pid());
        Ok(Self { socket, tag: fabric.tag, gateway: fabric.gateway, watched, own_port })
    }

    pub async fn listen(&self, signs: &watch::Sender<Signs>) {
        loop {
            let datagram = match self.socket.recv_msg().await {
                Ok(datagram) => datagram,
                Err(error) if error.is_no_buffer_space() => {
                    signs.send_modify(|signs| signs.due = true);
                    continue;
                }
                Err(error) => return tracing::error!("cannot listen to routes: {error}"),
            };
            for (header, body) in MessageIter::new(&datagram).flatten() {
                if header.nlmsg_pid != self.own_port && self.matters(header, body) == Some(true) {
                    // A new address is a reason to look, but it takes nothing away.
                    let sender = Some(header.nlmsg_pid)
                        .filter(|_| header.nlmsg_type != NlMsgType::RTM_NEWADDR);
                    let culprit = sender.and_then(program);
                    signs.send_modify(|signs| {
                        signs.due = true;
                        signs.culprits.extend(culprit);
                    });
                }
            }
        }
    }

    fn matters(&self, header: &NlMsgHdr, body: &[u8]) -> Option<bool> {
        let word = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
        let is_watched = |index| self.watched.lock().contains_key(&index);
        let is_ours =
            |index| self.watched.lock().get(&index).is_some_and(|name| self.tag.owns_link(name));
        Some(match header.nlmsg_type {
            NlMsgType::RTM_DELLINK | NlMsgType::RTM_DELADDR => is_watched(word(4)?),
            NlMsgType::RTM_NEWLINK => {
                // A link that is new has every flag marked as changed.
                let (index, flags, changed) = (word(4)?, word(8)?, word(12)?);
                let up = libc::IFF_UP.cast_unsigned();
                let is_awaited = flags & up == 0 || !is_ours(index);
                changed & up != 0 && changed != u32::MAX && is_watched(index) && is_awaited
            }
            // It may be the uplink's, which has come back.
            NlMsgType::RTM_NEWADDR => {
                netlink::ipv4(AddressMessage::from_bytes(body).ok()?.local())? != self.gateway
            }
            NlMsgType::RTM_DELNEIGH => is_ours(word(4)?),
            NlMsgType::RTM_NEWNEIGH if header.nlmsg_pid != 0 => {
                is_ours(NeighborMessage::from_bytes(body).ok()?.ifindex())
            }
            NlMsgType::RTM_DELROUTE => {
                let route = RouteMessage::from_bytes(body).ok()?;
                netlink::is_ours(&route)
                    && (route.priority() == Some(self.tag.metric()) || is_ours(route.oif()?))
            }
            // A route that is replaced goes without a notice of its own.
            NlMsgType::RTM_NEWROUTE => i32::from(header.nlmsg_flags) & libc::NLM_F_REPLACE != 0,
            // Its first attribute is the link's index, or -1 for the whole namespace.
            libc::RTM_NEWNETCONF => word(8)? == u32::MAX,
            _ => false,
        })
    }
}

/// A program's first netlink socket has its pid for a port. One that has exited has no name.
fn program(port: u32) -> Option<String> {
    let name = std::fs::read_to_string(format!("/proc/{port}/comm")).ok();
    name.filter(|_| port != std::process::id()).map(|name| name.trim_end().into())
}
