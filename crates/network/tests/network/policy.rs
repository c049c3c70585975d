//! What a ruleset lets through, and what it costs to change one.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Arc;

use berth_network::Namespace;
use berth_network::policy::Direction::{Egress, Ingress};
use berth_network::policy::Protocol::{Sctp, Tcp, Udp};
use berth_network::policy::{
    self, Blocks, Direction, Enforcer, Group, Member, Ports, Rule, Ruleset,
};
use berth_rig::{HOST_ADDRESS, PATIENCE, sh};
use rustix::net::{AddressFamily, SocketType, ipproto};

use crate::world::{Peer, TAG, ip, net, open, receive, send, test};

const FRIENDS: Group = Group::Addresses(1);

fn allow(peer: policy::Peer, ports: Ports) -> Rule {
    Rule { peer, ports, allows: true, comment: format!("a \"long\"\n{}", "name".repeat(80)) }
}

fn only(direction: Direction, pod: &Peer, rules: &[Rule]) -> Ruleset {
    Ruleset { filters: [((direction, pod.address), rules.into())].into(), ..Ruleset::default() }
}

fn members(addresses: impl IntoIterator<Item = Ipv4Addr>) -> Arc<BTreeSet<Member>> {
    Arc::new(addresses.into_iter().map(|address| Member { address, port: None }).collect())
}

/// `pod` accepts `friends`, and nobody else.
fn among(pod: &Peer, friends: impl IntoIterator<Item = Ipv4Addr>) -> Ruleset {
    let ruleset = only(Ingress, pod, &[allow(policy::Peer::Group(FRIENDS), Ports::All)]);
    Ruleset { groups: [(FRIENDS, members(friends))].into(), ..ruleset }
}

async fn three_pods(host: &Namespace) -> (Enforcer, [Peer; 3]) {
    let vpc = open(host).await;
    let pod = async |address| Peer::pod(&vpc, address).await;
    let pods = [pod("10.244.0.2").await, pod("10.244.0.3").await, pod("10.244.0.4").await];
    (Enforcer::new(host, TAG).unwrap(), pods)
}

/// Whether a datagram gets there ahead of one that the receiver then sends itself.
fn passes(from: &UdpSocket, to: &UdpSocket) -> bool {
    // On one processor, packets cross the kernel in the order in which they were sent.
    let mut one = rustix::thread::CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one).unwrap();
    send(from, to, "probe");
    send(to, to, "end");
    std::iter::repeat_with(|| receive(to)).take_while(|text| text != "end").count() > 0
}

fn reaches(from: &Peer, to: &Peer) -> bool {
    passes(&from.udp(from.address), &to.udp(to.address))
}

/// With handles, which change when anything is made again.
fn listing() -> String {
    sh(&format!("nft -a list table inet berth-{TAG}-policy"))
}

#[test]
fn an_isolated_pod_keeps_its_replies_its_node_and_itself() {
    test(async |host| {
        let (mut enforcer, [pod, friend, stranger]) = three_pods(&host).await;
        let node = Peer::new(&host, HOST_ADDRESS);
        let mut ruleset = among(&pod, [friend.address]);
        ruleset.filters.extend(only(Egress, &pod, &[]).filters);
        enforcer.enforce(ruleset).await.unwrap();

        friend.dial(&pod);
        node.dial(&pod);
        stranger.dial(&friend);
        assert!(!reaches(&stranger, &pod));
        assert!(!reaches(&pod, &friend));
        assert!(!reaches(&pod, &node));

        sh("nft 'add table ip proxy
            add chain ip proxy in { type nat hook prerouting priority -100; }
            add chain ip proxy out { type nat hook postrouting priority 99; }
            add rule ip proxy in ip daddr 10.96.0.1 dnat to 10.244.0.2
            add rule ip proxy out ip saddr 10.244.0.2 ip daddr 10.244.0.2 masquerade'");
        let listener = pod.listen();
        for client in [&pod, &friend] {
            client.connect(ip("10.96.0.1"), listener.local_addr().unwrap().port()).unwrap();
        }
    });
}

#[test]
fn rules_match_blocks_ranges_and_listed_ports() {
    test(async |host| {
        let outside = Peer::outside(&host);
        let (mut enforcer, [pod, second, third]) = three_pods(&host).await;
        let blocks = Blocks::new([(net("0.0.0.0/0"), vec![net("10.244.0.4/32")])]);
        let listed = Group::Sockets(2);
        let rules = [
            Rule { allows: false, ..allow(policy::Peer::Any, Ports::range(Udp, 256..=256)) },
            allow(policy::Peer::Blocks(blocks), Ports::range(Udp, 255..=257)),
            allow(policy::Peer::Any, Ports::range(Tcp, 0..=u16::MAX)),
            allow(policy::Peer::Any, Ports::Listed(Udp, listed)),
        ];
        let mut ruleset = only(Egress, &pod, &rules);
        let member = Member { address: third.address, port: Some(258) };
        ruleset.groups.insert(listed, Arc::new([member].into()));
        enforcer.enforce(ruleset).await.unwrap();

        let open_ports = |peer: &Peer| -> Vec<u16> {
            let bind = |port| peer.namespace.run(|| UdpSocket::bind((peer.address, port)));
            let is_open =
                |&port: &u16| passes(&pod.udp(pod.address), &bind(port).unwrap().unwrap());
            (254..=258).filter(is_open).collect()
        };
        assert_eq!(open_ports(&second), [255, 257]);
        assert_eq!(open_ports(&outside), [255, 257]);
        assert_eq!(open_ports(&third), [258]);
        pod.dial(&third);
    });
}

/// Raw sockets stand in for a kernel that may have no SCTP of its own.
#[test]
fn sctp_has_ports_of_its_own() {
    test(async |host| {
        let (mut enforcer, [pod, client, _]) = three_pods(&host).await;
        let rules = [(Sctp, 81), (Tcp, 80), (Udp, 80)]
            .map(|(protocol, port)| allow(policy::Peer::Any, Ports::range(protocol, port..=port)));
        enforcer.enforce(only(Ingress, &pod, &rules)).await.unwrap();

        let raw = || rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::SCTP));
        let [receiver, sender] =
            [&pod, &client].map(|peer| UdpSocket::from(peer.namespace.run(raw).unwrap().unwrap()));
        for port in [80, 81] {
            sender.send_to(&[0, 9, 0, port, 0, 0, 0, 0, 0, 0, 0, 0], (pod.address, 0)).unwrap();
        }
        let mut packet = [0; 64];
        receiver.set_read_timeout(Some(PATIENCE)).unwrap();
        receiver.recv(&mut packet).unwrap();
        assert_eq!(packet[20..24], [0, 9, 0, 81]);
    });
}

#[test]
fn a_change_touches_only_what_differs_and_leaves_nothing_behind() {
    test(async |host| {
        let (mut enforcer, [pod, first, second]) = three_pods(&host).await;
        enforcer.enforce(Ruleset::default()).await.unwrap();
        assert!(!sh("nft list tables").contains("policy"));
        enforcer.enforce(among(&pod, [first.address])).await.unwrap();
        let before = listing();

        enforcer.enforce(among(&pod, [second.address])).await.unwrap();
        assert_eq!([reaches(&first, &pod), reaches(&second, &pod)], [false, true]);
        assert_eq!(listing(), before.replace("10.244.0.3", "10.244.0.4"));

        let rules = [allow(policy::Peer::Blocks(first.address.into()), Ports::All)];
        let mut twins = only(Ingress, &pod, &rules);
        twins.filters.extend(only(Ingress, &second, &rules).filters);
        enforcer.enforce(twins).await.unwrap();
        assert_eq!([reaches(&first, &pod), reaches(&second, &pod)], [true, false]);
        let after = listing();
        assert_eq!(after.lines().next(), before.lines().next());
        assert_eq!((after.matches("@blocks").count(), after.matches("pods-").count()), (1, 0));

        enforcer.enforce(only(Egress, &first, &[])).await.unwrap();
        assert_eq!([reaches(&first, &pod), reaches(&second, &pod)], [false, true]);
        let after = listing();
        assert_eq!(after.lines().next(), before.lines().next());
        assert!(!after.contains("blocks") && !after.contains("10.244.0.2"), "{after}");

        enforcer.enforce(Ruleset::default()).await.unwrap();
        assert!(!sh("nft list tables").contains("policy"));
    });
}

#[test]
fn a_table_that_was_left_or_damaged_is_replaced_whole() {
    test(async |host| {
        let (mut enforcer, [pod, first, second]) = three_pods(&host).await;
        enforcer.enforce(among(&pod, [first.address])).await.unwrap();
        sh(&format!("nft delete table inet berth-{TAG}-policy"));
        let crowd = (0..50_000).map(|index| Ipv4Addr::from_bits(0x0b00_0000 + index));
        enforcer.enforce(among(&pod, crowd.chain([second.address]))).await.unwrap();
        assert_eq!([reaches(&first, &pod), reaches(&second, &pod)], [false, true]);

        let mut successor = Enforcer::new(&host, TAG).unwrap();
        drop(enforcer);
        assert!(!reaches(&first, &pod));
        sh(&format!("nft 'add table inet berth-{TAG}-policy {{ flags dormant; }}'"));
        successor.enforce(among(&pod, [first.address])).await.unwrap();
        assert_eq!([reaches(&first, &pod), reaches(&second, &pod)], [true, false]);

        Enforcer::new(&host, TAG).unwrap().enforce(Ruleset::default()).await.unwrap();
        assert!(reaches(&second, &pod));
    });
}

#[test]
fn an_address_does_not_inherit_its_last_holders_connections() {
    test(async |host| {
        let (mut enforcer, [pod, other, _]) = three_pods(&host).await;
        let flows = [(); 2].map(|()| (pod.udp(pod.address), other.udp(other.address)));
        let [(dialler, answerer), (listener, caller)] = &flows;
        assert!(passes(dialler, answerer) && passes(answerer, dialler));
        assert!(passes(caller, listener) && passes(listener, caller));

        enforcer.enforce(only(Ingress, &pod, &[])).await.unwrap();
        assert!(passes(answerer, dialler) && passes(caller, listener));
        enforcer.forget(pod.address).await.unwrap();
        assert!(!passes(answerer, dialler) && !passes(caller, listener));
    });
}
