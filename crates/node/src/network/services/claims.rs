//! Who gets a frontend that several want. The winner never depends on who came first, so every
//! node, and a restarted one, picks the same.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use berth_network::services::{Changes, Frontend, Protocol, Route};

use super::ports::Port;
use crate::key::PodKey;
use crate::view::Name;

/// Strongest first. What a user can choose freely never displaces what the cluster allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    ClusterIp,
    /// This node's DNS server, which gives way to a cluster's own.
    Dns,
    /// A cluster IP with no endpoint.
    IdleClusterIp,
    NodePort,
    HostPort,
    LoadBalancer,
    ExternalIp,
    /// A port that leads to another tenant's router.
    Lent,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Service(Name),
    Pod(PodKey),
    Dns,
    /// In `system`, all the other tenants. In any other, its way to its API server.
    Tenancy,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub frontend: Frontend,
    pub rank: Rank,
    pub route: Route,
}

#[derive(Default)]
pub struct Claims {
    owners: BTreeMap<Owner, Vec<(Frontend, Rank)>>,
    contenders: BTreeMap<Frontend, BTreeMap<(Rank, Owner), Route>>,
    changed: BTreeSet<Frontend>,
}

impl Claims {
    /// Replaces the owner's claims, and describes the conflicts that are new.
    pub fn set(&mut self, owner: &Owner, claims: Vec<Claim>) -> Vec<String> {
        let old = self.owners.remove(owner).unwrap_or_default();
        for &(frontend, rank) in &old {
            self.changed.insert(frontend);
            let contenders = self.contenders.entry(frontend).or_default();
            contenders.remove(&(rank, owner.clone()));
            if contenders.is_empty() {
                self.contenders.remove(&frontend);
            }
        }
        let mut conflicts = Vec::new();
        for Claim { frontend, rank, route } in claims {
            self.changed.insert(frontend);
            self.owners.entry(owner.clone()).or_default().push((frontend, rank));
            self.contenders.entry(frontend).or_default().insert((rank, owner.clone()), route);
            if old.iter().all(|&(held, _)| held != frontend) {
                conflicts.extend(self.conflict(frontend));
            }
        }
        conflicts
    }

    fn conflict(&self, frontend: Frontend) -> Option<String> {
        let owners = self.contenders.get(&frontend)?.keys().map(|(_, owner)| owner);
        let mut owners = owners.filter(|&owner| !matches!(owner, Owner::Dns | Owner::Tenancy));
        let winner = owners.next()?;
        let loser = owners.rfind(|&owner| owner != winner)?;
        Some(format!(
            "{frontend} leads to {winner}, though {loser} claims it too: \
             give one of them another address or port"
        ))
    }

    /// The ports that are claimed at every address of the node or at `node`, each with an owner.
    pub fn node_ports(&self, node: IpAddr) -> impl Iterator<Item = (Port, &Owner)> {
        let at = |address| {
            let [first, last] = [(Protocol::Tcp, 0), (Protocol::Sctp, u16::MAX)];
            let frontend = |(protocol, port)| Frontend { address, protocol, port };
            self.contenders.range(frontend(first)..=frontend(last))
        };
        at(None).chain(at(Some(node))).filter_map(|(frontend, contenders)| {
            let (_, owner) = contenders.keys().find(|(_, owner)| *owner != Owner::Tenancy)?;
            Some(((frontend.protocol, frontend.port), owner))
        })
    }

    /// Counts every frontend as changed, for a proxy that knows none.
    pub fn touch_all(&mut self) {
        self.changed.extend(self.contenders.keys());
    }

    /// The winning route of each frontend that has changed since the last call.
    pub fn take_changes(&mut self) -> Changes {
        let changed = std::mem::take(&mut self.changed);
        let winner = |frontend| self.contenders.get(&frontend)?.values().next().cloned();
        changed.into_iter().map(|frontend| (frontend, winner(frontend))).collect()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(name) => write!(f, "the Service {name}"),
            Self::Pod(pod) => write!(f, "the pod {}/{}", pod.namespace, pod.name),
            Self::Dns => f.write_str("the node's DNS server"),
            Self::Tenancy => f.write_str("the node"),
        }
    }
}
