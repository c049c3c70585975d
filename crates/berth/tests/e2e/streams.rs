//! Logs, exec, attach and port-forward, through the real API server.

mod attach;
mod exec;
mod forward;
mod logs;
mod terminal;
mod websocket;

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};

use berth_rig::{eventually, sealed};
use serde_json::{Value, json};

use crate::host::{Host, pids, pod};
use crate::kube::Kube;

/// A cluster, and one of the two ways in which kubectl opens streams to its API server.
#[derive(Clone, Copy)]
struct Client<'a> {
    kube: &'a Kube,
    websockets: bool,
}

#[test]
fn kubectl_reaches_into_pods() {
    sealed(|| {
        let host = Host::new();
        let kube = &Kube::create(&host);
        start(kube, pod("box", &forward::servers(7000), json!({})));
        let idle = held_by_the_node();

        // A control plane is costly, so all share one, at once and with a pod in common.
        std::thread::scope(|scope| {
            for websockets in [true, false] {
                let client = Client { kube, websockets };
                scope.spawn(move || [exec::check, attach::check].map(|check| check(client)));
                scope.spawn(move || forward::check(client));
            }
            scope.spawn(|| logs::check(kube));
            scope.spawn(|| websocket::check(kube));
            scope.spawn(|| exec::check_berth(&host, kube));
        });

        eventually("the node to let go of every session", || match held_by_the_node() {
            held if held.iter().all(|each| idle.contains(each)) => Ok(()),
            held => Err(format!("it held {idle:?}, and now {held:?}")),
        });
    });
}

impl Client<'_> {
    /// kubectl with `arguments`, split at spaces.
    fn kubectl(&self, arguments: &str) -> Command {
        let mut command = self.kube.kubectl(&arguments.split(' ').collect::<Vec<_>>());
        command.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", self.websockets.to_string());
        command.env("KUBECTL_PORT_FORWARD_WEBSOCKETS", self.websockets.to_string());
        command
    }

    /// kubectl with `arguments`, and then a shell that runs `script`.
    fn shell(&self, arguments: &str, script: &str) -> Command {
        let mut command = self.kubectl(arguments);
        command.args(["--", "sh", "-c", script]);
        command
    }

    /// A name that the other client does not use.
    fn own(&self, name: &str) -> String {
        format!("{name}-{}", if self.websockets { "websocket" } else { "spdy" })
    }
}

#[track_caller]
fn start(kube: &Kube, pod: Value) {
    kube.apply(&pod);
    let name = pod["metadata"]["name"].as_str().unwrap();
    kube.await_field(&format!("pod/{name}"), "/status/phase", "Running");
}

/// The pipes, terminals and logs that the node's daemon has open.
fn held_by_the_node() -> Vec<String> {
    let [node] = pids(&["--node-name"])[..] else { panic!("there is not just one node") };
    let descriptors = std::fs::read_dir(format!("/proc/{node}/fd")).unwrap().flatten();
    let targets = descriptors.filter_map(|each| std::fs::read_link(each.path()).ok());
    let targets = targets.map(|target| target.display().to_string());
    targets
        .filter(|each| ["pipe:", "ptmx", ".log"].iter().any(|kind| each.contains(kind)))
        .collect()
}

/// Bytes of every value, in an order that would show any part lost, repeated or moved.
fn noise(length: usize) -> Vec<u8> {
    let words = (0_u64..).map(|index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    words.flat_map(u64::to_be_bytes).take(length).collect()
}

/// A kubectl that listens on loopback until it is dropped.
pub struct Listener {
    kubectl: Child,
    pub address: SocketAddr,
}

impl Listener {
    /// Returns once `command`, a `port-forward` or a `proxy`, has said which port it took.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let mut kubectl = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(kubectl.stdout.take().unwrap()).lines();
        let first = lines.next().expect("kubectl ended before it listened").unwrap();
        let port = first.rsplit(':').next().unwrap().split(' ').next().unwrap().parse().unwrap();
        std::thread::spawn(move || lines.count());
        Self { kubectl, address: (Ipv4Addr::LOCALHOST, port).into() }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = self.kubectl.kill();
        _ = self.kubectl.wait();
    }
}
