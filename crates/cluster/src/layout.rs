//! A cluster's folder: where each part lives.
//!
//! ```text
//! STATE/clusters/NAME/
//!     cluster.json    what was asked for; the cluster exists while this does
//!     kubeconfig      the administrator's
//!     merged.json     how to take the cluster out of the user's own kubeconfig
//!     logs/  pki/  etcd/
//!     run/            records of what a reboot ends
//!     hosts/NODE/     what was written to a node's root filesystem
//!     nodes/NODE/     the node daemon's own state
//!     tenants/NAME/   a tenant's record, kubeconfig and authorities
//!     tenants/@etcd/  the store that the tenants share
//! ```

use std::path::PathBuf;

use crate::Cluster;

/// The parts that a local cluster's folder has in common with a [machine](crate::Machine)'s.
#[derive(Clone, Debug)]
pub struct Home(pub PathBuf);

impl Home {
    pub fn kubeconfig_file(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    pub fn logs_folder(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub fn pki_folder(&self) -> PathBuf {
        self.0.join("pki")
    }

    pub fn run_folder(&self) -> PathBuf {
        self.0.join("run")
    }

    pub fn process_record(&self, program: &str) -> PathBuf {
        self.run_folder().join(format!("{program}.process.json"))
    }

    pub fn cgroup_record(&self) -> PathBuf {
        self.run_folder().join("cgroup.json")
    }

    pub fn tenants_folder(&self) -> PathBuf {
        self.0.join("tenants")
    }
}

impl Cluster {
    /// Stands for this cluster in the names of cgroups, links and firewall tables.
    pub(crate) fn tag(&self) -> String {
        berth_state::host_tag(&self.folder())
    }

    pub(crate) fn cgroup_name(&self) -> String {
        format!("berth-{}", self.tag())
    }

    pub(crate) fn clusters_folder(&self) -> PathBuf {
        self.state().join("clusters")
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.home.0.clone()
    }

    pub(crate) fn spec_record(&self) -> PathBuf {
        self.folder().join("cluster.json")
    }

    pub(crate) fn live_record(&self) -> PathBuf {
        self.home.run_folder().join("live.json")
    }

    pub(crate) fn hosts_folder(&self) -> PathBuf {
        self.folder().join("hosts")
    }

    pub(crate) fn nodes_folder(&self) -> PathBuf {
        self.folder().join("nodes")
    }
}
