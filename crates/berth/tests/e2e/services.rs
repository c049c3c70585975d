//! Services between nodes, and host ports under `berth run`. The cases cover one node's Services.
//!
//! The pods only idle: the test opens its own sockets in their namespaces, to see what arrives.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use berth_network::Namespace;
use berth_rig::{HOST_ADDRESS, PATIENCE, eventually, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, kill, pids, pod};
use crate::kube::Kube;

/// For one attempt of many.
const ATTEMPT: Duration = Duration::from_secs(2);

fn idle(name: &str, patch: Value) -> Value {
    let mut pod = pod(name, &format!("sleep 3600 # {name}\n"), patch);
    pod["metadata"]["labels"] = json!({"app": name});
    pod
}

/// The network namespace of a running pod that `idle` made.
fn namespace_of(pod: &Value) -> Namespace {
    let script = pod["spec"]["containers"][0]["command"][2].as_str().unwrap();
    Namespace::open(format!("/proc/{}/ns/net", pids(&[script])[0])).unwrap()
}

/// Answers each line or datagram on port 8080 with `name` and the client's address.
fn serve(namespace: &Namespace, name: &'static str) {
    let bind = || (TcpListener::bind("0.0.0.0:8080"), UdpSocket::bind("0.0.0.0:8080"));
    let (Ok(tcp), Ok(udp)) = namespace.run(bind).unwrap() else { panic!("the port is taken") };
    std::thread::spawn(move || {
        while let Ok((stream, client)) = tcp.accept() {
            let answer = format!("{name} {}\n", client.ip());
            std::thread::spawn(move || {
                let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
                lines.try_for_each(|_| (&stream).write_all(answer.as_bytes()))
            });
        }
    });
    std::thread::spawn(move || {
        while let Ok((_, client)) = udp.recv_from(&mut [0]) {
            _ = udp.send_to(format!("{name} {}", client.ip()).as_bytes(), client);
        }
    });
}

fn connect(client: &Namespace, address: &str) -> io::Result<TcpStream> {
    let stream =
        client.run(|| TcpStream::connect_timeout(&address.parse().unwrap(), ATTEMPT))??;
    stream.set_read_timeout(Some(PATIENCE)).map(|()| stream)
}

fn ask(mut stream: &TcpStream) -> io::Result<String> {
    stream.write_all(b"\n")?;
    BufReader::new(stream).lines().next().unwrap_or(Err(ErrorKind::UnexpectedEof.into()))
}

/// Waits until the answer, or the name of the error, starts with `expected` several times running.
#[track_caller]
fn expect(expected: &str, attempt: impl Fn() -> io::Result<String>) {
    eventually(expected, || {
        (0..8).try_for_each(|_| {
            let answer = attempt().unwrap_or_else(|error| error.kind().to_string());
            if answer.starts_with(expected) { Ok(()) } else { Err(answer) }
        })
    });
}

const REFUSED: &str = "connection refused";

fn tcp(client: &Namespace, address: &str) -> impl Fn() -> io::Result<String> {
    move || ask(&connect(client, address)?)
}

/// All attempts belong to one flow.
fn udp(client: &Namespace, address: &str) -> impl Fn() -> io::Result<String> + use<> {
    let socket = client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap().unwrap();
    socket.connect(address).and(socket.set_read_timeout(Some(ATTEMPT))).unwrap();
    move || {
        let mut buffer = [0; 64];
        let length = socket.send(b"?").and_then(|_| socket.recv(&mut buffer))?;
        Ok(String::from_utf8_lossy(&buffer[..length]).into())
    }
}

fn http(client: &Namespace, address: &str) -> impl Fn() -> io::Result<String> {
    move || {
        let (mut stream, mut answer) = (connect(client, address)?, String::new());
        stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut answer).map(|_| answer)
    }
}

fn text(object: &Value, pointer: &str) -> String {
    object.pointer(pointer).unwrap().to_string().replace('"', "")
}

#[test]
fn a_host_port_has_one_holder_and_outlasts_the_daemon() {
    sealed(|| {
        let (host, node) = (Host::new(), Namespace::current().unwrap());
        let ports = ["TCP", "UDP"]
            .map(|protocol| json!({"containerPort": 8080, "hostPort": 80, "protocol": protocol}));
        let [first, second] =
            ["first", "second"].map(|name| idle(name, json!({"container": {"ports": ports}})));
        let address = format!("{HOST_ADDRESS}:80");
        let flow = udp(&node, &address);
        expect(REFUSED, &flow);

        host.apply(&first);
        let own = namespace_of(&host.await_running("first"));
        serve(&own, "first");
        expect("first", &flow);
        for (client, address) in [(&node, &*address), (&node, "127.0.0.1:80"), (&own, &address)] {
            expect("first", tcp(client, address));
        }

        kill(&["daemon"]);
        sh("nft list tables | grep services | while read table; do nft delete $table; done");
        host.apply(&second);
        let waiting = "/status/containerStatuses/0/state/waiting";
        let held = host.await_field("second", &format!("{waiting}/reason"), "HostPortTaken");
        let message = text(&held, &format!("{waiting}/message"));
        assert!(message.contains("80/TCP") && message.contains("default/first"), "{message}");
        expect("first", tcp(&node, &address));

        host.delete(&first);
        serve(&namespace_of(&host.await_running("second")), "second");
        expect("second", &flow);
        expect("second", tcp(&node, &address));
        host.delete(&second);
        expect(REFUSED, &flow);
    });
}

#[test]
fn traffic_policies_hold_across_nodes() {
    sealed(|| {
        let (host, outside) = (Host::new(), Namespace::current().unwrap());
        let kube =
            Kube::create_with(&host, &["--nodes", "2", "--routing", "vxlan", "--no-ingress"]);
        // Its container ignores SIGTERM, so it goes on serving while it terminates.
        let mut web =
            idle("web", json!({"nodeName": "dev-node-0", "terminationGracePeriodSeconds": 600}));
        web["spec"]["containers"][0]["command"][2] = "trap '' TERM; sleep 3600; exit".into();
        let others = [("near", "dev-node-0"), ("far", "dev-node-1")]
            .map(|(name, node)| idle(name, json!({"nodeName": node})));
        let ports = ["TCP", "UDP"].map(|protocol| {
            json!({
                "name": protocol.to_lowercase(), "protocol": protocol,
                "port": 80, "targetPort": 8080, "nodePort": 30080,
            })
        });
        let spec = json!({"type": "LoadBalancer", "selector": {"app": "web"}, "ports": ports});
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec,
        });
        let items = json!([web, others[0], others[1], service]);
        kube.apply(json!({"apiVersion": "v1", "kind": "List", "items": items}));
        let pods = ["web", "near", "far"]
            .map(|name| kube.await_field(&format!("pod/{name}"), "/status/phase", "Running"));
        let [web, near, far] = pods.each_ref().map(namespace_of);
        serve(&web, "web");
        let patch =
            |spec: Value| kube.run(&format!("patch service/web -p {}", json!({"spec": spec})));
        let node = |index: usize, port: &str| text(&pods[index + 1], "/status/hostIP") + ":" + port;
        let cluster_ip = text(&kube.get("service/web"), "/spec/clusterIP") + ":80";

        expect(&format!("web {}", text(&pods[2], "/status/podIP")), tcp(&far, &cluster_ip));
        let own = connect(&outside, &node(0, "10250")).unwrap().local_addr().unwrap().ip();
        let unmasked = format!("web {own}");
        for address in [node(0, "30080"), node(1, "30080"), node(0, "80"), node(1, "80")] {
            expect("web", udp(&outside, &address));
            expect("web", tcp(&outside, &address));
            assert_ne!(tcp(&outside, &address)().unwrap(), unmasked);
        }

        patch(json!({"externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local"}));
        expect(&unmasked, tcp(&outside, &node(0, "30080")));
        expect(REFUSED, tcp(&outside, &node(1, "30080")));
        expect("web", tcp(&far, &node(1, "30080")));
        expect(REFUSED, tcp(&far, &cluster_ip));
        expect("web", tcp(&near, &cluster_ip));
        let health = text(&kube.get("service/web"), "/spec/healthCheckNodePort");
        expect("HTTP/1.0 200", http(&outside, &node(0, &health)));
        expect("HTTP/1.0 503", http(&outside, &node(1, &health)));

        // A terminating endpoint serves while it is the only one, and keeps what it has after that.
        let (open, flow) = (connect(&near, &cluster_ip).unwrap(), udp(&near, &cluster_ip));
        expect("web", &flow);
        kube.run("delete pod/web --wait=false");
        expect("HTTP/1.0 503", http(&outside, &node(0, &health)));
        expect("web", tcp(&outside, &node(0, "30080")));
        serve(&near, "near");
        kube.run("label pod/near app=web --overwrite");
        expect("near", tcp(&near, &cluster_ip));
        expect("web", || ask(&open));
        expect("web", &flow);
        kube.run("delete pod/web --force --wait=false");
        expect("near", &flow);

        kube.run(r#"patch service/web --type=json -p [{"op":"remove","path":"/spec/ports/0"}]"#);
        expect(REFUSED, tcp(&near, &cluster_ip));
        expect("near", udp(&near, &cluster_ip));
    });
}
