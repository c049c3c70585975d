//! The system calls that no safe wrapper offers. All of this crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// Gives the calling thread mount and hostname namespaces of its own.
pub fn unshare_mounts_and_hostname() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can break Rust's assumptions, and it stays shared.
    Ok(unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS | UnshareFlags::NEWUTS) }?)
}

/// Has `command`'s process join each of `namespaces` before it looks for its program.
pub fn join_before_exec(command: &mut Command, namespaces: Vec<OwnedFd>) {
    let join = move || {
        for namespace in &namespaces {
            move_into_link_name_space(namespace.as_fd(), None)?;
        }
        Ok(())
    };
    // SAFETY: the closure only calls setns(2): it neither allocates nor takes a lock.
    unsafe { command.pre_exec(join) };
}
