//! What the machine has and is.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_runtime::MemoryUse;
use jiff::Timestamp;

use crate::eviction::{Signal, Thresholds};
use crate::stats::disk::Filesystem;

/// Searched after `PATH`, which a service may have little of.
pub const PROGRAM_FOLDERS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The resources that pods may share.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub cpus: i64,
    pub memory: i64,
    pub storage: i64,
    pub pods: i64,
    /// The thresholds for evicting pods, which no pod may count on.
    memory_reserve: i64,
    storage_reserve: i64,
}

impl Capacity {
    pub fn measure(folder: &Path, pods: u32, thresholds: &Thresholds) -> Self {
        let memory = memory().map_or(0, |memory| memory.capacity);
        let storage = Filesystem::of(folder).map_or(0, |disk| disk.bytes.capacity);
        let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count());
        let reserve = |signal, all| thresholds.floor(signal, all).min(all).cast_signed();
        Self {
            cpus: cpus.into(),
            memory: memory.cast_signed(),
            storage: storage.cast_signed(),
            pods: pods.into(),
            memory_reserve: reserve(Signal::Memory, memory),
            storage_reserve: reserve(Signal::NodeBytes, storage),
        }
    }

    /// What is left for pods once the node has kept back its reserves.
    pub fn allocatable(self) -> Self {
        Self {
            memory: self.memory - self.memory_reserve,
            storage: self.storage - self.storage_reserve,
            ..self
        }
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

/// How much there is of something, and how much of it is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Supply {
    pub capacity: u64,
    pub available: u64,
}

impl Supply {
    pub fn used(self) -> u64 {
        self.capacity.saturating_sub(self.available)
    }
}

pub fn memory() -> Option<Supply> {
    let info = read_to_string("/proc/meminfo").ok()?;
    let bytes = |name| Some(field(&info, name)? * 1024);
    Some(Supply { capacity: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
}

/// The working set is all that the kernel says it could not give to a new process.
pub fn memory_use() -> Option<MemoryUse> {
    let (memory, counts) = (memory()?, read_to_string("/proc/vmstat").ok()?);
    let bytes = |name| Some(field(&counts, name)? * rustix::param::page_size() as u64);
    Some(MemoryUse {
        total: memory.capacity.saturating_sub(bytes("nr_free_pages")?),
        working_set: memory.used(),
        anonymous: bytes("nr_anon_pages")?,
        page_faults: field(&counts, "pgfault")?,
        major_page_faults: field(&counts, "pgmajfault")?,
    })
}

/// This process's resident memory, in bytes.
pub fn own_memory() -> Option<u64> {
    Some(field(&read_to_string("/proc/self/status").ok()?, "VmRSS:")? * 1024)
}

/// The time that all CPUs together have spent working.
pub fn cpu_time() -> Option<Duration> {
    let stat = read_to_string("/proc/stat").ok()?;
    let columns: Vec<&str> = stat.lines().next()?.split_whitespace().collect();
    // User, nice, system, and both kinds of interrupt.
    let busy = [1, 2, 3, 6, 7].map(|column| columns.get(column)?.parse::<u64>().ok());
    let ticks = busy.into_iter().sum::<Option<u64>>()?;
    Some(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
}

pub fn process_ids() -> Option<Supply> {
    let limit = |name| read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok();
    let capacity = u64::min(limit("pid_max")?, limit("threads-max")?);
    let load = read_to_string("/proc/loadavg").ok()?;
    let tasks = load.split_once('/')?.1.split(' ').next()?.parse().ok()?;
    Some(Supply { capacity, available: capacity.saturating_sub(tasks) })
}

/// One of so many `parts` of the host's process ids, as a cgroup's limit.
pub fn share_of_process_ids(parts: i64) -> i64 {
    process_ids().map_or(-1, |ids| ids.capacity.cast_signed() / parts)
}

pub fn booted() -> Timestamp {
    let stat = read_to_string("/proc/stat").unwrap_or_default();
    let second = field(&stat, "btime").unwrap_or(0);
    Timestamp::from_second(second.cast_signed()).unwrap_or_default()
}

/// The number that follows `name` at the start of a line.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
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

/// A program of the node's.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(std::env::split_paths(PROGRAM_FOLDERS));
    folders.map(|folder| folder.join(name)).find(|path| path.is_absolute() && path.is_file())
}

pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub fn machine_id() -> String {
    read_to_string("/etc/machine-id").unwrap_or_default().trim().into()
}

pub fn distribution() -> String {
    let release = read_to_string("/etc/os-release").unwrap_or_default();
    let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    name.map_or("Linux", |name| name.trim_matches('"')).into()
}
