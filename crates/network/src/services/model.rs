//! What a proxy is told: where clients connect, and where each such connection goes.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

/// What a client dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    /// `None` is every address of the node but its loopback ones. A frontend that names the
    /// address comes first, unless it has no endpoint.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
}

/// Where a frontend's new connections go. With no endpoint to go to, they are refused.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    /// They see the address of a pod of this node, and the node's in place of any other client's.
    pub endpoints: Vec<SocketAddr>,
    /// If set, clients other than this node and its pods go to these instead, and keep their
    /// address. So the replies of these endpoints must pass through this node.
    pub outside: Option<Vec<SocketAddr>>,
    /// Endpoints that keep the UDP flows they have, whether or not they are given new ones.
    pub draining: Vec<SocketAddr>,
    pub affinity: Option<Affinity>,
    /// If set, what any other client sends is dropped.
    pub sources: Option<Vec<IpNet>>,
}

/// Sends a client to the endpoint that it had last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Affinity {
    /// Frontends of one group remember their clients together.
    pub group: String,
    /// How long after its last new connection a client is forgotten.
    pub timeout: Duration,
}

impl Route {
    pub fn to(endpoints: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self { endpoints: endpoints.into_iter().collect(), ..Self::default() }
    }

    /// Every endpoint that a new connection may go to.
    pub(super) fn targets(&self) -> impl Iterator<Item = SocketAddr> {
        self.endpoints.iter().chain(self.outside.iter().flatten()).copied()
    }

    /// Every endpoint that a flow may stay with.
    pub(super) fn keepers(&self) -> impl Iterator<Item = SocketAddr> {
        self.targets().chain(self.draining.iter().copied())
    }

    pub(super) fn ipv4_half(mut self) -> Self {
        self.endpoints.retain(SocketAddr::is_ipv4);
        self.outside.iter_mut().for_each(|outside| outside.retain(SocketAddr::is_ipv4));
        self.sources.iter_mut().for_each(|sources| sources.retain(|net| net.addr().is_ipv4()));
        self
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

/// As `10.96.0.1:443/TCP`, or `*:30080/TCP`.
impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{}/{}", SocketAddr::new(address, self.port), self.protocol),
            None => write!(f, "*:{}/{}", self.port, self.protocol),
        }
    }
}
