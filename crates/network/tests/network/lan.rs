//! A local cluster's network, with pod networks on its nodes.

use std::io::ErrorKind::HostUnreachable;

use berth_fault::Code;
use berth_network::{Cluster, Lan, RangeChoice, Routing, Uplink, Vpc, default_address};
use berth_rig::{HOST_ADDRESS, sh};

use crate::world::{OTHER_TAG, Peer, TAG, member, net, network_state, receive, send, test};

/// Adds node `index`, with one pod.
async fn node(lan: &Lan, index: u8) -> (Peer, Peer) {
    let (namespace, address) = lan.add_host(index).await.unwrap();
    let node = Peer::new(&namespace, address);
    let bridge = Peer::new(lan.namespace(), lan.address()).udp(lan.address());
    send(&node.udp(address), &bridge, "the first packet");
    assert_eq!(receive(&bridge), "the first packet");

    let range = net(&format!("10.244.{index}.0/24"));
    let uplink = Uplink::find(&namespace, address, Routing::Direct).await.unwrap();
    let vpc = Vpc::join(&namespace, TAG, range, uplink).await.unwrap();
    let other = member(index ^ 1, (address.to_bits() ^ 1).into());
    vpc.set_cluster(Cluster { peers: vec![other], ..Cluster::default() }).await.unwrap();
    lan.route(range, address).await.unwrap();
    (node, Peer::pod(&vpc, &format!("10.244.{index}.2")).await)
}

#[test]
fn host_control_plane_nodes_and_pods_reach_each_other() {
    test(async |host| {
        let outside = Peer::outside(&host);
        sh("ip link set eth0 mtu 1380");
        let lan = Lan::create(&host, TAG).await.unwrap();
        let (host, control_plane) =
            (Peer::new(&host, lan.host_address()), Peer::new(lan.namespace(), lan.address()));
        assert_eq!(host.dial(&control_plane), host.address);

        let (node_a, pod_a) = node(&lan, 0).await;
        let (node_b, pod_b) = node(&lan, 1).await;
        assert_eq!(default_address(&node_a.namespace, None).await.unwrap(), Some(node_a.address));
        assert_eq!(host.dial(&node_b), host.address);
        assert_eq!(node_a.dial(&host), node_a.address);
        assert_eq!(node_a.dial(&node_b), node_a.address);
        assert_eq!(control_plane.dial(&pod_a), control_plane.address);
        assert_eq!(pod_a.dial(&control_plane), node_a.address);
        assert_eq!(pod_a.dial(&pod_b), pod_a.address);
        for inside in [&control_plane, &node_a, &pod_b] {
            assert_eq!(inside.dial(&outside), HOST_ADDRESS);
        }
        assert!(pod_a.sh("ip link show eth0").contains("mtu 1380"));
    });
}

#[test]
fn a_rejected_range_stays_inside_and_its_routes_still_work() {
    test(async |host| {
        let outside = Peer::outside(&host);
        let lan = Lan::create(&host, TAG).await.unwrap();
        let (node, pod) = node(&lan, 0).await;
        for range in ["10.244.0.0/16", "10.244.0.0/24", "10.244.0.0/16"] {
            lan.reject(net(range)).await.unwrap();
        }
        let control_plane = Peer::new(lan.namespace(), lan.address());
        assert_eq!(control_plane.refusal("10.244.9.2"), HostUnreachable);
        assert_eq!(node.refusal("10.244.9.2"), HostUnreachable);
        assert_eq!(control_plane.dial(&pod), control_plane.address);
        pod.dial(&outside);
        assert_eq!(outside.addresses_seen(), ["198.51.100.1", "203.0.113.7"]);
    });
}

#[test]
fn clusters_share_a_host_and_pod_ranges_and_leave_nothing() {
    test(async |host| {
        let outside = Peer::outside(&host);
        let before = network_state();
        let stale = Lan::create(&host, TAG).await.unwrap();
        let first = Lan::create(&host, TAG).await.unwrap();
        assert_eq!(first.address(), stale.address());
        let second = Lan::create(&host, OTHER_TAG).await.unwrap();
        let (_first_node, first_pod) = node(&first, 0).await;
        let _replaced = node(&second, 0).await;
        let (_node, second_pod) = node(&second, 0).await;
        assert_eq!(second.add_host(253).await.unwrap_err().code, Code::AddressRangeFull);
        assert_eq!(first_pod.dial(&outside), HOST_ADDRESS);

        Lan::remove(&host, TAG).await.unwrap();
        assert_eq!(second_pod.dial(&outside), HOST_ADDRESS);
        for _ in 0..2 {
            Lan::remove(&host, OTHER_TAG).await.unwrap();
            assert_eq!(network_state(), before);
        }
    });
}

#[test]
fn a_failed_create_says_why_and_leaves_nothing() {
    test(async |host| {
        let before = network_state();
        sh("mount -o remount,bind,ro /proc/sys/net");
        let fault = Lan::create(&host, TAG).await.unwrap_err();
        assert_eq!(fault.summary, "cannot set /proc/sys/net/ipv4/ip_forward to 1");
        assert!(fault.fix.unwrap().contains("writable"));
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_range_is_had_again_while_it_is_free_and_a_reserved_one_never() {
    test(async |host| {
        let range = async |preferred, reserved| {
            let lan = Lan::create_in(&host, TAG, RangeChoice { preferred, reserved }).await;
            Lan::remove(&host, TAG).await.unwrap();
            lan.unwrap().range()
        };
        let usual = range(None, vec![]).await;
        let other = range(None, vec![usual]).await;
        assert_ne!(other, usual);
        assert_eq!(range(Some(other), vec![]).await, other);
        sh(&format!("ip route add {other} dev eth0"));
        assert_eq!(range(Some(other), vec![]).await, usual);
    });
}

#[test]
fn a_host_and_its_route_can_be_taken_away() {
    test(async |host| {
        let lan = Lan::create(&host, TAG).await.unwrap();
        let ((gone, pod), _kept) = (node(&lan, 0).await, node(&lan, 1).await);
        lan.reject(net("10.244.0.0/24")).await.unwrap();
        let control_plane = Peer::new(lan.namespace(), lan.address());
        control_plane.dial(&pod);
        for _ in 0..2 {
            lan.unroute(net("10.244.0.0/24")).await.unwrap();
            lan.remove_host(0).await.unwrap();
        }
        assert_eq!(control_plane.refusal("10.244.0.2"), HostUnreachable);
        assert!(!gone.sh("ip link").contains("eth0"));
    });
}
