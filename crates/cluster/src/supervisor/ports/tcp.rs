//! Relays connections.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use berth_network::Namespace;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Destination;

/// How long a node has to answer before the next one is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, to: Destination) {
    let last_answered = Arc::new(watch::Sender::new(None));
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(relay(client, to.clone(), last_answered.clone()))),
            Err(error) => {
                // Out of descriptors, most likely, so trying again at once would only spin.
                tracing::warn!("cannot accept a connection for port {}: {error}", to.port);
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

pub async fn connect(network: &Namespace, target: SocketAddr) -> io::Result<TcpStream> {
    network.run(TcpSocket::new_v4)??.connect(target).await
}

async fn relay(
    mut client: TcpStream,
    to: Destination,
    last_answered: Arc<watch::Sender<Option<SocketAddr>>>,
) -> io::Result<()> {
    let mut targets = to.targets();
    targets.sort_by_key(|&target| Some(target) != *last_answered.borrow());
    let Ok(Some(mut server)) = timeout(CONNECT_LIMIT, first_to_answer(&to.network, targets)).await
    else {
        // A reset, which is as near to a refusal as an accepted connection can come.
        return client.set_zero_linger();
    };
    let target = server.peer_addr().ok();
    last_answered.send_replace(target);
    // Otherwise a small write, such as a watch event, can wait 40 ms for an acknowledgement.
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.map(drop),
        () = to.forsakes(target) => client.set_zero_linger(),
    }
}

async fn first_to_answer(network: &Namespace, targets: Vec<SocketAddr>) -> Option<TcpStream> {
    let mut attempts = FuturesUnordered::new();
    for target in targets {
        attempts.push(connect(network, target));
        if let Ok(Some(Ok(server))) = timeout(HEAD_START, attempts.next()).await {
            return Some(server);
        }
    }
    loop {
        if let Ok(server) = attempts.next().await? {
            return Some(server);
        }
    }
}
