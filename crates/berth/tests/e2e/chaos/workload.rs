//! The pods: a resident on each node for each tenant, and the visitors of one round.
//!
//! A server adds its tenant and name to a file in its volume when it starts, and serves that file.
//! So one request shows that it has started once, that its data is whole, and whose its address is.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use berth_network::Namespace;
use berth_rig::{eventually, images};
use serde_json::{Value, json};

use super::Fault;
use crate::api::{Pods, is_ready, name};
use crate::dice::Dice;
use crate::host::{pids, pod};
use crate::kube::Kube;

/// Without a fork for each line: nothing is ever written to that pipe.
const COUNT: &str = "mkfifo /tmp/tick; exec 3<>/tmp/tick; i=0
    while :; do echo $i; i=$((i + 1)); read -t 0.1 -u 3; done";

pub struct Tenant {
    pub name: &'static str,
    pub pods: Pods,
    residents: Mutex<BTreeMap<String, Resident>>,
}

struct Resident {
    uid: String,
    container: Value,
    network: Namespace,
    /// The last line of its log that has been seen, and when.
    counted: (Option<u64>, Instant),
}

fn resident(node: usize) -> String {
    format!("resident-{node}")
}

fn service_address(node: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 96, 0, 80 + u8::try_from(node).unwrap())
}

/// `TENANT` in its script stands for its tenant's name.
fn server(name: &str, volume: Value, then: &str) -> Value {
    let script = format!(
        "until echo TENANT/{name} >>/data/starts; do sleep 0.1; done 2>/dev/null
        httpd -f -h /data -r TENANT/{name} & {then}"
    );
    let mounts = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let spec = json!({"restartPolicy": "Always", "volumes": [volume], "container": mounts});
    let mut pod = pod(name, &script, spec);
    pod["metadata"]["labels"] = json!({"app": name});
    pod
}

/// For each tenant: a server of some kind, and a pod that runs to its end. With `pulled`, the server
/// of `system` runs that image.
pub fn visitors(round: usize, node: usize, pulled: Option<&str>, dice: &mut Dice) -> Vec<Value> {
    let volume = dice.pick(&[json!({}), json!({"medium": "Memory"})]);
    let volume = json!({"name": "data", "emptyDir": volume});
    let mut server = server(&format!("server-{round}"), volume, "wait");
    let spec = &mut server["spec"];
    match dice.below(5) {
        0 => spec["shareProcessNamespace"] = true.into(),
        1 => {
            let init = json!({"name": "first", "image": images::BUSYBOX, "command": ["true"]});
            spec["initContainers"] = json!([init]);
        }
        2 => {
            let part = json!({"name": "data", "mountPath": "/part", "subPath": "part"});
            spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().push(part);
        }
        _ => {}
    }
    server["metadata"]["annotations"] = json!({"pulled": pulled.unwrap_or_default()});
    let mut pods = vec![server, pod(&format!("task-{round}"), "echo once", json!({}))];
    pods.iter_mut().for_each(|pod| pod["spec"]["nodeName"] = format!("dev-node-{node}").into());
    pods
}

impl Tenant {
    /// Asks for its residents, each with a claim and a Service.
    pub fn settle(name: &'static str, kube: &Kube) -> Self {
        let mut items = Vec::new();
        for node in 0..3 {
            let own = resident(node);
            let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": own}});
            let mut pod = server(&own, volume, COUNT);
            pod["spec"]["nodeSelector"] =
                json!({"kubernetes.io/hostname": format!("dev-node-{node}")});
            let object = |kind: &str, spec: Value| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": own}, "spec": spec});
            let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
            let service = json!({"selector": {"app": own}, "ports": [{"port": 80}], "clusterIP": service_address(node)});
            items.extend([object("PersistentVolumeClaim", claim), object("Service", service), pod]);
        }
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        kube.apply(list.to_string().replace("TENANT", name));
        Self { name, pods: Pods::of(kube), residents: Mutex::default() }
    }

    pub fn await_residents(&self) {
        for pod in self.await_pods(3) {
            let container = pod["status"]["containerStatuses"][0]["containerID"].clone();
            let (uid, network) =
                (pod["metadata"]["uid"].as_str().unwrap().into(), self.find_network(name(&pod)));
            let resident = Resident { uid, container, network, counted: (None, Instant::now()) };
            self.residents.lock().unwrap().insert(name(&pod).into(), resident);
        }
        (0..3).for_each(|node| self.check(node, Fault::KillDaemon));
    }

    pub fn receive(&self, visitors: &[Value]) {
        for pod in visitors {
            let mut pod: Value = pod.to_string().replace("TENANT", self.name).parse().unwrap();
            let pulled = pod["metadata"]["annotations"]["pulled"].clone();
            if self.name == "system" && pulled.as_str().is_some_and(|it| !it.is_empty()) {
                pod["spec"]["containers"][0]["image"] = pulled;
            }
            self.pods.create(&pod);
        }
        self.await_pods(3 + visitors.len());
    }

    pub fn dismiss(&self, visitors: &[Value]) {
        visitors.iter().for_each(|pod| self.pods.delete(name(pod)));
        self.await_pods(3);
    }

    /// Waits until there are so many, and each is ready or has ended.
    fn await_pods(&self, count: usize) -> Vec<Value> {
        eventually(&format!("{count} settled pods in {}", self.name), || {
            // Listing is most of what the control planes have to do.
            std::thread::sleep(Duration::from_millis(100));
            let pods = self.pods.list();
            let is_settled = |pod: &&Value| match name(pod).starts_with("task") {
                true => matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")),
                false => is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null(),
            };
            match pods.iter().find(|pod| !is_settled(pod)) {
                None if pods.len() == count => Ok(pods),
                late => Err(format!("{} pods, and {:#}", pods.len(), json!(late))),
            }
        })
    }

    /// After `fault` has struck `node`.
    pub fn check(&self, node: usize, fault: Fault) {
        let (pods, mut addresses) = (self.pods.list(), BTreeSet::new());
        let (near, far) = (self.network_of(node), self.network_of((node + 1) % 3));
        for pod in &pods {
            let (name, status) = (name(pod), &pod["status"]["containerStatuses"][0]);
            if name.starts_with("task") {
                self.check_task(pod, fault);
                continue;
            }
            let address: Ipv4Addr = pod["status"]["podIP"].as_str().unwrap().parse().unwrap();
            assert!(addresses.insert(address), "{address} is held twice: {pods:#?}");
            if let Some(resident) = self.residents.lock().unwrap().get(name) {
                assert_eq!(status["containerID"], resident.container, "{pod:#}");
            }
            // A keeper can die between recording a process and letting it begin.
            assert!(status["restartCount"] == 0 || fault.loses_exit_codes(), "{pod:#}");
            self.await_one_start(&far, address, name);
        }
        self.await_one_start(&near, service_address((node + 1) % 3), &resident((node + 1) % 3));
        self.await_one_start(&far, service_address(node), &resident(node));
        self.await_counting(&resident(node), fault);
    }

    fn check_task(&self, pod: &Value, fault: Fault) {
        let ended = &pod["status"]["containerStatuses"][0]["state"]["terminated"];
        let is_lost = fault.loses_exit_codes() && ended["reason"] == "ContainerStatusUnknown";
        assert!(ended["exitCode"] == 0 || is_lost, "{pod:#}");
        let log = self.pods.log(name(pod), 3600);
        assert!(log == "once\n" || log.is_empty() && fault.loses_log_lines(), "{log:?} {pod:#}");
    }

    pub fn uids(&self) -> Vec<String> {
        self.residents.lock().unwrap().values().map(|it| it.uid.clone()).collect()
    }

    fn network_of(&self, node: usize) -> Namespace {
        self.residents.lock().unwrap()[&resident(node)].network.clone()
    }

    fn find_network(&self, name: &str) -> Namespace {
        eventually("a resident's process", || {
            let found = pids(&["-r", &format!("{}/{name}", self.name)]);
            let open = |pid| Namespace::open(format!("/proc/{pid}/ns/net")).ok();
            found.into_iter().find_map(open).ok_or(String::new())
        })
    }

    fn await_one_start(&self, from: &Namespace, address: Ipv4Addr, name: &str) {
        let fetch = || {
            let patience = Duration::from_millis(500);
            let mut stream = TcpStream::connect_timeout(&(address, 80).into(), patience)?;
            stream.set_read_timeout(Some(patience * 4))?;
            stream.write_all(b"GET /starts HTTP/1.0\r\n\r\n")?;
            let mut answer = String::new();
            stream.read_to_string(&mut answer).map(|_| answer)
        };
        let what = format!("{}/{name} to answer at {address}", self.name);
        let answer = eventually(&what, || match from.run(fetch).unwrap() {
            Ok(answer) if answer.ends_with('\n') && !answer.ends_with("\r\n") => Ok(answer),
            other => Err(format!("{other:?}")),
        });
        assert_eq!(answer.split_once("\r\n\r\n").unwrap().1, format!("{}/{name}\n", self.name));
    }

    /// Waits for its log to grow past the fault, and checks that it has no gap since the last look.
    fn await_counting(&self, name: &str, fault: Fault) {
        let mut residents = self.residents.lock().unwrap();
        let counted = &mut residents.get_mut(name).unwrap().counted;
        let read = || {
            let log = self.pods.log(name, counted.1.elapsed().as_secs() + 3);
            let lines = log.lines().map(|line| line.parse().expect(line));
            Vec::<u64>::from_iter(lines.filter(|&line| Some(line) > counted.0))
        };
        let (first, asked) = (read().last().copied(), Instant::now());
        let lines = eventually("its log to grow", || {
            std::thread::sleep(Duration::from_millis(100));
            Some(read()).filter(|lines| lines.last().copied() > first).ok_or(name.into())
        });
        let whole = counted.0.map_or(lines[0], |last| last + 1)..=lines[lines.len() - 1];
        assert!(fault.loses_log_lines() || whole.eq(lines.iter().copied()), "{name}: {lines:?}");
        *counted = (lines.last().copied(), asked);
    }
}
