//! Virtual machines as pods, with real guests under software emulation.

mod alone;
mod controls;
mod debian;
mod disks;
mod plugins;
mod seeds;
mod storage;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use berth_rig::guest::{READY, SMALL};
use berth_rig::{eventually, require, run, scratch, sealed};
use serde_json::{Value, json};

use crate::host::{Host, feed, kill, parts, pids, pod, succeeded};
use crate::kube::Kube;
use crate::streams::Listener;

/// A pod that boots the small guest. `patch` is as for [`pod`].
pub fn vm(name: &str, annotations: Value, patch: Value) -> Value {
    let mut vm = pod(name, "", patch);
    vm["metadata"] = json!({"name": name, "labels": {"app": name}, "annotations": annotations});
    vm["spec"]["runtimeClassName"] = "vm".into();
    let container = vm["spec"]["containers"][0].as_object_mut().unwrap();
    container.remove("command");
    container.insert("image".into(), SMALL.name.into());
    container.entry("resources").or_insert(json!({"limits": {"memory": "128Mi"}}));
    vm
}

pub fn host_with_guest() -> Host {
    require("qemu-system-x86_64", "qemu-system-x86");
    let host = Host::new();
    run(host.berth(&["image", "import"]).arg(SMALL.archive()));
    host
}

#[track_caller]
fn await_text(expected: &str, read: impl Fn() -> Output) -> String {
    eventually(expected, || match parts(read()) {
        (_, output, _) if output.contains(expected) => Ok(output),
        (_, output, errors) => Err(output + &errors),
    })
}

/// A private key, with its public one beside it.
fn new_key() -> PathBuf {
    let key = scratch().join("key");
    run(require("ssh-keygen", "openssh-client").args(["-qted25519", "-N", "", "-f"]).arg(&key));
    key
}

/// The arguments for ssh to log in to the guest of `pod`.
fn ssh(key: &Path, user: &str, pod: &Value) -> Vec<String> {
    let options = "-F/dev/null -oBatchMode=yes -oConnectTimeout=50 -oStrictHostKeyChecking=no \
        -oUserKnownHostsFile=/dev/null";
    let login = format!("{user}@{}", pod["status"]["podIP"].as_str().unwrap());
    options.split(' ').map(String::from).chain([format!("-i{}", key.display()), login]).collect()
}

/// A cluster, and a key to its guests.
struct Lab {
    host: Host,
    kube: Kube,
    key: PathBuf,
}

impl Lab {
    fn new(flags: &[&str]) -> Self {
        let (host, key) = (host_with_guest(), new_key());
        Self { kube: Kube::create_with(&host, flags), host, key }
    }

    fn public_key(&self) -> String {
        std::fs::read_to_string(self.key.with_extension("pub")).unwrap()
    }

    fn kubectl(&self, arguments: &str) -> Output {
        self.kube.kubectl(&Vec::from_iter(arguments.split(' '))).output().unwrap()
    }

    fn on_node(&self, command: &[&str]) -> Command {
        self.host.berth(&[&["cluster", "exec", "dev", "dev-node-0", "--"], command].concat())
    }

    /// Waits until the guest has booted, and returns its pod.
    #[track_caller]
    fn await_boot(&self, name: &str) -> Value {
        eventually(READY, || match parts(self.kubectl(&format!("logs {name}"))).1 {
            log if log.contains(READY) => Ok(()),
            log => Err(log + &self.kube.get(&format!("pod/{name}"))["status"].to_string()),
        });
        self.kube.await_field(&format!("pod/{name}"), "/status/containerStatuses/0/ready", true)
    }

    /// Runs `script` in the guest, from its node.
    #[track_caller]
    fn ssh(&self, name: &str, script: &str) -> String {
        let pod = self.kube.get(&format!("pod/{name}"));
        run(self.on_node(&["ssh"]).args(ssh(&self.key, "root", &pod)).arg(script))
    }

    /// The VM `web` behind a Service of that name, and the container pod `client`.
    fn start_web(&self, patch: Value) -> Value {
        let annotations =
            json!({"VirtletSSHKeys": self.public_key(), "VirtletCPUModel": "host-model"});
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
            "spec": {"selector": {"app": "web"}, "ports": [{"port": 8080, "targetPort": 80}]},
        });
        let client = pod("client", "echo client > /tmp/index.html; httpd -f -h /tmp", json!({}));
        let items = [vm("web", annotations, patch), service, client];
        self.kube.apply(json!({"apiVersion": "v1", "kind": "List", "items": items}));
        self.await_boot("web")
    }

    fn fetch_page(&self) -> Output {
        self.kubectl("exec client -- timeout 2 wget -qO- web:8080")
    }

    /// A container reaches the guest through its Service, and the guest has all that its pod has.
    fn check_network(&self, web: &Value) {
        await_text("hello from web\n", || self.fetch_page());
        let client = self.kube.get("pod/client")["status"]["podIP"].take();
        let script = format!(
            "cat /sys/class/net/eth0/mtu; wget -qO- {}; ip -o -4 a; nslookup -type=a web.default.svc.cluster.local; cat /etc/resolv.conf",
            client.as_str().unwrap()
        );
        let seen = self.ssh("web", &script);
        let mtu = self.kube.run("exec client -- cat /sys/class/net/eth0/mtu");
        assert!(seen.starts_with(&format!("{mtu}client\n")), "{seen}");
        let service = self.kube.get("service/web")["spec"]["clusterIP"].take();
        for expected in [
            format!("inet {}/", web["status"]["podIP"].as_str().unwrap()),
            format!("Address: {}", service.as_str().unwrap()),
            "search default.svc.cluster.local svc.cluster.local cluster.local".into(),
        ] {
            assert!(seen.contains(&expected), "no {expected:?} in {seen}");
        }
    }
}

#[test]
fn a_vm_is_a_pod_of_a_cluster() {
    sealed(|| {
        let lab = Lab::new(&[]);
        lab.kube.run("create secret generic motto --from-literal=words=ahoy");
        let probe = json!({"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 30});
        let web = lab.start_web(json!({
            "terminationGracePeriodSeconds": 600,
            "volumes": [
                {"name": "scratch", "emptyDir": {"sizeLimit": "16Mi"}},
                {"name": "motto", "secret": {"secretName": "motto"}},
            ],
            "container": {
                "stdin": true,
                "tty": true,
                "resources": {"limits": {"cpu": "1500m", "memory": "160Mi"}, "requests": {"cpu": "100m"}},
                "readinessProbe": probe,
                "volumeMounts": [
                    {"name": "scratch", "mountPath": "/scratch"},
                    {"name": "motto", "mountPath": "/motto"},
                ],
            },
        }));
        lab.check_network(&web);
        has_what_the_pod_asks(&lab);
        is_confined();
        has_a_console(&lab);
        forwards_a_port(&lab);
        obeys_policy(&lab);
        outlives_its_daemon_and_its_link(&lab, &web);
        controls::check(&lab);

        // The grace period is longer than the test's patience, and the guest is not even running.
        succeeded(controls::berth_vm(&lab, "pause web"));
        let mut follow = lab.kube.kubectl(&["logs", "-f", "web"]);
        let mut follower = follow.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains(READY)));
        lab.kube.run("delete pod web --timeout=60s");
        assert!(lines.any(|line| line.contains("guest: stopping")));
        follower.wait().unwrap();
        assert_eq!(pids(&["-serial", "chardev:console"]), [0; 0]);

        storage::check(&lab);
        seeds::check(&lab);
    });
}

fn has_what_the_pod_asks(lab: &Lab) {
    let script = r#"cat /sys/devices/system/cpu/present
        dmesg | sed -n 's|.*Memory: .*/\(16\)....K available.*|\1|p'
        cd /sys/block; ls -d sd? | wc -l
        disk() { grep -l $1 sd?/device/vpd_pg80 | cut -d/ -f1; }
        cat $(disk scratch)/size
        mkdir /tmp/m; mount -t iso9660 -o ro /dev/$(disk motto) /tmp/m; cat /tmp/m/words"#;
    assert_eq!(lab.ssh("web", script), "0-1\n16\n3\n32768\nahoy");

    let pod = lab.kube.get("pod/web");
    if controls::condition(&pod, "berth/VmRunning")["message"] != "KVM" {
        let events = "get events --field-selector reason=SoftwareEmulation";
        assert!(await_text("no KVM because", || lab.kubectl(events)).contains("host-model"));
    }
    let resize = r#"{"spec":{"containers":[{"name":"main","resources":{"limits":{"cpu":"3"}}}]}}"#;
    lab.kube.run(&format!("patch pod web --subresource=resize -p {resize}"));
    await_text("changes only with the resizePolicy", || lab.kubectl("get pod web -o json"));
}

fn is_confined() {
    let [qemu] = pids(&["-serial", "chardev:console"])[..] else { panic!("not one QEMU") };
    let read = |file| std::fs::read_to_string(format!("/proc/{qemu}/{file}")).unwrap();
    let status = read("status");
    for line in ["Uid:\t65530\t65530", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]
    {
        assert!(status.contains(line), "no {line:?} in {status}");
    }
    assert!(read("cgroup").contains("/pods/burstable/"), "{}", read("cgroup"));
    assert!(read("net/dev").contains("tap0"));
    for hidden in ["etc/passwd", "var", "root", "sys", "proc/sys"] {
        assert!(!PathBuf::from(format!("/proc/{qemu}/root/{hidden}")).exists(), "it sees {hidden}");
    }
}

fn has_a_console(lab: &Lab) {
    succeeded(feed(&mut lab.kube.kubectl(&["attach", "-i", "web"]), "echo $((6 * 7))th\n"));
    await_text("42th", || lab.kubectl("logs web"));
    let (status, _, errors) = parts(lab.kubectl("exec web -- true"));
    assert!(status != 0 && errors.contains("log in with ssh"), "{errors}");
}

fn forwards_a_port(lab: &Lab) {
    let forward = Listener::start(&mut lab.kube.kubectl(&["port-forward", "web", ":80"]));
    let page = run(require("curl", "curl").arg("-sS").arg(forward.address.to_string()));
    assert_eq!(page, "hello from web\n");
}

fn obeys_policy(lab: &Lab) {
    lab.kube.apply(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "shut"},
        "spec": {"podSelector": {"matchLabels": {"app": "web"}}, "policyTypes": ["Ingress"]},
    }));
    eventually("the policy to block the page", || match parts(lab.fetch_page()) {
        (0, page, _) => Err(page),
        _ => Ok(()),
    });
    // The guest still serves, and its node may always ask.
    assert_eq!(lab.ssh("web", "wget -qO- localhost"), "hello from web\n");
    lab.kube.run("delete networkpolicy shut");
    await_text("hello from web", || lab.fetch_page());
}

fn outlives_its_daemon_and_its_link(lab: &Lab, web: &Value) {
    let qemu = pids(&["-serial", "chardev:console"]);
    kill(&["--node-name", "dev-node-0"]);
    await_text("hello from web", || lab.fetch_page());
    let address = web["status"]["podIP"].as_str().unwrap();
    let cut = format!("ip link delete $(ip -o route get {address} | cut -d' ' -f3)");
    run(&mut lab.on_node(&["sh", "-ec", &cut]));
    await_text("hello from web", || lab.fetch_page());
    // The new daemon answers DHCP.
    let lease = lab.ssh("web", "udhcpc -qn -s /bin/true 2>&1");
    assert!(lease.contains(&format!("lease of {address} obtained")), "{lease}");
    assert_eq!(pids(&["-serial", "chardev:console"]), qemu);
}
