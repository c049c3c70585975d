//! What is refused before anything is changed, and in which words.

use std::net::TcpListener;

use berth_rig::{eventually, sh};

use super::Machine;
use crate::download::failure;
use crate::host::parts;

#[track_caller]
pub fn refused(machine: &Machine, line: &str, words: &[&str]) {
    let was_joined = machine.file("machine.json").exists();
    let said = failure(&mut machine.berth(line));
    assert!(words.iter().all(|word| said.contains(word)), "{words:?} are not all in: {said}");
    assert_eq!(machine.file("machine.json").exists(), was_joined);
}

pub fn before_init(machine: &Machine) {
    refused(machine, "token", &["this machine is in no cluster"]);
    refused(machine, "init --pod-range 192.0.2.0/24", &["would hide a network of this host"]);
    refused(machine, "init --node-ip 192.0.2.99", &["cannot reach this one at 192.0.2.99"]);
    refused(machine, "init --floating-address 192.0.2.254", &["another host has 192.0.2.254"]);
    refused(machine, "init --floating-address 203.0.113.1", &["cannot float", "192.0.2.0/24"]);

    // All at once, each with its fix.
    let network = berth_network::Namespace::open(format!("/run/netns/{}", machine.name)).unwrap();
    let squatter = network.run(|| TcpListener::bind("0.0.0.0:6443")).unwrap().unwrap();
    let words = [
        "nothing would serve Services",
        "--service-proxy",
        "overlaps the service range",
        "6443 is in use",
        "ss -tlpn",
    ];
    refused(
        machine,
        "init --network cni --no-services --pod-range 10.0.0.0/8 --service-range 10.96.0.0/16",
        &words,
    );
    drop(squatter);

    // As on Raspberry Pi OS.
    let hidden = "mount -t tmpfs tmpfs /sys/fs/cgroup; mkdir /sys/fs/cgroup/unified; \"$0\" init";
    let mut bare = machine.command("unshare");
    let said = failure(bare.args(["--mount", "sh", "-ec", hidden, env!("CARGO_BIN_EXE_berth")]));
    assert!(said.contains("this host has no") && said.contains("cgroup"), "{said}");
    assert!(!machine.file("").exists());

    let others = machine.host.state.join("node");
    std::fs::create_dir(&others).unwrap();
    refused(machine, "init", &["holds another node's pods and volumes"]);
    std::fs::remove_dir(others).unwrap();

    // A start that fails is undone, and leaves its logs.
    refused(
        machine,
        "init --control-plane-arg etcd:--no-such-flag",
        &["etcd keeps exiting", "etcd.log"],
    );
    assert_eq!(sh(&format!("ls {}", machine.file("").display())), "logs\n");
}

pub fn before_join(server: &Machine, worker: &Machine, invitation: &str) {
    let words: Vec<_> = invitation.split_whitespace().collect();
    let [_, _, address, _, token, _, hash] = words[..] else { panic!("{invitation}") };
    let with = |old: &str, new: &str| invitation.replace(old, new);
    refused(
        worker,
        &with(&token[7..], "0123456789abcdef"),
        &["is wrong, or has expired", "berth token"],
    );
    refused(
        worker,
        &with(hash, &format!("sha256:{}", "0".repeat(64))),
        &["not the cluster that --ca-hash names", hash],
    );
    refused(worker, &with(address, "192.0.2.254"), &["cannot reach 192.0.2.254:6443"]);
    refused(worker, &format!("{invitation} --network cni"), &["the cluster's network is builtin"]);
    refused(
        worker,
        &format!("{invitation} --server-key {}", "0".repeat(64)),
        &["the token is for workers"],
    );

    // With a contradiction, so that it cannot join while the token is still good.
    let brief = format!("{} --network cni", server.run("token --ttl 1s"));
    eventually("the token to expire", || match failure(&mut worker.berth(&brief)) {
        said if said.contains("is wrong, or has expired") => Ok(()),
        said => Err(said),
    });
    assert!(!worker.file("").exists());
}

pub fn after_join(server: &Machine, worker: &Machine, other: &Machine, invitation: &str) {
    refused(
        other,
        &format!("{invitation} --node-name w1"),
        &["another machine, 192.0.2.11, is in the cluster as w1"],
    );
    refused(
        other,
        &format!("{invitation} --node-label node-role.kubernetes.io/edge="),
        &["kubectl label"],
    );
    refused(worker, "join --pool front", &["may not give itself the label berth/pool=front"]);
    eventually("the policy to hold", || {
        let relabel = ["label", "node", "w1", "tenant.berth/red=", "--dry-run=server"];
        let mut kubectl = server.kube().kubectl(&relabel);
        let said = parts(
            kubectl.args(["--as=system:node:w1", "--as-group=system:nodes"]).output().unwrap(),
        );
        said.2.contains("only an administrator may change").then_some(()).ok_or(format!("{said:?}"))
    });
    refused(worker, "init", &["this machine is a worker", "berth reset"]);
    refused(worker, "token", &["only a server can make a token"]);
    refused(
        server,
        "init --pod-range 10.200.0.0/16",
        &["podRange is 10.244.0.0/16, and cannot change"],
    );
    assert_eq!(worker.berth("reset").output().unwrap().status.code(), Some(2));
}
