//! What an operator grants a tenant.

use std::net::Ipv4Addr;
use std::str::FromStr;

use berth_manifest::{quantity, quoted};
use ipnet::Ipv4Net;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::PortRange;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    /// With none, every node serves the tenant.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<String>,
    pub quota: Quota,
    /// What pods may call the VPC, besides the tenant's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vpc: Option<String>,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub subnets: Vec<Subnet>,
    /// The nodes' ports that it may take. With none, all from 1024 up.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<PortRange>,
    /// Private networks that its pods may reach.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub egress: Vec<Ipv4Net>,
    /// Its control plane runs elsewhere, and its Secret has an administrator's kubeconfig.
    pub external: bool,
}

/// What a tenant may have of each node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Quantity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pods: Option<Quantity>,
}

/// Addresses that follow a pod to any node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    pub name: String,
    pub range: Ipv4Net,
}

const fn net(a: u8, b: u8, prefix_len: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, 0, 0), prefix_len)
}

const NOT_FOR_HOSTS: [Ipv4Net; 4] =
    [net(0, 0, 8), net(127, 0, 8), net(169, 254, 16), net(224, 0, 3)];

impl Default for Spec {
    fn default() -> Self {
        Self {
            pools: Vec::new(),
            quota: Quota::default(),
            vpc: None,
            pod_range: net(10, 244, 16),
            service_range: net(10, 96, 16),
            subnets: Vec::new(),
            ports: Vec::new(),
            egress: Vec::new(),
            external: false,
        }
    }
}

impl Spec {
    /// An `Err` names the field.
    pub fn read(value: &Value) -> Result<Self, String> {
        let spec = serde_path_to_error::deserialize::<_, Option<Self>>(value);
        let spec = spec.map_err(|error| format!("spec.{error}"))?.unwrap_or_default();
        spec.check().map(|()| spec)
    }

    pub fn check(&self) -> Result<(), String> {
        let mut earlier: Vec<(String, Ipv4Net)> = Vec::new();
        let subnets = self.subnets.iter();
        let subnets = subnets.map(|it| (format!("the subnet {}", it.name), it.range, 8..=30));
        let ranges = [
            ("the pod range".into(), self.pod_range, 8..=24),
            ("the service range".into(), self.service_range, 12..=28),
        ];
        for (name, range, sizes) in ranges.into_iter().chain(subnets) {
            let overlaps = |other: &Ipv4Net| other.contains(&range) || range.contains(other);
            let objection = if !sizes.contains(&range.prefix_len()) {
                format!("must be from a /{} to a /{}", sizes.start(), sizes.end())
            } else if range != range.trunc() {
                format!("starts inside a range; did you mean {}?", range.trunc())
            } else if let Some(special) = NOT_FOR_HOSTS.into_iter().find(overlaps) {
                format!("overlaps {special}, which is not for hosts")
            } else if earlier.iter().any(|(other, _)| *other == name) {
                "has the name of another".into()
            } else if let Some((other, _)) = earlier.iter().find(|(_, other)| overlaps(other)) {
                format!("overlaps {other}")
            } else {
                earlier.push((name, range));
                continue;
            };
            return Err(format!("{name}, {range}, {objection}"));
        }
        self.quota.check()
    }

    /// `pool` is the node's, if it has one.
    pub fn has_pool(&self, pool: Option<&String>) -> bool {
        self.pools.is_empty() || pool.is_some_and(|pool| self.pools.contains(pool))
    }

    /// All the addresses of its VPC.
    pub fn ranges(&self) -> impl Iterator<Item = Ipv4Net> {
        let subnets = self.subnets.iter().map(|subnet| subnet.range);
        [self.pod_range, self.service_range].into_iter().chain(subnets)
    }

    pub fn granted_ports(&self) -> &[PortRange] {
        if self.ports.is_empty() { &[PortRange::UNPRIVILEGED] } else { &self.ports }
    }

    /// What its API server should allocate: the longest run of the usual ones that is granted.
    pub fn node_ports(&self) -> PortRange {
        let usable = self.granted_ports().iter().filter_map(|it| it.within(PortRange::NODE_PORTS));
        usable.max_by_key(|range| range.last - range.first).unwrap_or(PortRange::NODE_PORTS)
    }
}

impl Quota {
    /// In thousandths for `cpu`, and in whole ones for the others.
    pub fn of(&self, resource: &str) -> Option<i64> {
        let (_, amount) = self.all().into_iter().find(|(name, _)| *name == resource)?;
        let amount = quantity::parse(&amount?.0).ok()?;
        Some(if resource == "cpu" { amount.millis() } else { amount.units() })
    }

    fn all(&self) -> [(&'static str, Option<&Quantity>); 3] {
        [("cpu", self.cpu.as_ref()), ("memory", self.memory.as_ref()), ("pods", self.pods.as_ref())]
    }

    fn check(&self) -> Result<(), String> {
        for (name, amount) in self.all() {
            let (least, shown) = match name {
                "cpu" => (10, "10m"),
                "memory" => (16 << 20, "16Mi"),
                _ => (0, "0"),
            };
            if let Some(Quantity(text)) = amount.filter(|_| self.of(name) < Some(least)) {
                let text = quoted(text);
                return Err(format!("the {name} quota, {text}, is no quantity of {shown} or more"));
            }
        }
        Ok(())
    }
}

/// As `cpu=2,memory=4Gi,pods=50`.
impl FromStr for Quota {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut quota = Self::default();
        for part in text.split(',') {
            let (place, amount) = match part.trim().split_once('=') {
                Some(("cpu", amount)) => (&mut quota.cpu, amount),
                Some(("memory", amount)) => (&mut quota.memory, amount),
                Some(("pods", amount)) => (&mut quota.pods, amount),
                _ => return Err("write any of cpu=2,memory=4Gi,pods=50".into()),
            };
            *place = Some(Quantity(amount.into()));
        }
        quota.check().map(|()| quota)
    }
}

/// As `NAME=RANGE`.
impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
        (parts
            .and_then(|(name, range)| Some(Self { name: name.into(), range: range.parse().ok()? })))
        .ok_or_else(|| "write NAME=RANGE, such as blue=10.50.0.0/24".into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_mistake_is_named() {
        let subnet = |name: &str, range: &str| json!({"name": name, "range": range});
        for (spec, expected) in [
            (json!({"podRange": "10.0.0.1/16"}), "did you mean 10.0.0.0/16?"),
            (json!({"podRange": "10.0.0.0/25"}), "must be from a /8 to a /24"),
            (json!({"podRange": "ten"}), "spec.podRange: invalid IP address syntax"),
            (json!({"serviceRange": "169.254.0.0/16"}), "which is not for hosts"),
            (json!({"serviceRange": "10.244.3.0/24"}), "overlaps the pod range"),
            (json!({"subnets": [subnet("a", "10.96.0.0/24")]}), "overlaps the service range"),
            (
                json!({"subnets": [subnet("a", "10.1.0.0/24"), subnet("a", "10.2.0.0/24")]}),
                "has the name of another",
            ),
            (json!({"quota": {"memory": "512m"}}), "is no quantity of 16Mi or more"),
            (json!({"quota": {"pods": "many"}}), "the pods quota"),
            (json!({"ports": ["90-80"]}), "spec.ports[0]: \"90-80\" is not a port"),
        ] {
            let said = Spec::read(&spec).unwrap_err();
            assert!(said.contains(expected), "{spec}: {said}");
        }
    }

    #[test]
    fn numbers_and_text_mean_the_same() {
        let spec = json!({"quota": {"cpu": 2, "pods": "5"}, "ports": [80, "29000-30099"]});
        let spec = Spec::read(&spec).unwrap();
        assert_eq!(
            ["cpu", "memory", "pods"].map(|it| spec.quota.of(it)),
            [Some(2000), None, Some(5)]
        );
        assert_eq!(spec.node_ports().to_string(), "30000-30099");
        assert_eq!(Spec::read(&json!(spec)), Ok(spec));
        assert_eq!(Spec::read(&Value::Null), Ok(Spec::default()));
    }
}
