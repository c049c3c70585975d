//! Metrics, eviction and collection.

use berth_rig::{eventually, sealed};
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
fn a_cluster_measures_its_pods() {
    sealed(|| {
        let host = Host::new();
        let kube = Kube::create(&host);
        measures_a_pod(&kube);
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
