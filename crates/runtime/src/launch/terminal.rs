//! Gives the process a terminal from the container's own `devpts`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Uid};
use rustix::mount::OpenTreeFlags;
use rustix::pty::OpenptFlags;

use super::Report;
use crate::protocol;

const DEVPTS_MAGIC: u32 = 0x1cd1;

pub fn open(reports: BorrowedFd<'_>, owner: u32) -> io::Result<()> {
    // A running container can rearrange its /dev, so look before opening.
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let devpts =
        rustix::fs::openat2(CWD, "/dev/pts", flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    if !super::root::is_on(devpts.as_fd(), DEVPTS_MAGIC) {
        return Err(io::Error::other("/dev/pts is not a devpts mount"));
    }
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::openat2(devpts, "ptmx", flags, Mode::empty(), ResolveFlags::NO_XDEV)?;
    rustix::pty::unlockpt(&master)?;
    let terminal =
        rustix::pty::ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::CLOEXEC)?;
    rustix::fs::fchown(&terminal, Some(Uid::from_raw(owner)), None)?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    rustix::stdio::dup2_stdin(&terminal)?;
    rustix::stdio::dup2_stdout(&terminal)?;
    rustix::stdio::dup2_stderr(&terminal)?;
    protocol::send(reports, &Report::Terminal, &[master.as_fd()])
}

/// Shows the terminal as `/dev/console` too, which is where an init system writes.
pub fn make_console() -> io::Result<()> {
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let made =
        rustix::fs::openat2(CWD, "/dev/console", flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    // A volume stands there.
    if matches!(made, Err(rustix::io::Errno::EXIST)) {
        return Ok(());
    }
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    super::mounts::place(&rustix::mount::open_tree(rustix::stdio::stdin(), "", flags)?, &made?)
}
