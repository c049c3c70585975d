//! The chains that say who may use the tunnel. A node without one does not pay for them.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use berth_fault::Fault;
use nlink::netlink::nftables::{Family, FilterHook, Priority, Rule, Transaction};

use super::Firewall;
use super::sets::NODES;
use crate::fabric::tunnel::{ID, match_outer};
use crate::netlink::Attempt;
use crate::nftables::filter;

const ARRIVING: &str = "tunnel-prerouting";
const LEAVING: &str = "tunnel-output";
const INPUT: &str = "tunnel-input";
const FORWARD: &str = "tunnel-forward";
pub(super) const CHAINS: [&str; 4] = [ARRIVING, LEAVING, INPUT, FORWARD];

impl Firewall {
    /// Lets `nodes`, and nobody else, send into the tunnel at `address`.
    pub async fn guard_tunnel(
        &mut self,
        address: Ipv4Addr,
        nodes: &BTreeSet<Ipv4Addr>,
    ) -> Result<(), Fault> {
        let what = || "write the rules that guard the tunnel";
        let nodes = nodes.iter().map(|&node| (node, node)).collect();
        self.fill(&[(NODES, nodes)]).await.to(what)?;
        if self.guards_tunnel != Some(true) {
            let batch = self.tunnel_chains().to(what)?;
            let batch = self.tunnel_rules(address).into_iter().fold(batch, Transaction::add_rule);
            batch.commit(&self.connection).await.to(what)?;
            self.guards_tunnel = Some(true);
        }
        Ok(())
    }

    pub async fn unguard_tunnel(&mut self) -> Result<(), Fault> {
        let what = || "remove the rules that guard the tunnel";
        if self.guards_tunnel == Some(false) {
            return Ok(());
        }
        let table = self.tag.table();
        if self.chains().await.to(what)?.iter().any(|name| CHAINS.contains(&name.as_str())) {
            let delete = |batch: Transaction, name| batch.del_chain(&table, name, Family::Inet);
            let batch = CHAINS.into_iter().fold(self.tunnel_chains().to(what)?, delete);
            batch.commit(&self.connection).await.to(what)?;
        }
        self.fill(&[(NODES, BTreeSet::new())]).await.to(what)?;
        self.guards_tunnel = Some(false);
        Ok(())
    }

    fn tunnel_chains(&self) -> nlink::Result<Transaction> {
        let chains = [
            (ARRIVING, filter(FilterHook::Prerouting, Priority::Raw)),
            (LEAVING, filter(FilterHook::Output, Priority::Raw)),
            (INPUT, filter(FilterHook::Input, Priority::Filter)),
            (FORWARD, filter(FilterHook::Forward, Priority::Filter)),
        ];
        self.empty_chains(self.connection.transaction(), chains)
    }

    fn tunnel_rules(&self, address: Ipv4Addr) -> [Rule; 5] {
        let from_node =
            |chain| self.outer(chain).match_saddr_in_set(NODES).match_daddr_v4(address, 32);
        [
            // What is not tracked is not translated, which has been known to break checksums.
            from_node(ARRIVING).notrack(),
            self.outer(LEAVING).match_daddr_in_set(NODES).notrack(),
            from_node(INPUT).accept(),
            self.outer(INPUT).drop(),
            // Masquerading would make a pod's forgery look like this node's own packet. This comes
            // after DNAT, so a Service is no way around it.
            self.outer(FORWARD).match_daddr_in_set(NODES).drop(),
        ]
    }

    fn outer(&self, chain: &str) -> Rule {
        match_outer(self.rule(chain), &ID.to_be_bytes()[1..])
    }
}
