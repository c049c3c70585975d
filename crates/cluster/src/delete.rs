//! Deleting a cluster. No step needs the cluster to work, or its records to be readable.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_network::{Lan, Namespace};
use berth_runtime::Cgroup;
use berth_state::{Record, host_tag};
use rustix::process::Signal;

use crate::Progress;
use crate::cluster::{Cluster, FOLDER_MODE};
use crate::files::{self, FolderLock, PUBLIC};
use crate::host::{self, Host};

/// Releases the image store's leases whose holders' names start with the given prefix.
pub type ReleaseLeases<'a> = &'a dyn Fn(&str) -> Result<(), Fault>;

impl Cluster {
    /// Removes every process, mount, link, rule, cgroup and file of the cluster. Can be repeated.
    pub async fn delete(
        &self,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        files::make_folder(&self.clusters_folder(), PUBLIC)?;
        let _lock = FolderLock::take(&self.folder(), FOLDER_MODE).await?;
        self.dismantle(release_leases, progress).await?;
        files::remove(&self.folder())
    }

    /// Removes all but the logs. After a failure the cluster stays listed, for another try.
    pub(crate) async fn dismantle(
        &self,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        // A file of the user's must not keep a cluster from being deleted.
        if let Err(fault) = self.unmerge_kubeconfig() {
            progress(Progress::Warning(format!("the cluster is still in a kubeconfig: {fault}")));
        }
        let ended = self.end_processes();
        let mut steps = vec![self.remove_network().await];
        // A process that survived may still be using its files and images.
        if ended.is_ok() {
            for node in files::names_in(&self.nodes_folder())? {
                steps.push(release_leases(&host_tag(&self.nodes_folder().join(node))));
            }
            steps.push(host::release_overlays(&self.hosts_folder()));
            let kept = [self.spec_record(), self.home.logs_folder()];
            let names = files::names_in(&self.folder())?;
            let paths = names.iter().map(|name| self.folder().join(name));
            steps
                .extend(paths.filter(|path| !kept.contains(path)).map(|path| files::remove(&path)));
        }
        let mut faults = std::iter::once(ended).chain(steps).filter_map(Result::err);
        match faults.next() {
            Some(first) => Err(faults.fold(first, |first, next| first.evidence(next.to_string()))),
            None => files::remove(&self.spec_record()),
        }
    }

    /// The supervisor goes first, or it would restart the others.
    ///
    /// Whoever leaves a mount namespace last waits while its overlays sync their whole backing
    /// filesystem. Let that be the holder of the result, rather than a process that has a deadline.
    pub(crate) fn end_supervisor(&self) -> Vec<Host> {
        let Some(live) = self.live() else { return Vec::new() };
        let hosts = live.hosts.into_values().flat_map(Host::open).collect();
        live.supervisor.signal(Signal::KILL);
        hosts
    }

    /// The nodes' mounts and links are in namespaces that end with these processes.
    pub(crate) fn end_processes(&self) -> Result<(), Fault> {
        let hosts = self.end_supervisor();
        let ended = match Cgroup::load_live(&self.home.cgroup_record()) {
            Some(cgroup) => cgroup.destroy(),
            None => destroy_cgroups_named(&self.cgroup_name()),
        };
        drop(hosts);
        ended.or_fault(Code::CgroupUnusable, || {
            format!("cannot end the processes of {}", self.name())
        })
    }

    pub(crate) async fn remove_network(&self) -> Result<(), Fault> {
        Lan::remove(&Namespace::current()?, &self.tag()).await
    }
}

/// Finds a cluster's cgroup without its record, as after someone has removed the state folder.
fn destroy_cgroups_named(name: &str) -> io::Result<()> {
    let mut folders = vec![PathBuf::from("/sys/fs/cgroup")];
    while let Some(folder) = folders.pop() {
        if is_named(&folder, name) {
            // One folder is emptied and removed in the same way in either version.
            Cgroup::V2(folder).destroy()?;
            continue;
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(children.map(|entry| entry.path()));
    }
    Ok(())
}

/// Under systemd the cgroup is a scope, `NAME-PID.scope`.
fn is_named(folder: &Path, name: &str) -> bool {
    let rest = folder.file_name().and_then(|last| last.to_str()?.strip_prefix(name));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-') && rest.ends_with(".scope"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clusters_own_cgroup_matches() {
        let matches = |path: &str| is_named(Path::new(path), "berth-0a1b2c3d");
        assert!(matches("/sys/fs/cgroup/memory/berth-0a1b2c3d"));
        assert!(matches("/sys/fs/cgroup/system.slice/berth-0a1b2c3d-812.scope"));
        assert!(!matches("/sys/fs/cgroup/berth-0a1b2c3e"));
        assert!(!matches("/sys/fs/cgroup/berth-0a1b2c3d-other"));
        assert!(!matches("/sys/fs/cgroup"));
    }
}
