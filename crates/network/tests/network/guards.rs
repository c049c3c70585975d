//! What a pod cannot send, and what never leaves the node.

use std::io::ErrorKind::{ConnectionRefused, HostUnreachable};
use std::net::{Ipv4Addr, Ipv6Addr};

use berth_rig::{HOST_ADDRESS, sh};

use crate::world::{Peer, TAG, ip, open, receive, send, test, with_services};

#[test]
fn a_pod_cannot_send_from_another_address() {
    test(async |host| {
        let outside = Peer::outside(&host);
        let vpc = open(&host).await;
        let (pod, other) =
            (Peer::pod(&vpc, "10.244.0.2").await, Peer::pod(&vpc, "10.244.0.3").await);
        let _neighbour = Peer::pod(&vpc, "10.244.0.4").await;
        let forged = ["10.244.0.4", "10.244.0.99", "10.244.0.1", "192.0.2.9"];
        pod.sh(&forged.map(|address| format!("ip route add local {address} dev lo\n")).concat());

        for target in [other, Peer::new(&host, HOST_ADDRESS), outside] {
            let receiver = target.udp(target.address);
            for address in forged {
                send(&pod.udp(ip(address)), &receiver, address);
            }
            send(&pod.udp(pod.address), &receiver, "genuine");
            assert_eq!(receive(&receiver), "genuine");
        }
    });
}

#[test]
fn a_pod_cannot_reach_the_hosts_loopback_or_send_it_ipv6() {
    test(async |host| {
        sh("echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet");
        let pod = Peer::pod(&open(&host).await, "10.244.0.2").await;
        let link = format!("b{TAG}f40002");
        sh(&format!("ip address add fd00::1/64 dev {link} nodad"));
        pod.sh("echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet
            ip link set lo down
            ip address flush dev lo
            ip address add fd00::2/64 dev eth0 nodad
            ip neighbour add fd00::1 lladdr 06:62:0a:f4:00:02 dev eth0");

        let receiver = Peer::new(&host, HOST_ADDRESS).udp(Ipv6Addr::UNSPECIFIED);
        let port = receiver.local_addr().unwrap().port();
        let (v4, v6) = (pod.udp(pod.address), pod.udp(Ipv6Addr::UNSPECIFIED));
        let send_all = || {
            v4.send_to(b"loopback", (Ipv4Addr::LOCALHOST, port)).unwrap();
            v6.send_to(b"IPv6", ("fd00::1", port)).unwrap();
            v4.send_to(b"allowed", (HOST_ADDRESS, port)).unwrap();
        };
        send_all();
        assert_eq!(receive(&receiver), "allowed");

        // Only the guard stood in their way.
        sh(&format!("nft flush chain inet berth-{TAG} guard"));
        send_all();
        let mut received = [(); 3].map(|()| receive(&receiver));
        received.sort();
        assert_eq!(received, ["IPv6", "allowed", "loopback"]);
    });
}

#[test]
fn unknown_pod_and_service_addresses_are_refused_and_never_leave() {
    test(async |host| {
        let outside = Peer::outside(&host);
        let vpc = open(&host).await;
        vpc.set_cluster(with_services()).await.unwrap();
        let pod = Peer::pod(&open(&host).await, "10.244.0.2").await;
        let node = Peer::new(&host, HOST_ADDRESS);

        for address in ["10.244.0.99", "10.96.0.10"] {
            let socket = pod.udp(pod.address);
            socket.connect((address, 53)).unwrap();
            socket.send(b"?").unwrap();
            assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ConnectionRefused);
        }
        // More often than the kernel would send an ICMP error.
        for _ in 0..20 {
            assert_eq!(pod.refusal("10.244.0.99"), ConnectionRefused);
            assert_eq!(pod.refusal("10.96.0.10"), ConnectionRefused);
            assert_eq!(node.refusal("10.244.0.99"), HostUnreachable);
            assert_eq!(node.refusal("10.96.0.10"), ConnectionRefused);
        }
        pod.dial(&outside);
        assert_eq!(outside.addresses_seen(), ["198.51.100.1", "203.0.113.7"]);
    });
}

#[test]
fn a_service_that_another_proxy_translates_still_works() {
    test(async |host| {
        let vpc = open(&host).await;
        vpc.set_cluster(with_services()).await.unwrap();
        let (client, backend) =
            (Peer::pod(&vpc, "10.244.0.2").await, Peer::pod(&vpc, "10.244.0.3").await);
        sh("nft add table ip proxy
            for hook in prerouting output; do
                nft \"add chain ip proxy $hook { type nat hook $hook priority -100; }\"
                nft add rule ip proxy $hook ip daddr 10.96.0.10 dnat to 10.244.0.3
            done");
        let listener = backend.listen();
        for client in [client, Peer::new(&host, vpc.gateway())] {
            let port = listener.local_addr().unwrap().port();
            let _stream = client.connect(ip("10.96.0.10"), port).unwrap();
            assert_eq!(listener.accept().unwrap().1.ip(), client.address);
        }
    });
}
