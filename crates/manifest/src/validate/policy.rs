//! NetworkPolicies.

use ipnet::IpNet;

use super::container::{PROTOCOLS, number_or_name};
use super::field::Field;
use super::format::CIDR;

pub(super) fn spec(spec: &Field) {
    spec.get("policyTypes").items().for_each(|kind| kind.one_of(&["Ingress", "Egress"]));
}

pub(super) fn peer(peer: &Field) {
    let selector = ["podSelector", "namespaceSelector"].into_iter().find(|s| peer.get(s).is_set());
    match (selector, peer.get("ipBlock").is_set()) {
        (None, false) => peer.refuse("needs podSelector, namespaceSelector or ipBlock"),
        (Some(selector), true) => peer.at_most_one(["ipBlock", selector]),
        _ => {}
    }
}

pub(super) fn port(port: &Field) {
    port.get("protocol").one_of(PROTOCOLS);
    let (first, last) = (port.get("port"), port.get("endPort"));
    number_or_name(&first);
    match first.number() {
        Some(first) => last.within(first..=65535),
        None => last.forbidden("needs a number in port"),
    }
}

pub(super) fn block(block: &Field) {
    let range = |field: &Field| {
        field.matches(CIDR);
        field.text()?.parse::<IpNet>().ok()
    };
    let whole = range(block.get("cidr").required());
    for exception in block.get("except").items() {
        if let Some((whole, part)) = whole.zip(range(&exception))
            && (!whole.contains(&part) || part.prefix_len() == whole.prefix_len())
        {
            exception.refuse(format!("{part} must be a smaller range inside {whole}"));
        }
    }
}
