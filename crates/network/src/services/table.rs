//! Commits parts to the kernel, always in one transaction.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_fault::Fault;
use ipnet::Ipv4Net;
use nlink::netlink::nftables::{Chain, ChainName, Family, Set, SetElement, Transaction, Verdict};
use nlink::{Connection, Nftables};

use super::Frontend;
use super::parts::{Delta, Part, Parts, Scope};
use super::rules::{self, Block, Rules};
use super::sets::{self, Sets};
use crate::Namespace;
use crate::netlink::{self, Attempt};
use crate::nftables::{add_elements, delete_elements, delete_table};
use crate::tag::Tag;

pub(super) struct Table {
    /// Kept open: closing it would wait for the kernel to free what was deleted.
    connection: Connection<Nftables>,
    name: String,
    pods: Option<Ipv4Net>,
}

impl Table {
    pub fn open(namespace: &Namespace, tag: Tag, pods: Option<Ipv4Net>) -> Result<Self, Fault> {
        let connection = netlink::nftables(namespace)?;
        Ok(Self { connection, name: format!("{}-services", tag.table()), pods })
    }

    /// Those that the kernel has now.
    pub async fn frontends(&self) -> Vec<Frontend> {
        let mut keys = Vec::new();
        for scope in Scope::ALL {
            keys.extend(self.elements(&self.sets().frontends(scope)).await);
        }
        keys.iter().filter_map(sets::frontend).collect()
    }

    /// Replaces the table, whatever state it is in.
    pub async fn rewrite(&self, parts: &Parts) -> Result<(), Fault> {
        let write = async {
            let (name, sets) = (&self.name, self.sets());
            let mut batch = delete_table(self.connection.transaction(), name)
                .add_table(name, Family::Inet)
                .add_set(sets.hairpins());
            for scope in Scope::ALL {
                batch = batch.add_set(sets.frontends(scope)).add_set(sets.chains(scope));
            }
            batch = self.add_blocks(batch, self.rules().frame()?)?;
            batch = self.link_pools(self.add(batch, parts.iter())?, parts)?;
            self.recall_clients(batch, parts).await.commit(&self.connection).await
        };
        write.await.to(|| format!("write the nftables table {}", self.name))
    }

    /// `parts` is what the table is to hold afterwards.
    pub async fn change(&self, delta: &Delta, parts: &Parts) -> Result<(), Fault> {
        let write = async {
            let mut batch = self.connection.transaction();
            let relink = [&delta.removed, &delta.added]
                .iter()
                .any(|parts| matches!(parts.first(), Some(Part::Pool(_))));
            if relink {
                for scope in Scope::ALL {
                    batch = batch.flush_chain(&self.name, &rules::pools_chain(scope), Family::Inet);
                }
            }
            batch = self.add(self.remove(batch, &delta.removed)?, delta.added.iter())?;
            if relink {
                batch = self.link_pools(batch, parts)?;
            }
            batch.commit(&self.connection).await
        };
        write.await.to(|| format!("change the nftables table {}", self.name))
    }

    fn add<'a>(
        &self,
        mut batch: Transaction,
        parts: impl Iterator<Item = &'a Part>,
    ) -> nlink::Result<Transaction> {
        let mut elements = Elements::default();
        for part in parts {
            batch = self.set_of(part).into_iter().fold(batch, Transaction::add_set);
            batch = self.add_blocks(batch, self.blocks_of(part)?)?;
            elements.extend(self.element_of(part)?);
        }
        Ok(elements.write(batch, add_elements))
    }

    fn remove(&self, batch: Transaction, parts: &[Part]) -> nlink::Result<Transaction> {
        let mut elements = Elements::default();
        for part in parts {
            elements.extend(self.element_of(part)?);
        }
        let mut batch = elements.write(batch, delete_elements);
        for part in parts.iter().rev() {
            for block in self.blocks_of(part)?.iter().rev() {
                batch = batch.del_chain(&self.name, &block.name, Family::Inet);
            }
            if let Some(set) = self.set_of(part) {
                batch = batch.del_set(&self.name, set.name(), Family::Inet);
            }
        }
        Ok(batch)
    }

    fn set_of(&self, part: &Part) -> Option<Set> {
        match part {
            Part::Pool(pool) => Some(self.sets().pool(*pool)),
            Part::Clients(affinity, endpoint) => Some(self.sets().clients(affinity, *endpoint)),
            _ => None,
        }
    }

    fn blocks_of(&self, part: &Part) -> nlink::Result<Vec<Block>> {
        match part {
            Part::Pool(pool) => Ok(vec![self.rules().pool(*pool)?]),
            Part::Chains(frontend, route) => self.rules().own(*frontend, route),
            _ => Ok(Vec::new()),
        }
    }

    fn element_of(&self, part: &Part) -> nlink::Result<Option<(Set, SetElement)>> {
        let sets = self.sets();
        Ok(Some(match *part {
            Part::Pool(_) | Part::Clients(..) => return Ok(None),
            Part::Chains(frontend, _) => {
                let jump = Verdict::JumpTo(ChainName::new(rules::own_chain(frontend))?);
                (sets.chains(Scope::of(frontend)), sets::key(frontend).verdict(jump))
            }
            Part::Frontend(frontend) => (sets.frontends(Scope::of(frontend)), sets::key(frontend)),
            Part::Endpoint { pool, frontend, slot, endpoint } => {
                (sets.pool(pool), sets::slot(frontend, slot, endpoint))
            }
            Part::Hairpin(pod) => (sets.hairpins(), sets::hairpin(pod)),
        }))
    }

    fn add_blocks(&self, mut batch: Transaction, blocks: Vec<Block>) -> nlink::Result<Transaction> {
        for Block { name, hook, rules } in blocks {
            let chain = Chain::new(self.name.as_str(), name)?.family(Family::Inet);
            batch = batch.add_chain(hook.into_iter().fold(chain, Chain::base));
            batch = rules.into_iter().fold(batch, Transaction::add_rule);
        }
        Ok(batch)
    }

    fn link_pools(&self, mut batch: Transaction, parts: &Parts) -> nlink::Result<Transaction> {
        for scope in Scope::ALL {
            let rules = self.rules().pools(scope, parts.pools())?.rules;
            batch = rules.into_iter().fold(batch, Transaction::add_rule);
        }
        Ok(batch)
    }

    /// Copies the clients that the old table remembers, each with the time that it has left.
    async fn recall_clients(&self, batch: Transaction, parts: &Parts) -> Transaction {
        let mut elements = Elements::default();
        let clients = parts.iter().filter(|part| matches!(part, Part::Clients(..)));
        for set in clients.filter_map(|part| self.set_of(part)) {
            for client in self.elements(&set).await {
                // To the kernel, a timeout of zero is for ever.
                let left = client.expiration().filter(|&left| left >= Duration::from_secs(1));
                let client = SetElement::new(client.key().into());
                elements.extend(left.map(|left| (set.clone(), client.with_timeout(left))));
            }
        }
        elements.write(batch, add_elements)
    }

    /// None, if the set is not there.
    async fn elements(&self, set: &Set) -> Vec<SetElement> {
        let list = || self.connection.list_set_elements(&self.name, set.name(), Family::Inet);
        netlink::dump(list).await.unwrap_or_default()
    }

    fn sets(&self) -> Sets<'_> {
        Sets(&self.name)
    }

    fn rules(&self) -> Rules<'_> {
        Rules { table: &self.name, pods: self.pods }
    }
}

/// Elements, gathered by set so that they share messages.
#[derive(Default)]
struct Elements(BTreeMap<String, (Set, Vec<SetElement>)>);

impl Elements {
    fn extend(&mut self, element: Option<(Set, SetElement)>) {
        if let Some((set, element)) = element {
            self.0.entry(set.name().into()).or_insert((set, Vec::new())).1.push(element);
        }
    }

    fn write(
        self,
        mut batch: Transaction,
        edit: fn(Transaction, &Set, &[SetElement]) -> Transaction,
    ) -> Transaction {
        for (set, elements) in self.0.into_values() {
            batch = edit(batch, &set, &elements);
        }
        batch
    }
}
