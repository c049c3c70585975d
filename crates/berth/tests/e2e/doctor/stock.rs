//! The doctor on upstream's kubelet and containerd, with real pods held up by real faults.

use berth_rig::run;
use serde_json::{Value, json};

use super::{BERTH, expect};
use crate::cases::StockNode;
use crate::host::{feed, pod, succeeded};

struct Patient(StockNode);

impl Patient {
    /// Runs `script` on the node, in the folder of its settings.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        run(self.0.command("run").args(["sh", "-ec", &format!("cd $HOME; {script}")]))
    }

    fn apply(&self, pods: impl IntoIterator<Item = Value>) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(pods)});
        succeeded(feed(
            self.0.command("run").args(["kubectl", "apply", "-f", "-"]),
            list.to_string(),
        ));
    }

    fn clear(&self) {
        // A forced deletion would free its address later, in the middle of the next check.
        self.sh("kubectl delete pods --all --grace-period=1 --timeout=120s");
    }

    #[track_caller]
    fn expect(&self, flag: &str, expected: &[&[&str]]) {
        let doctor = || {
            let mut command = self.0.command("run");
            command.args([BERTH, "doctor", flag]);
            command
        };
        expect(doctor, expected);
    }
}

fn sleeper(name: &str) -> Value {
    pod(name, "sleep 600", json!({}))
}

#[test]
#[ignore = "needs the stock node: run `make test-doctor`"]
fn explains_the_stock_node() {
    let node = Patient(StockNode::start());
    node.apply([sleeper("well")]);
    node.sh("kubectl wait pod/well --for=condition=Ready --timeout=60s");
    node.expect("-A", &[]);
    node.expect("--host", &[]);

    mistakes_in_pods(&node);
    leaked_leases(&node);
    crashing_agent(&node);

    node.sh("sysctl -qw net.ipv4.ip_forward=0; iptables-nft -A INPUT -i cni0 -j REJECT");
    let firewall: &[&str] = &["host-firewall-rejects-pod-traffic", "API server", "chain INPUT"];
    node.expect("--host", &[&["host-ip-forward-off"], firewall]);
    node.sh("sysctl -qw net.ipv4.ip_forward=1; iptables-nft -F INPUT");

    node.sh(r#"printf '#!/lib/absent\n' >cni/bin/plugin; chmod +x cni/bin/plugin
        echo '{"cniVersion": "1.0.0", "name": "broken", "type": "plugin"}' >cni/conf/00.conf"#);
    node.expect("--host", &[&["cni-binary-missing-loader", "/lib/absent"]]);
    node.apply((0..9).map(|at| sleeper(&format!("web-{at}"))));
    node.expect("-A", &[&["cni-binary-missing-loader | confirmed", "9 pods"]]);

    run(node.0.command("kill").arg("containerd"));
    node.expect("--host", &[&["cri-socket-unreachable | confirmed", "is down"]]);
    node.sh(r#"rm cni/conf/00.conf; sed -i 's/^disabled_plugins = ./&"io.containerd.grpc.v1.cri", /' containerd.toml"#);
    run(node.0.command("start").arg("containerd"));
    node.expect("--host", &[&["cri-plugin-disabled | confirmed", "disabled_plugins"]]);
}

fn mistakes_in_pods(node: &Patient) {
    let with = |name, container: Value| pod(name, "sleep 600", json!({"container": container}));
    let probe = json!({"tcpSocket": {"port": 80}, "periodSeconds": 1});
    let volume = json!({"volumes": [{"name": "keys", "secret": {"secretName": "keys"}}],
        "container": {"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}});
    let memory = json!({"container": {"command": ["sh", "-c", "exec tail /dev/zero"],
        "resources": {"limits": {"memory": "32Mi"}}}});
    node.apply([
        with("far", json!({"image": "127.0.0.1:1/web:1"})),
        with("never", json!({"image": "localhost/absent:1", "imagePullPolicy": "Never"})),
        with("lost", json!({"command": ["absent"]})),
        with("root", json!({"securityContext": {"runAsNonRoot": true}})),
        with("deaf", json!({"readinessProbe": probe})),
        with("tiny", json!({"resources": {"limits": {"memory": "128m"}}})),
        pod("locked", "true", volume),
        pod("hungry", "", memory),
        pod("picky", "true", json!({"nodeSelector": {"disk": "ssd"}})),
        pod("crashing", "echo the gizmo broke; exit 3", json!({"restartPolicy": "Always"})),
    ]);
    node.expect(
        "-A",
        &[
            &["registry-unreachable", "default/far"],
            &["image-not-found", "localhost/absent:1"],
            &["command-not-found", "default/lost"],
            &["user-unusable", "default/root"],
            &["probe-failing", "readiness", "connection refused"],
            &["memory-limit-in-millibytes", "128Mi"],
            &["config-missing", "keys"],
            &["container-out-of-memory", "32Mi"],
            &["pod-unschedulable", "lacks the label disk=ssd"],
            &["unknown", "exits with 3", "the gizmo broke"],
        ],
    );
    node.clear();
}

fn leaked_leases(node: &Patient) {
    node.sh("cd /var/lib/cni/networks/pods
        for last in $(seq 2 254); do [ -e 10.244.0.$last ] || echo gone >10.244.0.$last; done");
    node.apply([sleeper("late-0"), sleeper("late-1")]);
    node.expect("--host", &[&["ipam-leaked-leases | confirmed", "belong to no sandbox"]]);
    node.expect("-A", &[&["ipam-leaked-leases | confirmed", "2 pods", "of its 253 addresses"]]);
    node.clear();
    node.sh("cd /var/lib/cni/networks/pods; rm $(grep -lx gone 10.*)");
}

/// flannel's plugin and agent cannot be had, so scripts say what they would.
fn crashing_agent(node: &Patient) {
    node.sh(r#"cat >cni/bin/flannel <<'END'
#!/bin/sh
[ "$CNI_COMMAND" = ADD ] || exit 0
echo '{"code": 999, "msg": "open /run/flannel/subnet.env: no such file or directory"}'; exit 1
END
        chmod +x cni/bin/flannel
        echo '{"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel"}' >cni/conf/00.conf"#);
    node.expect("--host", &[&["leftover-cni-config | suspected", "00.conf"]]);
    node.apply((0..3).map(|at| sleeper(&format!("app-{at}"))));
    node.expect("-A", &[&["leftover-cni-config | confirmed", "3 pods"]]);
    let script = "echo Failed to check br_netfilter; exit 1";
    node.apply([pod("kube-flannel", script, json!({"hostNetwork": true}))]);
    node.expect(
        "app-1",
        &[&["br-netfilter-not-loaded", "default/kube-flannel", "holds up 3 pods"]],
    );
    node.clear();
    node.sh("rm cni/conf/00.conf");
}
