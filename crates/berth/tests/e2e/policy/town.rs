//! A dozen pods in four namespaces, in a cluster or under `berth run`, and the model of them.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_network::Namespace;
use berth_rig::{eventually, run, sh};
use serde_json::{Value, json};

use super::model::{World, address};
use super::probe::{PORTS, Station, every_flow, measure};
use crate::host::{Host, await_field, feed, pids, pod, succeeded};
use crate::kube::Kube;

/// Each has the pods `p0`, `p1` and `p2`, one on each node. The last is only for witnesses.
pub const NAMESPACES: [&str; 4] = ["a", "b", "c", "witness"];

/// A host-network pod, whose namespace is the first node's.
pub const NODE: usize = 12;

pub struct Town {
    pub host: Host,
    /// `None` under `berth run`.
    pub kube: Option<Kube>,
    pub world: World,
    /// One for each of the world's pods.
    pub stations: Vec<Station>,
    changes: usize,
}

pub fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    let version = "networking.k8s.io/v1";
    json!({"apiVersion": version, "kind": "NetworkPolicy", "metadata": metadata, "spec": spec})
}

fn manifest<'a>(objects: impl IntoIterator<Item = &'a Value>) -> String {
    let line = |object: &Value| {
        let mut object = object.clone();
        object.as_object_mut().unwrap().remove("status");
        format!("{object}\n")
    };
    objects.into_iter().map(line).collect()
}

impl Town {
    pub fn found(host: Host, kube: Option<Kube>) -> Self {
        let mut town =
            Self { host, kube, world: World::default(), stations: Vec::new(), changes: 0 };
        for (row, namespace) in NAMESPACES.into_iter().enumerate() {
            let metadata = json!({"name": namespace, "labels": {}});
            town.world
                .namespaces
                .push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
            for node in 0..3 {
                let web = json!({"name": "web", "containerPort": PORTS[(row + node) % 3]});
                let stats =
                    json!({"name": "stats", "containerPort": PORTS[node], "protocol": "UDP"});
                let ports = if row == node { json!([web]) } else { json!([web, stats]) };
                let mut pod = town.idle_pod(namespace, &format!("p{node}"), node);
                pod["spec"]["containers"][0]["ports"] = ports;
                town.world.pods.push(pod);
            }
        }
        town.world.pods.push(town.idle_pod("a", "node", 0));
        town.world.pods[NODE]["spec"]["hostNetwork"] = true.into();

        if let Some(kube) = &town.kube {
            town.apply(&town.world.namespaces);
            for namespace in NAMESPACES {
                let account = ["get", "serviceaccount/default", "--namespace", namespace];
                eventually("the namespace's account", || {
                    let output = kube.kubectl(&account).output().unwrap();
                    output.status.success().then_some(()).ok_or(format!("{output:?}"))
                });
            }
        }
        town.apply(town.world.namespaces.iter().chain(&town.world.pods));
        for index in 0..town.world.pods.len() {
            let pod = &town.world.pods[index];
            let running = await_field(|| town.get(pod), "/status/phase", "Running");
            let namespace = Namespace::open(format!("/proc/{}/ns/net", town.pid(index))).unwrap();
            town.stations.push(Station::open(namespace, address(&running)));
            town.world.pods[index]["status"] = running["status"].clone();
        }
        town
    }

    /// Labelled with its name.
    pub fn pod(&self, namespace: &str, name: &str, node: usize, script: &str) -> Value {
        let mut pod = pod(name, script, json!({"automountServiceAccountToken": false}));
        pod["metadata"] = json!({"namespace": namespace, "name": name, "labels": {"name": name}});
        if self.kube.is_some() {
            pod["spec"]["nodeName"] = format!("dev-node-{node}").into();
        }
        pod
    }

    fn idle_pod(&self, namespace: &str, name: &str, node: usize) -> Value {
        self.pod(namespace, name, node, &format!(": {namespace}/{name}; sleep 86400"))
    }

    pub fn pid(&self, pod: usize) -> u32 {
        let script = &self.world.pods[pod]["spec"]["containers"][0]["command"][2];
        pids(&[script.as_str().unwrap()])[0]
    }

    pub fn apply<'a>(&self, objects: impl IntoIterator<Item = &'a Value>) {
        match &self.kube {
            Some(kube) => kube.apply(manifest(objects)),
            None => self.host.apply(manifest(objects)),
        };
    }

    fn delete(&self, objects: &[Value]) {
        let delete = ["delete", "--wait=false", "-f", "-"];
        match &self.kube {
            _ if objects.is_empty() => return,
            Some(kube) => succeeded(feed(&mut kube.kubectl(&delete), manifest(objects))),
            None => self.host.delete(manifest(objects)),
        };
    }

    /// Runs a command about `pod` that kubectl and berth have in common.
    pub fn ask(&self, verb: &[&str], pod: &Value) -> String {
        let [name, namespace] =
            ["name", "namespace"].map(|key| pod["metadata"][key].as_str().unwrap());
        let arguments = [verb, &[name, "-n", namespace]].concat();
        run(&mut match &self.kube {
            Some(kube) => kube.kubectl(&arguments),
            None => self.host.berth(&arguments),
        })
    }

    pub fn get(&self, pod: &Value) -> Value {
        serde_json::from_str(&self.ask(&["get", "-o", "json", "pod"], pod)).unwrap()
    }

    pub fn on_first_node(&self, script: &str) -> String {
        self.stations[NODE].namespace.run(|| sh(script)).unwrap()
    }

    /// Applies the world's labels, makes `policies` the only ones, and waits for the model to hold.
    ///
    /// The last policy moves the witnesses' one open port. A node hears of policies in order, so
    /// nothing can match the model before every node has all the others in force.
    pub fn enact(&mut self, what: &str, mut policies: Vec<Value>) {
        self.changes += 1;
        let rule = json!({"ports": [{"port": PORTS[self.changes % 3]}]});
        policies.push(policy("witness", "mark", json!({"podSelector": {}, "ingress": [rule]})));
        let mut stale = std::mem::replace(&mut self.world.policies, policies);
        let World { namespaces, pods, policies } = &self.world;
        stale.retain(|old| policies.iter().all(|new| new["metadata"] != old["metadata"]));
        self.delete(&stale);
        self.apply(namespaces.iter().chain(pods).chain(policies));
        self.await_model(what);
    }

    pub fn repeal_all(&mut self) {
        let policies = std::mem::take(&mut self.world.policies);
        self.delete(&policies);
        self.await_model("no policy");
    }

    pub fn await_model(&self, what: &str) {
        let flows = every_flow(self.stations.len());
        let expected: BTreeSet<_> = flows.filter(|&flow| self.world.allows(flow)).collect();
        let mut patience = Duration::from_millis(100);
        eventually(&format!("the packets to agree with the model, with {what}"), || {
            patience = Duration::from_secs(5).min(patience * 2);
            let measured = measure(&self.stations, &expected, patience);
            if measured == expected {
                return Ok(());
            }
            let World { namespaces, pods, policies } = &self.world;
            let pod = |(index, pod): (usize, &Value)| {
                format!("pod {index}: {} {}\n", address(pod), pod["metadata"])
            };
            Err(format!(
                "\nwrongly open: {:?}\nwrongly shut: {:?}\n{}{}",
                Vec::from_iter(measured.difference(&expected).take(20)),
                Vec::from_iter(expected.difference(&measured).take(20)),
                String::from_iter(pods.iter().enumerate().map(pod)),
                manifest(namespaces.iter().chain(policies)),
            ))
        });
    }
}
