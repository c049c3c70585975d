//! How the keeper's process comes to be: started by the daemon, or re-executed on an upgrade.
//!
//! Every container begins as a fork of the keeper, so `/proc/self/exe` in a hostile image names
//! berth's own executable (CVE-2019-5736). The keeper therefore runs from a detached, read-only
//! mount of it, which it makes `noexec` once it is loaded: no container can run it or write to it.

use std::collections::HashMap;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::CWD;
use rustix::io::FdFlags;
use rustix::mount::{MountAttrFlags, MountPropagationFlags, OpenTreeFlags};
use rustix::process::{DumpableBehavior, Resource, Rlimit};

use crate::{ContainerId, sys};

pub const LOG: &str = "keeper.log";

/// The inputs and terminals that cross an upgrade, as `ID=DESCRIPTOR` words.
const INPUTS: &str = "BERTH_KEEPER_INPUTS";

/// A detached, read-only mount of this process's executable.
pub fn guarded_executable() -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = rustix::mount::open_tree(CWD, "/proc/self/exe", flags)?;
    sys::mount_setattr(
        mount.as_fd(),
        MountAttrFlags::MOUNT_ATTR_RDONLY,
        MountPropagationFlags::PRIVATE,
        false,
    )?;
    Ok(mount)
}

/// The mount is passed as standard input, which gives it both a path and a known descriptor.
fn command_from(executable: OwnedFd, folder: &Path) -> Command {
    let mut command = Command::new("/proc/self/fd/0");
    command.arg0("berth").arg("keeper").arg(folder).stdin(executable).env_clear().current_dir("/");
    command
}

/// The command that starts a keeper for `folder`.
pub fn command(folder: &Path) -> io::Result<Command> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut command = command_from(guarded_executable()?, folder);
    command.stdout(Stdio::piped());
    command.stderr(File::options().create(true).append(true).open(folder.join(LOG))?);
    sys::detach(&mut command);
    Ok(command)
}

/// Executes a new keeper in this process, which stays the containers' parent.
pub fn replace<'a>(
    executable: OwnedFd,
    folder: &Path,
    inputs: impl Iterator<Item = (&'a ContainerId, BorrowedFd<'a>)>,
) -> io::Error {
    let words: Vec<String> = inputs
        .filter(|(_, fd)| rustix::io::fcntl_setfd(fd, FdFlags::empty()).is_ok())
        .map(|(id, fd)| format!("{id}={}", fd.as_raw_fd()))
        .collect();
    command_from(executable, folder).env(INPUTS, words.join(" ")).exec()
}

/// The first thing that a keeper does. Returns the inputs that an upgrade handed over.
pub fn settle() -> io::Result<HashMap<ContainerId, OwnedFd>> {
    let inherit = |word: &str| {
        let (id, fd) = word.split_once('=')?;
        Some((id.to_owned().try_into().ok()?, sys::inherit(fd.parse().ok()?)?))
    };
    let inputs = std::env::var(INPUTS).unwrap_or_default().split(' ').filter_map(inherit).collect();

    let (noexec, keep) = (MountAttrFlags::MOUNT_ATTR_NOEXEC, MountPropagationFlags::empty());
    sys::mount_setattr(rustix::stdio::stdin(), noexec, keep, false)?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    // Children inherit this until they exec, which closes their /proc entries to containers.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // A container that runc or crun starts becomes our child when they exit.
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::thread::set_name(c"berth-keeper")?;
    allow_all_descriptors()?;
    Ok(inputs)
}

/// The keeper and the daemon both hold some for each container, and the usual 1,024 is too few.
pub fn allow_all_descriptors() -> io::Result<()> {
    let files = rustix::process::getrlimit(Resource::Nofile);
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?)
}

/// Closes standard output, for which the daemon is waiting.
pub fn announce_ready() -> io::Result<()> {
    Ok(rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?)
}
