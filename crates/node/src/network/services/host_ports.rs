//! The ports that pods take on the node itself.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use berth_fault::{Code, Fault};
use berth_network::services::{Frontend, Route};
use k8s_openapi::api::core::v1::ContainerPort;
use serde::{Deserialize, Serialize};

use super::claims::{Claim, Rank};
use super::frontends::{number, protocol};
use super::listeners;
use crate::key::PodKey;
use crate::pod::{Desired, Member};

/// Kept in the pod's record, so that a new daemon forwards it before any source has answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostPort {
    /// `None` is every address.
    address: Option<IpAddr>,
    protocol: Option<String>,
    port: u16,
    target: u16,
}

impl HostPort {
    pub fn all_of(pod: &Desired) -> Vec<Self> {
        pod.members.iter().flat_map(Self::of).collect()
    }

    pub fn of(member: &Member) -> Vec<Self> {
        member.spec.ports.iter().flatten().filter_map(Self::new).collect()
    }

    /// Fails if a process of the host listens on one of `ports`. Blocks.
    pub fn check_listeners(ports: &[Self]) -> Result<(), Fault> {
        for wanted in ports.iter().filter_map(Self::frontend) {
            if let Some(holder) = listeners::holder(wanted) {
                let fix = "stop that process, or choose another port or hostIP";
                return Err(taken(wanted).evidence(holder).fix(fix));
            }
        }
        Ok(())
    }

    fn new(port: &ContainerPort) -> Option<Self> {
        let address: Option<IpAddr> = match port.host_ip.as_deref() {
            None | Some("") => None,
            Some(text) => Some(text.parse().ok()?),
        };
        Some(Self {
            address: address.filter(|address| !address.is_unspecified()),
            protocol: port.protocol.clone(),
            port: number(port.host_port?)?,
            target: number(port.container_port)?,
        })
    }

    pub(super) fn frontend(&self) -> Option<Frontend> {
        let protocol = protocol(self.protocol.as_deref())?;
        Some(Frontend { address: self.address, protocol, port: self.port })
    }

    pub fn is_on_loopback(&self) -> bool {
        self.address.is_none_or(|address| address.is_loopback())
    }
}

/// One pod's ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub ports: Vec<HostPort>,
    /// `None` for a pod on the host's network, which listens there itself.
    pub address: Option<Ipv4Addr>,
}

pub type Holdings = BTreeMap<PodKey, Holding>;

impl Holding {
    fn frontends(&self) -> impl Iterator<Item = Frontend> {
        self.ports.iter().filter_map(HostPort::frontend)
    }

    pub fn claims(&self) -> Vec<Claim> {
        let mut claims = Vec::new();
        for port in &self.ports {
            let (Some(pod), Some(frontend)) = (self.address, port.frontend()) else { continue };
            let endpoints = vec![(pod, port.target).into()];
            let route = Route { outside: Some(endpoints.clone()), ..Route::to(endpoints) };
            // Unlike a node port, it answers at `localhost` too.
            let localhost = Frontend { address: Some(Ipv4Addr::LOCALHOST.into()), ..frontend };
            for frontend in
                port.address.is_none().then_some(localhost).into_iter().chain([frontend])
            {
                claims.push(Claim { frontend, rank: Rank::HostPort, route: route.clone() });
            }
        }
        claims
    }

    /// Fails if a pod other than `pod` holds one of these ports.
    pub fn check(&self, pod: &PodKey, holdings: &Holdings) -> Result<(), Fault> {
        for (holder, held) in holdings.iter().filter(|(holder, _)| *holder != pod) {
            let is_held = |wanted: &Frontend| held.frontends().any(|held| overlap(*wanted, held));
            let Some(wanted) = self.frontends().find(is_held) else { continue };
            return Err(taken(wanted)
                .evidence(format!("the pod {}/{} holds it", holder.namespace, holder.name))
                .fix("choose another hostPort, or delete that pod"));
        }
        Ok(())
    }
}

fn taken(Frontend { port, protocol, .. }: Frontend) -> Fault {
    Fault::new(Code::HostPortTaken, format!("the host port {port}/{protocol} is taken"))
}

fn overlap(a: Frontend, b: Frontend) -> bool {
    (a.protocol, a.port) == (b.protocol, b.port)
        && a.address.zip(b.address).is_none_or(|(a, b)| a == b)
}
