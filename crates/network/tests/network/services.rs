//! Connections through the proxy: from pods, from the node and from outside it.

use std::collections::BTreeSet;
use std::io::ErrorKind::{self, ConnectionRefused};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use berth_network::services::{Affinity, Changes, Frontend, Protocol, Proxy, Route};
use berth_network::{Namespace, Vpc};
use berth_rig::{HOST_ADDRESS, PATIENCE, eventually, sh};

use crate::world::{Peer, TAG, ip, net, open, receive, test};

const A: &str = "10.244.0.2:8080";
const B: &str = "10.244.0.3:8080";
const C: &str = "10.244.0.4:8080";
/// Beyond the node, like a pod of another one.
const FAR: &str = "203.0.113.7:8080";

const SERVICE: &str = "10.96.0.20:80";
const NODE_PORT: &str = "*:30080";
const AT_NODE: &str = "198.51.100.1:30080";

struct World {
    vpc: Vpc,
    proxy: Proxy,
    node: Peer,
    outside: Peer,
    /// It serves at `A`.
    pod: Peer,
}

impl World {
    async fn new(host: &Namespace) -> Self {
        let (outside, vpc) = (Peer::outside(host), open(host).await);
        outside.sh("ip route add 10.96.0.0/16 via 198.51.100.1");
        sh("echo 0 >/proc/sys/net/ipv4/icmp_ratemask");
        serve(&outside);
        let pod = Peer::pod(&vpc, "10.244.0.2").await;
        serve(&pod);
        for address in ["10.244.0.3", "10.244.0.4"] {
            serve(&Peer::pod(&vpc, address).await);
        }
        Self { proxy: proxy(host), vpc, node: Peer::new(host, HOST_ADDRESS), outside, pod }
    }

    /// For TCP and UDP alike.
    async fn set(&self, frontend: &str, route: impl Into<Option<Route>>) {
        self.proxy.apply(both(frontend, route.into())).await.unwrap();
    }

    fn clients(&self) -> [&Peer; 3] {
        [&self.pod, &self.node, &self.outside]
    }
}

fn proxy(host: &Namespace) -> Proxy {
    Proxy::new(host, TAG, net("10.244.0.0/24")).unwrap()
}

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn to(endpoints: &[&str]) -> Route {
    Route::to(endpoints.iter().copied().map(at))
}

fn sticky(endpoints: &[&str], seconds: u64) -> Route {
    let affinity = Affinity { group: "web".into(), timeout: Duration::from_secs(seconds) };
    Route { affinity: Some(affinity), ..to(endpoints) }
}

fn both(frontend: &str, route: Option<Route>) -> Changes {
    let (address, port) = frontend.split_once(':').unwrap();
    let (address, port) = (address.parse().ok(), port.parse().unwrap());
    let change = |protocol| (Frontend { address, protocol, port }, route.clone());
    [Protocol::Tcp, Protocol::Udp].map(change).into()
}

/// Answers each line or datagram with its own address and the client's, until the test ends.
fn serve(peer: &Peer) {
    let (own, namespace) = (SocketAddr::from((peer.address, 8080)), peer.namespace.clone());
    let bind = || (TcpListener::bind(own).unwrap(), UdpSocket::bind(own).unwrap());
    let (tcp, udp) = namespace.run(bind).unwrap();
    std::thread::spawn(move || {
        while let Ok((stream, client)) = tcp.accept() {
            std::thread::spawn(move || {
                for _ in BufReader::new(&stream).lines().map_while(Result::ok) {
                    _ = (&stream).write_all(format!("{own} {}\n", client.ip()).as_bytes());
                }
            });
        }
    });
    std::thread::spawn(move || {
        while let Ok((_, client)) = udp.recv_from(&mut [0]) {
            _ = udp.send_to(own.to_string().as_bytes(), client);
        }
    });
}

fn connect(client: &Peer, frontend: &str) -> Result<TcpStream, ErrorKind> {
    let (address, port) = frontend.split_once(':').unwrap();
    client.connect(ip(address), port.parse().unwrap()).map_err(|error| error.kind())
}

/// The endpoint, and the client's address as it saw it.
fn ask(mut stream: &TcpStream) -> (String, String) {
    let mut line = String::new();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(b"\n").unwrap();
    BufReader::new(stream).read_line(&mut line).unwrap();
    let (endpoint, client) = line.trim().split_once(' ').unwrap();
    (endpoint.into(), client.into())
}

#[track_caller]
fn check(client: &Peer, frontend: &str, endpoint: &str, seen_as: &str) {
    assert_eq!(ask(&connect(client, frontend).unwrap()), (endpoint.into(), seen_as.into()));
}

/// Enough connections that one endpoint of three is missed once in 10^14 runs.
#[track_caller]
fn reached(client: &Peer, frontend: &str) -> Vec<String> {
    let all: BTreeSet<_> = (0..85).map(|_| ask(&connect(client, frontend).unwrap()).0).collect();
    all.into_iter().collect()
}

/// A UDP client that keeps its port.
fn flow(client: &Peer, frontend: &str) -> UdpSocket {
    let socket = client.udp(ip("0.0.0.0"));
    socket.connect(frontend).unwrap();
    socket
}

fn answer(flow: &UdpSocket) -> Result<String, ErrorKind> {
    let mut buffer = [0; 32];
    let length = flow.send(b"?").and_then(|_| flow.recv(&mut buffer)).map_err(|e| e.kind())?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into())
}

#[test]
fn every_client_reaches_every_endpoint() {
    test(async |host| {
        let world = World::new(&host).await;
        world.set(SERVICE, to(&[A, B, FAR])).await;
        world.set(NODE_PORT, to(&[A, C])).await;
        for client in world.clients() {
            assert_eq!(reached(client, SERVICE), [A, B, FAR]);
            assert_eq!(reached(client, AT_NODE), [A, C]);
        }
        assert_eq!(reached(&world.pod, "10.244.0.1:30080"), [A, C]);
        assert_eq!(connect(&world.node, "127.0.0.1:30080").err(), Some(ConnectionRefused));
        // That port on another machine is none of ours.
        assert_eq!(connect(&world.pod, "203.0.113.7:30080").err(), Some(ConnectionRefused));
    });
}

#[test]
fn only_a_pod_keeps_its_address_and_no_mark_is_left() {
    test(async |host| {
        let world = World::new(&host).await;
        sh("nft 'add table ip late
            add chain ip late out { type filter hook postrouting priority 200; }
            add rule ip late out meta mark != 0 counter'");
        world.set(SERVICE, to(&[B])).await;
        check(&world.pod, SERVICE, B, "10.244.0.2");
        check(&world.node, SERVICE, B, "10.244.0.1");
        check(&world.outside, SERVICE, B, "10.244.0.1");
        world.set(SERVICE, to(&[A])).await;
        check(&world.pod, SERVICE, A, "10.244.0.1");
        assert!(sh("nft list table ip late").contains("counter packets 0 "));

        // An endpoint on the node itself, as the DNS server is.
        serve(&Peer::new(&host, ip("10.244.0.1")));
        world.set(SERVICE, to(&["10.244.0.1:8080"])).await;
        check(&world.pod, SERVICE, "10.244.0.1:8080", "10.244.0.2");
        assert_eq!(answer(&flow(&world.node, SERVICE)).unwrap(), "10.244.0.1:8080");
    });
}

#[test]
fn no_endpoint_means_a_refusal_but_cuts_no_connection() {
    test(async |host| {
        let world = World::new(&host).await;
        for (frontend, dialled) in [(SERVICE, SERVICE), (NODE_PORT, AT_NODE)] {
            world.set(frontend, to(&[B])).await;
            let open = world.clients().map(|client| connect(client, dialled).unwrap());
            world.set(frontend, to(&[])).await;
            for client in world.clients() {
                assert_eq!(connect(client, dialled).err(), Some(ConnectionRefused));
                assert!(answer(&flow(client, dialled)).is_err_and(|e| e != ErrorKind::WouldBlock));
            }
            world.set(frontend, None).await;
            assert!(open.iter().all(|stream| ask(stream).0 == B));
        }
    });
}

#[test]
fn clients_from_outside_can_have_endpoints_of_their_own() {
    test(async |host| {
        let world = World::new(&host).await;
        let local = |outside| Route { outside: Some(to(outside).endpoints), ..to(&[FAR]) };
        world.set(NODE_PORT, local(&[B, C])).await;
        assert_eq!(reached(&world.outside, AT_NODE), [B, C]);
        world.set(NODE_PORT, local(&[B])).await;
        check(&world.outside, AT_NODE, B, "198.51.100.254");
        world.set(NODE_PORT, local(&[])).await;
        assert_eq!(connect(&world.outside, AT_NODE).err(), Some(ConnectionRefused));
        check(&world.pod, AT_NODE, FAR, "198.51.100.1");
        check(&world.node, AT_NODE, FAR, "198.51.100.1");
    });
}

#[test]
fn a_named_address_comes_before_any_unless_it_is_idle() {
    test(async |host| {
        let world = World::new(&host).await;
        world.set(NODE_PORT, to(&[B])).await;
        let flow = flow(&world.outside, AT_NODE);
        for (named, endpoint) in [(&[C][..], C), (&[], B)] {
            world.set(AT_NODE, to(named)).await;
            check(&world.outside, AT_NODE, endpoint, "10.244.0.1");
            assert_eq!(answer(&flow).unwrap(), endpoint);
        }

        world.set("127.0.0.1:80", to(&[B])).await;
        world.vpc.route_loopback(ip("10.244.0.3")).await.unwrap();
        check(&world.node, "127.0.0.1:80", B, "10.244.0.1");
    });
}

#[test]
fn source_ranges_keep_other_clients_out() {
    test(async |host| {
        let world = World::new(&host).await;
        let sources = ["192.0.2.0/24", "fd00::/8", "198.51.100.254/32"];
        let sources = Some(sources.map(|range| range.parse().unwrap()).into());
        world.set(SERVICE, Route { sources, ..to(&[B]) }).await;
        world.set("10.96.0.21:80", to(&[C])).await;
        check(&world.outside, SERVICE, B, "10.244.0.1");
        // A local drop is reported to the sender.
        assert_eq!(answer(&flow(&world.node, SERVICE)), Err(ErrorKind::PermissionDenied));
        let socket = world.pod.udp(world.pod.address);
        for frontend in [SERVICE, "10.96.0.21:80"] {
            socket.send_to(b"?", frontend).unwrap();
        }
        assert_eq!(receive(&socket), C);
    });
}

#[test]
fn affinity_outlasts_other_endpoints_and_a_restart() {
    test(async |host| {
        let mut world = World::new(&host).await;
        let remembers = || {
            let sets = sh("nft list sets inet");
            ["10.244.0.2 timeout", "10.244.0.2 expires"].iter().any(|pod| sets.contains(pod))
        };
        world.set(SERVICE, sticky(&[B], 3600)).await;
        assert_eq!(reached(&world.pod, SERVICE), [B]);
        let all = || sticky(&[A, B, C], 3600);
        world.set(SERVICE, all()).await;
        world.set(NODE_PORT, all()).await;
        assert_eq!([SERVICE, AT_NODE].map(|to| reached(&world.pod, to)), [[B], [B]]);
        assert_eq!(reached(&world.outside, AT_NODE).len(), 1);

        world.proxy = proxy(&host);
        world.set(SERVICE, all()).await;
        assert!(remembers());
        assert_eq!(reached(&world.pod, SERVICE), [B]);

        // An endpoint that comes back does not get its clients back.
        world.set(SERVICE, sticky(&[C], 3600)).await;
        assert_eq!(reached(&world.pod, SERVICE), [C]);
        world.set(SERVICE, all()).await;
        assert_eq!(reached(&world.pod, SERVICE), [C]);
        world.set(SERVICE, to(&[A, B, C])).await;
        assert_eq!(reached(&world.pod, SERVICE), [A, B, C]);

        world.set(SERVICE, sticky(&[A, B, C], 1)).await;
        eventually("the client to be remembered", || {
            connect(&world.pod, SERVICE).unwrap();
            remembers().then_some(()).ok_or(String::new())
        });
        eventually("it to be forgotten", || (!remembers()).then_some(()).ok_or(String::new()));
    });
}

#[test]
fn a_udp_flow_follows_its_frontend_and_is_otherwise_left_alone() {
    test(async |host| {
        let mut world = World::new(&host).await;
        for (frontend, dialled) in [(SERVICE, SERVICE), (NODE_PORT, AT_NODE)] {
            // Sent before there was a frontend, it is tracked as needing no translation.
            let flow = flow(&world.pod, dialled);
            flow.send(b"?").unwrap();
            world.set(frontend, to(&[B])).await;
            _ = flow.take_error();
            assert_eq!(answer(&flow).unwrap(), B);
            world.set(frontend, to(&[C])).await;
            assert_eq!(answer(&flow).unwrap(), C);
            world.set(frontend, to(&[])).await;
            assert_eq!(answer(&flow), Err(ConnectionRefused));
            world.set(frontend, to(&[B])).await;
            assert_eq!(answer(&flow).unwrap(), B);

            let draining = || Route { draining: vec![at(B)], ..to(&[C]) };
            world.set(frontend, draining()).await;
            assert_eq!(answer(&flow).unwrap(), B);
            world.proxy = proxy(&host);
            world.set(frontend, draining()).await;
            assert_eq!(answer(&flow).unwrap(), B);
        }
        // It was withdrawn while no proxy ran.
        let flow = flow(&world.pod, AT_NODE);
        assert_eq!(answer(&flow).unwrap(), C);
        proxy(&host).apply(Changes::new()).await.unwrap();
        assert_eq!(answer(&flow), Err(ConnectionRefused));
    });
}

/// Each set and chain of the table, in an order that does not depend on how it came about.
fn listing() -> BTreeSet<String> {
    let table = sh(&format!("nft list table inet berth-{TAG}-services"));
    let tidy = |block: &str| {
        let block = block.trim_start_matches(|c| c != '\t').trim_end_matches(['}', '\n', '\t']);
        let (head, elements) = block.split_once("elements = {").unwrap_or((block, ""));
        let elements: BTreeSet<_> =
            elements.split(',').map(|each| each.trim_matches([' ', '\n', '\t', '}'])).collect();
        format!("{head}{elements:?}")
    };
    table.split("\n\n").map(tidy).collect()
}

#[test]
fn any_run_of_changes_leaves_what_a_rewrite_would() {
    test(async |host| {
        let (mut world, mut all) = (World::new(&host).await, Changes::new());
        let mut seed = 1_u64;
        let mut below = |limit: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            usize::try_from((seed >> 33) % limit).unwrap()
        };
        for step in 1..=200 {
            let mut changes = Changes::new();
            for _ in 0..=below(3) {
                let endpoints = &[A, B, C, FAR][below(3)..2 + below(3)];
                let mut route = if below(4) == 0 { sticky(endpoints, 60) } else { to(endpoints) };
                route.outside = (below(4) == 0).then(|| to(&[A, B][below(3)..]).endpoints);
                route.sources = (below(4) == 0).then(|| vec![net("10.0.0.0/8").into()]);
                let frontend = [SERVICE, "10.96.0.21:80", NODE_PORT, "*:81", AT_NODE][below(5)];
                changes.extend(both(frontend, (below(5) != 0).then_some(route)));
            }
            all.extend(changes.clone());
            world.proxy.apply(changes).await.unwrap();
            if step % 20 == 0 {
                let changed = listing();
                world.proxy = proxy(&host);
                world.proxy.apply(all.clone()).await.unwrap();
                assert_eq!(changed, listing());
            }
        }
    });
}

#[test]
fn a_large_table_is_written_whole_after_it_was_damaged() {
    test(async |host| {
        let world = World::new(&host).await;
        let many =
            (1..=2500).flat_map(|port| both(&format!("10.96.1.1:{port}"), Some(to(&[B, C]))));
        world.proxy.apply(many.collect()).await.unwrap();
        sh(&format!("nft delete table inet berth-{TAG}-services"));
        assert!(world.proxy.apply(both(SERVICE, Some(to(&[B])))).await.is_err());
        world.proxy.apply(Changes::new()).await.unwrap();
        check(&world.pod, SERVICE, B, "10.244.0.2");
        assert_eq!(reached(&world.pod, "10.96.1.1:2500"), [B, C]);
    });
}
