//! The node's memory and descriptors stay flat, however many pods have come and gone.

use std::fs;
use std::time::Duration;

use berth_rig::{eventually, sealed};
use serde_json::json;

use crate::api::{Pods, is_ready, name};
use crate::host::{Host, pids, pod};
use crate::kube::Kube;

const AT_ONCE: usize = 25;

/// Until then, caches and the allocator's pools are still filling.
const WARM: usize = 2000;

/// The daemon returns its free memory once no pod has come or gone for ten seconds.
const REST: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
struct Holdings {
    /// Of memory that no file backs.
    kib: usize,
    descriptors: usize,
}

#[test]
#[ignore = "runs 10,000 pods: run `make test-endurance`"]
fn ten_thousand_pods_leave_nothing_behind() {
    sealed(|| {
        let host = Host::new();
        let pods = Pods::of(&Kube::create_with(&host, &["--no-ingress"]));
        let processes = [pids(&["--node-name"])[0], pids(&["berth", "keeper"])[0]];
        let mut warm = None;
        for done in (AT_ONCE..=10_000).step_by(AT_ONCE) {
            live_and_die(&pods, done);
            if done % WARM == 0 {
                std::thread::sleep(REST);
                println!("after {done}, the daemon and the keeper: {:?}", processes.map(holdings));
            }
            if done == WARM {
                warm = Some(processes.map(holdings));
            }
        }
        for (pid, warm) in processes.into_iter().zip(warm.unwrap()) {
            // A leak of 132 bytes for each pod would exceed this.
            eventually("what the last pods held to be freed", || match holdings(pid) {
                now if now.descriptors <= warm.descriptors && now.kib <= warm.kib + 1024 => Ok(()),
                now => Err(format!("{warm:?} has grown to {now:?}")),
            });
        }
    });
}

fn live_and_die(pods: &Pods, batch: usize) {
    let spec = json!({"nodeName": "dev-node-0"});
    for index in 0..AT_ONCE {
        pods.create(&pod(&format!("pod-{batch}-{index}"), "echo here; sleep 600", spec.clone()));
    }
    // Listing without a pause would take most of the machine.
    let list = || {
        std::thread::sleep(Duration::from_millis(200));
        pods.list()
    };
    let ready = eventually("a batch to be ready", || {
        Some(list()).filter(|all| all.iter().all(is_ready)).ok_or(batch.to_string())
    });
    pods.log(name(&ready[0]), 60);
    ready.iter().for_each(|pod| pods.delete(name(pod)));
    eventually("it to go", || list().is_empty().then_some(()).ok_or(batch.to_string()));
}

fn holdings(pid: u32) -> Holdings {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    Holdings {
        kib: kib.trim_end_matches("kB").trim().parse().unwrap(),
        descriptors: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
    }
}
