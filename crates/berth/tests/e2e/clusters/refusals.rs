//! Requests that cannot be met, none of which costs a control plane.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use berth_rig::{require, scratch, sealed, sh};

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, parts};
use crate::kube::programs;

#[test]
fn what_cannot_work_is_refused_with_its_reason_before_anything_is_made() {
    sealed(|| {
        let (host, folder) = (Host { state: scratch() }, scratch());
        let programs = programs(&host);
        fs::write(folder.join("typo.yaml"), "nodes: 2\nprots: [80:80]\n").unwrap();
        sh("mkdir ~/.kube; echo 'users: [' >~/.kube/config; ip route add 10.7.1.0/24 dev eth0");
        let _taken = TcpListener::bind("0.0.0.0:8080").unwrap();
        let before = footprint();
        let check = |command: &mut Command, status, reason: &str| {
            command.env("BERTH_CONTROL_PLANE_DIR", &programs).env("BERTH_STATE_DIR", &host.state);
            let (found, _, said) = parts(command.current_dir(&folder).output().unwrap());
            assert!(found == status && said.contains(reason), "{command:?}: {found}: {said}");
        };

        for (flags, status, reason) in [
            ("--config typo.yaml", 2, r#"typo.yaml:2: prots: unknown key; did you mean "ports"?"#),
            ("--config absent.yaml", 2, "absent.yaml: cannot read"),
            ("--nodes 0", 2, "from 1 to 253 nodes"),
            ("--volume absent:/data", 2, "cannot map absent"),
            ("--node-label a=b@node-1", 2, "there is no node-1"),
            ("--nodes 3 --pod-range 10.8.0.0/23", 2, "has a /24 for 2 of 3 nodes"),
            ("--pod-range 10.8.0.0/16 --service-range 10.8.9.0/24", 2, "overlaps the service"),
            ("--pod-range 10.7.0.0/16", 1, "the host has a route to 10.7.1.0/24"),
            ("--service-range 198.51.100.0/26", 1, "would hide a network of this host"),
            ("--port 8080:80", 1, "the port 127.0.0.1:8080 is in use"),
            ("--port 9090:80 --port 0.0.0.0:9090:81", 1, "is given twice"),
            ("--port 192.0.2.1:9090:80", 1, "cannot listen on 192.0.2.1:9090"),
            ("--merge-kubeconfig", 1, "config, so it is left as it is"),
        ] {
            check(host.berth(&["cluster", "create", "dev"]).args(flags.split(' ')), status, reason);
        }
        for (capability, name) in [("-sys_admin", "CAP_SYS_ADMIN"), ("-net_admin", "CAP_NET_ADMIN")]
        {
            let mut command = require("setpriv", "util-linux");
            command.args(["--bounding-set", capability, "--inh-caps", capability]);
            check(command.args([env!("CARGO_BIN_EXE_berth"), "cluster", "create", "dev"]), 1, name);
        }
        for words in ["start dev", "stop dev", "add-node dev", "logs dev out"] {
            check(host.berth(&["cluster"]).args(words.split(' ')), 1, "no cluster named dev");
        }
        let role = "--node-labels=node-role.kubernetes.io/edge=";
        check(&mut host.berth(&["node", "--kubeconfig=a", role]), 2, "kubectl label node");

        assert!(!host.state.join("clusters").exists());
        assert_eq!(sh("cat ~/.kube/config"), "users: [\n");
        assert_leaves(&before);
    });
}
