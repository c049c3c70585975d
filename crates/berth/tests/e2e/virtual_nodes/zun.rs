//! A Zun node with only a node's rights, on real Keystone and Zun's real API service. No container
//! runs: `cloud.py` says what stands in for the rest of the cloud.

use std::path::{Path, PathBuf};
use std::process::Command;

use berth_rig::{cached, eventually, require, run, scratch, sealed};
use serde_json::{Value, json};

use super::{Daemon, await_kubectl, await_text, check_a_daemon_set_is_held, node};
use crate::host::{Host, await_field, feed, parts, succeeded};
use crate::join::start_control_plane;
use crate::kube::Kube;

const FLAGS: &str = "--provider zun --poll-interval 500ms";
const REASON: &str = "/status/containerStatuses/0/state/waiting/reason";
const UNAVAILABLE: &str =
    r#"get node worker -o jsonpath={.status.conditions[?(@.type=="NetworkUnavailable")].reason}"#;

struct Site {
    host: Host,
    kube: Kube,
    folder: PathBuf,
}

#[test]
#[ignore = "needs Keystone and Zun: run `make test-zun`"]
fn pods_become_capsules() {
    sealed(|| {
        let (host, folder) = (Host { state: scratch() }, scratch());
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/virtual_nodes/cloud.py");
        let python = cached("zun/bin/python", "install-zun");
        let _cloud = Daemon::start(Command::new(python).arg("-B").arg(script).current_dir(&folder));
        let site = Site { kube: start_control_plane(&host, &folder), host, folder };
        let manifests = run(&mut site.host.berth(&["manifests"]));
        succeeded(feed(&mut site.kube.kubectl(&["apply", "-f", "-"]), manifests));
        let exists = |file| site.folder.join(file).exists().then_some(()).ok_or(String::new());
        eventually("Keystone's keys", || exists("keys/0"));
        eventually("the cloud", || exists("ready"));

        let (status, _, stderr) = parts(site.by_password("wrong").output().unwrap());
        assert!(status == 1 && stderr.contains("cannot log in to Keystone"), "{stderr}");
        let daemon = Daemon::start(&mut site.by_password(r#"p@ss "w0rd" $HOME"#));
        await_text(
            &site.kube,
            "describe node worker",
            "virtual-kubelet.io/provider=openstack:NoSchedule",
        );
        await_text(&site.kube, "describe node worker", "subnet 10.96.8.0/24 overlaps 10.96.0.0/16");

        site.check_a_whole_pod();
        site.check_refusals();
        site.check_endings();
        site.check_an_unsteady_cloud();
        // Each token lasts 20 s, and none was used after its time.
        let state = eventually("a renewal", || {
            Some(order("state")).filter(|it| it["tokens"].as_u64() > Some(2)).ok_or(String::new())
        });
        assert_eq!(state["refused"], 0);
        site.check_a_restart(daemon);
    });
}

/// Tells `cloud.py`, as `ORDER NAME=VALUE ...`.
fn order(words: &str) -> Value {
    let mut words = words.split(' ');
    let mut curl = require("curl", "curl");
    curl.args(["-sSfGm", "30", &format!("http://127.0.0.1:9517/test/{}", words.next().unwrap())]);
    serde_json::from_str(&run(curl.args(words.flat_map(|pair| ["--data-urlencode", pair]))))
        .unwrap()
}

fn capsules_of(pod: &str) -> Vec<Value> {
    let mut all: Vec<Value> = serde_json::from_value(order("state")["capsules"].take()).unwrap();
    all.retain(|capsule| capsule["labels"]["berth/pod"] == format!("default/{pod}"));
    all
}

#[track_caller]
fn await_capsules(pod: &str, count: usize) -> Value {
    await_field(|| json!({"count": capsules_of(pod).len()}), "/count", count);
    capsules_of(pod).pop().unwrap_or_default()
}

impl Site {
    fn by_password(&self, password: &str) -> Command {
        let mut command = node(&self.host, &self.folder.join("node.conf"), FLAGS);
        command.envs([("OS_AUTH_URL", "http://127.0.0.1:5000"), ("OS_USERNAME", "demo")]);
        command.envs([("OS_PASSWORD", password), ("OS_PROJECT_NAME", "demo")]);
        command
    }

    fn create(&self, name: &str, mut spec: Value) {
        spec["nodeName"] = "worker".into();
        let containers = spec.as_object_mut().unwrap().entry("containers");
        containers.or_insert(json!([{"name": "main", "image": "app"}]));
        self.kube.apply(
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
        );
    }

    /// Returns its capsule's uuid.
    #[track_caller]
    fn start(&self, name: &str, policy: &str) -> String {
        self.create(name, json!({"restartPolicy": policy}));
        self.kube.await_field(&format!("pod/{name}"), "/status/phase", "Running");
        await_capsules(name, 1)["uuid"].as_str().unwrap().into()
    }

    fn check_a_whole_pod(&self) {
        let env = json!([
            {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "key", "key": "key"}}},
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "BOTH", "value": "$(POD) in $(COLOUR)"},
        ]);
        let main = json!({"name": "m", "image": "web:1", "command": ["serve"], "args": ["$(BOTH)", "; é"], "workingDir": "/srv",
            "env": env, "envFrom": [{"configMapRef": {"name": "look"}}], "tty": true, "stdin": true,
            "ports": [{"containerPort": 80}, {"containerPort": 53, "protocol": "UDP"}],
            "resources": {"requests": {"cpu": "250m"}, "limits": {"memory": "1Gi"}}});
        let containers = json!([main, {"name": "side", "image": "side"}]);
        let init = json!([{"name": "first", "image": "first"}]);
        self.kube.run("create secret generic key --from-literal=key=$(POD)\"");
        self.create(
            "web",
            json!({"containers": containers, "initContainers": init, "restartPolicy": "OnFailure"}),
        );
        self.kube.await_field("pod/web", REASON, "ConfigMissing");
        self.kube.run("create configmap look --from-literal=COLOUR=red");
        self.kube.run("wait --for=condition=Ready --timeout=60s pod/web");

        let (status, capsule) =
            (self.kube.get("pod/web")["status"].take(), await_capsules("web", 1));
        let addresses = capsule["addresses"].as_object().unwrap().values().next().unwrap();
        assert_eq!(status["podIP"], addresses[0]["addr"]);
        assert_eq!(
            status["initContainerStatuses"][0]["state"]["terminated"]["reason"],
            "ExitCodeUnknown"
        );
        assert_eq!(status["containerStatuses"][1]["image"], "side");
        assert_eq!(capsule["init"][0]["image"], "first");
        for (pointer, expected) in [
            ("/command", json!(["serve", "web in red", "; é"])),
            ("/environment/KEY", json!("$(POD)\"")),
            ("/environment/KUBERNETES_SERVICE_HOST", json!("10.96.0.1")),
            ("/workdir", json!("/srv")),
            ("/exposed_ports", json!({"80/tcp": {}, "53/udp": {}})),
            ("/cpu", json!(0.25)),
            ("/memory", json!("1024")),
            ("/restart_policy/Name", json!("on-failure")),
        ] {
            assert_eq!(capsule["containers"][0].pointer(pointer), Some(&expected), "{pointer}");
        }
        let said =
            await_text(&self.kube, "describe pod web", "the capsule has no service account token");
        assert!(!said.contains("a change to"), "{said}");
        await_text(&self.kube, "describe pod web", "the pod may never finish");
        await_text(&self.kube, "logs web", "the zun provider does not support logs");
        await_text(&self.kube, "exec web -- true", "the zun provider does not support exec");
        self.kube.run("set image pod/web side=newer");
        await_text(&self.kube, "describe pod web", "a change to spec.containers[1].image");
    }

    fn check_refusals(&self) {
        let kube = &self.kube;
        let probed = json!([{"name": "main", "image": "app", "livenessProbe": {"exec": {"command": ["true"]}}}]);
        self.create(
            "picky",
            json!({"containers": probed, "volumes": [{"name": "v", "emptyDir": {}}]}),
        );
        kube.await_field("pod/picky", REASON, "ProviderLacksPodFeature");
        await_text(
            kube,
            "describe pod picky",
            "spec.volumes[0].emptyDir, spec.containers[0].livenessProbe",
        );

        // Past a bound of Zun's own schema.
        let huge =
            json!([{"name": "main", "image": "app", "resources": {"limits": {"memory": "9Gi"}}}]);
        self.create("huge", json!({"containers": huge}));
        await_text(kube, "describe pod huge", "9216 is greater than the maximum of 8192");

        self.create("bridged", json!({"containers": [{"name": "main", "image": "unpluggable"}]}));
        kube.await_field("pod/bridged", REASON, "ProviderNetworkUnsupported");
        await_text(kube, "describe pod bridged", "looking for 'bridge'. Fix: use Open vSwitch");
        eventually("the doctor to read it back", || {
            let mut doctor = self.host.berth(&["doctor", "bridged", "-o", "json", "--kubeconfig"]);
            let (_, found, _) = parts(doctor.arg(&kube.kubeconfig).output().unwrap());
            found.contains("provider-network-unsupported").then_some(()).ok_or(found)
        });

        let owner =
            json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "proxy", "uid": "1"});
        kube.apply(json!({"apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": "proxy", "labels": {"app": "proxy"}, "ownerReferences": [owner]},
            "spec": {"nodeName": "worker", "tolerations": [{"operator": "Exists"}], "containers": [{"name": "main", "image": "app"}]}}));
        check_a_daemon_set_is_held(kube, "worker");
        assert!(["picky", "huge", "proxy"].iter().all(|pod| capsules_of(pod).is_empty()));
        kube.run("delete pods picky huge bridged proxy");
        assert_eq!(capsules_of("bridged"), [Value::Null; 0]);
    }

    fn check_endings(&self) {
        for (name, code, phase) in [("good", 0, "Succeeded"), ("bad", 3, "Failed")] {
            let containers = json!([{"name": "main", "image": format!("exit-{code}")}]);
            self.create(name, json!({"restartPolicy": "Never", "containers": containers}));
            let pod = self.kube.await_field(&format!("pod/{name}"), "/status/phase", phase);
            assert_eq!(
                pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"],
                code
            );
            await_capsules(name, 0);
        }
        order(&format!("lose capsule={}", self.start("lost", "Never")));
        let lost = self.kube.await_field("pod/lost", "/status/phase", "Failed");
        assert!(lost["status"]["message"].as_str().unwrap().contains("capsule has gone"));

        order(&format!("lose capsule={}", self.start("again", "Always")));
        self.kube.await_field("pod/again", "/status/containerStatuses/0/restartCount", 1);
        let again = self.kube.await_field("pod/again", "/status/containerStatuses/0/ready", true);
        assert_eq!(
            again["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"],
            137
        );
    }

    fn check_an_unsteady_cloud(&self) {
        // The first request is lost, and the second is carried out though it seems not to be.
        for (name, status) in [("lossy", 503), ("slow", 504)] {
            let before = order("state")["made"].as_u64().unwrap();
            order(&format!("fail method=POST status={status} times=1"));
            self.start(name, "Always");
            assert_eq!(order("state")["made"], before + 1);
        }
        let before = self.kube.get("pod/web")["status"].take();
        order("fail method=GET status=503 times=100000");
        await_text(&self.kube, UNAVAILABLE, "ProviderUnavailable");
        await_text(&self.kube, "describe pod web", "cannot list Zun's capsules");
        assert_eq!(self.kube.get("pod/web")["status"], before);
        order("fail method=GET status=503 times=0");
        await_kubectl(&self.kube, UNAVAILABLE, |reason| reason == "ProviderAvailable");
    }

    /// The next process logs in with an application credential, from clouds.yaml.
    fn check_a_restart(&self, daemon: Daemon) {
        let web = await_capsules("web", 1);
        let (cluster, _) = web["labels"]["berth/owner"].as_str().unwrap().split_once('/').unwrap();
        drop(daemon);
        // The API server makes it again, with another uid.
        self.kube.run("delete service kubernetes --wait=false");
        self.kube.run("delete pod slow --force --grace-period=0");
        for owner in ["other/worker", &format!("{cluster}/other"), ""] {
            let labels = json!({"berth/owner": owner, "berth/pod-uid": "none", "berth/pod": "default/alien"});
            order(&format!("plant labels={labels}"));
        }
        await_capsules("alien", 3);
        let (made, before) =
            (order("state")["made"].take(), self.kube.get("pod/web")["status"].take());

        let credential = std::fs::read(self.folder.join("credential.json")).unwrap();
        let credential: Value = serde_json::from_slice(&credential).unwrap();
        let auth = json!({"auth_url": "http://127.0.0.1:5000/v3", "application_credential_id": credential["id"],
            "application_credential_secret": credential["secret"]});
        let clouds = format!("clouds:\n  lab:\n    region_name: one\n    auth: {auth}\n");
        std::fs::write(self.folder.join("clouds.yaml"), clouds).unwrap();
        let mut next = node(&self.host, &self.folder.join("node.conf"), FLAGS);
        let _daemon = Daemon::start(next.env("OS_CLOUD", "lab").current_dir(&self.folder));
        await_capsules("slow", 0);
        self.kube.run("delete pod lossy");
        assert_eq!(order("state")["made"], made);
        assert_eq!(self.kube.get("pod/web")["status"], before);
        assert_eq!(capsules_of("web"), [web]);
        assert_eq!(capsules_of("alien").len(), 3);
    }
}
