//! What may leave a tenant's VPC, and a note of what has tried to.

use std::net::Ipv4Addr;
use std::time::Duration;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::netlink::nftables::{
    BaseChain, CmpOp, CtDirection, DynsetExpr, DynsetOp, Expr, Family, FibFlags, FilterHook,
    MetaKey, NatHook, PacketField, Priority, Register, RtKey, Rule, Set, SetElement, SetKeyType,
};

use super::table::{REFUSE, Table};
use super::{API_SERVER, GATEWAY};
use crate::netlink::{self, Attempt, ipv4};
use crate::nftables::{DESTINATION, SOURCE, filter, load_address, match_ipv4};
use crate::ranges::RESERVED;
use crate::tag::Tag;
use crate::veth::INNER_NAME as UPLINK;
use crate::{Namespace, overlap};

const fn net(a: u8, b: u8, prefix_len: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, 0, 0), prefix_len)
}

const LINK_LOCAL: Ipv4Net = net(169, 254, 16);
const PRIVATE: [Ipv4Net; 4] =
    [net(10, 0, 8), net(100, 64, 10), net(172, 16, 12), net(192, 168, 16)];

const EXITS: &str = "exits";

/// A note lasts this long, and a full set takes no more. So a scan makes few events.
const NOTE_LIFETIME: Duration = Duration::from_secs(60);
const NOTES: u32 = 32;

/// Why a packet was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    ForgedSource,
    LinkLocal,
    NodeServices,
    Outside,
}

/// A refusal of the last minute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Refused {
    pub breach: Breach,
    /// The true address of the pod, or that of the router if the node was dialling.
    pub sender: Ipv4Addr,
    /// The destination, or the source if that was forged.
    pub address: Ipv4Addr,
}

impl Breach {
    const ALL: [Self; 4] = [Self::ForgedSource, Self::LinkLocal, Self::NodeServices, Self::Outside];

    fn set(self) -> &'static str {
        match self {
            Self::ForgedSource => "forged",
            Self::LinkLocal => "link-local",
            Self::NodeServices => "node",
            Self::Outside => "outside",
        }
    }

    /// A rule stops at a full set, so this must be followed by another that refuses.
    fn note(self, rule: Rule) -> Rule {
        let (first, second) = (Register::R0, Register::Reg32_01);
        let key = match self {
            Self::ForgedSource => {
                [Expr::Meta { dreg: first, key: MetaKey::Iif }, load_address(SOURCE, second)]
            }
            _ => [load_address(SOURCE, first), load_address(DESTINATION, second)],
        };
        let rule = key.into_iter().fold(match_ipv4(rule), Rule::expr);
        rule.expr(DynsetExpr::new(DynsetOp::Add, self.set(), first))
    }

    fn refuse(self, rule: Rule) -> nlink::Result<[Rule; 2]> {
        Ok([self.note(rule.clone()), rule.try_goto(REFUSE)?])
    }
}

/// Where pods may go: public addresses and `granted` networks, but none of `barred`.
pub fn exits(granted: &[Ipv4Net], barred: &[Ipv4Net]) -> Vec<Ipv4Net> {
    let open = [without(vec![Ipv4Net::default()], &PRIVATE), granted.into()].concat();
    without(Ipv4Net::aggregate(&open), &[&RESERVED, barred].concat())
}

fn without(mut ranges: Vec<Ipv4Net>, holes: &[Ipv4Net]) -> Vec<Ipv4Net> {
    let mut left = Vec::new();
    while let Some(range) = ranges.pop() {
        if !holes.iter().any(|&hole| overlap(hole, range)) {
            left.push(range);
        } else if !holes.iter().any(|hole| hole.contains(&range)) {
            ranges.extend(range.subnets(range.prefix_len() + 1).into_iter().flatten());
        }
    }
    Ipv4Net::aggregate(&left)
}

/// It does not begin with the VPC's tag, so that it stays when the VPC moves to another range.
pub(super) fn name(tag: Tag) -> String {
    format!("border-{}", tag.table())
}

/// `node` is the node's own address, which the router has too.
pub(super) fn table(tag: Tag, node: Ipv4Addr, exits: &[Ipv4Net]) -> Result<Table, Fault> {
    let mut table = Table::new(name(tag));
    let exits =
        exits.iter().map(|range| SetElement::ipv4_range(range.network(), range.broadcast()));
    table.set(EXITS, |set| set.key_type(SetKeyType::Ipv4Addr).interval(), exits.collect());
    for breach in Breach::ALL {
        let sender = match breach {
            Breach::ForgedSource => SetKeyType::IfIndex,
            _ => SetKeyType::Ipv4Addr,
        };
        let key = SetKeyType::Concat(vec![sender, SetKeyType::Ipv4Addr]);
        let shape = |set: Set| set.key_type(key).dynamic().timeout(NOTE_LIFETIME).size(NOTES);
        table.set(breach.set(), shape, Vec::new());
    }

    table.chain("from-pods", None, |rule| {
        // The VPC's own guard, which comes next, drops these.
        let forged = rule().match_fib_missing(FibFlags::SADDR | FibFlags::IIF);
        Ok(vec![Breach::ForgedSource.note(forged)])
    })?;
    let earliest = Priority::from_i32(Priority::Raw.to_i32() - 1);
    table.chain("arriving", Some(filter(FilterHook::Prerouting, earliest)), |rule| {
        Ok(vec![rule().match_iif_prefix(&tag.link_prefix()).try_goto("from-pods")?])
    })?;
    table.chain("input", Some(filter(FilterHook::Input, Priority::Filter)), |rule| {
        let to_node = rule().match_ct_direction(CtDirection::Original).match_daddr_v4(node, 32);
        Ok(Breach::NodeServices.refuse(to_node)?.into())
    })?;

    // These come after DNAT, so neither a Service nor an EndpointSlice is a way around them.
    table.chain("leaving", None, |rule| {
        let to_api = rule().match_daddr_v4(*API_SERVER.ip(), 32).match_tcp_dport(API_SERVER.port());
        let link_local = rule().match_daddr_v4(LINK_LOCAL.network(), LINK_LOCAL.prefix_len());
        let mut rules =
            vec![rule().match_ct_direction(CtDirection::Reply).accept(), to_api.accept()];
        rules.extend(Breach::LinkLocal.refuse(link_local)?);
        Ok(rules)
    })?;
    table.chain("forward", Some(filter(FilterHook::Forward, Priority::Filter)), |rule| {
        let mut rules = vec![
            rule().match_oif_not(UPLINK).accept(),
            rule().try_jump("leaving")?,
            rule().match_in_interval_set(PacketField::Ip4Daddr, EXITS).accept(),
        ];
        rules.extend(Breach::Outside.refuse(rule())?);
        Ok(rules)
    })?;
    table.chain("output", Some(filter(FilterHook::Output, Priority::Filter)), |rule| {
        // Here `oif` would tell of the address before DNAT.
        let (register, gateway) = (Register::R0, GATEWAY.octets().into());
        let stays = rule()
            .expr(Expr::Rt { dreg: register, key: RtKey::Nexthop4 })
            .expr(Expr::Cmp { sreg: register, op: CmpOp::Neq, data: gateway });
        let mut rules = vec![stays.accept(), rule().try_jump("leaving")?];
        rules.extend(Breach::Outside.refuse(rule())?);
        Ok(rules)
    })?;
    let last = BaseChain::nat(NatHook::Postrouting, Priority::SrcNat);
    table
        .chain("postrouting", Some(last), |rule| Ok(vec![rule().match_oif(UPLINK).masquerade()]))?;
    Ok(table)
}

pub(super) async fn refusals(router: &Namespace, tag: Tag) -> Result<Vec<Refused>, Fault> {
    let (connection, table) = (netlink::nftables(router)?, name(tag));
    let mut all = Vec::new();
    for breach in Breach::ALL {
        let list = || connection.list_set_elements(&table, breach.set(), Family::Inet);
        for note in netlink::dump(list).await.to(|| format!("read the table {table}"))? {
            let &[sender, address] = note.key().as_chunks().0 else { continue };
            let sender = match breach {
                Breach::ForgedSource => pod_behind(router, u32::from_ne_bytes(sender)).await?,
                _ => Some(sender.into()),
            };
            all.extend(sender.map(|sender| Refused { breach, sender, address: address.into() }));
        }
    }
    Ok(all)
}

async fn pod_behind(router: &Namespace, link: u32) -> Result<Option<Ipv4Addr>, Fault> {
    let links = netlink::links(router)?;
    let routes = netlink::dump(|| links.get_routes()).await.to(|| "list the router's routes")?;
    let ours = routes.iter().filter(|route| netlink::is_ours(route));
    Ok(ours.filter(|route| route.oif() == Some(link)).find_map(|route| ipv4(route.destination())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_opens_a_private_network_but_nothing_that_is_barred() {
        let nets = |all: &[&str]| all.iter().map(|it| it.parse().unwrap()).collect::<Vec<_>>();
        let granted = nets(&["10.1.0.0/16", "169.254.0.0/16"]);
        let exits = exits(&granted, &nets(&["10.1.2.3/32", "203.0.113.0/24"]));
        let is_open =
            |text: &str| exits.iter().any(|it| it.contains(&text.parse::<Ipv4Addr>().unwrap()));
        assert!(["10.1.2.2", "10.1.2.4", "198.51.100.1", "11.0.0.0"].into_iter().all(is_open));
        let closed =
            ["10.1.2.3", "10.2.0.1", "203.0.113.9", "169.254.1.1", "100.64.0.1", "224.0.0.1"];
        assert!(!closed.into_iter().any(is_open));
    }
}
