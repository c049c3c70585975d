//! A running container as the keeper holds it: its output, its input and those who wait on it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use jiff::Timestamp;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::poller::{Key, Poller, Token, Watched};
use super::tell;
use crate::bundle::{Folder, Run, Setup};
use crate::launch::Target;
use crate::log::{self, Stream};
use crate::protocol::{self, Reply};
use crate::{ContainerId, Exit, Input, Started};

/// The most that one container's stream gets in one turn, so that a flood delays no one else.
const TURN: usize = 64 << 10;

/// Enough turns to empty the largest pipe. A process that outlives its container gets no more.
const LAST_TURNS: usize = 32;

/// What the keeper opens before a container starts, so that nothing can fail once it runs.
pub struct Prepared {
    pub id: ContainerId,
    pub folder: Folder,
    pub setup: Setup,
    log: log::Writer,
    fifos: Vec<OwnedFd>,
    input: Option<OwnedFd>,
}

/// Read-write on both sides, so that neither sees the other's death as SIGPIPE or end-of-file.
pub fn open_fifo(folder: &Folder, stream: Stream) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(folder.fifo(stream), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
}

impl Prepared {
    pub fn new(
        id: ContainerId,
        folder: Folder,
        setup: Setup,
        input: Option<OwnedFd>,
    ) -> io::Result<Self> {
        // Someone may be waiting for a prompt, which has no newline.
        let interactive = setup.terminal || setup.input != Input::Closed;
        let log = log::Writer::open(&setup.log, log::Rotation::default(), interactive)?;
        let fifos = Stream::BOTH.map(|stream| open_fifo(&folder, stream));
        let fifos = fifos.into_iter().collect::<io::Result<_>>()?;
        Ok(Self { id, folder, setup, log, fifos, input })
    }
}

pub struct Container {
    pub id: ContainerId,
    folder: Folder,
    setup: Setup,
    started: Started,
    log: log::Writer,
    outputs: Vec<(Stream, Watched)>,
    /// The write end of its standard input, or the master side of its terminal.
    input: Option<OwnedFd>,
    /// The pidfd of a container that may not be our child.
    adopted: Option<Watched>,
    waiters: Vec<OwnedFd>,
    followers: Vec<OwnedFd>,
}

impl Container {
    /// Takes over a container that an earlier keeper started. `None` if there is nothing to keep.
    pub fn adopt(
        id: ContainerId,
        folder: Folder,
        input: Option<OwnedFd>,
        poller: &Poller,
        key: Key,
    ) -> io::Result<Option<Self>> {
        let (Some(setup), Some(Run { started, exit: None })) = (folder.setup(), folder.run())
        else {
            return Ok(None);
        };
        let (terminal, input) = if setup.terminal { (input, None) } else { (None, input) };
        let mut container =
            Self::new(Prepared::new(id, folder, setup, input)?, started, terminal, poller, key);
        let Some(pidfd) = started.process.open() else {
            container.exited(None);
            return Ok(None);
        };
        container.adopted = Some(poller.watch(pidfd, Token::Adopted(key))?);
        Ok(Some(container))
    }

    pub fn new(
        prepared: Prepared,
        started: Started,
        terminal: Option<OwnedFd>,
        poller: &Poller,
        key: Key,
    ) -> Self {
        let Prepared { id, folder, setup, log, fifos, input } = prepared;
        let (sources, input) = match terminal {
            Some(terminal) => (Vec::from_iter(terminal.try_clone()), Some(terminal)),
            None => (fifos, input),
        };
        let watch = |(stream, fd): (Stream, OwnedFd)| {
            rustix::io::ioctl_fionbio(&fd, true).ok()?;
            let watched = poller.watch(fd, Token::Output(key, stream));
            Some((stream, watched.inspect_err(|error| tracing::warn!("{id}: {error}")).ok()?))
        };
        let outputs = Stream::BOTH.into_iter().zip(sources).filter_map(watch).collect();
        let (waiters, followers) = Default::default();
        Self { id, folder, setup, started, log, outputs, input, adopted: None, waiters, followers }
    }

    pub fn is_child(&self, pid: i32) -> bool {
        self.started.process.pid == pid
    }

    pub fn target(&self, command: Vec<String>, terminal: bool) -> Target {
        let (folder, cgroup) = (self.folder.clone(), self.setup.cgroup.clone());
        Target { folder, cgroup, process: self.started.process, command, terminal }
    }

    /// Moves one turn of output to the log. False if there was none.
    pub fn copy_output(&mut self, stream: Stream) -> bool {
        let Some(index) = self.outputs.iter().position(|(each, _)| *each == stream) else {
            return false;
        };
        let mut buffer = [std::mem::MaybeUninit::uninit(); TURN];
        match rustix::io::read(&self.outputs[index].1, &mut buffer) {
            Ok((bytes, _)) if !bytes.is_empty() => {
                self.log.write(stream, bytes, Timestamp::now());
                // A full socket already holds a wake-up.
                self.followers.retain(|follower| {
                    match protocol::send(follower, &Reply::Wrote, &[]) {
                        Ok(()) => true,
                        Err(error) => error.kind() == io::ErrorKind::WouldBlock,
                    }
                });
                return true;
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            // Only a terminal ends.
            _ => drop(self.outputs.remove(index)),
        }
        false
    }

    pub fn add_waiter(&mut self, client: OwnedFd) {
        self.waiters.retain(is_connected);
        self.waiters.push(client);
    }

    pub fn add_follower(&mut self, client: OwnedFd) {
        tell(&client, &Reply::Wrote);
        self.followers.retain(is_connected);
        self.followers.push(client);
    }

    pub fn lend_input(&mut self, client: OwnedFd) {
        let Some(input) = &self.input else { return tell(client, &Reply::Absent) };
        let lent = protocol::send(client, &Reply::Input, &[input.as_fd()]).is_ok();
        if lent && self.setup.input == Input::Once && !self.setup.terminal {
            self.input = None;
        }
    }

    /// Prepares for an upgrade, and returns what must stay open across it.
    pub fn hand_over(&mut self) -> Option<(&ContainerId, BorrowedFd<'_>)> {
        self.log.flush(Timestamp::now());
        Some((&self.id, self.input.as_ref()?.as_fd()))
    }

    /// Completes the log, then records the exit, then tells of it.
    pub fn exited(mut self, code: Option<i32>) {
        for stream in Stream::BOTH {
            _ = (0..LAST_TURNS).all(|_| self.copy_output(stream));
        }
        let at = Timestamp::now();
        self.log.flush(at);
        let out_of_memory = code != Some(0) && self.setup.cgroup.was_out_of_memory();
        let exit = Exit { code, out_of_memory, at };
        if let Err(error) = self.folder.record(&Run { started: self.started, exit: Some(exit) }) {
            tracing::warn!("{}", berth_fault::chain(&error));
        }
        for client in self.waiters.iter().chain(&self.followers) {
            tell(client, &Reply::Exited(exit));
        }
    }
}

/// A client says nothing after its request, so its socket is readable only once it has gone.
fn is_connected(client: &OwnedFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(client, PollFlags::IN)], Some(&Timespec::default()))
        == Ok(0)
}
