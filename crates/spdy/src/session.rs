//! One connection: accepts the streams that the peer opens, and moves their bytes.

use std::collections::HashMap;
use std::future::ready;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream, SelectAll};
use futures::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream, WriteHalf};
use tokio::sync::mpsc;
use tokio_util::codec::{FramedRead, FramedWrite};
use tokio_util::io::ReaderStream;
use tokio_util::sync::CancellationToken;

use crate::{Decoder, Encoder, Frame, Headers, malformed};

/// What a stream holds in each direction before its writer must wait.
const BUFFER: usize = 64 << 10;

/// A forwarded connection takes two.
const MOST_STREAMS: usize = 4096;
const REFUSED_STREAM: u32 = 3;

/// While a full stream holds up reading, only a failed write shows that the peer has gone.
const PING_PERIOD: Duration = Duration::from_secs(5);

/// A server's pings are even, and a client's odd.
const OUR_PING: u32 = 2;

/// A stream that the peer opened.
#[derive(Debug)]
pub struct Stream {
    pub headers: Headers,
    /// Shutting this down or dropping it ends our direction, after all that was written.
    pub io: DuplexStream,
    /// Cancelled when the peer abandons the stream.
    pub reset: CancellationToken,
}

/// Runs `connection` until the peer hangs up, passing each new stream to `accepted`. Once that is
/// closed, new streams are refused.
pub async fn serve(
    connection: impl AsyncRead + AsyncWrite,
    accepted: mpsc::Sender<Stream>,
) -> io::Result<()> {
    let (input, output) = tokio::io::split(connection);
    let (answers, queued) = mpsc::channel(16);
    let receiver = Receiver { accepted, answers, streams: HashMap::new(), newest: 0 };
    tokio::select! {
        ended = receiver.run(input) => ended,
        ended = send(output, queued) => ended,
    }
}

/// The frames that one stream has yet to send.
type Outlet = BoxStream<'static, Frame>;

/// A frame to send at once, and the outlet that may only follow it.
type Answer = (Frame, Option<Outlet>);

async fn send(
    output: impl AsyncWrite + Unpin,
    mut answers: mpsc::Receiver<Answer>,
) -> io::Result<()> {
    let mut output = FramedWrite::new(output, Encoder::default());
    let mut outlets = SelectAll::new();
    loop {
        let frame = tokio::select! {
            Some((frame, outlet)) = answers.recv() => {
                outlets.extend(outlet);
                frame
            }
            Some(frame) = outlets.next() => frame,
            () = tokio::time::sleep(PING_PERIOD) => Frame::Ping { id: OUR_PING },
        };
        output.send(frame).await?;
    }
}

struct Receiver {
    accepted: mpsc::Sender<Stream>,
    answers: mpsc::Sender<Answer>,
    streams: HashMap<u32, Open>,
    newest: u32,
}

struct Open {
    /// `None` once the peer has sent its last byte.
    inlet: Option<WriteHalf<DuplexStream>>,
    /// Alive until we have sent ours.
    outlet: Weak<()>,
    reset: CancellationToken,
}

impl Receiver {
    async fn run(mut self, input: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut frames = FramedRead::with_capacity(input, Decoder::default(), BUFFER);
        while let Some(frame) = frames.try_next().await? {
            match frame {
                Frame::Open { stream, headers, last } => {
                    self.open(stream, headers).await?;
                    self.deliver(stream, &[], last).await;
                }
                Frame::Data { stream, bytes, last } => self.deliver(stream, &bytes, last).await,
                Frame::Reset { stream, .. } => {
                    self.deliver(stream, &[], true).await;
                    self.streams.remove(&stream).inspect(|open| open.reset.cancel());
                }
                Frame::Ping { id } if id % 2 == 1 => self.answer(frame, None).await,
                Frame::Ping { .. } | Frame::Accept { .. } => {}
            }
        }
        Ok(())
    }

    async fn answer(&mut self, frame: Frame, outlet: Option<Outlet>) {
        // The sending side ends only together with this one.
        _ = self.answers.send((frame, outlet)).await;
    }

    async fn open(&mut self, stream: u32, headers: Headers) -> io::Result<()> {
        if stream.is_multiple_of(2) || stream <= self.newest {
            return Err(malformed("a client's stream ids must be odd, and rise"));
        }
        self.newest = stream;
        self.streams.retain(|_, open| open.inlet.is_some() || open.outlet.strong_count() > 0);

        let ((io, ours), reset) = (tokio::io::duplex(BUFFER), CancellationToken::new());
        let offer = Stream { headers, io, reset: reset.clone() };
        if self.streams.len() >= MOST_STREAMS || self.accepted.send(offer).await.is_err() {
            self.answer(Frame::Reset { stream, status: REFUSED_STREAM }, None).await;
            return Ok(());
        }
        let ((written, inlet), alive) = (tokio::io::split(ours), Arc::new(()));
        let open =
            Open { inlet: Some(inlet), outlet: Arc::downgrade(&alive), reset: reset.clone() };
        self.streams.insert(stream, open);
        let outlet = ReaderStream::with_capacity(written, BUFFER / 2)
            .filter_map(move |bytes| ready(bytes.ok()))
            .map(move |bytes| Frame::Data { stream, bytes, last: false })
            .chain(stream::once(async move {
                drop(alive);
                Frame::Data { stream, bytes: Bytes::new(), last: true }
            }))
            .take_until(reset.cancelled_owned());
        self.answer(Frame::Accept { stream }, Some(outlet.boxed())).await;
        Ok(())
    }

    /// Waits for room. What nobody will read is dropped, since it may have crossed our own close.
    async fn deliver(&mut self, stream: u32, bytes: &[u8], last: bool) {
        let Some(open) = self.streams.get_mut(&stream) else { return };
        let Some(inlet) = &mut open.inlet else { return };
        _ = inlet.write_all(bytes).await;
        if last {
            _ = inlet.shutdown().await;
            open.inlet = None;
        }
    }
}
