//! Metrics, eviction and collection.

use std::process::{Child, Stdio};

use berth_rig::registry::Registry;
use berth_rig::{HOST_ADDRESS, eventually, images, run, scratch, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, pod};
use crate::kube::Kube;

const MI: u64 = 1 << 20;

/// A script that writes `mebibytes` to `path`.
fn fill(path: &str, mebibytes: u64) -> String {
    format!("dd if=/dev/zero of={path} bs=1M count={mebibytes} 2>/dev/null")
}

/// The value of the sample that starts with `series`.
#[track_caller]
fn sample(page: &str, series: &str) -> f64 {
    let line = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    let line = line.unwrap_or_else(|| panic!("no {series} in:\n{page}"));
    line.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_cluster_measures_its_pods_and_evicts_under_pressure() {
    sealed(|| {
        let host = Host::new();
        let kube = Kube::create(&host);
        measures_a_pod(&kube);
        let tight = Tight::new(&kube);
        tight.frees_its_disk();
        tight.frees_its_memory();
    });
}

fn measures_a_pod(kube: &Kube) {
    let ask = |path| kube.run(&format!("get --raw /api/v1/nodes/dev-node-0/proxy/{path}"));
    let work = [fill("/memory/file", 8), fill("/disk/file", 4), fill("/file", 2)].join(";");
    kube.apply(pod(
        "busy",
        &format!("{work}; echo full; while :; do :; done"),
        json!({
            "volumes": [{"name": "disk", "emptyDir": {}}, {"name": "memory", "emptyDir": {"medium": "Memory"}}],
            "container": {
                "resources": {"limits": {"cpu": "100m", "memory": "64Mi"}},
                "volumeMounts": [{"name": "disk", "mountPath": "/disk"}, {"name": "memory", "mountPath": "/memory"}],
            },
        }),
    ));
    kube.await_field("pod/busy", "/status/phase", "Running");
    eventually("its files", || kube.run("logs busy").find("full").ok_or(String::new()));

    let summary: Value = serde_json::from_str(&ask("stats/summary")).unwrap();
    let mut pods = summary["pods"].as_array().unwrap().iter();
    let busy = pods.find(|pod| pod["podRef"]["name"] == "busy").unwrap();
    let within = |object: &Value, pointer: &str, range: std::ops::Range<u64>| {
        let found = object.pointer(pointer).and_then(Value::as_u64);
        assert!(found.is_some_and(|found| range.contains(&found)), "{pointer} in {object:#}");
    };
    for subject in [busy, &busy["containers"][0]] {
        within(subject, "/cpu/usageNanoCores", 0..500_000_000);
        within(subject, "/cpu/usageCoreNanoSeconds", 1..u64::MAX);
        within(subject, "/memory/workingSetBytes", 8 * MI..64 * MI);
        within(subject, "/memory/availableBytes", 1..56 * MI);
    }
    within(busy, "/containers/0/rootfs/usedBytes", 2 * MI..3 * MI);
    within(busy, "/containers/0/logs/inodesUsed", 1..3);
    within(busy, "/volume/0/usedBytes", 4 * MI..5 * MI);
    within(busy, "/volume/1/usedBytes", 8 * MI..9 * MI);
    within(busy, "/ephemeral-storage/usedBytes", 6 * MI..7 * MI);
    within(busy, "/process_stats/process_count", 2..3);
    assert_eq!(busy["network"]["name"], "eth0");
    for pointer in [
        "/cpu/usageNanoCores",
        "/memory/workingSetBytes",
        "/network/rxBytes",
        "/fs/availableBytes",
        "/runtime/imageFs/capacityBytes",
        "/rlimit/curproc",
        "/systemContainers/0/memory/rssBytes",
    ] {
        within(&summary["node"], pointer, 1..u64::MAX);
    }
    let brief = ask("stats/summary?only_cpu_and_memory=true");
    assert!(brief.contains("workingSetBytes") && !brief.contains("usedBytes"), "{brief}");

    let page = ask("metrics/resource");
    let labels = r#"{container="main",namespace="default",pod="busy"}"#;
    assert!(sample(&page, &format!("container_memory_working_set_bytes{labels}")) > 8e6);
    assert!(sample(&page, &format!("container_start_time_seconds{labels}")) > 1e9);
    assert!(sample(&page, r#"pod_cpu_usage_seconds_total{namespace="default",pod="busy"}"#) > 0.0);
    assert!(sample(&page, "node_cpu_usage_seconds_total") > 0.0);

    let page = ask("metrics");
    assert_eq!(sample(&page, "kubelet_running_pods"), 1.0);
    assert_eq!(sample(&page, r#"kubelet_pod_start_duration_seconds_bucket{le="600"}"#), 1.0);
    assert!(sample(&page, "process_resident_memory_bytes") > 1e6);
    kube.run("delete pod busy");
}

/// A second node, whose thresholds and disk are the test's to set.
struct Tight<'a> {
    kube: &'a Kube,
    host: Host,
}

impl<'a> Tight<'a> {
    fn new(kube: &'a Kube) -> Self {
        let host = Host { state: scratch() };
        sh(&format!("mount -t tmpfs -o size=256M tmpfs {}", host.state.display()));
        run(host.berth(&["image", "import"]).arg(images::busybox_archive(&scratch())));
        Self { kube, host }
    }

    fn start(&self, thresholds: &str) -> Child {
        let mut node =
            self.host.berth(&["node", "--node-name=tight", "--eviction-hard", thresholds]);
        node.args([
            "--eviction-pressure-transition-period=3s",
            &format!("--node-ip={HOST_ADDRESS}"),
        ]);
        node.env("KUBECONFIG", &self.kube.kubeconfig).stdout(Stdio::null()).spawn().unwrap()
    }

    fn apply(&self, name: &str, script: &str, mut patch: Value) {
        (patch["nodeName"], patch["hostNetwork"]) = ("tight".into(), true.into());
        self.kube.apply(pod(name, script, patch));
    }

    #[track_caller]
    fn await_phase(&self, name: &str, phase: &str) -> Value {
        self.kube.await_field(&format!("pod/{name}"), "/status/phase", phase)["status"].take()
    }

    #[track_caller]
    fn await_eviction(&self, name: &str, words: &str) -> Value {
        let status = self.await_phase(name, "Failed");
        assert_eq!(status["reason"], "Evicted");
        assert!(status["message"].as_str().unwrap().contains(words), "{status:#}");
        status
    }

    #[track_caller]
    fn await_condition(&self, kind: &str, status: &str) {
        eventually(&format!("{kind} to be {status}"), || {
            let conditions = self.kube.get("node/tight")["status"]["conditions"].take();
            let mut all = conditions.as_array().into_iter().flatten();
            let found = all.any(|each| each["type"] == kind && each["status"] == status);
            found.then_some(()).ok_or(conditions.to_string())
        });
    }

    /// The bytes in a `column` of `df`.
    fn disk(&self, column: &str) -> u64 {
        let disk = self.host.state.display();
        sh(&format!("df -B1 --output={column} {disk} | tail -1")).trim().parse().unwrap()
    }

    /// Shrinks the disk until this much of it is free.
    fn leave_free(&self, mebibytes: u64) {
        let size = self.disk("used") + mebibytes * MI;
        sh(&format!("mount -o remount,size={size} {}", self.host.state.display()));
    }

    fn frees_its_disk(&self) {
        let (registry, work) = (Registry::start(), scratch());
        let layout = images::Layout::new(&work.join("layout"), "spare");
        sh(&format!("cd {}; {}; tar -cf layer file", work.display(), fill("file", 16)));
        layout.add_layer(&work.join("layer"));
        let spare = registry.copy(&format!("oci:{}", layout.image), "spare:1", &[]);
        run(&mut self.host.berth(&["image", "pull", &spare]));

        let mut node = self.start("nodefs.available<64Mi");
        self.kube.await_field("node/tight", "/status/images/0/sizeBytes", 16 * MI);
        self.apply("hoarder", &format!("{}; sleep 600", fill("/file", 32)), json!({}));
        self.apply("modest", "sleep 600", json!({}));
        self.apply("spared", "sleep 600", json!({"priorityClassName": "system-node-critical"}));
        for name in ["hoarder", "modest", "spared"] {
            self.await_phase(name, "Running");
        }
        let find = format!("find {} -path '*/upper/file' -size 32M", self.host.state.display());
        eventually("the hoard", || sh(&find).find("file").ok_or(String::new()));

        self.leave_free(56);
        eventually("the unused image to go", || {
            match run(&mut self.host.berth(&["image", "list"])) {
                list if list.contains("spare") => Err(list),
                _ => Ok(()),
            }
        });
        // Its name goes before its layer does.
        eventually("its room to be free", || match self.disk("avail") {
            free if free >= 64 * MI => Ok(()),
            free => Err(format!("{free} bytes are")),
        });
        self.await_phase("hoarder", "Running");

        self.leave_free(48);
        let status = self.await_eviction("hoarder", "low on resource: ephemeral-storage");
        assert!(status["conditions"].to_string().contains("DisruptionTarget"), "{status:#}");
        self.await_condition("DiskPressure", "False");
        self.await_phase("modest", "Running");
        node.kill().and_then(|()| node.wait()).unwrap();
    }

    fn frees_its_memory(&self) {
        let mut node = self.start("memory.available<100%");
        self.await_condition("MemoryPressure", "True");
        self.await_eviction("modest", "low on resource: memory");
        self.apply("vague", "sleep 600", json!({}));
        self.await_eviction("vague", "The node had condition: [MemoryPressure]");
        self.apply(
            "exact",
            "sleep 600",
            json!({"container": {"resources": {"requests": {"cpu": "1m"}}}}),
        );
        self.await_eviction("exact", "low on resource: memory");
        self.await_phase("spared", "Running");
        node.kill().and_then(|()| node.wait()).unwrap();
    }
}

#[test]
fn a_pod_that_passes_a_storage_limit_is_evicted() {
    sealed(|| {
        let host = Host::new();
        let limit = json!({"limits": {"ephemeral-storage": "2Mi"}});
        let roomy = json!({"name": "roomy", "image": images::BUSYBOX, "command": ["true"], "resources": {"limits": {"ephemeral-storage": "1Gi"}}});
        let cases = [
            ("within", "/data/file", 1, None),
            (
                "volume",
                "/data/file",
                4,
                Some(r#"Usage of EmptyDir volume "data" exceeds the limit "3Mi". "#),
            ),
            (
                "whole",
                "/data/file",
                3,
                Some(
                    "Pod ephemeral local storage usage exceeds the total limit of containers 2Mi. ",
                ),
            ),
            (
                "root",
                "/file",
                3,
                Some(r#"Container main exceeded its local ephemeral storage limit "2Mi". "#),
            ),
        ];
        for (name, path, size, _) in cases {
            let mut pod = pod(
                name,
                &format!("{}; sleep 600", fill(path, size)),
                json!({
                    "volumes": [{"name": "data", "emptyDir": {"sizeLimit": "3Mi"}}],
                    "container": {"resources": limit, "volumeMounts": [{"name": "data", "mountPath": "/data"}]},
                }),
            );
            if matches!(name, "volume" | "root") {
                pod["spec"]["containers"].as_array_mut().unwrap().push(roomy.clone());
            }
            host.apply(pod);
        }
        for (name, _, _, message) in cases.into_iter().rev() {
            let phase = if message.is_some() { "Failed" } else { "Running" };
            let pod = host.await_field(name, "/status/phase", phase);
            assert_eq!(pod["status"]["message"].as_str(), message);
        }
    });
}

#[test]
fn logs_are_bounded() {
    sealed(|| {
        let host = Host::new();
        let flood = "yes $(printf %08000d 0) | head -c 70000000";
        host.apply(pod("loud", flood, json!({})));
        host.apply(pod("flaky", "echo run", json!({"restartPolicy": "Always"})));
        host.await_field("loud", "/status/phase", "Succeeded");
        let logs = |test: &str| {
            sh(&format!("find {}/run/pods -name '*.log*' {test}", host.state.display()))
        };
        assert_eq!((logs("-size +1M").lines().count(), logs("-size +11M")), (5, String::new()));
        eventually("a third run to take the first one's place", || match logs("-size -2") {
            kept if kept.contains("2.log") && kept.contains("1.log") && !kept.contains("0.log") => {
                Ok(())
            }
            kept => Err(kept),
        });
    });
}
