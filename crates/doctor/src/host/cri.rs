//! As much of gRPC and protobuf as it takes to ask a runtime a few questions.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use hyper::{HeaderMap, Request};
use tokio::net::UnixStream;

const PATIENCE: Duration = Duration::from_secs(5);
/// The kubelet's own limit.
const LARGEST_ANSWER: usize = 16 << 20;
const UNIMPLEMENTED: &str = "12";

pub struct Client(SendRequest<Bytes>);

pub enum Failure {
    UnknownService,
    /// The runtime's own error.
    Refused(String),
    Broken(io::Error),
}

impl Client {
    pub async fn connect(socket: &Path) -> io::Result<Self> {
        let stream = tokio::time::timeout(PATIENCE, UnixStream::connect(socket)).await??;
        let (sender, connection) = h2::client::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// `method` is as in `runtime.v1.RuntimeService/Version`.
    pub async fn call(&self, method: &str, request: &[u8]) -> Result<Vec<u8>, Failure> {
        let exchange = tokio::time::timeout(PATIENCE, self.exchange(method, request)).await;
        let exchange = exchange.map_err(|_| {
            io::Error::new(
                io::ErrorKind::TimedOut,
                format!("no answer in {} s", PATIENCE.as_secs()),
            )
        });
        let (headers, mut body) =
            exchange.and_then(|it| it.map_err(io::Error::other)).map_err(Failure::Broken)?;
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        match header("grpc-status") {
            Some("0") => Ok(body.split_off(body.len().min(5))),
            Some(UNIMPLEMENTED) => Err(Failure::UnknownService),
            Some(_) => Err(Failure::Refused(header("grpc-message").unwrap_or_default().into())),
            None => Err(Failure::Broken(io::Error::other("the answer is not gRPC"))),
        }
    }

    async fn exchange(
        &self,
        method: &str,
        request: &[u8],
    ) -> Result<(HeaderMap, Vec<u8>), h2::Error> {
        let head = Request::post(format!("http://localhost/{method}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        let head = head.body(()).expect("the methods are plain names");
        let (answer, mut stream) = self.0.clone().ready().await?.send_request(head, false)?;
        let length = u8::try_from(request.len()).expect("no request has more than a flag");
        // A server that knows no such method may have hung up, and its answer then says so.
        _ = stream.send_data([&[0, 0, 0, 0, length], request].concat().into(), true);
        let (head, mut stream) = answer.await?.into_parts();
        let (mut headers, mut body) = (head.headers, Vec::new());
        if !headers.contains_key("grpc-status") {
            while let Some(piece) = stream.data().await.transpose()? {
                body.extend_from_slice(&piece);
                stream.flow_control().release_capacity(piece.len())?;
                if body.len() > LARGEST_ANSWER {
                    return Err(h2::Reason::ENHANCE_YOUR_CALM.into());
                }
            }
            headers.extend(stream.trailers().await?.unwrap_or_default());
        }
        Ok((headers, body))
    }
}

/// Each value of a message's field `number` that is a string or a message.
pub fn field(mut message: &[u8], number: u64) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        loop {
            let key = varint(&mut message)?;
            let length = match key & 7 {
                0 => varint(&mut message).map(|_| 0)?,
                1 => 8,
                2 => varint(&mut message)?.try_into().ok()?,
                5 => 4,
                _ => return None,
            };
            let value = message.split_off(..length)?;
            if key == number << 3 | 2 {
                return Some(value);
            }
        }
    })
}

pub fn text(message: &[u8], number: u64) -> String {
    String::from_utf8_lossy(field(message, number).next().unwrap_or_default()).into()
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let end = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    let digits = bytes.split_off(..=end)?.iter().rev();
    Some(digits.fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skips_other_fields_and_stops_at_damage() {
        let message = b"\x0a\x01a\x18\x96\x01\x25\0\0\0\0\x12\x01b\x0a\x02cd\x0a\xff\x7fcut";
        assert_eq!(field(message, 1).collect::<Vec<_>>(), [&b"a"[..], b"cd"]);
        assert_eq!((text(message, 2), text(message, 3)), ("b".into(), String::new()));
    }
}
