//! Pods on several nodes: two on one link, and a third behind a router.

use std::io::ErrorKind::ConnectionRefused;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};

use berth_fault::Code;
use berth_network::{Cluster, Namespace, Routing, Uplink, Vpc};
use berth_rig::{PATIENCE, eventually, sh};

use crate::world::{Peer, TAG, ip, member, net, network_state, receive, send, test, with_services};

const ADDRESSES: [&str; 3] = ["192.0.2.10", "192.0.2.11", "203.0.113.12"];
const UPLINK_MTU: usize = 1300;

pub struct Node {
    pub host: Peer,
    pub vpc: Vpc,
    pub pod: Peer,
    uplink: Uplink,
}

/// The test's own host is the switch and the router. It has no route to any pod.
pub async fn cluster(modes: [Routing; 3]) -> [Node; 3] {
    sh("echo 1 >/proc/sys/net/ipv4/ip_forward
        for subnet in 192.0.2 203.0.113; do
            ip link add net$subnet type bridge
            ip address add $subnet.1/24 dev net$subnet
            ip link set net$subnet up
        done");
    let nodes = [node(0, modes[0]).await, node(1, modes[1]).await, node(2, modes[2]).await];
    for (index, node) in nodes.iter().enumerate() {
        node.vpc.set_cluster(seen_from(index, &nodes)).await.unwrap();
    }
    nodes
}

async fn node(index: u8, routing: Routing) -> Node {
    let address = ADDRESSES[usize::from(index)];
    let (host, (subnet, _)) =
        (Peer::new(&Namespace::create().unwrap(), ip(address)), address.rsplit_once('.').unwrap());
    let path = format!("/proc/{}/fd/{}", std::process::id(), host.namespace.as_fd().as_raw_fd());
    sh(&format!(
        "ip link add node{index} mtu {UPLINK_MTU} type veth peer name eth0 netns {path}
        ip link set node{index} master net{subnet} up"
    ));
    host.sh(&format!(
        "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter
        ip address add {address}/24 dev eth0
        ip link set eth0 mtu {UPLINK_MTU} up
        ip route add default via {subnet}.1"
    ));
    let router = Peer::new(&Namespace::current().unwrap(), ip(&format!("{subnet}.1")));
    eventually("the uplink", || host.try_dial(&router).map_err(|error| error.to_string()));
    let uplink = Uplink::find(&host.namespace, host.address, routing).await.unwrap();
    let range = net(&format!("10.244.{index}.0/24"));
    let vpc = Vpc::join(&host.namespace, TAG, range, uplink).await.unwrap();
    let pod = Peer::pod(&vpc, &format!("10.244.{index}.2")).await;
    Node { host, vpc, pod, uplink }
}

fn seen_from(own: usize, nodes: &[Node]) -> Cluster {
    let others = (0_u8..).zip(nodes).filter(|&(index, _)| usize::from(index) != own);
    let peers = others.map(|(index, node)| berth_network::Peer {
        reach: Some(node.uplink.reach()),
        ..member(index, node.host.address)
    });
    let pod_ranges = vec![net("10.244.0.0/16").into()];
    Cluster { peers: peers.collect(), pod_ranges, ..with_services() }
}

impl Node {
    pub fn state(&self) -> String {
        let entries = "ip -4 neighbour show nud permanent | sort; bridge fdb | grep dst | sort";
        self.host.namespace.run(network_state).unwrap() + &self.host.sh(&format!("{entries} || :"))
    }

    fn link_to(&self, address: &str) -> String {
        self.host.sh(&format!("ip route get {address} | grep -o 'dev [^ ]*'")).trim().into()
    }
}

/// Small and full-size packets, by UDP and TCP, none of which is broken up on the way.
#[track_caller]
fn exchange(from: &Node, to: &Node, mtu: usize) {
    assert!(from.pod.sh("ip link show eth0").contains(&format!("mtu {mtu} ")));
    let (sender, receiver) = (from.pod.udp(from.pod.address), to.pod.udp(to.pod.address));
    // Linux sets DF on a datagram that fits the link.
    for size in [1, mtu - 28] {
        send(&sender, &receiver, &"x".repeat(size));
        let arrived = receiver.recv_from(&mut [0; 2000]).unwrap();
        assert_eq!(arrived, (size, sender.local_addr().unwrap()));
    }
    let listener = to.pod.listen();
    let mut client =
        from.pod.connect(to.pod.address, listener.local_addr().unwrap().port()).unwrap();
    let (mut server, _) = listener.accept().unwrap();
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    std::thread::spawn(move || client.write_all(&vec![7; 1 << 20]));
    assert_eq!(server.read_to_end(&mut Vec::new()).unwrap(), 1 << 20);
    for end in [&to.host, &to.pod] {
        assert_eq!(end.sh("nstat -asz IpReasmReqds | awk 'NR == 2 { print $2 }'"), "0\n");
    }
}

#[track_caller]
fn all_reach_each_other(nodes: &[Node], mtu: usize) {
    for from in nodes {
        for to in nodes.iter().filter(|to| to.host.address != from.host.address) {
            exchange(from, to, mtu);
            from.host.dial(&to.pod);
            assert_eq!(from.pod.dial(&to.host), from.host.address);
            // A host-network program that binds the node's address gets its answer too.
            let (own, remote) = (from.host.udp(from.host.address), to.pod.udp(to.pod.address));
            send(&own, &remote, "question");
            remote.send_to(b"answer", remote.recv_from(&mut [0; 8]).unwrap().1).unwrap();
            assert_eq!(receive(&own), "answer");
        }
    }
}

#[test]
fn auto_is_direct_on_a_link_and_tunnels_past_a_router() {
    test(async |_| {
        let nodes = cluster([Routing::Auto; 3]).await;
        assert_eq!(nodes[0].link_to("10.244.1.2"), "dev eth0");
        assert_eq!(nodes[0].link_to("10.244.2.2"), "dev vx00c0ffee");
        all_reach_each_other(&nodes, UPLINK_MTU - 50);
    });
}

#[test]
fn one_node_that_asks_for_vxlan_gets_it_from_both_ends_untracked() {
    test(async |_| {
        let nodes = cluster([Routing::Auto, Routing::Vxlan, Routing::Vxlan]).await;
        assert_eq!(nodes[0].link_to("10.244.1.2"), "dev vx00c0ffee");
        all_reach_each_other(&nodes, UPLINK_MTU - 50);
        let flows = nodes[0].host.sh("conntrack -L 2>&1");
        assert!(flows.contains("dst=10.244.1.2") && !flows.contains("dport=4789 "), "{flows}");
    });
}

#[test]
fn direct_keeps_the_whole_mtu_and_refuses_what_it_cannot_reach() {
    test(async |_| {
        let nodes = cluster([Routing::Direct; 3]).await;
        all_reach_each_other(&nodes[..2], UPLINK_MTU);
        for address in ["10.244.2.2", "10.244.9.2", "10.244.1.99", "10.96.0.1"] {
            assert_eq!(nodes[0].pod.refusal(address), ConnectionRefused, "{address}");
            assert_eq!(nodes[0].host.refusal(address), ConnectionRefused, "{address}");
        }
        assert!(!nodes[0].state().contains("vx00c0ffee\n"));
    });
}

#[test]
fn only_nodes_can_send_into_the_tunnel() {
    test(async |router| {
        let [target, other, _] = cluster([Routing::Vxlan; 3]).await;
        let receiver = target.pod.udp(target.pod.address);
        let port = receiver.local_addr().unwrap().port();
        let forge = |from: &Peer, to: Ipv4Addr, text| {
            from.udp(from.address).send_to(&tunnelled(port, text), (to, 4789)).unwrap();
        };
        target.host.sh("ip address add 192.0.2.20/24 dev eth0");
        other.host.sh("nft 'add table ip proxy
            add chain ip proxy in { type nat hook prerouting priority -100; }
            add rule ip proxy in ip daddr 10.96.0.9 dnat to 192.0.2.10'");
        let second = Peer::new(&target.host.namespace, ip("192.0.2.20"));
        // These fill the neighbour tables, so that no packet below overtakes another.
        other.pod.dial(&second);
        other.pod.dial(&target.host);

        forge(&Peer::new(&router, ip("192.0.2.1")), target.host.address, "stranger");
        forge(&target.pod, target.host.address, "own pod");
        forge(&other.pod, target.host.address, "masqueraded pod");
        forge(&other.pod, second.address, "second address");
        forge(&other.pod, ip("10.96.0.9"), "service");
        forge(&other.host, target.host.address, "node");
        assert_eq!(receive(&receiver), "node");
    });
}

/// A VXLAN payload for node 0, with a datagram from 10.244.1.2 to 10.244.0.2.
fn tunnelled(port: u16, text: &str) -> Vec<u8> {
    let length = |headers: usize| u8::try_from(headers + text.len()).unwrap();
    let mut header =
        [0x45, 0, 0, length(28), 0, 0, 0, 0, 64, 17, 0, 0, 10, 244, 1, 2, 10, 244, 0, 2];
    let sum: u32 = header.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    header[10..12].copy_from_slice(&(!((sum & 0xffff) + (sum >> 16))).to_be_bytes()[2..]);
    let [high, low] = port.to_be_bytes();
    let vxlan = [8, 0, 0, 0, 0, 0, 98, 0];
    let ethernet = [0x0a, b'b', 192, 0, 2, 10, 0x0a, b'b', 192, 0, 2, 11, 8, 0];
    [&vxlan[..], &ethernet, &header, &[0, 9, high, low, 0, length(8), 0, 0], text.as_bytes()]
        .concat()
}

#[test]
fn nodes_come_move_and_go_across_a_restart() {
    test(async |_| {
        let nodes = cluster([Routing::Auto; 3]).await;
        let ([own, near, far], whole) = (&nodes, seen_from(0, &nodes));
        let before = own.state();
        let vpc =
            Vpc::join(&own.host.namespace, TAG, own.vpc.pod_range(), own.uplink).await.unwrap();
        assert_eq!(
            own.state(),
            before,
            "the earlier daemon's routes stay until the nodes are known"
        );
        assert_eq!(own.pod.dial(&far.pod), own.pod.address);

        let mut moved = whole.clone();
        moved.peers = vec![member(1, ip("203.0.113.21")), member(2, ip("192.0.2.22"))];
        assert_eq!(vpc.set_cluster(moved).await.unwrap(), []);
        assert_eq!(own.link_to("10.244.1.2"), "dev vx00c0ffee");
        assert_eq!(own.link_to("10.244.2.2"), "dev eth0");
        let state = own.state();
        assert!(!state.contains(ADDRESSES[1]) && !state.contains(ADDRESSES[2]), "{state}");

        // Many nodes, of which one wants the LAN.
        let mut crowded = whole.clone();
        crowded.pod_ranges.clear();
        crowded.peers.extend((3..=250).map(|index| member(index, [198, 18, 0, index].into())));
        crowded.peers[2].pod_ranges = vec![net("192.0.2.0/25").into()];
        let faults = vpc.set_cluster(crowded.clone()).await.unwrap();
        assert_eq!(
            Vec::from_iter(faults.iter().map(|fault| fault.code)),
            [Code::AddressRangeCollides]
        );
        assert_eq!(vpc.set_cluster(crowded).await.unwrap(), []);
        assert_eq!(own.pod.dial(&near.pod), own.pod.address);
        assert_eq!(own.link_to("10.244.250.2"), "dev vx00c0ffee");

        vpc.set_cluster(Cluster { peers: Vec::new(), ..whole.clone() }).await.unwrap();
        assert_eq!(own.pod.refusal("10.244.1.2"), ConnectionRefused);
        assert!(!own.state().contains("4789"));
        vpc.set_cluster(whole).await.unwrap();
        assert_eq!(own.state(), before);

        own.host.sh(&format!("nft add table ip berth-{TAG}-services"));
        Vpc::remove(&own.host.namespace, TAG).await.unwrap();
        let state = own.state();
        assert!(![TAG, "proto 98", "10.244"].iter().any(|ours| state.contains(ours)), "{state}");
    });
}
