//! Named subnets, fixed addresses and bandwidth, in the tenant `b`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use berth_network::Namespace;
use serde_json::{Value, json};

use super::{
    Estate, address_of, await_event, await_output, await_page, in_pod, list, network_of, server,
    service,
};
use crate::host::{feed, succeeded};

fn annotated(name: &str, node: u8, annotations: Value) -> Value {
    let mut pod = server(name, node, name, json!({}));
    pod["metadata"]["annotations"] = annotations;
    pod
}

/// Leaves the pod `fixed` at 10.50.0.1, on node 0.
pub fn check(estate: &Estate) {
    let Estate { a, b, .. } = estate;
    let mut fixed = server(
        "fixed",
        1,
        "fixed",
        json!({"nics": [{"subnetName": "blue", "ipAddress": "10.50.0.1"}]}),
    );
    fixed["metadata"]["tenant"] = "b".into();
    succeeded(feed(&mut estate.command("apply --cluster dev -f -"), fixed.to_string()));
    assert_eq!(address_of(b, "fixed"), "10.50.0.1");
    await_page(b, "10.50.0.1", "fixed");
    await_output(&mut in_pod(a, "client", "wget -qO- 10.50.0.1"), "can't connect");

    // The subnet has room for five more.
    let names = [0, 1, 2, 3, 4].map(|index| format!("blue-{index}"));
    let blue = json!({"mizar.com/vpc": "b", "mizar.com/subnet": "blue"});
    b.apply(list((0..).zip(&names).map(|(index, name)| annotated(name, index % 2, blue.clone()))));
    let mut addresses = names.each_ref().map(|name| address_of(b, name));
    for (name, address) in names.iter().zip(&addresses) {
        await_page(b, address, name);
    }
    addresses.sort();
    assert_eq!(addresses, [2, 3, 4, 5, 6].map(|host| format!("10.50.0.{host}")));
    b.apply(annotated("late", 0, blue));
    await_event(b, "late", "the subnet 10.50.0.0/29 has no free address");
    b.run("delete pod blue-1");
    address_of(b, "late");
    keeps_its_address_through_a_service(estate);
    b.run("delete pod late blue-0 blue-2 blue-3 blue-4");

    // A fixed address waits for its holder, and then moves.
    b.apply(annotated("moved", 0, json!({"berth/address": "10.50.0.1"})));
    await_event(b, "moved", "the address 10.50.0.1 is taken. Evidence: default/fixed has it");
    b.run("delete pod fixed");
    await_output(&mut in_pod(b, "web", "timeout 5 wget -qO- 10.50.0.1"), "moved");
    await_output(
        &mut b.kubectl(&[
            "get",
            "ipaddresses",
            "-l",
            "berth/node",
            "-o",
            "jsonpath=[{.items[*].spec.parentRef.name}]",
        ]),
        "[moved]",
    );

    a.apply(annotated("lost", 0, json!({"mizar.com/subnet": "blue"})));
    await_event(a, "lost", "a has no such subnet");
    a.run("delete pod lost");
    bandwidth_is_limited(estate);
}

fn keeps_its_address_through_a_service(Estate { b, .. }: &Estate) {
    let ports = json!([{"port": 7010}]);
    b.apply(service(
        "mirror",
        json!({"selector": {"app": "blue-0"}, "clusterIP": "10.96.0.82", "ports": ports}),
    ));
    let listener =
        network_of("blue-0", "blue-0").run(|| TcpListener::bind("0.0.0.0:7010")).unwrap().unwrap();
    let client = network_of("fixed", "fixed");
    berth_rig::eventually("the Service", || {
        client
            .run(|| TcpStream::connect("10.96.0.82:7010"))
            .unwrap()
            .map_err(|error| error.to_string())
    });
    assert_eq!(listener.accept().unwrap().1.ip().to_string(), "10.50.0.1");
}

/// How long it takes to send 1 MB from one pod to another, which is at `address`.
fn transfer(from: &Namespace, to: &Namespace, address: &str) -> Duration {
    let listener = to.run(|| TcpListener::bind((address, 0))).unwrap().unwrap();
    let (began, server) = (Instant::now(), listener.local_addr().unwrap());
    let mut stream = from.run(|| TcpStream::connect(server)).unwrap().unwrap();
    std::thread::spawn(move || stream.write_all(&vec![0; 1_000_000]));
    assert_eq!(listener.accept().unwrap().0.read_to_end(&mut Vec::new()).unwrap(), 1_000_000);
    began.elapsed()
}

/// Only that it is no faster than allowed, since a busy machine can make it any amount slower.
fn bandwidth_is_limited(estate: &Estate) {
    for (tenant, kube) in [("b", &estate.b), ("system", &estate.system)] {
        let name = format!("slow-{tenant}");
        let limits =
            json!({"kubernetes.io/ingress-bandwidth": "8M", "mizar.com/egress-bandwidth": "1M"});
        kube.apply(annotated(&name, 1, limits));
        let address = address_of(kube, &name);
        let (slow, client) = (network_of(&name, &name), network_of("client", tenant));
        let times = [
            transfer(&client, &slow, &address),
            transfer(&slow, &client, &address_of(kube, "client")),
        ];
        assert!(times.iter().all(|&time| time > Duration::from_millis(900)), "{times:?}");
        kube.run(&format!("delete pod {name}"));
    }
}
