//! Forwards ports of the host into the cluster's network.

mod tcp;
mod udp;

use std::net::{Ipv4Addr, SocketAddr};

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::routes::Routes;
use crate::sockets::Socket;
pub use tcp::connect;

/// Where a port leads.
#[derive(Clone)]
pub struct Destination {
    pub network: Namespace,
    pub hosts: Hosts,
    pub port: u16,
}

#[derive(Clone)]
pub enum Hosts {
    One(Ipv4Addr),
    /// Whichever node answers.
    Nodes(watch::Receiver<Routes>),
}

impl Destination {
    /// In the order of trying.
    fn targets(&self) -> Vec<SocketAddr> {
        let hosts = match &self.hosts {
            Hosts::One(host) => vec![*host],
            Hosts::Nodes(routes) => routes.borrow().nodes.clone(),
        };
        hosts.into_iter().map(|host| (host, self.port).into()).collect()
    }
}

/// Relays what arrives at `socket`, until the result is dropped.
pub fn forward(socket: Socket, to: Destination) -> Result<AbortOnDropHandle<()>, Fault> {
    let port = to.port;
    match socket {
        Socket::Tcp(listener) => (listener.set_nonblocking(true))
            .and_then(|()| tokio::net::TcpListener::from_std(listener))
            .map(|listener| tokio::spawn(tcp::serve(listener, to))),
        Socket::Udp(socket) => (socket.set_nonblocking(true))
            .and_then(|()| tokio::net::UdpSocket::from_std(socket))
            .map(|socket| tokio::spawn(udp::serve(socket, to))),
    }
    .map(AbortOnDropHandle::new)
    .or_fault(Code::ClusterStartFailed, || format!("cannot forward to port {port}"))
}
