//! Writes OCI resource limits to a cgroup, in the files and units of its version.

use std::io;

use oci_spec::runtime::LinuxResources;

use super::{Cgroup, read, write};

const V1_QUOTA: &str = "cpu.cfs_quota_us";

impl Cgroup {
    /// Applies the memory, CPU and process limits of `resources`. A limit of -1 lifts it.
    pub fn limit(&self, resources: &LinuxResources) -> io::Result<()> {
        let settings = match self {
            Self::V1(_) => v1_settings(resources),
            Self::V2(_) => v2_settings(resources),
        };
        for Setting { file, value, optional } in settings {
            match write(&self.path_of(file)?, &value) {
                Err(error) if optional && error.kind() == io::ErrorKind::NotFound => {}
                // v1 refuses a quota above an ancestor's, which binds this cgroup in any case.
                Err(_) if file == V1_QUOTA && self.has_tighter_ancestor(&value) => {
                    write(&self.path_of(file)?, "-1")?;
                }
                other => other?,
            }
        }
        Ok(())
    }

    /// Bounds the processes and threads in it, if the host can. A negative `limit` lifts that.
    pub fn limit_processes(&self, limit: i64) -> io::Result<()> {
        match self.path_of("pids.max").map(|file| write(&file, &or_max(limit))) {
            Ok(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// All of berth's cgroups have the same period.
    fn has_tighter_ancestor(&self, quota: &str) -> bool {
        let quotas = self.folder("cpu").into_iter().flat_map(|own| own.ancestors().skip(1));
        let mut quotas =
            quotas.filter_map(|folder| read(&folder.join(V1_QUOTA)).ok()?.trim().parse().ok());
        quotas.any(|theirs: u64| quota.parse().is_ok_and(|ours: u64| theirs < ours))
    }
}

struct Setting {
    file: &'static str,
    value: String,
    /// The file exists only if the kernel accounts for swap.
    optional: bool,
}

fn set(file: &'static str, value: impl ToString) -> Setting {
    Setting { file, value: value.to_string(), optional: false }
}

fn set_swap(file: &'static str, value: impl ToString) -> Setting {
    Setting { optional: true, ..set(file, value) }
}

fn or_max(limit: i64) -> String {
    if limit < 0 { "max".into() } else { limit.to_string() }
}

fn v1_settings(resources: &LinuxResources) -> Vec<Setting> {
    let mut settings = Vec::new();
    if let Some(limit) = resources.memory().and_then(|memory| memory.limit()) {
        // The limit with swap may never be below the one without, whichever way they move.
        settings.push(set_swap("memory.memsw.limit_in_bytes", -1));
        settings.push(set("memory.limit_in_bytes", limit));
        settings.push(set_swap("memory.memsw.limit_in_bytes", limit));
    }
    if let Some(cpu) = resources.cpu() {
        settings.extend(cpu.shares().map(|shares| set("cpu.shares", shares)));
        settings.extend(cpu.period().map(|period| set("cpu.cfs_period_us", period)));
        settings.extend(cpu.quota().map(|quota| set(V1_QUOTA, quota)));
    }
    settings.extend(resources.pids().map(|pids| set("pids.max", or_max(pids.limit()))));
    settings
}

fn v2_settings(resources: &LinuxResources) -> Vec<Setting> {
    let mut settings = Vec::new();
    if let Some(limit) = resources.memory().and_then(|memory| memory.limit()) {
        settings.push(set("memory.max", or_max(limit)));
        settings.push(set_swap("memory.swap.max", 0));
    }
    if let Some(cpu) = resources.cpu() {
        // Shares run from 2 to 262,144 and weights from 1 to 10,000.
        let weight = |shares: u64| 1 + (shares.clamp(2, 262_144) - 2) * 9_999 / 262_142;
        settings.extend(cpu.shares().map(|shares| set("cpu.weight", weight(shares))));
        let period = cpu.period().unwrap_or(100_000);
        settings
            .extend(cpu.quota().map(|quota| set("cpu.max", format!("{} {period}", or_max(quota)))));
    }
    settings.extend(resources.pids().map(|pids| set("pids.max", or_max(pids.limit()))));
    if let Some(value) =
        resources.unified().as_ref().and_then(|files| files.get("memory.oom.group"))
    {
        settings.push(set("memory.oom.group", value));
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v2_takes_weights_and_no_swap() {
        let resources = serde_json::json!({
            "memory": {"limit": 1048576},
            "cpu": {"shares": 1024, "quota": 50000, "period": 100000},
            "pids": {"limit": -1},
        });
        let settings = v2_settings(&serde_json::from_value(resources).unwrap());
        let written: Vec<_> = settings.iter().map(|s| format!("{}={}", s.file, s.value)).collect();
        assert_eq!(
            written.join(", "),
            "memory.max=1048576, memory.swap.max=0, cpu.weight=39, cpu.max=50000 100000, pids.max=max"
        );
    }
}
