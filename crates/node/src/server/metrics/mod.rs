//! The kubelet API's measurements: the summary, and two pages for Prometheus.

mod page;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::routing::get;
use axum::{Json, Router};
use berth_runtime::Cgroup;
use jiff::Timestamp;
use serde::Deserialize;

use self::page::{Kind, Labels, Page};
use crate::host;
use crate::stats::summary::{CpuStats, MemoryStats, Summary};
use crate::stats::{self, Detail};
use crate::tenant::Tenant;

pub fn routes() -> Router<Arc<Tenant>> {
    Router::new()
        .route("/stats/summary", get(summary))
        .route("/metrics/resource", get(resource))
        .route("/metrics", get(own))
}

#[derive(Deserialize)]
struct SummaryOptions {
    #[serde(default)]
    only_cpu_and_memory: bool,
}

async fn summary(
    State(tenant): State<Arc<Tenant>>,
    Query(options): Query<SummaryOptions>,
) -> Json<Summary> {
    let detail = if options.only_cpu_and_memory { Detail::CpuAndMemory } else { Detail::All };
    Json(stats::summarize(&tenant, detail).await)
}

/// What metrics-server scrapes. It matches the text, so labels go in the order of their names.
async fn resource(State(tenant): State<Arc<Tenant>>) -> Page {
    let Summary { node, pods } = stats::summarize(&tenant, Detail::CpuAndMemory).await;
    let (mut of_pods, mut of_containers, mut starts) = (Vec::new(), Vec::new(), Vec::new());
    for pod in &pods {
        let labels = [("namespace", &*pod.pod_ref.namespace), ("pod", &*pod.pod_ref.name)];
        of_pods.push((Labels::new(&labels), &pod.cpu, &pod.memory));
        for each in &pod.containers {
            let labels = Labels::new(&[("container", &each.name), labels[0], labels[1]]);
            of_containers.push((labels.clone(), &each.cpu, &each.memory));
            starts.push((labels, each.start_time));
        }
    }
    let mut page = Page::default();
    usage(&mut page, "node", &[(Labels::default(), &node.cpu, &node.memory)]);
    usage(&mut page, "pod", &of_pods);
    usage(&mut page, "container", &of_containers);
    page.family("container_start_time_seconds", Kind::Gauge, "When the container started.");
    for (labels, started) in starts {
        page.sample(&labels, since_epoch(started));
    }
    page
}

fn usage(
    page: &mut Page,
    subject: &str,
    all: &[(Labels, &Option<CpuStats>, &Option<MemoryStats>)],
) {
    let name = format!("{subject}_cpu_usage_seconds_total");
    page.family(&name, Kind::Counter, &format!("CPU time that the {subject} has used."));
    for (labels, cpu) in all.iter().filter_map(|(labels, cpu, _)| Some((labels, cpu.as_ref()?))) {
        let used = Duration::from_nanos(cpu.usage_core_nano_seconds);
        page.sample_at(labels, used.as_secs_f64(), cpu.time);
    }
    let name = format!("{subject}_memory_working_set_bytes");
    page.family(&name, Kind::Gauge, &format!("The {subject}'s memory, less inactive file cache."));
    for (labels, used) in all.iter().filter_map(|(labels, _, used)| Some((labels, used.as_ref()?)))
    {
        page.sample_at(labels, used.working_set_bytes, used.time);
    }
}

/// berth's own metrics. One that the kubelet also has keeps its name, for dashboards' sake.
async fn own(State(tenant): State<Arc<Tenant>>) -> Page {
    let (node, mut page) = (&tenant.node, Page::default());
    page.family("berth_build_info", Kind::Gauge, "Always 1; the labels describe this node.");
    let cgroups = if matches!(node.cgroup, Cgroup::V2(_)) { "v2" } else { "v1" };
    page.sample(&Labels::new(&[("cgroups", cgroups), ("version", env!("CARGO_PKG_VERSION"))]), 1);

    let (mut pods, mut running, mut exited) = (0, 0, 0);
    for (_, entry) in node.pods.of(&tenant.name) {
        let pod = entry.observed.borrow();
        pods += usize::from(pod.is_active());
        running += pod.containers.values().filter(|each| each.running().is_some()).count();
        exited += pod.containers.values().filter(|each| each.ended().is_some()).count();
    }
    page.gauge("kubelet_running_pods", "Pods that have a running container.", pods);
    page.family("kubelet_running_containers", Kind::Gauge, "Containers, by state.");
    page.sample(&Labels::new(&[("container_state", "running")]), running);
    page.sample(&Labels::new(&[("container_state", "exited")]), exited);

    // The rest would tell of other tenants.
    if tenant.lodging().is_some() {
        return page;
    }
    let counts = node.counters.counts().clone();
    page.counter(
        "kubelet_started_containers_total",
        "Containers started.",
        counts.started_containers,
    );
    let help = "From first seeing a pod until all its app containers have started.";
    page.histogram("kubelet_pod_start_duration_seconds", help, &counts.pod_starts);
    page.histogram("kubelet_image_pull_duration_seconds", "Pulls that succeeded.", &counts.pulls);
    page.counter("berth_image_pull_errors_total", "Pulls that failed.", counts.failed_pulls);
    let help = "Images removed to make room.";
    page.counter("kubelet_image_garbage_collected_total", help, counts.collected_images);
    page.family("kubelet_evictions", Kind::Counter, "Pods evicted, by cause.");
    for (signal, count) in counts.evictions {
        page.sample(&Labels::new(&[("eviction_signal", signal)]), count);
    }
    process(&mut page, node.started);
    page
}

/// The daemon's process, under the names that every Prometheus client uses.
fn process(page: &mut Page, started: Timestamp) {
    use rustix::process::{Resource, getrlimit};
    use rustix::time::{ClockId, clock_gettime};

    let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    page.counter("process_cpu_seconds_total", "The daemon's CPU time.", cpu.as_secs_f64());
    if let Some(bytes) = host::own_memory() {
        page.gauge("process_resident_memory_bytes", "The daemon's resident memory.", bytes);
    }
    let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    page.gauge("process_open_fds", "The daemon's open descriptors.", open);
    let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    page.gauge("process_max_fds", "How many descriptors the daemon may open.", most);
    page.gauge("process_start_time_seconds", "When the daemon started.", since_epoch(started));
}

fn since_epoch(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}
