//! The records of the Kubernetes DNS specification 1.1, and those that CoreDNS adds to it.

use std::net::Ipv4Addr;
use std::ops::Bound;

use super::{Key, Parts, Port, Target, Zone, key};
use crate::wire::{INTERNET, Message, Name, Record, code, flag, kind};

/// For answers and denials alike, as kubeadm sets it.
const TTL: u32 = 30;

const SCHEMA_VERSION: &[u8] = b"\x051.1.0";

pub(crate) enum Found {
    /// The name is not the cluster's.
    Elsewhere,
    /// It may be, but the zone is not complete.
    TooEarly,
    /// A CNAME, and the name to ask about instead.
    Alias(Record, Name),
    Answer(Message),
}

/// One thing that a Service's name stands for: its own address, or an endpoint.
struct Host<'a> {
    /// `None` for the Service's own address.
    label: Option<String>,
    address: Ipv4Addr,
    ports: &'a [Port],
}

/// The records that one question has drawn so far.
struct Reply<'a> {
    zone: &'a Zone,
    name: &'a Name,
    kind: u16,
    message: Message,
    alias: Option<&'a Name>,
}

fn record(name: &Name, kind: u16, data: impl Into<Vec<u8>>) -> Record {
    Record { name: name.clone(), kind, class: INTERNET, ttl: TTL, data: data.into() }
}

/// A label that is not text matches nothing, and neither does an empty one.
fn text(labels: Vec<&[u8]>) -> Vec<&str> {
    labels.into_iter().map(|label| str::from_utf8(label).unwrap_or_default()).collect()
}

fn reversed_address(name: &Name) -> Option<Ipv4Addr> {
    match text(name.labels().collect())[..] {
        [d, c, b, a, "in-addr", "arpa"] => format!("{a}.{b}.{c}.{d}").parse().ok(),
        _ => None,
    }
}

impl Zone {
    /// `name` is in lower case.
    pub(crate) fn find(&self, name: &Name, kind: u16) -> Found {
        let mut reply = Reply { zone: self, name, kind, message: Message::default(), alias: None };
        match (name.beneath(&self.domain), reversed_address(name)) {
            (None, None) => return Found::Elsewhere,
            _ if !self.is_complete => return Found::TooEarly,
            (Some(labels), _) => {
                if reply.forward(&text(labels)).is_none() {
                    reply.message.code = code::NXDOMAIN;
                }
            }
            (None, Some(address)) => {
                if reply.reverse(address).is_none() {
                    return Found::Elsewhere;
                }
            }
        }
        reply.finish()
    }

    fn has_namespace(&self, namespace: &str) -> bool {
        let prefix = key(namespace, "");
        let onward = (Bound::Included(prefix.as_str()), Bound::Unbounded);
        let services = self.services.range::<str, _>(onward);
        let mut within = services.take_while(|(key, _)| key.starts_with(&prefix));
        self.namespaces.contains(namespace) || within.any(|(_, parts)| parts.service.is_some())
    }

    fn host_name(&self, key: &str, host: &Host) -> Option<Name> {
        let (namespace, service) = key.split_once('/')?;
        self.domain.child(host.label.as_deref().into_iter().chain([service, namespace, "svc"]))
    }

    fn name_server(&self) -> Name {
        self.domain.child(["ns", "dns"]).unwrap_or_default()
    }

    fn authority(&self) -> Record {
        let contact = self.domain.child(["hostmaster"]).unwrap_or_default();
        // The serial and the timers of zone transfer, which there is none of, then a denial's TTL.
        let numbers = [1, 7200, 1800, 86400, TTL].map(u32::to_be_bytes).concat();
        let data = [self.name_server().to_data(), contact.to_data(), numbers].concat();
        record(&self.domain, kind::SOA, data)
    }
}

impl Parts {
    fn own_host(&self) -> Option<Host<'_>> {
        let service = self.service.as_ref()?;
        let Target::Address(Some(address)) = service.target else { return None };
        Some(Host { label: None, address, ports: &service.ports })
    }

    /// The endpoints that have names, among those whose address is `wanted`.
    fn endpoints(&self, wanted: impl Fn(Ipv4Addr) -> bool) -> Vec<Host<'_>> {
        let service = self.service.as_ref();
        let Some(service) = service.filter(|service| !matches!(service.target, Target::Alias(_)))
        else {
            return Vec::new();
        };
        let mut hosts = Vec::new();
        for (_, slice) in &self.slices {
            for endpoint in &slice.endpoints {
                if (endpoint.ready || service.publishes_unready) && wanted(endpoint.address) {
                    let dashed = || endpoint.address.to_string().replace('.', "-");
                    let label = Some(endpoint.hostname.as_deref().map_or_else(dashed, Into::into));
                    hosts.push(Host { label, address: endpoint.address, ports: &slice.ports });
                }
            }
        }
        hosts
    }
}

/// Each of these that returns an `Option` gives `None` if there is no such name. A name with no
/// records exists if a name beneath it does.
impl Reply<'_> {
    fn forward(&mut self, labels: &[&str]) -> Option<()> {
        let zone = self.zone;
        match *labels {
            [] => {
                self.offer(kind::SOA, zone.authority().data);
                self.offer(kind::NS, zone.name_server().to_data());
            }
            ["dns-version"] => self.offer(kind::TXT, SCHEMA_VERSION),
            ["ns", "dns"] => self.offer(kind::A, zone.server?.octets()),
            ["svc" | "pod" | "dns"] => {}
            [namespace, "svc" | "pod"] => zone.has_namespace(namespace).then_some(())?,
            [dashed, namespace, "pod"] if !dashed.contains('.') => {
                let address: Ipv4Addr = dashed.replace('-', ".").parse().ok()?;
                zone.has_namespace(namespace).then(|| self.offer(kind::A, address.octets()))?;
            }
            [ref within @ .., service, namespace, "svc"] => {
                self.service(&key(namespace, service), within)?;
            }
            _ => return None,
        }
        Some(())
    }

    fn service(&mut self, key: &str, within: &[&str]) -> Option<()> {
        let parts = self.zone.services.get(key)?;
        let target = &parts.service.as_ref()?.target;
        let hosts = || match target {
            Target::Endpoints => parts.endpoints(|_| true),
            Target::Address(_) | Target::Alias(_) => parts.own_host().into_iter().collect(),
        };
        let speaks = |port: &Port, label: &str| {
            !port.name.is_empty() && label.strip_prefix('_') == Some(port.protocol)
        };
        let any_port = |hosts: &[Host], wanted: &dyn Fn(&Port) -> bool| {
            hosts.iter().flat_map(|host| host.ports).any(wanted).then_some(())
        };
        match (within, target) {
            ([], Target::Alias(target)) => self.alias = Some(target),
            ([], Target::Address(None)) => {}
            ([], _) => self.offer_hosts(key, &hosts())?,
            ([protocol], _) if protocol.starts_with('_') => {
                any_port(&hosts(), &|port| speaks(port, protocol))?;
            }
            ([label], _) => {
                let mut hosts = parts.endpoints(|_| true);
                hosts.retain(|host| host.label.as_deref() == Some(*label));
                self.offer_hosts(key, &hosts)?;
            }
            ([name, protocol], _) => {
                let (name, hosts) = (name.strip_prefix('_')?, hosts());
                let is_named = |port: &Port| *port.name == *name && speaks(port, protocol);
                any_port(&hosts, &is_named)?;
                self.offer_ports(key, &hosts, is_named);
            }
            _ => return None,
        }
        Some(())
    }

    fn reverse(&mut self, address: Ipv4Addr) -> Option<()> {
        let zone = self.zone;
        let onward = zone.mentions.range((address, Key::default())..);
        let mut hosts = Vec::new();
        for ((_, key), _) in onward.take_while(|((mentioned, _), _)| *mentioned == address) {
            let parts = zone.services.get(key)?;
            let own = parts.own_host().filter(|host| host.address == address);
            let all = own.into_iter().chain(parts.endpoints(|other| other == address));
            hosts.extend(all.map(|host| (key, host)));
        }
        // A pod behind several Services has a name in each. Programs that look up their own
        // address take the first answer, and need it to be the name that the pod was given.
        let dashed = address.to_string().replace('.', "-");
        let rank = |host: &Host| host.label.as_ref().map(|label| *label == dashed);
        let best = hosts.iter().map(|(_, host)| rank(host)).min()?;
        for (key, host) in hosts.iter().filter(|(_, host)| rank(host) == best) {
            self.offer(kind::PTR, zone.host_name(key, host)?.to_data());
        }
        Some(())
    }

    /// StatefulSets find their peers by asking for SRV records at the Service's own name.
    fn offer_hosts(&mut self, key: &str, hosts: &[Host]) -> Option<()> {
        hosts.iter().for_each(|host| self.offer(kind::A, host.address.octets()));
        self.offer_ports(key, hosts, |_| true);
        hosts.first().map(drop)
    }

    fn offer_ports(&mut self, key: &str, hosts: &[Host], wanted: impl Fn(&Port) -> bool) {
        if !self.wants(kind::SRV) {
            return;
        }
        let weight = u16::try_from(100 / hosts.len().max(1)).unwrap_or_default().max(1);
        for host in hosts {
            let Some(target) = self.zone.host_name(key, host) else { continue };
            for port in host.ports.iter().filter(|port| wanted(port)) {
                let numbers = [0, weight, port.number].map(u16::to_be_bytes).concat();
                self.offer(kind::SRV, [numbers, target.to_data()].concat());
                self.message.additionals.push(record(&target, kind::A, host.address.octets()));
            }
        }
    }

    fn wants(&self, kind: u16) -> bool {
        self.kind == kind || self.kind == kind::ANY
    }

    fn offer(&mut self, kind: u16, data: impl Into<Vec<u8>>) {
        if self.wants(kind) {
            self.message.answers.push(record(self.name, kind, data));
        }
    }

    fn finish(mut self) -> Found {
        match self.alias {
            Some(target) if self.wants(kind::CNAME) => self.offer(kind::CNAME, target.to_data()),
            Some(target) => {
                let alias = record(self.name, kind::CNAME, target.to_data());
                return Found::Alias(alias, target.to_lowercase());
            }
            None => {}
        }
        let mut message = Message { flags: flag::AUTHORITATIVE, ..self.message };
        // An endpoint that is moving between slices is in both.
        for records in [&mut message.answers, &mut message.additionals] {
            records.sort_unstable();
            records.dedup();
        }
        if message.answers.is_empty() {
            let mut authority = self.zone.authority();
            // Each reverse name of ours is a zone to itself: its neighbours may be anyone's.
            if self.name.beneath(&self.zone.domain).is_none() {
                authority.name = self.name.clone();
            }
            message.authorities.push(authority);
        }
        Found::Answer(message)
    }
}
