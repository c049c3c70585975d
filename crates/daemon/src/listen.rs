//! Accepting connections, each on a task of its own.

use std::error::Error;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::HttpService;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const HANDSHAKE: Duration = Duration::from_secs(10);

/// Never returns. Connections outlive it if it is dropped.
pub async fn accept<F>(listener: TcpListener, serve: impl Fn(TcpStream, SocketAddr) -> F)
where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                _ = stream.set_nodelay(true);
                tokio::spawn(serve(stream, peer));
            }
            // Out of descriptors.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// As [`accept`], for the connections that complete a handshake in time.
pub async fn accept_tls<F>(
    listener: TcpListener,
    acceptor: TlsAcceptor,
    serve: impl Fn(TlsStream<TcpStream>, SocketAddr) -> F + Clone + Send + 'static,
) where
    F: Future<Output = ()> + Send + 'static,
{
    accept(listener, move |stream, peer| {
        let (handshake, serve) = (acceptor.accept(stream), serve.clone());
        async move {
            if let Ok(Ok(stream)) = timeout(HANDSHAKE, handshake).await {
                serve(stream, peer).await;
            }
        }
    })
    .await;
}

/// Serves one connection until it closes, is upgraded, or takes 30 s to send a request's head.
/// Once `stop` returns, the request in progress is the last.
pub async fn serve_http1<S, B>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    service: S,
    stop: impl Future<Output = ()>,
) where
    S: HttpService<Incoming, ResBody = B, Error = std::convert::Infallible>,
    B: Body<Error: Error + Send + Sync> + 'static,
{
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new());
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
    tokio::select! {
        _ = connection.as_mut() => return,
        () = stop => {}
    }
    connection.as_mut().graceful_shutdown();
    _ = connection.await;
}
