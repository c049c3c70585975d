//! The table's fixed part, and each [`Rule`] in nftables' terms.
//!
//! Every hook comes after DNAT, so a Service's address is never seen here. Each direction has base
//! chains of its own: an accept ends only its own chain, and a packet must get through both.

use nlink::netlink::nftables::{
    self as nft, BaseChain, Chain, CtState, Expr, Family, FilterHook, LookupExpr, PacketField,
    Priority, RangeOp, Register, Set, SetKeyType, Transaction,
};

use super::{Blocks, Direction, Group, Peer, Ports, Rule};
use crate::nftables::{DESTINATION, load_address, load_port};

/// The most that a rule's comment can hold.
const COMMENT_LENGTH: usize = 127;

pub(super) struct Table(pub String);

impl Direction {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    /// Where a packet has the filtered address, and where its peer's.
    fn fields(self) -> (PacketField, PacketField) {
        match self {
            Self::Ingress => (PacketField::Ip4Daddr, PacketField::Ip4Saddr),
            Self::Egress => (PacketField::Ip4Saddr, PacketField::Ip4Daddr),
        }
    }
}

impl Table {
    /// Makes a table that lets everything pass.
    pub fn create(&self, batch: Transaction) -> nlink::Result<Transaction> {
        let selves = self.selves();
        let mut batch = batch.add_table(&self.0, Family::Inet).add_set(selves.clone());
        for direction in Direction::BOTH {
            let filters = self.filters(direction);
            batch = batch.add_set(filters.clone());
            for (hook, name) in [(FilterHook::Forward, "forward"), (FilterHook::Input, "input")] {
                let name = format!("{}-{name}", direction.name());
                let exempt = match hook {
                    FilterHook::Input => self.rule(&name).match_iif("lo"),
                    _ => self.rule(&name).match_concat_in_set(
                        &[PacketField::Ip4Saddr, PacketField::Ip4Daddr],
                        selves.name(),
                    ),
                };
                let known = CtState::ESTABLISHED | CtState::RELATED;
                batch = batch
                    .add_chain(self.chain(&name)?.base(BaseChain::filter(hook, Priority::Filter)))
                    .add_rule(self.rule(&name).match_ct_state(known).accept())
                    .add_rule(exempt.accept())
                    .add_rule(self.rule(&name).vmap(direction.fields().0, filters.name()));
            }
        }
        Ok(batch)
    }

    /// From each filtered address to its chain.
    pub fn filters(&self, direction: Direction) -> Set {
        self.set(direction.name(), SetKeyType::Ipv4Addr).vmap()
    }

    /// Each filtered address paired with itself, since a rule cannot compare two fields.
    pub fn selves(&self) -> Set {
        self.set("selves", SetKeyType::Concat(vec![SetKeyType::Ipv4Addr; 2]))
    }

    pub fn group(&self, group: Group) -> Set {
        match group {
            Group::Addresses(id) => self.set(&format!("pods-{id}"), SetKeyType::Ipv4Addr),
            Group::Sockets(id) => {
                let key = vec![SetKeyType::Ipv4Addr, SetKeyType::InetService];
                self.set(&format!("ports-{id}"), SetKeyType::Concat(key))
            }
        }
    }

    pub fn blocks(&self, name: &str) -> Set {
        self.set(name, SetKeyType::Ipv4Addr).interval()
    }

    /// Makes the chain of one filter. `set_of` names the set that holds some blocks.
    pub fn add_filter<'a>(
        &self,
        batch: Transaction,
        name: &str,
        direction: Direction,
        rules: &[Rule],
        set_of: impl Fn(&Blocks) -> &'a str,
    ) -> nlink::Result<Transaction> {
        let (_, peer) = direction.fields();
        let lower = |rule: &Rule| {
            let comment: String =
                rule.comment.chars().filter(char::is_ascii_graphic).take(COMMENT_LENGTH).collect();
            let any = self.rule(name).comment(&comment);
            let with_peer = match &rule.peer {
                Peer::Any => any,
                Peer::Blocks(blocks) => any.match_in_interval_set(peer, set_of(blocks)),
                Peer::Group(group) => any.match_in_set(peer, self.group(*group).name()),
            };
            let whole = self.match_ports(with_peer, rule.ports);
            if rule.allows { whole.accept() } else { whole.drop() }
        };
        let rules = rules.iter().map(lower).chain([self.rule(name).drop()]);
        Ok(rules.fold(batch.add_chain(self.chain(name)?), Transaction::add_rule))
    }

    fn match_ports(&self, rule: nft::Rule, ports: Ports) -> nft::Rule {
        match ports {
            Ports::All => rule,
            Ports::Range { protocol, first, last } => {
                let [from, to] = [first, last].map(|port| port.to_be_bytes().to_vec());
                let range = Expr::Range { sreg: Register::R0, op: RangeOp::Eq, from, to };
                rule.match_l4proto(protocol as u8).expr(load_port(Register::R0)).expr(range)
            }
            Ports::Listed(protocol, group) => rule
                .then(nft::Match::eq(nft::Field::NfProto, Family::Ip as u8))
                .match_l4proto(protocol as u8)
                .expr(load_address(DESTINATION, Register::R0))
                .expr(load_port(Register::Reg32_01))
                .expr(Expr::Lookup(LookupExpr::new(self.group(group).name(), Register::R0))),
        }
    }

    fn set(&self, name: &str, key: SetKeyType) -> Set {
        Set::new(&self.0, name).family(Family::Inet).key_type(key)
    }

    fn chain(&self, name: &str) -> nlink::Result<Chain> {
        Ok(Chain::new(self.0.as_str(), name)?.family(Family::Inet))
    }

    fn rule(&self, chain: &str) -> nft::Rule {
        nft::Rule::new(&self.0, chain).family(Family::Inet)
    }
}
