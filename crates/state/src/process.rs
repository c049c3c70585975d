//! A process named so that a reused pid is never mistaken for it.

use std::io;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

/// A pid and its start time. Unique within one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    /// In clock ticks since boot.
    pub start_time: u64,
}

impl ProcessId {
    pub fn current() -> io::Result<Self> {
        Self::of(rustix::process::getpid().as_raw_pid())
    }

    pub fn of(pid: i32) -> io::Result<Self> {
        let stat = std::fs::read(format!("/proc/{pid}/stat"))?;
        // The second field is the program's name, which may hold anything, brackets included.
        let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        let start_time = String::from_utf8_lossy(after_name)
            .split_whitespace()
            .nth(19)
            .and_then(|field| field.parse().ok())
            .ok_or_else(|| io::Error::other(format!("/proc/{pid}/stat has no start time")))?;
        Ok(Self { pid, start_time })
    }

    /// A pidfd for the process, or `None` once it has been reaped. It polls readable on exit.
    pub fn open(self) -> Option<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(self.pid)?, PidfdFlags::empty()).ok()?;
        // Checked after the open, so that the pid cannot change hands in between.
        (Self::of(self.pid).ok()? == self).then_some(pidfd)
    }

    /// Sends `signal`. Does nothing if the process is gone.
    pub fn signal(self, signal: Signal) {
        if let Some(pidfd) = self.open() {
            _ = pidfd_send_signal(pidfd, signal);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_pid_is_another_process() {
        let this = ProcessId::current().unwrap();
        assert!(this.open().is_some());
        assert!(ProcessId { start_time: this.start_time + 1, ..this }.open().is_none());
    }
}
