//! Gives the process a terminal from the container's own `devpts`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Uid};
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
