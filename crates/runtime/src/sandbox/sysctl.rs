//! Sets the sysctls of the calling thread's namespaces.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};

use super::IdRange;

/// `ids` is the range of the user namespace that owns them, if the host's does not.
pub fn set(name: &str, value: &str, ids: Option<IdRange>) -> io::Result<()> {
    let written = match ids {
        // The kernel reads these group ids as the writer's namespace numbers them.
        Some(ids) if name == "net.ipv4.ping_group_range" => {
            let shift = |id: &str| id.parse().map_or(id.into(), |id| ids.on_host(id).to_string());
            value.split_whitespace().map(shift).collect::<Vec<_>>().join(" ")
        }
        _ => value.into(),
    };
    open(name).and_then(|file| rustix::io::write(file, written.as_bytes())).map(drop).map_err(
        |error| io::Error::other(format!("cannot set the sysctl {name} to {value:?}: {error}")),
    )
}

fn open(name: &str) -> rustix::io::Result<OwnedFd> {
    let path = format!("sys/{}", name.replace('.', "/"));
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    match rustix::fs::open(format!("/proc/{path}"), flags, Mode::empty()) {
        // As when the node is itself in a container.
        Err(Errno::ROFS) => {
            let context = mount::fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
            mount::fsconfig_create(&context)?;
            let proc =
                mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
            rustix::fs::openat(proc, path, flags, Mode::empty())
        }
        opened => opened,
    }
}
