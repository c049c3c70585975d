//! Relays datagrams. Each client has a socket of its own in the cluster, by which replies find it.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::Destination;

const LARGEST_DATAGRAM: usize = 65_535;
const MOST_CLIENTS: usize = 1024;
const QUEUED_DATAGRAMS: usize = 256;
const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// A node that has left a client unanswered for this long gets no more of its datagrams.
const SILENCE: Duration = Duration::from_secs(1);

/// The way to a client's relay, and when the client last used it.
type Client = (mpsc::Sender<Vec<u8>>, Instant);

pub async fn serve(socket: UdpSocket, to: Destination) {
    let (socket, mut buffer) = (Arc::new(socket), vec![0; LARGEST_DATAGRAM]);
    let mut clients = HashMap::<SocketAddr, Client>::new();
    loop {
        let Ok((length, address)) = socket.recv_from(&mut buffer).await else { continue };
        if clients.get(&address).is_none_or(|(queue, _)| queue.is_closed()) {
            // A resolver uses a new port for each query, so the oldest is the least missed.
            if clients.len() >= MOST_CLIENTS {
                let oldest = clients.iter().min_by_key(|(_, (_, used))| *used).map(|(key, _)| *key);
                clients.retain(|key, (queue, _)| Some(*key) != oldest && !queue.is_closed());
            }
            let (queue, datagrams) = mpsc::channel(QUEUED_DATAGRAMS);
            tokio::spawn(relay(datagrams, socket.clone(), address, to.clone()));
            clients.insert(address, (queue, Instant::now()));
        }
        if let Some((queue, used)) = clients.get_mut(&address) {
            *used = Instant::now();
            _ = queue.try_send(buffer[..length].to_vec());
        }
    }
}

async fn relay(
    mut datagrams: mpsc::Receiver<Vec<u8>>,
    outer: Arc<UdpSocket>,
    client: SocketAddr,
    to: Destination,
) -> io::Result<()> {
    let inner = to.network.run(|| std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)))??;
    inner.set_nonblocking(true)?;
    let inner = UdpSocket::from_std(inner)?;
    let (mut turn, mut unanswered_since) = (0, None::<Instant>);
    // The last datagram, and how many nodes have refused it.
    let (mut last, mut refusals) = (Vec::new(), 0);
    loop {
        tokio::select! {
            datagram = datagrams.recv() => {
                let Some(datagram) = datagram else { return Ok(()) };
                (last, refusals) = (datagram, 0);
                if unanswered_since.take_if(|since| since.elapsed() > SILENCE).is_some() {
                    turn += 1;
                }
            }
            reply = receive(&inner) => {
                unanswered_since = None;
                if let Ok(reply) = reply {
                    _ = outer.send_to(&reply, client).await;
                    continue;
                }
                (turn, refusals) = (turn + 1, refusals + 1);
            }
            () = sleep(IDLE_LIMIT) => return Ok(()),
        }
        let targets = to.targets();
        if refusals < targets.len() {
            unanswered_since.get_or_insert_with(Instant::now);
            // Connected, so that the kernel reports a refusal.
            inner.connect(targets[turn % targets.len()]).await?;
            _ = inner.send(&last).await;
        }
    }
}

/// The next reply, or the refusal that came instead. An idle client holds no buffer.
async fn receive(socket: &UdpSocket) -> io::Result<Vec<u8>> {
    socket.ready(Interest::READABLE | Interest::ERROR).await?;
    let mut reply = Vec::with_capacity(LARGEST_DATAGRAM);
    socket.recv_buf(&mut reply).await.map(|_| reply)
}
