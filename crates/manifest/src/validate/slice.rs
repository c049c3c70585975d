//! EndpointSlices, which give a Service without a selector its addresses.

use std::net::IpAddr;

use super::container::PROTOCOLS;
use super::field::{Field, unique};
use super::format::{DNS_LABEL, DNS_SUBDOMAIN, QUALIFIED_NAME, ROUTABLE_ADDRESS};
use crate::suggest::quoted;

pub(super) fn slice(slice: &Field) {
    let (family, endpoints, ports) =
        (slice.get("addressType"), slice.get("endpoints"), slice.get("ports"));
    family.required().one_of(&["IPv4", "IPv6", "FQDN"]);
    at_most(&endpoints, 1000);
    for endpoint in endpoints.items() {
        endpoint.get("hostname").matches(DNS_LABEL);
        endpoint.get("nodeName").matches(DNS_SUBDOMAIN);
        let addresses = endpoint.get("addresses");
        at_most(addresses.required(), 100);
        addresses.items().for_each(|each| address(&each, family.text().unwrap_or_default()));
    }
    unique(ports.items().map(|port| port.get("name")));
    for port in ports.items() {
        if !port.get("name").is("") {
            port.get("name").matches(DNS_LABEL);
        }
        port.get("port").within(1..=65535);
        port.get("protocol").one_of(PROTOCOLS);
        port.get("appProtocol").matches(QUALIFIED_NAME);
    }
}

fn address(address: &Field, family: &str) {
    let text = address.text().unwrap_or_default();
    match (family, text.parse()) {
        ("FQDN", _) => address.check_text(text.strip_suffix('.').unwrap_or(text), DNS_SUBDOMAIN),
        ("IPv4", Ok(IpAddr::V6(_))) | ("IPv6", Ok(IpAddr::V4(_))) => {
            address.refuse(format!("{} must be {family}, as addressType says", quoted(text)));
        }
        _ => address.matches(ROUTABLE_ADDRESS),
    }
}

fn at_most(list: &Field, most: usize) {
    if list.items().count() > most {
        list.refuse(format!("longer than the limit of {most}"));
    }
}
