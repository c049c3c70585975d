//! HTTP/2 from clients, who choose it in the TLS handshake. Backends always get HTTP/1.1.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::server::{Builder, SendResponse};
use h2::{RecvStream, SendStream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::{Method, Request, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{sleep, timeout};

use super::{Body, Peer, Proxy};

const IDLE: Duration = Duration::from_secs(30);

pub async fn serve(proxy: Arc<Proxy>, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer) {
    let handshake = Builder::new()
        .max_concurrent_streams(128)
        .max_header_list_size(256 << 10)
        .initial_window_size(256 << 10)
        // Room for several uploads, so that a slow backend does not hold up the others.
        .initial_connection_window_size(2 << 20)
        .handshake(stream);
    let Ok(Ok(mut connection)) = timeout(IDLE, handshake).await else { return };
    let mut is_closing = false;
    loop {
        tokio::select! {
            accepted = connection.accept() => {
                let Some(Ok((request, reply))) = accepted else { return };
                tokio::spawn(exchange(proxy.clone(), request, reply, peer));
                continue;
            }
            () = proxy.stopping(), if !is_closing => {}
            () = sleep(IDLE) => match (connection.has_streams(), is_closing) {
                (true, _) => continue,
                (false, true) => return,
                (false, false) => {}
            },
        }
        connection.graceful_shutdown();
        is_closing = true;
    }
}

/// A stream that is dropped before its end is reset, which is how the client learns of a failure.
async fn exchange(
    proxy: Arc<Proxy>,
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
    peer: Peer,
) -> Option<()> {
    let is_head = request.method() == Method::HEAD;
    let (head, mut body) = tokio::select! {
        response = proxy.answer(request.map(received), peer) => response.into_parts(),
        _ = poll_fn(|context| reply.poll_reset(context)) => return None,
    };
    let is_empty = is_head || body.is_end_stream();
    let mut stream = reply.send_response(Response::from_parts(head, ()), is_empty).ok()?;
    if is_empty {
        return Some(());
    }
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            _ = poll_fn(|context| stream.poll_reset(context)) => return None,
        };
        let Some(frame) = frame else { return stream.send_data(Bytes::new(), true).ok() };
        match frame.ok()?.into_data() {
            Ok(data) => send(&mut stream, data).await?,
            Err(frame) => return stream.send_trailers(frame.into_trailers().ok()?).ok(),
        }
    }
}

/// Goes at the client's pace. h2 itself would buffer without limit.
async fn send(stream: &mut SendStream<Bytes>, mut data: Bytes) -> Option<()> {
    while !data.is_empty() {
        stream.reserve_capacity(data.len());
        while stream.capacity() == 0 {
            poll_fn(|context| stream.poll_capacity(context)).await?.ok()?;
        }
        let part = data.split_to(data.len().min(stream.capacity()));
        stream.send_data(part, false).ok()?;
    }
    Some(())
}

fn received(mut stream: RecvStream) -> Body {
    if stream.is_end_stream() {
        return Body::default();
    }
    let frames = futures::stream::poll_fn(move |context| {
        let data = stream.poll_data(context).map_err(io::Error::other);
        data.map_ok(|data| {
            _ = stream.flow_control().release_capacity(data.len());
            Frame::data(data)
        })
    });
    StreamBody::new(frames).boxed_unsync()
}
