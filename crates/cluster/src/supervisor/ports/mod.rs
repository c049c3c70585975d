//! Forwards ports of the host into the cluster's network.

mod health;
mod tcp;
mod udp;

use std::net::{Ipv4Addr, SocketAddr};

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::routes::Routes;
use crate::sockets::Socket;
pub use health::healthy;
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
    /// The API servers that are healthy, each with its own port. A connection ends when its server
    /// leaves the list, since one that has lost power would never close it.
    Servers(watch::Receiver<Vec<SocketAddr>>),
}

impl Destination {
    /// In the order of trying.
    fn targets(&self) -> Vec<SocketAddr> {
        let hosts = match &self.hosts {
            Hosts::One(host) => vec![*host],
            Hosts::Nodes(routes) => routes.borrow().nodes.clone(),
            Hosts::Servers(servers) => return servers.borrow().clone(),
        };
        hosts.into_iter().map(|host| (host, self.port).into()).collect()
    }

    /// Completes when `target` should have no more of a connection's bytes.
    async fn forsakes(&self, target: Option<SocketAddr>) {
        if let (Hosts::Servers(servers), Some(target)) = (&self.hosts, target)
            && servers.clone().wait_for(|all| !all.contains(&target)).await.is_ok()
        {
            return;
        }
        std::future::pending().await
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
