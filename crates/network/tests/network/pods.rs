//! What a pod can reach, from attach to detach.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use berth_fault::Code;
use berth_network::{Addresses, Namespace, Vpc};
use berth_rig::{HOST_ADDRESS, eventually, sh};
use tokio::task::JoinSet;

use crate::world::{Peer, TAG, ip, network_state, open, receive, send, test};

#[test]
fn pods_and_the_node_reach_each_other_untranslated() {
    test(async |host| {
        let vpc = open(&host).await;
        let (a, b) = (Peer::pod(&vpc, "10.244.0.2").await, Peer::pod(&vpc, "10.244.0.3").await);
        let node = Peer::new(&host, HOST_ADDRESS);
        assert_eq!(a.dial(&b), a.address);
        assert_eq!(a.dial(&node), a.address);
        assert_eq!(node.dial(&b), vpc.gateway());
        assert_eq!(a.dial(&Peer::new(&a.namespace, ip("127.0.0.1"))), ip("127.0.0.1"));
    });
}

#[test]
fn a_host_with_no_address_or_route_runs_pods() {
    test(async |host| {
        sh("ip link delete eth0");
        let vpc = open(&host).await;
        let (a, b) = (Peer::pod(&vpc, "10.244.0.2").await, Peer::pod(&vpc, "10.244.0.3").await);
        let node = Peer::new(&host, vpc.gateway());
        assert_eq!(a.dial(&b), a.address);
        assert_eq!(a.dial(&node), a.address);
        assert_eq!(node.dial(&b), node.address);
    });
}

#[test]
fn egress_is_masqueraded_and_has_the_uplinks_mtu() {
    test(async |host| {
        let outside = Peer::outside(&host);
        sh("ip link set eth0 mtu 1380");
        let pod = Peer::pod(&open(&host).await, "10.244.0.2").await;
        assert_eq!(pod.dial(&outside), HOST_ADDRESS);
        assert!(pod.sh("ip link show eth0").contains("mtu 1380"));
    });
}

#[test]
fn opening_again_loses_no_packet_and_changes_nothing() {
    test(async |host| {
        let outside = Peer::outside(&host);
        let pod = Peer::pod(&open(&host).await, "10.244.0.2").await;
        let listener = outside.listen();
        let mut client =
            pod.connect(outside.address, listener.local_addr().unwrap().port()).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        let (sender, receiver) = (pod.udp(pod.address), outside.udp(outside.address));
        let before = network_state();

        let done = Arc::new(AtomicBool::new(false));
        let stop = done.clone();
        let traffic = std::thread::spawn(move || {
            for count in (0..1_000_000).take_while(|_| !stop.load(Ordering::Relaxed)) {
                send(&sender, &receiver, &count.to_string());
                assert_eq!(receive(&receiver), count.to_string());
            }
        });
        for _ in 0..10 {
            open(&host).await;
        }
        done.store(true, Ordering::Relaxed);
        traffic.join().unwrap();

        let mut text = [0; 5];
        client.write_all(b"alive").unwrap();
        server.read_exact(&mut text).unwrap();
        assert_eq!(&text, b"alive");
        assert_eq!(network_state(), before);
    });
}

#[test]
fn a_hundred_pods_attach_at_once_and_leave_nothing() {
    test(async |host| {
        let before = network_state();
        let vpc = Arc::new(open(&host).await);
        let mut addresses = Addresses::new(vpc.pod_range());
        let mut tasks = JoinSet::new();
        for _ in 0..100 {
            let (vpc, address) = (vpc.clone(), addresses.allocate().unwrap());
            let node = Peer::new(&host, HOST_ADDRESS);
            tasks.spawn(async move {
                let pod = Peer::pod(&vpc, &address.to_string()).await;
                // UDP sends nothing twice: the very first packet must arrive, each way.
                let (inside, outside) = (pod.udp(pod.address), node.udp(node.address));
                send(&outside, &inside, "in");
                send(&inside, &outside, "out");
                assert_eq!([receive(&inside), receive(&outside)], ["in", "out"]);
                pod
            });
        }
        let pods = tasks.join_all().await;
        for pair in pods.windows(2) {
            assert_eq!(pair[0].dial(&pair[1]), pair[0].address);
        }
        for _ in 0..2 {
            Vpc::remove(&host, TAG).await.unwrap();
            assert_eq!(network_state(), before);
        }
    });
}

#[test]
fn a_detached_pod_is_cut_off_and_its_address_can_be_used_again() {
    test(async |host| {
        let vpc = open(&host).await;
        let empty = network_state();
        let (old, other) =
            (Peer::pod(&vpc, "10.244.0.2").await, Peer::pod(&vpc, "10.244.0.3").await);
        for _ in 0..2 {
            vpc.detach(old.address).await.unwrap();
        }
        {
            let receiver = other.udp(other.address);
            send(&old.udp(old.address), &receiver, "from the detached pod");
            let new = Peer::pod(&vpc, "10.244.0.2").await;
            send(&new.udp(new.address), &receiver, "from its successor");
            assert_eq!(receive(&receiver), "from its successor");
        }

        for pod in [old, other] {
            vpc.detach(pod.address).await.unwrap();
        }
        eventually("the links to go with their namespaces", || match network_state() {
            state if state == empty => Ok(()),
            state => Err(state),
        });
        vpc.detach(ip("10.244.0.2")).await.unwrap();
    });
}

#[test]
fn a_half_finished_attach_can_be_repeated() {
    test(async |host| {
        let vpc = open(&host).await;
        let pod = Peer::pod(&vpc, "10.244.0.2").await;
        pod.sh("ip link set eth0 down; ip address flush dev eth0; ip link set lo down");
        vpc.attach(&pod.namespace, pod.address).await.unwrap();
        assert_eq!(Peer::new(&host, HOST_ADDRESS).dial(&pod), vpc.gateway());

        // A node that crashed before recording the first address picks another.
        let pod = Peer::new(&pod.namespace, ip("10.244.0.3"));
        vpc.attach(&pod.namespace, pod.address).await.unwrap();
        assert_eq!(Peer::new(&host, HOST_ADDRESS).dial(&pod), vpc.gateway());
        assert!(!network_state().contains("10.244.0.2"));
    });
}

#[test]
fn a_wrong_address_or_namespace_is_refused_and_changes_nothing() {
    test(async |host| {
        let vpc = open(&host).await;
        let before = network_state();
        let pod = Namespace::create().unwrap();
        for address in ["10.244.0.0", "10.244.0.1", "10.244.0.255", "10.245.0.2"] {
            let fault = vpc.attach(&pod, ip(address)).await.unwrap_err();
            assert_eq!(fault.summary, format!("no pod can have {address}"));
        }
        let fault = vpc.attach(&host, ip("10.244.0.2")).await.unwrap_err();
        assert_eq!(fault.code, Code::NetworkSetupFailed);
        assert_eq!(network_state(), before);
    });
}
