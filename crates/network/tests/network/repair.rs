//! What comes back after another program has removed it, and what is said.

use std::collections::BTreeSet;

use berth_network::{Cluster, Namespace, Repair, Routing, Uplink, Vpc, Watchdog};
use berth_rig::{HOST_ADDRESS, PATIENCE, sh};

use crate::nodes::cluster;
use crate::world::{Peer, TAG, ip, member, net, open, test, with_services};

async fn next(watchdog: &mut Watchdog) -> Repair {
    let repair = tokio::time::timeout(PATIENCE, watchdog.next()).await.unwrap();
    assert_eq!(repair.faults, []);
    repair
}

/// Lines in any order, since what is made again moves to the end of a list.
fn lines(state: &str) -> BTreeSet<&str> {
    state.lines().map(|line| line.split('@').next().unwrap().trim()).collect()
}

#[test]
fn each_part_comes_back_and_is_named() {
    test(async |_| {
        let [own, near, far] = cluster([Routing::Auto; 3]).await;
        let mut watchdog = own.vpc.watchdog().await.unwrap();
        let before = own.state();
        let names = |text: &str| {
            let text = text.replace("TABLE", &format!("berth-{TAG}"));
            text.replace("POD", &format!("b{TAG}f40002")).replace("TUNNEL", &format!("vx{TAG}"))
        };
        for (damage, restored) in [
            ("nft flush ruleset", "the nftables table TABLE"),
            ("nft delete chain inet TABLE tunnel-input", "the nftables table TABLE"),
            (
                "nft 'delete element inet TABLE routed { 10.244.1.0/24 }'",
                "the nftables table TABLE",
            ),
            ("nft 'add table inet TABLE { flags dormant; }'", "the nftables table TABLE"),
            ("ip route delete 10.244.0.2", "the route to 10.244.0.2/32"),
            ("ip route delete 10.244.1.0/24", "the route to 10.244.1.0/24"),
            ("ip route replace 10.244.2.0/24 dev lo metric 12648430", "the route to 10.244.2.0/24"),
            (
                "ip route delete unreachable 10.244.0.0/24",
                "the unreachable route for 10.244.0.0/24",
            ),
            ("ip route flush proto 98", "the route to 10.96.0.0/16"),
            ("ip address delete 10.244.0.1/32 dev lo", "the address 10.244.0.1 on lo"),
            ("ip neighbour delete 10.244.0.2 dev POD", "the neighbour 10.244.0.2 on POD"),
            (
                "bridge fdb delete 0a:62:cb:00:71:0c dev TUNNEL",
                "the tunnel's FDB entry for 203.0.113.12",
            ),
            ("ip link delete TUNNEL", "the tunnel TUNNEL"),
            ("ip link set TUNNEL down", "the route to 10.244.2.0/24"),
            ("ip link set POD down", "the route to 10.244.0.2/32"),
            ("ip link delete POD", "the link POD"),
            ("echo 0 >/proc/sys/net/ipv4/ip_forward", "net.ipv4.ip_forward"),
            (
                "ip link set eth0 down; ip link set eth0 up; ip route add default via 192.0.2.1",
                "the route to 10.244.1.0/24",
            ),
        ] {
            own.host.sh(&names(damage));
            let repair = next(&mut watchdog).await;
            assert!(repair.restored.contains(&names(restored)), "{damage}: {repair}");
            assert!(repair.rewrite_tables || !damage.starts_with("nft"), "{damage}");
            assert_eq!(lines(&own.state()), lines(&before), "{damage}");
            for other in [&near, &far] {
                assert_eq!(own.pod.dial(&other.pod), own.pod.address, "{damage}");
            }
        }
    });
}

#[test]
fn the_tags_other_tables_are_watched_through_a_flood() {
    test(async |host| {
        // A program that bears our threads' name stands for the task that writes the Services.
        sh(&format!(
            "ln -s $(command -v nft) /run/berth-netlink
            {{
                echo 'table ip berth-{TAG}-services {{ set marks {{ type mark; elements = {{'
                seq -s, 30000
                echo '}}; }}; }}'
            }} >/run/services"
        ));
        let vpc = open(&host).await;
        let mut watchdog = vpc.watchdog().await.unwrap();
        sh("/run/berth-netlink -f /run/services; ip route flush proto 98");
        let repair = next(&mut watchdog).await;
        assert!(!repair.rewrite_tables, "{repair}");

        sh(&format!("nft 'delete element ip berth-{TAG}-services marks {{ 7 }}'"));
        let repair = next(&mut watchdog).await;
        assert!(repair.rewrite_tables && repair.culprits.contains("nft"), "{repair:?}");

        // Here the notice that matters is among those that are lost.
        sh(&format!(
            "sed -i s/berth-{TAG}-services/theirs/ /run/services
            echo 'delete element ip berth-{TAG}-services marks {{ 8 }}' >>/run/services
            nft -f /run/services"
        ));
        assert!(next(&mut watchdog).await.rewrite_tables);
    });
}

#[test]
fn normal_work_is_never_taken_for_damage() {
    test(async |host| {
        let adopted = Peer::pod(&open(&host).await, "10.244.0.2").await;
        let uplink = Uplink::find(&host, HOST_ADDRESS, Routing::Auto);
        let range = net("10.244.0.0/24");
        let vpc = Vpc::join(&host, TAG, range, uplink.await.unwrap()).await.unwrap();
        vpc.adopt(&adopted.namespace, adopted.address).await.unwrap();
        let mut watchdog = vpc.watchdog().await.unwrap();
        let work = async {
            for index in 1..=10 {
                let pod = Peer::pod(&vpc, "10.244.0.3").await;
                let peers = vec![member(index, [203, 0, 113, index].into())];
                vpc.set_cluster(Cluster { peers, ..with_services() }).await.unwrap();
                sh(&format!("nft add table ip theirs; ip address add 192.0.2.{index} dev nowhere"));
                vpc.detach(pod.address).await.unwrap();
            }
            // A pod whose namespace ends before it is detached.
            sh("ip netns add brief");
            vpc.attach(&Namespace::open("/run/netns/brief").unwrap(), ip("10.244.0.4"))
                .await
                .unwrap();
            sh("ip netns delete brief");
            vpc.set_cluster(with_services()).await.unwrap();
            sh("ip route delete 10.244.0.2");
        };
        let (repair, ()) = tokio::join!(next(&mut watchdog), work);
        assert_eq!(repair.restored, ["the route to 10.244.0.2/32"]);
        assert!(!repair.rewrite_tables);
    });
}
