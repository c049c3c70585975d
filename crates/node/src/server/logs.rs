//! Serves a container's log, with the options of `kubectl logs`.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use berth_runtime::log::{Entry, Reader, Selection};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::Refusal;
use super::feed::{self, Feed};
use super::target::Target;
use crate::node::Node;
use crate::pod::{self, Run};
use crate::tenant::Tenant;

/// The query of a request for logs, as the API server writes it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LogOptions {
    pub follow: bool,
    pub previous: bool,
    pub timestamps: bool,
    pub tail_lines: Option<usize>,
    pub limit_bytes: Option<usize>,
    pub since_seconds: Option<i64>,
    pub since_time: Option<Timestamp>,
    /// A run by its restart count, for a follower that must see every one.
    pub run: Option<u32>,
}

pub async fn serve(
    State(tenant): State<Arc<Tenant>>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(options): Query<LogOptions>,
) -> Result<Body, Refusal> {
    let node = tenant.node.clone();
    let target = Target::container(&tenant, &namespace, &pod, &container)?;
    let run = choose_run(&target, &container, &options).ok_or_else(|| match options.previous {
        true => (
            StatusCode::BAD_REQUEST,
            format!("previous terminated container {container:?} in pod {pod:?} not found"),
        ),
        false => target.waiting(&container),
    })?;

    // A span that reaches back before all time leaves nothing out.
    let ago = options
        .since_seconds
        .and_then(|seconds| Timestamp::now().checked_sub(SignedDuration::from_secs(seconds)).ok());
    let selection = Selection { tail: options.tail_lines, since: options.since_time.or(ago) };
    let reader = match feed::open(target.folder.log(&container, run.number), selection).await {
        Ok(reader) => reader,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Body::empty()),
        Err(error) => {
            return Err((
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("cannot read the log: {error}"),
            ));
        }
    };
    let (sink, body) = tokio::io::duplex(64 << 10);
    // The copy ends with the body, even while the container is silent.
    let copy = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
        copy(&node, &run, reader, &options, sink).await
    }));
    Ok(Body::from_stream(futures::StreamExt::inspect(
        tokio_util::io::ReaderStream::new(body),
        move |_| _ = &copy,
    )))
}

/// While a container waits to restart, the run that has just ended is also its previous one.
fn choose_run(target: &Target, name: &str, options: &LogOptions) -> Option<Run> {
    let (desired, observed) = (target.entry.desired.borrow(), target.entry.observed.borrow());
    let container = observed.container(name);
    let restarts =
        observed.ending.is_none() && pod::wants_to_run(&desired, desired.member(name)?, container);
    let mut runs = container.run.iter().chain(&container.previous);
    let run = match options.run {
        Some(number) => runs.find(|run| run.number == number),
        None if options.previous && !restarts => container.previous.as_ref(),
        None => runs.next(),
    };
    run.cloned()
}

async fn copy(
    node: &Node,
    run: &Run,
    reader: Reader,
    options: &LogOptions,
    mut sink: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let follower = (options.follow && run.ended.is_none()).then(|| node.runtime.follow(&run.id));
    let mut feed = Feed::new(reader, follower);
    let (mut room, mut at_line_start) = (options.limit_bytes.unwrap_or(usize::MAX), true);
    while room > 0 {
        let mut text = Vec::new();
        let gather = |entry: Entry<'_>| {
            if options.timestamps && at_line_start {
                text.extend(entry.time.bytes().chain(*b" "));
            }
            text.extend(entry.text);
            at_line_start = entry.ends_line();
        };
        if !feed.next(gather).await? {
            break;
        }
        text.truncate(room);
        room -= text.len();
        sink.write_all(&text).await?;
    }
    Ok(())
}
