//! Who may reach whom, read straight from the objects as the Kubernetes documentation words it.
//! It shares nothing with the node's code.

use std::net::Ipv4Addr;

use berth_network::Ipv4Net;
use serde_json::Value;

#[derive(Clone, Default)]
pub struct World {
    pub namespaces: Vec<Value>,
    /// Each with its `status.podIP`.
    pub pods: Vec<Value>,
    pub policies: Vec<Value>,
}

/// A connection between two pods, which are given by their places in the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub from: usize,
    pub to: usize,
    pub protocol: &'static str,
    pub port: u16,
}

pub fn address(pod: &Value) -> Ipv4Addr {
    pod["status"]["podIP"].as_str().unwrap().parse().unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn on_host(pod: &Value) -> bool {
    pod["spec"]["hostNetwork"] == true
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    let mut pairs = selector["matchLabels"].as_object().into_iter().flatten();
    let holds = |expression: &Value| {
        let label = &labels[expression["key"].as_str().unwrap()];
        match expression["operator"].as_str().unwrap() {
            "In" => list(&expression["values"]).contains(label),
            "NotIn" => !list(&expression["values"]).contains(label),
            "Exists" => !label.is_null(),
            "DoesNotExist" => label.is_null(),
            other => panic!("the operator {other}"),
        }
    };
    pairs.all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(holds)
}

impl World {
    pub fn allows(&self, flow: Flow) -> bool {
        let (from, to) = (&self.pods[flow.from], &self.pods[flow.to]);
        let from_own_node = on_host(from) && from["spec"]["nodeName"] == to["spec"]["nodeName"];
        flow.from == flow.to
            || from_own_node
            || (self.lets(from, to, flow, ["Egress", "egress", "to"])
                && self.lets(to, from, flow, ["Ingress", "ingress", "from"]))
    }

    fn lets(
        &self,
        pod: &Value,
        other: &Value,
        flow: Flow,
        [kind, rules, peers]: [&str; 3],
    ) -> bool {
        let namespace = &pod["metadata"]["namespace"];
        let has_kind = |spec: &Value| match list(&spec["policyTypes"]) {
            [] => kind == "Ingress" || !list(&spec["egress"]).is_empty(),
            kinds => kinds.contains(&kind.into()),
        };
        let specs: Vec<_> = (self.policies.iter())
            .filter(|policy| policy["metadata"]["namespace"] == *namespace)
            .map(|policy| &policy["spec"])
            .filter(|spec| !on_host(pod) && has_kind(spec) && selects(&spec["podSelector"], pod))
            .collect();
        specs.is_empty()
            || specs.iter().flat_map(|spec| list(&spec[rules])).any(|rule| {
                let (peers, ports) = (list(&rule[peers]), list(&rule["ports"]));
                (peers.is_empty() || peers.iter().any(|peer| self.is_peer(peer, namespace, other)))
                    && (ports.is_empty() || ports.iter().any(|port| self.is_port(port, flow)))
            })
    }

    fn is_peer(&self, peer: &Value, home: &Value, pod: &Value) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            let has = |range: &Value| {
                let range = range.as_str().unwrap().parse::<Ipv4Net>();
                range.is_ok_and(|range| range.contains(&address(pod)))
            };
            return has(&block["cidr"]) && !list(&block["except"]).iter().any(has);
        }
        let name = &pod["metadata"]["namespace"];
        let namespace = self.namespaces.iter().find(|each| each["metadata"]["name"] == *name);
        let is_inside = match peer.get("namespaceSelector") {
            Some(selector) => selects(selector, namespace.unwrap()),
            None => name == home,
        };
        !on_host(pod) && is_inside && selects(&peer["podSelector"], pod)
    }

    fn is_port(&self, entry: &Value, flow: Flow) -> bool {
        let has_protocol =
            |port: &Value| port["protocol"].as_str().unwrap_or("TCP") == flow.protocol;
        let containers = list(&self.pods[flow.to]["spec"]["containers"]);
        let mut declared = containers.iter().flat_map(|container| list(&container["ports"]));
        has_protocol(entry)
            && match &entry["port"] {
                Value::Null => true,
                name @ Value::String(_) => declared.any(|port| {
                    port["name"] == *name
                        && has_protocol(port)
                        && port["containerPort"] == flow.port
                }),
                first => {
                    let last = entry.get("endPort").unwrap_or(first);
                    (first.as_u64()..=last.as_u64()).contains(&Some(flow.port.into()))
                }
            }
    }
}
