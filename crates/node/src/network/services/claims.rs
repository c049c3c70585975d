//! Who gets a frontend that several want. The winner never depends on who came first, so every
//! node, and a restarted one, picks the same.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use berth_network::services::{Changes, Frontend, Route};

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
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Service(Name),
    Pod(PodKey),
    Dns,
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
        let mut owners = owners.filter(|&owner| *owner != Owner::Dns);
        let winner = owners.next()?;
        let loser = owners.rfind(|&owner| owner != winner)?;
        Some(format!(
            "{frontend} leads to {winner}, though {loser} claims it too: \
             give one of them another address or port"
        ))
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
        }
    }
}
