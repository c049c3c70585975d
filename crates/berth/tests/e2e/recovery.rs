//! Containers outlive the daemon and the keeper, and what a crash or a reboot leaves is put right.

use berth_rig::{eventually, run, sealed, sh};
use serde_json::{Value, json};

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, kill, pids, pod};

const DAEMON: &[&str] = &["daemon"];
const KEEPER: &[&str] = &["berth", "keeper"];

/// Counts aloud until `/tmp/exit` appears, then exits with what that file holds.
pub const COUNT: &str = "i=0; until [ -s /tmp/exit ]; do echo $i; i=`expr $i + 1`; sleep 0.01; done; exit `cat /tmp/exit`";

fn container(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

/// Waits for the log to grow, and checks that it has no gap.
pub fn await_counting(host: &Host, name: &str) {
    let lines = || {
        let log = run(&mut host.berth(&["logs", name]));
        assert!(log.lines().enumerate().all(|(index, line)| line == index.to_string()), "{log}");
        log.lines().count()
    };
    let before = lines();
    eventually("the log to grow", || (lines() > before + 2).then_some(()).ok_or(String::new()));
}

/// Has the container exit without the help of a daemon, and waits until it has.
pub fn finish(marker: &str, code: u8) {
    let script = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/root/etc/hostname"))
            .is_ok_and(|name| name.trim() == marker)
    };
    let shells = || pids(&["sh", "-c"]).into_iter().filter(script).collect::<Vec<_>>();
    std::fs::write(format!("/proc/{}/root/tmp/exit", shells()[0]), code.to_string()).unwrap();
    eventually("it to exit", || shells().is_empty().then_some(()).ok_or(String::new()));
}

#[test]
fn a_new_daemon_adopts_the_containers_and_their_exits() {
    sealed(|| {
        let host = Host::new();
        let before = footprint();
        let pods = ["stays", "ends", "later"].map(|name| pod(name, COUNT, json!({})).to_string());
        host.apply(pods[..2].join("\n"));
        let (stays, ends) = (host.await_running("stays"), host.await_running("ends"));

        kill(DAEMON);
        finish("ends", 42);
        let adopted = host.pod("stays");
        assert_eq!(container(&adopted), container(&stays));
        await_counting(&host, "stays");
        let ended =
            host.await_field("ends", "/status/containerStatuses/0/state/terminated/exitCode", 42);
        assert_eq!(container(&ended)["containerID"], container(&ends)["containerID"]);

        host.apply(&pods[2]);
        let address = stays["status"]["podIP"].as_str().unwrap();
        assert_ne!(host.await_running("later")["status"]["podIP"], address);
        host.exec("later", &format!("ping -c 1 -W 10 {address}"));
        host.delete(pods.join("\n"));
        assert_leaves(&before);
    });
}

#[test]
fn a_new_keeper_takes_up_the_logs_and_never_guesses_an_exit_code() {
    sealed(|| {
        let host = Host::new();
        host.apply(pod("count", COUNT, json!({})));
        let first = host.await_running("count");

        // Between two lines, since one that a keeper has read and not written dies with it.
        let stopped = format!("{:?}", pids(&["sh", "-c"])).replace(['[', ']', ','], "");
        sh(&format!("kill -STOP {stopped} 2>/dev/null || true"));
        host.exec("count", "true");
        kill(KEEPER);
        sh(&format!("kill -CONT {stopped} 2>/dev/null || true"));
        await_counting(&host, "count");
        assert_eq!(container(&host.pod("count")), container(&first));

        finish("count", 0);
        let ended = host.await_field("count", "/status/phase", "Failed");
        assert_eq!(container(&ended)["state"]["terminated"]["reason"], "ContainerStatusUnknown");
    });
}

#[test]
fn a_daemon_killed_in_a_burst_starts_each_pod_once() {
    sealed(|| {
        let host = Host::new();
        let before = footprint();
        let names: Vec<String> = (0..30).map(|index| format!("pod-{index}")).collect();
        let pods = Vec::from_iter(
            names.iter().map(|name| pod(name, "echo once; sleep 600", json!({})).to_string()),
        )
        .join("\n");
        // Fewer descriptors than the daemon needs, unless it raises the limit itself.
        sh(&format!("prlimit --pid {} --nofile=32:", std::process::id()));
        host.apply(&pods);
        kill(DAEMON);
        host.await_running(&names[0]);
        kill(DAEMON);

        let addresses =
            names.iter().map(|name| host.await_running(name)["status"]["podIP"].to_string());
        assert_eq!(addresses.collect::<std::collections::BTreeSet<_>>().len(), names.len());
        eventually("each to have run once", || match pids(&["sleep", "600"]).len() {
            30 => Ok(()),
            other => Err(format!("{other} run")),
        });
        host.delete(pods);
        assert_leaves(&before);
    });
}

#[test]
fn after_a_reboot_the_pods_return_with_their_volumes() {
    sealed(|| {
        let host = Host::new();
        let before = footprint();
        let volume = json!({"volumes": [{"name": "kept"}], "restartPolicy": "Always",
            "container": {"volumeMounts": [{"name": "kept", "mountPath": "/kept"}]}});
        let pods =
            ["whole", "damaged"].map(|name| pod(name, "sleep 600", volume.clone()).to_string());
        host.apply(pods.join("\n"));
        let uids = ["whole", "damaged"].map(|name| {
            let uid = host.await_running(name)["metadata"]["uid"].as_str().unwrap().to_owned();
            host.exec(name, "echo data >/kept/file");
            uid
        });

        // What a reboot ends: processes, mounts, the boot id, and a record that never reached the disk.
        kill(DAEMON);
        kill(KEEPER);
        pids(&["sh", "-c"])
            .iter()
            .for_each(|pid| drop(sh(&format!("kill -9 {pid} 2>/dev/null || true"))));
        sh(&format!(
            r#"cd {}/run; umount -l memory
            find . -name '*.json' -exec sed -i 's/"boot":"[^"]*"/"boot":"earlier"/' {{}} +
            : >pods/system_{}/pod.json"#,
            host.state.display(),
            uids[1]
        ));
        eventually("the old cgroups to go", || {
            let left = sh(
                "find /sys/fs/cgroup -depth -type d -path '*/berth-*' -exec rmdir {} + 2>&1 || true",
            );
            left.is_empty().then_some(()).ok_or(left)
        });

        let whole = host.await_field("whole", "/status/containerStatuses/0/restartCount", 1);
        assert_eq!(
            container(&whole)["lastState"]["terminated"]["reason"],
            "ContainerStatusUnknown"
        );
        for name in ["whole", "damaged"] {
            host.await_field(name, "/status/containerStatuses/0/ready", true);
            assert_eq!(host.exec(name, "cat /kept/file"), "data\n");
        }
        host.delete(pods.join("\n"));
        assert_leaves(&before);
    });
}
