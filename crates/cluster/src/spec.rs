//! The record of what was asked for: everything needed to start a cluster again.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use berth_network::Routing;
use berth_state::{Durability, Record};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::programs::Programs;
use crate::settings::{Argument, NetworkSettings, NodeSettings, Port, Protocol};

/// Only the supervisor writes it, once there is one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Spec {
    pub programs: Programs,
    /// The port of the host's loopback address that leads to the API server.
    pub api_port: u16,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    /// Where the nodes' addresses come from, once the cluster has run.
    #[serde(default)]
    pub lan_range: Option<Ipv4Net>,
    pub docker_config: PathBuf,
    pub nodes: Vec<NodeSpec>,
    #[serde(default = "one")]
    pub servers: u8,
    #[serde(default)]
    pub later_nodes: NodeSettings,
    #[serde(default)]
    pub ports: Vec<Port>,
    #[serde(default)]
    pub network: NetworkSettings,
    #[serde(default = "direct")]
    pub routing: Routing,
    /// Leaves out the default IngressClass and what serves it.
    #[serde(default)]
    pub no_ingress: bool,
    #[serde(default)]
    pub arguments: Vec<Argument>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeSpec {
    /// Gives the node its name and its address.
    pub index: u8,
    #[serde(default)]
    pub settings: NodeSettings,
}

impl Record for Spec {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

impl Spec {
    pub fn api_address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.api_port).into()
    }

    /// Every port of the host that the cluster listens on while it runs.
    pub fn host_ports(&self) -> impl Iterator<Item = Port> {
        self.ports.iter().copied().chain([api_port(self.api_port)])
    }

    /// The number after the last node's, so that a new node seldom inherits a name.
    pub fn free_index(&self) -> Option<u8> {
        let used = || self.nodes.iter().map(|node| node.index);
        let next = used().max().map_or(0, |last| last + 1);
        (next..crate::settings::most_nodes(self.servers))
            .chain(0..next)
            .find(|&index| !used().any(|taken| taken == index))
    }
}

/// The port `number` of the host's loopback address, as the way to an API server.
pub fn api_port(number: u16) -> Port {
    let host = (Ipv4Addr::LOCALHOST, number).into();
    Port { host, node: crate::supervisor::API_PORT, protocol: Protocol::Tcp }
}

fn direct() -> Routing {
    Routing::Direct
}

fn one() -> u8 {
    1
}
