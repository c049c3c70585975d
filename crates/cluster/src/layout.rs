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
        self.clusters_folder().join(self.name().as_str())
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

    pub(crate) fn process_record(&self, program: &str) -> PathBuf {
        self.run_folder().join(format!("{program}.process.json"))
    }

    pub(crate) fn cgroup_record(&self) -> PathBuf {
        self.run_folder().join("cgroup.json")
    }

    pub(crate) fn tenants_folder(&self) -> PathBuf {
        self.folder().join("tenants")
    }

    pub(crate) fn hosts_folder(&self) -> PathBuf {
        self.folder().join("hosts")
    }

    pub(crate) fn nodes_folder(&self) -> PathBuf {
        self.folder().join("nodes")
    }
}
