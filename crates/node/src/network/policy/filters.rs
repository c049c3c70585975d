//! The rules for each local pod that a policy isolates.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use berth_network::policy::{Direction, Filter, Peer, Ports, Protocol, Rule};
use kube::core::SelectorExt;

use super::directory::{Directory, Endpoint};
use super::groups::{Groups, Query};
use super::spec::{Grant, Party, Port, Spec};
use crate::network::dns::Redirect;
use crate::view::Name;

const DNS_PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];

pub type Filters = BTreeMap<(Direction, Ipv4Addr), Filter>;

/// Writes the filters, and asks for the groups that they need.
pub struct Drafter<'a> {
    pub policies: &'a BTreeMap<Name, Spec>,
    pub directory: &'a Directory,
    pub resolver: Option<Redirect>,
    pub groups: &'a mut Groups,
}

/// A grant, and the policy that makes it.
type Granted<'a> = (&'a Name, &'a Grant);

impl<'a> Drafter<'a> {
    pub fn filters(mut self) -> Filters {
        let mut filters = Filters::new();
        for (&address, pod) in &self.directory.local {
            for direction in Direction::BOTH {
                if let Some(grants) = self.grants(pod, direction) {
                    filters.insert((direction, address), self.filter(pod, direction, &grants));
                }
            }
        }
        let grants = self.grants(&Endpoint::resolver(), Direction::Ingress);
        if let Some((Redirect { server, .. }, grants)) = self.resolver.zip(grants) {
            let filter = self.resolver_filter(server.port(), &grants);
            filters.insert((Direction::Ingress, *server.ip()), filter);
        }
        filters
    }

    /// `None` if no policy isolates `pod`. One whose labels are unknown may be selected by any
    /// policy of its namespace, and is granted nothing.
    fn grants(&self, pod: &Endpoint, direction: Direction) -> Option<Vec<Granted<'a>>> {
        let onward = self.policies.range(Name::new(&pod.namespace, "")..);
        let selecting: Vec<_> = onward
            .take_while(|(name, _)| name.namespace == pod.namespace)
            .filter(|(_, spec)| pod.labels.as_ref().is_none_or(|its| spec.selects.matches(its)))
            .filter_map(|(name, spec)| Some((name, spec.grants.get(&direction)?)))
            .collect();
        let trusted = selecting.iter().filter(|_| pod.labels.is_some());
        let grants = trusted.flat_map(|&(name, all)| all.iter().map(move |grant| (name, grant)));
        (!selecting.is_empty()).then(|| grants.collect())
    }

    fn filter(&mut self, pod: &Endpoint, direction: Direction, grants: &[Granted]) -> Filter {
        let mut rules = match (direction, self.resolver) {
            (Direction::Egress, Some(resolver)) => self.queries(resolver, grants),
            _ => Vec::new(),
        };
        for &(policy, grant) in grants {
            let ports = grant.ports.iter().flat_map(|port| self.ports(port, pod, direction));
            let ports: Vec<_> = ports.collect();
            rules.extend(self.allow(policy, grant, &ports));
        }
        rules.into()
    }

    /// A query has been translated to the server's own address and port, which no policy means.
    /// So it is decided here, ahead of the rules that might match it by accident.
    fn queries(&self, Redirect { address, server }: Redirect, grants: &[Granted]) -> Vec<Rule> {
        let resolver = Endpoint::resolver();
        let is_resolver = |party: &Party| match party {
            Party::Anyone => true,
            Party::Blocks(blocks) => blocks.contains(address) || blocks.contains(*server.ip()),
            Party::Pods(pods) => self.directory.is_among(&resolver, pods),
        };
        let rule = |protocol| Rule {
            peer: Peer::Blocks((*server.ip()).into()),
            ports: Ports::range(protocol, server.port()..=server.port()),
            allows: (grants.iter()).any(|(_, grant)| {
                covers_dns(grant, protocol) && grant.peers.iter().any(is_resolver)
            }),
            comment: "dns".into(),
        };
        DNS_PROTOCOLS.map(rule).into()
    }

    /// The server shares its address with the node, whose other ports stay open.
    fn resolver_filter(&mut self, port: u16, grants: &[Granted]) -> Filter {
        let anyone = |ports, allows| Rule { peer: Peer::Any, ports, allows, comment: "dns".into() };
        let mut rules = Vec::new();
        for protocol in DNS_PROTOCOLS {
            let ports = Ports::range(protocol, port..=port);
            for &(policy, grant) in grants.iter().filter(|(_, grant)| covers_dns(grant, protocol)) {
                rules.extend(self.allow(policy, grant, &[ports]));
            }
            rules.push(anyone(ports, false));
        }
        rules.into_iter().chain([anyone(Ports::All, true)]).collect()
    }

    fn allow(&mut self, policy: &Name, grant: &Grant, ports: &[Ports]) -> Vec<Rule> {
        let comment = policy.to_string();
        let mut rules = Vec::new();
        for party in &grant.peers {
            let peer = match party {
                Party::Anyone => Peer::Any,
                Party::Blocks(blocks) => Peer::Blocks(blocks.clone()),
                Party::Pods(pods) => {
                    Peer::Group(self.groups.of(Query::Pods(pods.clone()), self.directory))
                }
            };
            let rule =
                |&ports| Rule { peer: peer.clone(), ports, allows: true, comment: comment.clone() };
            rules.extend(ports.iter().map(rule));
        }
        rules
    }

    /// A name means what the destination says: `pod` itself for ingress, and each peer for egress.
    fn ports(&mut self, port: &Port, pod: &Endpoint, direction: Direction) -> Vec<Ports> {
        match (port, direction) {
            (Port::Any, _) => vec![Ports::All],
            (Port::Range(protocol, range), _) => vec![Ports::range(*protocol, range.clone())],
            (Port::Named(name), Direction::Ingress) => {
                pod.ports_named(name).map(|port| Ports::range(name.protocol, port..=port)).collect()
            }
            (Port::Named(name), Direction::Egress) => {
                let group = self.groups.of(Query::Port(name.clone()), self.directory);
                vec![Ports::Listed(name.protocol, group)]
            }
        }
    }
}

fn covers_dns(grant: &Grant, protocol: Protocol) -> bool {
    grant.ports.iter().any(|port| match port {
        Port::Any => true,
        Port::Range(its, range) => *its == protocol && range.contains(&53),
        Port::Named(name) => {
            name.protocol == protocol && Endpoint::resolver().ports_named(name).next().is_some()
        }
    })
}
