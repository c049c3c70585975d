//! Port-forward: joins each of a client's connections to a port on the pod's own loopback.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use berth_spdy::Stream;
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::upgrade::{Connection, Protocols, Transport, Upgrade};
use super::websocket::Channels;
use super::{Parameters, STREAM_CREATION, values};
use crate::blocking;
use crate::pod::Sandbox;
use crate::server::Refusal;
use crate::server::target::Target;
use crate::tenant::Tenant;

const PROTOCOLS: Protocols = Protocols {
    spdy: &["portforward.k8s.io"],
    websocket: &["v4.channel.k8s.io", "v4.base64.channel.k8s.io"],
};

/// Each port takes two of a WebSocket's channels, and the last channel is reserved.
const MOST_PORTS: usize = 127;

const BUFFER: usize = 32 << 10;

pub async fn forward(
    State(tenant): State<Arc<Tenant>>,
    Path((namespace, pod)): Path<(String, String)>,
    query: Parameters,
    request: Request,
) -> Result<Response, Refusal> {
    let pod = Arc::new(Target::pod(&tenant, &namespace, &pod)?);
    let upgrade = Upgrade::negotiate(request, &PROTOCOLS)?;
    if upgrade.transport == Transport::Spdy {
        return Ok(upgrade.then(|connection| over_spdy(connection, pod)));
    }
    let ports = values(&query, "port").flat_map(|list| list.split(',')).map(port);
    let ports: Vec<u16> =
        ports.collect::<Result<_, _>>().map_err(|message| (StatusCode::BAD_REQUEST, message))?;
    if !(1..=MOST_PORTS).contains(&ports.len()) {
        return Err((StatusCode::BAD_REQUEST, format!("name from 1 to {MOST_PORTS} ports")));
    }
    let channels = Channels::new(upgrade.protocol);
    Ok(upgrade.then(|connection| over_websocket(connection, channels, ports, pod)))
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port > 0).ok_or_else(|| format!("{text:?} is not a port"))
}

/// The client opens two streams for each connection, one for its data and one for an error.
async fn over_spdy(connection: Connection, pod: Arc<Target>) {
    let (accepted, mut opened) = mpsc::channel::<Stream>(1);
    let pair = async {
        let mut relays = JoinSet::new();
        let mut halves: HashMap<String, (Stream, Instant)> = HashMap::new();
        while let Some(stream) = opened.recv().await {
            while relays.try_join_next().is_some() {}
            halves.retain(|_, (_, since)| since.elapsed() < STREAM_CREATION);
            let request = stream.headers.get("requestID").unwrap_or_default().to_owned();
            let Some((first, _)) = halves.remove(&request) else {
                halves.insert(request, (stream, Instant::now()));
                continue;
            };
            let (data, error) = match first.headers.get("streamType") {
                Some("data") => (first, stream),
                _ => (stream, first),
            };
            let port = port(data.headers.get("port").unwrap_or_default());
            let relay = relay(pod.clone(), port, data.io, error.io);
            relays.spawn(data.reset.run_until_cancelled_owned(relay));
        }
    };
    _ = tokio::join!(berth_spdy::serve(connection, accepted), pair);
}

/// A WebSocket carries one connection to each port, and each channel begins by naming its port.
async fn over_websocket(
    connection: Connection,
    mut channels: Channels,
    ports: Vec<u16>,
    pod: Arc<Target>,
) {
    let mut relays = JoinSet::new();
    for (port, first) in ports.into_iter().zip((0..u8::MAX).step_by(2)) {
        let [data, error] = [first, first + 1].map(|channel| {
            channels.greet(channel, &port.to_le_bytes());
            channels.open(channel)
        });
        relays.spawn(relay(pod.clone(), Ok(port), data, error));
    }
    _ = channels.serve(connection).await;
}

/// Reports only a failure to connect. kubectl answers any error by ending all its connections.
async fn relay(
    pod: Arc<Target>,
    port: Result<u16, String>,
    mut data: DuplexStream,
    mut error: DuplexStream,
) {
    let connected = async {
        let port = port?;
        dial(&pod, port).await.map_err(|error| {
            format!("cannot connect to port {port} inside pod {:?}: {error}", pod.key.name)
        })
    };
    match connected.await {
        Ok(mut socket) => {
            // Clients wait for this stream to end before they let go of the connection.
            drop(error);
            _ = tokio::io::copy_bidirectional_with_sizes(&mut data, &mut socket, BUFFER, BUFFER)
                .await;
        }
        Err(message) => _ = error.write_all(message.as_bytes()).await,
    }
}

/// Tries IPv4's loopback, and then IPv6's.
async fn dial(pod: &Target, port: u16) -> io::Result<TcpStream> {
    if pod.entry.observed.borrow().sandbox != Sandbox::Ready {
        return Err(io::Error::other("the pod is not running"));
    }
    // Inside a VM's namespace, its address leads to nobody.
    let guest = pod.entry.observed.borrow().address.filter(|_| pod.entry.desired.borrow().is_vm());
    if let Some(address) = guest {
        let dial = crate::network::dial(pod.lodging.as_ref(), SocketAddrV4::new(address, port));
        let socket = tokio::time::timeout(STREAM_CREATION, dial).await??;
        return socket.set_nodelay(true).map(|()| socket);
    }
    let sockets = || (TcpSocket::new_v4(), TcpSocket::new_v6());
    let (four, six) = if pod.entry.desired.borrow().host_network() {
        sockets()
    } else {
        // Opened for each connection, since a handle would keep the namespace after its pod.
        let path = pod.folder.namespaces().path(berth_runtime::Namespace::Network);
        blocking(move || {
            berth_network::Namespace::open(path).map_err(io::Error::other)?.run(sockets)
        })
        .await?
    };
    let socket = match (four?.connect((Ipv4Addr::LOCALHOST, port).into()).await, six) {
        (Err(error), Ok(six)) => {
            six.connect((Ipv6Addr::LOCALHOST, port).into()).await.or(Err(error))
        }
        (connected, _) => connected,
    }?;
    socket.set_nodelay(true)?;
    Ok(socket)
}
