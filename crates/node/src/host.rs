//! What the machine has and is.

use std::path::Path;

/// The kubelet's default threshold for evicting pods.
pub const MEMORY_RESERVE: i64 = 100 << 20;

/// The resources that pods may share.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub cpus: i64,
    pub memory: i64,
    pub storage: i64,
    pub pods: i64,
}

impl Capacity {
    pub fn measure(folder: &Path, pods: u32) -> Self {
        let memory = rustix::system::sysinfo();
        let storage = rustix::fs::statvfs(folder).map_or(0, |disk| disk.f_blocks * disk.f_frsize);
        let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        Self {
            cpus: cpus.into(),
            memory: i64::try_from(memory.totalram).unwrap_or(i64::MAX) * i64::from(memory.mem_unit),
            storage: storage.try_into().unwrap_or(i64::MAX),
            pods: pods.into(),
        }
    }

    /// What is left for pods once the node has kept back its own reserve.
    pub fn allocatable(self) -> Self {
        Self { memory: self.memory - MEMORY_RESERVE, ..self }
    }

    /// In the unit of [`resources::amount`](crate::resources::amount).
    pub fn of(self, resource: &str) -> Option<i64> {
        match resource {
            "cpu" => Some(self.cpus * 1000),
            "memory" => Some(self.memory),
            "ephemeral-storage" => Some(self.storage),
            "pods" => Some(self.pods),
            _ => None,
        }
    }
}

/// The CPU's name as Go and OCI write it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
}

pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub fn machine_id() -> String {
    std::fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().into()
}

pub fn distribution() -> String {
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    name.map_or("Linux", |name| name.trim_matches('"')).into()
}
