//! Exec through an API server, over a WebSocket whose messages each begin with a channel's number.
//!
//! kube's own `exec` reads nothing while it waits to write, which can deadlock a command that
//! echoes a large input. So only the connection is kube's.

use std::future::{pending, ready};
use std::time::Duration;

use anyhow::{Context as _, bail};
use futures::stream::{self, Stream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::AttachParams;
use kube::core::Request;
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_util::io::ReaderStream;

use super::{Args, terminal};
use crate::{pod_name, summary};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
/// Names a channel on which no more will come.
const CLOSE: u8 = 255;

/// Load balancers end connections that stay silent.
const PING_PERIOD: Duration = Duration::from_secs(20);

pub async fn run(args: Args, client: Client) -> anyhow::Result<i32> {
    let pod = pod_name::find_in(&client, &args.pod).await?;
    let (pods, name) = (Api::<Pod>::default_namespaced(client.clone()), pod.name_any());
    let container = summary::container(&pod, args.container.as_deref());
    let params = AttachParams::default().container(container);
    let params = params.stdin(args.stdin).tty(args.tty).stderr(!args.tty);
    let request = Request::new(pods.resource_url()).exec(&name, args.command, &params)?;
    let connection = client.connect(request).await.with_context(|| {
        format!("cannot reach {container:?} in {name}, whose status is {}", summary::status(&pod))
    })?;

    let close = connection.supports_stream_close().then(|| message(CLOSE, &[STDIN]));
    let typed = args.stdin.then(|| {
        ReaderStream::with_capacity(tokio::io::stdin(), 32 << 10)
            .filter_map(|bytes| ready(bytes.ok().map(|bytes| message(STDIN, &bytes))))
            .chain(stream::iter(close))
    });
    let sizes = stream::iter(args.tty.then(terminal::sizes).transpose()?).flatten().map(|size| {
        message(RESIZE, json!({"Width": size.ws_col, "Height": size.ws_row}).to_string().as_bytes())
    });
    let pings = stream::repeat(Message::Ping(Default::default())).then(|ping| async {
        tokio::time::sleep(PING_PERIOD).await;
        ping
    });
    let outgoing = stream::select(stream::select(sizes, stream::iter(typed).flatten()), pings);

    let _raw = (args.tty && args.stdin).then(terminal::Raw::enter).transpose()?;
    let (sink, incoming) = connection.into_stream().split();
    let send = async {
        // A command may end without reading its input. What counts is the status that follows.
        _ = outgoing.map(Ok).forward(sink).await;
        pending().await
    };
    tokio::select! {
        code = receive(incoming) => code,
        never = send => never,
    }
}

fn message(channel: u8, bytes: &[u8]) -> Message {
    Message::binary([&[channel], bytes].concat())
}

async fn receive(
    mut incoming: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
) -> anyhow::Result<i32> {
    while let Some(message) = incoming.try_next().await? {
        let Message::Binary(bytes) = message else { continue };
        match bytes.split_first() {
            Some((&STDOUT, text)) => show(tokio::io::stdout(), text).await?,
            Some((&STDERR, text)) => show(tokio::io::stderr(), text).await?,
            Some((&STATUS, status @ [_, ..])) => return exit_code(serde_json::from_slice(status)?),
            _ => {}
        }
    }
    bail!("the connection ended before the command did")
}

async fn show(mut output: impl AsyncWrite + Unpin, text: &[u8]) -> std::io::Result<()> {
    output.write_all(text).await?;
    output.flush().await
}

fn exit_code(status: Status) -> anyhow::Result<i32> {
    if status.status.as_deref() == Some("Success") {
        return Ok(0);
    }
    let mut causes = status.details.and_then(|details| details.causes).into_iter().flatten();
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    code.and_then(|cause| cause.message?.parse().ok()).context(status.message.unwrap_or_default())
}
