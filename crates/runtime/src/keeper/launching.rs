//! A forked child that has yet to execute its program.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use berth_fault::{Code, Fault};
use berth_state::ProcessId;
use jiff::Timestamp;
use rustix::net::SendFlags;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::Signal;

use super::container::{Prepared, open_fifo};
use super::poller::{Key, Poller, Token, Watched};
use super::tell;
use crate::bundle::{Folder, Run};
use crate::launch::{self, Child, Report, Target};
use crate::log::Stream;
use crate::protocol::{self, Reply};
use crate::sys::{self, OneThread};
use crate::{Cgroup, ContainerId, Input, Started};

pub struct Launching {
    pub clients: Vec<OwnedFd>,
    /// Children that ended meanwhile, with their exit codes. One may turn out to be this one.
    pub ended: Vec<(i32, i32)>,
    purpose: Purpose,
    /// The child's end closes when it executes its program, or dies.
    reports: Watched,
    started: Started,
    terminal: Option<OwnedFd>,
    failure: Option<Fault>,
}

pub enum Purpose {
    Container(Box<Prepared>),
    Command,
}

/// A launch that succeeded.
pub struct Outcome {
    pub purpose: Purpose,
    pub started: Started,
    pub terminal: Option<OwnedFd>,
    /// The exit code, if the program has already ended.
    pub ended: Option<i32>,
    pub clients: Vec<OwnedFd>,
}

/// What `fork` needs to know of the child.
struct Birth<'a> {
    /// `None` if it stays in the keeper's.
    cgroup: Option<&'a Cgroup>,
    new_pid_namespace: bool,
    blank: Option<BorrowedFd<'a>>,
    /// Standard input, output and error. Where there is none, the keeper's own stays for now.
    stdio: [Option<BorrowedFd<'a>>; 3],
}

impl Launching {
    pub fn container(
        one: OneThread,
        poller: &Poller,
        key: Key,
        id: ContainerId,
        folder: Folder,
        blank: Option<OwnedFd>,
    ) -> io::Result<Self> {
        let setup = folder.setup().ok_or_else(|| io::Error::other("it has no bundle"))?;
        let (theirs, ours) = match setup.input != Input::Closed && !setup.terminal {
            true => Some(pipe_with(PipeFlags::CLOEXEC)?).unzip(),
            false => (None, None),
        };
        let prepared = Prepared::new(id, folder, setup, ours)?;
        let Prepared { folder, setup, .. } = &prepared;
        let [output, errors] = Stream::BOTH.map(|stream| open_fifo(folder, stream));
        let (output, errors) = (output?, errors?);
        let birth = Birth {
            cgroup: setup.runtime.is_none().then_some(&setup.cgroup),
            new_pid_namespace: setup.new_pid_namespace,
            blank: blank.as_ref().map(AsFd::as_fd),
            stdio: [theirs.as_ref().map(AsFd::as_fd), Some(output.as_fd()), Some(errors.as_fd())],
        };
        let (process, reports) = fork(one, &birth, |child| match &setup.runtime {
            Some(runtime) => launch::delegate::container(child, runtime, folder, setup),
            None => launch::container(child, folder, setup),
        })?;
        Ok(Self::new(
            Purpose::Container(Box::new(prepared)),
            process,
            poller.watch(reports, Token::Report(key))?,
        ))
    }

    pub fn command(
        one: OneThread,
        poller: &Poller,
        key: Key,
        target: Target,
        stdio: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let stdio = [0, 1, 2].map(|index| stdio.get(index).map(AsFd::as_fd));
        let birth =
            Birth { cgroup: Some(&target.cgroup), new_pid_namespace: false, blank: None, stdio };
        let (process, reports) = fork(one, &birth, |child| launch::command(child, &target))?;
        Ok(Self::new(Purpose::Command, process, poller.watch(reports, Token::Report(key))?))
    }

    fn new(purpose: Purpose, process: ProcessId, reports: Watched) -> Self {
        let mut launch = Self {
            clients: Vec::new(),
            ended: Vec::new(),
            purpose,
            reports,
            started: Started { process, at: Timestamp::now() },
            terminal: None,
            failure: None,
        };
        launch.record();
        launch
    }

    /// Records the process, which waits for that, and then lets it go on or ends it.
    fn record(&mut self) {
        let recorded = match &self.purpose {
            Purpose::Container(it) => it.folder.record(&Run { started: self.started, exit: None }),
            Purpose::Command => Ok(()),
        };
        match recorded {
            Ok(()) => _ = rustix::net::send(&self.reports, &[0], SendFlags::NOSIGNAL),
            Err(error) => {
                let fault = Fault::new(Code::StateUnusable, "cannot record the container");
                self.failure = Some(fault.caused_by(&error));
                self.started.process.signal(Signal::KILL);
            }
        }
    }

    pub fn is_of(&self, id: &ContainerId) -> bool {
        matches!(&self.purpose, Purpose::Container(prepared) if prepared.id == *id)
    }

    /// Takes in what the child has reported. True when it has no more to say.
    pub fn read_reports(&mut self) -> bool {
        loop {
            match protocol::receive(&self.reports) {
                Ok((Report::Terminal, mut fds)) => self.terminal = fds.pop(),
                Ok((Report::Failed(fault), _)) => self.failure = Some(fault),
                // If it has been reaped already, no start time can match, which is as it should be.
                Ok((Report::Became(pid), _)) => {
                    self.started.process =
                        ProcessId::of(pid).unwrap_or(ProcessId { pid, start_time: 0 });
                    self.record();
                }
                Err(error) => return error.kind() != io::ErrorKind::WouldBlock,
            }
        }
    }

    /// Tells the clients of a failure, or returns the success.
    pub fn conclude(self) -> Option<Outcome> {
        let Self { clients, ended, purpose, started, terminal, failure, .. } = self;
        if let Some(fault) = failure {
            if let Purpose::Container(prepared) = purpose {
                prepared.folder.forget_run();
            }
            let reply = Reply::Failed(fault);
            clients.iter().for_each(|client| tell(client, &reply));
            return None;
        }
        let ended =
            ended.iter().find(|(pid, _)| *pid == started.process.pid).map(|&(_, code)| code);
        Some(Outcome { purpose, started, terminal, ended, clients })
    }
}

/// Forks a child that runs `body`, which returns only on failure.
fn fork(
    one: OneThread,
    birth: &Birth<'_>,
    body: impl FnOnce(Child<'_>) -> Fault,
) -> io::Result<(ProcessId, OwnedFd)> {
    let (ours, theirs) = protocol::socket_pair()?;
    let cgroup = match birth.cgroup {
        Some(Cgroup::V2(folder)) => Some(File::open(folder)?),
        _ => None,
    };
    for fd in birth.stdio.iter().flatten() {
        // Opening /dev/stdout checks the pipe's own mode, and the container may be any user.
        rustix::fs::fchmod(fd, rustix::fs::Mode::from_raw_mode(0o666))?;
    }
    if let Some(pid) = one.fork(birth.new_pid_namespace, cgroup.as_ref().map(AsFd::as_fd))? {
        return Ok((ProcessId::of(pid.as_raw_pid())?, ours));
    }
    let [input, output, errors] = birth.stdio;
    let redirected = (input.map_or(Ok(()), rustix::stdio::dup2_stdin))
        .and(output.map_or(Ok(()), rustix::stdio::dup2_stdout))
        .and(errors.map_or(Ok(()), rustix::stdio::dup2_stderr));
    let (reports, blank) = (theirs.as_fd(), birth.blank);
    sys::live_as_child([reports, blank.unwrap_or(reports)], || {
        let child = Child { one_thread: one, reports, blank };
        child.await_record();
        let fault = match redirected {
            Ok(()) => body(child),
            Err(error) => launch::failed("cannot connect the process's output", &error),
        };
        _ = protocol::send(reports, &Report::Failed(fault), &[]);
        1
    })
}
