//! Kubernetes' channels over a WebSocket: each message begins with the number of its stream.

use std::collections::HashMap;
use std::future::{pending, ready};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::stream::{self, BoxStream, SelectAll};
use futures::{SinkExt, StreamExt};
use tokio::io::{AsyncWriteExt, DuplexStream, WriteHalf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_util::io::ReaderStream;

use super::upgrade::Connection;

/// What a channel holds in each direction before its writer must wait.
const BUFFER: usize = 64 << 10;

/// A message is held whole. The kubelet has the same limit.
const LARGEST_MESSAGE: usize = 32 << 20;

/// While a full channel holds up reading, only a failed write shows that the client has gone.
const PING_PERIOD: Duration = Duration::from_secs(5);

/// In version 5, a message on this channel names another, on which the client will send no more.
const CLOSE: u8 = 255;

type Outlet = BoxStream<'static, (u8, Bytes)>;

pub struct Channels {
    base64: bool,
    inlets: HashMap<u8, WriteHalf<DuplexStream>>,
    greetings: Vec<(u8, Bytes)>,
    outlets: SelectAll<Outlet>,
    farewell: Option<Outlet>,
}

impl Channels {
    pub fn new(protocol: &str) -> Self {
        let (inlets, greetings, outlets) = Default::default();
        Self { base64: protocol.contains("base64"), inlets, greetings, outlets, farewell: None }
    }

    /// Sends `bytes` as a message of its own, before any channel's output.
    pub fn greet(&mut self, channel: u8, bytes: &[u8]) {
        self.greetings.push((channel, Bytes::copy_from_slice(bytes)));
    }

    pub fn open(&mut self, channel: u8) -> DuplexStream {
        let (theirs, outlet) = self.pipe(channel);
        self.outlets.push(outlet);
        theirs
    }

    /// A channel whose output waits until all the others have ended, since clients stop at it.
    pub fn open_last(&mut self, channel: u8) -> DuplexStream {
        let (theirs, outlet) = self.pipe(channel);
        self.farewell = Some(outlet);
        theirs
    }

    fn pipe(&mut self, channel: u8) -> (DuplexStream, Outlet) {
        let (theirs, ours) = tokio::io::duplex(BUFFER);
        let (written, inlet) = tokio::io::split(ours);
        self.inlets.insert(channel, inlet);
        let outlet = ReaderStream::with_capacity(written, BUFFER / 2)
            .filter_map(move |bytes| ready(Some(channel).zip(bytes.ok())));
        (theirs, outlet.boxed())
    }

    /// Runs until the client hangs up, which it is asked to do once every channel has been dropped.
    pub async fn serve(self, connection: Connection) -> Result<(), Error> {
        let Self { base64, mut inlets, greetings, outlets, farewell } = self;
        let limit = Some(LARGEST_MESSAGE);
        let config = WebSocketConfig::default().max_message_size(limit).max_frame_size(limit);
        let socket = WebSocketStream::from_raw_socket(connection, Role::Server, Some(config));
        let (mut output, mut input) = socket.await.split();

        let send = async {
            let mut messages = (stream::iter(greetings).chain(outlets))
                .chain(stream::select_all(farewell))
                .map(|(channel, bytes)| encode(base64, channel, &bytes));
            let ping = || Some(Message::Ping(Bytes::new()));
            while let Some(message) =
                tokio::time::timeout(PING_PERIOD, messages.next()).await.unwrap_or_else(|_| ping())
            {
                output.send(message).await?;
            }
            let goodbye = CloseFrame { code: CloseCode::Normal, reason: "".into() };
            output.send(Message::Close(Some(goodbye))).await?;
            // Hanging up first could reset the connection, and lose what the client has yet to read.
            pending().await
        };
        let receive = async {
            while let Some(message) = input.next().await.transpose()? {
                match decode(base64, message) {
                    Some((CLOSE, bytes)) => {
                        if let Some(mut inlet) = bytes.first().and_then(|each| inlets.remove(each))
                        {
                            _ = inlet.shutdown().await;
                        }
                    }
                    Some((channel, bytes)) => {
                        if let Some(inlet) = inlets.get_mut(&channel) {
                            _ = inlet.write_all(&bytes).await;
                        }
                    }
                    None => {}
                }
            }
            Ok(())
        };
        tokio::select! {
            ended = send => ended,
            ended = receive => ended,
        }
    }
}

fn encode(base64: bool, channel: u8, bytes: &[u8]) -> Message {
    if base64 {
        let digit = char::from(b'0'.wrapping_add(channel));
        return Message::text(format!("{digit}{}", BASE64_STANDARD.encode(bytes)));
    }
    Message::binary([&[channel], bytes].concat())
}

fn decode(base64: bool, message: Message) -> Option<(u8, Bytes)> {
    let bytes = (message.is_binary() || message.is_text()).then(|| message.into_data())?;
    let (&channel, rest) = bytes.split_first()?;
    match base64 {
        true => Some((channel.checked_sub(b'0')?, BASE64_STANDARD.decode(rest).ok()?.into())),
        false => Some((channel, bytes.slice(1..))),
    }
}
