//! A tiny HTTP server, for the parts around a registry: token services and bad connections.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

pub struct Request {
    /// Such as `GET /v2/`.
    pub line: String,
    /// By lowercase name.
    pub headers: HashMap<String, String>,
    pub body: String,
    pub socket: TcpStream,
}

/// Serves on loopback until the test ends, one request for each connection, and returns its host.
pub fn serve(handle: impl Fn(Request) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    let handle = Arc::new(handle);
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || Request::read(socket).map(&*handle));
        }
    });
    host
}

impl Request {
    fn read(socket: TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(socket.try_clone().ok()?);
        if !reader.fill_buf().ok()?.first()?.is_ascii_uppercase() {
            // A TLS handshake, answered as web servers answer it.
            _ = (&socket).write_all(b"HTTP/1.0 400 Bad Request\r\n\r\n");
            return None;
        }
        let mut lines =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let line = lines.next()?.rsplit_once(' ')?.0.to_owned();
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
        };
        let headers: HashMap<String, String> = lines.filter_map(header).collect();
        let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
        let body = std::io::read_to_string(reader.take(length)).ok()?;
        Some(Self { line, headers, body, socket })
    }

    /// `status` may go on with more header lines.
    pub fn respond(self, status: &str, body: &str) {
        let length = body.len();
        let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}");
        self.send(format!("{head}\r\n\r\n{body}").as_bytes());
    }

    /// The whole response of `host` to this request.
    pub fn ask(&self, host: &str) -> Vec<u8> {
        let mut upstream = TcpStream::connect(host).unwrap();
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        write!(upstream, "{} HTTP/1.1\r\n{headers}Connection: close\r\n\r\n", self.line).unwrap();
        let mut response = Vec::new();
        upstream.read_to_end(&mut response).unwrap();
        response
    }

    pub fn send(&self, bytes: &[u8]) {
        _ = (&self.socket).write_all(bytes);
    }

    /// Says nothing more until the client hangs up.
    pub fn stall(mut self) {
        _ = self.socket.read(&mut [0]);
    }
}
