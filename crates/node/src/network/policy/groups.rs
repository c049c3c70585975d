//! The sets of pods that rules refer to, kept true one address at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_network::policy::{Group, Member};

use super::directory::{Directory, Endpoint};
use super::spec::{Pods, PortName};

/// What makes a pod a member.
pub enum Query {
    Pods(Pods),
    Port(PortName),
}

#[derive(Default)]
pub struct Groups {
    /// By the query's text, so that equal peers share one.
    held: BTreeMap<String, Held>,
    made: u64,
}

struct Held {
    group: Group,
    query: Query,
    members: Arc<BTreeSet<Member>>,
    is_used: bool,
}

impl Groups {
    pub fn of(&mut self, query: Query, directory: &Directory) -> Group {
        let (key, group) = match &query {
            Query::Pods(pods) => (pods.to_string(), Group::Addresses(self.made)),
            Query::Port(name) => (format!("{name:?}"), Group::Sockets(self.made)),
        };
        let held = self.held.entry(key).or_insert_with(|| {
            self.made += 1;
            let addresses = directory.addresses().into_iter();
            let members = addresses.flat_map(|address| query.members_at(address, directory));
            Held { group, members: Arc::new(members.collect()), query, is_used: true }
        });
        held.is_used = true;
        held.group
    }

    /// Drops those that nobody has asked for since the last call.
    pub fn drop_unused(&mut self) {
        self.held.retain(|_, held| std::mem::take(&mut held.is_used));
    }

    /// Looks again at who has `address`.
    pub fn review(&mut self, address: Ipv4Addr, directory: &Directory) {
        let all_ports = Member { address, port: None }..=Member { address, port: Some(u16::MAX) };
        for Held { query, members, .. } in self.held.values_mut() {
            let old: BTreeSet<_> = members.range(all_ports.clone()).copied().collect();
            let new = query.members_at(address, directory);
            if old != new {
                let members = Arc::make_mut(members);
                old.iter().for_each(|member| _ = members.remove(member));
                members.extend(new);
            }
        }
    }

    pub fn members(&self) -> BTreeMap<Group, Arc<BTreeSet<Member>>> {
        self.held.values().map(|held| (held.group, held.members.clone())).collect()
    }
}

impl Query {
    /// An address in dispute gets only what every claimant would.
    fn members_at(&self, address: Ipv4Addr, directory: &Directory) -> BTreeSet<Member> {
        let member = |port| Member { address, port };
        let of = |endpoint: &Endpoint| match self {
            Self::Pods(pods) => {
                BTreeSet::from_iter(directory.is_among(endpoint, pods).then(|| member(None)))
            }
            Self::Port(name) => endpoint.ports_named(name).map(Some).map(member).collect(),
        };
        directory.claimants(address).map(of).reduce(|one, other| &one & &other).unwrap_or_default()
    }
}
