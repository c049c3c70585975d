//! What a node is told of its cluster. Addresses are of either family; only IPv4 is routed.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

use ipnet::IpNet;

/// The address space beyond one node's pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// The other nodes.
    pub peers: Vec<Peer>,
    /// What every node's pod range lies in, if that is known. The rest of it is refused.
    pub pod_ranges: Vec<IpNet>,
    /// Traffic to these is refused unless something has translated it.
    pub service_ranges: Vec<IpNet>,
    /// In a tenant's VPC: addresses outside every pod range, and the node that has each.
    pub strays: BTreeMap<Ipv4Addr, Ipv4Addr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    /// What the node has published. One that has not is taken to be like this node.
    pub reach: Option<Reach>,
}

/// What gives pods their addresses and links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NetworkKind {
    #[default]
    Builtin,
    Cni,
}

impl FromStr for NetworkKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Builtin, Self::Cni].into_iter();
        all.find(|kind| kind.to_string() == text).ok_or("use builtin or cni")
    }
}

impl fmt::Display for NetworkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Builtin => "builtin",
            Self::Cni => "cni",
        })
    }
}

/// How a node wants other nodes' pods reached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Routing {
    /// Directly on the same link, and otherwise by VXLAN.
    #[default]
    Auto,
    Direct,
    Vxlan,
}

impl FromStr for Routing {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Auto, Self::Direct, Self::Vxlan].into_iter();
        all.find(|routing| routing.to_string() == text).ok_or("use auto, direct or vxlan")
    }
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Direct => "direct",
            Self::Vxlan => "vxlan",
        })
    }
}

/// What a node publishes so that both ends of a path choose alike, as `auto 192.0.2.7/24`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub routing: Routing,
    /// The node's address, with the length of its subnet.
    pub address: IpNet,
}

impl Reach {
    /// Whether the two nodes' pods talk through the tunnel. The order does not matter.
    pub(crate) fn tunnels_to(self, other: Self) -> bool {
        let sees = |from: Self, to: Self| from.address.contains(&to.address.addr());
        match (self.routing, other.routing) {
            // That node's pods have left no room for the tunnel's headers.
            (Routing::Direct, _) | (_, Routing::Direct) => false,
            (Routing::Vxlan, _) | (_, Routing::Vxlan) => true,
            (Routing::Auto, Routing::Auto) => !(sees(self, other) && sees(other, self)),
        }
    }
}

impl FromStr for Reach {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (routing, address) = text.split_once(' ').ok_or(())?;
        Ok(Self {
            routing: routing.parse().map_err(drop)?,
            address: address.parse().map_err(drop)?,
        })
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.routing, self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_choose_alike() {
        for (one, other, tunnels) in [
            ("auto 10.0.0.1/24", "auto 10.0.0.2/24", false),
            ("auto 10.0.0.1/24", "auto 10.0.1.2/24", true),
            ("auto 10.0.0.1/16", "auto 10.0.1.2/24", true),
            ("auto 10.0.0.1/32", "auto 10.0.0.2/32", true),
            ("auto 10.0.0.1/24", "vxlan 10.0.0.2/24", true),
            ("direct 10.0.0.1/24", "vxlan 10.0.0.2/24", false),
        ] {
            let [a, b]: [Reach; 2] = [one, other].map(|text| text.parse().unwrap());
            assert_eq!([a.tunnels_to(b), b.tunnels_to(a)], [tunnels; 2], "{one}, {other}");
            assert_eq!(a.to_string(), one);
        }
    }
}
