//! Random labels and policies, the same for the same seed.

use std::net::Ipv4Addr;

use berth_network::Ipv4Net;
use serde_json::{Value, json};

use super::probe::PORTS;

const KEYS: [&str; 2] = ["tier", "team"];
const VALUES: [&str; 2] = ["red", "blue"];

pub struct Dice {
    pub state: u64,
    /// What blocks are drawn around.
    pub addresses: Vec<Ipv4Addr>,
}

impl Dice {
    /// SplitMix64.
    pub fn below(&mut self, limit: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((bits ^ (bits >> 31)) % limit as u64).unwrap()
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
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
            self.up_to(3, |dice| {
                json!({peers: dice.up_to(3, Self::peer), "ports": dice.up_to(2, Self::port)})
            })
        };
        let (ingress, egress) = (rules("from"), rules("to"));
        let mut spec =
            json!({"podSelector": self.selector(), "ingress": ingress, "egress": egress});
        let types: &[&str] =
            self.pick(&[&[][..], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        if !types.is_empty() {
            spec["policyTypes"] = json!(types);
        }
        spec
    }

    fn selector(&mut self) -> Value {
        match self.below(4) {
            0 => json!({}),
            1 => json!({"matchLabels": {self.pick(&KEYS): self.pick(&VALUES)}}),
            2 => json!({"matchExpressions": [self.expression()]}),
            _ => json!({
                "matchLabels": {self.pick(&KEYS): self.pick(&VALUES)},
                "matchExpressions": self.up_to(2, Self::expression),
            }),
        }
    }

    fn expression(&mut self) -> Value {
        let key = self.pick(&KEYS);
        match self.pick(&["In", "NotIn", "Exists", "DoesNotExist"]) {
            operator @ ("In" | "NotIn") => {
                let values = self.pick(&[&VALUES[..], &VALUES[..1], &VALUES[1..]]);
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
            Ipv4Net::new(self.addresses[index], self.pick(lengths)).unwrap().trunc()
        };
        let block = range(&[0, 16, 24, 30, 32]);
        let holes = [(); 3].map(|()| range(&[24, 30, 31, 32]));
        let holes = holes.iter().filter(|&hole| block.contains(hole) && *hole != block);
        json!({"cidr": block.to_string(), "except": Vec::from_iter(holes.map(Ipv4Net::to_string))})
    }

    fn port(&mut self) -> Value {
        let (port, protocol) =
            (self.pick(&PORTS), self.pick(&["TCP", "UDP", "TCP", "UDP", "SCTP"]));
        match self.below(7) {
            0 => json!({"port": port}),
            1 => json!({"protocol": protocol}),
            2 => json!({"protocol": protocol, "port": port}),
            3 => json!({"protocol": protocol, "port": port - 1, "endPort": port}),
            4 => json!({"port": "web"}),
            5 => json!({"protocol": "UDP", "port": "stats"}),
            _ => json!({"protocol": protocol, "port": self.pick(&["web", "stats"])}),
        }
    }
}
