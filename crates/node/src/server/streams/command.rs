//! Exec and attach: joins a client's streams to a new process, or to a container's own.

use std::future::pending;
use std::io;
use std::sync::Arc;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use berth_fault::chain;
use berth_runtime::log::{Entry, Selection, Stream};
use berth_runtime::{ContainerId, Pipe, Runtime};
use tokio::io::{AsyncWriteExt, DuplexStream};

use super::remote::{self, Outcome, Remote, Sink, Sizes, Wanted};
use super::{Parameters, values};
use crate::pod::Run;
use crate::server::Refusal;
use crate::server::feed::{self, Feed};
use crate::server::target::Target;
use crate::tenant::Tenant;

pub async fn exec(
    State(tenant): State<Arc<Tenant>>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    query: Parameters,
    request: Request,
) -> Result<Response, Refusal> {
    let (wanted, command) = (Wanted::of(&query)?, values(&query, "command").map(String::from));
    let command: Vec<String> = command.collect();
    if command.is_empty() {
        return Err((StatusCode::BAD_REQUEST, "you must specify a command".into()));
    }
    let target = Target::container(&tenant, &namespace, &pod, &container)?;
    if target.entry.desired.borrow().is_vm() {
        // The API server does not pass the words of a refusal on to a WebSocket client.
        return remote::serve(request, wanted, |_| async { Err(crate::vm::NO_EXEC.into()) });
    }
    let run = running(&target, &container)?;
    remote::serve(request, wanted, move |remote| async move {
        execute(&tenant.node.runtime, &run.id, command, wanted.terminal, remote).await
    })
}

pub async fn attach(
    State(tenant): State<Arc<Tenant>>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    query: Parameters,
    request: Request,
) -> Result<Response, Refusal> {
    let wanted = Wanted::of(&query)?;
    let target = Target::container(&tenant, &namespace, &pod, &container)?;
    let run = running(&target, &container)?;
    let spec = target.entry.desired.borrow().member(&container).map(|member| member.spec.clone());
    let spec = spec.unwrap_or_default();
    let input = match (spec.tty, spec.stdin_once) {
        (Some(true), _) => Input::Terminal,
        (_, Some(true)) => Input::Once,
        _ => Input::Shared,
    };
    let from_now = Selection { tail: Some(0), since: None };
    let reader = feed::open(target.folder.log(&container, run.number), from_now).await;
    let reader = reader.map_err(|error| {
        (StatusCode::INTERNAL_SERVER_ERROR, format!("cannot read the log: {error}"))
    })?;
    remote::serve(request, wanted, move |remote| async move {
        let runtime = &tenant.node.runtime;
        let feed = Feed::new(reader, Some(runtime.follow(&run.id)));
        // Taking an input that opens once is what closes it, so only a client that writes takes it.
        let pipe = match remote.input.is_some() || input == Input::Terminal {
            true => runtime.input(&run.id).await.map_err(|fault| chain(&fault))?,
            false => None,
        };
        join(feed, pipe, input, remote).await
    })
}

fn running(target: &Target, container: &str) -> Result<Run, Refusal> {
    let run = target.entry.observed.borrow().container(container).run.clone();
    let run = run.ok_or_else(|| target.waiting(container))?;
    if let Some(ended) = &run.ended {
        let (pod, code) = (&target.key.name, ended.code);
        let message =
            format!("container {container:?} in pod {pod:?} is not running: it exited with {code}");
        return Err((StatusCode::BAD_REQUEST, message));
    }
    Ok(run)
}

async fn execute(
    runtime: &Runtime,
    container: &ContainerId,
    command: Vec<String>,
    terminal: bool,
    remote: Remote,
) -> Outcome {
    let Remote { input, output, errors, sizes, gone } = remote;
    let mut process =
        runtime.exec(container, command, terminal).await.map_err(|fault| chain(&fault))?;
    let pipe = process.input.take();
    let resizing = resize(pipe.clone().filter(|_| terminal), sizes);
    let typing = async {
        type_in(input, pipe).await;
        pending().await
    };
    let ended = tokio::select! {
        code = process.finish(output, errors) => code,
        () = gone.cancelled() => Err(io::ErrorKind::BrokenPipe.into()),
        never = typing => never,
        never = resizing => never,
    };
    ended.inspect_err(|_| process.kill()).map_err(|error| error.to_string())
}

/// What a container reads from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    Terminal,
    /// A pipe that stays open for the next client.
    Shared,
    /// A pipe that ends with the first client's input.
    Once,
}

/// Runs until the container ends, or the client leaves. The container never goes with it.
async fn join(feed: Feed<'_>, pipe: Option<Pipe>, kind: Input, remote: Remote) -> Outcome {
    let Remote { input, output, errors, sizes, gone } = remote;
    let resizing = resize(pipe.clone().filter(|_| kind == Input::Terminal), sizes);
    let typing = async {
        // Where the container cannot be told that the input has ended, its end means "detach".
        let detaches = input.is_some() && pipe.is_some() && kind != Input::Once;
        type_in(input, pipe).await;
        if !detaches {
            pending().await
        }
    };
    tokio::select! {
        shown = show(feed, output, errors) => shown.map_err(|error| error.to_string())?,
        () = gone.cancelled() => {}
        () = typing => {}
        never = resizing => never,
    }
    Ok(0)
}

async fn show(mut feed: Feed<'_>, mut output: Sink, mut errors: Sink) -> io::Result<()> {
    loop {
        let (mut said, mut complained) = (Vec::new(), Vec::new());
        let sort = |entry: Entry<'_>| match entry.stream {
            Stream::Stdout => said.extend(entry.text),
            Stream::Stderr => complained.extend(entry.text),
        };
        if !feed.next(sort).await? {
            return Ok(());
        }
        output.write_all(&said).await?;
        errors.write_all(&complained).await?;
    }
}

/// Drops both at the end of either, which gives the reader of a pipe its end-of-file.
async fn type_in(input: Option<DuplexStream>, pipe: Option<Pipe>) {
    if let (Some(input), Some(mut pipe)) = (input, pipe) {
        let mut input = tokio::io::BufReader::with_capacity(32 << 10, input);
        _ = tokio::io::copy_buf(&mut input, &mut pipe).await;
    }
}

/// Never returns.
async fn resize<T>(terminal: Option<Pipe>, mut sizes: Sizes) -> T {
    while let (Some(terminal), Some(size)) = (&terminal, sizes.next().await) {
        terminal.resize(size.width, size.height);
    }
    // A stream that is held and not read would fill, and then hold up the whole connection.
    drop(sizes);
    pending().await
}
