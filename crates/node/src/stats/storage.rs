//! A pod's ephemeral storage: what its containers have written, their logs, and its emptyDirs.

use std::collections::BTreeMap;

use super::disk::Footprint;
use crate::node::Node;
use crate::pod::{Desired, Observed, PodFolder};

#[derive(Debug, Default)]
pub struct PodStorage {
    pub containers: BTreeMap<String, ContainerStorage>,
    /// The emptyDirs that are on disk.
    pub volumes: BTreeMap<String, Footprint>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ContainerStorage {
    pub root: Footprint,
    pub logs: Footprint,
}

impl PodStorage {
    /// Walks the pod's files, so it blocks.
    pub fn of(node: &Node, desired: &Desired, observed: &Observed) -> Self {
        let folder = PodFolder::of(&node.folder, &observed.key);
        let containers = observed.containers.iter().map(|(name, container)| {
            let written = container.run.as_ref().map(|run| node.runtime.writable_layer(&run.id));
            let written = if desired.is_vm() { Some(folder.machine_disks()) } else { written };
            let root = written.as_deref().map(Footprint::of).unwrap_or_default();
            (name.clone(), ContainerStorage { root, logs: Footprint::of(&folder.container(name)) })
        });
        let volumes = (desired.spec().volumes.iter().flatten())
            .filter(|volume| {
                volume.empty_dir.as_ref().is_some_and(|dir| dir.medium.as_deref() != Some("Memory"))
            })
            .map(|volume| (volume.name.clone(), Footprint::of(&folder.disk_volume(&volume.name))));
        Self { containers: containers.collect(), volumes: volumes.collect() }
    }

    pub fn total(&self) -> Footprint {
        let containers = self.containers.values().map(|each| each.total());
        containers.chain(self.volumes.values().copied()).sum()
    }
}

impl ContainerStorage {
    pub fn total(self) -> Footprint {
        self.root + self.logs
    }
}
