//! The client's end of an exec or an attach, the same over either transport.

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::upgrade::{Connection, Protocols, Transport, Upgrade};
use super::websocket::Channels;
use super::{Parameters, STREAM_CREATION, values};
use crate::server::Refusal;

const PROTOCOLS: Protocols = Protocols {
    spdy: &["v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io"],
    websocket: &[
        "v5.channel.k8s.io",
        "v4.channel.k8s.io",
        "v4.base64.channel.k8s.io",
        "channel.k8s.io",
        "base64.channel.k8s.io",
    ],
};

/// The command's exit code, or why there is none.
pub type Outcome = Result<i32, String>;

pub type Sink = Box<dyn AsyncWrite + Send + Unpin>;

pub struct Remote {
    pub input: Option<DuplexStream>,
    /// These swallow what the client did not ask for.
    pub output: Sink,
    pub errors: Sink,
    pub sizes: Sizes,
    /// Cancelled when the client hangs up.
    pub gone: CancellationToken,
}

/// The streams that a request asks for.
#[derive(Clone, Copy)]
pub struct Wanted {
    input: bool,
    output: bool,
    errors: bool,
    pub terminal: bool,
}

impl Wanted {
    pub fn of(query: &Parameters) -> Result<Self, Refusal> {
        let [input, output, errors, terminal] = ["input", "output", "error", "tty"]
            .map(|name| values(query, name).any(|value| value == "1"));
        let errors = errors && !terminal;
        if !(input || output || errors) {
            let message = "you must specify at least 1 of stdin, stdout, stderr";
            return Err((StatusCode::BAD_REQUEST, message.into()));
        }
        Ok(Self { input, output, errors, terminal })
    }
}

/// Upgrades `request`, runs `job` with the client's streams, and tells the client its outcome.
///
/// The job is never cancelled, so that it can undo what it started: it must heed [`Remote::gone`].
pub fn serve<Job: Future<Output = Outcome> + Send>(
    request: Request,
    wanted: Wanted,
    job: impl FnOnce(Remote) -> Job + Send + 'static,
) -> Result<Response, Refusal> {
    let upgrade = Upgrade::negotiate(request, &PROTOCOLS)?;
    let (transport, protocol) = (upgrade.transport, upgrade.protocol);
    Ok(upgrade.then(move |connection| async move {
        let gone = CancellationToken::new();
        let streams = match transport {
            Transport::Spdy => over_spdy(connection, protocol, wanted, &gone).await,
            Transport::WebSocket => over_websocket(connection, protocol, wanted, &gone),
        };
        let [input, output, errors, Some(mut status), sizes] = streams else {
            return gone.cancel();
        };
        let [output, errors] = [output, errors].map(|stream| match stream {
            Some(stream) => Box::new(stream) as Sink,
            None => Box::new(tokio::io::sink()),
        });
        let sizes = Sizes { stream: sizes, unparsed: Vec::new() };
        let outcome = job(Remote { input, output, errors, sizes, gone }).await;
        _ = status.write_all(report(outcome, version(protocol)).as_bytes()).await;
    }))
}

/// SPDY's name for each stream. Its place here is its channel on a WebSocket.
const STREAMS: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];

type Streams = [Option<DuplexStream>; STREAMS.len()];

fn version(protocol: &str) -> u8 {
    protocol.strip_prefix('v').and_then(|rest| rest.get(..1)?.parse().ok()).unwrap_or(1)
}

/// Runs the connection until it ends or `gone` is cancelled, and then cancels `gone`.
fn drive(connection: impl Future + Send + 'static, gone: &CancellationToken) {
    let gone = gone.clone();
    tokio::spawn(async move {
        gone.run_until_cancelled(connection).await;
        gone.cancel();
    });
}

/// Gives no stream at all unless the client opens every one that it asked for.
async fn over_spdy(
    connection: Connection,
    protocol: &str,
    wanted: Wanted,
    gone: &CancellationToken,
) -> Streams {
    let (accepted, mut opened) = mpsc::channel(1);
    drive(berth_spdy::serve(connection, accepted), gone);
    let resizes = wanted.terminal && version(protocol) >= 3;
    let expected = [wanted.input, wanted.output, wanted.errors, true, resizes];
    let gather = async {
        let mut streams = Streams::default();
        while streams.iter().zip(expected).any(|(stream, expected)| expected && stream.is_none()) {
            let stream = opened.recv().await?;
            let kind = stream.headers.get("streamType")?;
            streams[STREAMS.iter().position(|&name| name == kind)?] = Some(stream.io);
        }
        Some(streams)
    };
    tokio::time::timeout(STREAM_CREATION, gather).await.ok().flatten().unwrap_or_default()
}

fn over_websocket(
    connection: Connection,
    protocol: &str,
    wanted: Wanted,
    gone: &CancellationToken,
) -> Streams {
    let mut channels = Channels::new(protocol);
    // An empty message on the first channel that they read tells clients that the session is up.
    channels.greet(if wanted.output { 1 } else { 3 - u8::from(wanted.errors) }, &[]);
    let streams = [
        wanted.input.then(|| channels.open(0)),
        wanted.output.then(|| channels.open(1)),
        wanted.errors.then(|| channels.open(2)),
        Some(channels.open_last(3)),
        wanted.terminal.then(|| channels.open(4)),
    ];
    drive(channels.serve(connection), gone);
    streams
}

/// From version 4 this is a `Status`, which alone can carry an exit code.
fn report(outcome: Outcome, version: u8) -> String {
    let (message, reason, causes) = match outcome {
        Ok(0) if version < 4 => return String::new(),
        Ok(0) => return json!({"metadata": {}, "status": "Success"}).to_string(),
        Ok(code) => (
            format!("command terminated with non-zero exit code: {code}"),
            "NonZeroExitCode",
            json!([{"reason": "ExitCode", "message": code.to_string()}]),
        ),
        Err(message) => (message, "InternalError", json!([])),
    };
    if version < 4 {
        return message;
    }
    let status = json!({
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": reason,
        "details": {"causes": causes},
    });
    status.to_string()
}

/// The sizes that the client's terminal takes, which come as one JSON object after another.
pub struct Sizes {
    stream: Option<DuplexStream>,
    unparsed: Vec<u8>,
}

/// Go's clients write these names with a capital, and read them in any case.
#[derive(Deserialize)]
pub struct Size {
    #[serde(alias = "Width")]
    pub width: u16,
    #[serde(alias = "Height")]
    pub height: u16,
}

impl Sizes {
    const LONGEST: usize = 1 << 10;

    /// `None` at the stream's end, or at anything that is not a size.
    pub async fn next(&mut self) -> Option<Size> {
        loop {
            let mut sizes = serde_json::Deserializer::from_slice(&self.unparsed).into_iter();
            match sizes.next() {
                Some(Ok(size)) => {
                    self.unparsed.drain(..sizes.byte_offset());
                    return Some(size);
                }
                Some(Err(error)) if !error.is_eof() => return None,
                _ if self.unparsed.len() > Self::LONGEST => return None,
                _ => {}
            }
            if self.stream.as_mut()?.read_buf(&mut self.unparsed).await.ok()? == 0 {
                return None;
            }
        }
    }
}
