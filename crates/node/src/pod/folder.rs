//! A pod's files on the node.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use berth_runtime::{Mount, Sandbox};
use berth_state::Twin;

use super::Observed;
use crate::key::{PodKey, TenantName};
use crate::node::NodeFolder;

#[derive(Clone, Debug)]
pub struct PodFolder {
    disk: PathBuf,
    memory: PathBuf,
    record: Twin,
}

impl PodFolder {
    pub fn of(node: &NodeFolder, key: &PodKey) -> Self {
        Self::named(node, Path::new(&key.slug()))
    }

    fn named(node: &NodeFolder, name: &Path) -> Self {
        let disk = node.pods().join(name);
        let record = node.twin(&format!("pod.{}", name.display()), disk.join("pod.json"));
        Self { disk, memory: node.memory().join(name), record }
    }

    pub fn all(node: &NodeFolder) -> Vec<Self> {
        let entries = std::fs::read_dir(node.pods()).into_iter().flatten().flatten();
        entries.map(|entry| Self::named(node, Path::new(&entry.file_name()))).collect()
    }

    /// As much of the pod's key as the folder's name tells, if the pod is `tenant`'s.
    pub fn nameless_key(&self, tenant: &TenantName) -> Option<PodKey> {
        let uid =
            self.disk.file_name()?.to_str()?.strip_prefix(tenant.as_str())?.strip_prefix('_')?;
        Some(PodKey {
            tenant: tenant.clone(),
            namespace: String::new(),
            name: String::new(),
            uid: uid.into(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.disk
    }

    pub fn record(&self) -> &Twin {
        &self.record
    }

    pub fn namespaces(&self) -> Sandbox {
        Sandbox::at(self.memory.join("namespaces"))
    }

    pub fn isolation(&self) -> PathBuf {
        self.memory.join("isolation.json")
    }

    /// `hosts`, `hostname` or `resolv.conf`. On disk, since a container may write to them.
    pub fn etc(&self, name: &str) -> PathBuf {
        self.disk.join(name)
    }

    pub fn shared_memory(&self) -> PathBuf {
        self.memory.join("shm")
    }

    pub fn disk_volume(&self, name: &str) -> PathBuf {
        self.disk.join("volumes").join(name)
    }

    pub fn memory_volume(&self, name: &str) -> PathBuf {
        self.memory.join("volumes").join(name)
    }

    /// What a virtual machine has on disk. No volume can have this name.
    pub fn machine_disks(&self) -> PathBuf {
        self.disk_volume("@machine")
    }

    pub fn machine_memory(&self) -> PathBuf {
        self.memory.join("machine")
    }

    /// Where a container's subPath is pinned.
    pub fn sub_path(&self, container: &str, index: usize) -> PathBuf {
        self.memory.join("subpaths").join(format!("{container}.{index}"))
    }

    pub fn container(&self, name: &str) -> PathBuf {
        self.disk.join("containers").join(name)
    }

    pub fn log(&self, container: &str, run: u32) -> PathBuf {
        self.container(container).join(format!("{run}.log"))
    }

    /// The logs that are here, each after a name that says whose it is.
    pub fn named_logs(&self) -> Vec<(PathBuf, PathBuf)> {
        let Ok(Some(stored)) = self.record.load() else { return Vec::new() };
        let Observed { key, containers, .. } = stored.value;
        let pod = PathBuf::from(format!("{}_{}", key.namespace, key.name));
        let mut logs = Vec::new();
        for container in containers.keys() {
            let files = std::fs::read_dir(self.container(container)).into_iter().flatten();
            for file in files.flatten() {
                if file.file_name().to_string_lossy().contains(".log") {
                    logs.push((pod.join(container).join(file.file_name()), file.path()));
                }
            }
        }
        logs
    }

    pub fn termination_message(&self, container: &str) -> PathBuf {
        self.container(container).join("termination-message")
    }

    /// Removes the namespaces and volumes, and keeps the logs and the record.
    pub fn clear(&self) -> io::Result<()> {
        self.namespaces().remove()?;
        berth_runtime::unmount(&self.shared_memory())?;
        remove_with_mounts(&self.memory)?;
        remove_with_mounts(&self.disk.join("volumes"))
    }

    pub fn remove(&self) -> io::Result<()> {
        self.clear()?;
        self.record.remove()?;
        berth_state::remove_tree(&self.disk)
    }
}

/// Detaches whatever is mounted beneath `folder`, leaving its contents alone, and removes the rest.
fn remove_with_mounts(folder: &Path) -> io::Result<()> {
    // Most pods have no such mount, and the table is long on a full node.
    if berth_state::remove_tree(folder).is_ok() {
        return Ok(());
    }
    let points = Mount::all()?.into_iter().map(|mount| mount.point);
    // Parents first, which take their children with them.
    for point in BTreeSet::from_iter(points.filter(|point| point.starts_with(folder))) {
        berth_runtime::unmount(&point)?;
    }
    berth_state::remove_tree(folder)
}
