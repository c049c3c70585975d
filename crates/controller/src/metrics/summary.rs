//! A kubelet's `/stats/summary`, and the metrics objects that it makes.

use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use hyper::Method;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kubelet::Kubelets;

/// One silent node holds up a list by this much.
const PATIENCE: Duration = Duration::from_secs(10);

/// A summary does not say what span its CPU rate covers. This is the kubelet's.
const WINDOW: &str = "10s";

#[derive(Deserialize)]
pub struct Summary {
    node: Stats,
    pods: Option<Vec<PodStats>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodStats {
    pod_ref: PodReference,
    containers: Option<Vec<Stats>>,
}

#[derive(Deserialize)]
struct PodReference {
    uid: String,
}

#[derive(Deserialize)]
struct Stats {
    /// A container's.
    name: Option<String>,
    cpu: Option<Cpu>,
    memory: Option<Memory>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cpu {
    time: Timestamp,
    usage_nano_cores: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Memory {
    working_set_bytes: Option<u64>,
}

impl Summary {
    pub async fn read(kubelets: &Kubelets, node: &Node) -> Result<Self, Fault> {
        let path = "/stats/summary?only_cpu_and_memory=true";
        serde_json::from_str(&kubelets.call(node, Method::GET, path, PATIENCE).await?)
            .or_fault(Code::NodeUnreachable, || "cannot read a node's summary")
    }

    pub fn node_metrics(&self, node: &Node) -> Option<Value> {
        let mut metrics = object("NodeMetrics", &node.metadata, &self.node)?;
        metrics["usage"] = self.node.usage()?;
        Some(metrics)
    }

    /// `None` until every container has figures: a partial sum would mislead an autoscaler.
    pub fn pod_metrics(&self, pod: &Pod) -> Option<Value> {
        let uid = pod.metadata.uid.as_ref()?;
        // The node knows a static pod by the uid in its mirror's annotation.
        let annotations = pod.metadata.annotations.as_ref();
        let mirrored = annotations.and_then(|all| all.get("kubernetes.io/config.mirror"));
        let is_it = |stats: &&PodStats| [Some(uid), mirrored].contains(&Some(&stats.pod_ref.uid));
        let containers = self.pods.as_ref()?.iter().find(is_it)?.containers.as_ref()?;
        let mut metrics = object("PodMetrics", &pod.metadata, containers.first()?)?;
        let each = |stats: &Stats| Some(json!({"name": stats.name, "usage": stats.usage()?}));
        metrics["containers"] = containers.iter().map(each).collect::<Option<_>>()?;
        Some(metrics)
    }
}

impl Stats {
    fn usage(&self) -> Option<Value> {
        let cpu = self.cpu.as_ref()?.usage_nano_cores?;
        let memory = self.memory.as_ref()?.working_set_bytes? / 1024;
        Some(json!({"cpu": format!("{cpu}n"), "memory": format!("{memory}Ki")}))
    }
}

fn object(kind: &str, of: &ObjectMeta, sample: &Stats) -> Option<Value> {
    let time = sample.cpu.as_ref()?.time.strftime("%FT%TZ").to_string();
    let ObjectMeta { name, namespace, labels, .. } = of.clone();
    let mut metadata = json!(ObjectMeta { name, namespace, labels, ..ObjectMeta::default() });
    metadata["creationTimestamp"] = time.as_str().into();
    Some(json!({
        "apiVersion": super::api::GROUP_VERSION,
        "kind": kind,
        "metadata": metadata,
        "timestamp": time,
        "window": WINDOW,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_has_metrics_once_all_its_containers_do() {
        let stats = |name: &str, cores: Option<u64>| {
            let cpu = json!({"time": "2026-01-02T03:04:05.678Z", "usageNanoCores": cores});
            json!({"name": name, "cpu": cpu, "memory": {"workingSetBytes": 4096}})
        };
        let summary = json!({"node": {}, "pods": [
            {"podRef": {"uid": "old"}, "containers": [stats("a", Some(7))]},
            {"podRef": {"uid": "new"}, "containers": [stats("a", Some(7)), stats("b", None)]},
        ]});
        let summary: Summary = serde_json::from_value(summary).unwrap();
        let of = |uid: &str| {
            summary.pod_metrics(&serde_json::from_value(json!({"metadata": {"uid": uid}})).unwrap())
        };
        let old = of("old").unwrap();
        assert_eq!(old["timestamp"], "2026-01-02T03:04:05Z");
        assert_eq!(
            old["containers"],
            json!([{"name": "a", "usage": {"cpu": "7n", "memory": "4Ki"}}])
        );
        assert_eq!((of("new"), of("absent")), (None, None));
    }
}
