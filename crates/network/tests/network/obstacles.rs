//! Host firewalls: what berth says of one must agree with what it does to real packets.

use berth_network::{Routing, obstacles};
use berth_rig::{require, run, sh};

use crate::nodes::cluster;
use crate::world::{Peer, TAG, open, receive, send, test};

const DOCKER: &str = "IPTABLES -P FORWARD DROP
    IPTABLES -N DOCKER-USER
    IPTABLES -A DOCKER-USER -j RETURN
    IPTABLES -A FORWARD -j DOCKER-USER
    IPTABLES -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    IPTABLES -A FORWARD -i docker0 ! -o docker0 -j ACCEPT";

const FINAL_REJECT: &str = "IPTABLES -N last
    IPTABLES -A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    IPTABLES -A FORWARD -m conntrack --ctstate INVALID -j DROP
    IPTABLES -A FORWARD -g last
    IPTABLES -A last -s 192.168.0.0/16 -j ACCEPT
    IPTABLES -A last -m comment --comment 'the end' -j REJECT";

const ZONES: &str = r#"nft 'table inet zones {
    chain public { }
    chain forward {
        type filter hook forward priority 10
        ct state vmap { established : accept, invalid : drop }
        iifname { "lo", "wg0" } accept
        jump public
        counter reject with icmpx admin-prohibited
    }
}'"#;

const HARMLESS: &str = "IPTABLES -A FORWARD -p tcp --dport 25 -j REJECT
    IPTABLES -A FORWARD -i eth0 -m conntrack --ctstate NEW -j DROP
    IPTABLES -P INPUT DROP
    IPTABLES -A INPUT -s 10.0.0.0/8 -m addrtype --dst-type LOCAL -j ACCEPT";

/// `expected` is the evidence and a part of the fix, or nothing.
fn check(rules: &str, expected: Option<(&str, &str)>) {
    test(async |host| {
        run(require("iptables-legacy", "iptables").arg("--version"));
        let outside = Peer::outside(&host);
        let pod = Peer::pod(&open(&host).await, "10.244.0.2").await;
        for program in ["iptables-nft", "iptables-legacy"] {
            sh(&rules.replace("IPTABLES", program));
            let (sender, receiver) = (pod.udp(pod.address), outside.udp(outside.address));
            let faults = obstacles(&host, TAG).await;
            assert_eq!(faults.len(), expected.iter().len(), "{program}: {faults:#?}");
            if let Some((evidence, command)) = expected {
                let table =
                    if program == "iptables-nft" { "table" } else { "iptables-legacy table" };
                assert_eq!(faults[0].evidence, [evidence.replace("TABLE", table)]);
                let fix = faults[0].fix.as_ref().unwrap();
                assert!(fix.contains(command), "{fix}");
                send(&sender, &receiver, "before");
                sh(fix);
                assert_eq!(obstacles(&host, TAG).await, [], "{fix}");
            }
            send(&sender, &receiver, "after");
            assert_eq!(receive(&receiver), "after");
            pod.dial(&outside);
            sh("nft delete table inet zones 2>/dev/null || :");
        }
    });
}

#[test]
fn dockers_policy_is_fixed_in_its_users_chain() {
    let evidence = "the chain FORWARD of the TABLE filter has the policy drop";
    check(DOCKER, Some((evidence, "-I DOCKER-USER -i b00c0ffee+ -j ACCEPT")));
}

#[test]
fn a_final_reject_is_named() {
    let evidence = "rule 2 in the chain last of the TABLE filter rejects it";
    check(FINAL_REJECT, Some((evidence, "-I FORWARD -i b00c0ffee+ -j ACCEPT")));
}

#[test]
fn a_native_table_gets_a_native_fix() {
    let evidence = "rule 4 in the chain forward of the table zones rejects it";
    check(ZONES, Some((evidence, "nft 'insert rule inet zones forward iifname")));
}

#[test]
fn rules_about_other_traffic_are_no_obstacle() {
    check(HARMLESS, None);
}

#[test]
fn a_closed_node_is_told_all_that_its_peers_need() {
    test(async |_| {
        let [own, near, far] = cluster([Routing::Auto; 3]).await;
        own.host.sh("iptables -P FORWARD DROP; iptables -P INPUT DROP");
        let faults = obstacles(&own.host.namespace, TAG).await;
        assert_eq!(faults.len(), 2, "{faults:#?}");
        faults.iter().for_each(|fault| _ = own.host.sh(fault.fix.as_ref().unwrap()));
        assert_eq!(obstacles(&own.host.namespace, TAG).await, []);
        for other in [near, far] {
            assert_eq!(other.pod.dial(&own.pod), other.pod.address);
        }
        own.pod.dial(&Peer::new(&own.host.namespace, own.vpc.gateway()));
    });
}
