//! Who has each port of the nodes. A Service gets all of its ports or none, since its addresses
//! hold for them all. A change costs only as much as there are rivals for the ports concerned.

use std::collections::{BTreeMap, BTreeSet};

use berth_daemon::Name;
use berth_fault::{Code, Fault};
use jiff::Timestamp;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub number: i32,
    pub protocol: String,
}

pub struct Claim {
    pub ports: BTreeSet<Port>,
    pub created: Option<Timestamp>,
    /// It had its ports until now, which counts for more than age.
    pub is_incumbent: bool,
}

#[derive(Default)]
pub struct Ledger {
    claims: BTreeMap<Name, Claim>,
    claimants: BTreeMap<Port, BTreeSet<Name>>,
    holders: BTreeMap<Port, Name>,
    kubelets: BTreeSet<Port>,
}

impl Ledger {
    /// Replaces or withdraws claims, and gives the Services whose lot may have changed.
    pub fn update(&mut self, claims: Vec<(Name, Option<Claim>)>) -> BTreeSet<Name> {
        let mut concerned = BTreeSet::new();
        for (name, new) in claims {
            concerned.insert(name.clone());
            if let Some((old, new)) = self.claims.get(&name).zip(new.as_ref())
                && (&old.ports, old.created) == (&new.ports, new.created)
            {
                continue;
            }
            let held = self.release(&name, &mut concerned);
            for port in self.claims.remove(&name).into_iter().flat_map(|old| old.ports) {
                let claimants = self.claimants.entry(port.clone()).or_default();
                claimants.remove(&name);
                if claimants.is_empty() {
                    self.claimants.remove(&port);
                }
            }
            if let Some(mut new) = new {
                for port in &new.ports {
                    self.claimants.entry(port.clone()).or_default().insert(name.clone());
                }
                new.is_incumbent |= held;
                self.claims.insert(name, new);
            }
        }
        self.grant(&concerned);
        concerned
    }

    /// Replaces the ports that no Service may have.
    pub fn reserve(&mut self, kubelets: BTreeSet<Port>) {
        let changed = &kubelets ^ &self.kubelets;
        self.kubelets = kubelets;
        let claimants = changed.iter().filter_map(|port| self.claimants.get(port));
        let mut concerned: BTreeSet<Name> = claimants.flatten().cloned().collect();
        for name in concerned.clone() {
            self.release(&name, &mut concerned);
        }
        self.grant(&concerned);
    }

    /// Why `name` cannot have its ports.
    pub fn obstacle(&self, name: &Name) -> Option<Fault> {
        self.claims.get(name)?.ports.iter().find_map(|port| {
            let (holder, otherwise) = match self.holders.get(port) {
                _ if self.kubelets.contains(port) => ("the kubelet API".into(), String::new()),
                Some(holder) if holder != name => (
                    format!("the Service {holder}"),
                    format!(", share the port through an Ingress, or take it from {holder}"),
                ),
                _ => return None,
            };
            let summary = format!("{holder} has port {}/{}", port.number, port.protocol);
            let fault = Fault::new(Code::LoadBalancerPortTaken, summary)
                .evidence("every LoadBalancer has the nodes' own addresses");
            Some(fault.fix(format!("choose another port in spec.ports{otherwise}")))
        })
    }

    /// Frees what `name` holds, if anything, and adds those who want it to `concerned`.
    fn release(&mut self, name: &Name, concerned: &mut BTreeSet<Name>) -> bool {
        let mut held = false;
        for port in self.claims.get(name).into_iter().flat_map(|claim| &claim.ports) {
            if self.holders.get(port) == Some(name) {
                self.holders.remove(port);
                concerned.extend(self.claimants[port].iter().cloned());
                held = true;
            }
        }
        held
    }

    fn grant(&mut self, names: &BTreeSet<Name>) {
        let mut queue = BTreeSet::new();
        for name in names {
            if let Some(claim) = self.claims.get_mut(name) {
                queue.insert((!std::mem::take(&mut claim.is_incumbent), claim.created, name));
            }
        }
        for (_, _, name) in queue {
            if self.obstacle(name).is_none() {
                let ports = self.claims[name].ports.iter();
                self.holders.extend(ports.map(|port| (port.clone(), name.clone())));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(text: &str) -> Port {
        let (number, protocol) = text.split_once('/').unwrap_or((text, "TCP"));
        Port { number: number.parse().unwrap(), protocol: protocol.into() }
    }

    /// Each change is a Service's age rank, which is also its name, then `*` if it has addresses,
    /// then its ports. With no port it is deleted. Gives the refusals that follow.
    fn after(ledger: &mut Ledger, changes: &[&str]) -> Vec<String> {
        let change = |text: &&str| {
            let mut words = text.split(' ');
            let first = words.next().unwrap();
            let name = first.trim_end_matches('*');
            let ports: BTreeSet<_> = words.map(port).collect();
            let created = Timestamp::from_second(name.parse().unwrap()).ok();
            let claim = Claim { ports, created, is_incumbent: first != name };
            (Name::new("", name), Some(claim).filter(|claim| !claim.ports.is_empty()))
        };
        ledger.update(changes.iter().map(change).collect());
        let refusal = |name| Some(format!("{name}: {}", ledger.obstacle(name)?.summary));
        ledger.claims.keys().filter_map(refusal).collect()
    }

    #[test]
    fn the_holder_keeps_a_port_and_then_the_oldest_gets_it() {
        let ledger = &mut Ledger::default();
        assert_eq!(
            after(ledger, &["10 80", "9 80", "30* 80", "40 80/UDP"]),
            ["10: the Service 30 has port 80/TCP", "9: the Service 30 has port 80/TCP"]
        );
        assert_eq!(after(ledger, &["30 80 81"]).len(), 2);
        assert_eq!(after(ledger, &["30"]), ["10: the Service 9 has port 80/TCP"]);
        assert_eq!(after(ledger, &["9* 82"]), [""; 0]);
    }

    #[test]
    fn a_service_that_cannot_have_all_its_ports_holds_none() {
        let ledger = &mut Ledger::default();
        assert_eq!(after(ledger, &["1 80", "2 443", "3 80"]), ["3: the Service 1 has port 80/TCP"]);
        assert_eq!(after(ledger, &["1* 80 443", "2* 443"]), ["1: the Service 3 has port 80/TCP"]);
        assert_eq!(after(ledger, &["3"]), ["1: the Service 2 has port 443/TCP"]);
        assert_eq!(after(ledger, &["2"]), [""; 0]);
    }

    #[test]
    fn the_kubelet_comes_before_any_service() {
        let ledger = &mut Ledger::default();
        after(ledger, &["1* 80 10250", "2 80", "3 10250/UDP"]);
        ledger.reserve([port("10250")].into());
        assert_eq!(after(ledger, &["2"]), ["1: the kubelet API has port 10250/TCP"]);
        ledger.reserve([].into());
        assert_eq!(after(ledger, &["4 80"]), ["4: the Service 1 has port 80/TCP"]);
    }

    #[test]
    fn a_change_concerns_only_rivals() {
        let ledger = &mut Ledger::default();
        after(ledger, &["1 80", "2 80", "3 81", "4 81"]);
        let concerned = ledger.update(vec![(Name::new("", "1"), None)]);
        assert_eq!(concerned, ["1", "2"].map(|name| Name::new("", name)).into());
    }
}
