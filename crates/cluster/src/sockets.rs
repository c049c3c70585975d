//! The host's ports that a cluster listens on.

use std::io;
use std::net::{SocketAddr, SocketAddrV4, TcpListener, UdpSocket};

use berth_fault::{Code, Fault, OrFault};

use crate::Cluster;
use crate::settings::{Port, Protocol};
use crate::spec::api_port;

pub enum Socket {
    Tcp(TcpListener),
    Udp(UdpSocket),
}

pub fn bind(port: &Port) -> Result<Socket, Fault> {
    match port.protocol {
        Protocol::Tcp => listen(port).map(Socket::Tcp),
        Protocol::Udp => {
            UdpSocket::bind(port.host).map(Socket::Udp).map_err(|error| refused(port, &error))
        }
    }
}

pub fn ipv4(address: SocketAddr) -> Option<SocketAddrV4> {
    match address {
        SocketAddr::V4(address) => Some(address),
        SocketAddr::V6(_) => None,
    }
}

pub fn listen(port: &Port) -> Result<TcpListener, Fault> {
    TcpListener::bind(port.host).map_err(|error| refused(port, &error))
}

fn refused(port: &Port, error: &io::Error) -> Fault {
    if error.kind() == io::ErrorKind::AddrInUse {
        let list = format!("ss -tulpn sport = {}", port.host.port());
        return Fault::new(Code::HostPortTaken, format!("the port {port} is in use"))
            .fix(format!("end the program that `{list}` shows, or use another port"));
    }
    Fault::new(Code::ClusterStartFailed, format!("cannot listen on {port}"))
        .caused_by(error)
        .fix("give --port an address of this host, or 0.0.0.0 for all of them")
}

impl Cluster {
    /// Refuses `ports` if another program has one, or another cluster, even a stopped one. Returns
    /// a socket for the API server, on a port that is just as free.
    pub(crate) fn reserve_ports(&self, ports: &[Port]) -> Result<(u16, TcpListener), Fault> {
        let neighbours = self.neighbours();
        let holder = |port: &Port| {
            let mut all = neighbours.iter();
            all.find(|(_, spec)| spec.host_ports().any(|theirs| theirs.competes_with(port)))
        };
        // Held together, so that none is given out twice.
        let mut held = Vec::new();
        for (position, port) in ports.iter().enumerate() {
            let taken = |summary: String| Fault::new(Code::HostPortTaken, summary);
            if ports[..position].iter().any(|earlier| earlier.competes_with(port)) {
                return Err(taken(format!("the port {port} is given twice")).fix("remove one"));
            }
            if let Some((name, _)) = holder(port) {
                return Err(taken(format!("the port {port} belongs to the cluster {name}"))
                    .fix(format!("use another port, or run: berth cluster delete {name}")));
            }
            held.push(bind(port)?);
        }
        loop {
            let listener = listen(&api_port(0))?;
            let address = (listener.local_addr())
                .or_fault(Code::ClusterStartFailed, || "cannot listen on 127.0.0.1")?;
            if holder(&api_port(address.port())).is_none() {
                return Ok((address.port(), listener));
            }
            held.push(Socket::Tcp(listener));
        }
    }
}
