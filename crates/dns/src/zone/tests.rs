//! The zone, as a client sees it through the resolver.

use std::collections::BTreeSet;

use futures::FutureExt;
use tokio::sync::watch;

use super::*;
use crate::resolver::Transport;
use crate::wire::{Edns, INTERNET, Message, Question, Record, code, flag, kind};
use crate::{Forwarder, Resolver};

const KINDS: [(&str, u16); 9] = [
    ("A", kind::A),
    ("AAAA", kind::AAAA),
    ("AXFR", kind::AXFR),
    ("CNAME", kind::CNAME),
    ("NS", kind::NS),
    ("PTR", kind::PTR),
    ("SOA", kind::SOA),
    ("SRV", kind::SRV),
    ("TXT", kind::TXT),
];

/// `KIND NAME`, where `~` stands for `cluster.local`.
pub fn query(text: &str) -> Message {
    let (kind, name) = text.split_once(' ').unwrap();
    let kind = KINDS.iter().find(|known| known.0 == kind).unwrap().1;
    let name = name.replace('~', "cluster.local").parse().unwrap();
    Message { question: Some(Question { name, kind, class: INTERNET }), ..Message::default() }
}

fn show_record(record: &Record) -> String {
    let name = |data: &[u8]| {
        let question = [&[0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0], data, &[0; 4]].concat();
        let name = Message::read(&question).unwrap().question.unwrap().name;
        name.to_string().replace("cluster.local", "~")
    };
    match (record.kind, &record.data[..]) {
        (kind::A, &[a, b, c, d]) => Ipv4Addr::new(a, b, c, d).to_string(),
        (kind::SRV, [_, _, _, _, high, low, target @ ..]) => {
            format!("{}:{}", name(target), u16::from_be_bytes([*high, *low]))
        }
        (kind::SOA, _) => "SOA".into(),
        (kind::TXT, [_, text @ ..]) => text.escape_ascii().to_string(),
        (_, data) => name(data),
    }
}

/// The code unless it is success, then the answers, `/` authorities and `+` additional records.
pub fn show(message: &Message) -> String {
    let codes = ["", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];
    let mut words = vec![codes.get(usize::from(message.code)).unwrap_or(&"OTHER").to_string()];
    let sections =
        [("", &message.answers), ("/", &message.authorities), ("+", &message.additionals)];
    for (mark, records) in sections {
        for set in records.chunk_by(|a, b| a.kind == b.kind && a.kind != kind::CNAME) {
            let mut set: Vec<_> =
                set.iter().map(|it| format!("{mark}{}", show_record(it))).collect();
            set.sort();
            words.extend(set);
        }
    }
    words.join(" ").trim().into()
}

fn ports(ports: &[(&str, &'static str, u16)]) -> Box<[Port]> {
    (ports.iter())
        .map(|&(name, protocol, number)| Port { name: name.into(), protocol, number })
        .collect()
}

fn service(target: Target) -> Option<Service> {
    let ports = ports(&[("http", "tcp", 80), ("", "udp", 53)]);
    Some(Service { target, ports, publishes_unready: false })
}

/// Each is the last byte of its address, its host name or nothing, and whether it is ready.
fn slice(endpoints: &[(u8, &str, bool)]) -> Option<Slice> {
    let endpoints = endpoints.iter().map(|&(last, name, ready)| Endpoint {
        address: [10, 1, 0, last].into(),
        hostname: (!name.is_empty()).then(|| name.into()),
        ready,
    });
    Some(Slice { ports: ports(&[("http", "tcp", 8080)]), endpoints: endpoints.collect() })
}

pub fn zone() -> Zone {
    let mut zone = Zone::new(&"Cluster.Local.".parse().unwrap());
    (zone.is_complete, zone.server) = (true, Some([10, 96, 0, 10].into()));
    zone.set_namespace("bare", true);
    zone.set_service("shop", "web", service(Target::Address(Some([10, 96, 0, 5].into()))));
    zone.set_slice("shop", "web", "a", slice(&[(1, "", true), (7, "", true)]));
    zone.set_service("shop", "six", service(Target::Address(None)));
    zone.set_slice("shop", "db", "a", slice(&[(1, "db-0", true), (2, "", true), (3, "", false)]));
    zone.set_slice("shop", "db", "b", slice(&[(1, "db-0", true)]));
    zone.set_service("shop", "db", service(Target::Endpoints));
    zone.set_service("shop", "down", service(Target::Endpoints));
    zone.set_slice("shop", "down", "a", slice(&[(4, "", false)]));
    let early = service(Target::Endpoints).map(|it| Service { publishes_unready: true, ..it });
    zone.set_service("shop", "early", early);
    zone.set_slice("shop", "early", "a", slice(&[(4, "", false)]));
    zone.set_slice("gone", "orphan", "a", slice(&[(9, "", true)]));
    for (name, target) in [
        ("near", "WEB.shop.svc.cluster.local."),
        ("nearer", "near.shop.svc.cluster.local"),
        ("broken", "none.shop.svc.cluster.local"),
        ("round", "round.shop.svc.cluster.local"),
        ("far", "far.example"),
    ] {
        zone.set_service("shop", name, service(Target::Alias(target.parse().unwrap())));
    }
    zone
}

/// With no upstream, so that whatever is forwarded fails.
async fn respond(zone: &watch::Sender<Zone>, bytes: &[u8]) -> Option<Message> {
    let forwarder = Forwarder::new(Vec::new);
    let resolver = Resolver::new(Some(zone.subscribe()), &forwarder);
    Message::read(&resolver.respond([10, 1, 0, 1].into(), Transport::Udp, bytes).await?)
}

async fn check(zone: &watch::Sender<Zone>, cases: &str) {
    for (question, expected) in cases.trim().lines().map(|line| line.split_once(" = ").unwrap()) {
        let response = respond(zone, &query(question.trim()).write(512)).await.unwrap();
        assert_eq!(show(&response), expected, "{question}");
    }
}

#[tokio::test]
async fn every_name_of_the_specification_is_answered() {
    let cases = "
        A web.shop.svc.~ = 10.96.0.5
        A wEb.SHOP.svc.Cluster.LOCAL = 10.96.0.5
        SRV _http._tcp.web.shop.svc.~ = web.shop.svc.~:80 +10.96.0.5
        SRV web.shop.svc.~ = web.shop.svc.~:53 web.shop.svc.~:80 +10.96.0.5
        PTR 5.0.96.10.in-addr.arpa = web.shop.svc.~
        A 10-1-0-7.web.shop.svc.~ = 10.1.0.7
        PTR 7.0.1.10.in-addr.arpa = 10-1-0-7.web.shop.svc.~
        A db.shop.svc.~ = 10.1.0.1 10.1.0.2
        A db-0.db.shop.svc.~ = 10.1.0.1
        A 10-1-0-2.db.shop.svc.~ = 10.1.0.2
        SRV db-0.db.shop.svc.~ = db-0.db.shop.svc.~:8080 +10.1.0.1
        SRV _http._tcp.db.shop.svc.~ = 10-1-0-2.db.shop.svc.~:8080 db-0.db.shop.svc.~:8080 \
            +10.1.0.1 +10.1.0.2
        PTR 1.0.1.10.in-addr.arpa = db-0.db.shop.svc.~
        A early.shop.svc.~ = 10.1.0.4
        A 192-0-2-1.bare.pod.~ = 192.0.2.1
        CNAME nearer.shop.svc.~ = near.shop.svc.~
        A nearer.shop.svc.~ = near.shop.svc.~ WEB.shop.svc.~ 10.96.0.5
        A broken.shop.svc.~ = NXDOMAIN none.shop.svc.~ /SOA
        A round.shop.svc.~ = SERVFAIL
        A far.shop.svc.~ = far.example
        TXT dns-version.~ = 1.1.0
        SOA ~ = SOA
        NS ~ = ns.dns.~
        A ns.dns.~ = 10.96.0.10
        AXFR ~ = REFUSED";
    check(&watch::Sender::new(zone()), cases).await;
}

#[tokio::test]
async fn a_name_is_denied_exactly_when_it_does_not_exist() {
    let zone = watch::Sender::new(zone());
    let existing = "~ svc.~ pod.~ dns.~ dns-version.~ shop.svc.~ bare.svc.~ shop.pod.~ \
        web.shop.svc.~ six.shop.svc.~ db.shop.svc.~ db-0.db.shop.svc.~ _tcp.web.shop.svc.~ \
        _http._tcp.db.shop.svc.~ 1-2-3-4.shop.pod.~ 5.0.96.10.in-addr.arpa";
    let missing = "web.~ sho.svc.~ gone.svc.~ gone.pod.~ orphan.gone.svc.~ web.bare.svc.~ \
        down.shop.svc.~ _tcp.down.shop.svc.~ 10-1-0-3.db.shop.svc.~ db-1.db.shop.svc.~ \
        _udp.web.shop.svc.~ _._udp.web.shop.svc.~ _http._udp.web.shop.svc.~ x.far.shop.svc.~ \
        http.tcp.web.shop.svc.~ example.com.web.shop.svc.~ web.shop.svc.~.shop.svc.~ \
        1-2-3.shop.pod.~ 1-2-3-256.shop.pod.~ 1-2-3-4.gone.pod.~ x.1-2-3-4.shop.pod.~";
    let forwarded = "local xcluster.local ~.example 3.0.1.10.in-addr.arpa 9.0.1.10.in-addr.arpa \
        0.96.10.in-addr.arpa";
    for (names, expected) in
        [(existing, "/SOA"), (missing, "NXDOMAIN /SOA"), (forwarded, "SERVFAIL")]
    {
        for name in names.split(' ') {
            check(&zone, &format!("AAAA {name} = {expected}")).await;
        }
    }
}

#[tokio::test]
async fn what_is_removed_leaves_nothing_behind() {
    let zone = watch::Sender::new(zone());
    zone.send_modify(|zone| zone.set_slice("shop", "db", "a", slice(&[(6, "", true)])));
    let cases = "
        A db.shop.svc.~ = 10.1.0.1 10.1.0.6
        PTR 1.0.1.10.in-addr.arpa = db-0.db.shop.svc.~
        PTR 2.0.1.10.in-addr.arpa = SERVFAIL";
    check(&zone, cases).await;

    zone.send_modify(|zone| {
        for key in zone.services.keys().cloned().collect::<Vec<_>>() {
            let (namespace, name) = key.split_once('/').unwrap();
            zone.set_slice(namespace, name, "a", None);
            zone.set_service(namespace, name, None);
            zone.set_slice(namespace, name, "b", None);
        }
        assert_eq!((zone.services.len(), zone.mentions.len()), (0, 0));
    });
}

#[tokio::test]
async fn nothing_is_denied_before_the_zone_is_complete() {
    let zone = watch::Sender::new(Zone::new(&"cluster.local".parse().unwrap()));
    check(&zone, "A web.shop.svc.~ = SERVFAIL").await;

    let mut waiting = Box::pin(check(&zone, "A web.shop.svc.~ = 10.96.0.5"));
    assert!((&mut waiting).now_or_never().is_none());
    zone.send_replace(self::zone());
    waiting.await;
}

#[tokio::test]
async fn a_response_has_the_questions_case_and_any_order() {
    let (zone, query) = (watch::Sender::new(zone()), query("A dB.Shop.SVC.~"));
    let mut firsts = BTreeSet::new();
    for _ in 0..100 {
        let response = respond(&zone, &query.write(512)).await.unwrap();
        assert_eq!(response.question, query.question);
        assert_eq!(response.answers[0].name.to_string(), "dB.Shop.SVC.cluster.local");
        firsts.insert(show_record(&response.answers[0]));
    }
    assert_eq!(firsts.len(), 2);
}

#[tokio::test]
async fn what_is_not_a_plain_query_is_turned_down() {
    let (zone, plain) = (watch::Sender::new(zone()), || query("A web.shop.svc.~"));
    let edns = Some(Edns { version: 1, ..Edns::ours(false) });
    let chaos = plain().question.map(|question| Question { class: 3, ..question });
    for (bytes, expected) in [
        (vec![0; 11], None),
        (Message { flags: flag::RESPONSE, ..plain() }.write(512), None),
        (plain().write(512)[..20].to_vec(), Some(code::FORMERR)),
        (Message { flags: 0x2800, ..plain() }.write(512), Some(code::NOTIMP)),
        (Message { edns, ..plain() }.write(512), Some(code::BADVERS)),
        (Message { question: chaos, ..plain() }.write(512), Some(code::REFUSED)),
    ] {
        assert_eq!(respond(&zone, &bytes).await.map(|response| response.code), expected);
    }
}
