//! UDP datagrams that come back as they were sent, and that no router may fragment.

use std::collections::HashSet;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use anyhow::Context as _;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};
use tokio::net::UdpSocket;

/// Those of IPv4 and UDP.
const HEADERS: usize = 28;
const LARGEST_PACKET: usize = 65535;

/// How many different labels a server logs, and how much of each.
const LABELS: usize = 10_000;
const LABEL_BYTES: usize = 64;

/// The search for the largest packet sends this many sizes at once, and waits this long for them.
const SIZES: usize = 40;
const ROUND: Duration = Duration::from_millis(500);

/// What a server logs for a datagram that begins with `label`.
pub fn log_line(label: &str) -> String {
    format!("echoed {label}")
}

fn socket(port: u16) -> io::Result<UdpSocket> {
    let socket = std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?;
    // Sets "don't fragment", and takes no notice of a smaller MTU learned from the path.
    sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::PROBE)?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}

/// Listens at once, and returns the server.
pub fn serve(port: u16) -> anyhow::Result<impl Future<Output = ()>> {
    let socket = socket(port).with_context(|| format!("cannot listen on UDP port {port}"))?;
    Ok(async move {
        let (mut buffer, mut logged) = (vec![0; LARGEST_PACKET], HashSet::new());
        while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
            let datagram = &buffer[..length];
            _ = socket.send_to(datagram, peer).await;
            let label =
                datagram.iter().take(LABEL_BYTES).take_while(|byte| byte.is_ascii_graphic());
            let label: String = label.copied().map(char::from).collect();
            if !label.is_empty() && logged.len() < LABELS && logged.insert(label.clone()) {
                println!("{}", log_line(&label));
            }
        }
    })
}

/// One flow to a server. Every size is that of a whole IP packet.
pub struct Flow(UdpSocket);

impl Flow {
    pub async fn to(server: SocketAddrV4) -> io::Result<Self> {
        let socket = socket(0)?;
        socket.connect(server).await?;
        Ok(Self(socket))
    }

    pub fn mtu(&self) -> io::Result<usize> {
        Ok((sockopt::ip_mtu(&self.0)? as usize).min(LARGEST_PACKET))
    }

    /// Sends `label`, padded to `size` if that is more, and waits for it to come back.
    pub async fn exchange(&self, label: &str, size: usize) -> io::Result<()> {
        let sent = self.send(label, size).await?;
        while self.receive().await? != sent {}
        Ok(())
    }

    /// The size of the largest packet below `too_large` that comes back.
    pub async fn largest(&self, mut too_large: usize) -> Option<usize> {
        let mut largest = None;
        loop {
            let from = largest.map_or(HEADERS, |size| size + 1);
            let step = too_large.saturating_sub(from).div_ceil(SIZES).max(1);
            for size in (from..too_large).step_by(step) {
                _ = self.send("", size).await;
            }
            let collect = async {
                loop {
                    // An error is only a router's complaint about one of them.
                    largest = largest.max(self.receive().await.ok());
                }
            };
            _ = tokio::time::timeout(ROUND, collect).await;
            too_large = largest? + step;
            if step == 1 {
                return largest;
            }
        }
    }

    async fn send(&self, label: &str, size: usize) -> io::Result<usize> {
        let mut datagram = label.as_bytes().to_vec();
        datagram.resize(size.saturating_sub(HEADERS).max(label.len()), 0);
        Ok(HEADERS + self.0.send(&datagram).await?)
    }

    async fn receive(&self) -> io::Result<usize> {
        Ok(HEADERS + self.0.recv(&mut vec![0; LARGEST_PACKET]).await?)
    }
}
