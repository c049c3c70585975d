//! Random labels and policies, the same for the same seed.

use std::net::Ipv4Addr;

use berth_network::Ipv4Net;
use serde_json::{Value, json};

use super::probe::PORTS;
use crate::dice::Dice;

const KEYS: [&str; 2] = ["tier", "team"];
const VALUES: [&str; 2] = ["red", "blue"];

pub struct Dealer {
    pub dice: Dice,
    /// What blocks are drawn around.
    pub addresses: Vec<Ipv4Addr>,
}

impl Dealer {
    pub fn below(&mut self, limit: usize) -> usize {
        self.dice.below(limit)
    }

    fn up_to(&mut self, most: usize, one: impl Fn(&mut Self) -> Value) -> Vec<Value> {
        (0..self.below(most + 1)).map(|_| one(self)).collect()
    }

    /// Sets, changes or removes each label that selectors look at.
    pub fn relabel(&mut self, object: &mut Value) {
        let labels = object["metadata"]["labels"].as_object_mut().unwrap();
        for key in KEYS {
            match VALUES.get(self.below(3)) {
                Some(&value) => labels.insert(key.into(), value.into()),
                None => labels.remove(key),
            };
        }
    }

    pub fn spec(&mut self) -> Value {
        let mut rules = |peers: &str| {
            self.up_to(3, |dealer| {
                json!({peers: dealer.up_to(3, Self::peer), "ports": dealer.up_to(2, Self::port)})
            })
        };
        let (ingress, egress) = (rules("from"), rules("to"));
        let mut spec =
            json!({"podSelector": self.selector(), "ingress": ingress, "egress": egress});
        let types: &[&str] =
            self.dice.pick(&[&[][..], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        if !types.is_empty() {
            spec["policyTypes"] = json!(types);
        }
        spec
    }

    fn selector(&mut self) -> Value {
        match self.below(4) {
            0 => json!({}),
            1 => json!({"matchLabels": {self.dice.pick(&KEYS): self.dice.pick(&VALUES)}}),
            2 => json!({"matchExpressions": [self.expression()]}),
            _ => json!({
                "matchLabels": {self.dice.pick(&KEYS): self.dice.pick(&VALUES)},
                "matchExpressions": self.up_to(2, Self::expression),
            }),
        }
    }

    fn expression(&mut self) -> Value {
        let key = self.dice.pick(&KEYS);
        match self.dice.pick(&["In", "NotIn", "Exists", "DoesNotExist"]) {
            operator @ ("In" | "NotIn") => {
                let values = self.dice.pick(&[&VALUES[..], &VALUES[..1], &VALUES[1..]]);
                json!({"key": key, "operator": operator, "values": values})
            }
            operator => json!({"key": key, "operator": operator}),
        }
    }

    fn peer(&mut self) -> Value {
        match self.below(9) {
            0 | 1 => json!({"podSelector": self.selector()}),
            2 | 3 => json!({"namespaceSelector": self.selector()}),
            4 | 5 => json!({"namespaceSelector": self.selector(), "podSelector": self.selector()}),
            6 | 7 => json!({"ipBlock": self.block()}),
            _ => json!({"ipBlock": {"cidr": "::/0"}}),
        }
    }

    fn block(&mut self) -> Value {
        let mut range = |lengths: &[u8]| {
            let index = self.below(self.addresses.len());
            Ipv4Net::new(self.addresses[index], self.dice.pick(lengths)).unwrap().trunc()
        };
        let block = range(&[0, 16, 24, 30, 32]);
        let holes = [(); 3].map(|()| range(&[24, 30, 31, 32]));
        let holes = holes.iter().filter(|&hole| block.contains(hole) && *hole != block);
        json!({"cidr": block.to_string(), "except": Vec::from_iter(holes.map(Ipv4Net::to_string))})
    }

    fn port(&mut self) -> Value {
        let (port, protocol) =
            (self.dice.pick(&PORTS), self.dice.pick(&["TCP", "UDP", "TCP", "UDP", "SCTP"]));
        match self.below(7) {
            0 => json!({"port": port}),
            1 => json!({"protocol": protocol}),
            2 => json!({"protocol": protocol, "port": port}),
            3 => json!({"protocol": protocol, "port": port - 1, "endPort": port}),
            4 => json!({"port": "web"}),
            5 => json!({"protocol": "UDP", "port": "stats"}),
            _ => json!({"protocol": protocol, "port": self.dice.pick(&["web", "stats"])}),
        }
    }
}
