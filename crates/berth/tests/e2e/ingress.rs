//! LoadBalancer addresses and the default Ingress, as curl on the host meets them.

mod app;
mod balancer;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use berth_rig::{PATIENCE, eventually, require, run, scratch, sealed};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use crate::host::{Host, parts};
use crate::kube::Kube;

const HTTP: &str = "http://shop.test:8080";
const HTTPS: &str = "https://shop.test:8443";

#[test]
fn curl_on_the_host_reaches_an_app_through_a_proxy_that_runs_only_while_it_is_needed() {
    sealed(|| {
        let host = Host::new();
        let flags = ["--nodes", "2", "--port", "8080:80", "--port", "8443:443"];
        let kube = Kube::create_with(&host, &flags);
        kube.apply(app::WEB);
        kube.apply(ingress("theirs", Some("other"), &[("theirs.test", "/", "web:80")]));
        balancer::check(&kube);
        await_idle(&kube);

        kube.apply(app::start_on_host());
        kube.apply(shop());
        await_warning(&kube, "shop", "the Ingress proxy has no address");
        kube.run("delete service/second --timeout=60s");
        balancer::await_addresses(&kube, "ingress/shop", &[0, 1]);
        assert_eq!(kube.get("ingress/theirs")["status"]["loadBalancer"], json!({}));

        routes(&kube);
        certificates(&kube);
        messages();
        choices_outlast_a_restart(&host, &kube);

        // The last Ingress leaves while a WebSocket is open, which gets time to finish.
        let mut socket = websocket();
        kube.run(r#"patch ingress/shop -p {"spec":{"ingressClassName":"other"}}"#);
        balancer::await_addresses(&kube, "ingress/shop", &[]);
        let mut logs = kube.kubectl(&["logs", "-nkube-system", PROXY]);
        await_output(&mut logs, "stopping");
        echo(&mut socket);
        drop(socket);
        await_idle(&kube);
    });
}

const PROXY: &str = "-lapp.kubernetes.io/name=berth-ingress";

fn shop() -> Value {
    let rules = [
        ("shop.test", "/", "web:http"),
        ("*.shop.test", "/web", "web:80"),
        ("shop.test", "/echo", "host:echo"),
        ("shop.test", "/socket", "host:socket"),
        ("shop.test", "/closed", "host:closed"),
        ("shop.test", "/alias", "alias:80"),
        ("shop.test", "/empty", "empty:80"),
        ("shop.test", "/absent", "absent:80"),
        ("shop.test", "/target", "web:8080"),
    ];
    let mut shop = ingress("shop", None, &rules);
    shop["spec"]["tls"] = json!([{"hosts": ["shop.test"], "secretName": "shop"}]);
    shop
}

/// A rule is a host, a prefix and `SERVICE:PORT`.
fn ingress(name: &str, class: Option<&str>, rules: &[(&str, &str, &str)]) -> Value {
    let rule = |&(host, path, backend): &(&str, &str, &str)| {
        let (service, port) = backend.split_once(':').unwrap();
        let port = port.parse::<u16>().map_or(json!({"name": port}), |it| json!({"number": it}));
        let backend = json!({"service": {"name": service, "port": port}});
        let paths = json!([{"path": path, "pathType": "Prefix", "backend": backend}]);
        json!({"host": host, "http": {"paths": paths}})
    };
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "Ingress",
        "metadata": {"name": name},
        "spec": {"ingressClassName": class, "rules": Vec::from_iter(rules.iter().map(rule))},
    })
}

fn routes(kube: &Kube) {
    for (url, answer) in [
        (format!("{HTTP}/any/path"), "Hello from web"),
        ("http://WWW.shop.test:8080/web/a".into(), "Hello from web"),
        (format!("{HTTP}/alias"), "Hello from web"),
        (format!("{HTTP}/echo/a?b"), "GET /echo/a?b HTTP/1.1"),
        ("http://www.shop.test:8080/webs".into(), "404 Not Found: no Ingress has a rule for"),
        ("http://theirs.test:8080/".into(), "404 Not Found"),
        (format!("{HTTP}/echo/../absent"), "400 Bad Request"),
        (format!("{HTTP}/closed"), "502 Bad Gateway: the Service default/host cannot be reached"),
        (
            format!("{HTTP}/empty"),
            "503 Service Unavailable: the Service default/empty has no ready",
        ),
        (format!("{HTTP}/absent"), "503 Service Unavailable: there is no Service default/absent"),
    ] {
        await_output(&mut curl(&url), answer);
    }
    await_warning(kube, "shop", "there is no Service default/absent");
    await_warning(kube, "shop", "the Service default/web has no TCP port 8080");

    kube.run("expose pod/web --name=absent --port=80 --target-port=8080");
    await_output(&mut curl(&format!("{HTTP}/absent")), "Hello from web");
}

fn certificates(kube: &Kube) {
    await_warning(kube, "shop", "there is no Secret default/shop");
    await_output(curl(HTTPS).arg("--insecure"), "Hello from web");

    let (first, second) = (certificate("rsa:2048"), certificate("ed25519"));
    let store = |chain: &Path, key: &Path| {
        let [chain, key] = [chain.join("crt"), key.join("key")].map(std::fs::read_to_string);
        let data = json!({"tls.crt": chain.unwrap(), "tls.key": key.unwrap()});
        let metadata = json!({"name": "shop"});
        kube.apply(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}),
        );
    };
    store(&first, &second);
    await_warning(kube, "shop", "tls.key is not the key of the first certificate");
    for pair in [&first, &second] {
        store(pair, pair);
        await_output(curl(HTTPS).arg("--cacert").arg(pair.join("crt")), "Hello from web");
    }
}

/// A folder with `crt` and `key`.
fn certificate(algorithm: &str) -> std::path::PathBuf {
    let folder = scratch();
    let request = "req -x509 -nodes -subj /CN=shop -addext subjectAltName=DNS:shop.test \
                   -out crt -keyout key -newkey";
    run(require("openssl", "openssl").current_dir(&folder).args(request.split(' ')).arg(algorithm));
    folder
}

/// One of the two endpoints behind /echo refuses every connection.
fn messages() {
    let (sent, body) = (scratch().join("body"), "0123456789".repeat(300_000));
    std::fs::write(&sent, &body).unwrap();
    for (site, option, scheme, version) in [
        (HTTP, "--http1.1", "http", "1.1"),
        (HTTPS, "--http1.1", "https", "1.1"),
        (HTTPS, "--http2", "https", "2"),
    ] {
        let mut upload = curl(&format!("{site}/echo"));
        upload.args([option, "--insecure", "-HX-Forwarded-Proto: lie", "-w%{http_version}", "-T"]);
        let answer = run(upload.arg(&sent));
        let (head, echoed) = answer.split_once("\r\n\r\n").expect(&answer);
        assert!(head.contains(&format!("x-forwarded-proto: {scheme}\r")), "{head}");
        assert!(!head.contains("lie\r"), "{head}");
        assert!(echoed == format!("{body}{version}"), "the body differs over {option}");
    }
    await_output(&mut curl(&format!("{HTTP}/echo")), "on a used connection");

    let mut stream = connect();
    stream.write_all(b"GET /echo/endless HTTP/1.1\r\nHost: shop.test\r\n\r\n").unwrap();
    assert!(BufReader::new(stream).lines().any(|line| line.unwrap() == "so far"));
    echo(&mut websocket());
}

fn choices_outlast_a_restart(host: &Host, kube: &Kube) {
    kube.run("annotate ingressclass/berth ingressclass.kubernetes.io/is-default-class-");
    kube.run("annotate storageclass/local storageclass.kubernetes.io/is-default-class-");
    let generation = "get -nkube-system deployment/berth-ingress -ojsonpath={.metadata.generation}";
    let before = kube.run(generation);
    run(&mut host.berth(&["cluster", "stop", "dev"]));
    run(host.berth(&["cluster", "start", "dev"]).env("BERTH_CONTROL_PLANE_DIR", &kube.programs));
    assert_eq!(kube.run(generation), before);
    for class in ["ingressclass/berth", "storageclass/local"] {
        assert_eq!(kube.get(class)["metadata"]["annotations"], Value::Null);
    }
    await_output(&mut curl(HTTP), "Hello from web");
}

fn await_idle(kube: &Kube) {
    let state = "-ojsonpath={range .items[*]}{.kind}:{.spec.replicas}{.spec.type},{end}";
    eventually("the proxy to be idle", || {
        let objects = "get -nkube-system deployment/berth-ingress service/berth-ingress";
        let found = run(kube.kubectl(&[]).args(objects.split(' ')).arg(state))
            + &kube.run(&format!("get -nkube-system pods {PROXY} -oname"));
        (found == "Deployment:0,Service:ClusterIP,").then_some(()).ok_or(found)
    });
}

/// Every name leads to the host's own ports.
fn curl(url: &str) -> Command {
    let mut curl = require("curl", "curl");
    curl.args(["-sSm30", "--path-as-is", "--noproxy", "*", "--connect-to", "::127.0.0.1:", url]);
    curl
}

fn connect() -> TcpStream {
    let stream = TcpStream::connect("127.0.0.1:8080").unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn websocket() -> WebSocket<TcpStream> {
    eventually("a WebSocket", || {
        let opened = tungstenite::client("ws://shop.test:8080/socket", connect());
        opened.map(|(socket, _)| socket).map_err(|error| error.to_string())
    })
}

fn echo(socket: &mut WebSocket<TcpStream>) {
    socket.send(Message::text("ping")).unwrap();
    assert_eq!(socket.read().unwrap(), Message::text("ping"));
}

#[track_caller]
fn await_output(command: &mut Command, expected: &str) {
    eventually(expected, || {
        let (_, stdout, stderr) = parts(command.output().unwrap());
        stdout.contains(expected).then_some(()).ok_or(stdout + &stderr)
    });
}

#[track_caller]
fn await_warning(kube: &Kube, object: &str, expected: &str) {
    let about = format!("--field-selector=type=Warning,involvedObject.name={object}");
    await_output(&mut kube.kubectl(&["get", "events", &about]), expected);
}
