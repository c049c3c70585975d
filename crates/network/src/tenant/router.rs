//! One tenant's namespace on one node, and its link to the host.

use std::net::Ipv4Addr;

use berth_fault::Fault;
use ipnet::Ipv4Net;

use super::{GATEWAY, Refused, border, router_address, tunnel_id};
use crate::fabric::Underlay;
use crate::netlink;
use crate::tag::Tag;
use crate::veth::{OuterEnd, Veth};
use crate::worker::Worker;
use crate::{Namespace, Uplink, Vpc};

/// Dropping it changes nothing in the kernel. All of it ends with its namespace.
#[derive(Clone, Debug)]
pub struct Router {
    namespace: Namespace,
    host: Namespace,
    /// The host's end of its uplink.
    link: String,
    tag: Tag,
    id: u16,
    uplink: Uplink,
    worker: Worker,
}

impl Router {
    /// `namespace` is a new one, or that of an earlier call. `tags` are the node's, and one for
    /// this router alone. A new router has no way out until it is told its [exits](Self::set_exits).
    pub fn new(
        namespace: Namespace,
        host: &Namespace,
        [node_tag, tag]: [&str; 2],
        id: u16,
        uplink: Uplink,
    ) -> Result<Self, Fault> {
        Ok(Self {
            namespace,
            host: host.clone(),
            link: Tag::parse(node_tag)?.router_link(id),
            tag: Tag::parse(tag)?,
            id,
            uplink: uplink.tunnelled(),
            worker: Worker::start()?,
        })
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    /// Makes it the router of this node's share of the tenant's pods.
    pub async fn open(&self, pod_range: Ipv4Net) -> Result<Vpc, Fault> {
        let underlay = Underlay { host: self.host.clone(), tunnel_id: tunnel_id(self.id) };
        Vpc::start(&self.namespace, self.tag, pod_range, Some(self.uplink), Some(underlay)).await
    }

    /// Writes the border, and only then connects the router to the host.
    pub async fn set_exits(&self, exits: &[Ipv4Net]) -> Result<(), Fault> {
        let (table, router) = (border::table(self.tag, self.uplink.address, exits)?, self.clone());
        let job = async move {
            table.write(&router.namespace).await?;
            router.connect().await
        };
        self.worker.run(job).await
    }

    /// Connects the router again if another program has cut it off. Its exits must have been set.
    pub async fn mend(&self) -> Result<(), Fault> {
        let router = self.clone();
        self.worker.run(async move { router.connect().await }).await
    }

    /// What the border has refused in the last minute, as far as it has room to remember.
    pub async fn refusals(&self) -> Result<Vec<Refused>, Fault> {
        let (namespace, tag) = (self.namespace.clone(), self.tag);
        self.worker.run(async move { border::refusals(&namespace, tag).await }).await
    }

    /// Removes the links at once. The kernel would take its time, and keep the tunnel's id.
    pub async fn remove(&self) -> Result<(), Fault> {
        let router = self.clone();
        let job = async move {
            netlink::delete_link(&netlink::links(&router.host)?, &router.link).await?;
            netlink::delete_link(&netlink::links(&router.namespace)?, &router.tag.tunnel()).await
        };
        self.worker.run(job).await
    }

    async fn connect(&self) -> Result<(), Fault> {
        let (outer, address) = (netlink::links(&self.host)?, router_address(self.id));
        if self.is_connected(&outer, address).await? {
            return Ok(());
        }
        let (name, inner, mtu) = (&*self.link, &self.namespace, self.uplink.pod_mtu());
        let (address, outer_end) = (address.into(), OuterEnd::Routed);
        Veth { name, inner, address, gateway: GATEWAY, mtu, outer_end }.connect(&outer).await
    }

    /// Each route is the last thing to be made at its end, and the first to go.
    async fn is_connected(&self, outer: &netlink::Links, address: Ipv4Addr) -> Result<bool, Fault> {
        let Some(link) = netlink::find_link(outer, &self.link).await? else { return Ok(false) };
        let inner = netlink::links(&self.namespace)?;
        let way_in = crate::egress::route_to(outer, address.into()).await?;
        let way_out = crate::egress::route_to(&inner, GATEWAY.into()).await?;
        Ok(way_in.is_some_and(|route| route.oif() == Some(link.ifindex())) && way_out.is_some())
    }
}
