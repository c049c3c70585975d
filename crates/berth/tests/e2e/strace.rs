//! Makes a running process's system calls fail, wait, or kill it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use berth_rig::require;

/// Lasts until it is dropped.
pub struct Injection(Child);

impl Injection {
    /// `calls` and `effect` are as strace's `--inject` takes them.
    pub fn new(pid: u32, threads: bool, calls: &str, effect: &str) -> Self {
        let mut strace = require("strace", "strace")
            .args(["--output=/dev/null", &format!("--trace={calls}")])
            .arg(format!("--inject={calls}:{effect}"))
            .args(threads.then_some("--follow-forks"))
            .arg(format!("--attach={pid}"))
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut said = String::new();
        BufReader::new(strace.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
        assert!(said.contains("attached"), "{said}");
        Self(strace)
    }
}

impl Drop for Injection {
    fn drop(&mut self) {
        // Asked to detach from a process that is dying, strace can wait for ever.
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
