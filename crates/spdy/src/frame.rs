//! Frames, to and from bytes. There is no I/O here.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec;

use crate::headers::{Deflater, Headers, Inflater};
use crate::malformed;

/// The frames that mean something to Kubernetes. The decoder checks the others, and drops them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    /// `SYN_STREAM`.
    Open {
        stream: u32,
        headers: Headers,
        last: bool,
    },
    /// `SYN_REPLY`.
    Accept {
        stream: u32,
    },
    /// Any part of a data frame. `last` is the `FIN` flag: the sender has no more for this stream.
    Data {
        stream: u32,
        bytes: Bytes,
        last: bool,
    },
    /// `RST_STREAM`.
    Reset {
        stream: u32,
        status: u32,
    },
    Ping {
        id: u32,
    },
}

const HEAD: usize = 8;
const CONTROL: u32 = 1 << 31;
const VERSION: u32 = 3;
const FIN: u8 = 1;

const SYN_STREAM: u32 = 1;
const SYN_REPLY: u32 = 2;
const RST_STREAM: u32 = 3;
const PING: u32 = 6;
const HEADERS: u32 = 8;

/// A control frame is held whole, so it may not be the 16 MiB that its length could say.
const LARGEST_CONTROL: usize = 16 << 10;

/// Gives a data frame out in parts as it arrives, so that it never holds one whole.
#[derive(Default)]
pub struct Decoder {
    headers: Inflater,
    unfinished: Option<Unfinished>,
}

/// A data frame whose head has been read.
struct Unfinished {
    stream: u32,
    missing: usize,
    last: bool,
}

impl codec::Decoder for Decoder {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        loop {
            if let Some(Unfinished { stream, missing, last }) = &mut self.unfinished {
                if *missing > 0 && input.is_empty() {
                    return Ok(None);
                }
                let bytes = input.split_to(input.len().min(*missing)).freeze();
                *missing -= bytes.len();
                let part = Frame::Data { stream: *stream, bytes, last: *last && *missing == 0 };
                self.unfinished.take_if(|frame| frame.missing == 0);
                return Ok(Some(part));
            }
            let Some(mut head) = input.get(..HEAD) else { return Ok(None) };
            let (word, last) = (head.get_u32(), head.get_u8() & FIN != 0);
            let length = u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize;
            if word & CONTROL == 0 {
                input.advance(HEAD);
                self.unfinished = Some(Unfinished { stream: word, missing: length, last });
            } else if (word & !CONTROL) >> 16 != VERSION {
                return Err(malformed("the version is not 3"));
            } else if length > LARGEST_CONTROL {
                return Err(malformed("a control frame is too large"));
            } else if input.len() < HEAD + length {
                return Ok(None);
            } else {
                let frame = input.split_to(HEAD + length);
                if let Some(frame) = self.control(word & 0xffff, last, &frame[HEAD..])? {
                    return Ok(Some(frame));
                }
            }
        }
    }
}

impl Decoder {
    fn control(&mut self, kind: u32, last: bool, mut body: &[u8]) -> io::Result<Option<Frame>> {
        let short = || malformed("a control frame is too short");
        if ![SYN_STREAM, SYN_REPLY, RST_STREAM, PING, HEADERS].contains(&kind) {
            return Ok(None);
        }
        let id = body.try_get_u32().map_err(|_| short())?;
        let stream = id & !CONTROL;
        Ok(match kind {
            SYN_STREAM => {
                // After an associated stream, a priority and a slot, which nothing uses.
                let headers = self.headers.read(body.get(6..).ok_or_else(short)?)?;
                Some(Frame::Open { stream, headers, last })
            }
            SYN_REPLY => self.headers.read(body).map(|_| Some(Frame::Accept { stream }))?,
            // Unwanted, but the next block may refer back to this one.
            HEADERS => {
                self.headers.read(body)?;
                last.then(|| Frame::Data { stream, bytes: Bytes::new(), last })
            }
            RST_STREAM => {
                Some(Frame::Reset { stream, status: body.try_get_u32().map_err(|_| short())? })
            }
            _ => Some(Frame::Ping { id }),
        })
    }
}

#[derive(Default)]
pub struct Encoder {
    headers: Deflater,
}

impl codec::Encoder<Frame> for Encoder {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, output: &mut BytesMut) -> io::Result<()> {
        let control = |kind| CONTROL | VERSION << 16 | kind;
        let mut put = |word: u32, last: bool, parts: &[&[u8]]| {
            let length = parts.iter().map(|part| part.len() as u64).sum::<u64>();
            if length >= 1 << 24 {
                return Err(malformed("a frame is too large"));
            }
            output.put_u32(word);
            output.put_u8(if last { FIN } else { 0 });
            output.put_uint(length, 3);
            parts.iter().for_each(|part| output.put_slice(part));
            Ok(())
        };
        match frame {
            Frame::Open { stream, headers, last } => {
                let block = self.headers.write(&headers)?;
                put(control(SYN_STREAM), last, &[&stream.to_be_bytes(), &[0; 6], &block])
            }
            Frame::Accept { stream } => {
                let block = self.headers.write(&Headers::default())?;
                put(control(SYN_REPLY), false, &[&stream.to_be_bytes(), &block])
            }
            Frame::Data { stream, bytes, last } => put(stream, last, &[&bytes]),
            Frame::Reset { stream, status } => {
                put(control(RST_STREAM), false, &[&stream.to_be_bytes(), &status.to_be_bytes()])
            }
            Frame::Ping { id } => put(control(PING), false, &[&id.to_be_bytes()]),
        }
    }
}
