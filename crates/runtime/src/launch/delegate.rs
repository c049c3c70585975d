//! Hands a container's bundle to runc or crun.
//!
//! The runtime runs in a mount namespace where the overlay is mounted, and where the pod's cgroup
//! stands for the whole tree. So all that it makes lies in the container's folder and cgroup, and
//! goes with them. It detaches, and the keeper, a subreaper, inherits the container.

use std::fs;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use berth_fault::{Code, Fault};
use oci_spec::runtime::Spec;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use super::{Child, Report, Step, mounts, root};
use crate::bundle::{Folder, Setup};
use crate::{protocol, sys};

// In the container's folder. They are relative, since a socket's path must be short.
const CONSOLE: &str = "console";
const LOG: &str = "runtime.log";
const PID: &str = "pid";

/// Rewrites what another runtime would read differently from our launcher.
pub fn adapt(spec: &mut Spec, folder: &Path) {
    if let Some(linux) = spec.linux_mut() {
        linux.set_cgroups_path(folder.file_name().map(|id| Path::new("/").join(id)));
    }
    // They fail where they may not lower the score, so leave them the one that they inherit.
    let held = rustix::thread::capabilities(None).map(|sets| sets.effective);
    if !held.is_ok_and(|held| held.contains(rustix::thread::CapabilitySet::SYS_RESOURCE))
        && let Some(process) = spec.process_mut()
    {
        process.set_oom_score_adj(process.oom_score_adj().filter(|&score| score > 0));
    }
}

/// Has `runtime` start the container, tells the keeper which process that is, and exits.
/// Returns only on failure.
pub fn container(child: Child<'_>, runtime: &Path, folder: &Folder, setup: &Setup) -> Fault {
    match start(child, runtime, folder, setup) {
        Ok(pid) => {
            _ = protocol::send(child.reports, &Report::Became(pid), &[]);
            sys::exit(0)
        }
        Err(fault) => fault,
    }
}

fn start(child: Child<'_>, runtime: &Path, folder: &Folder, setup: &Setup) -> Result<i32, Fault> {
    root::Root::mount(folder, &setup.layers)?;
    mounts::replace_cgroups(&setup.cgroup.parent()).step("show the runtime the pod's cgroup")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    rustix::process::chdir(folder.path()).step("enter the bundle")?;

    let mut command = Command::new(runtime);
    command.env_clear().arg("--root").arg(folder.path().join("state"));
    command.arg("--log").arg(folder.path().join(LOG));
    command.args(["run", "--detach", "--pid-file"]).arg(folder.path().join(PID));
    let console = setup.terminal.then(|| UnixListener::bind(CONSOLE));
    let console = console.transpose().step("listen for the terminal")?;
    command.args(console.iter().flat_map(|_| ["--console-socket", CONSOLE]));
    command.args(folder.path().file_name());

    let status = command.status();
    if !status.as_ref().is_ok_and(|status| status.success()) {
        berth_fault::program::explain_helper(runtime).map_or(Ok(()), Err)?;
    }
    let status = status.step(&format!("run {}", runtime.display()))?;
    if !status.success() {
        let log = fs::read_to_string(LOG).unwrap_or_default();
        let summary = format!("{} cannot start the container", runtime.display());
        return Err(Fault::new(Code::LaunchFailed, summary)
            .evidence(log.lines().last().map_or(status.to_string(), String::from)));
    }
    if let Some(console) = console {
        receive_terminal(&console)
            .and_then(|master| protocol::send(child.reports, &Report::Terminal, &[master.as_fd()]))
            .step("take the container's terminal")?;
    }
    let what = "read the container's pid";
    fs::read_to_string(PID).step(what)?.trim().parse::<i32>().step(what)
}

/// The runtime has sent it already, so nothing here waits.
fn receive_terminal(console: &UnixListener) -> io::Result<OwnedFd> {
    console.set_nonblocking(true)?;
    let (connection, _) = console.accept()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(connection, &mut [IoSliceMut::new(&mut [0; 256])], &mut control, flags)?;
    let master = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    master.ok_or_else(|| io::Error::other("the runtime sent none"))
}
