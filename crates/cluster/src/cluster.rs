//! A cluster, and the records of what is running.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_runtime::Cgroup;
use berth_state::{Durability, ProcessId, Record};
use serde::{Deserialize, Serialize};

use crate::files::{self, FolderLock, OrCannot, bad_record};
use crate::host::{Anchor, Host};
use crate::layout::Home;
use crate::name::{ClusterName, short_node_name};
use crate::spec::Spec;

/// Others may pass through a cluster's folder to the kubeconfig, but not list it.
pub(crate) const FOLDER_MODE: u32 = 0o711;

/// A local cluster, by its place in a state folder. It need not exist.
#[derive(Clone, Debug)]
pub struct Cluster {
    state: PathBuf,
    name: ClusterName,
    pub(crate) home: Home,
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
    /// Its supervisor is gone, after a stop or a reboot.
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
        let state = state.canonicalize().or_cannot("open", state)?;
        Ok(Self { home: Home(state.join("clusters").join(name.as_str())), state, name })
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
        if self.exists() { Ok(self.home.kubeconfig_file()) } else { Err(self.not_found()) }
    }

    /// The same for a tenant, whose name has been checked.
    pub fn tenant_kubeconfig(&self, tenant: &str) -> Result<PathBuf, Fault> {
        let own = self.kubeconfig()?;
        let path = if tenant == berth_tenancy::SYSTEM {
            own
        } else {
            self.home.tenants_folder().join(tenant).join("kubeconfig")
        };
        path.exists().then_some(path).ok_or_else(|| {
            Fault::new(
                Code::TenantUnavailable,
                format!("cluster {} has no tenant {tenant}", self.name),
            )
            .fix(format!("berth tenant create {tenant} --cluster {}", self.name))
        })
    }

    /// Absent if the user's own folder of programs has none.
    pub fn kubectl(&self) -> Option<PathBuf> {
        self.spec().ok()?.programs.kubectl()
    }

    /// Arranges for `command` to run as the host of `node`, named in full or as `node-0`.
    pub fn enter(&self, node: &str, command: &mut Command) -> Result<(), Fault> {
        let node = self.name.node(self.find_node(&self.spec()?, node)?);
        let anchor = self.live().and_then(|mut live| live.hosts.remove(&node));
        let (Some(anchor), Some(cgroup)) = (anchor, Cgroup::load_live(&self.home.cgroup_record()))
        else {
            return Err(self.not_running(&node));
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

    /// The number of `node`, named in full or as `node-0`.
    pub(crate) fn find_node(&self, spec: &Spec, node: &str) -> Result<u8, Fault> {
        let indexes = || spec.nodes.iter().map(|node| node.index);
        let is_it = |index: &u8| node == self.name.node(*index) || node == short_node_name(*index);
        indexes().find(is_it).ok_or_else(|| {
            let names: Vec<_> = indexes().map(|index| self.name.node(index)).collect();
            Fault::new(Code::ClusterNotFound, format!("cluster {} has no node {node:?}", self.name))
                .fix(format!("name one of: {}", names.join(", ")))
        })
    }

    /// Keeps other commands from changing a cluster that exists.
    pub(crate) fn lock(&self) -> Result<(FolderLock, Spec), Fault> {
        self.spec()?;
        let lock = FolderLock::try_take(&self.folder(), FOLDER_MODE)?.ok_or_else(|| {
            let summary = format!("another berth command is changing {}", self.name);
            Fault::new(Code::ObjectConflict, summary).fix("wait for it to end")
        })?;
        Ok((lock, self.spec()?))
    }

    /// The state folder's other clusters. A stopped one keeps its ports and range by its record.
    pub(crate) fn neighbours(&self) -> Vec<(ClusterName, Spec)> {
        let others = Self::list(&self.state).into_iter().flatten();
        let others = others.filter(|other| other.name != self.name);
        others.filter_map(|other| Some((other.name.clone(), other.spec().ok()?))).collect()
    }

    pub(crate) fn spec(&self) -> Result<Spec, Fault> {
        let stored = Spec::load(&self.spec_record()).map_err(bad_record)?;
        stored.map(|stored| stored.value).ok_or_else(|| self.not_found())
    }

    /// What is running, if the supervisor is.
    pub(crate) fn live(&self) -> Option<Live> {
        Live::load_live(&self.live_record()).filter(|live| crate::process::runs(live.supervisor))
    }

    pub(crate) fn not_running(&self, what: &str) -> Fault {
        Fault::new(Code::ClusterNotFound, format!("{what} is not running"))
            .fix(format!("berth cluster start {}", self.name))
    }

    pub(crate) fn not_found(&self) -> Fault {
        Fault::new(Code::ClusterNotFound, format!("there is no cluster named {}", self.name))
            .evidence(format!("{} does not exist", self.spec_record().display()))
            .fix(format!("berth cluster create {}", self.name))
    }

    pub(crate) fn state(&self) -> &Path {
        &self.state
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
        std::fs::create_dir_all(failed.home.logs_folder()).unwrap();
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
