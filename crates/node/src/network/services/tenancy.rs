//! Where Services meet tenancy: what changes about a tenant's claims, and what `system` lends.

use std::net::{IpAddr, SocketAddr};

use berth_fault::Fault;
use berth_network::services::{Frontend, Protocol, Route};
use berth_network::tenant::{API_SERVER, router_address};
use berth_tenancy::Rule;

use super::claims::{Claim, Owner, Rank};
use super::ports::Ledger;
use crate::tenancy::Terms;
use crate::view::Name;

/// Fits a tenant's claims to its router, and says which of them count only inside the VPC.
pub fn adapt(claims: &mut [Claim], owner: &Owner, node: IpAddr, terms: &Terms) -> Option<Fault> {
    let mut unheard = None;
    for Claim { frontend, rank, route } in claims {
        let is_a_nodes = terms.nodes.values().any(|&node| frontend.address == Some(node.into()));
        if *rank == Rank::ExternalIp && !is_a_nodes {
            unheard = frontend.address;
        }
        // What comes from outside has by now the router's address.
        frontend.address.take_if(|address| *address == node);
        // Whatever its EndpointSlice says.
        if *owner == Owner::Service(Name::new("default", "kubernetes")) {
            *route = Route::to([API_SERVER.into()]);
        }
    }
    let fault =
        Rule::OutsideVpc.forbids(format!("{owner} to take {} from anyone outside", unheard?));
    let evidence =
        vec!["an external IP that is no node's is served only to the tenant's own pods".into()];
    Some(Fault { evidence, ..fault }.fix("use a NodePort or a LoadBalancer"))
}

/// So that the address in the EndpointSlice `kubernetes` works too.
pub fn api_server(terms: &Terms) -> Vec<Claim> {
    let server = SocketAddr::from(terms.server);
    let frontend =
        Frontend { address: Some(server.ip()), protocol: Protocol::Tcp, port: server.port() };
    vec![Claim { frontend, rank: Rank::ClusterIp, route: Route::to([API_SERVER.into()]) }]
}

/// The host's way to each port that a tenant has.
pub fn lent(ledger: &Ledger) -> Vec<Claim> {
    let mut claims = Vec::new();
    for (id, ports) in ledger.tenants.values() {
        claims.extend(ports.iter().map(|&(protocol, port)| {
            let router = vec![(router_address((*id).into()), port).into()];
            let route = Route { outside: Some(router.clone()), ..Route::to(router) };
            Claim { frontend: Frontend { address: None, protocol, port }, rank: Rank::Lent, route }
        }));
    }
    claims
}
