//! `berth init`, `join` and `reset`, on machines that are network namespaces of one switch.

mod availability;
mod kubeadm;
mod refusals;
mod renewal;
mod sources;

use std::path::PathBuf;
use std::process::Command;

use berth_rig::{eventually, run, sealed, sh};
use serde_json::{Value, json};

use crate::footprint::footprint;
use crate::host::{Host, pod};
use crate::kube::{self, Kube};

/// The sealed host is the workstation, at 192.0.2.254.
pub fn switch() {
    sh("ip link add lab type bridge; ip address add 192.0.2.254/24 dev lab; ip link set lab up");
}

pub struct Machine {
    name: &'static str,
    address: String,
    host: Host,
    programs: PathBuf,
}

impl Machine {
    pub fn new(name: &'static str, number: u8) -> Self {
        let (host, address) = (Host::new(), format!("192.0.2.{number}"));
        sh(&format!(
            "ip netns add {name}; ip link add {name} type veth peer name eth0 netns {name}
            ip link set {name} master lab up; ip -n {name} address add {address}/24 dev eth0
            ip -n {name} link set lo up; ip -n {name} link set eth0 up
            ip -n {name} route add default via 192.0.2.253
            ip netns exec {name} sh -c 'echo 0 >/proc/sys/net/ipv4/ip_forward'"
        ));
        Self { name, address, programs: kube::programs(&host), host }
    }

    /// Runs `program` there, under the machine's host name.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.name));
        let named = r#"hostname "$0"; exec "$@""#;
        command.args(["unshare", "--uts", "sh", "-c", named, self.name, program]);
        command
            .env("BERTH_STATE_DIR", &self.host.state)
            .env("BERTH_CONTROL_PLANE_DIR", &self.programs);
        command.env_remove("BERTH_CACHE_DIR");
        command
    }

    /// `line` may begin with `berth`, as an invitation does.
    pub fn berth(&self, line: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_berth"));
        command.args(line.trim_start_matches("berth ").split_whitespace());
        if line.starts_with("init") || line.contains("join") {
            command.args((!line.contains("--timeout")).then_some("--timeout=3m"));
        }
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let output = self.berth(line).output().unwrap();
        let logs = || {
            sh(&format!(
                "tail -n 12 {}/machine/logs/* 2>&1 | cut -c-400",
                self.host.state.display()
            ))
        };
        assert!(
            output.status.success(),
            "{line}: {}\n{}",
            String::from_utf8_lossy(&output.stderr),
            logs()
        );
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn sh(&self, script: &str) -> String {
        run(self.command("sh").args(["-ec", script]))
    }

    pub fn file(&self, path: &str) -> PathBuf {
        self.host.state.join("machine").join(path)
    }

    /// With a copy of the kubeconfig, which outlives the server.
    pub fn kube(&self) -> Kube {
        let kubeconfig = berth_rig::scratch().join("kubeconfig");
        std::fs::copy(self.file("kubeconfig"), &kubeconfig).unwrap();
        Kube { kubeconfig, programs: self.programs.clone() }
    }

    /// The process of `program`, as the agent has recorded it.
    pub fn pid(&self, program: &str) -> Value {
        let record = std::fs::read(self.file(&format!("run/{program}.process.json"))).unwrap();
        serde_json::from_slice::<Value>(&record).unwrap()["record"]["pid"].take()
    }

    /// All that berth could leave in its network.
    fn network(&self) -> String {
        self.sh(
            "ip -br address | cut -d' ' -f1; ip -4 -br address; ip -4 route show table all; ip rule
            nft --stateless list ruleset; cat /proc/sys/net/ipv4/ip_forward",
        )
    }
}

/// Starts a web server on `node`, and returns the pod.
fn serve(kube: &Kube, node: &str) -> Value {
    let (name, script) =
        (format!("on-{node}"), format!("echo {node} >/tmp/index.html; echo up; httpd -f -h /tmp"));
    let mut pod = pod(&name, &script, json!({"nodeName": node, "restartPolicy": "Always"}));
    pod["metadata"]["labels"] = json!({"on": node});
    kube.apply(pod);
    kube.await_field(&format!("pod/{name}"), "/status/phase", "Running")
}

/// Waits until kubectl, with `arguments`, prints `expected`.
#[track_caller]
fn await_output(kube: &Kube, arguments: &str, expected: &str) {
    eventually(&format!("{arguments} to print {expected:?}"), || {
        let mut kubectl = kube.kubectl(&arguments.split(' ').collect::<Vec<_>>());
        match crate::host::parts(kubectl.output().unwrap()) {
            (0, said, _) if said.trim() == expected => Ok(()),
            other => Err(format!("{other:?}")),
        }
    });
}

/// The container is the one that it was, and still runs.
#[track_caller]
fn assert_undisturbed(kube: &Kube, pod: &Value) {
    let name = pod["metadata"]["name"].as_str().unwrap();
    await_output(kube, &format!("exec {name} -- wget -qO- 127.0.0.1"), &name[3..]);
    let state = |pod: &Value| {
        ["containerID", "state"].map(|key| pod["status"]["containerStatuses"][0][key].clone())
    };
    assert_eq!(
        state(&kube.await_field(&format!("pod/{name}"), "/status/phase", "Running")),
        state(pod)
    );
}

#[test]
fn machines_make_a_cluster_and_leave_it_without_a_trace() {
    sealed(|| {
        switch();
        let [server, worker, other] =
            [("s1", 1), ("w1", 11), ("w2", 12)].map(|(name, number)| Machine::new(name, number));
        let everything =
            || [footprint(), server.network(), worker.network(), other.network()].concat();
        let before = everything();
        refusals::before_init(&server);

        assert!(server.run("init --pool front").contains("/machine/kubeconfig get nodes"));
        let (kube, invitation) = (server.kube(), server.run("token"));
        refusals::before_join(&server, &worker, &invitation);
        worker.run(&format!("{invitation} --pool back --node-label node.kubernetes.io/disk=ssd"));
        refusals::after_join(&server, &worker, &other, &invitation);
        let labels = kube.get("node/w1")["metadata"]["labels"].take();
        assert_eq!([&labels["berth/pool"], &labels["node.kubernetes.io/disk"]], ["back", "ssd"]);
        assert_eq!(
            kube.run("get nodes -l node-role.kubernetes.io/control-plane -o name"),
            "node/s1\n"
        );

        // Across machines, by a Service's name, with logs and exec under a verified certificate.
        let pods = ["s1", "w1"].map(|node| serve(&kube, node));
        kube.run("expose pod on-s1 --port=80");
        await_output(&kube, "exec on-w1 -- timeout 5 wget -qO- on-s1", "s1");
        await_output(&kube, "logs on-w1", "up");

        // Run again, they change nothing. With a new setting, they restart no pod.
        let programs = || [server.pid("kube-apiserver"), server.pid("node"), worker.pid("node")];
        let running = programs();
        server.run("init");
        worker.run(&invitation);
        assert_eq!(programs(), running);
        worker.run("join --node-label rack=2");
        assert_eq!(kube.get("node/w1")["metadata"]["labels"]["rack"], "2");
        assert_ne!(programs()[2], running[2]);
        pods.iter().for_each(|pod| assert_undisturbed(&kube, pod));

        for machine in [&worker, &server, &server] {
            machine.run("reset --yes");
            assert!(!machine.file("").exists() && !machine.host.state.join("node").exists());
        }
        eventually("all to be as it was", || {
            Some(everything())
                .filter(|now| *now != before)
                .map_or(Ok(()), |now| Err(format!("{before}\nhas become\n{now}")))
        });
    });
}

#[test]
#[ignore = "it runs two more control planes: run make test-machines"]
fn tenants_span_machines() {
    sealed(|| {
        switch();
        let [server, shared, reserved] =
            [("s1", 1), ("w1", 11), ("w2", 12)].map(|(name, number)| Machine::new(name, number));
        server.run("init --tenants red,blue");
        let invitation = server.run("token");
        shared.run(&invitation);
        reserved.run(&format!("{invitation} --tenants blue"));
        let tenant = |name| Kube {
            kubeconfig: server.file(&format!("tenants/{name}/kubeconfig")),
            programs: server.programs.clone(),
        };
        let (red, blue) = (tenant("red"), tenant("blue"));
        await_output(&blue, "get nodes -o jsonpath={.items[*].metadata.name}", "s1 w1 w2");
        await_output(&red, "get nodes -o jsonpath={.items[*].metadata.name}", "s1 w1");

        let pods = ["s1", "w2"].map(|node| serve(&blue, node));
        blue.run("expose pod on-s1 --port=80");
        await_output(&blue, "exec on-w2 -- timeout 5 wget -qO- on-s1", "s1");
        for pod in ["on-s1", "on-w2"] {
            await_output(&blue, &format!("exec {pod} -- nc -w5 kubernetes 443 -e true"), "");
        }

        // A change to the cluster's settings reaches every machine, and restarts no tenant's pod.
        let daemon = reserved.pid("node");
        server.run("init --api-name api.lab --tenants red,blue");
        eventually("the worker to follow", || {
            (reserved.pid("node") != daemon).then_some(()).ok_or(String::new())
        });
        pods.iter().for_each(|pod| assert_undisturbed(&blue, pod));
        assert!(
            sh(&format!("openssl x509 -text -in {}", server.file("pki/api.crt").display()))
                .contains("DNS:api.lab")
        );

        // The tenants move to another machine by a snapshot, and their pods elsewhere run on.
        let (heir, file) = (Machine::new("s2", 2), berth_rig::scratch().join("snapshot"));
        blue.run("create configmap kept");
        server.run(&format!("snapshot save {}", file.display()));
        server.run("reset --yes");
        heir.run(&format!("snapshot restore {}", file.display()));
        let invitation = heir.run("token");
        [&shared, &reserved].iter().for_each(|machine| _ = machine.run(&invitation));
        let blue = Kube { kubeconfig: heir.file("tenants/blue/kubeconfig"), ..blue };
        await_output(&blue, "get configmap kept -o name", "configmap/kept");
        assert_undisturbed(&blue, &pods[1]);
        await_output(&blue, "exec on-w2 -- nc -w5 kubernetes 443 -e true", "");

        for machine in [&reserved, &shared, &heir] {
            machine.run("reset --yes");
            // The kernel takes a router's link away a moment after its namespace.
            eventually("its links to go", || {
                match machine.sh("nft list tables; ip -br link | grep -v -e ^lo -e ^eth0 || true") {
                    left if left.is_empty() => Ok(()),
                    left => Err(left),
                }
            });
        }
        assert_eq!(
            sh(&format!("grep -c {} /proc/self/mounts || true", std::env::temp_dir().display())),
            "0\n"
        );
    });
}
