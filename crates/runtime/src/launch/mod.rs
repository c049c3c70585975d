//! The launcher: what a fork of the keeper does to become a container's process.
//!
//! This is the most security-sensitive code in berth. It runs as root on paths that an image or a
//! pod controls, so it resolves each of them by descriptor beneath the container's root, and
//! mounts only onto descriptors.

pub mod blank;
pub mod delegate;
mod identity;
pub mod mounts;
mod program;
pub mod root;
mod terminal;
pub mod users;

use std::convert::Infallible;
use std::error::Error;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use berth_fault::{Code, Fault};
use berth_state::ProcessId;
use oci_spec::runtime::{Linux, LinuxNamespace, LinuxNamespaceType, Process, Spec};
use rustix::io::Errno;
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};

use self::users::Users;
use crate::bundle::{Folder, Setup};
use crate::seccomp::Filter;
use crate::sys::{self, OneThread};
use crate::{Cgroup, Input, protocol};

/// What the child tells the keeper on the way to its exec.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// Comes with the master side of the process's terminal.
    Terminal,
    /// The launch goes on in the process with this pid, which is also the keeper's child.
    Became(i32),
    Failed(Fault),
}

#[derive(Clone, Copy)]
pub struct Child<'a> {
    pub one_thread: OneThread,
    pub reports: BorrowedFd<'a>,
    /// The [`blank`] namespace, if the daemon has one.
    pub blank: Option<BorrowedFd<'a>>,
}

impl Child<'_> {
    /// Waits until the keeper has recorded this process, and exits if the keeper dies instead. So
    /// no program runs that the next keeper would not know of, and start again.
    pub fn await_record(self) {
        if rustix::io::retry_on_intr(|| rustix::io::read(self.reports, &mut [0; 8])) != Ok(1) {
            sys::exit(1);
        }
    }
}

/// A command, and the running container to run it in.
pub struct Target {
    pub folder: Folder,
    pub cgroup: Cgroup,
    pub process: ProcessId,
    pub command: Vec<String>,
    pub terminal: bool,
}

/// A full disk is the node's fault, and must not count as a run of the container.
pub fn failed(summary: impl Into<String>, error: &(dyn Error + 'static)) -> Fault {
    let kind = (error.downcast_ref().map(io::Error::kind))
        .or_else(|| error.downcast_ref().map(|number: &Errno| number.kind()));
    let code = match kind {
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => Code::StateUnusable,
        _ => Code::LaunchFailed,
    };
    Fault::new(code, summary).caused_by(error)
}

/// Names the step that an error belongs to.
trait Step<T> {
    fn step(self, what: &str) -> Result<T, Fault>;
}

impl<T, E: Error + 'static> Step<T> for Result<T, E> {
    fn step(self, what: &str) -> Result<T, Fault> {
        self.map_err(|error| failed(format!("cannot {what}"), &error))
    }
}

/// Becomes a container's first process. Returns only on failure.
pub fn container(child: Child<'_>, folder: &Folder, setup: &Setup) -> Fault {
    let launch = || {
        let spec = folder.spec().step("read the container's spec")?;
        let (process, linux) = parts(&spec)?;
        enter_cgroup(&setup.cgroup, process)?;
        identity::request_apparmor(process)?;
        join_namespaces(child, namespaces(&spec))?;
        let users = Users::assume(&spec)?;
        // Bind sources are taken before we leave the host's mount namespace, where they still
        // have their peers, so that a volume can propagate while nothing else does.
        let mounts = mounts::prepare(&spec, &setup.cgroup, users.as_ref())?;
        let root = root::Root::mount_from(child.blank, folder, &setup.layers, users.as_ref())?;
        mounts::attach(&root, mounts)?;
        root.furnish(&spec, linux, process.cwd())?;
        root.enter(&spec)?;
        users.map_or(Ok(()), Users::enter)?;
        if setup.input == Input::Closed {
            // The container's own, so that it holds no descriptor of a host's file.
            let null = File::options().read(true).write(true).open("/dev/null");
            null.and_then(|null| Ok(rustix::stdio::dup2_stdin(null)?)).step("open /dev/null")?;
        }
        start_session(child, process, setup.terminal)?;
        if setup.terminal && !mounts::binds(&spec, "/dev") {
            terminal::make_console().step("create /dev/console")?;
        }
        become_process(&spec, process.args().as_deref().unwrap_or_default(), setup.terminal)
    };
    let Err(fault) = launch();
    fault
}

/// Becomes a further process of a running container. Returns only on failure.
pub fn command(child: Child<'_>, target: &Target) -> Fault {
    let launch = || {
        let spec = target.folder.spec().step("read the container's spec")?;
        let (process, _) = parts(&spec)?;
        let container = target.process.open();
        let container =
            container.ok_or_else(|| Fault::new(Code::LaunchFailed, "the container has exited"))?;
        enter_cgroup(&target.cgroup, process)?;
        identity::request_apparmor(process)?;
        Users::assume(&spec)?;
        let all = namespaces(&spec).iter().map(|namespace| namespace_flag(namespace.typ()));
        rustix::thread::move_into_thread_name_spaces(container.as_fd(), all.collect())
            .step("enter the container")?;
        drop(container);
        // Only now does the container get to see a process of ours, and that one is already inside.
        continue_in_sibling(child)?;
        start_session(child, process, target.terminal)?;
        become_process(&spec, &target.command, target.terminal)
    };
    let Err(fault) = launch();
    fault
}

pub fn wants_new_pid_namespace(spec: &Spec) -> bool {
    namespaces(spec)
        .iter()
        .any(|each| each.typ() == LinuxNamespaceType::Pid && each.path().is_none())
}

fn parts(spec: &Spec) -> Result<(&Process, &Linux), Fault> {
    (spec.process().as_ref().zip(spec.linux().as_ref())).ok_or_else(|| {
        Fault::new(Code::LaunchFailed, "the spec has no process or no linux section")
    })
}

fn namespaces(spec: &Spec) -> &[LinuxNamespace] {
    spec.linux().as_ref().and_then(|linux| linux.namespaces().as_deref()).unwrap_or_default()
}

fn namespace_flag(kind: LinuxNamespaceType) -> ThreadNameSpaceType {
    match kind {
        LinuxNamespaceType::Mount => ThreadNameSpaceType::MOUNT,
        LinuxNamespaceType::Cgroup => ThreadNameSpaceType::CONTROL_GROUP,
        LinuxNamespaceType::Uts => ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME,
        LinuxNamespaceType::Ipc => ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION,
        LinuxNamespaceType::User => ThreadNameSpaceType::USER,
        LinuxNamespaceType::Pid => ThreadNameSpaceType::PROCESS_ID,
        LinuxNamespaceType::Network => ThreadNameSpaceType::NETWORK,
        LinuxNamespaceType::Time => ThreadNameSpaceType::TIME,
    }
}

fn enter_cgroup(cgroup: &Cgroup, process: &Process) -> Result<(), Fault> {
    // Under v2 the child was born there.
    if let Cgroup::V1(_) = cgroup {
        cgroup.enter_single_threaded().step("enter the container's cgroup")?;
    }
    if let Some(score) = process.oom_score_adj() {
        // Lowering it needs CAP_SYS_RESOURCE, which root lacks on many CI hosts.
        _ = std::fs::write("/proc/self/oom_score_adj", score.to_string());
    }
    Ok(())
}

/// Joins or creates each namespace but those for mounts and users, which come later.
fn join_namespaces(child: Child<'_>, namespaces: &[LinuxNamespace]) -> Result<(), Fault> {
    for namespace in namespaces {
        let (kind, flag) = (namespace.typ(), namespace_flag(namespace.typ()));
        let joined: io::Result<()> = match (kind, namespace.path()) {
            (LinuxNamespaceType::Mount | LinuxNamespaceType::Pid, None) => continue,
            (LinuxNamespaceType::User, _) => continue,
            (_, None) => sys::unshare(UnshareFlags::from_bits_retain(flag.bits())),
            (_, Some(path)) => File::open(path).and_then(|file| {
                Ok(rustix::thread::move_into_thread_name_spaces(file.as_fd(), flag)?)
            }),
        };
        joined.step(&format!("enter the pod's {kind} namespace"))?;
        if kind == LinuxNamespaceType::Pid {
            continue_in_sibling(child)?;
        }
    }
    Ok(())
}

/// Joining a PID namespace only takes effect in a child. This returns in that child alone.
fn continue_in_sibling(child: Child<'_>) -> Result<(), Fault> {
    let forked = match child.one_thread.fork_sibling() {
        // How the kernel refuses a namespace whose init has died. A pod's next try has a new one.
        Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
            let summary = "cannot join the PID namespace: its init has ended, or memory is short";
            return Err(Fault::new(Code::SandboxSetupFailed, summary));
        }
        other => other.step("fork into the container")?,
    };
    if let Some(sibling) = forked {
        _ = protocol::send(child.reports, &Report::Became(sibling.as_raw_pid()), &[]);
        sys::exit(0);
    }
    child.await_record();
    Ok(())
}

fn start_session(child: Child<'_>, process: &Process, terminal: bool) -> Result<(), Fault> {
    rustix::process::setsid().step("start a session")?;
    if terminal {
        terminal::open(child.reports, process.user().uid()).step("open a terminal")?;
    }
    Ok(())
}

/// The last steps that every process of a container takes, from inside it.
fn become_process(spec: &Spec, command: &[String], terminal: bool) -> Result<Infallible, Fault> {
    let (process, linux) = parts(spec)?;
    let filter = linux.seccomp().as_ref().map(Filter::compile);
    let filter = filter.transpose().step("compile the seccomp profile")?;
    sys::leave_session_keyring();
    program::enter_working_folder(process.cwd())?;
    identity::assume(process, filter.is_some())?;
    let env = process.env().as_deref().unwrap_or_default();
    Err(program::execute(command, env, terminal, filter.as_ref()))
}
