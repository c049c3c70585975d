//! One node's pod network: a routed veth for each pod, with no bridge.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::netlink::devconf::Ipv4Devconf;

use crate::firewall::Firewall;
use crate::netlink::{self, Attempt, Links};
use crate::tag::Tag;
use crate::veth::{OuterEnd, Veth};
use crate::worker::Worker;
use crate::{Namespace, addresses, egress, ranges, sweep};

/// The pod network that one namespace routes. Dropping it changes nothing in the kernel.
pub struct Vpc {
    namespace: Namespace,
    tag: Tag,
    range: Ipv4Net,
    mtu: u32,
    worker: Worker,
    /// Kept open to spare each pod a socket. Only jobs on `worker` use it.
    links: Arc<Links>,
}

impl Vpc {
    /// Makes `namespace` the router of `pod_range`, or takes over from an earlier call without
    /// disturbing its pods. `tag` is 8 hex digits that no other network in the namespace uses.
    pub async fn open(namespace: &Namespace, tag: &str, pod_range: Ipv4Net) -> Result<Self, Fault> {
        let (tag, range) = (Tag::parse(tag)?, pod_range.trunc());
        if !(8..=30).contains(&range.prefix_len()) {
            return Err(Fault::new(Code::NetworkSetupFailed, "the pod range has an unusable size")
                .evidence(format!("it is {range}"))
                .fix("give the node a pod range from a /8 to a /30"));
        }
        let worker = Worker::start()?;
        let host = namespace.clone();
        let job = async move {
            let links = netlink::links(&host)?;
            ranges::hold(&links, tag, range).await?;
            Firewall::open(&host, tag)?.install(range, addresses::gateway(range)).await?;
            netlink::set_sysctl(&host, "ip_forward", "1")?;
            Ok((egress::mtu(&links).await?, Arc::new(links)))
        };
        let (mtu, links) = worker.run(job).await?;
        Ok(Self { namespace: namespace.clone(), tag, range, mtu, worker, links })
    }

    /// What keeps `namespace` from forwarding for the tag's pods, where its nftables rules show it.
    pub async fn obstacle(namespace: &Namespace, tag: &str) -> Option<Fault> {
        Firewall::open(namespace, Tag::parse(tag).ok()?).ok()?.obstacle().await
    }

    /// The namespace from which every pod can be dialled.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn pod_range(&self) -> Ipv4Net {
        self.range
    }

    /// The address at which pods reach the node. The node has it while any pod is attached.
    pub fn gateway(&self) -> Ipv4Addr {
        addresses::gateway(self.range)
    }

    /// Gives `pod` a loopback and an `eth0` with `address` and a default route, all usable at once.
    /// Whatever had that address before is cut off, so a failed attempt can be repeated.
    pub async fn attach(&self, pod: &Namespace, address: Ipv4Addr) -> Result<(), Fault> {
        if !addresses::is_for_pods(self.range, address) {
            return Err(Fault::new(Code::NetworkSetupFailed, format!("no pod can have {address}"))
                .evidence(format!("the node's pod range is {}", self.range))
                .fix("delete the pod, so that its replacement gets a new address"));
        }
        let (links, pod) = (self.links.clone(), pod.clone());
        let (name, gateway, mtu) = (self.tag.pod_link(address), self.gateway(), self.mtu);
        let job = async move {
            let (address, outer_end) = (address.into(), OuterEnd::Routed);
            let veth = Veth { name: &name, inner: &pod, address, gateway, mtu, outer_end };
            veth.connect(&links).await
        };
        self.worker.run(job).await
    }

    /// Lets connections that the node makes to 127.0.0.0/8 be translated to the pod at `address`.
    /// The guard still drops whatever the pod itself sends there.
    pub async fn route_loopback(&self, address: Ipv4Addr) -> Result<(), Fault> {
        let (links, name) = (self.links.clone(), self.tag.pod_link(address));
        let job = async move {
            let index = netlink::link_index(&links, &name).await?;
            (links.set_ipv4_devconf_by_index(index, &[(Ipv4Devconf::RouteLocalnet, 1)]).await)
                .to(|| format!("set route_localnet on {name}"))
        };
        self.worker.run(job).await
    }

    /// Cuts off the pod that has `address`, in both directions.
    ///
    /// Only the route goes. Deleting the link would block for some 28 ms, and the kernel removes it
    /// in the background when the caller drops the pod's namespace.
    pub async fn detach(&self, address: Ipv4Addr) -> Result<(), Fault> {
        let (links, name) = (self.links.clone(), self.tag.pod_link(address));
        let job = async move {
            let Some(link) = netlink::find_link(&links, &name).await? else { return Ok(()) };
            let route = netlink::route(address).dev_index(link.ifindex());
            netlink::unless_gone(links.del_route(route).await)
                .to(|| format!("delete the route to {address}"))
        };
        self.worker.run(job).await
    }

    /// Replaces, in one step, what is known of the rest of the cluster. Traffic to `pods` keeps its
    /// source address. Traffic to `services` that nothing has translated is refused.
    pub async fn set_cluster_ranges(
        &self,
        pods: &[Ipv4Net],
        services: &[Ipv4Net],
    ) -> Result<(), Fault> {
        let (host, tag) = (self.namespace.clone(), self.tag);
        let [pods, services] = [pods, services].map(|ranges| Ipv4Net::aggregate(&ranges.to_vec()));
        let job =
            async move { Firewall::open(&host, tag)?.set_cluster_ranges(&pods, &services).await };
        self.worker.run(job).await
    }

    /// Removes the links, routes and table of `tag`. Forwarding stays on: others may rely on it.
    pub async fn remove(namespace: &Namespace, tag: &str) -> Result<(), Fault> {
        sweep::sweep(namespace, Tag::parse(tag)?).await
    }
}

impl fmt::Debug for Vpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vpc")
            .field("tag", &self.tag)
            .field("range", &self.range)
            .finish_non_exhaustive()
    }
}
