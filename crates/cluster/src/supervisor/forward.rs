//! Forwards a port of the host's loopback address into the cluster's network.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

/// Relays each of `listener`'s connections to `target` in `network`, for as long as the runtime runs.
pub fn start(
    listener: std::net::TcpListener,
    network: Namespace,
    target: SocketAddr,
) -> Result<(), Fault> {
    let listener = (listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)))
        .or_fault(Code::ClusterStartFailed, || "cannot listen for kubectl")?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(relay(client, network.clone(), target))),
                Err(error) => {
                    // Out of descriptors, most likely, so trying again at once would only spin.
                    tracing::warn!("cannot accept a connection for {target}: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    });
    Ok(())
}

pub async fn connect(network: &Namespace, target: SocketAddr) -> io::Result<TcpStream> {
    network.run(TcpSocket::new_v4)??.connect(target).await
}

async fn relay(mut client: TcpStream, network: Namespace, target: SocketAddr) -> io::Result<()> {
    let mut server = connect(&network, target).await?;
    // Otherwise a small write, such as a watch event, can wait 40 ms for an acknowledgement.
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}
