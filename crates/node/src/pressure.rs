//! Whether the node is running out of memory, disk or process ids.

use crate::host::MEMORY_RESERVE;
use crate::node::Node;

/// Below this much free disk the node is under pressure. The kubelet's 10% would count a
/// workstation with 90 GB free as full.
const DISK_RESERVE: u64 = 1 << 30;

/// One of the Node's pressure conditions.
pub struct Pressure {
    pub kind: &'static str,
    pub present: bool,
    pub reason: &'static str,
    pub message: String,
}

pub fn measure(node: &Node) -> [Pressure; 3] {
    let pressure =
        |kind, shortage: Option<String>, reasons: [&'static str; 2], fine: &str| Pressure {
            kind,
            present: shortage.is_some(),
            reason: reasons[usize::from(shortage.is_some())],
            message: shortage.unwrap_or_else(|| fine.into()),
        };
    let memory = available_memory().filter(|&bytes| bytes < MEMORY_RESERVE);
    let disk = rustix::fs::statvfs(node.folder.path()).ok().filter(|disk| {
        disk.f_bavail * disk.f_frsize < DISK_RESERVE.min(disk.f_blocks * disk.f_frsize / 10)
    });
    let pids = spare_pids().filter(|&spare| spare < 100);
    [
        pressure(
            "MemoryPressure",
            memory.map(|_| format!("under {} MiB of memory is available", MEMORY_RESERVE >> 20)),
            ["KubeletHasSufficientMemory", "KubeletHasInsufficientMemory"],
            "the node has sufficient memory available",
        ),
        pressure(
            "DiskPressure",
            disk.map(|_| {
                format!("the disk that holds {} is nearly full", node.folder.path().display())
            }),
            ["KubeletHasNoDiskPressure", "KubeletHasDiskPressure"],
            "the node has no disk pressure",
        ),
        pressure(
            "PIDPressure",
            pids.map(|_| "the node is running out of process ids".into()),
            ["KubeletHasSufficientPID", "KubeletHasInsufficientPID"],
            "the node has sufficient PID available",
        ),
    ]
}

fn available_memory() -> Option<i64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(line.split_whitespace().next()?.parse::<i64>().ok()? * 1024)
}

fn spare_pids() -> Option<i64> {
    let most: i64 =
        std::fs::read_to_string("/proc/sys/kernel/pid_max").ok()?.trim().parse().ok()?;
    Some(most - i64::from(rustix::system::sysinfo().procs))
}
