//! What a container is given, and what it is kept from.

use berth_rig::{run, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, parts, pod, succeeded};

#[test]
fn a_container_is_confined_by_default() {
    sealed(|| {
        let host = Host::new();
        host.apply(pod("plain", "sleep 600", json!({})));
        host.await_running("plain");
        for (script, expected) in [
            ("hostname; cat /proc/1/comm", "plain\nsh\n"),
            ("ls /sys/class/net", "eth0\nlo\n"),
            ("awk '$2 == \"/\" { print $3 }' /proc/mounts", "overlay\n"),
            ("grep CapEff /proc/1/status", "CapEff:\t00000000a80425fb\n"),
            ("grep CapBnd /proc/self/status", "CapBnd:\t00000000a80425fb\n"),
            ("ls /proc/1/fd", "0\n1\n2\n"),
            ("wc -c </proc/keys; ls /sys/firmware | wc -l", "0\n0\n"),
            ("echo name 2>/dev/null >/proc/sys/kernel/domainname || echo refused", "refused\n"),
            // The loop control device, which it may name and never open.
            (
                "mknod /dev/made c 10 237; cat /dev/made 2>&1 || true",
                "cat: can't open '/dev/made': Operation not permitted\n",
            ),
            ("head -c 3 /dev/zero | wc -c", "3\n"),
            ("echo own >/bin/added; cat /bin/added", "own\n"),
        ] {
            assert_eq!(host.exec("plain", script), expected, "{script}");
        }
        let next = pod("next", "test ! -e /bin/added && echo clean", json!({}));
        assert_eq!(succeeded(host.run(next)), "clean\n");
    });
}

#[test]
fn limits_reach_the_cgroup_and_running_out_of_memory_is_told() {
    sealed(|| {
        let host = Host::new();
        let limited =
            json!({"container": {"resources": {"limits": {"memory": "32Mi", "cpu": "250m"}}}});
        let read = "cd /sys/fs/cgroup; cat memory.max cpu.max 2>/dev/null ||
            { cat memory/memory.limit_in_bytes; echo `cat cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us`; }";
        assert_eq!(
            succeeded(host.run(pod("limits", read, limited.clone()))),
            "33554432\n25000 100000\n"
        );

        let (status, _, stderr) =
            parts(host.run(pod("greedy", "dd if=/dev/zero of=/dev/null bs=128M count=1", limited)));
        assert!(status == 1 && stderr.contains("main exited with 137 (OOMKilled)"), "{stderr}");
    });
}

#[test]
fn a_container_that_cannot_start_says_why() {
    sealed(|| {
        let host = Host::new();
        let files = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "files"},
            "data": {"dos": "#!/bin/sh\r\ntrue\r\n", "python": "#!/usr/bin/python3\n"}});
        let check = |mut container: Value, expected: &str| {
            container["volumeMounts"] = json!([{"name": "files", "mountPath": "/files"}]);
            let volumes =
                json!([{"name": "files", "configMap": {"name": "files", "defaultMode": 0o755}}]);
            let pod = pod("broken", "true", json!({"container": container, "volumes": volumes}));
            let (status, _, stderr) = parts(host.run(format!("{files}\n{pod}")));
            assert!(status == 1 && stderr.contains(expected), "{stderr}");
        };
        check(
            json!({"command": ["absent"]}),
            "128 (StartError): \"absent\": executable file not found in $PATH",
        );
        check(
            json!({"command": ["/files/dos"]}),
            "the #! line of /files/dos ends in a carriage return",
        );
        check(
            json!({"command": ["/files/python"]}),
            "exists, but its interpreter /usr/bin/python3 does not. Evidence: its first line is #!",
        );
        check(
            json!({"resources": {"limits": {"memory": "128m"}}}),
            "MemoryLimitInMillibytes: the memory limit 128m",
        );
        check(json!({"image": "UPPER/Case"}), "InvalidImageName");
        check(json!({"image": "absent:1", "imagePullPolicy": "Never"}), "ErrImageNeverPull");
    });
}

#[test]
fn logs_are_in_the_cri_format_and_rotate() {
    sealed(|| {
        let host = Host::new();
        // 12 MB with the prefixes, which is a file and a bit.
        host.apply(pod("chatty", "seq 260000", json!({})));
        host.await_field("chatty", "/status/phase", "Succeeded");
        let logs = format!("cd {}/run/pods/*/containers/main", host.state.display());
        assert_eq!(sh(&format!("{logs}; ls 0.log*")), "0.log\n0.log.1\n");
        sh(&format!(
            r"{logs}; head -n 1 0.log.1 | grep -Ex '[0-9-]{{10}}T[0-9:]{{8}}\.[0-9]{{9}}Z stdout F 1'"
        ));

        let all: String = (1..=260_000).map(|line| format!("{line}\n")).collect();
        assert!(run(&mut host.berth(&["logs", "chatty"])) == all);
        assert_eq!(run(&mut host.berth(&["logs", "chatty", "--tail", "2"])), "259999\n260000\n");
    });
}

#[test]
fn a_pod_leaves_the_node_under_the_nodes_address() {
    sealed(|| {
        // A neighbour that has no route to the pods.
        sh("ip netns add outside
            ip link add uplink type veth peer name eth0 netns outside
            ip address add 203.0.113.1/24 dev uplink; ip link set uplink up
            ip -n outside address add 203.0.113.2/24 dev eth0; ip -n outside link set eth0 up");
        let mut server = std::process::Command::new("ip");
        server.args([
            "netns",
            "exec",
            "outside",
            env!("CARGO_BIN_EXE_berth"),
            "probe",
            "serve",
            "--requests=1",
        ]);
        let mut server = server.spawn().unwrap();
        let probe = json!({"image": "localhost/berth/probe", "command": null, "args": ["dial", "203.0.113.2:8080", "--wait=50"]});
        let answer = succeeded(Host::new().run(pod("client", "", json!({"container": probe}))));
        assert_eq!(answer, "Hello from sealed at 203.0.113.2, to 203.0.113.1\n");
        assert!(server.wait().unwrap().success());
    });
}
