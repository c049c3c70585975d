//! DNS over UDP and TCP.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::time::Duration;

use futures::stream::{self, FuturesUnordered, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

use crate::quota::Quota;
use crate::resolver::{Resolver, Transport};

/// Far more than a question needs, with every option and padding.
const LARGEST_QUERY: u16 = 4096;

/// More than the resolver lets wait, so that a slow upstream never holds up the cluster's names.
const MOST_DATAGRAMS: usize = 2048;

const MOST_CONNECTIONS: usize = 256;

const MOST_QUERIES_ON_A_CONNECTION: usize = 8;

/// How long a client may take to send a query, or to read a response.
const IDLE: Duration = Duration::from_secs(10);

/// After a failure to accept, as when there is no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub async fn serve(resolver: &Resolver<'_>, udp: UdpSocket, tcp: TcpListener) -> Infallible {
    tokio::select! {
        never = serve_udp(resolver, &udp) => never,
        never = serve_tcp(resolver, &tcp) => never,
    }
}

async fn serve_udp(resolver: &Resolver<'_>, socket: &UdpSocket) -> Infallible {
    let answer = async |query: Vec<u8>, client: SocketAddr| {
        if let Some(response) = resolver.respond(client.ip(), Transport::Udp, &query).await {
            _ = socket.send_to(&response, client).await;
        }
    };
    let (mut answering, mut buffer) = (FuturesUnordered::new(), vec![0; LARGEST_QUERY.into()]);
    loop {
        tokio::select! {
            // So that a flood queues, and is dropped, in the kernel.
            biased;
            Some(()) = answering.next() => {}
            received = socket.recv_from(&mut buffer), if answering.len() < MOST_DATAGRAMS => {
                if let Ok((length, client)) = received {
                    answering.push(answer(buffer[..length].to_vec(), client));
                }
            }
        }
    }
}

async fn serve_tcp(resolver: &Resolver<'_>, listener: &TcpListener) -> Infallible {
    let quota = Quota::new(MOST_CONNECTIONS);
    let attend = async |stream, client: SocketAddr| {
        if let Some(_share) = quota.take(client.ip()) {
            _ = converse(resolver, stream, client.ip()).await;
        }
    };
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = connections.next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, client)) => connections.push(attend(stream, client)),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

/// Responses go out as they are ready, in any order (RFC 7766).
async fn converse(
    resolver: &Resolver<'_>,
    mut stream: TcpStream,
    client: IpAddr,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (reader, mut writer) = stream.split();
    let queries = stream::unfold(reader, |mut reader| async move {
        let query = timeout(IDLE, read_frame(&mut reader, LARGEST_QUERY)).await.ok()?.ok()?;
        Some((query, reader))
    });
    let respond =
        |query: Vec<u8>| async move { resolver.respond(client, Transport::Tcp, &query).await };
    let mut responses = pin!(queries.map(respond).buffer_unordered(MOST_QUERIES_ON_A_CONNECTION));
    while let Some(Some(response)) = responses.next().await {
        timeout(IDLE, write_frame(&mut writer, &response)).await??;
    }
    Ok(())
}

pub(crate) async fn read_frame(
    stream: &mut (impl AsyncRead + Unpin),
    limit: u16,
) -> io::Result<Vec<u8>> {
    let length = stream.read_u16().await?;
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

/// In one write, since some servers expect the length and the message in one segment.
pub(crate) async fn write_frame(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes()[..], message].concat()).await
}
