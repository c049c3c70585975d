//! The table's sets, which hold all that it knows of the cluster. Only differences are written.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::netlink::nftables::{Family, Set, SetElement, SetKeyType, Transaction};

use super::Firewall;
use crate::netlink::{self, Attempt};
use crate::nftables::{add_elements, delete_elements};

pub(super) const ROUTED: &str = "routed";
pub(super) const REFUSED: &str = "refused";
pub(super) const NODES: &str = "tunnel-nodes";
pub(super) const SETS: [&str; 3] = [ROUTED, REFUSED, NODES];

/// The first and the last address.
type Span = (Ipv4Addr, Ipv4Addr);

/// No range overlaps another of its list.
pub(crate) struct Ranges {
    /// Other nodes' pods, which see our pods' own addresses.
    pub routed: Vec<Ipv4Net>,
    /// What must not leave the node, unless it is routed.
    pub refused: Vec<Ipv4Net>,
}

impl Firewall {
    pub async fn set_ranges(&self, ranges: &Ranges) -> Result<(), Fault> {
        let spans = |ranges: &[Ipv4Net]| {
            ranges.iter().map(|range| (range.network(), range.broadcast())).collect()
        };
        let sets = [(ROUTED, spans(&ranges.routed)), (REFUSED, spans(&ranges.refused))];
        let what = || format!("write the cluster's ranges to the table {}", self.tag.table());
        self.fill(&sets).await.to(what)
    }

    pub(super) fn set(&self, name: &str) -> Set {
        let set = Set::new(&self.tag.table(), name).family(Family::Inet);
        let set = set.key_type(SetKeyType::Ipv4Addr);
        if name == NODES { set } else { set.interval() }
    }

    /// Gives each set those elements and no others, in one transaction.
    pub(super) async fn fill(&self, sets: &[(&str, BTreeSet<Span>)]) -> nlink::Result<()> {
        let table = self.tag.table();
        let mut batch: Option<Transaction> = None;
        for (name, wanted) in sets {
            let list = || self.connection.list_set_elements(&table, name, Family::Inet);
            let present = netlink::dump(list).await?.iter().filter_map(span).collect();
            if *wanted == present {
                continue;
            }
            let element = |&(first, last): &Span| match *name {
                NODES => SetElement::ipv4(first),
                _ => SetElement::ipv4_range(first, last),
            };
            let stale: Vec<_> = present.difference(wanted).map(element).collect();
            let missing: Vec<_> = wanted.difference(&present).map(element).collect();
            let set = self.set(name);
            let edits = batch.unwrap_or_else(|| self.connection.transaction());
            batch = Some(add_elements(delete_elements(edits, &set, &stale), &set, &missing));
        }
        match batch {
            Some(batch) => batch.commit(&self.connection).await,
            None => Ok(()),
        }
    }
}

fn span(element: &SetElement) -> Option<Span> {
    let address = |key: &[u8]| <[u8; 4]>::try_from(key).ok().map(Ipv4Addr::from);
    address(element.key()).zip(address(element.key_end().unwrap_or(element.key())))
}
