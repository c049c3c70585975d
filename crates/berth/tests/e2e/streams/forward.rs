//! `kubectl port-forward`.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::Stdio;

use berth_rig::{PATIENCE, eventually, run};
use serde_json::json;

use super::{Client, Listener, noise, start};
use crate::host::pod;

/// A script that echoes on `port` and answers HTTP on the next, which listens only on loopback.
pub fn servers(port: u16) -> String {
    format!(
        "hostname > /tmp/index.html; httpd -h /tmp -p 127.0.0.1:{}; nc -ll -p {port} -e cat",
        port + 1
    )
}

/// Waits until both of [`servers`] listen.
pub fn await_servers(client: Client, pod: &str, port: u16) {
    let listening = format!("until netstat -ltn | grep -q :{port}; do sleep 0.1; done");
    run(&mut client.shell(&format!("exec {pod}"), &listening));
}

pub fn check(client: Client) {
    let name = client.own("server");
    start(client.kube, pod(&name, &servers(7000), json!({})));
    await_servers(client, &name, 7000);
    let forward = |port: u16| client.kubectl(&format!("port-forward {name} :{port}"));

    let web = Listener::start(&mut forward(7001));
    for _ in 0..50 {
        let page = exchange(web.address, b"GET / HTTP/1.0\r\n\r\n");
        assert!(page.ends_with(format!("{name}\n").as_bytes()), "{}", page.escape_ascii());
    }

    let echo = Listener::start(&mut forward(7000));
    assert!(exchange(echo.address, &noise(8 << 20)) == noise(8 << 20), "the echo differs");
    let open: Vec<_> = (0..40).map(|byte| converse(echo.address, byte)).collect();
    let connections = || run(&mut client.shell(&format!("exec {name}"), "pidof cat | wc -w"));
    assert_eq!(connections().trim(), open.len().to_string());
    drop(echo);
    eventually("the pod's connections to end with kubectl", || match connections() {
        left if left.trim() == "0" => Ok(()),
        left => Err(left),
    });

    let mut refused = Listener::start(forward(9).stderr(Stdio::piped()));
    _ = TcpStream::connect(refused.address).unwrap().read(&mut [0]);
    let error = std::io::read_to_string(refused.kubectl.stderr.take().unwrap()).unwrap();
    assert!(error.contains("port 9 inside pod") && error.contains("refused"), "{error}");

    reaches_the_nodes_network(client);
}

fn reaches_the_nodes_network(client: Client) {
    let (name, port) = (client.own("host"), if client.websockets { 7010 } else { 7020 });
    start(client.kube, pod(&name, &servers(port), json!({"hostNetwork": true})));
    await_servers(client, &name, port);
    let echo = Listener::start(&mut client.kubectl(&format!("port-forward {name} :{port}")));
    assert_eq!(exchange(echo.address, b"hello"), b"hello");
}

/// Sends `request`, closes that direction, and reads the answer to its end.
fn exchange(address: SocketAddr, request: &[u8]) -> Vec<u8> {
    let (socket, mut answer) = (&connect(address), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            { socket }.write_all(request).unwrap();
            // A server that does not wait for this may have hung up already.
            _ = socket.shutdown(Shutdown::Write);
        });
        { socket }.read_to_end(&mut answer).unwrap();
    });
    answer
}

/// A connection to an echo server, which has shown that it works and stays open.
fn converse(address: SocketAddr, byte: u8) -> TcpStream {
    let (mut socket, mut echoed) = (connect(address), [!byte]);
    socket.write_all(&[byte]).unwrap();
    socket.read_exact(&mut echoed).unwrap();
    assert_eq!(echoed, [byte]);
    socket
}

fn connect(address: SocketAddr) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}
