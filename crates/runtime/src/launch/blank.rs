//! A mount namespace with next to nothing in it, for containers' own to be copied from.
//!
//! The node's has four mounts for each pod, so copying that one would make every launch slower than
//! the last.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, CWD, FileType, Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process;
use rustix::thread::UnshareFlags;

use crate::sys;

/// The one folder in it to mount on.
pub const STAGE: &str = "/stage";

/// Leaves the calling thread in it.
pub fn make() -> io::Result<OwnedFd> {
    let namespaces = std::fs::File::open("/proc/thread-self/ns")?;
    enter_empty_root()?;
    process::umask(Mode::empty());
    for folder in [STAGE, "/dev"] {
        fs::mkdir(folder, Mode::from_raw_mode(0o755))?;
    }
    // Files are masked with it.
    let (mode, null) = (Mode::from_raw_mode(0o666), fs::makedev(1, 3));
    fs::mknodat(CWD, "/dev/null", FileType::CharacterDevice, mode, null)?;
    mount::mount_remount("/", MountFlags::RDONLY | MountFlags::NOSUID, "")?;
    Ok(fs::openat(namespaces, "mnt", OFlags::CLOEXEC, Mode::empty())?)
}

/// Moves into a new mount namespace whose only mount is an empty tmpfs. Allocates nothing.
pub fn enter_empty_root() -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS)?;
    mount::mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // Any folder would do for the new root, and this one is sure to exist.
    mount::mount(c"tmpfs", c"/proc", c"tmpfs", MountFlags::empty(), c"mode=555")?;
    process::chdir(c"/proc")?;
    process::pivot_root(c".", c".")?;
    Ok(mount::unmount(c".", UnmountFlags::DETACH)?)
}
