//! What all of a node's pods share: its folder, cgroups, runtime and images.

use std::fs::DirBuilder;
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_fault::{Code, Fault, OrFault};
use berth_image::Store;
use berth_network::{Namespace, Vpc};
use berth_runtime::{Cgroup, Runtime};
use berth_state::{Lock, Record, Twin};
use jiff::Timestamp;
use rustix::mount::MountFlags;
use tokio::sync::watch;

use crate::ailments::{self, Ailments, Subject};
use crate::container::Images;
use crate::counters::Counters;
use crate::eviction::{self, EvictionPolicy};
use crate::host::{self, Capacity};
use crate::key::{PodKey, TenantName};
use crate::network::Ports;
use crate::network::dns::DnsSettings;
use crate::pods::Pods;
use crate::pressure::Pressures;
use crate::resources::{Qos, pods_cgroup};

#[derive(Debug)]
pub struct Settings {
    pub folder: NodeFolder,
    /// The host name, if `None`.
    pub name: Option<String>,
    pub address: Ipv4Addr,
    pub max_pods: u32,
    /// How many processes and threads one pod may have, if not an eighth of the host's.
    pub pod_max_pids: Option<i64>,
    pub dns: DnsSettings,
    /// With `None`, only a pod's own limits can evict it.
    pub eviction: Option<EvictionPolicy>,
    pub store: Store,
    /// Read at each pull, so that an edit needs no restart.
    pub registries: PathBuf,
    pub docker_config: PathBuf,
    /// The network namespace that pulls and DNS queries are made from, if not the node's own.
    pub pull_namespace: Option<PathBuf>,
}

/// Where a node keeps its state.
#[derive(Clone, Debug)]
pub struct NodeFolder(PathBuf);

impl NodeFolder {
    pub fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Only root may enter: it holds Secrets, and files that containers made setuid.
    pub fn create(&self) -> Result<(), Fault> {
        (DirBuilder::new().recursive(true).mode(0o700).create(self.pods()))
            .or_fault(Code::StateUnusable, || format!("cannot create {}", self.0.display()))
    }

    pub fn runtime(&self) -> PathBuf {
        self.0.join("runtime")
    }

    /// Blocks until no daemon is in charge of this folder.
    pub fn await_release(&self) -> io::Result<()> {
        Lock::exclusive(&self.lock()).map(drop)
    }

    pub(crate) fn has_daemon(&self) -> bool {
        matches!(Lock::try_exclusive(&self.lock()), Ok(None))
    }

    /// Each container log, with a name for it: `NAMESPACE_POD/CONTAINER/RUN.log`.
    pub fn container_logs(&self) -> Vec<(PathBuf, PathBuf)> {
        crate::pod::PodFolder::all(self).iter().flat_map(|pod| pod.named_logs()).collect()
    }

    fn lock(&self) -> PathBuf {
        self.0.join("daemon.lock")
    }

    pub(crate) fn pods(&self) -> PathBuf {
        self.0.join("pods")
    }

    /// One tmpfs, for what a reboot ends and what must never reach a disk.
    pub(crate) fn memory(&self) -> PathBuf {
        self.0.join("memory")
    }

    /// What is in memory and is no pod's. No tenant's name begins so.
    fn own_memory(&self, name: &str) -> PathBuf {
        self.memory().join(format!("+{name}"))
    }

    /// A record at `disk`, whose copy in memory is called `name`.
    pub(crate) fn twin(&self, name: &str, disk: PathBuf) -> Twin {
        Twin { memory: self.own_memory(&format!("{name}.json")), disk }
    }

    fn cgroup_record(&self) -> Twin {
        self.twin("cgroup", self.0.join("cgroup.json"))
    }

    fn claim_cgroup(&self) -> Result<Cgroup, Fault> {
        let record = self.cgroup_record();
        let is_known = Cgroup::load_live(&record.memory).is_some_and(|known| known.exists());
        let path = if is_known { &record.memory } else { &record.disk };
        let cgroup = Cgroup::claim(path, &format!("berth-{}", self.tag()), "daemon")?;
        record.ensure(&cgroup).or_fault(Code::StateUnusable, || "cannot record berth's cgroup")?;
        Ok(cgroup)
    }

    /// Whether a daemon has taken things from the host, and has not given them back.
    pub(crate) fn is_claimed(&self) -> bool {
        self.cgroup_record().disk.exists()
    }

    /// Marks this node's links, rules, cgroup and image leases on the host.
    pub fn tag(&self) -> String {
        berth_state::host_tag(&self.0)
    }
}

pub struct Node {
    pub(crate) name: String,
    pub(crate) address: Ipv4Addr,
    pub(crate) capacity: Capacity,
    /// For each pod, so that one that forks without end stops short of all others' needs.
    pub(crate) pod_max_pids: i64,
    pub(crate) folder: NodeFolder,
    pub(crate) dns: DnsSettings,
    pub(crate) runtime: Runtime,
    pub(crate) images: Images,
    pub(crate) pods: Pods,
    pub(crate) cgroup: Cgroup,
    pub(crate) started: Timestamp,
    pub(crate) ports: Ports,
    /// The other tenants of which it has anything, with commas between, once that is known.
    pub(crate) guests: watch::Sender<Option<String>>,
    pub(crate) counters: Counters,
    pub(crate) pressures: watch::Sender<Pressures>,
    pub(crate) ailments: Ailments,
    /// Where the daemon was started, and goes back to before it removes its own cgroup.
    origin: Option<Cgroup>,
}

impl Node {
    /// Takes charge of a node's folder, and of whatever an earlier daemon left running there.
    pub async fn open(settings: Settings) -> Result<Arc<Self>, Fault> {
        let Settings {
            folder,
            name,
            address,
            max_pods,
            pod_max_pids,
            dns,
            eviction,
            store,
            registries,
            docker_config,
            pull_namespace,
        } = settings;
        folder.create()?;
        let shown = folder.0.display();
        let lock = Lock::try_exclusive(&folder.lock())
            .or_fault(Code::StateUnusable, || format!("cannot lock {shown}"))?
            .ok_or_else(|| {
                Fault::new(Code::StateUnusable, format!("another berth node is using {shown}"))
                    .fix("stop it, or give this one its own BERTH_STATE_DIR")
            })?;

        let origin = Cgroup::current().ok();
        mount_memory(&folder.memory())
            .or_fault(Code::StateUnusable, || format!("cannot mount a tmpfs in {shown}"))?;
        let cgroup = folder.claim_cgroup()?;
        Qos::create_cgroups(&pods_cgroup(&cgroup, &TenantName::system()))
            .or_fault(Code::CgroupUnusable, || "cannot create the pods' cgroups")?;
        berth_state::remove_unfinished(&folder.memory());
        berth_state::remove_unfinished(&folder.0);
        let bundles = folder.own_memory("bundles");
        let runtime = Runtime::open(&folder.runtime(), &bundles, cgroup.child("keeper")).await?;

        let pull_namespace = pull_namespace.map(Namespace::open).transpose()?;
        // Held until the process ends, so that whoever gets it next knows that this one is gone.
        std::mem::forget(lock);

        let thresholds = eviction.as_ref().map(|policy| policy.thresholds.clone());
        let node = Arc::new(Self {
            name: name.unwrap_or_else(host::name),
            address,
            capacity: Capacity::measure(&folder.0, max_pods, &thresholds.unwrap_or_default()),
            pod_max_pids: pod_max_pids.unwrap_or_else(|| host::share_of_process_ids(8)),
            images: Images {
                store,
                registries,
                docker_config,
                pull_namespace,
                turns: <_>::default(),
            },
            pods: Pods::recover(&folder, &runtime),
            ports: Ports::recall(&folder),
            folder,
            dns,
            runtime,
            cgroup,
            started: Timestamp::now(),
            guests: watch::Sender::default(),
            counters: Counters::default(),
            pressures: watch::Sender::default(),
            ailments: Ailments::default(),
            origin,
        });
        node.ailments.set(Subject::Host, ailments::examine(&node.folder).await);
        tokio::spawn(ailments::watch_host(node.clone()));
        tokio::spawn(eviction::enforce_limits(node.clone()));
        tokio::spawn(crate::trim::after_turnover(node.clone()));
        if let Some(policy) = eviction {
            tokio::spawn(eviction::relieve_pressure(node.clone(), policy));
        }
        Ok(node)
    }

    /// The name under which a pod's container holds its image.
    pub(crate) fn lease_holder(&self, pod: &PodKey, container: &str) -> String {
        format!("{}_{}_{container}", self.folder.tag(), pod.slug())
    }

    /// Makes the node NotReady, and holds any pod that is sent to it from now on.
    pub fn announce_shutdown(&self) {
        let fault = Fault::new(Code::NodeShuttingDown, "the node is shutting down");
        self.ailments.set(Subject::Shutdown, Some(fault.fix("wait for it to start again")));
    }

    /// Ends every container as a deletion would, because the host is about to go down.
    pub async fn halt(&self) {
        let pods = self.pods.all();
        pods.iter().for_each(|pod| pod.halt());
        for mut pod in pods {
            _ = pod.observed.wait_for(|observed| !observed.is_active()).await;
        }
    }

    /// Gives the host back all that the node took. Its pods must be gone. Reports the first
    /// failure, after trying everything.
    pub async fn dismantle(&self) -> Result<(), Fault> {
        let network = async { Vpc::remove(&Namespace::current()?, &self.folder.tag()).await }.await;
        let cgroup = (self.origin.as_ref().map_or(Ok(()), Cgroup::enter))
            .or_else(|_| self.cgroup.leave())
            .and_then(|()| self.cgroup.destroy())
            .and_then(|()| self.folder.cgroup_record().remove())
            .or_fault(Code::CgroupUnusable, || "cannot remove the node's cgroup");
        let memory = berth_runtime::unmount(&self.folder.memory())
            .or_fault(Code::StateUnusable, || "cannot unmount the node's tmpfs");
        network.and(cgroup).and(memory)
    }
}

fn mount_memory(path: &Path) -> io::Result<()> {
    if !berth_runtime::is_mount(path) {
        std::fs::create_dir_all(path)?;
        rustix::mount::mount(
            "tmpfs",
            path,
            "tmpfs",
            MountFlags::NOSUID | MountFlags::NODEV,
            c"mode=700",
        )?;
    }
    Ok(())
}
