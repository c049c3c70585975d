//! From policies, pods and namespaces to this node's ruleset. It does no I/O.
//!
//! Filters depend on the policies and on local pods. A pod elsewhere only joins or leaves groups.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use berth_network::policy::Ruleset;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;

use super::directory::{Directory, Endpoint};
use super::filters::{Drafter, Filters};
use super::groups::Groups;
use super::spec::Spec;
use crate::network::dns::Redirect;
use crate::view::Name;

#[derive(Default)]
pub struct Planner {
    policies: BTreeMap<Name, Spec>,
    directory: Directory,
    resolver: Option<Redirect>,
    groups: Groups,
    /// `None` when something that they depend on has changed.
    filters: Option<Filters>,
    /// Addresses whose groups may have changed.
    touched: BTreeSet<Ipv4Addr>,
    /// The same, for every pod in these namespaces.
    relabelled: BTreeSet<String>,
}

impl Planner {
    pub fn has_no_policy(&self) -> bool {
        self.policies.is_empty()
    }

    pub fn set_policy(&mut self, name: Name, policy: Option<&NetworkPolicy>) {
        match policy.map(|policy| Spec::of(&name.namespace, policy)) {
            Some(spec) => self.policies.insert(name, spec),
            None => self.policies.remove(&name),
        };
        self.filters = None;
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<&Namespace>) {
        let known = &mut self.directory.namespaces;
        match namespace {
            Some(namespace) => known.insert(name.into(), namespace.labels().clone()),
            None => known.remove(name),
        };
        self.relabelled.insert(name.into());
        // Whether a filter lets DNS through depends on the labels of the server's namespace.
        self.filters = None;
    }

    /// Another node's pod was at `old`, and is now as `new` says.
    pub fn move_remote(
        &mut self,
        name: Name,
        old: Option<Ipv4Addr>,
        new: Option<(Ipv4Addr, Endpoint)>,
    ) {
        let remote = &mut self.directory.remote;
        if let Some(address) = old {
            let claimants = remote.entry(address).or_default();
            claimants.remove(&name);
            if claimants.is_empty() {
                remote.remove(&address);
            }
            self.touched.insert(address);
        }
        if let Some((address, endpoint)) = new {
            remote.entry(address).or_default().insert(name, endpoint);
            self.touched.insert(address);
        }
    }

    /// Takes all of this node's pods, and its DNS server.
    pub fn set_local(&mut self, pods: BTreeMap<Ipv4Addr, Endpoint>, resolver: Option<Redirect>) {
        let old = &self.directory.local;
        if (old, self.resolver) != (&pods, resolver) {
            let addresses = old.keys().chain(pods.keys());
            self.touched.extend(addresses.filter(|&each| old.get(each) != pods.get(each)));
            (self.directory.local, self.resolver, self.filters) = (pods, resolver, None);
        }
    }

    pub fn ruleset(&mut self) -> Ruleset {
        let Self { policies, directory, resolver, groups, filters, touched, relabelled } = self;
        if !relabelled.is_empty() {
            touched.extend(directory.addresses().into_iter().filter(|&address| {
                directory.claimants(address).any(|pod| relabelled.contains(&pod.namespace))
            }));
            relabelled.clear();
        }
        std::mem::take(touched).into_iter().for_each(|address| groups.review(address, directory));
        let filters = filters.get_or_insert_with(|| {
            let filters = Drafter { policies, directory, resolver: *resolver, groups }.filters();
            groups.drop_unused();
            filters
        });
        Ruleset { filters: filters.clone(), groups: groups.members() }
    }
}
