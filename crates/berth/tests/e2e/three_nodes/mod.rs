//! An application on three nodes, as its users and the control plane meet it.

mod partition;
mod rollout;
pub mod webhook;

use std::process::Command;

use berth_rig::images::{BUSYBOX, nginx_archive};
use berth_rig::{eventually, run, scratch, sealed};
use serde_json::{Value, json};

use crate::host::{Host, parts, pod, shell};
use crate::kube::Kube;

/// The node controller gives up on a node after two missed renewals of its lease, not five.
const CONFIG: &str = "
nodes: 3
controlPlaneArgs:
  kube-controller-manager: [--node-monitor-grace-period=25s, --node-monitor-period=1s]
";

#[test]
fn an_application_outlasts_an_update_and_a_lost_node() {
    sealed(|| {
        let (host, config) = (Host::new(), scratch().join("cluster.yaml"));
        std::fs::write(&config, CONFIG).unwrap();
        run(host.berth(&["image", "import"]).arg(nginx_archive()));
        let kube = Kube::create_with(&host, &["--config", config.to_str().unwrap()]);
        let app = App::start(&kube);

        check_the_api_servers_proxy(&kube);
        webhook::check(&kube);
        rollout::check(&app);
        partition::check(&host, &app);
    });
}

/// A Deployment behind the Service `web`, whose pods answer with their version and their node. A
/// pod on each node stands ready to ask.
struct App<'a> {
    kube: &'a Kube,
}

const NODES: [&str; 3] = ["dev-node-0", "dev-node-1", "dev-node-2"];
const NODE_PORT: u16 = 30080;

impl<'a> App<'a> {
    fn start(kube: &'a Kube) -> Self {
        let app = Self { kube };
        let port = json!({"port": 80, "targetPort": 8080, "nodePort": NODE_PORT});
        kube.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
            "spec": {"type": "NodePort", "selector": {"app": "web"}, "ports": [port]}}));
        for node in NODES {
            let placed = json!({"nodeName": node, "tolerations": [{"operator": "Exists"}]});
            kube.apply(pod(&format!("on-{node}"), "sleep 900", placed));
        }
        app.deploy("v1");
        for node in NODES {
            app.await_answers(node, &NODES.map(|server| format!("v1 {server}")));
        }
        app
    }

    /// Returns when the last pod of the version before has been told to go.
    fn deploy(&self, version: &str) {
        let labels = json!({"app": "web", "version": version});
        let container = json!({
            "name": "web",
            "image": BUSYBOX,
            "command": shell(&format!("echo {version} $NODE >/tmp/index.html; httpd -f -p 8080 -h /tmp")),
            "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "readinessProbe": {"httpGet": {"port": 8080}, "timeoutSeconds": 10},
            "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
        });
        let spread = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor",
            "labelSelector": {"matchLabels": labels}});
        let impatient = json!({"key": "node.kubernetes.io/unreachable", "operator": "Exists",
            "effect": "NoExecute", "tolerationSeconds": 0});
        let spec = json!({"containers": [container], "topologySpreadConstraints": [spread],
            "tolerations": [impatient]});
        self.kube.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment",
            "metadata": {"name": "web"},
            "spec": {"replicas": 3, "selector": {"matchLabels": {"app": "web"}},
                "template": {"metadata": {"labels": labels}, "spec": spec}}}));
        self.kube.run("rollout status deployment/web --timeout=120s");
    }

    /// A command that runs `script` in the idle pod on `node`.
    fn on(&self, node: &str, script: &str) -> Command {
        self.kube.kubectl(&["exec", &format!("on-{node}"), "--", "sh", "-c", script])
    }

    /// Waits until the Service gives a pod on `node` each of `expected`, and nothing else.
    #[track_caller]
    fn await_answers(&self, node: &str, expected: &[String]) {
        let ask = "for _ in $(seq 30); do timeout 5 wget -qO- web || { echo failed; break; }; done";
        eventually(&format!("{node} to get {expected:?}"), || {
            let (_, answers, errors) =
                parts(self.on(node, &format!("{ask} | sort -u")).output().unwrap());
            answers.lines().eq(expected).then_some(()).ok_or(answers + &errors)
        });
    }

    fn pods(&self) -> Vec<Value> {
        let list: Value =
            serde_json::from_str(&self.kube.run("get pods -l app=web -o json")).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    fn address_of(&self, node: &str) -> String {
        self.kube.run(&format!("get node {node} -o jsonpath={{.status.addresses[0].address}}"))
    }
}

/// These are the paths that `kubectl proxy` serves.
fn check_the_api_servers_proxy(kube: &Kube) {
    let get = |object: &str| {
        kube.run(&format!(
            "get --request-timeout=30s --raw /api/v1/namespaces/default/{object}/proxy/"
        ))
    };
    assert!(get("services/web:80").starts_with("v1 dev-node-"));
    let placed = kube
        .run("get pods -l app=web --no-headers -o custom-columns=:.metadata.name,:.spec.nodeName");
    for line in placed.lines() {
        let (name, node) = line.split_once(' ').unwrap();
        assert_eq!(get(&format!("pods/{name}:8080")), format!("v1 {}\n", node.trim()));
    }
}
