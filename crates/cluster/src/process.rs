//! The processes that a supervisor or an agent keeps track of, its own included.

use std::io;
use std::path::PathBuf;
use std::sync::LazyLock;

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, ProcessId, Record};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

/// The latest process of a program.
#[derive(Debug, Serialize, Deserialize)]
pub struct Process(pub ProcessId);

impl Record for Process {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

/// Whether `process` is alive. One that no parent has reaped, as in many containers, is not.
pub fn runs(process: ProcessId) -> bool {
    process.open().is_some_and(|pidfd| {
        let at_once = Timespec::default();
        poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&at_once)) == Ok(0)
    })
}

/// As it was first found: once an upgrade has replaced the file, the kernel calls it deleted.
pub fn own_executable() -> Result<PathBuf, Fault> {
    static PATH: LazyLock<io::Result<PathBuf>> = LazyLock::new(std::env::current_exe);
    (PATH.as_ref().cloned()).or_fault(Code::ClusterStartFailed, || "cannot find berth's executable")
}

/// Each forwarded connection takes two descriptors.
pub fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
