//! Clusters of several nodes: their settings, their ways in and out, and their life over time.

mod changes;
mod container;
mod refusals;

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use berth_network::Namespace;
use berth_rig::{eventually, run, scratch, sealed, sh};
use serde_json::{Value, json};

use crate::download::failure;
use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, parts, pids, pod};
use crate::kube::Kube;

const CONFIG: &str = "\
nodes:
  - labels: {node-role.kubernetes.io/edge: ''}
  - volumes: [shared:/reference:ro, shared/note:/etc/note]
  - taints: [dedicated=batch:NoSchedule]
labels: {tier: web}
volumes: [shared:/shared]
ports: [8080:30080, 8081:9000, 5353:9053/udp]
routing: direct
serviceRange: 10.100.0.0/24
controlPlaneArgs:
  kube-apiserver: [--service-node-port-range=30080-30090]
mergeKubeconfig: true
";

const OWN_KUBECONFIG: &str = "\
# Mine.
current-context: work
contexts: [{name: work, context: {cluster: work}}]
clusters: [{name: work, cluster: {server: 'https://127.0.0.1:9'}}]
";

/// The cluster `dev`, and the folder that holds its config file.
struct Dev {
    host: Host,
    kube: Kube,
    project: PathBuf,
}

#[test]
fn a_configured_cluster_is_reached_resized_stopped_started_and_deleted() {
    sealed(|| {
        let (host, project) = (Host::new(), scratch());
        fs::create_dir(project.join("shared")).unwrap();
        fs::write(project.join("shared/note"), "from the host\n").unwrap();
        fs::write(project.join("cluster.yaml"), CONFIG).unwrap();
        let own = link_own_kubeconfig(&project);
        sh("ip route add 10.244.7.0/24 dev eth0");
        let before = footprint();

        let config = project.join("cluster.yaml");
        let flags = ["--config", config.to_str().unwrap(), "--routing", "vxlan", "--no-ingress"];
        let dev = Dev { kube: Kube::create_with(&host, &flags), host, project };
        check_settings(&dev);
        check_volumes(&dev);
        check_ways_in(&dev);
        assert_eq!(dev.with_own_kubeconfig("get nodes -o name").lines().count(), 3);
        assert_eq!(dev.with_own_kubeconfig("config get-contexts -o name"), "berth-dev\nwork\n");
        assert!(fs::read_to_string(&own).unwrap().contains("client-key-data: LS0t"));
        changes::check_resizing(&dev);
        changes::check_stop_and_start(&dev);
        changes::check_reboot(&dev);
        check_logs(&dev);

        dev.cluster("delete dev");
        let file = own.metadata().unwrap();
        assert_eq!((file.uid(), file.mode() & 0o777), (4321, 0o640));
        assert_eq!(fs::read_to_string(own).unwrap(), OWN_KUBECONFIG);
        assert!(dev.project.join("shared/note").exists());
        assert_leaves(&before);
    });
}

/// Makes `~/.kube/config` a symlink, as a manager of dotfiles does, and returns it.
fn link_own_kubeconfig(project: &Path) -> PathBuf {
    let (file, link) = (project.join("config"), std::env::home_dir().unwrap().join(".kube/config"));
    fs::write(&file, OWN_KUBECONFIG).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o640)).unwrap();
    std::os::unix::fs::chown(&file, Some(4321), None).unwrap();
    fs::create_dir(link.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(file, &link).unwrap();
    link
}

fn check_settings(dev: &Dev) {
    let selected = |selector: &str| dev.kube.run(&format!("get nodes -o name -l {selector}"));
    assert_eq!(selected("node-role.kubernetes.io/edge"), "node/dev-node-0\n");
    assert_eq!(selected("tier=web,kubernetes.io/hostname").lines().count(), 3);
    let spec = dev.kube.get("node/dev-node-2")["spec"].take();
    let taint = json!({"key": "dedicated", "value": "batch", "effect": "NoSchedule"});
    assert_eq!(spec["taints"], json!([taint]));
    // The host has a route into the usual range.
    assert!(spec["podCIDR"].as_str().unwrap().starts_with("10.245."), "{spec}");
    let dns = dev.kube.run("get service kube-dns -n kube-system -o jsonpath={.spec.clusterIP}");
    assert_eq!(dns, "10.100.0.10");
    assert_eq!(pids(&["--routing", "vxlan"]).len(), 3);
    let outside = ["create", "service", "nodeport", "a", "--tcp=1", "--node-port=31000"];
    assert!(failure(&mut dev.kube.kubectl(&outside)).contains("30080-30090"));
}

fn check_volumes(dev: &Dev) {
    let names = ["shared", "reference", "kept-on-a-node"];
    let volumes = names.map(|name| json!({"name": name, "hostPath": {"path": format!("/{name}")}}));
    let mounts = names.map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    let script = "echo pod >/shared/new && echo pod >/kept-on-a-node/new && \
                  test -s /reference/note && ! touch /reference/other";
    let spec = json!({
        "nodeName": "dev-node-1", "volumes": volumes, "container": {"volumeMounts": mounts},
    });
    dev.kube.apply(pod("writer", script, spec));
    dev.kube.await_field("pod/writer", "/status/phase", "Succeeded");
    assert_eq!(fs::read_to_string(dev.project.join("shared/new")).unwrap(), "pod\n");
    assert_eq!(dev.on_node(1, "cat /kept-on-a-node/new /etc/note"), "pod\nfrom the host\n");
    dev.on_node(0, "test -e /shared/new -a ! -e /kept-on-a-node -a ! -e /reference");
    assert!(!Path::new("/kept-on-a-node").exists());
}

/// A pod on node `index` that answers with its name on port 80, and says when it is asked to end.
fn server(name: &str, index: u8, mut spec: Value) -> Value {
    spec["nodeName"] = format!("dev-node-{index}").into();
    spec["restartPolicy"] = "Always".into();
    let script = format!("mkdir /www; echo {name} >/www/index.html; echo up; httpd -f -h /www");
    let mut pod = pod(name, &script, spec);
    pod["metadata"]["labels"] = json!({"app": name});
    pod
}

fn check_ways_in(dev: &Dev) {
    let ports = json!([{"containerPort": 80, "hostPort": 9000}]);
    dev.kube.apply(server("batch", 2, json!({"container": {"ports": ports}})));
    dev.kube.apply(server("web", 1, json!({})));
    dev.kube.run("create service nodeport web --tcp=80 --node-port=30080");
    check_web_is_reached(dev);
    // Only the last node has that port.
    await_page(&Namespace::current().unwrap(), "127.0.0.1:8081", "batch");
    assert!(TcpStream::connect((berth_rig::HOST_ADDRESS, 8081)).is_err());

    let on_node =
        network_of(&["--node-name", "dev-node-2"]).run(|| UdpSocket::bind("0.0.0.0:9053"));
    let (server, client) = (on_node.unwrap().unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let receive = |socket: &UdpSocket| {
        let mut datagram = [0; 8];
        socket.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        let (length, sender) =
            socket.recv_from(&mut datagram).map_err(|error| error.to_string())?;
        Ok::<_, String>((datagram[..length].to_vec(), sender))
    };
    let reply = eventually("a datagram to come back", || {
        client.send_to(b"ping", "127.0.0.1:5353").unwrap();
        let (question, sender) = receive(&server)?;
        server.send_to(&question.to_ascii_uppercase(), sender).unwrap();
        receive(&client)
    });
    assert_eq!(reply, (b"PING".into(), "127.0.0.1:5353".parse().unwrap()));
}

/// From the host, and from the control plane both by way of the pod's address and the Service's.
fn check_web_is_reached(dev: &Dev) {
    await_page(&Namespace::current().unwrap(), "127.0.0.1:8080", "web");
    let address = dev.kube.run("get service web -o jsonpath={.spec.clusterIP}");
    let control_plane = network_of(&["--service-node-port-range=30080-30090"]);
    await_page(&control_plane, &format!("{address}:80"), "web");
    let proxied = "get --raw /api/v1/namespaces/default/services/web:80/proxy/";
    dev.await_output(proxied, "web\n");
}

fn check_logs(dev: &Dev) {
    dev.kube.run("create secret generic login --from-literal=password=swordfish");
    let folder = scratch().join("new/logs");
    dev.cluster(&format!("logs dev {}", folder.display()));
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    assert!(read("supervisor.log").contains("ms after the API server was ready"));
    assert!(read("objects/pods.yaml").contains("name: web"));
    assert!(read("objects/events.yaml").contains("reason: Started"));
    let found = |words| sh(&format!("cd {}; grep -rlE '{words}' . || true", folder.display()));
    assert!(found("up").contains("./pods/dev-node-1/default_web/main/"));
    // As they are, and in base64.
    assert_eq!(found("swordfish|c3dvcmRmaXNo|PRIVATE KEY|client-key-data"), "");
}

impl Dev {
    fn command(&self, arguments: &str) -> Command {
        let mut command = self.host.berth(&["cluster"]);
        command.args(arguments.split(' ')).env("BERTH_CONTROL_PLANE_DIR", &self.kube.programs);
        command
    }

    #[track_caller]
    fn cluster(&self, arguments: &str) -> String {
        run(&mut self.command(arguments))
    }

    #[track_caller]
    fn on_node(&self, index: u8, script: &str) -> String {
        run(self.command(&format!("exec dev node-{index} -- sh -ec")).arg(script))
    }

    /// Repeats a kubectl command until it prints `expected`.
    #[track_caller]
    fn await_output(&self, arguments: &str, expected: &str) {
        let mut kubectl = self.kube.kubectl(&["--request-timeout=10s"]);
        kubectl.args(arguments.split(' '));
        eventually(arguments, || match parts(kubectl.output().unwrap()) {
            (0, output, _) if output == expected => Ok(()),
            other => Err(format!("{other:?}")),
        });
    }

    #[track_caller]
    fn with_own_kubeconfig(&self, arguments: &str) -> String {
        run(Command::new(self.kube.programs.join("kubectl")).args(arguments.split(' ')))
    }
}

/// The network namespace of the process whose command line has `words`.
fn network_of(words: &[&str]) -> Namespace {
    Namespace::open(format!("/proc/{}/ns/net", pids(words)[0])).unwrap()
}

#[track_caller]
fn await_page(from: &Namespace, address: &str, text: &str) {
    let (address, limit) = (address.parse::<SocketAddr>().unwrap(), Duration::from_secs(5));
    let fetch = || {
        let (mut stream, mut page) = (TcpStream::connect_timeout(&address, limit)?, String::new());
        stream.set_read_timeout(Some(limit))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page).map(|_| page)
    };
    eventually(&format!("{address} to say {text}"), || match from.run(fetch).unwrap() {
        Ok(page) if page.ends_with(&format!("\r\n{text}\n")) => Ok(()),
        other => Err(format!("{other:?}")),
    });
}
