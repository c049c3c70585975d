//! The server's sockets, and its thread.
//!
//! It has a thread of its own so that no pod's start delays an answer, and so that it can forward
//! from another network namespace than the one it listens in.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use berth_dns::{Forwarder, Resolver, Zone};
use berth_fault::{Code, Fault};
use berth_network::Namespace;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::{oneshot, watch};

use super::ResolvConf;

const DNS_PORT: u16 = 53;

/// The first that is free. So a restarted daemon has the same, and the kernel's flows stay valid.
const PORTS: std::ops::Range<u16> = 10353..10369;

const BACKLOG: i32 = 128;

/// Where other names are asked about.
pub struct Upstream {
    /// If not the daemon's own.
    pub namespace: Option<Namespace>,
    pub host_root: PathBuf,
}

/// It stops when this is dropped.
pub struct Server {
    address: SocketAddrV4,
    /// Until the relay is asked for.
    relay: Option<oneshot::Sender<Sockets>>,
    running: oneshot::Sender<()>,
}

struct Sockets {
    udp: OwnedFd,
    tcp: OwnedFd,
}

impl Server {
    pub fn start(
        namespace: &Namespace,
        gateway: Ipv4Addr,
        zone: watch::Receiver<Zone>,
        upstream: Upstream,
    ) -> Result<Self, Fault> {
        let (address, sockets) = Sockets::bind(namespace, gateway, PORTS)
            .map_err(|error| cannot_listen(gateway, PORTS.start, &error))?;
        let ((relay, relay_sockets), (running, stopped)) = (oneshot::channel(), oneshot::channel());
        let run = move || {
            upstream.namespace.as_ref().map_or(Ok(()), Namespace::enter)?;
            let forwarder = Forwarder::new({
                let zone = zone.clone();
                move || {
                    let own = [Some(gateway), zone.borrow().server];
                    upstream.servers(own)
                }
            });
            let cluster = sockets.serve(Resolver::new(Some(zone), &forwarder));
            let relay = async {
                match relay_sockets.await {
                    Ok(sockets) => Sockets::serve(sockets, Resolver::new(None, &forwarder)).await,
                    Err(_) => std::future::pending().await,
                }
            };
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    ended = cluster => ended,
                    ended = relay => ended,
                    _ = stopped => Ok(()),
                }
            })
        };
        (std::thread::Builder::new().name("dns".into()))
            .spawn(move || run().inspect_err(|error| tracing::error!("DNS has stopped: {error}")))
            .map_err(|error| cannot_listen(gateway, address.port(), &error))?;
        Ok(Self { address, relay: Some(relay), running })
    }

    /// `false` if its thread has ended.
    pub fn is_at(&self, gateway: Ipv4Addr) -> bool {
        *self.address.ip() == gateway && !self.running.is_closed()
    }

    pub fn address(&self) -> SocketAddrV4 {
        self.address
    }

    pub fn relay(&self) -> Option<Ipv4Addr> {
        self.relay.is_none().then_some(*self.address.ip())
    }

    /// Also listens on port 53, and forwards every name that is asked there.
    ///
    /// It tries once. What holds the port already is a resolver on every address, such as dnsmasq,
    /// which will do as well, and which must find the port free when it restarts.
    pub fn open_relay(&mut self, namespace: &Namespace) -> Result<(), Fault> {
        let (gateway, Some(relay)) = (*self.address.ip(), self.relay.take()) else { return Ok(()) };
        let (_, sockets) = Sockets::bind(namespace, gateway, [DNS_PORT])
            .map_err(|error| cannot_listen(gateway, DNS_PORT, &error))?;
        _ = relay.send(sockets);
        Ok(())
    }
}

impl Upstream {
    /// The host's servers, less the node's `own` addresses: a host may list the cluster's DNS.
    fn servers(&self, own: [Option<Ipv4Addr>; 2]) -> Vec<SocketAddr> {
        let conf = ResolvConf::of_host(&self.host_root);
        // In another namespace the same address is someone else, such as an outer cluster's DNS.
        let is_own = |server: &IpAddr| {
            self.namespace.is_none() && own.iter().flatten().any(|own| own == server)
        };
        // As the C library does with a file that names none.
        let fallback = conf.servers.is_empty().then_some(Ipv4Addr::LOCALHOST.into());
        let servers = conf.addresses().filter(|server| !is_own(server)).chain(fallback);
        servers.map(|server| (server, DNS_PORT).into()).collect()
    }
}

impl Sockets {
    fn bind(
        namespace: &Namespace,
        address: Ipv4Addr,
        ports: impl IntoIterator<Item = u16> + Send,
    ) -> io::Result<(SocketAddrV4, Self)> {
        namespace.run(|| {
            for address in ports.into_iter().map(|port| SocketAddrV4::new(address, port)) {
                match Self::bind_at(address) {
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                    sockets => return Ok((address, sockets?)),
                }
            }
            Err(io::ErrorKind::AddrInUse.into())
        })?
    }

    fn bind_at(address: SocketAddrV4) -> io::Result<Self> {
        let bind = |kind| {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = net::socket_with(AddressFamily::INET, kind, flags, None)?;
            // The gateway's address may be away, until the fabric repairs it.
            sockopt::set_ip_freebind(&socket, true)?;
            // An earlier daemon's connections may linger.
            sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
            net::bind(&socket, &address).map(|()| socket)
        };
        let (udp, tcp) = (bind(SocketType::DGRAM)?, bind(SocketType::STREAM)?);
        net::listen(&tcp, BACKLOG)?;
        Ok(Self { udp, tcp })
    }

    async fn serve(self, resolver: Resolver<'_>) -> io::Result<()> {
        let udp = UdpSocket::from_std(self.udp.into())?;
        match berth_dns::serve(&resolver, udp, TcpListener::from_std(self.tcp.into())?).await {}
    }
}

fn cannot_listen(address: Ipv4Addr, port: u16, error: &io::Error) -> Fault {
    Fault::new(Code::NetworkSetupFailed, format!("cannot serve DNS on {address}:{port}"))
        .caused_by(error)
        .fix(format!("find what holds the port with `ss -lnptu 'sport = {port}'`, and move it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_is_never_its_own_upstream() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("etc")).unwrap();
        let text = "nameserver 10.96.0.10\nnameserver 10.244.0.1\nnameserver 127.0.0.53\n";
        std::fs::write(root.path().join("etc/resolv.conf"), text).unwrap();
        let own = [Some([10, 244, 0, 1].into()), Some([10, 96, 0, 10].into())];
        let upstream = |namespace| Upstream { namespace, host_root: root.path().into() };
        assert_eq!(upstream(None).servers(own), [([127, 0, 0, 53], 53).into()]);
        assert_eq!(upstream(Namespace::current().ok()).servers(own).len(), 3);
    }
}
