//! Takes clients' connections, and carries each request to its backend and the answer back.

mod headers;
mod http2;
mod pool;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use self::pool::Pool;
use crate::follow::Tables;
use crate::routes::Path;

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// An answer of the proxy's own, and its text.
type Refusal = (StatusCode, String);

pub struct Proxy {
    tables: Tables,
    pool: Arc<Pool>,
    stopped: watch::Receiver<bool>,
}

/// The far end of a connection to the proxy.
#[derive(Clone, Copy)]
struct Peer {
    address: IpAddr,
    is_secure: bool,
}

impl Proxy {
    pub fn new(tables: Tables, stopped: watch::Receiver<bool>) -> Arc<Self> {
        Self { tables, pool: Arc::default(), stopped }.into()
    }

    /// Never returns.
    pub async fn serve(self: Arc<Self>, plain: TcpListener, secure: TcpListener, tls: TlsAcceptor) {
        let plain = berth_daemon::accept(plain, |stream, from| {
            let peer = Peer::of(&stream, from, false);
            self.clone().serve_http1(stream, peer)
        });
        let proxy = self.clone();
        let secure = berth_daemon::accept_tls(secure, tls, move |stream, from| {
            let (socket, session) = stream.get_ref();
            let (peer, proxy) = (Peer::of(socket, from, true), proxy.clone());
            let is_http2 = session.alpn_protocol() == Some(&b"h2"[..]);
            async move {
                match is_http2 {
                    true => http2::serve(proxy, stream, peer).await,
                    false => proxy.serve_http1(stream, peer).await,
                }
            }
        });
        tokio::join!(plain, secure, self.pool.expire());
    }

    async fn serve_http1(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: Peer,
    ) {
        let proxy = self.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let proxy = proxy.clone();
            async move { Ok(proxy.answer(request.map(boxed), peer).await) }
        });
        berth_daemon::serve_http1(stream, service, self.stopping()).await;
    }

    async fn stopping(&self) {
        _ = self.stopped.clone().wait_for(|&is_stopped| is_stopped).await;
    }

    async fn answer(self: Arc<Self>, request: Request<Body>, peer: Peer) -> Response<Body> {
        self.forward(request, peer).await.unwrap_or_else(|(status, why)| {
            tracing::debug!("{status}: {why}");
            let text = Full::from(format!("{status}: {why}\n")).map_err(|never| match never {});
            let response = Response::builder()
                .status(status)
                .header(CONTENT_TYPE, "text/plain; charset=utf-8")
                .header(X_CONTENT_TYPE_OPTIONS, "nosniff");
            response.body(text.boxed_unsync()).expect("the headers are valid")
        })
    }

    async fn forward(
        self: Arc<Self>,
        mut request: Request<Body>,
        peer: Peer,
    ) -> Result<Response<Body>, Refusal> {
        if request.method() == Method::CONNECT {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "this is not a forward proxy".into()));
        }
        let host = headers::host(&request)?;
        let backend = {
            let raw = request.uri().path();
            let path = Path::parse(raw)
                .ok_or_else(|| (StatusCode::BAD_REQUEST, "the path has a . or .. in it".into()))?;
            let found = self.tables.borrow().routes.find(&host, &path).cloned();
            let why = || format!("no Ingress has a rule for the host {host:?} and the path {raw}");
            found.ok_or_else(|| (StatusCode::NOT_FOUND, why()))?
        };
        let backend = Result::as_ref(&backend)
            .map_err(|fault| (StatusCode::SERVICE_UNAVAILABLE, fault.summary.clone()))?;
        if backend.is_external {
            headers::count_lap(request.headers_mut())?;
        }
        let is_upgrade = headers::pass_request(&mut request, &host, peer);
        let client = is_upgrade.then(|| upgrade::on(&mut request));

        let mut response = self.pool.send(backend, request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let why = || format!("the Service {} switched protocols unasked", backend.service);
            let client = client.ok_or_else(|| (StatusCode::BAD_GATEWAY, why()))?;
            tokio::spawn(self.tunnel(client, upgrade::on(&mut response)));
        }
        headers::pass_response(&mut response);
        Ok(response.map(boxed))
    }

    /// Holds the proxy, so that a shutdown waits for it.
    async fn tunnel(self: Arc<Self>, client: OnUpgrade, backend: OnUpgrade) {
        if let Ok((client, backend)) = tokio::try_join!(client, backend) {
            let (mut client, mut backend) = (TokioIo::new(client), TokioIo::new(backend));
            _ = tokio::io::copy_bidirectional(&mut client, &mut backend).await;
        }
    }
}

impl Peer {
    fn of(socket: &TcpStream, from: SocketAddr, is_secure: bool) -> Self {
        detect_loss(socket);
        Self { address: from.ip(), is_secure }
    }
}

/// A stream or a tunnel may be silent for ever, so only the kernel can tell that a peer is gone.
fn detect_loss(socket: &TcpStream) {
    _ = sockopt::set_socket_keepalive(socket, true);
    _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(60));
    _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(10));
}

fn boxed(body: Incoming) -> Body {
    body.map_err(io::Error::other).boxed_unsync()
}
