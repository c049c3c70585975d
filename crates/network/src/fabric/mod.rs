//! All that one tag should have in a namespace, and the one step that makes the kernel match.
//!
//! Starting, following the cluster and repairing are the same step: read what there is, add what
//! is missing, and remove what is stale. Only the difference is written.

mod apply;
mod part;
mod plan;
pub(crate) mod tunnel;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use tokio::sync::Mutex;

use self::part::Observed;
pub(crate) use self::part::Part;
use self::plan::{Path, Plan, ipv4};
pub(crate) use self::tunnel::Underlay;
use self::wire::Wire;
use crate::firewall::{Firewall, Ranges};
use crate::netlink::{self, Links};
use crate::repair::Watched;
use crate::tag::Tag;
use crate::{Cluster, Namespace, Uplink};

pub(crate) const LOOPBACK: &str = "lo";

/// Only jobs on its owner's worker use it.
pub(crate) struct Fabric {
    pub namespace: Namespace,
    pub tag: Tag,
    pub range: Ipv4Net,
    pub gateway: Ipv4Addr,
    /// That of every veth and of the tunnel.
    mtu: u32,
    pub links: Links,
    pub firewall: Firewall,
    /// What the owner wants beside its wires.
    pub fixtures: Vec<Part>,
    pub uplink: Option<Uplink>,
    /// Only a tenant's router has one.
    pub underlay: Option<Underlay>,
    pub cluster: Option<Cluster>,
    /// By the name of the near end.
    wires: BTreeMap<String, Wire>,
    /// What has been in place and is still wanted. Only this can be lost.
    held: BTreeSet<Part>,
    /// What was lost and is back, until somebody takes it to report.
    pub restored: Vec<String>,
    faults: Vec<Fault>,
    pub watched: Watched,
    /// It is about to be swept away, and must not be put back.
    pub is_closed: bool,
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
            underlay: None,
            cluster: None,
            wires: BTreeMap::new(),
            held: BTreeSet::new(),
            restored: Vec::new(),
            faults: Vec::new(),
            watched: Watched::default(),
            is_closed: false,
        })
    }

    /// The first step, in which anything that fails is the caller's failure.
    pub async fn settle(mut self) -> Result<Arc<Mutex<Self>>, Fault> {
        match self.converge().await?.into_iter().next() {
            Some(fault) => Err(fault),
            None => Ok(Arc::new(Mutex::new(self))),
        }
    }

    /// Carries on past a part or a node that fails, and returns the faults that are new.
    pub async fn converge(&mut self) -> Result<Vec<Fault>, Fault> {
        if self.is_closed {
            return Ok(Vec::new());
        }
        let seen = self.observe().await?;
        self.forget_the_dead(&seen);
        let mut plan = match (&self.cluster, self.uplink) {
            (Some(cluster), Some(uplink)) => {
                plan::plan(self.range, uplink.reach, cluster, &seen.host)
            }
            _ => Plan::default(),
        };
        let mut faults = std::mem::take(&mut plan.faults);
        let wanted = self.wanted(&plan);
        self.held.retain(|part| wanted.contains(part));
        self.watch(&wanted, &seen);

        let tunnelled = plan.paths.iter().filter(|path| path.link.is_none());
        let senders: BTreeSet<_> = tunnelled.map(|path| path.via).collect();
        let address = self.uplink.map(|uplink| uplink.address);
        let guarded = address.filter(|_| !senders.is_empty());
        // The host's gate guards a router's tunnel.
        if let Some(address) = guarded.filter(|_| self.underlay.is_none()) {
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

    /// A link that is made later adds itself.
    fn watch(&self, wanted: &BTreeSet<Part>, seen: &Observed) {
        let tunnel = self.tag.tunnel();
        let needed: BTreeSet<_> = wanted.iter().map(|part| part.link(&tunnel)).collect();
        let mut names = seen.names.clone();
        names.retain(|_, name| needed.contains(name.as_str()));
        *self.watched.lock() = names;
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
        let mut wanted = BTreeSet::from([Part::Forwarding]);
        // A range of one address has no room for a pod, and so nothing to refuse.
        wanted.extend((self.range.prefix_len() < 32).then_some(Part::Claim(self.range)));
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
}
