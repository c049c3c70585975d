//! The one way out for a tenant's API server, which asks for each connection with `CONNECT`.
//!
//! The tenant chooses the addresses: those of its Nodes, endpoints and webhooks. So only its own
//! kubelet ports and this controller are dialled from here. A node dials any other, inside the VPC.

use std::net::SocketAddrV4;
use std::path::Path;
use std::time::Duration;

use axum::body::Body;
use berth_fault::{Code, Fault, OrFault, chain};
use berth_tenancy::Rule;
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixListener};

use crate::kubelet::Kubelets;

const PATIENCE: Duration = Duration::from_secs(10);

trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

/// Returns once it listens. `metrics` is where this controller serves those.
pub fn start(
    socket: &Path,
    kubelets: Kubelets,
    metrics: Option<SocketAddrV4>,
) -> Result<(), Fault> {
    _ = std::fs::remove_file(socket);
    let listener = UnixListener::bind(socket).or_fault(Code::ControllerStartFailed, || {
        format!("cannot listen at {}", socket.display())
    })?;
    tokio::spawn(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let kubelets = kubelets.clone();
            let service = hyper::service::service_fn(move |request| {
                let kubelets = kubelets.clone();
                async move { Ok(serve(request, &kubelets, metrics).await) }
            });
            tokio::spawn(berth_daemon::serve_http1(stream, service, std::future::pending()));
        }
    });
    Ok(())
}

async fn serve(
    request: Request<Incoming>,
    kubelets: &Kubelets,
    metrics: Option<SocketAddrV4>,
) -> Response<Body> {
    let target = request.uri().to_string();
    let dialled = match target.parse().ok().filter(|_| request.method() == Method::CONNECT) {
        Some(address) => dial(address, kubelets, metrics).await,
        None => {
            Err(Rule::OutsideVpc.forbids(format!("the API server to look up {target}")).summary)
        }
    };
    let mut response = Response::new(Body::empty());
    match dialled {
        Ok(mut far) => drop(tokio::spawn(async move {
            if let Ok(near) = hyper::upgrade::on(request).await {
                _ = tokio::io::copy_bidirectional(&mut TokioIo::new(near), &mut far).await;
            }
        })),
        // The API server passes on only the status line.
        Err(why) => {
            *response.status_mut() = StatusCode::BAD_GATEWAY;
            if let Ok(reason) = ReasonPhrase::try_from(why) {
                response.extensions_mut().insert(reason);
            }
        }
    }
    response
}

async fn dial(
    address: SocketAddrV4,
    kubelets: &Kubelets,
    metrics: Option<SocketAddrV4>,
) -> Result<Box<dyn Connection>, String> {
    let mut nodes = Vec::from_iter(kubelets.granted().unwrap_or_default().nodes.into_values());
    if Some(address) == metrics || nodes.iter().any(|node| node.address == address) {
        let dialled = tokio::time::timeout(PATIENCE, TcpStream::connect(address)).await;
        let stream = dialled.map_err(|error| chain(&error))?.map_err(|error| chain(&error))?;
        _ = stream.set_nodelay(true);
        return Ok(Box::new(stream));
    }
    // Any node can reach any pod, but only its own is sure to pass its NetworkPolicies.
    nodes.sort_by_key(|node| {
        (!node.pods.is_some_and(|pods| pods.contains(address.ip())), !node.is_ready)
    });
    let node = nodes.first().ok_or("no node serves the tenant")?;
    Ok(Box::new(TokioIo::new(kubelets.tunnel(node.address, address).await?)))
}
