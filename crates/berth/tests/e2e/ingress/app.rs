//! What stands behind the Ingress: a pod, and servers in this process that show what they are sent.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use berth_rig::HOST_ADDRESS;
use tokio_tungstenite::tungstenite;

pub const WEB: &str = "
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  nodeName: dev-node-1
  containers: [{name: main, image: localhost/berth/probe}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  ports: [{name: http, port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: alias}
spec: {type: ExternalName, externalName: web.default.svc.cluster.local}
---
apiVersion: v1
kind: Service
metadata: {name: empty}
spec: {ports: [{port: 80}]}
";

/// Nothing listens on port 7000.
const HOST: &str = "
apiVersion: v1
kind: Service
metadata: {name: host}
spec: {ports: [{name: echo, port: 1}, {name: socket, port: 2}, {name: closed, port: 3}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: open, labels: {kubernetes.io/service-name: host}}
addressType: IPv4
endpoints: [{addresses: [ADDRESS]}]
ports: [{name: echo, port: 7001}, {name: socket, port: 7002}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: closed, labels: {kubernetes.io/service-name: host}}
addressType: IPv4
endpoints: [{addresses: [ADDRESS]}]
ports: [{name: echo, port: 7000}, {name: closed, port: 7000}]
";

/// Returns the Service that leads to the servers.
pub fn start_on_host() -> String {
    listen(7001, |stream| _ = echo_requests(&stream));
    listen(7002, |stream| {
        let Ok(mut socket) = tungstenite::accept(stream) else { return };
        while socket.read().is_ok_and(|message| socket.send(message).is_ok()) {}
    });
    HOST.replace("ADDRESS", &HOST_ADDRESS.to_string())
}

fn listen(port: u16, serve: fn(TcpStream)) {
    let listener = TcpListener::bind((HOST_ADDRESS, port)).unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || serve(stream));
        }
    });
}

/// Answers each request with itself. The answer to /echo/endless begins, and never ends.
fn echo_requests(mut stream: &TcpStream) -> io::Result<()> {
    let (mut reader, mut connection) = (BufReader::new(stream), "new");
    loop {
        let mut echo = format!("on a {connection} connection\n");
        while !echo.ends_with("\r\n\r\n") {
            if reader.read_line(&mut echo)? == 0 {
                return Ok(());
            }
        }
        let length = echo.lines().find_map(|line| line.strip_prefix("content-length: "));
        let length = length.map_or(0, |length| length.parse().unwrap());
        (&mut reader).take(length).read_to_string(&mut echo)?;
        let rest = match echo.contains("/endless") {
            true => "Transfer-Encoding: chunked\r\n\r\n7\r\nso far\n\r\n".into(),
            false => format!("Content-Length: {}\r\n\r\n{echo}", echo.len()),
        };
        stream.write_all(format!("HTTP/1.1 200 OK\r\n{rest}").as_bytes())?;
        connection = "used";
    }
}
