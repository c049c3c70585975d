//! NetworkPolicy, with real packets between real pods.
//!
//! `BERTH_POLICY_SEEDS=100..200` tries other random policies.

mod model;
mod probe;
mod random;
mod town;

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::time::Duration;

use berth_rig::{PATIENCE, eventually, sealed};
use serde_json::{Value, json};

use self::probe::{LINGER, PORTS, Station, senders};
use self::random::Dealer;
use self::town::{NAMESPACES, Town, policy};
use crate::host::{Host, await_field, kill};
use crate::kube::Kube;

#[test]
fn policies_hold_across_three_nodes() {
    sealed(|| {
        let host = Host::new();
        let kube = Kube::create_with(&host, &["--nodes", "3", "--no-ingress"]);
        let (mut town, daemon) = (Town::found(host, Some(kube)), ["--node-name", "dev-node-0"]);
        check_all(&mut town, 0..6, &daemon);
        check_that_watches_end_with_the_last_policy(&mut town);
        check_a_node_that_may_not_list_policies(&town, &daemon);
    });
}

#[test]
fn policies_hold_under_berth_run() {
    sealed(|| check_all(&mut Town::found(Host::new(), None), 6..18, &["daemon"]));
}

fn check_all(town: &mut Town, seeds: Range<u64>, daemon: &[&str]) {
    town.await_model("no policy");
    assert_eq!(table(town), "");
    let chosen = std::env::var("BERTH_POLICY_SEEDS").ok().map(|text| {
        let (first, end) = text.split_once("..").expect("a range of seeds, such as 100..200");
        first.parse().unwrap()..end.parse().unwrap()
    });
    chosen.unwrap_or(seeds).for_each(|seed| check_random_policies(town, seed));
    check_a_new_pods_first_packets(town);
    check_services_and_dns(town);
    check_a_restart_and_a_repair(town, daemon);
    town.repeal_all();
    assert_eq!(table(town), "");
}

/// The first node's, as `inet NAME`. Empty if it has none.
fn table(town: &Town) -> String {
    town.on_first_node("nft list tables | sed -n 's/^table \\(.*-policy\\)$/\\1/p'").trim().into()
}

fn named(name: &str) -> Value {
    json!({"matchLabels": {"name": name}})
}

/// The pod `a/NAME` may have only these rules.
fn confine(name: &str, ingress: Value, egress: Value) -> Value {
    let mut spec = json!({"podSelector": named(name), "ingress": ingress, "egress": egress});
    spec["policyTypes"] = json!(["Ingress", "Egress"]);
    policy("a", name, spec)
}

fn check_random_policies(town: &mut Town, seed: u64) {
    let addresses = town.stations.iter().map(|station| station.address).collect();
    let mut dealer = Dealer { dice: crate::dice::Dice(seed), addresses };
    let policies: Vec<_> = (0..2 + dealer.below(5))
        .map(|index| policy(NAMESPACES[dealer.below(3)], &format!("n{index}"), dealer.spec()))
        .collect();
    // The second time, only labels change.
    for _ in 0..2 {
        let world = &mut town.world;
        world.namespaces.iter_mut().chain(&mut world.pods).for_each(|each| dealer.relabel(each));
        town.enact(&format!("the seed {seed}"), policies.clone());
    }
}

/// Each ping is one packet, so there is no second try to hide a wrong verdict on the first.
fn check_a_new_pods_first_packets(town: &mut Town) {
    let to_friend = json!([{"to": [{"podSelector": named("p0")}]}]);
    let from_newcomer = json!([{"from": [{"podSelector": named("new")}]}]);
    let policies =
        vec![confine("new", json!([]), to_friend), confine("p0", from_newcomer, json!([]))];
    if town.kube.is_some() {
        town.enact("a policy for a pod to come", policies);
    } else {
        // Files arrive in one step, so the pod may even come with the very first policies.
        town.repeal_all();
        town.world.policies = policies;
    }
    // Both are on its node, and the stranger accepts anyone.
    let (friend, stranger) = (town.stations[0].address, town.stations[3].address);
    let ping =
        |name, address, wait| format!("ping -c 1 -W {wait} {address} >/dev/null && echo {name}");
    let script =
        format!("{} & {}; wait", ping("stranger", stranger, 1), ping("friend", friend, 30));
    let newcomer = town.pod("a", "new", 0, &script);
    town.apply([&newcomer].into_iter().chain(&town.world.policies));
    await_field(|| town.get(&newcomer), "/status/phase", "Succeeded");
    assert_eq!(town.ask(&["logs"], &newcomer), "friend\n");
}

fn check_services_and_dns(town: &mut Town) {
    let to_backend = json!({"to": [{"podSelector": named("p0")}], "ports": [{"port": PORTS[0]}]});
    let kube_dns = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
        "podSelector": {"matchLabels": {"k8s-app": "kube-dns"}},
    });
    let to_dns = json!({"to": [kube_dns], "ports": [{"port": 53, "protocol": "UDP"}]});
    let policies = vec![
        confine("p0", json!([{"from": [{"podSelector": named("p1")}]}]), json!([])),
        confine("p1", json!([]), json!([to_backend, to_dns])),
    ];
    let spec = json!({"selector": {"name": "p0"}, "ports": [{"port": 80, "targetPort": PORTS[0]}]});
    let metadata = json!({"namespace": "a", "name": "shop"});
    town.apply([
        &json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}),
    ]);
    town.enact("a Service", policies);

    let [backend, client, stranger] = [0, 1, 3].map(|pod| &town.stations[pod]);
    let settings = std::fs::read_to_string(format!("/proc/{}/root/etc/resolv.conf", town.pid(1)));
    let settings = settings.unwrap();
    let server = settings.lines().find_map(|line| line.strip_prefix("nameserver ")).unwrap();
    let ask = |station: &Station| {
        let query =
            b"id\x01\0\0\x01\0\0\0\0\0\0\x04shop\x01a\x03svc\x07cluster\x05local\0\0\x01\0\x01";
        let socket = station.udp();
        socket.send_to(query, (server, 53)).unwrap();
        socket
    };
    let resolve = |station| eventually("the Service's name", || answer(&ask(station)));
    let service = SocketAddrV4::new(resolve(client), 80);
    // The stranger shares the backend's node, so that node's DNS server is known to work.
    assert_eq!(resolve(stranger), *service.ip());
    let unanswered = ask(backend);

    let dial = |station: &Station| station.dial([service].into_iter()).remove(0);
    for station in [client, backend] {
        let mut attempts = Vec::new();
        eventually("the Service", || {
            attempts.push(dial(station));
            attempts.iter().find_map(|each| each.peer_addr().ok()).ok_or(String::new())
        });
    }
    let refused = dial(stranger);
    std::thread::sleep(LINGER);
    assert!(refused.peer_addr().is_err());
    assert_eq!(senders(&unanswered).count(), 0);
}

/// The address in a DNS reply that has just one record.
fn answer(socket: &UdpSocket) -> Result<Ipv4Addr, String> {
    let mut buffer = [0; 512];
    socket.set_nonblocking(false).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    let length = socket.recv(&mut buffer).map_err(|error| error.to_string())?;
    match buffer[..length] {
        [_, _, _, _, _, _, 0, 1, 0, 0, 0, 0, .., a, b, c, d] => Ok([a, b, c, d].into()),
        ref reply => Err(format!("{reply:?}")),
    }
}

fn check_a_restart_and_a_repair(town: &mut Town, daemon: &[&str]) {
    let from_friend = json!([{"from": [{"podSelector": {"matchLabels": {"friend": "yes"}}}]}]);
    let policies = vec![confine("p0", from_friend, json!([]))];
    town.world.pods[1]["metadata"]["labels"]["friend"] = "yes".into();
    town.enact("one friend", policies.clone());

    let table = table(town);
    let handle = || town.on_first_node(&format!("nft -a list table {table} | sed -n 1p"));
    let before = handle();
    let [receiver, friend, stranger] = [0, 1, 2].map(|pod| town.stations[pod].udp());
    receiver.set_nonblocking(false).unwrap();
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    std::thread::scope(|scope| {
        let restart = scope.spawn(|| {
            kill(daemon);
            // Under `berth run`, it takes a command to start another.
            town.get(&town.world.pods[0]);
            eventually("a new table", || (handle() != before).then_some(()).ok_or(String::new()));
        });
        // Nothing is sent back, so every datagram is judged afresh.
        while !restart.is_finished() {
            for socket in [&stranger, &friend] {
                socket.send_to(b"?", receiver.local_addr().unwrap()).unwrap();
            }
            assert_eq!(receiver.recv_from(&mut [0]).unwrap().1, friend.local_addr().unwrap());
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    town.await_model("a new daemon");

    town.on_first_node(&format!("nft delete table {table}"));
    town.await_model("a table that was deleted");
    town.world.pods[2]["metadata"]["labels"]["friend"] = "yes".into();
    town.enact("a second friend", policies);
}

fn check_that_watches_end_with_the_last_policy(town: &mut Town) {
    let watches = |town: &Town| -> usize {
        let metrics = town.kube.as_ref().unwrap().run("get --raw /metrics");
        (metrics.lines())
            .filter(|line| line.starts_with("apiserver_longrunning_requests{"))
            .filter(|line| line.contains(r#"resource="pods""#))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
            .sum()
    };
    town.enact("one policy", Vec::new());
    let busy = watches(town);
    town.repeal_all();
    eventually("the nodes' watches to end", || match watches(town) {
        now if now < busy => Ok(()),
        now => Err(format!("{now} of {busy} are left")),
    });
}

fn check_a_node_that_may_not_list_policies(town: &Town, daemon: &[&str]) {
    let kube = town.kube.as_ref().unwrap();
    let mut role = kube.get("clusterrole/berth:network");
    for rule in role["rules"].as_array_mut().unwrap() {
        rule["resources"].as_array_mut().unwrap().retain(|kind| kind != "networkpolicies");
    }
    kube.apply(role);
    let can_list = ["auth", "can-i", "list", "netpol", "-A", "--as=x", "--as-group=system:nodes"];
    eventually("the right to go", || {
        let answer = kube.kubectl(&can_list).output().unwrap();
        answer.stdout.starts_with(b"no").then_some(()).ok_or(format!("{answer:?}"))
    });
    kill(daemon);
    let pod = town.pod("a", "unguarded", 0, "true");
    town.apply([&pod]);
    await_field(|| town.get(&pod), "/status/phase", "Succeeded");
    eventually("the event", || {
        let events = kube.run("get events -A --field-selector reason=ApiForbidden");
        let says_all = events.contains("networkpolicies") && events.contains("berth:network");
        says_all.then_some(()).ok_or(events)
    });
}
