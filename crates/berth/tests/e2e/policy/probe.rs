//! Sockets inside running pods' network namespaces, and every connection between them at once.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use berth_network::Namespace;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::model::Flow;

pub const PORTS: [u16; 3] = [8080, 8081, 8082];

/// Time for a packet that should not pass to show that it does. Too little can fail no test.
pub const LINGER: Duration = Duration::from_millis(50);

/// A pod that answers on every one of the ports.
pub struct Station {
    pub namespace: Namespace,
    pub address: Ipv4Addr,
    servers: [(TcpListener, UdpSocket); 3],
}

impl Station {
    pub fn open(namespace: Namespace, address: Ipv4Addr) -> Self {
        let serve = |port| {
            let listener = TcpListener::bind((address, port)).unwrap();
            listener.set_nonblocking(true).unwrap();
            (listener, udp(address, port))
        };
        Self { servers: namespace.run(|| PORTS.map(serve)).unwrap(), namespace, address }
    }

    /// A socket on a free port, which never blocks.
    pub fn udp(&self) -> UdpSocket {
        self.namespace.run(|| udp(self.address, 0)).unwrap()
    }

    /// Begins a connection to each of `servers`. It has a peer address once it is made.
    pub fn dial(&self, servers: impl Iterator<Item = SocketAddrV4> + Send) -> Vec<TcpStream> {
        let dial = |server| {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let socket =
                rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None);
            let socket = socket.unwrap();
            // A reset leaves nothing behind that a later connection could pass for.
            sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
            _ = rustix::net::connect(&socket, &server);
            TcpStream::from(socket)
        };
        self.namespace.run(|| servers.map(dial).collect()).unwrap()
    }

    fn echo(&self) {
        for (_, socket) in &self.servers {
            senders(socket).for_each(|client| _ = socket.send_to(b"!", client));
        }
    }
}

fn udp(address: Ipv4Addr, port: u16) -> UdpSocket {
    let socket = UdpSocket::bind((address, port)).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

/// Who sent each of the datagrams that are waiting.
pub fn senders(socket: &UdpSocket) -> impl Iterator<Item = SocketAddr> {
    std::iter::from_fn(|| Some(socket.recv_from(&mut [0]).ok()?.1))
}

pub fn every_flow(pods: usize) -> impl Iterator<Item = Flow> {
    let pairs = (0..pods).flat_map(move |from| (0..pods).map(move |to| (from, to)));
    let between = |(from, to)| {
        PORTS.map(|port| ["TCP", "UDP"].map(|protocol| Flow { from, to, protocol, port }))
    };
    pairs.flat_map(between).flatten()
}

/// Tries every flow, and returns those that got an answer. It waits up to `patience` for the
/// `expected` ones.
pub fn measure(
    stations: &[Station],
    expected: &BTreeSet<Flow>,
    patience: Duration,
) -> BTreeSet<Flow> {
    let servers: Vec<_> = (stations.iter().enumerate())
        .flat_map(|(to, station)| PORTS.map(|port| (to, SocketAddrV4::new(station.address, port))))
        .collect();
    let begin = |station: &Station| {
        let socket = station.udp();
        servers.iter().for_each(|(_, server)| _ = socket.send_to(b"?", server));
        (socket, station.dial(servers.iter().map(|&(_, server)| server)))
    };
    let clients: Vec<_> = stations.iter().map(begin).collect();
    let (began, mut answered) = (Instant::now(), BTreeSet::new());
    loop {
        let is_last = answered.is_superset(expected) || began.elapsed() > patience;
        std::thread::sleep(if is_last { LINGER } else { Duration::from_millis(5) });
        stations.iter().for_each(Station::echo);
        for (from, (socket, streams)) in clients.iter().enumerate() {
            let tcp = streams.iter().filter_map(|stream| Some(("TCP", stream.peer_addr().ok()?)));
            for (protocol, peer) in tcp.chain(senders(socket).map(|peer| ("UDP", peer))) {
                let to = stations.iter().position(|station| station.address == peer.ip()).unwrap();
                answered.insert(Flow { from, to, protocol, port: peer.port() });
            }
        }
        if is_last {
            let listeners = stations.iter().flat_map(|station| &station.servers);
            listeners.for_each(|(listener, _)| while listener.accept().is_ok() {});
            return answered;
        }
    }
}
