//! One node's pod network: a routed veth for each pod, with no bridge.

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use tokio::sync::Mutex;

use crate::fabric::{Fabric, LOOPBACK, Part, Underlay, tunnel};
use crate::netlink::Attempt;
use crate::tag::Tag;
use crate::veth::INNER_NAME;
use crate::worker::Worker;
use crate::{
    Bandwidth, Cluster, Namespace, Routing, Uplink, Watchdog, addresses, bandwidth, egress,
    netlink, ranges, sweep,
};

/// The gateway where plugins own the pod range. Pods reach it by their default route.
const LINK_LOCAL_GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 98, 98);

/// The pod network that one namespace routes. Dropping it changes nothing in the kernel.
pub struct Vpc {
    namespace: Namespace,
    tag: Tag,
    range: Ipv4Net,
    gateway: Ipv4Addr,
    /// A tenant's, whose pods may have addresses outside its range.
    is_router: bool,
    worker: Worker,
    fabric: Arc<Mutex<Fabric>>,
}

impl Vpc {
    /// Makes `namespace` the router of `pod_range`, or takes over from an earlier call without
    /// disturbing its pods. `tag` is 8 hex digits that no other network in the namespace uses.
    pub async fn open(namespace: &Namespace, tag: &str, pod_range: Ipv4Net) -> Result<Self, Fault> {
        Self::start(namespace, Tag::parse(tag)?, pod_range, None, None).await
    }

    /// The same, for a node that has [peers](Cluster::peers).
    pub async fn join(
        namespace: &Namespace,
        tag: &str,
        pod_range: Ipv4Net,
        uplink: Uplink,
    ) -> Result<Self, Fault> {
        Self::start(namespace, Tag::parse(tag)?, pod_range, Some(uplink), None).await
    }

    /// What Services and DNS need on a node whose pods are somebody else's to connect: a range
    /// that holds only the gateway, and no peers.
    pub async fn beside_plugins(
        namespace: &Namespace,
        tag: &str,
        uplink: Uplink,
    ) -> Result<Self, Fault> {
        let (tag, gateway, worker) = (Tag::parse(tag)?, LINK_LOCAL_GATEWAY, Worker::start()?);
        let (host, range) = (namespace.clone(), Ipv4Net::from(gateway));
        let job = async move {
            furnish(Fabric::new(&host, tag, range, gateway, uplink.pod_mtu())?).await
        };
        let fabric = worker.run(job).await?;
        Ok(Self {
            namespace: namespace.clone(),
            tag,
            range,
            gateway,
            is_router: false,
            worker,
            fabric,
        })
    }

    pub(crate) async fn start(
        namespace: &Namespace,
        tag: Tag,
        pod_range: Ipv4Net,
        uplink: Option<Uplink>,
        underlay: Option<Underlay>,
    ) -> Result<Self, Fault> {
        let (range, is_router) = (pod_range.trunc(), underlay.is_some());
        if !(8..=30).contains(&range.prefix_len()) {
            return Err(Fault::new(Code::NetworkSetupFailed, "the pod range has an unusable size")
                .evidence(format!("it is {range}"))
                .fix("give the node a pod range from a /8 to a /30"));
        }
        let worker = Worker::start()?;
        let (host, gateway) = (namespace.clone(), addresses::gateway(range));
        let job = async move {
            let links = netlink::links(&host)?;
            crate::features::check_veth(&links, &tag.tunnel()).await?;
            crate::features::check_nftables(&host).await?;
            if uplink.is_some_and(|uplink| uplink.reach.routing == Routing::Vxlan) {
                tunnel::check_support(&links, &tag.tunnel()).await?;
            }
            ranges::hold(&links, tag, range).await?;
            let mtu = match uplink {
                Some(uplink) => uplink.pod_mtu(),
                None => egress::mtu(&links).await?,
            };
            let mut fabric = Fabric::new(&host, tag, range, gateway, mtu)?;
            (fabric.uplink, fabric.underlay, fabric.firewall.is_router) =
                (uplink, underlay, is_router);
            furnish(fabric).await
        };
        let fabric = worker.run(job).await?;
        Ok(Self { namespace: namespace.clone(), tag, range, gateway, is_router, worker, fabric })
    }

    /// Starts to listen for damage.
    pub async fn watchdog(&self) -> Result<Watchdog, Fault> {
        Watchdog::start(self.fabric.clone(), self.worker.clone()).await
    }

    /// Once this returns, no repair that was under way puts back what is then removed.
    pub async fn close(&self) {
        self.fabric.lock().await.is_closed = true;
    }

    /// The namespace from which every pod can be dialled.
    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn pod_range(&self) -> Ipv4Net {
        self.range
    }

    /// The address at which pods reach the node. The node has it even with no pod.
    pub fn gateway(&self) -> Ipv4Addr {
        self.gateway
    }

    /// Gives `pod` a loopback and an `eth0` with `address` and a default route, all usable at once.
    /// Whatever had that address before is cut off, so a failed attempt can be repeated.
    /// Unless a path pins the namespace, it is held until [`detach`](Self::detach).
    pub async fn attach(&self, pod: &Namespace, address: Ipv4Addr) -> Result<(), Fault> {
        let is_of_subnet = self.is_router && !self.range.contains(&address);
        if !addresses::is_for_pods(self.range, address) && !is_of_subnet {
            return Err(Fault::new(Code::NetworkSetupFailed, format!("no pod can have {address}"))
                .evidence(format!("the node's pod range is {}", self.range))
                .fix("delete the pod, so that its replacement gets a new address"));
        }
        let (fabric, link) = (self.fabric.clone(), self.link(address));
        let pod = pod.clone();
        self.worker.run(async move { fabric.lock().await.attach(link, &pod, address).await }).await
    }

    /// Limits the traffic of a pod that is attached. Can be repeated.
    pub async fn limit(
        &self,
        pod: &Namespace,
        address: Ipv4Addr,
        Bandwidth { ingress, egress }: Bandwidth,
    ) -> Result<(), Fault> {
        let ends = [
            (self.namespace.clone(), self.link(address), ingress),
            (pod.clone(), INNER_NAME.into(), egress),
        ];
        let job = async move {
            for (namespace, link, rate) in ends {
                let Some(rate) = rate else { continue };
                bandwidth::limit(&netlink::links(&namespace)?, &link, rate).await?;
            }
            Ok(())
        };
        self.worker.run(job).await
    }

    /// All that a pod needs of us when plugins give it the rest.
    pub async fn raise_loopback(&self, pod: &Namespace) -> Result<(), Fault> {
        let pod = pod.clone();
        let job = async move {
            let raised = netlink::links(&pod)?.set_link_up_by_index(netlink::LOOPBACK).await;
            raised.to(|| "bring up the pod's loopback")
        };
        self.worker.run(job).await
    }

    /// Takes on the repair of a pod that an earlier daemon attached. Any other is left alone.
    pub async fn adopt(&self, pod: &Namespace, address: Ipv4Addr) -> Result<(), Fault> {
        let (fabric, link) = (self.fabric.clone(), self.link(address));
        let pod = pod.clone();
        self.worker.run(async move { fabric.lock().await.adopt(link, &pod, address).await }).await
    }

    /// Lets connections that the node makes to 127.0.0.0/8 be translated to the pod at `address`.
    /// The guard still drops whatever the pod itself sends there.
    pub async fn route_loopback(&self, address: Ipv4Addr) -> Result<(), Fault> {
        let (fabric, link) = (self.fabric.clone(), self.link(address));
        self.worker.run(async move { fabric.lock().await.route_loopback(&link).await }).await
    }

    /// Cuts off the pod that has `address`, in both directions.
    ///
    /// Only the route goes. Deleting the link would block for some 28 ms, and the kernel removes it
    /// in the background when the caller drops the pod's namespace.
    pub async fn detach(&self, address: Ipv4Addr) -> Result<(), Fault> {
        let (fabric, link) = (self.fabric.clone(), self.link(address));
        self.worker.run(async move { fabric.lock().await.detach(&link, address).await }).await
    }

    /// Replaces what is known of the rest of the cluster, and writes only what has changed. A peer
    /// that cannot be routed holds up no other: its fault is returned, once.
    pub async fn set_cluster(&self, cluster: Cluster) -> Result<Vec<Fault>, Fault> {
        let fabric = self.fabric.clone();
        let job = async move {
            let mut fabric = fabric.lock().await;
            fabric.cluster = Some(cluster);
            fabric.converge().await
        };
        self.worker.run(job).await
    }

    /// Removes the links, routes and tables of `tag`. Forwarding stays on: others may rely on it.
    pub async fn remove(namespace: &Namespace, tag: &str) -> Result<(), Fault> {
        sweep::sweep(namespace, Tag::parse(tag)?).await
    }

    fn link(&self, pod: Ipv4Addr) -> String {
        if self.is_router && !self.range.contains(&pod) {
            self.tag.subnet_link(pod)
        } else {
            self.tag.pod_link(pod)
        }
    }
}

/// Gives the host the gateway's address and the table.
async fn furnish(mut fabric: Fabric) -> Result<Arc<Mutex<Fabric>>, Fault> {
    let (range, address) = (fabric.range, fabric.gateway);
    fabric.fixtures =
        vec![Part::Up(LOOPBACK.into()), Part::Address { link: LOOPBACK.into(), address }];
    // So that pods find the tenant's own node ports at the node's address, and nothing else.
    let node = fabric.uplink.filter(|_| fabric.underlay.is_some());
    fabric
        .fixtures
        .extend(node.map(|node| Part::Address { link: LOOPBACK.into(), address: node.address }));
    fabric.firewall.install(range, address).await?;
    fabric.settle().await
}

impl fmt::Debug for Vpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vpc")
            .field("tag", &self.tag)
            .field("range", &self.range)
            .finish_non_exhaustive()
    }
}
