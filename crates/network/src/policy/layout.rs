//! The chains and sets that stand for a ruleset, and the edit from one such layout to the next.
//!
//! Equal filters share a chain, and equal blocks a set. Neither is ever edited: a change makes a
//! new one, points the addresses at it and deletes the old one, all in one transaction.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use nlink::netlink::nftables::{ChainName, Family, Set, SetElement, Transaction, Verdict};

use super::rules::Table;
use super::{Blocks, Direction, Filter, Member, Peer, Ruleset};
use crate::nftables::{add_elements, delete_elements};

#[derive(Default)]
pub(super) struct Layout {
    pub ruleset: Ruleset,
    chains: BTreeMap<(Direction, Filter), String>,
    blocks: BTreeMap<Blocks, String>,
    /// For each filtered address, the name of its chain.
    jumps: BTreeMap<(Direction, Ipv4Addr), String>,
    names_given: u64,
}

impl Layout {
    /// The layout of `ruleset` that keeps as much of this one as it can.
    pub fn next(&self, ruleset: Ruleset) -> Self {
        let mut next = Self { names_given: self.names_given, ..Self::default() };
        let mut name = |kept: Option<&String>, kind: &str| {
            kept.cloned().unwrap_or_else(|| {
                next.names_given += 1;
                format!("{kind}-{}", next.names_given)
            })
        };
        for (&(direction, address), filter) in &ruleset.filters {
            let chain = (next.chains.entry((direction, filter.clone())))
                .or_insert_with_key(|key| name(self.chains.get(key), direction.name()));
            next.jumps.insert((direction, address), chain.clone());
        }
        for rule in next.chains.keys().flat_map(|(_, filter)| filter.iter()) {
            if let Peer::Blocks(blocks) = &rule.peer {
                (next.blocks.entry(blocks.clone()))
                    .or_insert_with(|| name(self.blocks.get(blocks), "blocks"));
            }
        }
        Self { ruleset, ..next }
    }

    /// Whatever is referred to is made first and deleted last.
    pub fn edit(
        &self,
        new: &Self,
        table: &Table,
        batch: Transaction,
    ) -> nlink::Result<Transaction> {
        let mut batch = self.fill_sets(new, table, batch);
        for ((direction, filter), name) in only_in(&new.chains, &self.chains) {
            batch = table.add_filter(batch, name, *direction, filter, |key| &new.blocks[key])?;
        }
        for direction in Direction::BOTH {
            let map = table.filters(direction);
            batch = delete_elements(batch, &map, &self.jumps_unlike(new, direction)?);
            batch = add_elements(batch, &map, &new.jumps_unlike(self, direction)?);
        }
        for (_, name) in only_in(&self.chains, &new.chains) {
            batch = batch.del_chain(&table.0, name, Family::Inet);
        }
        for (_, name) in only_in(&self.blocks, &new.blocks) {
            batch = batch.del_set(&table.0, name, Family::Inet);
        }
        for (&group, _) in only_in(&self.ruleset.groups, &new.ruleset.groups) {
            batch = batch.del_set(&table.0, table.group(group).name(), Family::Inet);
        }
        Ok(batch)
    }

    fn fill_sets(&self, new: &Self, table: &Table, mut batch: Transaction) -> Transaction {
        for (&group, members) in &new.ruleset.groups {
            batch = match self.ruleset.groups.get(&group) {
                Some(old) if old == members => batch,
                Some(old) => change(batch, &table.group(group), old, members, member),
                None => create(batch, table.group(group), members.iter().map(member)),
            };
        }
        for (blocks, name) in only_in(&new.blocks, &self.blocks) {
            let ranges = blocks.ranges().iter();
            let ranges = ranges.map(|&(first, last)| SetElement::ipv4_range(first, last));
            batch = create(batch, table.blocks(name), ranges);
        }
        let twice = |&address: &Ipv4Addr| SetElement::concat([address; 2].map(SetElement::ipv4));
        change(batch, &table.selves(), &self.addresses(), &new.addresses(), twice)
    }

    fn addresses(&self) -> BTreeSet<Ipv4Addr> {
        self.jumps.keys().map(|&(_, address)| address).collect()
    }

    fn jumps_unlike(&self, other: &Self, direction: Direction) -> nlink::Result<Vec<SetElement>> {
        (self.jumps.iter())
            .filter(|&(key, chain)| key.0 == direction && other.jumps.get(key) != Some(chain))
            .map(|(&(_, address), chain)| {
                Ok(SetElement::ipv4(address).verdict(Verdict::GotoTo(ChainName::new(chain)?)))
            })
            .collect()
    }
}

fn only_in<'a, K: Ord, V>(
    these: &'a BTreeMap<K, V>,
    others: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    these.iter().filter(|(key, _)| !others.contains_key(key))
}

fn member(&Member { address, port }: &Member) -> SetElement {
    match port {
        Some(port) => SetElement::concat([SetElement::ipv4(address), SetElement::port(port)]),
        None => SetElement::ipv4(address),
    }
}

fn create(batch: Transaction, set: Set, elements: impl Iterator<Item = SetElement>) -> Transaction {
    add_elements(batch.add_set(set.clone()), &set, &Vec::from_iter(elements))
}

fn change<T: Ord>(
    batch: Transaction,
    set: &Set,
    old: &BTreeSet<T>,
    new: &BTreeSet<T>,
    element: impl Fn(&T) -> SetElement,
) -> Transaction {
    let stale: Vec<_> = old.difference(new).map(&element).collect();
    let missing: Vec<_> = new.difference(old).map(&element).collect();
    add_elements(delete_elements(batch, set, &stale), set, &missing)
}
