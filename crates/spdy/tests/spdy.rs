//! The framing under any input, and a session under a peer that misbehaves. That real peers
//! understand both is shown end to end.

use std::io;

use berth_spdy::{Decoder, Encoder, Frame, Headers, Stream};
use bytes::{Bytes, BytesMut};
use futures::{FutureExt, SinkExt, StreamExt};
use proptest::prelude::*;
use proptest::sample::Index;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::codec::{Decoder as _, Encoder as _, FramedRead, FramedWrite};

fn encode(frames: &[Frame]) -> Vec<u8> {
    let (mut encoder, mut bytes) = (Encoder::default(), BytesMut::new());
    frames.iter().for_each(|frame| encoder.encode(frame.clone(), &mut bytes).unwrap());
    bytes.into()
}

/// Gives the decoder `chunk` bytes at a time, and checks that it keeps little of them.
fn decode(bytes: &[u8], chunk: usize) -> io::Result<Vec<Frame>> {
    let (mut decoder, mut buffer, mut frames) = (Decoder::default(), BytesMut::new(), Vec::new());
    for chunk in bytes.chunks(chunk) {
        buffer.extend_from_slice(chunk);
        while let Some(frame) = decoder.decode(&mut buffer)? {
            frames.push(frame);
        }
        assert!(buffer.len() < 17 << 10);
    }
    Ok(frames)
}

/// With a frame for each byte of data, so that where a frame was cut makes no difference.
fn bytewise(frames: Vec<Frame>) -> Vec<Frame> {
    let split = |frame| match frame {
        Frame::Data { stream, bytes, last } => (bytes.iter().map(|&byte| data(stream, &[byte])))
            .chain(last.then(|| end(stream)))
            .collect(),
        other => vec![other],
    };
    frames.into_iter().flat_map(split).collect()
}

fn open(stream: u32) -> Frame {
    Frame::Open { stream, headers: Headers::default(), last: false }
}

fn data(stream: u32, bytes: &[u8]) -> Frame {
    Frame::Data { stream, bytes: Bytes::copy_from_slice(bytes), last: false }
}

fn end(stream: u32) -> Frame {
    Frame::Data { stream, bytes: Bytes::new(), last: true }
}

fn frames() -> impl Strategy<Value = Vec<Frame>> {
    let stream = || 0..1_u32 << 31;
    let headers = prop::collection::vec(("[a-z]{0,12}", ".{0,20}"), 0..4).prop_map(Headers);
    let frame = prop_oneof![
        (stream(), headers, any::<bool>()).prop_map(|(stream, headers, last)| Frame::Open {
            stream,
            headers,
            last
        }),
        stream().prop_map(|stream| Frame::Accept { stream }),
        (stream(), any::<Vec<u8>>(), any::<bool>()).prop_map(|(stream, bytes, last)| {
            Frame::Data { stream, bytes: bytes.into(), last }
        }),
        (stream(), any::<u32>()).prop_map(|(stream, status)| Frame::Reset { stream, status }),
        any::<u32>().prop_map(|id| Frame::Ping { id }),
    ];
    prop::collection::vec(frame, 1..12)
}

proptest! {
    #[test]
    fn frames_survive_however_they_arrive(frames in frames(), chunk in 1..200_usize) {
        prop_assert_eq!(bytewise(decode(&encode(&frames), chunk)?), bytewise(frames));
    }

    #[test]
    fn damage_means_the_same_however_it_arrives(
        frames in frames(),
        damage in prop::collection::vec(any::<(Index, u8)>(), 1..4),
        chunk in 1..200_usize,
    ) {
        let mut bytes = encode(&frames);
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        let read = |chunk| decode(&bytes, chunk).map(bytewise).ok();
        prop_assert_eq!(read(chunk), read(usize::MAX));
    }
}

#[test]
fn no_frame_makes_the_decoder_hold_much() {
    let bomb = Headers(vec![("a".into(), "a".repeat(1 << 20))]);
    let bomb = encode(&[Frame::Open { stream: 1, headers: bomb, last: false }]);
    for bytes in [&bomb[..], b"\x80\x03\0\x04\0\xff\xff\xff"] {
        assert!(decode(bytes, 4096).unwrap_err().to_string().contains("too large"));
    }
    assert!(decode(&encode(&[data(1, &vec![0; 1 << 20])]), 4096).unwrap().len() > 1);
}

struct Peer {
    output: FramedWrite<WriteHalf<DuplexStream>, Encoder>,
    input: FramedRead<ReadHalf<DuplexStream>, Decoder>,
    accepted: mpsc::Receiver<Stream>,
    session: JoinHandle<io::Result<()>>,
}

impl Peer {
    fn new() -> Self {
        let ((ours, theirs), (offers, accepted)) = (tokio::io::duplex(4096), mpsc::channel(1));
        let (input, output) = tokio::io::split(ours);
        Self {
            output: FramedWrite::new(output, Encoder::default()),
            input: FramedRead::new(input, Decoder::default()),
            accepted,
            session: tokio::spawn(berth_spdy::serve(theirs, offers)),
        }
    }

    async fn send(&mut self, frame: Frame) {
        self.output.send(frame).await.unwrap();
    }

    /// Passes over the session's own pings.
    async fn receive(&mut self) -> Frame {
        loop {
            match self.input.next().await.unwrap().unwrap() {
                Frame::Ping { id } if id % 2 == 0 => {}
                frame => return frame,
            }
        }
    }

    async fn open(&mut self, stream: u32) -> Stream {
        self.send(open(stream)).await;
        assert_eq!(self.receive().await, Frame::Accept { stream });
        self.accepted.recv().await.unwrap()
    }
}

#[tokio::test]
async fn each_direction_ends_by_itself() {
    let mut peer = Peer::new();
    let mut stream = peer.open(1).await;
    for frame in [data(1, b"question"), end(1), data(1, b"late"), data(9, b"stray")] {
        peer.send(frame).await;
    }
    let mut question = String::new();
    stream.io.read_to_string(&mut question).await.unwrap();
    assert_eq!(question, "question");

    stream.io.write_all(b"answer").await.unwrap();
    drop(stream);
    assert_eq!([peer.receive().await, peer.receive().await], [data(1, b"answer"), end(1)]);
    peer.send(Frame::Ping { id: 7 }).await;
    assert_eq!(peer.receive().await, Frame::Ping { id: 7 });
}

#[tokio::test]
async fn a_stream_that_is_not_read_holds_up_the_peer() {
    let mut peer = Peer::new();
    let mut stream = peer.open(1).await;
    let mut flood = Box::pin(peer.send(data(1, &vec![0; 1 << 20])));
    for _ in 0..1000 {
        assert!((&mut flood).now_or_never().is_none());
        tokio::task::yield_now().await;
    }
    let mut all = vec![1; 1 << 20];
    tokio::join!(flood, stream.io.read_exact(&mut all)).1.unwrap();
}

#[tokio::test]
async fn streams_are_limited_and_a_reset_makes_room() {
    let (mut peer, mut streams) = (Peer::new(), Vec::new());
    for index in 0..4096 {
        streams.push(peer.open(2 * index + 1).await);
    }
    peer.send(open(9001)).await;
    assert_eq!(peer.receive().await, Frame::Reset { stream: 9001, status: 3 });

    peer.send(Frame::Reset { stream: 1, status: 5 }).await;
    streams[0].reset.cancelled().await;
    peer.open(9003).await;
}

#[tokio::test]
async fn a_reused_id_ends_the_session_and_its_streams() {
    let mut peer = Peer::new();
    let mut stream = peer.open(3).await;
    peer.send(open(3)).await;
    assert_eq!(peer.session.await.unwrap().unwrap_err().kind(), io::ErrorKind::InvalidData);
    assert_eq!(stream.io.read(&mut [0]).await.unwrap(), 0);
}
