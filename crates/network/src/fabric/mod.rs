//! All that one tag should have in a namespace, and the one step that makes the kernel match.
//!
//! Starting, following the cluster and repairing are the same step: read what there is, add what
//! is missing, and remove what is stale. Only the difference is written.

mod apply;
mod part;
mod plan;
pub(crate) mod tunnel;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::netlink::devconf::Ipv4Devconf;

use self::part::Observed;
pub(crate) use self::part::Part;
use self::plan::{Path, Plan, ipv4};
use crate::firewall::{Firewall, Ranges};
use crate::netlink::{self, Attempt, Links};
use crate::tag::Tag;
use crate::veth::{OuterEnd, Veth};
use crate::{Cluster, Namespace, Uplink};

pub(crate) const LOOPBACK: &str = "lo";

/// The far end of a routed veth.
pub(crate) struct Wire {
    pub inner: Namespace,
    pub address: Ipv4Addr,
}

/// Only jobs on its owner's worker use it.
pub(crate) struct Fabric {
    namespace: Namespace,
    tag: Tag,
    range: Ipv4Net,
    gateway: Ipv4Addr,
    /// That of every veth and of the tunnel.
    mtu: u32,
    pub links: Links,
    pub firewall: Firewall,
    /// What the owner wants beside its wires.
    pub fixtures: Vec<Part>,
    pub uplink: Option<Uplink>,
    pub cluster: Option<Cluster>,
    /// By the name of the near end.
    wires: BTreeMap<String, Wire>,
    /// The wires that have `route_localnet`.
    loopback_wires: BTreeSet<String>,
    /// What has been in place and is still wanted. Only this can be lost.
    held: BTreeSet<Part>,
    /// What was lost and is back, until somebody takes it to report.
    pub restored: Vec<String>,
    faults: Vec<Fault>,
}

impl Fabric {
    pub fn new(
        namespace: &Namespace,
        tag: Tag,
        range: Ipv4Net,
        gateway: Ipv4Addr,
        mtu: u32,
    ) -> Result<Self, Fault> {
        Ok(Self {
            namespace: namespace.clone(),
            tag,
            range,
            gateway,
            mtu,
            links: netlink::links(namespace)?,
            firewall: Firewall::open(namespace, tag)?,
            fixtures: Vec::new(),
            uplink: None,
            cluster: None,
            wires: BTreeMap::new(),
            loopback_wires: BTreeSet::new(),
            held: BTreeSet::new(),
            restored: Vec::new(),
            faults: Vec::new(),
        })
    }

    pub async fn attach(&mut self, link: String, wire: Wire) -> Result<(), Fault> {
        self.forget(&link);
        self.connect(&link, &wire).await?;
        self.held.extend(self.wire_parts(&link, wire.address));
        self.wires.insert(link, wire);
        Ok(())
    }

    /// Takes over a wire that something else made, if its link is there.
    pub async fn adopt(&mut self, link: String, wire: Wire) -> Result<(), Fault> {
        if netlink::find_link(&self.links, &link).await?.is_some() {
            self.wires.insert(link, wire);
        }
        Ok(())
    }

    pub async fn detach(&mut self, link: &str, address: Ipv4Addr) -> Result<(), Fault> {
        self.forget(link);
        let Some(link) = netlink::find_link(&self.links, link).await? else { return Ok(()) };
        let route = netlink::route(address).dev_index(link.ifindex());
        netlink::unless_gone(self.links.del_route(route).await)
            .to(|| format!("delete the route to {address}"))
    }

    pub async fn route_loopback(&mut self, link: String) -> Result<(), Fault> {
        self.set_route_localnet(&link).await?;
        self.loopback_wires.insert(link);
        Ok(())
    }

    async fn set_route_localnet(&self, link: &str) -> Result<(), Fault> {
        let index = netlink::link_index(&self.links, link).await?;
        (self.links.set_ipv4_devconf_by_index(index, &[(Ipv4Devconf::RouteLocalnet, 1)]).await)
            .to(|| format!("set route_localnet on {link}"))
    }

    fn forget(&mut self, link: &str) {
        self.loopback_wires.remove(link);
        if let Some(wire) = self.wires.remove(link) {
            for part in self.wire_parts(link, wire.address) {
                self.held.remove(&part);
            }
        }
    }

    async fn connect(&self, name: &str, Wire { inner, address }: &Wire) -> Result<u32, Fault> {
        let (address, outer_end) = ((*address).into(), OuterEnd::Routed);
        let veth = Veth { name, inner, address, gateway: self.gateway, mtu: self.mtu, outer_end };
        veth.connect(&self.links).await?;
        if self.loopback_wires.contains(name) {
            self.set_route_localnet(name).await?;
        }
        netlink::link_index(&self.links, name).await
    }

    /// Carries on past a part or a node that fails, and returns the faults that are new.
    pub async fn converge(&mut self) -> Result<Vec<Fault>, Fault> {
        let seen = self.observe().await?;
        let mut plan = match (&self.cluster, self.uplink) {
            (Some(cluster), Some(uplink)) => {
                plan::plan(self.range, uplink.reach, cluster, &seen.host)
            }
            _ => Plan::default(),
        };
        let mut faults = std::mem::take(&mut plan.faults);
        let wanted = self.wanted(&plan);
        self.held.retain(|part| wanted.contains(part));

        let tunnelled = plan.paths.iter().filter(|path| path.link.is_none());
        let senders: BTreeSet<_> = tunnelled.map(|path| path.via).collect();
        let address = self.uplink.map(|uplink| uplink.address);
        let guarded = address.filter(|_| !senders.is_empty());
        if let Some(address) = guarded {
            self.firewall.guard_tunnel(address, &senders).await?;
        }
        let absent = self.add_missing(&wanted, &seen, &mut faults).await;
        if let Some(cluster) = &self.cluster {
            let routed = plan.paths.iter().filter(|path| !absent.contains(&self.route(path)));
            let cluster_wide = ipv4(&cluster.pod_ranges).chain(ipv4(&cluster.service_ranges));
            let ranges = Ranges {
                routed: routed.map(|path| path.range).collect(),
                refused: Ipv4Net::aggregate(&cluster_wide.chain(plan.pod_ranges).collect()),
            };
            self.firewall.set_ranges(&ranges).await?;
        }
        for part in seen.parts.difference(&wanted) {
            // A tunnel of the wrong shape has just been replaced.
            if !(matches!(part, Part::Tunnel { .. }) && guarded.is_some()) {
                faults.extend(self.discard(part).await.err());
            }
        }
        if self.cluster.is_some() && guarded.is_none() {
            self.firewall.unguard_tunnel().await?;
        }
        let known = std::mem::replace(&mut self.faults, faults.clone());
        faults.retain(|fault| !known.contains(fault));
        Ok(faults)
    }

    /// Returns what is still missing.
    async fn add_missing(
        &mut self,
        wanted: &BTreeSet<Part>,
        seen: &Observed,
        faults: &mut Vec<Fault>,
    ) -> BTreeSet<Part> {
        let mut absent = BTreeSet::new();
        // A link that is made again has none of what was seen on it, and one report covers it all.
        let (mut remade, mut broken) = (BTreeSet::new(), BTreeSet::new());
        let tunnel = self.tag.tunnel();
        for part in wanted {
            let link = part.link(&tunnel);
            let is_remade = remade.contains(link);
            if is_remade || !seen.parts.contains(part) {
                // The host's own link is left to whoever took it down.
                let up = Part::Up(link.into());
                let is_down =
                    !link.is_empty() && !wanted.contains(&up) && !seen.parts.contains(&up);
                if is_down || broken.contains(link) {
                    absent.insert(part.clone());
                    continue;
                }
                let is_link = matches!(part, Part::Veth(_) | Part::Tunnel { .. });
                if let Err(fault) = self.add(part).await {
                    broken.extend((is_link || *part == up).then_some(link));
                    absent.insert(part.clone());
                    faults.push(fault);
                    continue;
                }
                remade.extend(is_link.then_some(link));
                if self.held.contains(part) && !is_remade {
                    self.restored.push(part.to_string());
                }
            }
            self.held.insert(part.clone());
        }
        absent
    }

    fn wanted(&self, plan: &Plan) -> BTreeSet<Part> {
        let mut wanted = BTreeSet::from([Part::Forwarding, Part::Claim(self.range)]);
        wanted.extend(self.fixtures.iter().cloned());
        for (link, wire) in &self.wires {
            wanted.extend(self.wire_parts(link, wire.address));
        }
        // The host needs some route to a Service before it will send what is then translated.
        for range in self.cluster.iter().flat_map(|cluster| ipv4(&cluster.service_ranges)) {
            let metric = self.tag.metric();
            wanted.insert(Part::Route { range, link: LOOPBACK.into(), via: None, metric });
        }
        let link = || self.tag.tunnel();
        for path in &plan.paths {
            wanted.insert(self.route(path));
            if let (None, Some(uplink)) = (&path.link, self.uplink) {
                wanted.extend([
                    Part::Tunnel { link: link(), mac: tunnel::mac(uplink.address), mtu: self.mtu },
                    Part::Up(link()),
                    Part::Address { link: link(), address: self.gateway },
                    Part::Neighbor { link: link(), address: path.via },
                    Part::Destination(path.via),
                ]);
            }
        }
        wanted
    }

    fn route(&self, path: &Path) -> Part {
        let link = path.link.clone().unwrap_or_else(|| self.tag.tunnel());
        Part::Route { range: path.range, link, via: Some(path.via), metric: self.tag.metric() }
    }

    fn wire_parts(&self, link: &str, address: Ipv4Addr) -> [Part; 5] {
        [
            Part::Veth(link.into()),
            Part::Up(link.into()),
            Part::Address { link: link.into(), address: self.gateway },
            Part::Neighbor { link: link.into(), address },
            Part::Route { range: address.into(), link: link.into(), via: None, metric: 0 },
        ]
    }
}
