//! A cluster's folder: where each part lives, and the records that describe it.
//!
//! ```text
//! STATE/clusters/NAME/
//!     cluster.json    what was asked for; the cluster exists while this does
//!     kubeconfig      the administrator's
//!     logs/  pki/  etcd/
//!     run/            records of what a reboot ends
//!     hosts/NODE/     what was written to a node's root filesystem
//!     nodes/NODE/     the node daemon's own state
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_runtime::Cgroup;
use berth_state::{Durability, ProcessId, Record};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::files::{self, OrCannot, bad_record};
use crate::host::{Anchor, Host};
use crate::name::{ClusterName, short_node_name};
use crate::programs::Programs;

/// Others may pass through a cluster's folder to the kubeconfig, but not list it.
pub(crate) const FOLDER_MODE: u32 = 0o711;

/// A local cluster, by its place in a state folder. It need not exist.
#[derive(Clone, Debug)]
pub struct Cluster {
    state: PathBuf,
    name: ClusterName,
}

/// Everything needed to start the cluster again.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub programs: Programs,
    /// The port of the host's loopback address that leads to the API server.
    pub api_port: u16,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    pub docker_config: PathBuf,
    pub nodes: Vec<NodeSpec>,
    /// Leaves out the default IngressClass and what serves it.
    #[serde(default)]
    pub no_ingress: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NodeSpec {
    /// Gives the node its name and its address.
    pub index: u8,
}

impl Record for Spec {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

impl Spec {
    pub fn api_address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.api_port).into()
    }
}

/// What the supervisor has built in this boot.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Live {
    pub supervisor: ProcessId,
    /// By node name.
    pub hosts: BTreeMap<String, Anchor>,
    pub started: bool,
}

impl Record for Live {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Starting,
    Running,
    /// Its supervisor is gone, as after a reboot.
    Stopped,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Stopped => "stopped",
        })
    }
}

#[derive(Debug)]
pub struct Summary {
    pub nodes: usize,
    pub state: State,
    pub api_address: SocketAddr,
}

impl Cluster {
    pub fn at(state: &Path, name: ClusterName) -> Result<Self, Fault> {
        // Host-wide names come from the path, so each folder must have only one spelling.
        Ok(Self { state: state.canonicalize().or_cannot("open", state)?, name })
    }

    /// The clusters of a state folder, by name.
    pub fn list(state: &Path) -> Result<Vec<Self>, Fault> {
        let names = files::names_in(&state.join("clusters"))?;
        let names = names.iter().filter_map(|name| name.parse().ok());
        let all: Vec<_> = names.map(|name| Self::at(state, name)).collect::<Result<_, _>>()?;
        Ok(all.into_iter().filter(Self::exists).collect())
    }

    pub fn name(&self) -> &ClusterName {
        &self.name
    }

    pub fn exists(&self) -> bool {
        self.spec_record().exists()
    }

    pub fn summary(&self) -> Result<Summary, Fault> {
        let spec = self.spec()?;
        let state = match self.live() {
            Some(Live { started: true, .. }) => State::Running,
            Some(_) => State::Starting,
            None => State::Stopped,
        };
        Ok(Summary { nodes: spec.nodes.len(), state, api_address: spec.api_address() })
    }

    /// The path of the administrator's kubeconfig.
    pub fn kubeconfig(&self) -> Result<PathBuf, Fault> {
        if self.exists() { Ok(self.kubeconfig_file()) } else { Err(self.not_found()) }
    }

    /// Arranges for `command` to run as the host of `node`, named in full or as `node-0`.
    pub fn enter(&self, node: &str, command: &mut Command) -> Result<(), Fault> {
        let indexes: Vec<u8> = self.spec()?.nodes.iter().map(|node| node.index).collect();
        let is_it = |index: &u8| node == self.name.node(*index) || node == short_node_name(*index);
        let Some(index) = indexes.iter().copied().find(is_it) else {
            let names: Vec<_> = indexes.iter().map(|&index| self.name.node(index)).collect();
            let summary = format!("cluster {} has no node {node:?}", self.name);
            let fix = format!("name one of: {}", names.join(", "));
            return Err(Fault::new(Code::ClusterNotFound, summary).fix(fix));
        };
        let node = self.name.node(index);
        let anchor = self.live().and_then(|mut live| live.hosts.remove(&node));
        let (Some(anchor), Some(cgroup)) = (anchor, Cgroup::load_live(&self.cgroup_record()))
        else {
            let name = &self.name;
            return Err(Fault::new(Code::ClusterNotFound, format!("{node} is not running"))
                .fix(format!("berth cluster delete {name} && berth cluster create {name}")));
        };
        // In the cluster's cgroup, so that whatever the command leaves running ends with it.
        let leaf = cgroup.child("exec");
        (leaf.create().and_then(|()| leaf.hold(command)))
            .or_fault(Code::CgroupUnusable, || format!("cannot enter the cgroup of {node}"))?;
        let host = Host::open(anchor)
            .or_fault(Code::ClusterNotFound, || format!("cannot enter the namespaces of {node}"))?;
        host.hold(command);
        Ok(())
    }

    pub(crate) fn spec(&self) -> Result<Spec, Fault> {
        let stored = Spec::load(&self.spec_record()).map_err(bad_record)?;
        stored.map(|stored| stored.value).ok_or_else(|| self.not_found())
    }

    /// What is running, if the supervisor is.
    pub(crate) fn live(&self) -> Option<Live> {
        Live::load_live(&self.live_record()).filter(|live| crate::supervisor::runs(live.supervisor))
    }

    fn not_found(&self) -> Fault {
        Fault::new(Code::ClusterNotFound, format!("there is no cluster named {}", self.name))
            .evidence(format!("{} does not exist", self.spec_record().display()))
            .fix(format!("berth cluster create {}", self.name))
    }

    /// Stands for this cluster in the names of cgroups, links and firewall tables.
    pub(crate) fn tag(&self) -> String {
        berth_state::host_tag(&self.folder())
    }

    pub(crate) fn cgroup_name(&self) -> String {
        format!("berth-{}", self.tag())
    }

    pub(crate) fn state(&self) -> &Path {
        &self.state
    }

    pub(crate) fn clusters_folder(&self) -> PathBuf {
        self.state.join("clusters")
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.clusters_folder().join(self.name.as_str())
    }

    pub(crate) fn spec_record(&self) -> PathBuf {
        self.folder().join("cluster.json")
    }

    pub(crate) fn kubeconfig_file(&self) -> PathBuf {
        self.folder().join("kubeconfig")
    }

    pub(crate) fn logs_folder(&self) -> PathBuf {
        self.folder().join("logs")
    }

    pub(crate) fn pki_folder(&self) -> PathBuf {
        self.folder().join("pki")
    }

    pub(crate) fn run_folder(&self) -> PathBuf {
        self.folder().join("run")
    }

    pub(crate) fn live_record(&self) -> PathBuf {
        self.run_folder().join("live.json")
    }

    pub(crate) fn cgroup_record(&self) -> PathBuf {
        self.run_folder().join("cgroup.json")
    }

    pub(crate) fn hosts_folder(&self) -> PathBuf {
        self.folder().join("hosts")
    }

    pub(crate) fn nodes_folder(&self) -> PathBuf {
        self.folder().join("nodes")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users have clusters in this format on disk: it must stay readable.
    const VERSION_1: &str = r#"{"version":1,"boot":"earlier","record":{
        "programs":{"folder":"/opt/kubernetes/bin"},"api_port":40000,
        "pod_range":"10.244.0.0/16","service_range":"10.96.0.0/16",
        "docker_config":"/root/.docker/config.json","nodes":[{"index":0},{"index":2}]}}"#;

    #[test]
    fn a_cluster_from_an_earlier_boot_is_stopped() {
        let state = tempfile::tempdir().unwrap();
        let [dev, failed] =
            ["dev", "failed"].map(|name| Cluster::at(state.path(), name.parse().unwrap()).unwrap());
        std::fs::create_dir_all(dev.folder()).unwrap();
        std::fs::create_dir_all(failed.logs_folder()).unwrap();
        std::fs::write(dev.spec_record(), VERSION_1).unwrap();

        let listed = Cluster::list(state.path()).unwrap();
        assert_eq!(listed.iter().map(Cluster::name).collect::<Vec<_>>(), [dev.name()]);
        let summary = dev.summary().unwrap();
        assert_eq!((summary.nodes, summary.state), (2, State::Stopped));
        assert_eq!(summary.api_address.to_string(), "127.0.0.1:40000");

        let enter = |node| dev.enter(node, &mut Command::new("true")).unwrap_err();
        assert_eq!(enter("node-2").summary, "dev-node-2 is not running");
        assert_eq!(enter("node-1").fix.unwrap(), "name one of: dev-node-0, dev-node-2");
        assert_eq!(failed.kubeconfig().unwrap_err().code, Code::ClusterNotFound);
    }
}
