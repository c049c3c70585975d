//! Which paths are tried, and which must work before another means anything.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use super::objects::{PORT, Role};
use crate::commands::probe::trial::Trial;

/// In a larger cluster, each node tries only this many of the nodes after it.
const PEERS: usize = 16;

/// Where a node with no kubelet port is dialled. Its refusal shows that it was reached.
const DISCARD: u16 = 9;

pub struct Machine {
    pub name: String,
    pub address: Option<Ipv4Addr>,
    /// Its kubelet API's.
    pub port: Option<u16>,
}

/// What runs on a node, once it does.
#[derive(Clone, Copy)]
pub struct Servers {
    pub server: Ipv4Addr,
    pub guarded: Ipv4Addr,
    pub cluster_ip: Ipv4Addr,
    pub node_port: u16,
}

#[derive(Clone, Copy)]
pub struct ApiServer {
    pub service: SocketAddrV4,
    pub endpoint: Option<SocketAddrV4>,
}

/// What the client on the node `from` tries. Unless its kind says otherwise, it is aimed at the
/// server on the node `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub from: usize,
    pub to: usize,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The node itself. It only helps to explain another failure.
    Node,
    Udp,
    Tcp,
    Large,
    ClusterIp,
    /// At the address of `to`, and back to the server of `from`.
    NodePort,
    Dns,
    /// The API server's own address. It too only explains.
    ApiEndpoint,
    ApiService,
    Allowed,
    Denied,
}

impl Kind {
    pub fn path(self, from: usize, to: usize) -> Path {
        Path { from, to, kind: self }
    }
}

impl Path {
    pub fn is_across(self) -> bool {
        self.from != self.to
    }

    /// What its datagrams carry, and the server logs.
    pub fn label(self) -> String {
        format!("{:?}/{}", self.kind, Role::Client.name(self.from))
    }

    /// The paths that this one is made of, among `nodes` nodes. It may list itself.
    pub fn needs(self, nodes: usize) -> Vec<Self> {
        let Self { from, to, kind } = self;
        let (tcp, udp) = (Kind::Tcp.path(from, to), Kind::Udp.path(from, to));
        let at_each_end = |kind: Kind| [kind.path(from, from), kind.path(to, to)];
        let translation = Kind::ClusterIp.path(from, from);
        match kind {
            Kind::Node | Kind::ApiEndpoint => vec![],
            Kind::Udp => at_each_end(Kind::Udp).into(),
            Kind::Tcp => [&[udp][..], &at_each_end(Kind::Tcp)].concat(),
            Kind::Large => [&[udp][..], &at_each_end(Kind::Large)].concat(),
            Kind::ClusterIp => vec![tcp, translation],
            Kind::NodePort => {
                [&[tcp, Kind::Tcp.path(to, from)][..], &at_each_end(Kind::ClusterIp)].concat()
            }
            // A cluster's own DNS server may be on any node.
            Kind::Dns => {
                (0..nodes).map(|to| Kind::Udp.path(from, to)).chain([translation]).collect()
            }
            Kind::ApiService => vec![translation],
            Kind::Allowed => vec![tcp],
            Kind::Denied => vec![udp, Kind::Allowed.path(from, to)],
        }
    }
}

/// The trials for each node that has `servers`, which is keyed by the place in `machines`.
pub fn plan(
    machines: &[Machine],
    servers: &BTreeMap<usize, Servers>,
    api: Option<ApiServer>,
    namespace: &str,
) -> BTreeMap<Path, Trial> {
    let mut trials = BTreeMap::new();
    for (&from, own) in servers {
        let onward = servers.range(from..).chain(servers.range(..from)).take(1 + PEERS);
        for (distance, (&to, theirs)) in onward.enumerate() {
            let mut add = |kind: Kind, trial| _ = trials.insert(kind.path(from, to), trial);
            let at = |address| SocketAddrV4::new(address, PORT);
            let fetch = |target, role: Role, node| Trial::Fetch { target, server: role.name(node) };
            for (kind, full) in [(Kind::Udp, false), (Kind::Large, true)] {
                let label = kind.path(from, to).label();
                add(kind, Trial::Echo { target: at(theirs.server), label, full });
            }
            add(Kind::Tcp, fetch(at(theirs.server), Role::Server, to));
            let Machine { address, port, .. } = machines[to];
            if let Some(address) = address {
                let target = SocketAddrV4::new(address, port.unwrap_or(DISCARD));
                add(Kind::Node, port.map_or(Trial::Reach(target), |_| Trial::Connect(target)));
            }
            // Beyond the wires, the node's own pods and one neighbour's show all there is to see.
            if distance <= 1 {
                add(Kind::ClusterIp, fetch(at(theirs.cluster_ip), Role::Server, to));
                add(Kind::Allowed, fetch(at(theirs.guarded), Role::Guarded, to));
                add(Kind::Denied, Trial::Silence(at(theirs.guarded)));
                if let Some(address) = address {
                    let target = SocketAddrV4::new(address, own.node_port);
                    add(Kind::NodePort, fetch(target, Role::Server, from));
                }
            }
            if distance == 0 {
                let name = format!("{}.{namespace}.svc", Role::Server.name(from));
                add(Kind::Dns, Trial::Resolve { name, address: own.cluster_ip });
                if let Some(ApiServer { service, endpoint }) = api {
                    add(Kind::ApiService, Trial::Connect(service));
                    endpoint.into_iter().for_each(|it| add(Kind::ApiEndpoint, Trial::Connect(it)));
                }
            }
        }
    }
    trials
}
