//! Who has which address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use berth_network::policy::Protocol;
use k8s_openapi::api::core::v1::{Container, Pod};
use kube::ResourceExt;
use kube::core::SelectorExt;

use super::spec::{Namespaces, Pods, PortName};
use crate::network::services::protocol;
use crate::pod::{Desired, Role};
use crate::view::Name;

pub type Labels = BTreeMap<String, String>;

/// A pod, as policies see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub namespace: String,
    /// `None` for a pod that was deleted while the node was down, and is about to be stopped.
    pub labels: Option<Labels>,
    ports: Vec<(PortName, u16)>,
}

impl Endpoint {
    pub fn local(namespace: &str, pod: Option<&Desired>) -> Self {
        let pod = pod.filter(|pod| !pod.members.is_empty());
        let members = pod.iter().flat_map(|pod| &pod.members);
        let serving = members.filter(|member| matches!(member.role, Role::App | Role::Sidecar));
        Self {
            namespace: namespace.into(),
            labels: pod.map(|pod| pod.pod.labels().clone()),
            ports: named_ports(serving.map(|member| &member.spec)),
        }
    }

    /// `None` unless `pod` has an address of its own, on another node than `this_node`. A pod that
    /// has finished still shows the address that it has given back.
    pub fn remote(pod: &Pod, this_node: &str) -> Option<(Ipv4Addr, Self)> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
        let has_finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        if has_finished || spec.host_network == Some(true) || spec.node_name.as_ref()? == this_node
        {
            return None;
        }
        let addresses = status.pod_ips.iter().flatten().map(|each| &each.ip).chain(&status.pod_ip);
        let address = addresses.filter_map(|address| address.parse().ok()).next()?;
        let (namespace, labels) = (pod.namespace()?, Some(pod.labels().clone()));
        Some((address, Self { namespace, labels, ports: named_ports(spec.containers.iter()) }))
    }

    /// The node's DNS server, in the guise that policies written for CoreDNS expect.
    pub fn resolver() -> Self {
        let port = |protocol, name: &str| (PortName { protocol, name: name.into() }, 53);
        Self {
            namespace: "kube-system".into(),
            labels: Some([("k8s-app".into(), "kube-dns".into())].into()),
            ports: vec![port(Protocol::Udp, "dns"), port(Protocol::Tcp, "dns-tcp")],
        }
    }

    pub fn ports_named(&self, name: &PortName) -> impl Iterator<Item = u16> {
        self.ports.iter().filter(move |(each, _)| each == name).map(|&(_, port)| port)
    }
}

fn named_ports<'a>(containers: impl Iterator<Item = &'a Container>) -> Vec<(PortName, u16)> {
    let ports = containers.flat_map(|container| container.ports.iter().flatten());
    let named = ports.filter_map(|port| {
        let (name, protocol) = (port.name.clone()?, protocol(port.protocol.as_deref())?);
        Some((PortName { protocol, name }, port.container_port.try_into().ok()?))
    });
    named.collect()
}

#[derive(Default)]
pub struct Directory {
    /// This node's pods, by their leases. The API hears of an address only after its first use.
    pub local: BTreeMap<Ipv4Addr, Endpoint>,
    /// An address has several claimants while the status of its last holder is out of date.
    pub remote: BTreeMap<Ipv4Addr, BTreeMap<Name, Endpoint>>,
    pub namespaces: BTreeMap<String, Labels>,
}

impl Directory {
    pub fn addresses(&self) -> BTreeSet<Ipv4Addr> {
        self.local.keys().chain(self.remote.keys()).copied().collect()
    }

    /// The pods that may be the one at `address`.
    pub fn claimants(&self, address: Ipv4Addr) -> impl Iterator<Item = &Endpoint> {
        let local = self.local.get(&address);
        let remote = self.remote.get(&address).filter(|_| local.is_none());
        local.into_iter().chain(remote.into_iter().flat_map(BTreeMap::values))
    }

    pub fn is_among(&self, endpoint: &Endpoint, pods: &Pods) -> bool {
        let Endpoint { namespace, labels, .. } = endpoint;
        let is_inside = || match &pods.namespaces {
            Namespaces::Named(name) => name == namespace,
            Namespaces::Labelled(selector) => {
                self.namespaces.get(namespace).is_some_and(|labels| selector.matches(labels))
            }
        };
        labels.as_ref().is_some_and(|labels| pods.labels.matches(labels)) && is_inside()
    }
}
