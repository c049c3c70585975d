//! Sharing a host: with its own routes, and with other berths.

use berth_fault::Code;
use berth_network::{Ipv4Net, Namespace, Vpc, claim_range, default_address};
use berth_rig::{HOST_ADDRESS, sh};
use tokio::task::JoinSet;

use crate::world::{OTHER_TAG, Peer, TAG, ip, net, network_state, open, test};

#[test]
fn two_tags_never_disturb_each_other() {
    test(async |host| {
        let outside = Peer::outside(&host);
        let stays = Peer::pod(&open(&host).await, "10.244.0.2").await;
        let before = network_state();

        let fault = Vpc::open(&host, OTHER_TAG, net("10.244.0.0/16")).await.unwrap_err();
        assert_eq!(fault.code, Code::AddressRangeCollides);
        assert_eq!(fault.evidence, ["another berth, tagged 00c0ffee, holds 10.244.0.0/24"]);
        assert_eq!(network_state(), before);

        let range = claim_range(&host, OTHER_TAG, 24).await.unwrap();
        let other = Vpc::open(&host, OTHER_TAG, range).await.unwrap();
        let goes = Peer::pod(&other, &range.hosts().nth(1).unwrap().to_string()).await;
        assert_eq!(goes.dial(&outside), HOST_ADDRESS);

        Vpc::remove(&host, OTHER_TAG).await.unwrap();
        assert_eq!(network_state(), before);
        assert_eq!(stays.dial(&outside), HOST_ADDRESS);
    });
}

#[test]
fn a_pod_range_may_lie_inside_a_route_but_not_cover_one() {
    test(async |host| {
        sh("ip route add 10.0.0.0/8 dev eth0; ip route add 10.244.1.128/25 dev eth0");
        let fault = Vpc::open(&host, TAG, net("10.244.1.0/24")).await.unwrap_err();
        assert_eq!(fault.evidence, ["the host has a route to 10.244.1.128/25"]);

        Vpc::open(&host, TAG, net("10.244.2.0/24")).await.unwrap();
        open(&host).await;
        assert_eq!(
            sh("ip route show proto 98").trim(),
            "unreachable 10.244.0.0/24 metric 12648430"
        );
    });
}

#[test]
fn a_claim_avoids_the_hosts_routes_and_lasts_until_removal() {
    test(async |host| {
        sh("ip route add 0.0.0.0/1 dev eth0; ip route add 128.0.0.0/1 dev eth0
            ip route add 10.0.0.0/8 dev eth0; ip route add 172.16.0.0/12 dev eth0 table 52
            ip route add 192.168.200.0/24 dev eth0");
        for _ in 0..2 {
            assert_eq!(claim_range(&host, TAG, 18).await.unwrap(), net("192.168.128.0/18"));
        }
        let fault = claim_range(&host, OTHER_TAG, 18).await.unwrap_err();
        assert_eq!(fault.code, Code::AddressRangeCollides);
        assert!(fault.to_string().contains("172.16.0.0/12"), "{fault}");

        Vpc::remove(&host, TAG).await.unwrap();
        assert_eq!(claim_range(&host, OTHER_TAG, 18).await.unwrap(), net("192.168.128.0/18"));
    });
}

#[test]
fn racing_claims_never_overlap() {
    test(async |host| {
        let mut tasks = JoinSet::new();
        for index in 1..=16_u8 {
            // These tags all begin their search at the same place.
            let (host, tag) = (host.clone(), format!("{index:02x}000000"));
            tasks.spawn(async move { claim_range(&host, &tag, 23 + index % 2).await.unwrap() });
        }
        let claims: Vec<Ipv4Net> = tasks.join_all().await;
        for claim in &claims {
            assert_eq!(
                claims.iter().filter(|other| other.contains(claim)).count(),
                1,
                "{claims:?}"
            );
        }
        assert_eq!(sh("ip route show proto 98").lines().count(), claims.len());
    });
}

#[test]
fn the_default_address_follows_the_routes_and_is_never_loopback() {
    test(async |host| {
        let toward = async |text: &str| default_address(&host, text.parse().ok()).await.unwrap();
        sh("ip address add 192.0.2.1/24 dev nowhere; ip route add blackhole 10.0.0.0/8");
        assert_eq!(toward("192.0.2.9").await, Some(ip("192.0.2.1")));
        assert_eq!(toward("192.0.2.1").await, Some(ip("192.0.2.1")));
        for elsewhere in ["", "127.0.0.1", "::1", "10.0.0.1"] {
            assert_eq!(toward(elsewhere).await, Some(HOST_ADDRESS), "{elsewhere}");
        }
        sh("ip route delete default");
        assert_eq!(toward("127.0.0.1").await, None);
    });
}

#[test]
fn a_namespace_is_entered_by_one_thread_only() {
    test(async |host| {
        let links = || sh("ip -o link show up | cut -d: -f2");
        let before = links();
        let created = Namespace::create().unwrap();
        assert_eq!(created.run(links).unwrap().trim(), "lo");
        assert_eq!(links(), before);

        created.enter().unwrap();
        assert_eq!(Namespace::current().unwrap().run(links).unwrap().trim(), "lo");
        assert_eq!(host.run(links).unwrap(), before);
        let fault = Namespace::open("/run/missing").unwrap_err();
        assert_eq!(fault.summary, "cannot open the namespace /run/missing");
    });
}
