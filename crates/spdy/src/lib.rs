//! The server's side of SPDY/3.1, which carries exec, attach and port-forward from the API server.
//!
//! Kubernetes uses SPDY only to run several byte streams over one connection. Its peers neither send
//! nor honour window updates, so the one back-pressure is the connection's own: while a stream's
//! buffer is full, nothing more is read. Whatever a peer sends, memory stays bounded.

mod frame;
mod headers;
mod session;

pub use frame::{Decoder, Encoder, Frame};
pub use headers::Headers;
pub use session::{Stream, serve};

fn malformed(what: &str) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, format!("SPDY: {what}"))
}
