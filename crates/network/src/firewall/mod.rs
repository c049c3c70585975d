//! A tag's nftables table.
//!
//! No rule names a pod. The guards match links by prefix and ask the routing table which address
//! belongs on which link, so starting a pod costs no transaction.

mod sets;
mod tunnel;

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::netlink::nftables::{
    BaseChain, Chain, CtState, Family, FibFlags, FilterHook, NatHook, PacketField, Priority, Rule,
    Transaction,
};
use nlink::{Connection, Nftables};

pub(crate) use self::sets::Ranges;
use self::sets::{REFUSED, ROUTED, SETS};
use crate::Namespace;
use crate::netlink::{self, Attempt};
use crate::nftables::{filter, refuse};
use crate::tag::Tag;

const MODULES: &str = "nft_chain_nat nft_ct nft_fib_inet nft_masq nft_reject_inet";

// Chains on a hook.
const GUARD: &str = "guard";
const PREROUTING: &str = "prerouting";
const FORWARD: &str = "forward";
const OUTPUT: &str = "output";
const POSTROUTING: &str = "postrouting";
// Chains that those jump to.
const SOURCE_CHECK: &str = "source-check";
const REFUSE: &str = "refuse";
const CHAINS: [&str; 7] = [GUARD, PREROUTING, FORWARD, OUTPUT, POSTROUTING, SOURCE_CHECK, REFUSE];

pub(crate) struct Firewall {
    connection: Connection<Nftables>,
    tag: Tag,
    /// Whether the tunnel's chains are there, if that is known.
    guards_tunnel: Option<bool>,
    /// In a tenant's router, pods may be of any range, and the border does the masquerading.
    pub is_router: bool,
}

impl Firewall {
    pub fn open(namespace: &Namespace, tag: Tag) -> Result<Self, Fault> {
        Ok(Self {
            connection: netlink::nftables(namespace)?,
            tag,
            guards_tunnel: None,
            is_router: false,
        })
    }

    /// Guards and masquerades `range`, which lies behind the tag's links and in which the host is
    /// `gateway`. An earlier daemon's table keeps what it knows of the cluster, and one transaction
    /// rewrites its rules in place, so no packet sees them half made.
    pub async fn install(&mut self, range: Ipv4Net, gateway: Ipv4Addr) -> Result<(), Fault> {
        self.guards_tunnel = None;
        match self.update(range, gateway).await {
            Ok(true) => Ok(()),
            _ => self.replace(range, gateway).await,
        }
    }

    /// False if there is no table, or it is not as we leave it.
    async fn update(&self, range: Ipv4Net, gateway: Ipv4Addr) -> nlink::Result<bool> {
        let table = self.tag.table();
        let known = |name: &String| CHAINS.iter().chain(&tunnel::CHAINS).any(|ours| ours == name);
        let sets = self.connection.list_sets_in(&table, Family::Inet).await?;
        let has_sets = SETS.iter().all(|name| sets.iter().any(|set| set.name == *name));
        if !has_sets || !self.chains().await?.iter().all(known) {
            return Ok(false);
        }
        let batch = self.connection.transaction().update_table(&table, Family::Inet, 0);
        self.ruleset(batch, range, gateway)?.commit(&self.connection).await.map(|()| true)
    }

    /// Writes the table afresh, with empty sets, whatever state it was in.
    pub async fn replace(&mut self, range: Ipv4Net, gateway: Ipv4Addr) -> Result<(), Fault> {
        let table = self.tag.table();
        let what = || format!("write the nftables table {table}");
        self.guards_tunnel = None;
        let mut batch = self.connection.transaction();
        let tables =
            netlink::dump(|| self.connection.list_tables_in(Family::Inet)).await.to(what)?;
        if tables.iter().any(|found| found.name == table) {
            batch = batch.del_table(&table, Family::Inet);
        }
        batch = batch.add_table(&table, Family::Inet);
        batch = SETS.iter().fold(batch, |batch, name| batch.add_set(self.set(name)));
        match self.ruleset(batch, range, gateway).to(what)?.commit(&self.connection).await {
            // The batch makes all that it refers to, so what is not found is a kind of expression.
            Err(error) if error.errno() == Some(libc::ENOENT) => {
                Err(Fault::new(Code::KernelFeatureMissing, format!("cannot {}", what()))
                    .caused_by(&error)
                    .fix(format!("run `modprobe -a {MODULES}`, or boot a kernel that has them")))
            }
            result => result.to(what),
        }
    }

    async fn chains(&self) -> nlink::Result<Vec<String>> {
        let table = self.tag.table();
        let list = || self.connection.list_chains_in(table.as_str(), Family::Inet);
        Ok(netlink::dump(list).await?.into_iter().map(|chain| chain.name).collect())
    }

    /// Whether the table has its rules. Notices are what tell of subtler damage.
    pub async fn is_whole(&self, range: Ipv4Net, gateway: Ipv4Addr) -> Result<bool, Fault> {
        let table = self.tag.table();
        let what = || format!("read the nftables table {table}");
        let rules = netlink::dump(|| self.connection.list_rules(&table, Family::Inet)).await;
        let rules = rules.to(what)?.into_iter().filter(|rule| CHAINS.contains(&&*rule.chain));
        Ok(rules.count() == self.rules(range, gateway).to(what)?.len())
    }

    /// Removes this table, and those of the tag's Services and policies.
    pub async fn remove(&self) -> Result<(), Fault> {
        let tables = netlink::dump(|| self.connection.list_tables()).await;
        for table in tables.to(|| "list the nftables tables")? {
            if self.tag.owns_table(&table.name) {
                let name = table.name.as_str();
                netlink::unless_gone(self.connection.del_table(name, table.family).await)
                    .to(|| format!("delete the nftables table {name}"))?;
            }
        }
        Ok(())
    }

    fn ruleset(
        &self,
        mut batch: Transaction,
        range: Ipv4Net,
        gateway: Ipv4Addr,
    ) -> nlink::Result<Transaction> {
        let table = self.tag.table();
        for name in [SOURCE_CHECK, REFUSE] {
            batch = batch.update_chain(self.chain(name)?).flush_chain(&table, name, Family::Inet);
        }
        // The guard runs before connection tracking. The filters run after every DNAT hook, so
        // they see only service addresses that no proxy translated.
        let chains = [
            (GUARD, filter(FilterHook::Prerouting, Priority::Raw)),
            (PREROUTING, filter(FilterHook::Prerouting, Priority::Filter)),
            (FORWARD, filter(FilterHook::Forward, Priority::Filter)),
            (OUTPUT, filter(FilterHook::Output, Priority::Filter)),
            (POSTROUTING, BaseChain::nat(NatHook::Postrouting, Priority::SrcNat)),
        ];
        let batch = self.empty_chains(batch, chains)?;
        Ok(self.rules(range, gateway)?.into_iter().fold(batch, Transaction::add_rule))
    }

    fn empty_chains(
        &self,
        batch: Transaction,
        chains: impl IntoIterator<Item = (&'static str, BaseChain)>,
    ) -> nlink::Result<Transaction> {
        // Unlike `add`, `update` accepts what exists and makes what does not.
        chains.into_iter().try_fold(batch, |batch, (name, hook)| {
            let batch = batch.update_chain(self.chain(name)?.base(hook));
            Ok(batch.flush_chain(&self.tag.table(), name, Family::Inet))
        })
    }

    fn chain(&self, name: &str) -> nlink::Result<Chain> {
        Ok(Chain::new(self.tag.table().as_str(), name)?.family(Family::Inet))
    }

    fn rules(&self, range: Ipv4Net, gateway: Ipv4Addr) -> nlink::Result<Vec<Rule>> {
        let ours = self.tag.link_prefix();
        let (network, length) = (range.network(), range.prefix_len());

        let to_set =
            |chain, set| self.rule(chain).match_in_interval_set(PacketField::Ip4Daddr, set);
        let sources = if self.is_router { Ipv4Net::default() } else { range };
        let mut rules = vec![
            self.rule(GUARD).match_iif_prefix(&ours).try_goto(SOURCE_CHECK)?,
            // With `route_localnet`, which kube-proxy sets, the kernel would deliver these.
            self.rule(SOURCE_CHECK).match_daddr_v4(Ipv4Addr::new(127, 0, 0, 0), 8).drop(),
            self.rule(SOURCE_CHECK).match_fib_missing(FibFlags::SADDR | FibFlags::IIF).drop(),
            self.rule(SOURCE_CHECK)
                .match_saddr_v4(sources.network(), sources.prefix_len())
                .accept(),
            // This takes all of IPv6, and with it router advertisements.
            self.rule(SOURCE_CHECK).drop(),
            // The range's unreachable route would answer too, but only once a second.
            self.rule(PREROUTING)
                .match_ct_state(CtState::NEW)
                .match_daddr_v4(network, length)
                .match_daddr_v4_not(gateway, 32)
                .match_fib_missing(FibFlags::DADDR)
                .try_goto(REFUSE)?,
            // Between this node's pods, no set is consulted.
            self.rule_to(FORWARD, range).accept(),
            to_set(FORWARD, ROUTED).accept(),
            to_set(FORWARD, REFUSED).try_goto(REFUSE)?,
            self.rule_to(OUTPUT, range).accept(),
            to_set(OUTPUT, ROUTED).accept(),
            to_set(OUTPUT, REFUSED).try_goto(REFUSE)?,
        ];
        rules.extend(refuse(self.rule(REFUSE)));
        let masquerading = [
            // The answer to any other source would not come back through the tunnel.
            self.rule(POSTROUTING)
                .match_oif(&self.tag.tunnel())
                .match_saddr_v4_not(network, length)
                .masquerade(),
            to_set(POSTROUTING, ROUTED).accept(),
            self.rule(POSTROUTING)
                .match_saddr_v4(network, length)
                .match_daddr_v4_not(network, length)
                .masquerade(),
        ];
        rules.extend(masquerading.into_iter().filter(|_| !self.is_router));
        Ok(rules)
    }

    fn rule(&self, chain: &str) -> Rule {
        Rule::new(&self.tag.table(), chain).family(Family::Inet)
    }

    fn rule_to(&self, chain: &str, range: Ipv4Net) -> Rule {
        self.rule(chain).match_daddr_v4(range.network(), range.prefix_len())
    }
}
