//! `berth doctor --host` beside a real containerd, with one fault after another.

use std::net::UdpSocket;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use berth_rig::{eventually, require, scratch, sealed, sh};

use super::{BERTH, doctor, expect};

const CONTAINERD: &str = r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/run/node/bin"
  conf_dir = "/run/node/net.d"
"#;
const NETWORK: &str = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge",
  "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}"#;
const SOCKET: &str = "/run/containerd/containerd.sock";

struct Containerd(Child);

impl Containerd {
    fn start(config: &str) -> Self {
        std::fs::write("/run/node/containerd.toml", config).unwrap();
        let mut command = require("containerd", "containerd");
        command.args(["--config", "/run/node/containerd.toml"]).stderr(Stdio::null());
        let containerd = Self(command.spawn().unwrap());
        let connect =
            || std::os::unix::net::UnixStream::connect(SOCKET).map_err(|it| it.to_string());
        eventually("containerd to listen", connect);
        containerd
    }
}

impl Drop for Containerd {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn examine() -> Command {
    doctor(&["--host"])
}

/// The host has that one finding between the two scripts.
#[track_caller]
fn check(injury: &str, expected: &[&str], cure: &str) {
    sh(&format!("cd /run/node; {injury}"));
    expect(examine, &[expected]);
    sh(&format!("cd /run/node; {cure}"));
}

/// Answers every question with one record, which the doctor does not read.
fn serve_wildcard(address: &str) {
    let socket = UdpSocket::bind((address, 53)).unwrap();
    std::thread::spawn(move || {
        let mut message = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut message) {
            (message[2], message[7]) = (0x81, 1);
            socket.send_to(&message[..length], client).unwrap();
        }
    });
}

#[test]
fn finds_each_fault_of_a_containerd_node() {
    sealed(|| {
        let warnings = expect(examine, &[]);
        assert!(warnings.contains("no kubelet, container runtime or berth node"), "{warnings}");

        assert!(Path::new("/usr/lib/cni/bridge").exists(), "install containernetworking-plugins");
        sh("mkdir -p /run/node/bin /run/node/net.d /var/lib/kubelet /var/lib/cni/networks/pods
            cd /run/node; ln -s /usr/lib/cni/bridge /usr/lib/cni/host-local bin/
            echo 'resolvConf: /run/node/resolv.conf' >/var/lib/kubelet/config.yaml
            echo nameserver 198.51.100.1 >resolv.conf
            ip link add cni0 up type bridge; ip address add 10.244.0.1/24 dev cni0
            sysctl -qw net.ipv4.ip_forward=1");
        // Whether br_netfilter is loaded is up to the real host, so this one shows its own.
        sh("mkdir /run/node/net; cd /run/node/net; mkdir bridge ipv4
            echo 1 >bridge/bridge-nf-call-iptables
            mount --bind /proc/sys/net/ipv4 ipv4; mount --rbind . /proc/sys/net");
        let containerd = Containerd::start(CONTAINERD);
        expect(examine, &[&["cni-config-missing", "/run/node/net.d"]]);
        std::fs::write("/run/node/net.d/10-pods.conflist", NETWORK).unwrap();
        assert_eq!(expect(examine, &[]), "");

        plugins();
        network();
        resolver();
        check(
            "cp /var/lib/kubelet/config.yaml .; echo 'cgroupDriver: systemd' >>/var/lib/kubelet/config.yaml",
            &["cgroup-driver-mismatch", "the kubelet uses systemd"],
            "cp config.yaml /var/lib/kubelet/",
        );

        let copy = scratch().join("berth");
        sh(&format!("cp {BERTH} {0}; chmod 755 {0} $(dirname {0})", copy.display()));
        let as_nobody = || {
            let mut command = Command::new("setpriv");
            command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(&copy);
            command.args(["doctor", "--host"]);
            command
        };
        let warnings = expect(
            as_nobody,
            &[&["cri-socket-unreachable", "closed to this user", "0:0 with the mode 660"]],
        );
        assert!(warnings.contains("the firewall was not checked"), "{warnings}");

        drop(containerd);
        // What it was started with is gone with it, and with it the place of the network's config.
        expect(examine, &[&["cri-socket-unreachable | confirmed", "is down", SOCKET]]);
        let containerd =
            Containerd::start(&CONTAINERD.replace(r#"= ["#, r#"= ["io.containerd.grpc.v1.cri", "#));
        expect(
            examine,
            &[&["cri-plugin-disabled | confirmed", "is disabled", "/run/node/containerd.toml"]],
        );
        drop(containerd);
        let wrong =
            "[plugins.\"io.containerd.grpc.v1.cri\".containerd]\nsnapshotter = \"absent\"\n";
        let _containerd = Containerd::start(&format!("{CONTAINERD}{wrong}"));
        expect(examine, &[&["cri-plugin-disabled | confirmed", "failed to load", "absent"]]);
    });
}

fn plugins() {
    check("mv bin/bridge .", &["cni-plugin-not-in-bin-dir", "it is at /usr/lib/cni/bridge"], "");
    let foreign =
        r"cp /bin/true bin/bridge; printf '\026' | dd of=bin/bridge bs=1 seek=18 conv=notrunc";
    check(foreign, &["wrong-architecture-plugin"], "");
    let orphan = "sed 's,/ld-linux,/ld-xunil,' /bin/true >bin/bridge";
    check(orphan, &["cni-binary-missing-loader", "ld-xunil"], "mv bridge bin/");
    check("echo { >net.d/00.conf", &["cni-config-invalid", "00.conf"], "");
    check(
        r#"echo '{"name": "old", "type": "flannel"}' >net.d/00.conf; ln -s bridge bin/flannel"#,
        &[
            "leftover-cni-config | suspected",
            "subnet.env",
            "it hides /run/node/net.d/10-pods.conflist",
        ],
        "rm net.d/00.conf",
    );
    check(
        "mkdir /var/lib/cni/results; touch /var/lib/cni/results/pods-1f-eth0",
        &["cni-cache-file-empty", "pods-1f-eth0"],
        "rm -r /var/lib/cni/results",
    );
    check(
        r"cd /var/lib/cni/networks/pods; printf '1f\r\neth0' >10.244.0.7; touch lock; touch -d -1hour *",
        &["ipam-leaked-leases | confirmed", "1 of the 1 leases", "rm 10.244.0.7`"],
        "rm /var/lib/cni/networks/pods/*",
    );
}

fn network() {
    check(
        "sysctl -qw net.ipv4.ip_forward=0",
        &["host-ip-forward-off"],
        "sysctl -qw net.ipv4.ip_forward=1",
    );
    check(
        "sed s/10.244.0/10.9.0/ net.d/10-pods.conflist >net.d/00.conflist",
        &["bridge-has-wrong-address", "10.244.0.0/24", "ip link delete cni0"],
        "rm net.d/00.conflist",
    );
    check(
        "mv net/bridge net/gone",
        &["br-netfilter-not-loaded", "modprobe"],
        "mv net/gone net/bridge",
    );
    check(
        "iptables-nft -A FORWARD -j REJECT --reject-with icmp-host-prohibited",
        &[
            "host-firewall-rejects-pod-traffic | confirmed",
            "rule 1 in the chain FORWARD",
            "-i cni0+",
        ],
        "iptables-nft -F",
    );
}

fn resolver() {
    check("echo nameserver 127.0.0.53 >resolv.conf", &["dns-forward-loop", "127.0.0.53"], "");
    serve_wildcard("198.51.100.1");
    check(
        r"printf 'nameserver 198.51.100.1\r\nsearch corp.test # ours\r\n' >resolv.conf",
        &["dns-search-domain-captures-names | confirmed", "corp.test"],
        "echo nameserver 198.51.100.1 >resolv.conf",
    );
}
