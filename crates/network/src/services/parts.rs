//! What each route needs in the kernel, and what a change to some routes adds and removes.
//!
//! A plain route is only elements of shared maps. It has no rule and no verdict, because for each
//! new one of those the kernel checks every chain that the table can reach.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::{IpAddr, SocketAddr};

use ipnet::Ipv4Net;

use super::{Affinity, Frontend, Route};

/// Whether frontends are told apart by address and port, or by port alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Address,
    Port,
}

impl Scope {
    pub const ALL: [Self; 2] = [Self::Address, Self::Port];

    pub fn of(frontend: Frontend) -> Self {
        if frontend.address.is_some() { Self::Address } else { Self::Port }
    }
}

/// The endpoints of all frontends that have `size` of them. A rule can draw a random number only
/// below a constant, so each size has a map and a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pool {
    pub scope: Scope,
    pub size: u32,
}

/// In an order in which they can be made: each refers only to those before it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Part {
    Pool(Pool),
    /// The set of the clients that stay with one endpoint.
    Clients(Affinity, SocketAddr),
    /// The rules of a route that treats some clients differently from others.
    Chains(Frontend, Box<Route>),
    Frontend(Frontend),
    Endpoint {
        pool: Pool,
        frontend: Frontend,
        slot: u32,
        endpoint: SocketAddr,
    },
    /// A pod of this node that may be sent its own connection.
    Hairpin(IpAddr),
}

pub(super) fn of(frontend: Frontend, route: &Route, pods: Option<Ipv4Net>) -> Vec<Part> {
    let mut parts = vec![Part::Frontend(frontend)];
    if let Ok(size @ 1..) = u32::try_from(route.endpoints.len()) {
        let pool = Pool { scope: Scope::of(frontend), size };
        let place = |(slot, &endpoint)| Part::Endpoint { pool, frontend, slot, endpoint };
        parts.push(Part::Pool(pool));
        parts.extend((0..).zip(&route.endpoints).map(place));
    }
    let is_local = |address: &IpAddr| matches!(address, IpAddr::V4(v4) if pods.is_some_and(|pods| pods.contains(v4)));
    parts.extend(route.endpoints.iter().map(SocketAddr::ip).filter(is_local).map(Part::Hairpin));
    if let Some(affinity) = &route.affinity {
        parts.extend(route.targets().map(|endpoint| Part::Clients(affinity.clone(), endpoint)));
    }
    if route.affinity.is_some() || route.outside.is_some() || route.sources.is_some() {
        parts.push(Part::Chains(frontend, route.clone().into()));
    }
    parts
}

/// Every part, and how many routes need it.
#[derive(Default)]
pub(super) struct Parts(BTreeMap<Part, usize>);

/// Both in the order of [`Part`].
#[derive(Debug, Default, PartialEq)]
pub(super) struct Delta {
    pub removed: Vec<Part>,
    pub added: Vec<Part>,
}

impl Parts {
    /// Gives up `before` and takes `after`.
    pub fn exchange(&mut self, before: Vec<Part>, after: Vec<Part>) -> Delta {
        let mut delta = Delta::default();
        for part in after {
            let users = self.0.entry(part).or_insert_with_key(|part| {
                delta.added.push(part.clone());
                0
            });
            *users += 1;
        }
        for part in before {
            let Entry::Occupied(mut users) = self.0.entry(part) else { continue };
            *users.get_mut() -= 1;
            if *users.get() == 0 {
                delta.removed.push(users.remove_entry().0);
            }
        }
        delta.added.sort();
        delta.removed.sort();
        delta
    }

    pub fn iter(&self) -> impl Iterator<Item = &Part> {
        self.0.keys()
    }

    /// Smallest first.
    pub fn pools(&self) -> impl Iterator<Item = Pool> {
        self.iter().map_while(|part| match part {
            Part::Pool(pool) => Some(*pool),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::services::Protocol;

    fn parts(port: u16, hosts: &[u8]) -> Vec<Part> {
        let frontend = Frontend { address: None, protocol: Protocol::Tcp, port };
        let route = Route::to(hosts.iter().map(|&host| ([10, 244, 1, host], 80).into()));
        of(frontend, &route, "10.244.0.0/24".parse().ok())
    }

    #[test]
    fn replacing_an_endpoint_among_thousands_of_routes_touches_one_element() {
        let mut all = Parts::default();
        all.exchange(Vec::new(), (1..=5000).flat_map(|port| parts(port, &[2, 3])).collect());
        let Delta { removed, added } = all.exchange(parts(7, &[2, 3]), parts(7, &[2, 4]));
        assert!(matches!(removed[..], [Part::Endpoint { slot: 1, .. }]), "{removed:?}");
        assert!(matches!(added[..], [Part::Endpoint { slot: 1, .. }]), "{added:?}");
    }

    #[test]
    fn a_shared_part_goes_with_its_last_user() {
        let mut all = Parts::default();
        all.exchange(Vec::new(), [parts(1, &[2]), parts(2, &[2])].concat());
        all.exchange(parts(1, &[2]), Vec::new());
        assert_eq!(all.pools().count(), 1);
        all.exchange(parts(2, &[2]), Vec::new());
        assert_eq!(all.iter().count(), 0);
    }
}
