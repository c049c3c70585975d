//! The traffic of a network namespace.

use std::fmt::Display;
use std::fs::read_to_string;

use jiff::Timestamp;

use super::summary::{InterfaceStats, NetworkStats};

/// The traffic on the interface that has the process's default route.
pub fn of_process(pid: impl Display) -> Option<NetworkStats> {
    let routes = read_to_string(format!("/proc/{pid}/net/route")).ok()?;
    let name = routes.lines().find_map(|line| {
        let (name, rest) = line.split_once('\t')?;
        rest.starts_with("00000000\t").then_some(name)
    })?;
    let table = read_to_string(format!("/proc/{pid}/net/dev")).ok()?;
    let row = table.lines().find_map(|row| row.trim().strip_prefix(name)?.strip_prefix(':'))?;
    let column = |index| row.split_whitespace().nth(index)?.parse().ok();
    let default = InterfaceStats {
        name: name.into(),
        rx_bytes: column(0)?,
        rx_errors: column(2)?,
        tx_bytes: column(8)?,
        tx_errors: column(10)?,
    };
    Some(NetworkStats { time: Timestamp::now(), interfaces: [default.clone()], default })
}
