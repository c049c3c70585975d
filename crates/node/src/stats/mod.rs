//! What the node and its pods use. Nothing is measured until someone asks.

mod cpu;
pub mod disk;
mod network;
mod storage;
pub mod summary;

use std::sync::Arc;

use berth_runtime::{Cgroup, MemoryUse};
use jiff::Timestamp;

use self::cpu::Rates;
use self::disk::{Filesystem, Footprint};
pub use self::storage::PodStorage;
use self::summary::{
    ContainerStats, FsStats, MemoryStats, NodeStats, PodRef, PodStats, ProcessStats, Rlimit,
    RuntimeStats, Summary, VolumeStats,
};
use crate::node::Node;
use crate::pod::{Desired, Observed, PodFolder, Run};
use crate::tenant::Tenant;
use crate::{blocking, host, resources};

/// The kubelet's names for the node's own cgroups, and ours.
const SYSTEM: [(&str, &str); 3] = [("kubelet", "daemon"), ("runtime", "keeper"), ("pods", "pods")];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    CpuAndMemory,
    /// This walks every pod's files.
    All,
}

/// Remembers CPU readings between questions. Its lock also keeps callers from multiplying the work.
#[derive(Default)]
pub struct Meter(Arc<tokio::sync::Mutex<Rates>>);

/// Measures the node, and those of `tenant`'s pods that have a running container.
pub async fn summarize(tenant: &Tenant, detail: Detail) -> Summary {
    let (node, own) = (tenant.node.clone(), tenant.lodging().map(|_| tenant.cgroup()));
    let mut rates = tenant.meter.0.clone().lock_owned().await;
    let pods: Vec<_> = (node.pods.of(&tenant.name).iter())
        .map(|(_, entry)| (entry.desired.borrow().clone(), entry.observed.borrow().clone()))
        .filter(|(_, observed)| running(observed).next().is_some())
        .collect();
    blocking(move || {
        let mut survey = |detail| {
            let disk = Filesystem::of(node.folder.path()).filter(|_| detail == Detail::All);
            let mut survey = Survey { node: &node, rates: &mut rates, disk };
            let pods = pods.iter().map(|(desired, observed)| survey.pod(desired, observed));
            (
                Summary { pods: pods.collect(), node: survey.node_for(own.as_ref()) },
                rates.end_survey(),
            )
        };
        // A rate takes two readings, so whatever is new gets its first one now.
        let (quick, had_rates) = survey(Detail::CpuAndMemory);
        match had_rates {
            true if detail == Detail::CpuAndMemory => return quick,
            true => {}
            false => std::thread::sleep(cpu::FIRST_WINDOW),
        }
        survey(detail).0
    })
    .await
}

fn running(pod: &Observed) -> impl Iterator<Item = (&String, &Run)> {
    pod.containers.iter().filter_map(|(name, each)| Some((name, each.running()?)))
}

/// One pass over everything. What has gone since the pods were listed is left out.
struct Survey<'a> {
    node: &'a Node,
    rates: &'a mut Rates,
    /// The node's filesystem, if more than CPU and memory is wanted.
    disk: Option<Filesystem>,
}

impl Survey<'_> {
    /// To a tenant with the cgroup `own`, the node uses only what its own pods do.
    fn node_for(&mut self, own: Option<&Cgroup>) -> NodeStats {
        let Some(own) = own else { return self.node() };
        let node = self.node;
        let pods = self.container("pods", "pods", node.started, own, Some(node.capacity.memory));
        NodeStats {
            node_name: node.name.clone(),
            start_time: host::booted(),
            system_containers: Vec::new(),
            cpu: pods.cpu,
            memory: pods.memory,
            network: None,
            fs: None,
            runtime: None,
            rlimit: None,
        }
    }

    fn node(&mut self) -> NodeStats {
        let (node, time) = (self.node, Timestamp::now());
        let system = SYSTEM.map(|(name, cgroup)| {
            self.container(name, name, node.started, &node.cgroup.child(cgroup), None)
        });
        let memory = host::memory_use().map(|used| memory(used, Some(node.capacity.memory)));
        let whole = |disk: Filesystem| FsStats::new(disk, disk.used());
        let image_fs = || Filesystem::of(node.images.store.folder()).map(whole);
        NodeStats {
            node_name: node.name.clone(),
            start_time: host::booted(),
            system_containers: system.into(),
            cpu: host::cpu_time().map(|used| self.rates.read("node", used)),
            memory,
            network: self.disk.and_then(|_| network::of_process("self")),
            fs: self.disk.map(whole),
            runtime: self.disk.map(|_| RuntimeStats { image_fs: image_fs() }),
            rlimit: self.disk.and_then(|_| host::process_ids()).map(|ids| Rlimit {
                time,
                maxpid: ids.capacity,
                curproc: ids.used(),
            }),
        }
    }

    fn pod(&mut self, desired: &Desired, observed: &Observed) -> PodStats {
        let key = &observed.key;
        let cgroup = observed.qos.pod_cgroup(&self.node.cgroup, key);
        let storage = self.disk.map(|disk| (disk, PodStorage::of(self.node, desired, observed)));
        let on_disk = |part: &dyn Fn(&PodStorage) -> Option<Footprint>| {
            storage.as_ref().and_then(|(disk, storage)| Some(FsStats::new(*disk, part(storage)?)))
        };
        let containers = running(observed).map(|(name, run)| {
            let (id, limit) = (run.id.as_str(), resources::limit(run.resources.as_ref(), "memory"));
            let started = run.started.map_or(observed.accepted, |started| started.at);
            ContainerStats {
                rootfs: on_disk(&|storage| Some(storage.containers.get(name)?.root)),
                logs: on_disk(&|storage| Some(storage.containers.get(name)?.logs)),
                ..self.container(name, id, started, &cgroup.child(id), limit)
            }
        });
        let containers = containers.collect();
        let limit = resources::pod_limit(desired, "memory");
        let own = self.container(&key.name, &key.slug(), observed.accepted, &cgroup, limit);
        let process = running(observed).find_map(|(_, run)| run.started);
        PodStats {
            pod_ref: PodRef {
                name: own.name,
                namespace: key.namespace.clone(),
                uid: key.uid.clone(),
            },
            start_time: own.start_time,
            containers,
            cpu: own.cpu,
            memory: own.memory,
            network: self.disk.and(process).and_then(|run| network::of_process(run.process.pid)),
            volume: storage.as_ref().map_or_else(Vec::new, |(_, storage)| {
                volumes(&PodFolder::of(&self.node.folder, key), desired, storage)
            }),
            ephemeral_storage: on_disk(&|storage| Some(storage.total())),
            process_stats: (self.disk.and_then(|_| cgroup.tasks().ok()))
                .map(|process_count| ProcessStats { process_count }),
        }
    }

    /// `id` is what its CPU readings are remembered under.
    fn container(
        &mut self,
        name: &str,
        id: &str,
        start_time: Timestamp,
        cgroup: &Cgroup,
        memory_limit: Option<i64>,
    ) -> ContainerStats {
        ContainerStats {
            name: name.into(),
            start_time,
            cpu: cgroup.cpu_time().ok().map(|used| self.rates.read(id, used)),
            memory: cgroup.memory_use().ok().map(|used| memory(used, memory_limit)),
            rootfs: None,
            logs: None,
        }
    }
}

fn memory(used: MemoryUse, limit: Option<i64>) -> MemoryStats {
    MemoryStats {
        time: Timestamp::now(),
        available_bytes: limit.map(|limit| limit.cast_unsigned().saturating_sub(used.working_set)),
        usage_bytes: used.total,
        working_set_bytes: used.working_set,
        rss_bytes: used.anonymous,
        page_faults: used.page_faults,
        major_page_faults: used.major_page_faults,
    }
}

/// The volumes that the node holds for the pod, on its disk or in memory.
fn volumes(folder: &PodFolder, pod: &Desired, storage: &PodStorage) -> Vec<VolumeStats> {
    let measure = |name: &String| {
        let (path, used) = match storage.volumes.get(name) {
            Some(&used) => (folder.disk_volume(name), used),
            None => (folder.memory_volume(name), Footprint::of(&folder.memory_volume(name))),
        };
        Some(VolumeStats { name: name.clone(), fs: FsStats::new(Filesystem::of(&path)?, used) })
    };
    pod.spec().volumes.iter().flatten().filter_map(|volume| measure(&volume.name)).collect()
}
