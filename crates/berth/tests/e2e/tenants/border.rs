//! Where a tenant's packets may go, and whose may reach it.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use berth_network::Namespace;
use berth_rig::{HOST_ADDRESS, PATIENCE, eventually, run, sh};
use serde_json::json;

use super::{Estate, address_of, await_event, await_output, in_pod, network_of};

/// Both are addresses of the sealed host, and so beyond the nodes.
const PRIVATE: &str = "192.168.77.1";
const LINK_LOCAL: &str = "169.254.7.7";

pub fn check(estate: &Estate) {
    let change = |verb| {
        sh(&format!("for it in {PRIVATE} {LINK_LOCAL}; do ip address {verb} $it/32 dev eth0; done"))
    };
    change("add");
    ways_out(estate);
    change("delete");
    forged_sources(estate);
    forged_tunnel_headers(estate);
}

fn dial(from: &Namespace, address: &str) -> Result<(), ErrorKind> {
    let address: SocketAddr = address.parse().unwrap();
    from.run(|| TcpStream::connect_timeout(&address, PATIENCE))
        .unwrap()
        .map(drop)
        .map_err(|error| error.kind())
}

fn ways_out(estate: &Estate) {
    let Estate { system, a, .. } = estate;
    let _outside = TcpListener::bind("0.0.0.0:7000").unwrap();
    let [own, operators] = ["a", "system"].map(|word| network_of("client", word));
    assert_eq!(dial(&own, &format!("{HOST_ADDRESS}:7000")), Ok(()));

    let servers =
        ["a", "b"].map(|name| system.get(&format!("tenant/{name}"))["status"]["server"].take());
    let [its_server, other_server] = servers.each_ref().map(|server| server.as_str().unwrap());
    assert_eq!(dial(&own, its_server), Ok(()));
    // Each kubeconfig trusts only its own API server, and finds that at the same address.
    for (tenant, kube) in estate.all() {
        let mut kubectl = kube.kubectl(&["--server=https://10.96.0.1", "get", "--raw=/healthz"]);
        assert_eq!(network_of("client", tenant).run(|| run(&mut kubectl)).unwrap(), "ok");
    }

    let system_server = its_server.replace(":17001", ":6443");
    let (here, there) = (estate.node_address(0), estate.node_address(1));
    let closed = [
        (format!("{here}:10250"), "client", "node-services"),
        (format!("{here}:16001"), "client", "node-services"),
        (format!("{there}:10250"), "dev-node-1", "node-services"),
        (format!("{LINK_LOCAL}:7000"), "client", "link-local"),
        (format!("{PRIVATE}:7000"), "client", "outside-vpc"),
        (other_server.into(), "client", "outside-vpc"),
        (system_server.clone(), "client", "outside-vpc"),
    ];
    for (address, ..) in &closed {
        assert_eq!(dial(&operators, address), Ok(()), "{address}");
        assert_eq!(dial(&own, address), Err(ErrorKind::ConnectionRefused), "{address}");
    }
    for (address, told, rule) in &closed {
        let (address, _) = address.split_once(':').unwrap();
        await_event(a, told, &format!("rule {rule} forbids a packet from 10.244.0.2 to {address}"));
    }

    estate.grant("a", json!({"egress": ["0.0.0.0/0"]}));
    let granted = format!("{PRIVATE}:7000");
    eventually("the grant", || dial(&own, &granted).map_err(|error| error.to_string()));
    for (address, ..) in closed.iter().filter(|(address, ..)| *address != granted) {
        assert_eq!(dial(&own, address), Err(ErrorKind::ConnectionRefused), "{address}");
    }
}

fn socket(namespace: &Namespace, address: &str) -> UdpSocket {
    let socket = namespace.run(|| UdpSocket::bind(address)).unwrap().unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// A datagram is shown to have been dropped by receiving the one that was sent after it.
fn receive(socket: &UdpSocket) -> String {
    let mut buffer = [0; 64];
    let length = socket.recv(&mut buffer).unwrap();
    String::from_utf8_lossy(&buffer[..length]).into()
}

fn forged_sources(Estate { a, .. }: &Estate) {
    await_output(
        &mut in_pod(a, "client", "ip address add 10.244.0.99/32 dev eth0 && echo added"),
        "added",
    );
    let (client, inbox) =
        (network_of("client", "a"), socket(&network_of("web", "a"), "0.0.0.0:7001"));
    socket(&client, "10.244.0.99:0").send_to(b"forged", "10.244.1.2:7001").unwrap();
    socket(&client, "10.244.0.2:0").send_to(b"honest", "10.244.1.2:7001").unwrap();
    assert_eq!(receive(&inbox), "honest");
    await_event(
        a,
        "client",
        "rule forged-source forbids a packet of 10.244.0.2 that claims to be from 10.244.0.99",
    );
}

/// What `b`'s tunnel on `node` takes for a datagram from its `client` to port 7002 of its `web`.
fn tunnelled(node: &str, text: &str) -> Vec<u8> {
    let node = node.parse::<std::net::Ipv4Addr>().unwrap().octets();
    let length = |more: usize| u16::try_from(text.len() + more).unwrap().to_be_bytes();
    let mut ip =
        [&[0x45, 0][..], &length(28), &[0, 0, 0, 0, 64, 17, 0, 0, 10, 244, 0, 2, 10, 244, 1, 2]]
            .concat();
    let sum: u32 = ip.chunks(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    ip[10..12].copy_from_slice(&(!(sum + (sum >> 16))).to_be_bytes()[2..]);
    let ethernet = [&[0x0a, b'b'][..], &node, &[0x0a, 0, 0, 0, 0, 1, 8, 0]].concat();
    let udp = [&[0, 1][..], &7002_u16.to_be_bytes(), &length(8), &[0, 0]].concat();
    [&[8, 0, 0, 0, b'b', 0, 2, 0][..], &ethernet, &ip, &udp, text.as_bytes()].concat()
}

fn forged_tunnel_headers(estate: &Estate) {
    assert_eq!(address_of(&estate.b, "web"), "10.244.1.2");
    let (node, inbox) = (estate.node_address(1), socket(&network_of("web", "b"), "0.0.0.0:7002"));
    let senders = [
        ("a neighbour", network_of("web", "a")),
        ("another tenant", network_of("client", "a")),
        ("a pod of system", network_of("client", "system")),
        ("a pod of system, next door", network_of("web", "system")),
        ("the host", Namespace::current().unwrap()),
        ("a node", estate.node_network(0)),
    ];
    for (name, sender) in &senders {
        socket(sender, "0.0.0.0:0").send_to(&tunnelled(&node, name), (&*node, 4789)).unwrap();
    }
    assert_eq!(receive(&inbox), "a node");
}
