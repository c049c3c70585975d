//! A pod's user namespace, and the host's ids that stand behind it.

use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{Gid, Uid};
use rustix::process::WaitOptions;
use rustix::thread::{self, CapabilitySets, UnshareFlags};
use serde::{Deserialize, Serialize};

use crate::sys;

/// The host's user and group ids that a pod knows as 0 to 65535.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRange {
    pub first: u32,
}

impl IdRange {
    pub const LENGTH: u32 = 1 << 16;

    /// The host's id for `id`, or for the last of the range if `id` is past it.
    pub(crate) fn on_host(self, id: u32) -> u32 {
        self.first + id.min(Self::LENGTH - 1)
    }

    /// Gives the calling thread the ids of the pod's root, so that what it creates is that root's.
    /// It keeps the capabilities that it has on the host.
    pub(crate) fn act_as_root(self) -> io::Result<()> {
        let held = thread::capabilities(None)?;
        thread::set_keep_capabilities(true)?;
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw(self.first))?;
        thread::set_thread_uid(Uid::from_raw(self.first))?;
        thread::set_keep_capabilities(false)?;
        Ok(thread::set_capabilities(None, CapabilitySets { effective: held.permitted, ..held })?)
    }

    /// Makes a user namespace of this range that owns new `others`, and shows `pin` their folder.
    /// No thread can do that, so a child does, and lives for the length of this call.
    pub(super) fn create_namespaces(
        self,
        others: UnshareFlags,
        pin: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let child = sys::fork_namespace_holder(theirs.as_fd(), others)?;
        drop(theirs);
        let folder = Path::new("/proc").join(child.as_raw_pid().to_string());
        let made = (|| {
            for map in ["uid_map", "gid_map"] {
                fs::write(folder.join(map), format!("0 {} {}", self.first, Self::LENGTH))?;
            }
            let mut errno = [0; 4];
            ours.write_all(&[0]).and_then(|()| ours.read_exact(&mut errno))?;
            match i32::from_ne_bytes(errno) {
                0 => pin(&folder.join("ns")),
                errno => Err(io::Error::from_raw_os_error(errno)),
            }
        })();
        drop(ours);
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()))?;
        made
    }
}
