//! The WebSocket protocols that the API server passes straight to the node, as client libraries and
//! dashboards speak them.

use std::net::TcpStream;

use berth_rig::PATIENCE;
use serde_json::Value;
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message, WebSocket};

use super::{Client, Listener, forward};
use crate::kube::Kube;

pub fn check(kube: &Kube) {
    let proxy = Listener::start(&mut kube.kubectl(&["proxy", "--port=0", "--reject-paths=^$"]));
    let open = |path: &str, protocol: &str| {
        let url = format!("ws://{}/api/v1/namespaces/default/pods/box/{path}", proxy.address);
        let request = ClientRequestBuilder::new(url.parse().unwrap()).with_sub_protocol(protocol);
        let socket = TcpStream::connect(proxy.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        tungstenite::client(request, socket).unwrap().0
    };
    let shell = "exec?stdin=true&stdout=true&stderr=true&command=sh";

    let mut socket = open(shell, "v4.channel.k8s.io");
    socket.send(Message::binary(&b"\0seq 100000; echo no >&2; exit 3\n"[..])).unwrap();
    let messages = until_closed(socket);
    let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
    assert!(channel(&messages, 1) == numbers.as_bytes(), "the output differs");
    assert_eq!((&messages[0][..], &channel(&messages, 2)[..]), (&[1][..], &b"no\n"[..]));
    let status: Value = serde_json::from_slice(&messages.last().unwrap()[1..]).unwrap();
    assert_eq!(status["reason"], "NonZeroExitCode");
    assert_eq!(status["details"]["causes"][0]["message"], "3");

    // "echo hi; exit\n" on channel 0, and "hi\n" on channel 1. Success has no status here.
    let mut socket = open(shell, "base64.channel.k8s.io");
    socket.send(Message::text("0ZWNobyBoaTsgZXhpdAo=")).unwrap();
    assert_eq!(until_closed(socket), [&b"1"[..], b"1aGkK"]);

    forward::await_servers(Client { kube, websockets: true }, "box", 7000);
    let mut socket = open("portforward?ports=7001,9", "v4.channel.k8s.io");
    socket.send(Message::binary(&b"\0GET / HTTP/1.0\r\n\r\n"[..])).unwrap();
    let mut messages = Vec::new();
    while !channel(&messages, 0).ends_with(b"box\n") || channel(&messages, 3).len() <= 2 {
        messages.push(next(&mut socket).expect("the node hung up"));
    }
    let [low, high] = 7001_u16.to_le_bytes();
    assert_eq!(messages[..4], [[0, low, high], [1, low, high], [2, 9, 0], [3, 9, 0]]);
    assert!(String::from_utf8_lossy(&channel(&messages, 3)).contains("refused"));
}

fn next(socket: &mut WebSocket<TcpStream>) -> Option<Vec<u8>> {
    loop {
        match socket.read().unwrap() {
            Message::Close(_) => return None,
            Message::Ping(_) => {}
            message => return Some(message.into_data().into()),
        }
    }
}

fn until_closed(mut socket: WebSocket<TcpStream>) -> Vec<Vec<u8>> {
    std::iter::from_fn(|| next(&mut socket)).collect()
}

fn channel(messages: &[Vec<u8>], number: u8) -> Vec<u8> {
    messages
        .iter()
        .filter_map(|message| message.strip_prefix(&[number]))
        .flatten()
        .copied()
        .collect()
}
