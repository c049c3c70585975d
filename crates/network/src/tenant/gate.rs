//! The host's side of the tenants' routers: one table, whose cost to a packet does not depend on
//! how many there are.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddrV4};

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::netlink::nftables::{
    BaseChain, CtDirection, CtStatus, Family, FibFlags, FilterHook, NatHook, Priority, Rule,
    SetElement, SetKeyType,
};
use nlink::netlink::types::route::RouteType;

use super::table::{REFUSE, Table};
use super::{API_SERVER, ROUTERS, TUNNELS};
use crate::Namespace;
use crate::fabric::tunnel;
use crate::netlink::{self, Attempt};
use crate::nftables::filter;
use crate::tag::Tag;
use crate::worker::Worker;

const NODES: &str = "nodes";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gate {
    /// This node's.
    pub address: Ipv4Addr,
    /// Who may send into the tenants' tunnels.
    pub nodes: BTreeSet<Ipv4Addr>,
    pub lodgers: Vec<Lodger>,
}

/// A tenant that has a router on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lodger {
    pub id: u16,
    pub api_server: SocketAddrV4,
    /// Every address of its VPC.
    pub ranges: Vec<Ipv4Net>,
}

impl Gate {
    /// `tag` is the node's. A gate with no lodger takes no table.
    pub async fn write(&self, host: &Namespace, tag: &str) -> Result<(), Fault> {
        let (table, host) = (self.table(Tag::parse(tag)?)?, host.clone());
        let is_needed = !self.lodgers.is_empty();
        let job = async move {
            if is_needed {
                netlink::set_sysctl(&host, "ip_forward", "1")?;
                return table.write(&host).await;
            }
            let removed = netlink::nftables(&host)?.del_table(&*table.name, Family::Inet).await;
            netlink::unless_gone(removed).to(|| format!("delete the table {}", table.name))
        };
        Worker::start()?.run(job).await
    }

    fn table(&self, tag: Tag) -> Result<Table, Fault> {
        let mut table = Table::new(format!("{}-tenants", tag.table()));
        let nodes = self.nodes.iter().map(|&node| SetElement::ipv4(node)).collect();
        table.set(NODES, |set| set.key_type(SetKeyType::Ipv4Addr), nodes);
        self.filter(&mut table, tag)?;
        self.translate(&mut table, tag)?;
        Ok(table)
    }

    fn filter(&self, table: &mut Table, tag: Tag) -> Result<(), Fault> {
        let routers = tag.router_prefix();
        let outer = |rule| tunnel::match_outer(rule, &[TUNNELS]);
        let from_node =
            |rule| outer(rule).match_saddr_in_set(NODES).match_daddr_v4(self.address, 32);
        let replies = |rule: Rule| rule.match_ct_direction(CtDirection::Reply).accept();
        let translated = |rule: Rule| rule.match_ct_status(CtStatus::DST_NAT).accept();

        table.chain("arriving", Some(filter(FilterHook::Prerouting, Priority::Raw)), |rule| {
            Ok(vec![from_node(rule()).notrack()])
        })?;
        table.chain("leaving", Some(filter(FilterHook::Output, Priority::Raw)), |rule| {
            Ok(vec![outer(rule()).match_daddr_in_set(NODES).notrack()])
        })?;
        table.chain("input", Some(filter(FilterHook::Input, Priority::Filter)), |rule| {
            let to_api =
                rule().match_ct_addr(CtDirection::Original, false, (*API_SERVER.ip()).into());
            Ok(vec![
                from_node(rule()).accept(),
                outer(rule()).drop(),
                replies(rule().match_iif_prefix(&routers)),
                // A control plane may be on this very host.
                translated(to_api.match_iif_prefix(&routers)),
                rule().match_iif_prefix(&routers).try_goto(REFUSE)?,
            ])
        })?;
        table.chain("from-routers", None, |rule| {
            let inward = [routers.clone(), tag.link_prefix(), tag.tunnel()];
            let inward = inward.map(|link| rule().match_oif_prefix(&link).drop());
            Ok([replies(rule())].into_iter().chain(inward).collect())
        })?;
        table.chain("to-routers", None, |rule| {
            Ok(vec![replies(rule()), translated(rule()), rule().drop()])
        })?;
        table.chain("forward", Some(filter(FilterHook::Forward, Priority::Filter)), |rule| {
            Ok(vec![
                // Masquerading would make a pod's forgery look like this node's own packet.
                outer(rule()).match_daddr_in_set(NODES).drop(),
                rule().match_iif_prefix(&routers).try_goto("from-routers")?,
                rule().match_oif_prefix(&routers).try_goto("to-routers")?,
            ])
        })
    }

    fn translate(&self, table: &mut Table, tag: Tag) -> Result<(), Fault> {
        let link = |lodger: &Lodger| tag.router_link(lodger.id);
        table.chain("api-servers", None, |rule| {
            let to_own = |lodger: &Lodger| {
                let server = lodger.api_server;
                rule().match_iif(&link(lodger)).dnat(*server.ip(), Some(server.port()))
            };
            Ok(self.lodgers.iter().map(to_own).collect())
        })?;
        // Ahead of the host's Services, to which this would be a port of the node.
        let early = Priority::from_i32(Priority::DstNat.to_i32() - 1);
        table.chain("prerouting", Some(BaseChain::nat(NatHook::Prerouting, early)), |rule| {
            let to_api = rule().match_daddr_v4(*API_SERVER.ip(), 32);
            Ok(vec![to_api.match_tcp_dport(API_SERVER.port()).try_goto("api-servers")?])
        })?;

        // A router would send its answer to any of these into the VPC. Others keep their address.
        table.chain("clients", None, |rule| {
            let mut hidden = vec![
                rule().match_saddr_in_set(NODES),
                rule().match_fib_type(FibFlags::SADDR, RouteType::Local),
            ];
            for lodger in &self.lodgers {
                hidden.extend(lodger.ranges.iter().map(|range| {
                    rule()
                        .match_oif(&link(lodger))
                        .match_saddr_v4(range.network(), range.prefix_len())
                }));
            }
            Ok(hidden.into_iter().map(Rule::masquerade).collect())
        })?;
        let last = BaseChain::nat(NatHook::Postrouting, Priority::SrcNat);
        table.chain("postrouting", Some(last), |rule| {
            Ok(vec![
                rule().match_oif_prefix(&tag.router_prefix()).try_goto("clients")?,
                rule().match_saddr_v4(ROUTERS.network(), ROUTERS.prefix_len()).masquerade(),
            ])
        })
    }
}
