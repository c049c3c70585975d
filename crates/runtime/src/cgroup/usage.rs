//! Reads what a cgroup's processes use, with all the cgroups beneath it, in either version.

use std::io;
use std::time::Duration;

use super::{Cgroup, read};

/// In bytes, but for the faults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryUse {
    pub total: u64,
    /// All but the file cache that the kernel would drop first.
    pub working_set: u64,
    pub anonymous: u64,
    pub page_faults: u64,
    pub major_page_faults: u64,
}

impl Cgroup {
    pub fn cpu_time(&self) -> io::Result<Duration> {
        Ok(match self {
            Self::V1(_) => Duration::from_nanos(self.number("cpuacct.usage")?),
            Self::V2(_) => Duration::from_micros(field(&self.file("cpu.stat")?, "usage_usec")),
        })
    }

    pub fn memory_use(&self) -> io::Result<MemoryUse> {
        // Only v1 has figures that leave out the cgroups beneath, and they have the plain names.
        let (total, prefix, anonymous) = match self {
            Self::V1(_) => ("memory.usage_in_bytes", "total_", "rss"),
            Self::V2(_) => ("memory.current", "", "anon"),
        };
        let (total, details) = (self.number(total)?, self.file("memory.stat")?);
        let detail = |name: &str| field(&details, &format!("{prefix}{name}"));
        Ok(MemoryUse {
            total,
            working_set: total.saturating_sub(detail("inactive_file")),
            anonymous: detail(anonymous),
            page_faults: detail("pgfault"),
            major_page_faults: detail("pgmajfault"),
        })
    }

    /// How many process ids are taken. Each thread has one.
    pub fn tasks(&self) -> io::Result<u64> {
        self.number("pids.current")
    }

    fn number(&self, name: &str) -> io::Result<u64> {
        self.file(name)?.trim().parse().map_err(io::Error::other)
    }

    fn file(&self, name: &str) -> io::Result<String> {
        read(&self.path_of(name)?)
    }
}

/// The number on the line `name NUMBER`, or 0.
fn field(text: &str, name: &str) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.and_then(|value| value.parse().ok()).unwrap_or(0)
}
