//! Tenants on shared nodes, each with an administrator of its own.

mod border;
mod cold_starts;
mod external;
mod flood;
mod life;
mod ports;
mod room;
mod rules;
mod steering;
mod subnets;

use std::process::Command;

use berth_network::Namespace;
use berth_rig::{eventually, images, run, sealed};
use serde_json::{Value, json};

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, parts, pids, pod};
use crate::kube::Kube;
use crate::three_nodes::webhook;

/// The Service `web` has this address in every tenant.
const WEB: &str = "10.96.0.80";

/// A cluster of two nodes, each a pool, whose three tenants all have the same ranges.
struct Estate {
    host: Host,
    system: Kube,
    a: Kube,
    b: Kube,
}

#[test]
fn tenants_share_nodes_and_nothing_else() {
    check_an_estate(ports::check_a_new_grant);
}

#[test]
#[ignore = "starts three control planes twice: run `make test-tenants`"]
fn tenants_outlast_trouble_and_leave_nothing() {
    check_an_estate(life::check);
}

/// `finish` takes up what the other checks have left.
fn check_an_estate(finish: fn(&Estate)) {
    sealed(|| {
        let host = Host::new();
        run(host.berth(&["image", "import"]).arg(images::nginx_archive()));
        let before = footprint();
        let system = Kube::create_with(&host, &["--pools=2", "--tenants=a", "--port=8080:30080"]);
        let estate = Estate { a: system.tenant("a"), b: system.tenant("b"), host, system };
        estate.berth("tenant create b --subnet blue=10.50.0.0/29 --quota memory=1Gi,pods=20");

        estate.settle();
        for tenant in ["a", "b"] {
            estate.berth(&format!("check --cluster dev --tenant {tenant} --timeout 3m"));
        }
        rules::check(&estate);
        border::check(&estate);
        steering::check(&estate);
        ports::check(&estate);
        subnets::check(&estate);
        room::check(&estate);
        webhook::check(&estate.a);
        finish(&estate);

        estate.berth("cluster delete dev");
        assert_leaves(&before);
    });
}

/// A pod on the node `index` that answers with `word` on port 80. `patch` is as for [`pod`].
fn server(name: &str, index: u8, word: &str, mut patch: Value) -> Value {
    patch["nodeName"] = format!("dev-node-{index}").into();
    patch["restartPolicy"] = "Always".into();
    let script = format!("echo {word} >/tmp/index.html; httpd -f -h /tmp -r {word}-{name}");
    let mut pod = pod(name, &script, patch);
    pod["metadata"]["labels"] = json!({"app": name});
    pod
}

/// The network of the [`server`] of that name and word.
fn network_of(name: &str, word: &str) -> Namespace {
    // The oldest, since httpd forks a brief child for each request.
    let pid = eventually("its process", || {
        pids(&["-r", &format!("{word}-{name}")]).into_iter().min().ok_or(name.into())
    });
    Namespace::open(format!("/proc/{pid}/ns/net")).unwrap()
}

fn service(name: &str, mut spec: Value) -> Value {
    spec.as_object_mut().unwrap().entry("ports").or_insert(json!([{"port": 80}]));
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})
}

fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)})
}

#[track_caller]
fn address_of(kube: &Kube, pod: &str) -> String {
    let running = kube.await_field(&format!("pod/{pod}"), "/status/phase", "Running");
    running["status"]["podIP"].as_str().unwrap().into()
}

fn in_pod(kube: &Kube, pod: &str, script: &str) -> Command {
    kube.kubectl(&["exec", pod, "--", "sh", "-c", script])
}

/// Repeats `command` until what it prints, on either stream, has `expected`.
#[track_caller]
fn await_output(command: &mut Command, expected: &str) -> String {
    eventually(expected, || match parts(command.output().unwrap()) {
        (_, output, errors) if output.contains(expected) || errors.contains(expected) => {
            Ok(output + &errors)
        }
        other => Err(format!("{command:?}: {other:?}")),
    })
}

/// Waits until the pod `client` gets `word` from `address`.
#[track_caller]
fn await_page(kube: &Kube, address: &str, word: &str) {
    let script = format!("echo \"[$(timeout 5 wget -qO- {address})]\"");
    await_output(&mut in_pod(kube, "client", &script), &format!("[{word}]"));
}

/// Waits for an event about `object` that has `words`.
#[track_caller]
fn await_event(kube: &Kube, object: &str, words: &str) {
    let about = format!("--field-selector=involvedObject.name={object}");
    await_output(&mut kube.kubectl(&["get", "events", &about]), words);
}

impl Estate {
    fn command(&self, arguments: &str) -> Command {
        self.host.berth(&Vec::from_iter(arguments.split(' ')))
    }

    #[track_caller]
    fn berth(&self, arguments: &str) -> String {
        run(&mut self.command(arguments))
    }

    fn all(&self) -> [(&str, &Kube); 3] {
        [("system", &self.system), ("a", &self.a), ("b", &self.b)]
    }

    fn node_address(&self, index: u8) -> String {
        let path = "-o jsonpath={.status.addresses[0].address}";
        self.system.run(&format!("get node dev-node-{index} {path}"))
    }

    fn node_network(&self, index: u8) -> Namespace {
        let daemon = pids(&["--node-name", &format!("dev-node-{index}")])[0];
        Namespace::open(format!("/proc/{daemon}/ns/net")).unwrap()
    }

    /// Changes a Tenant, and waits until its nodes have been told.
    #[track_caller]
    fn grant(&self, tenant: &str, spec: Value) {
        self.system
            .run(&format!("patch tenant {tenant} --type merge -p {}", json!({"spec": spec})));
        let object = format!("tenant/{tenant}");
        let generation = self.system.get(&object)["metadata"]["generation"].take();
        self.system.await_field(&object, "/status/observedGeneration", generation);
    }

    /// Gives each tenant the pod `client` on node 0, and the pod and the Service `web` on node 1.
    /// Both pods answer with the tenant's name.
    fn settle(&self) {
        for (name, kube) in self.all() {
            let administers = json!({"securityContext": {"capabilities": {"add": ["NET_ADMIN"]}}});
            let probed = json!({"readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1}});
            kube.apply(list([
                server("client", 0, name, json!({"container": administers})),
                server("web", 1, name, json!({"container": probed})),
                service("web", json!({"selector": {"app": "web"}, "clusterIP": WEB})),
            ]));
        }
        let addresses = self.all().map(|(_, kube)| address_of(kube, "web"));
        assert_eq!(addresses, ["10.244.1.2"; 3]);
        for (name, kube) in self.all() {
            for address in [WEB, "web", "10.244.1.2"] {
                await_page(kube, address, name);
            }
            let proxied = kube.run("get --raw /api/v1/namespaces/default/services/web:80/proxy/");
            assert_eq!(proxied.trim(), name);
        }
    }
}
