//! What the tables of the firewall, Services, policies and tenants are all made of.

use nlink::netlink::nftables::{
    BaseChain, CmpOp, Expr, Family, FilterHook, MetaKey, PayloadBase, Policy, Priority, Register,
    Rule, Set, SetElement, Transaction,
};

/// Offsets in the IPv4 header.
pub(crate) const SOURCE: u32 = 12;
pub(crate) const DESTINATION: u32 = 16;

/// A set's elements are one attribute of a message, which holds 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 500;

/// Deletes the table, whether or not there is one.
pub(crate) fn delete_table(batch: Transaction, name: &str) -> Transaction {
    // Unlike `add`, `update` accepts a table that exists, and there is then one to delete.
    batch.update_table(name, Family::Inet, 0).del_table(name, Family::Inet)
}

pub(crate) fn add_elements(batch: Transaction, set: &Set, elements: &[SetElement]) -> Transaction {
    let messages = elements.chunks(ELEMENTS_PER_MESSAGE);
    messages.fold(batch, |batch, some| batch.add_set_elements(set, some))
}

pub(crate) fn delete_elements(
    batch: Transaction,
    set: &Set,
    elements: &[SetElement],
) -> Transaction {
    let messages = elements.chunks(ELEMENTS_PER_MESSAGE);
    messages.fold(batch, |batch, some| batch.del_set_elements(set, some))
}

pub(crate) fn filter(hook: FilterHook, priority: Priority) -> BaseChain {
    BaseChain::filter(hook, priority).policy(Policy::Accept)
}

/// Refuses what `rule` matches. ICMP errors are rate-limited, and resets are not.
pub(crate) fn refuse(rule: Rule) -> Vec<Rule> {
    vec![rule.clone().reject_tcp_reset(), rule.reject()]
}

/// An `inet` table sees IPv6 too, so this must come before [`load_address`].
pub(crate) fn match_ipv4(rule: Rule) -> Rule {
    let register = Register::R0;
    let rule = rule.expr(Expr::Meta { dreg: register, key: MetaKey::NfProto });
    rule.expr(Expr::Cmp { sreg: register, op: CmpOp::Eq, data: vec![Family::Ip as u8] })
}

/// `offset` is [`SOURCE`] or [`DESTINATION`].
pub(crate) fn load_address(offset: u32, dreg: Register) -> Expr {
    Expr::Payload { dreg, base: PayloadBase::Network, offset, len: 4 }
}

/// The destination's. nlink has no field for SCTP's, but TCP, UDP and SCTP keep it in one place.
pub(crate) fn load_port(dreg: Register) -> Expr {
    Expr::Payload { dreg, base: PayloadBase::Transport, offset: 2, len: 2 }
}
