//! A tag's nftables table.
//!
//! No rule names a pod. The guards match links by prefix and ask the routing table which address
//! belongs on which link, so starting a pod costs no transaction.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::netlink::nftables::{
    BaseChain, Chain, ChainName, CtState, Family, FibFlags, FilterHook, NatHook, Priority, Rule,
    Transaction,
};
use nlink::{Connection, Nftables};

use crate::Namespace;
use crate::netlink::{self, Attempt};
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
// Chains that only `set_cluster_ranges` fills.
const POD_RANGES: &str = "pod-ranges";
const SERVICE_RANGES: &str = "service-ranges";

pub(crate) struct Firewall {
    connection: Connection<Nftables>,
    tag: Tag,
}

impl Firewall {
    pub fn open(namespace: &Namespace, tag: Tag) -> Result<Self, Fault> {
        let connection = Connection::new_in(namespace.as_fd()).to(|| "reach nftables")?;
        Ok(Self { connection, tag })
    }

    /// Guards and masquerades `range`, which lies behind the tag's links and in which the host is
    /// `gateway`. One transaction rewrites the rules in place, so no packet sees them half made.
    pub async fn install(&self, range: Ipv4Net, gateway: Ipv4Addr) -> Result<(), Fault> {
        let table = self.tag.table();
        let what = || format!("write the nftables table {table}");
        let batch = self.ruleset(range, gateway).to(what)?;
        match batch.commit(&self.connection).await {
            // The batch makes all that it refers to, so what is not found is a kind of expression.
            Err(error) if error.errno() == Some(libc::ENOENT) => {
                Err(Fault::new(Code::KernelFeatureMissing, format!("cannot {}", what()))
                    .caused_by(&error)
                    .fix(format!("run `modprobe -a {MODULES}`, or boot a kernel that has them")))
            }
            result => result.to(what),
        }
    }

    pub async fn set_cluster_ranges(
        &self,
        pods: &[Ipv4Net],
        services: &[Ipv4Net],
    ) -> Result<(), Fault> {
        let table = self.tag.table();
        let what = || format!("write the cluster's ranges to the nftables table {table}");
        let refuse = ChainName::new(REFUSE).to(what)?;
        let kept = pods.iter().map(|&range| self.rule_to(POD_RANGES, range).accept());
        let refused =
            services.iter().map(|&range| self.rule_to(SERVICE_RANGES, range).goto(refuse.clone()));
        let batch = self
            .connection
            .transaction()
            .flush_chain(&table, POD_RANGES, Family::Inet)
            .flush_chain(&table, SERVICE_RANGES, Family::Inet);
        let batch = kept.chain(refused).fold(batch, Transaction::add_rule);
        batch.commit(&self.connection).await.to(what)
    }

    /// Another table's chain that drops what is forwarded, and has no rule about the tag's links.
    /// An accept in our own table could not overrule it.
    pub async fn obstacle(&self) -> Option<Fault> {
        const FORWARD_HOOK: u32 = 2;
        const DROP: u32 = 0;
        let prefix = self.tag.link_prefix();
        for chain in self.connection.list_chains().await.ok()? {
            let sees_pods = matches!(chain.family, Family::Ip | Family::Inet);
            if !sees_pods || (chain.hook, chain.policy) != (Some(FORWARD_HOOK), Some(DROP)) {
                continue;
            }
            let rules = self.connection.list_rules(&chain.table, chain.family).await.ok()?;
            let mut expressions =
                rules.iter().flat_map(|rule| rule.expression_bytes.windows(prefix.len()));
            if expressions.any(|bytes| bytes == prefix.as_bytes()) {
                continue;
            }
            let (table, name) = (&chain.table, &chain.name);
            let fix = match chain.family {
                Family::Ip if table == "filter" => format!(
                    "iptables -I FORWARD -i {prefix}+ -j ACCEPT && iptables -I FORWARD -o {prefix}+ \
                     -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
                ),
                _ => format!(
                    "add to that chain `iifname \"{prefix}*\" accept` and \
                     `oifname \"{prefix}*\" ct state established,related accept`"
                ),
            };
            let summary =
                "this host's firewall drops what pods send to each other and to the outside";
            let evidence = format!("the chain {name} of the table {table} has the policy drop");
            return Some(
                Fault::new(Code::HostFirewallRejectsPodTraffic, summary)
                    .evidence(evidence)
                    .fix(fix),
            );
        }
        None
    }

    pub async fn remove(&self) -> Result<(), Fault> {
        let table = self.tag.table();
        netlink::unless_gone(self.connection.del_table(table.as_str(), Family::Inet).await)
            .to(|| format!("delete the nftables table {table}"))
    }

    fn ruleset(&self, range: Ipv4Net, gateway: Ipv4Addr) -> nlink::Result<Transaction> {
        let table = self.tag.table();
        let chain = |name| Chain::new(table.as_str(), name).map(|chain| chain.family(Family::Inet));
        // Unlike `add`, `update` accepts what exists and makes what does not.
        let mut batch = self.connection.transaction().update_table(&table, Family::Inet, 0);
        for name in [POD_RANGES, SERVICE_RANGES] {
            batch = batch.update_chain(chain(name)?);
        }
        for name in [SOURCE_CHECK, REFUSE] {
            batch = batch.update_chain(chain(name)?).flush_chain(&table, name, Family::Inet);
        }
        // The guard runs before connection tracking. The filters run after every DNAT hook, so
        // they see only service addresses that no proxy translated.
        for (name, hook) in [
            (GUARD, BaseChain::filter(FilterHook::Prerouting, Priority::Raw)),
            (PREROUTING, BaseChain::filter(FilterHook::Prerouting, Priority::Filter)),
            (FORWARD, BaseChain::filter(FilterHook::Forward, Priority::Filter)),
            (OUTPUT, BaseChain::filter(FilterHook::Output, Priority::Filter)),
            (POSTROUTING, BaseChain::nat(NatHook::Postrouting, Priority::SrcNat)),
        ] {
            batch =
                batch.update_chain(chain(name)?.base(hook)).flush_chain(&table, name, Family::Inet);
        }
        Ok(self.rules(range, gateway)?.into_iter().fold(batch, Transaction::add_rule))
    }

    fn rules(&self, range: Ipv4Net, gateway: Ipv4Addr) -> nlink::Result<Vec<Rule>> {
        let ours = self.tag.link_prefix();
        let (network, length) = (range.network(), range.prefix_len());
        let from_range = |chain| self.rule(chain).match_saddr_v4(network, length);
        Ok(vec![
            self.rule(GUARD).match_iif_prefix(&ours).try_goto(SOURCE_CHECK)?,
            // With `route_localnet`, which kube-proxy sets, the kernel would deliver these.
            self.rule(SOURCE_CHECK).match_daddr_v4(Ipv4Addr::new(127, 0, 0, 0), 8).drop(),
            self.rule(SOURCE_CHECK).match_fib_missing(FibFlags::SADDR | FibFlags::IIF).drop(),
            from_range(SOURCE_CHECK).accept(),
            // This takes all of IPv6, and with it router advertisements.
            self.rule(SOURCE_CHECK).drop(),
            // The range's unreachable route would answer too, but only once a second.
            self.rule_to(PREROUTING, range)
                .match_daddr_v4_not(gateway, 32)
                .match_ct_state(CtState::NEW)
                .match_fib_missing(FibFlags::DADDR)
                .try_goto(REFUSE)?,
            self.rule(FORWARD).match_iif_prefix(&ours).try_jump(SERVICE_RANGES)?,
            self.rule(OUTPUT).try_jump(SERVICE_RANGES)?,
            // ICMP errors are rate-limited, and resets are not.
            self.rule(REFUSE).reject_tcp_reset(),
            self.rule(REFUSE).reject(),
            from_range(POSTROUTING).try_jump(POD_RANGES)?,
            from_range(POSTROUTING).match_daddr_v4_not(network, length).masquerade(),
        ])
    }

    fn rule(&self, chain: &str) -> Rule {
        Rule::new(&self.tag.table(), chain).family(Family::Inet)
    }

    fn rule_to(&self, chain: &str, range: Ipv4Net) -> Rule {
        self.rule(chain).match_daddr_v4(range.network(), range.prefix_len())
    }
}
