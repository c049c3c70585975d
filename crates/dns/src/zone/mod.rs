//! What the cluster's names stand for. Records are made when they are asked for, so a change
//! costs only the size of the object that changed.

mod records;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;

pub(crate) use self::records::Found;
use crate::wire::Name;

#[derive(Debug)]
pub struct Service {
    pub target: Target,
    pub ports: Box<[Port]>,
    /// Whether endpoints that are not ready have names too.
    pub publishes_unready: bool,
}

#[derive(Debug)]
pub enum Target {
    /// An address of its own, which is `None` if it has only an IPv6 one.
    Address(Option<Ipv4Addr>),
    /// Its endpoints' addresses: it is headless.
    Endpoints,
    Alias(Name),
}

/// The name, which may be empty, and the protocol are in lower case.
#[derive(Debug)]
pub struct Port {
    pub name: Box<str>,
    pub protocol: &'static str,
    pub number: u16,
}

/// Some of a Service's endpoints.
#[derive(Debug)]
pub struct Slice {
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
}

#[derive(Debug)]
pub struct Endpoint {
    pub address: Ipv4Addr,
    pub hostname: Option<Box<str>>,
    pub ready: bool,
}

pub struct Zone {
    domain: Name,
    /// Until this is set, nothing is said of any name that could be the cluster's.
    pub is_complete: bool,
    /// Where clients find the server.
    pub server: Option<Ipv4Addr>,
    namespaces: BTreeSet<Box<str>>,
    services: BTreeMap<Key, Parts>,
    /// How many times each Service mentions each address, for reverse names.
    mentions: BTreeMap<(Ipv4Addr, Key), u32>,
}

/// `NAMESPACE/SERVICE`, so that a namespace's Services lie together.
type Key = Arc<str>;

fn key(namespace: &str, service: &str) -> String {
    format!("{namespace}/{service}")
}

/// A Service and its slices, which come and go in any order.
#[derive(Default)]
struct Parts {
    service: Option<Service>,
    slices: Vec<(Box<str>, Slice)>,
}

impl Zone {
    pub fn new(domain: &Name) -> Self {
        Self {
            domain: domain.to_lowercase(),
            is_complete: false,
            server: None,
            namespaces: BTreeSet::new(),
            services: BTreeMap::new(),
            mentions: BTreeMap::new(),
        }
    }

    pub fn set_namespace(&mut self, name: &str, exists: bool) {
        if exists {
            self.namespaces.insert(name.into());
        } else {
            self.namespaces.remove(name);
        }
    }

    pub fn set_service(&mut self, namespace: &str, name: &str, service: Option<Service>) {
        let address = |service: &Option<Service>| match service.as_ref()?.target {
            Target::Address(address) => address,
            Target::Endpoints | Target::Alias(_) => None,
        };
        let (key, mut parts) = self.take(namespace, name);
        self.recount(&key, address(&parts.service), address(&service));
        parts.service = service;
        self.put(key, parts);
    }

    pub fn set_slice(&mut self, namespace: &str, service: &str, name: &str, slice: Option<Slice>) {
        fn addresses(slice: Option<&Slice>) -> impl Iterator<Item = Ipv4Addr> {
            slice.into_iter().flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.address)
        }
        let (key, mut parts) = self.take(namespace, service);
        let place = parts.slices.iter().position(|(known, _)| **known == *name);
        let old = place.map(|place| parts.slices.swap_remove(place).1);
        self.recount(&key, addresses(old.as_ref()), addresses(slice.as_ref()));
        parts.slices.extend(slice.map(|slice| (name.into(), slice)));
        parts.slices.shrink_to_fit();
        self.put(key, parts);
    }

    fn take(&mut self, namespace: &str, service: &str) -> (Key, Parts) {
        let key = key(namespace, service);
        self.services.remove_entry(key.as_str()).unwrap_or_else(|| (key.into(), Parts::default()))
    }

    fn put(&mut self, key: Key, parts: Parts) {
        if parts.service.is_some() || !parts.slices.is_empty() {
            self.services.insert(key, parts);
        }
    }

    fn recount<A: IntoIterator<Item = Ipv4Addr>>(&mut self, key: &Key, old: A, new: A) {
        for address in new {
            *self.mentions.entry((address, key.clone())).or_default() += 1;
        }
        for address in old {
            if let Entry::Occupied(mut count) = self.mentions.entry((address, key.clone())) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
    }
}
