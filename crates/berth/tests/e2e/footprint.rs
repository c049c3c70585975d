//! What is on a sealed host: its processes, and all that berth could leave behind.

use std::fs;

use berth_rig::{require, run, sh};

/// The pid and command line of each live process on this sealed host.
fn processes() -> Vec<(u32, String)> {
    let describe = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let line = fs::read_to_string(entry.path().join("cmdline")).ok()?;
        (!line.is_empty()).then(|| (pid, line.replace('\0', " ")))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect()
}

/// Everything that berth could leave on a host.
pub fn footprint() -> String {
    let rules = run(require("nft", "nftables").args(["--stateless", "list", "ruleset"]));
    let rest = sh("ls /sys/class/net; ip -4 route show table all; ip rule; cat /proc/self/mounts
        find /sys/fs/cgroup -type d | sort");
    format!("{rules}{rest}{:#?}", processes())
}

#[track_caller]
pub fn assert_leaves(expected: &str) {
    let found = footprint();
    assert!(found == expected, "the host has changed from:\n{expected}\nto:\n{found}");
}
