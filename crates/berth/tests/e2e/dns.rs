//! Cluster DNS as dig sees it, with an upstream server on the host's loopback.

use std::collections::BTreeSet;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex};

use berth_rig::{eventually, require, run, sealed};
use serde_json::json;

use crate::host::{Host, kill, parts, pod, succeeded};
use crate::kube::Kube;

/// Answers every question with the address 192.0.2.`last`, and keeps the names' first labels.
fn upstream(address: &str, last: u8) -> Arc<Mutex<Vec<String>>> {
    let (socket, asked) =
        (UdpSocket::bind((address, 53)).unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 1, 0, 0, 4, 192, 0, 2, last];
    let log = asked.clone();
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            let name = query[12..].split(|&byte| byte == 0).next().unwrap();
            log.lock().unwrap().push(String::from_utf8_lossy(&name[1..=name[0].into()]).into());
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
            let reply = [&header[..], &query[12..17 + name.len()], &record].concat();
            socket.send_to(&reply, client).unwrap();
        }
    });
    asked
}

#[track_caller]
fn await_text(expected: &str, text: impl Fn() -> String) -> String {
    eventually(expected, || match text().split_whitespace().collect::<Vec<_>>().join(" ") {
        text if text.contains(expected) => Ok(text),
        text => Err(text),
    })
}

#[test]
fn a_cluster_answers_its_own_names_and_forwards_the_rest() {
    sealed(|| {
        require("dig", "bind9-dnsutils");
        let (host, asked) = (Host::new(), upstream("127.0.0.1", 1));
        let kube = Kube::create(&host);
        let dig = |question: &str| {
            let mut dig = host.berth(&["cluster", "exec", "dev", "dev-node-0", "--", "dig"]);
            dig.args(["@10.96.0.10", "+tries=1"]).args(question.split(' '));
            parts(dig.output().unwrap()).1
        };
        let expect = |question: &str, expected: &str| await_text(expected, || dig(question));
        let look_up = |pod: &str, name: &str, expected: &str| {
            let nslookup = ["exec", pod, "--", "nslookup", "-type=a", name];
            await_text(expected, || parts(kube.kubectl(&nslookup).output().unwrap()).1)
        };

        let service = |name: &str, spec| {
            let metadata = json!({"name": name});
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
        };
        let endpoints = (1..=100).map(|last| json!({"addresses": [format!("10.244.9.{last}")]}));
        let objects = [
            service("many", json!({"clusterIP": "None"})),
            service("away", json!({"type": "ExternalName", "externalName": "far.example"})),
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
                "metadata": {"name": "many", "labels": {"kubernetes.io/service-name": "many"}},
                "endpoints": endpoints.collect::<Vec<_>>(), "ports": [{"name": "web", "port": 80}],
            }),
            pod("first", "sleep 600", json!({})),
            pod("default", "sleep 600", json!({"dnsPolicy": "Default"})),
            pod("host", "sleep 600", json!({"hostNetwork": true})),
        ];
        kube.apply(json!({"apiVersion": "v1", "kind": "List", "items": objects}));

        let api = "KuBeRnEtEs.default.svc.cluster.local";
        expect(api, &format!("{api}. 30 IN A 10.96.0.1 "));
        expect(
            &format!("+tcp +keepopen +short {api} -x 10.96.0.1"),
            "10.96.0.1 kubernetes.default",
        );
        expect("+short dns-version.cluster.local TXT", "\"1.1.0\"");
        let empty = expect(&format!("{api} AAAA"), "IN SOA ns.dns.cluster.local. hostmaster.");
        assert!(empty.contains("status: NOERROR") && empty.contains("ANSWER: 0"), "{empty}");
        expect("nothing.default.svc.cluster.local", "status: NXDOMAIN");

        // Too many for a datagram, so dig must come back over TCP.
        expect("+ignore many.default.svc.cluster.local", "flags: qr aa tc");
        let ports = "_web._tcp.many.default.svc.cluster.local SRV";
        expect(ports, "ANSWER: 100, AUTHORITY: 0, ADDITIONAL: 101");

        expect("+short away.default.svc.cluster.local", "far.example. 192.0.2.1");
        for name in ["first", "default", "host"] {
            kube.await_field(&format!("pod/{name}"), "/status/phase", "Running");
            let conf = kube.run(&format!("exec {name} -- cat /etc/resolv.conf"));
            assert!(conf.contains("nameserver 10.") && !conf.contains("127."), "{conf}");
            look_up(name, &format!("{name}.example"), "Address: 192.0.2.1");
        }
        assert_eq!(asked.lock().unwrap().iter().find(|label| *label == "nothing"), None);
        // To a pod that asked for the host's resolver, the cluster's names are like any others.
        look_up("default", "kubernetes.default.svc.cluster.local", "Address: 192.0.2.1");

        // The host moves to other servers, of which the first is down.
        upstream("127.0.0.3", 3);
        std::fs::write("/etc/resolv.conf", "nameserver 127.0.0.2\nnameserver 127.0.0.3\n").unwrap();
        expect("+short far.example", "192.0.2.3");

        // The next daemon serves the pods that the last one started.
        let ports = || {
            let ss = ["cluster", "exec", "dev", "dev-node-0", "--", "ss", "-Hlun"];
            let sockets = run(&mut host.berth(&ss));
            sockets.split_whitespace().filter(|word| word.contains(':')).map(String::from).collect()
        };
        let before: BTreeSet<_> = ports();
        kill(&["--node-name", "dev-node-0"]);
        look_up("first", "kubernetes.default.svc.cluster.local", "local Address: 10.96.0.1");
        look_up("default", "again.example", "Address: 192.0.2.3");
        assert_eq!(ports(), before);
    });
}

#[test]
fn pods_of_berth_run_reach_a_resolver_on_the_hosts_loopback() {
    sealed(|| {
        let host = Host::new();
        upstream("127.0.0.1", 1);
        let look_up = |name: &str, spec| {
            let script = "grep ^nameserver /etc/resolv.conf; nslookup -type=a far.example";
            let printed = succeeded(host.run(pod(name, script, spec)));
            assert!(printed.contains("Address: 192.0.2.1"), "{printed}");
            printed.contains("nameserver 127.")
        };
        assert!(!look_up("first", json!({})));
        assert!(!look_up("default", json!({"dnsPolicy": "Default"})));
        assert!(look_up("host", json!({"hostNetwork": true})));
        let both = json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"});
        assert!(!look_up("both", both));
    });
}
