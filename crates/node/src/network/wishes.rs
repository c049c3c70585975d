//! What a pod's annotations ask of the network. Pure.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use berth_manifest::network::{ADDRESS, SUBNET, VPC};
use berth_manifest::{did_you_mean, quantity, quoted};
use berth_network::{Bandwidth, Ipv4Net};
use berth_tenancy::Spec;

use crate::key::TenantName;
use crate::pod::Desired;

/// Mizar's names for the VPC and the subnet that a pod has without asking.
const USUAL_VPCS: [&str; 2] = ["default", "vpc0"];
const USUAL_SUBNETS: [&str; 2] = ["default", "net0"];

/// In bits a second, as the kubelet has them.
pub(super) const RATES: std::ops::RangeInclusive<i64> = 1000..=1_000_000_000_000_000;

/// An address in a subnet.
#[derive(Debug, PartialEq, Eq)]
pub struct Place {
    pub range: Ipv4Net,
    pub fixed: Option<Ipv4Addr>,
}

fn annotation<'a>(pod: &'a Desired, key: &str) -> Option<&'a str> {
    let value = pod.pod.metadata.annotations.as_ref()?.get(key)?.trim();
    (!value.is_empty()).then_some(value)
}

fn invalid(key: &str, value: &str, why: impl Into<String>) -> Fault {
    let summary = format!("the annotation {key}, {}, cannot be honoured", quoted(value));
    Fault::new(Code::NetworkRequestInvalid, summary).evidence(why)
}

/// `None` for a pod that takes an address of its node's range. `spec` is `None` for `system`.
pub fn place(
    pod: &Desired,
    tenant: &TenantName,
    spec: Option<&Spec>,
) -> Result<Option<Place>, Fault> {
    let own = spec.and_then(|spec| spec.vpc.as_deref()).unwrap_or(tenant.as_str());
    let is_ours = |name: &&str| [own, tenant.as_str()].contains(name) || USUAL_VPCS.contains(name);
    if let Some(other) = annotation(pod, VPC).filter(|name| !is_ours(name)) {
        return Err(invalid(
            VPC,
            other,
            format!("a tenant has one VPC, and this one is called {own}"),
        )
        .fix("remove it, or run the pod in the tenant that has that VPC"));
    }
    let subnets = spec.map_or(&[][..], |spec| &spec.subnets);
    let lacking = |key, value, why: String| {
        invalid(key, value, why).fix(match spec {
            Some(_) => "correct it, or ask the operator to add the subnet to the Tenant",
            None => "run the pod in a tenant that has subnets: berth tenant create --subnet",
        })
    };
    let named = match annotation(pod, SUBNET)
        .map(|name| (name, subnets.iter().find(|it| it.name == name)))
    {
        Some((name, None)) if !USUAL_SUBNETS.contains(&name) => {
            let hint = did_you_mean(name, subnets.iter().map(|subnet| subnet.name.as_str()));
            return Err(lacking(SUBNET, name, format!("{tenant} has no such subnet{hint}")));
        }
        named => named.and_then(|(_, subnet)| subnet),
    };
    let Some(text) = annotation(pod, ADDRESS) else {
        return Ok(named.map(|subnet| Place { range: subnet.range, fixed: None }));
    };
    let address: Ipv4Addr = text.parse().map_err(|_| {
        invalid(ADDRESS, text, "it is not an IPv4 address").fix("write one, with no prefix length")
    })?;
    let candidates = named.map_or(subnets, std::slice::from_ref);
    let home =
        candidates.iter().find(|it| it.range.network() < address && address < it.range.broadcast());
    let home = home.ok_or_else(|| {
        let why = match named {
            Some(subnet) => format!("it is no host of {}, {}", subnet.name, subnet.range),
            None => format!("a fixed address must be in a subnet, and {tenant} has none with it"),
        };
        lacking(ADDRESS, text, why)
    })?;
    Ok(Some(Place { range: home.range, fixed: Some(address) }))
}

/// Of two limits on one direction, the lower holds.
pub fn bandwidth(pod: &Desired) -> Result<Bandwidth, Fault> {
    let bytes = |key: &str, bits_in_a_unit: i64| {
        let Some(text) = annotation(pod, key) else { return Ok(None) };
        let bits = quantity::parse(text).ok().map(|it| it.units().saturating_mul(bits_in_a_unit));
        match bits.filter(|bits| RATES.contains(bits)) {
            Some(bits) => Ok(Some(bits.cast_unsigned() / 8)),
            None => Err(invalid(key, text, "it is no rate from 1 kbit to 1 Pbit a second")
                .fix("write a quantity, such as 10M")),
        }
    };
    let egress =
        [bytes("kubernetes.io/egress-bandwidth", 1)?, bytes("mizar.com/egress-bandwidth", 8)?];
    let ingress = bytes("kubernetes.io/ingress-bandwidth", 1)?;
    Ok(Bandwidth { ingress, egress: egress.into_iter().flatten().min() })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(annotations: Value) -> Desired {
        Desired::new(
            serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap(),
        )
    }

    #[test]
    fn a_place_is_found_or_its_mistake_is_named() {
        let subnets = ["blue=10.50.0.0/24", "red=10.60.0.0/24"].map(|it| it.parse().unwrap());
        let (spec, name) =
            (Spec { subnets: subnets.into(), ..Spec::default() }, TenantName::guest("a"));
        for (annotations, expected) in [
            (json!({VPC: "a", SUBNET: "net0"}), "Ok(None)"),
            (json!({SUBNET: " red\n"}), "range: 10.60.0.0/24, fixed: None"),
            (json!({ADDRESS: "10.60.0.9"}), "range: 10.60.0.0/24, fixed: Some(10.60.0.9)"),
            (json!({VPC: "b"}), "this one is called a"),
            (json!({SUBNET: "bleu"}), "a has no such subnet"),
            (json!({SUBNET: "blue", ADDRESS: "10.60.0.9"}), "no host of blue, 10.50.0.0/24"),
            (json!({ADDRESS: "10.50.0.255"}), "must be in a subnet"),
            (json!({ADDRESS: "10.50.0.9/24"}), "not an IPv4 address"),
        ] {
            let found =
                format!("{:?}", place(&pod(annotations), name.as_ref().unwrap(), Some(&spec)));
            assert!(found.contains(expected), "{found}");
        }
    }

    #[test]
    fn mizar_counts_bytes_and_kubernetes_bits() {
        let annotations = json!({
            "kubernetes.io/ingress-bandwidth": "8M",
            "kubernetes.io/egress-bandwidth": "1G",
            "mizar.com/egress-bandwidth": "8M",
        });
        let expected = Bandwidth { ingress: Some(1_000_000), egress: Some(8_000_000) };
        assert_eq!(bandwidth(&pod(annotations)), Ok(expected));
        for wrong in ["10m", "fast", "-1M", "9E"] {
            assert!(
                bandwidth(&pod(json!({"mizar.com/egress-bandwidth": wrong}))).is_err(),
                "{wrong}"
            );
        }
    }
}
