//! Ends the UDP flows that lead where a frontend no longer does.
//!
//! Conntrack translates a flow as it did its first packet, and each packet renews it. A client that
//! keeps its port would go on sending to a dead endpoint, or past a new Service, for ever.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use berth_fault::Fault;
use nlink::netlink::netfilter::{ConntrackEntry, ConntrackFilter, IpProtocol};
use nlink::netlink::types::AddressFamily;
use nlink::netlink::{Connection, Netfilter};

use super::{Frontend, Protocol, Route, Routes};
use crate::Namespace;
use crate::netlink::{self, Attempt};

/// Whether a flow that was right under `old` can be wrong under `new`.
pub(super) fn may_strand(old: Option<&Route>, new: Option<&Route>) -> bool {
    let (Some(old), Some(new)) = (old, new) else { return old.is_some() || new.is_some() };
    let kept: BTreeSet<_> = new.keepers().collect();
    old.endpoints.is_empty() != new.endpoints.is_empty()
        || old.keepers().any(|endpoint| !kept.contains(&endpoint))
}

/// Looks only at the flows to `suspects`, and leaves those that `routes` still allows.
pub(super) async fn sweep(
    namespace: &Namespace,
    suspects: &BTreeSet<Frontend>,
    routes: &Routes,
) -> Result<(), Fault> {
    let links = netlink::links(namespace)?;
    let sweep = async {
        let addresses = netlink::dump(|| links.get_addresses()).await?;
        let node: BTreeSet<IpAddr> = (addresses.iter())
            .filter_map(|address| address.primary_address().copied())
            .filter(|address| !address.is_loopback())
            .collect();
        let conntrack = Connection::<Netfilter>::new_in(namespace.as_fd())?;
        let udp = ConntrackFilter::new().family(AddressFamily::Inet).proto(IpProtocol::Udp);
        for entry in netlink::dump(|| conntrack.get_conntrack_matching(&udp)).await? {
            if Flow::of(&entry).is_some_and(|flow| flow.is_stale(&node, suspects, routes)) {
                netlink::unless_gone(conntrack.del_conntrack_entry(&entry).await)?;
            }
        }
        nlink::Result::Ok(())
    };
    sweep.await.to(|| "delete stale UDP flows from conntrack")
}

struct Flow {
    dialled: SocketAddr,
    reached: SocketAddr,
}

impl Flow {
    fn of(entry: &ConntrackEntry) -> Option<Self> {
        Some(Self {
            dialled: (entry.orig.dst_ip?, entry.orig.dst_port?).into(),
            reached: (entry.reply.src_ip?, entry.reply.src_port?).into(),
        })
    }

    fn is_stale(
        &self,
        node: &BTreeSet<IpAddr>,
        suspects: &BTreeSet<Frontend>,
        routes: &Routes,
    ) -> bool {
        let (address, port) = (self.dialled.ip(), self.dialled.port());
        let at = |address| Frontend { address, protocol: Protocol::Udp, port };
        let frontends = [Some(at(Some(address))), node.contains(&address).then(|| at(None))];
        if !frontends.iter().flatten().any(|frontend| suspects.contains(frontend)) {
            return false;
        }
        // As in the rules: the first that has an endpoint.
        let routes = frontends.iter().flatten().filter_map(|frontend| routes.get(frontend));
        match routes.min_by_key(|route| route.endpoints.is_empty()) {
            Some(route) => !route.keepers().any(|endpoint| endpoint == self.reached),
            None => self.reached != self.dialled,
        }
    }
}
