//! A pod that floods its log, forks without end or never reads its input hurts no other.

use std::io::Write;
use std::process::Stdio;

use berth_rig::{eventually, sealed, sh};
use serde_json::json;

use crate::host::{Host, pod};
use crate::kube::Kube;

const MOST_PROCESSES: usize = 100;

/// Each process that can forks two more, and stays. So it ends at 1,023 even with no limit.
const BOMB: &str = "f() { [ $1 = 0 ] || { f $(($1 - 1)) & f $(($1 - 1)) & }; exec sleep 600; }
    while :; do f 9 & sleep 5; done 2>&1";

#[test]
fn a_pod_beside_bad_neighbours_starts_logs_answers_and_ends() {
    sealed(|| {
        let host = Host::new();
        let mut create = host.berth(&["cluster", "create", "dev", "--no-ingress"]);
        let kube =
            Kube::bring_up(&host, create.env("BERTH_POD_MAX_PIDS", MOST_PROCESSES.to_string()));
        let slow = json!({"resources": {"limits": {"cpu": "200m"}}});
        kube.apply(pod("flood", "yes 'a line of no great length'", json!({"container": slow})));
        kube.apply(pod("bomb", &format!("({BOMB}) & exec sleep 600"), json!({})));
        kube.apply(pod("deaf", "sleep 600", json!({"container": {"stdin": true}})));
        kube.run("wait --for=condition=Ready --timeout=60s pod/flood pod/bomb pod/deaf");

        // Neither is ever read from, so each backs up as far as it can.
        let follow = kube.kubectl(&["logs", "--follow", "flood"]).stdout(Stdio::piped()).spawn();
        let attach = kube.kubectl(&["attach", "-qi", "deaf"]).stdin(Stdio::piped()).spawn();
        let mut clients = [follow.unwrap(), attach.unwrap()];
        let mut input = clients[1].stdin.take().unwrap();
        let writer = std::thread::spawn(move || input.write_all(&vec![b'x'; 64 << 20]));
        let logs = format!("{}/clusters/dev/nodes/*/pods/*/containers/*", host.state.display());
        eventually("the flood's log to have rotated many times", || {
            let found = sh(&format!("ls {logs}"));
            (found.contains("0.log.") && !found.contains("0.log.1\n")).then_some(()).ok_or(found)
        });
        let uid = kube.get("pod/bomb")["metadata"]["uid"].take();
        let cgroup = format!("$(find /sys/fs/cgroup -path '*{}/pids.max')", uid.as_str().unwrap());
        assert_eq!(sh(&format!("cat {cgroup}")).trim(), MOST_PROCESSES.to_string());
        eventually("the bomb to meet its limit", || {
            let said = kube.run("logs bomb");
            said.contains("can't fork").then_some(()).ok_or(said)
        });

        kube.apply(pod("good", "seq 1000; sleep 600", json!({})));
        kube.run("wait --for=condition=Ready --timeout=60s pod/good");
        assert_eq!(kube.run("exec good -- echo here"), "here\n");
        eventually("its whole log", || {
            (kube.run("logs good") == sh("seq 1000")).then_some(()).ok_or(String::new())
        });
        let used: usize =
            sh(&format!("du -cm {logs} | tail -n 1 | cut -f 1")).trim().parse().unwrap();
        assert!(used <= 60, "the logs take {used} MiB");
        assert!(!writer.is_finished(), "the node has taken input that the pod never read");

        kube.run("delete pods good flood bomb deaf --timeout=60s");
        for client in &mut clients {
            client.kill().and_then(|()| client.wait()).unwrap();
        }
    });
}
