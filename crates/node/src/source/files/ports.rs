//! The host's ports that Services take over.
//!
//! A rule that translates a port is invisible to `bind`, and silently wins over a program that
//! listens there. So each port is tried first, and then marked by the name of an abstract socket,
//! which other state folders see and which ends with the daemon.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Port {
    pub number: u16,
    pub protocol: String,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol)
    }
}

#[derive(Default)]
pub struct HeldPorts(BTreeMap<Port, UnixDatagram>);

impl HeldPorts {
    /// Who else on this host has `port`.
    pub fn rival(&self, port: &Port) -> Option<&'static str> {
        if self.0.contains_key(port) {
            return None;
        }
        let is_taken =
            |tried: io::Result<()>| tried.is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
        let address = (Ipv4Addr::UNSPECIFIED, port.number);
        let listen = || match port.protocol.as_str() {
            "TCP" => TcpListener::bind(address).map(drop),
            "UDP" => UdpSocket::bind(address).map(drop),
            _ => Ok(()),
        };
        match is_taken(mark(port).map(drop)) {
            true => Some("a Service of another state folder"),
            false => is_taken(listen()).then_some("a program on this host"),
        }
    }

    /// Holds `ports`, and lets all others go.
    pub fn keep(&mut self, ports: BTreeSet<Port>) {
        let mut held = std::mem::take(&mut self.0);
        for port in ports {
            match held.remove(&port).map_or_else(|| mark(&port), Ok) {
                Ok(socket) => drop(self.0.insert(port, socket)),
                Err(error) => tracing::warn!("cannot reserve the port {port}: {error}"),
            }
        }
    }
}

fn mark(port: &Port) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("berth/port/{port}"))?)
}
