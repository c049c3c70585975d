//! Reads other programs' nftables tables, iptables-nft's among them, and evaluates their rules.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use berth_fault::Fault;
use nlink::netlink::attr::AttrIter;
use nlink::netlink::nftables::{
    CmpOp, CtKey, Family, FibFlags, FibResult, MetaKey, PayloadBase, RangeOp, Register, RuleExpr,
    SetElement, SetElementData, Verdict,
};
use nlink::{Connection, Nftables};

use super::packet::{Hook, Packet, SOME_PORT, State, padded};
use super::{Action, Chain, Kind, Table, xtables};
use crate::Namespace;
use crate::netlink::{self, Attempt};

type Sets = BTreeMap<String, Vec<SetElement>>;

pub(super) async fn read(namespace: &Namespace) -> Result<Vec<Table>, Fault> {
    const DORMANT: u32 = 1;
    let read = async {
        let connection = Connection::<Nftables>::new_in(namespace.as_fd())?;
        let mut tables = Vec::new();
        for table in netlink::dump(|| connection.list_tables()).await? {
            let sees_pods = matches!(table.family, Family::Ip | Family::Inet);
            if sees_pods && table.flags & DORMANT == 0 && !table.name.starts_with("berth-") {
                tables.extend(read_table(&connection, &table.name, table.family).await?);
            }
        }
        nlink::Result::Ok(tables)
    };
    read.await.to(|| "read the host's firewall")
}

/// `None` if it has no chain on a hook that matters.
async fn read_table(
    connection: &Connection<Nftables>,
    name: &str,
    family: Family,
) -> nlink::Result<Option<Table>> {
    const DROP: u32 = 0;
    let mut chains = BTreeMap::new();
    for chain in netlink::dump(|| connection.list_chains_in(name, family)).await? {
        let mut hooks = [Hook::Input, Hook::Forward].into_iter();
        let hook = hooks.find(|&hook| chain.hook == Some(hook as u32));
        let drops_by_default = chain.policy == Some(DROP);
        chains.insert(chain.name, Chain { hook, drops_by_default, rules: Vec::new() });
    }
    if chains.values().all(|chain| chain.hook.is_none()) {
        return Ok(None);
    }
    let mut sets = Sets::new();
    for set in netlink::dump(|| connection.list_sets_in(name, family)).await? {
        let elements = netlink::dump(|| connection.list_set_elements(name, &set.name, family));
        sets.insert(set.name.clone(), elements.await?);
    }
    let sets = Arc::new(sets);
    for rule in netlink::dump(|| connection.list_rules(name, family)).await? {
        if let Some(chain) = chains.get_mut(&rule.chain) {
            let (expressions, sets) = (rule.expressions(), sets.clone());
            chain.rules.push(Box::new(move |packet| evaluate(&expressions, &sets, packet)));
        }
    }
    Ok(Some(Table { name: name.into(), kind: Kind::Nftables { family: family.name() }, chains }))
}

fn evaluate(expressions: &[RuleExpr], sets: &Sets, packet: &Packet) -> Option<Action> {
    let mut registers = BTreeMap::<u32, Vec<u8>>::new();
    let slot = |register: &Register| register.canonical().wire();
    for expression in expressions {
        let load = |register| registers.get(&slot(register));
        let holds = match expression {
            RuleExpr::Verdict(verdict) => return action(verdict),
            RuleExpr::Reject { .. } => return Some(Action::Reject),
            RuleExpr::Counter { .. } | RuleExpr::Log(_) => true,
            RuleExpr::Cmp { sreg, op, data, .. } => {
                let order = load(sreg)?.get(..data.len())?.cmp(data);
                match op {
                    CmpOp::Eq => order.is_eq(),
                    CmpOp::Neq => order.is_ne(),
                    CmpOp::Lt => order.is_lt(),
                    CmpOp::Lte => order.is_le(),
                    CmpOp::Gt => order.is_gt(),
                    _ => order.is_ge(),
                }
            }
            RuleExpr::Range { sreg, op, from, to, .. } => {
                (from..=to).contains(&load(sreg)?) == (*op == RangeOp::Eq)
            }
            RuleExpr::Lookup { set, sreg, invert, .. } => {
                let key = load(sreg)?.as_slice();
                let found = sets.get(set)?.iter().find(|element| {
                    (element.key()..=element.key_end().unwrap_or(element.key())).contains(&key)
                });
                if let Some(SetElementData::Verdict(verdict)) = found.and_then(SetElement::data) {
                    return action(verdict);
                }
                found.is_some() != *invert
            }
            RuleExpr::Bitwise { sreg, dreg, mask, xor, .. } => {
                let bytes = load(sreg)?.iter().zip(mask).zip(xor);
                let value = bytes.map(|((byte, mask), xor)| byte & mask ^ xor).collect();
                registers.insert(slot(dreg), value);
                true
            }
            RuleExpr::Unknown { name, data, .. } => {
                let attribute = |wanted| AttrIter::new(data).find(|&(kind, _)| kind == wanted);
                let (extension, info) = (xtables::text(attribute(1)?.1), attribute(3)?.1);
                match name.as_str() {
                    "match" => xtables::matches(&extension, info, packet)?,
                    "target" => return xtables::target(&extension),
                    _ => return None,
                }
            }
            other => {
                let (register, value) = fetch(other, packet)?;
                registers.insert(slot(register), value);
                true
            }
        };
        if !holds {
            return None;
        }
    }
    None
}

/// What an expression loads from the packet, and where to.
fn fetch<'a>(expression: &'a RuleExpr, packet: &Packet) -> Option<(&'a Register, Vec<u8>)> {
    let word = |value: u32| value.to_ne_bytes().to_vec();
    Some(match expression {
        RuleExpr::Meta { dreg, key, .. } => {
            let value = match key {
                MetaKey::IifName => padded(&packet.from.link),
                MetaKey::OifName => padded(&packet.to.link),
                MetaKey::Iif => word(packet.from.index),
                MetaKey::Oif => word(packet.to.index),
                MetaKey::NfProto => vec![Family::Ip as u8],
                MetaKey::L4Proto => vec![packet.protocol],
                MetaKey::Mark => word(0),
                _ => return None,
            };
            (dreg, value)
        }
        RuleExpr::Ct { dreg, key, .. } => {
            let value = match (key, packet.state) {
                (CtKey::State, State::Established) => 1 << 1,
                (CtKey::State, State::New | State::Translated) => 1 << 3,
                (CtKey::State, State::Untracked) => 1 << 6,
                (CtKey::Status, State::Translated) => 1 << 5,
                (CtKey::Status | CtKey::Mark, _) => 0,
                _ => return None,
            };
            (dreg, word(value))
        }
        RuleExpr::Payload { dreg, base, offset, len, .. } => {
            let (from, to) = (packet.from.address.octets(), packet.to.address.octets());
            let start = [0x45, 0, 0, 60, 0, 0, 0x40, 0, 64, packet.protocol, 0, 0];
            let header = match base {
                PayloadBase::Network => [&start[..], &from, &to].concat(),
                PayloadBase::Transport => [SOME_PORT, packet.port].map(u16::to_be_bytes).concat(),
                _ => return None,
            };
            (dreg, header.get(*offset as usize..)?.get(..*len as usize)?.to_vec())
        }
        RuleExpr::Fib { dreg, result: FibResult::AddrType, flags, .. }
            if *flags == FibFlags::DADDR =>
        {
            (dreg, word(xtables::destination_type(packet).into()))
        }
        _ => return None,
    })
}

fn action(verdict: &Verdict) -> Option<Action> {
    match verdict {
        Verdict::Accept => Some(Action::Accept),
        Verdict::Drop => Some(Action::Drop),
        Verdict::Return => Some(Action::Return),
        Verdict::JumpTo(chain) => Some(Action::Jump(chain.to_string())),
        Verdict::GotoTo(chain) => Some(Action::Goto(chain.to_string())),
        _ => None,
    }
}
