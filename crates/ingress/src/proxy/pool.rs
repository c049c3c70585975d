//! Connections to backends, which are kept for the next request.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_fault::chain;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::{Body, Refusal};
use crate::backend::Backend;

const CONNECT: Duration = Duration::from_secs(5);
/// From the end of a request to the head of its answer. Long polls need minutes.
const ANSWER: Duration = Duration::from_secs(300);
const IDLE: Duration = Duration::from_secs(30);

/// By target, with when each was last used. The newest is last.
type Idle = HashMap<String, Vec<(SendRequest<Body>, Instant)>>;

#[derive(Default)]
pub struct Pool(Mutex<Idle>);

impl Pool {
    /// Returns at the head of the answer. Both bodies stream, for as long as they take.
    pub async fn send(
        self: &Arc<Self>,
        backend: &Backend,
        request: Request<Body>,
    ) -> Result<Response<Incoming>, Refusal> {
        // hyper drops a body when it has sent it, and this sender goes with it.
        let (sending, sent) = oneshot::channel::<()>();
        let request =
            request.map(|body| body.map_err(move |error| (&sending, error).1).boxed_unsync());
        let patience = async {
            _ = sent.await;
            sleep(ANSWER).await;
        };
        let (status, what) = tokio::select! {
            outcome = self.try_targets(backend, request) => match outcome {
                Ok(response) => return Ok(response),
                Err(refusal) => refusal,
            },
            () = patience => (StatusCode::GATEWAY_TIMEOUT, format!("took more than {ANSWER:?}")),
        };
        Err((status, format!("the Service {} {what}", backend.service)))
    }

    /// A refusal says what the Service did.
    async fn try_targets(
        self: &Arc<Self>,
        backend: &Backend,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Refusal> {
        let broken = |error: hyper::Error| {
            (StatusCode::BAD_GATEWAY, format!("gave no HTTP answer: {}", chain(&error)))
        };
        let mut refusal = (StatusCode::SERVICE_UNAVAILABLE, "has no ready endpoint".to_owned());
        for target in backend.targets() {
            // The backend may close an idle connection just as it is used again.
            if let Some(mut connection) = self.take(target) {
                let copy = repeatable(&request);
                match connection.try_send_request(request).await {
                    Ok(response) => return Ok(self.keep(target, connection, response)),
                    Err(mut failed) => match failed.take_message().or(copy) {
                        Some(again) => request = again,
                        None => return Err(broken(failed.into_error())),
                    },
                }
            }
            match connect(target).await {
                Ok(mut connection) => {
                    let response = connection.send_request(request).await.map_err(broken)?;
                    return Ok(self.keep(target, connection, response));
                }
                Err(error) => {
                    let why = format!("cannot be reached at {target}: {error}");
                    refusal = (StatusCode::BAD_GATEWAY, why);
                }
            }
        }
        Err(refusal)
    }

    /// Closes the connections that go unused. Never returns.
    pub async fn expire(&self) {
        loop {
            sleep(IDLE).await;
            self.idle().retain(|_, connections| {
                connections.retain(|(_, since)| since.elapsed() < IDLE);
                !connections.is_empty()
            });
        }
    }

    fn take(&self, target: &str) -> Option<SendRequest<Body>> {
        let mut idle = self.idle();
        let connections = idle.get_mut(target)?;
        std::iter::from_fn(|| connections.pop()).map(|(it, _)| it).find(SendRequest::is_ready)
    }

    /// The connection becomes idle when all of `response` has been read, unless that closes it.
    fn keep<R>(
        self: &Arc<Self>,
        target: &str,
        mut connection: SendRequest<Body>,
        response: R,
    ) -> R {
        let (pool, target) = (self.clone(), target.to_owned());
        tokio::spawn(async move {
            if connection.ready().await.is_ok() {
                pool.idle().entry(target).or_default().push((connection, Instant::now()));
            }
        });
        response
    }

    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn connect(target: &str) -> io::Result<SendRequest<Body>> {
    let socket = timeout(CONNECT, TcpStream::connect(target)).await??;
    socket.set_nodelay(true)?;
    super::detect_loss(&socket);
    let (sender, driver) =
        http1::handshake(TokioIo::new(socket)).await.map_err(io::Error::other)?;
    tokio::spawn(driver.with_upgrades());
    Ok(sender)
}

/// A copy of a request that does no harm if it arrives twice.
fn repeatable(request: &Request<Body>) -> Option<Request<Body>> {
    (request.method().is_idempotent() && request.body().is_end_stream()).then(|| {
        let mut copy = Request::<Body>::default();
        copy.method_mut().clone_from(request.method());
        copy.uri_mut().clone_from(request.uri());
        copy.headers_mut().clone_from(request.headers());
        copy
    })
}
