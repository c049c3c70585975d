//! A small nftables table that is always written whole, in one transaction.

use berth_fault::Fault;
use nlink::netlink::nftables::{BaseChain, Chain, Family, Rule, Set, SetElement, Transaction};

use crate::Namespace;
use crate::netlink::{self, Attempt};
use crate::nftables::{add_elements, delete_table, refuse};

/// The chain that refuses a packet so that its sender knows at once.
pub(super) const REFUSE: &str = "refuse";

pub(super) struct Table {
    pub name: String,
    sets: Vec<(Set, Vec<SetElement>)>,
    chains: Vec<(&'static str, Option<BaseChain>, Vec<Rule>)>,
}

impl Table {
    pub fn new(name: String) -> Self {
        let mut table = Self { name, sets: Vec::new(), chains: Vec::new() };
        let rule = table.rule(REFUSE);
        table.chains.push((REFUSE, None, refuse(rule)));
        table
    }

    pub fn set(&mut self, name: &str, shape: impl FnOnce(Set) -> Set, elements: Vec<SetElement>) {
        self.sets.push((shape(Set::new(&self.name, name).family(Family::Inet)), elements));
    }

    /// `rules` can make empty rules of the chain. It may refer only to what was added earlier.
    pub fn chain(
        &mut self,
        name: &'static str,
        hook: Option<BaseChain>,
        rules: impl FnOnce(&dyn Fn() -> Rule) -> nlink::Result<Vec<Rule>>,
    ) -> Result<(), Fault> {
        let rules = rules(&|| self.rule(name)).to(|| format!("write the chain {name}"))?;
        self.chains.push((name, hook, rules));
        Ok(())
    }

    /// Takes the place of any table of its name.
    pub async fn write(self, namespace: &Namespace) -> Result<(), Fault> {
        let (connection, name) = (netlink::nftables(namespace)?, self.name.as_str());
        let what = || format!("write the nftables table {name}");
        let mut batch = delete_table(connection.transaction(), name).add_table(name, Family::Inet);
        for (set, elements) in self.sets {
            batch = add_elements(batch.add_set(set.clone()), &set, &elements);
        }
        for (chain, hook, rules) in self.chains {
            let chain = Chain::new(name, chain).to(what)?.family(Family::Inet);
            batch = batch.add_chain(hook.into_iter().fold(chain, Chain::base));
            batch = rules.into_iter().fold(batch, Transaction::add_rule);
        }
        batch.commit(&connection).await.to(what)
    }

    fn rule(&self, chain: &str) -> Rule {
        Rule::new(&self.name, chain).family(Family::Inet)
    }
}
