//! Each Service's IPv4 endpoints, gathered from its EndpointSlices.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use k8s_openapi::api::discovery::v1::{self as discovery, EndpointSlice};
use kube::{Api, Client, ResourceExt};

use crate::{Mirror, Name};

/// On a slice, it names the Service.
pub const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Debug, PartialEq)]
pub struct Slice {
    service: Name,
    /// The name of a port of the Service, and its number on these endpoints.
    pub ports: Vec<(String, u16)>,
    /// Those that can answer.
    pub endpoints: Vec<Endpoint>,
}

#[derive(Debug, PartialEq)]
pub struct Endpoint {
    pub address: Ipv4Addr,
    pub node: Option<String>,
    /// If not, it is terminating but still serves.
    pub is_ready: bool,
}

impl Slice {
    pub fn of(slice: EndpointSlice) -> Option<Self> {
        let service = slice.labels().get(SERVICE_LABEL)?;
        let service = Name::new(&slice.namespace()?, service);
        let ports = slice.ports.into_iter().flatten();
        let ports = ports
            .filter_map(|port| Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?)));
        let endpoints = slice.endpoints.into_iter().filter_map(Endpoint::of).collect();
        Some(Self { service, ports: ports.collect(), endpoints })
    }
}

impl Endpoint {
    fn of(endpoint: discovery::Endpoint) -> Option<Self> {
        let conditions = endpoint.conditions.unwrap_or_default();
        let is_ready = conditions.ready != Some(false);
        let lingers = conditions.terminating == Some(true) && conditions.serving != Some(false);
        let address = endpoint.addresses.first()?.parse().ok()?;
        (is_ready || lingers).then_some(Self { address, node: endpoint.node_name, is_ready })
    }
}

pub struct Slices {
    slices: Mirror<Slice>,
    /// A Service, and one of its slices.
    index: BTreeSet<(Name, Name)>,
}

impl Slices {
    pub async fn listed(client: Client) -> Self {
        let slices = Mirror::all(Api::all(client), Slice::of);
        let mut slices = Self { slices, index: BTreeSet::new() };
        slices.changed().await;
        slices
    }

    /// Waits for a change, and gives the Services that it concerns.
    pub async fn changed(&mut self) -> Vec<Name> {
        let mut services = Vec::new();
        for (name, old) in self.slices.changed().await {
            if let Some(old) = old {
                self.index.remove(&(old.service.clone(), name.clone()));
                services.push(old.service);
            }
            if let Some(new) = self.slices.objects().get(&name) {
                self.index.insert((new.service.clone(), name));
                services.push(new.service.clone());
            }
        }
        services
    }

    pub fn of(&self, service: &Name) -> Vec<&Slice> {
        let onward = self.index.range((service.clone(), Name::default())..);
        let within = onward.take_while(|(owner, _)| owner == service);
        within.map(|(_, slice)| &self.slices.objects()[slice]).collect()
    }
}
