//! The tests' surroundings: a host, a machine outside it, and ways to send packets between them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};

use berth_network::{Cluster, Ipv4Net, Namespace, Vpc};
use berth_rig::{PATIENCE, eventually, require, run, sealed, sh};

pub const TAG: &str = "00c0ffee";
pub const OTHER_TAG: &str = "deadbeef";

/// Runs `body` on a sealed host, on a current-thread runtime.
pub fn test(body: impl AsyncFnOnce(Namespace)) {
    sealed(|| {
        run(require("nft", "nftables").arg("--version"));
        // New namespaces copy the machine's setting, and the guards must hold without it.
        sh("for file in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$file; done");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        runtime.block_on(body(Namespace::current().unwrap()));
    });
}

pub fn net(text: &str) -> Ipv4Net {
    text.parse().unwrap()
}

pub fn ip(text: &str) -> Ipv4Addr {
    text.parse().unwrap()
}

pub async fn open(host: &Namespace) -> Vpc {
    Vpc::open(host, TAG, net("10.244.0.0/24")).await.unwrap()
}

pub fn with_services() -> Cluster {
    Cluster { service_ranges: vec![net("10.96.0.0/16").into()], ..Cluster::default() }
}

/// Node `index` of a cluster, which has 10.244.`index`.0/24.
pub fn member(index: u8, address: Ipv4Addr) -> berth_network::Peer {
    berth_network::Peer {
        name: format!("node-{index}"),
        addresses: vec![address.into()],
        pod_ranges: vec![net(&format!("10.244.{index}.0/24")).into()],
        reach: None,
    }
}

/// Links, routes and rules, as the usual tools show them.
pub fn network_state() -> String {
    sh("ip -o link | cut -d: -f2; ip -4 route show table all; nft list ruleset")
        .replace(" linkdown", "")
}

/// A namespace and one of its addresses.
#[derive(Clone)]
pub struct Peer {
    pub namespace: Namespace,
    pub address: Ipv4Addr,
}

impl Peer {
    pub fn new(namespace: &Namespace, address: Ipv4Addr) -> Self {
        Self { namespace: namespace.clone(), address }
    }

    pub async fn pod(vpc: &Vpc, address: &str) -> Self {
        let pod = Self::new(&Namespace::create().unwrap(), ip(address));
        vpc.attach(&pod.namespace, pod.address).await.unwrap();
        pod
    }

    /// Puts a machine at the far end of the host's default route. It has no route back to any pod.
    pub fn outside(host: &Namespace) -> Self {
        let outside = Self::new(&Namespace::create().unwrap(), ip("203.0.113.7"));
        let descriptor = outside.namespace.as_fd().as_raw_fd();
        sh(&format!("ip link set nowhere netns /proc/{}/fd/{descriptor}", std::process::id()));
        outside.sh("ip address add 198.51.100.254/24 dev nowhere
            ip address add 203.0.113.7/32 dev lo
            ip link set nowhere up
            nft 'add table ip watch
                add set ip watch seen { type ipv4_addr; flags dynamic; }
                add chain ip watch in { type filter hook prerouting priority 0; }
                add rule ip watch in add @seen { ip saddr } add @seen { ip daddr }'");
        let host = Self::new(host, berth_rig::HOST_ADDRESS);
        eventually("the uplink", || host.try_dial(&outside).map_err(|error| error.to_string()));
        outside
    }

    /// Every address in a packet that has reached this [outside](Self::outside) machine.
    pub fn addresses_seen(&self) -> Vec<String> {
        let set = self.sh("nft list set ip watch seen");
        let words = set.split([' ', ',', '\n', '\t']);
        let mut seen: Vec<Ipv4Addr> = words.filter_map(|word| word.parse().ok()).collect();
        seen.sort();
        seen.iter().map(Ipv4Addr::to_string).collect()
    }

    pub fn sh(&self, script: &str) -> String {
        self.namespace.run(|| sh(script)).unwrap()
    }

    pub fn listen(&self) -> TcpListener {
        self.namespace.run(|| TcpListener::bind((self.address, 0))).unwrap().unwrap()
    }

    pub fn connect(&self, address: Ipv4Addr, port: u16) -> io::Result<TcpStream> {
        self.namespace.run(|| TcpStream::connect_timeout(&(address, port).into(), PATIENCE))?
    }

    /// Connects to `server`, and returns the source address that it saw.
    #[track_caller]
    pub fn dial(&self, server: &Self) -> IpAddr {
        self.try_dial(server).unwrap()
    }

    pub fn try_dial(&self, server: &Self) -> io::Result<IpAddr> {
        let listener = server.listen();
        let _client = self.connect(server.address, listener.local_addr()?.port())?;
        Ok(listener.accept()?.1.ip())
    }

    /// Why a connection to `address` fails.
    #[track_caller]
    pub fn refusal(&self, address: &str) -> ErrorKind {
        self.connect(ip(address), 80).unwrap_err().kind()
    }

    /// A UDP socket at `address`, on a free port.
    pub fn udp(&self, address: impl Into<IpAddr>) -> UdpSocket {
        let address = address.into();
        let socket = self.namespace.run(|| UdpSocket::bind((address, 0))).unwrap().unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }
}

pub fn send(from: &UdpSocket, to: &UdpSocket, text: &str) {
    from.send_to(text.as_bytes(), to.local_addr().unwrap()).unwrap();
}

/// The next datagram. A test shows that one was dropped by receiving the one sent after it.
pub fn receive(socket: &UdpSocket) -> String {
    let mut buffer = [0; 64];
    let length = socket.recv(&mut buffer).unwrap();
    String::from_utf8_lossy(&buffer[..length]).into_owned()
}
