//! What probes and hooks do: run a command, or make an HTTP, TCP or gRPC request.

use std::io;
use std::net::SocketAddrV4;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use berth_runtime::{ContainerId, Process};
use berth_tenancy::Rule;
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{Container, GRPCAction, HTTPGetAction, LifecycleHandler, Probe};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_util::task::AbortOnDropHandle;

use super::environment::Environment;
use super::tls::trusting_connector;
use crate::network;
use crate::pod::PodContext;

/// As much of an answer as the kubelet reads.
const OUTPUT_BYTES: usize = 10 << 10;

const REDIRECTS: usize = 10;

/// Why an action failed, in words for an event.
pub type Verdict = Result<(), String>;

fn words(error: impl std::error::Error) -> String {
    berth_fault::chain(&error)
}

/// A running container, as the place where an action happens.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub pod: &'a PodContext,
    pub container: &'a Container,
    pub id: &'a ContainerId,
}

impl Site<'_> {
    pub async fn run_hook(self, hook: &LifecycleHandler) -> Verdict {
        match hook {
            LifecycleHandler { exec: Some(exec), .. } => {
                self.execute(exec.command.clone().unwrap_or_default()).await
            }
            // Any answer will do: only a request that cannot be made fails a hook.
            LifecycleHandler { http_get: Some(request), .. } => {
                self.get(request, "kube-lifecycle/1.34").await.map(drop)
            }
            LifecycleHandler { sleep: Some(sleep), .. } => {
                tokio::time::sleep(Duration::from_secs(sleep.seconds.try_into().unwrap_or(0)))
                    .await;
                Ok(())
            }
            _ => Err("a hook can be exec, httpGet or sleep".into()),
        }
    }

    pub async fn run_probe(self, probe: &Probe) -> Verdict {
        match probe {
            Probe { exec: Some(exec), .. } => {
                // The kubelet expands only the variables that are written out in the spec.
                let literal = self
                    .container
                    .env
                    .iter()
                    .flatten()
                    .map(|each| (each.name.clone(), each.value.clone().unwrap_or_default()));
                let environment = Environment(literal.collect());
                self.execute(environment.expand_all(exec.command.as_deref().unwrap_or_default()))
                    .await
            }
            Probe { http_get: Some(request), .. } => {
                match self.get(request, "kube-probe/1.34").await? {
                    200..400 => Ok(()),
                    status => Err(format!("HTTP probe failed with statuscode: {status}")),
                }
            }
            Probe { tcp_socket: Some(socket), .. } => self
                .dial(&self.host(socket.host.as_deref()), self.port(&socket.port)?)
                .await
                .map(drop),
            Probe { grpc: Some(grpc), .. } => self.check_grpc(grpc).await,
            _ => Err("a probe can be exec, httpGet, tcpSocket or grpc".into()),
        }
    }

    async fn execute(self, command: Vec<String>) -> Verdict {
        let mut process =
            self.pod.node().runtime.exec(self.id, command, false).await.map_err(words)?;
        process.input = None;
        let (mut running, mut output, mut errors) =
            (KillOnDrop(Some(&process)), Head::default(), Head::default());
        let code = process.finish(&mut output, &mut errors).await.map_err(words)?;
        running.0 = None;
        match (code, String::from_utf8_lossy(&[output.0, errors.0].concat()).trim()) {
            (0, _) => Ok(()),
            (code, "") => Err(format!("command exited with {code}")),
            (_, said) => Err(said.into()),
        }
    }

    async fn dial(self, host: &str, port: u16) -> Result<TcpStream, String> {
        let dialled = match (self.pod.tenant.lodging(), host.parse()) {
            (None, _) => TcpStream::connect((host, port)).await,
            (lodging, Ok(address)) => {
                network::dial(lodging, SocketAddrV4::new(address, port)).await
            }
            // The node's resolver is outside the VPC.
            (_, Err(_)) => {
                return Err(Rule::OutsideVpc
                    .forbids(format!("the node to look up {host:?}"))
                    .fix("leave out the host, or give its IPv4 address")
                    .to_string());
            }
        };
        dialled.map_err(|error| format!("dial tcp {host}:{port}: {}", error.kind()))
    }

    fn host(self, named: Option<&str>) -> String {
        named
            .filter(|host| !host.is_empty())
            .map_or_else(|| self.pod.ip().to_string(), String::from)
    }

    fn port(self, port: &IntOrString) -> Result<u16, String> {
        let number = match port {
            IntOrString::Int(number) => Some(*number),
            IntOrString::String(name) => (self.container.ports.iter().flatten())
                .find(|port| port.name.as_ref() == Some(name))
                .map_or_else(|| name.parse().ok(), |port| Some(port.container_port)),
        };
        number
            .and_then(|number| number.try_into().ok())
            .ok_or_else(|| format!("the container has no port {port:?}"))
    }

    /// Follows redirects that stay on the same host, and returns the last status.
    async fn get(self, action: &HTTPGetAction, agent: &'static str) -> Result<u16, String> {
        let mut headers = HeaderMap::new();
        for each in action.http_headers.iter().flatten() {
            headers.append(
                HeaderName::try_from(&each.name).map_err(words)?,
                HeaderValue::try_from(&each.value).map_err(words)?,
            );
        }
        for (name, value) in
            [(header::USER_AGENT, agent), (header::ACCEPT, "*/*"), (header::CONNECTION, "close")]
        {
            headers.entry(name).or_insert(HeaderValue::from_static(value));
        }
        let host = self.host(action.host.as_deref());
        let (mut secure, mut port) =
            (action.scheme.as_deref() == Some("HTTPS"), self.port(&action.port)?);
        let mut path =
            format!("/{}", action.path.as_deref().unwrap_or_default().trim_start_matches('/'))
                .replace(' ', "%20");
        for _ in 0..REDIRECTS {
            let mut request = Request::get(&path).body(Empty::new()).map_err(words)?;
            *request.headers_mut() = headers.clone();
            let authority = HeaderValue::try_from(format!("{host}:{port}")).map_err(words)?;
            request.headers_mut().entry(header::HOST).or_insert(authority);
            let stream = self.dial(&host, port).await?;
            let (status, location) = match secure {
                true => exchange(secured(stream, &host).await?, request).await?,
                false => exchange(stream, request).await?,
            };
            let Some(next) = location.filter(|next| next.host().is_none_or(|other| other == host))
            else {
                return Ok(status);
            };
            if let Some(scheme) = next.scheme_str() {
                secure = scheme == "https";
                port = next.port_u16().unwrap_or(if secure { 443 } else { 80 });
            }
            path = next.path_and_query().map_or("/".into(), ToString::to_string);
        }
        Err(format!("stopped after {REDIRECTS} redirects"))
    }

    /// Calls `grpc.health.v1.Health/Check`, whose two messages have one field each.
    async fn check_grpc(self, action: &GRPCAction) -> Verdict {
        let (host, port) = (self.host(None), self.port(&IntOrString::Int(action.port))?);
        let (client, connection) =
            h2::client::handshake(self.dial(&host, port).await?).await.map_err(words)?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(connection));
        let request = Request::post(format!("http://{host}:{port}/grpc.health.v1.Health/Check"))
            .header(header::CONTENT_TYPE, "application/grpc")
            .header(header::TE, "trailers")
            .header(header::USER_AGENT, "kube-probe/1.34");
        let mut client = client.ready().await.map_err(words)?;
        let (response, mut body) =
            client.send_request(request.body(()).map_err(words)?, false).map_err(words)?;
        body.send_data(health_request(action.service.as_deref().unwrap_or_default()), true)
            .map_err(words)?;

        let (head, mut body) = response.await.map_err(words)?.into_parts();
        let mut answer = Vec::new();
        while let Some(chunk) = body.data().await.filter(|_| answer.len() < OUTPUT_BYTES) {
            answer.extend(chunk.map_err(words)?);
        }
        let trailers = body.trailers().await.map_err(words)?.unwrap_or(head.headers);
        let trailer =
            |name| trailers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        match (trailer("grpc-status"), answer.get(5..)) {
            ("0", Some([0x08, 1, ..])) => Ok(()),
            ("0", _) => Err("service unhealthy (responded with \"NOT_SERVING\")".into()),
            (status, _) => {
                Err(format!("health rpc failed with status {status}: {}", trailer("grpc-message")))
            }
        }
    }
}

/// A gRPC frame that holds `HealthCheckRequest { service }`.
fn health_request(service: &str) -> Bytes {
    let (mut message, mut length) = (vec![0x0a], service.len());
    while length >= 0x80 {
        message.push(length.to_le_bytes()[0] | 0x80);
        length >>= 7;
    }
    message.push(length.to_le_bytes()[0]);
    message.extend(service.as_bytes());
    let size = u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes();
    [&[0][..], &size, &message].concat().into()
}

async fn secured(
    stream: TcpStream,
    host: &str,
) -> Result<impl AsyncRead + AsyncWrite + use<>, String> {
    let name = host.to_owned().try_into().map_err(words)?;
    trusting_connector().connect(name, stream).await.map_err(words)
}

/// The status of the answer, and where it redirects to.
async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Empty<Bytes>>,
) -> Result<(u16, Option<Uri>), String> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) =
        builder.title_case_headers(true).handshake(TokioIo::new(stream)).await.map_err(words)?;
    let _driver = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, body) = sender.send_request(request).await.map_err(words)?.into_parts();
    // Hanging up before the body would put a broken pipe in the server's log.
    _ = Limited::new(body, OUTPUT_BYTES).collect().await;
    let location = head.headers.get(header::LOCATION).filter(|_| head.status.is_redirection());
    Ok((head.status.as_u16(), location.and_then(|location| location.to_str().ok()?.parse().ok())))
}

/// An action that is given up, as on a timeout, takes its process tree with it.
struct KillOnDrop<'a>(Option<&'a Process>);

impl Drop for KillOnDrop<'_> {
    fn drop(&mut self) {
        self.0.inspect(|process| process.kill());
    }
}

/// Keeps the start of a stream, and swallows the rest.
#[derive(Default)]
struct Head(Vec<u8>);

impl AsyncWrite for Head {
    fn poll_write(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let room = OUTPUT_BYTES.saturating_sub(self.0.len());
        self.0.extend(bytes.iter().take(room));
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
