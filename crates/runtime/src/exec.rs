//! A further process in a running container, and the pipes that lead to it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use berth_fault::{Code, Fault, OrFault};
use berth_state::ProcessId;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal};
use rustix::termios::Winsize;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::client::Connection;
use crate::protocol::{Reply, Request};
use crate::{ContainerId, Exit, Runtime};

/// A process that [`Runtime::exec`] started.
#[derive(Debug)]
pub struct Process {
    /// Dropping this gives the process end-of-file, unless it is a terminal.
    pub input: Option<Pipe>,
    output: Pipe,
    /// A terminal has one stream for both.
    errors: Option<Pipe>,
    id: ProcessId,
    connection: Connection,
}

impl Runtime {
    /// Runs `command` in a container, as that container's own process is run.
    pub async fn exec(
        &self,
        container: &ContainerId,
        command: Vec<String>,
        terminal: bool,
    ) -> Result<Process, Fault> {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        let no_pipe = || "cannot make the command's pipes";
        for is_input in if terminal { &[][..] } else { &[true, false, false] } {
            let (read, write) =
                pipe_with(PipeFlags::CLOEXEC).or_fault(Code::LaunchFailed, no_pipe)?;
            let (our, their) = if *is_input { (write, read) } else { (read, write) };
            ours.push(our);
            theirs.push(their);
        }
        let request = Request::Exec { container: container.clone(), command, terminal };
        let fds: Vec<_> = theirs.iter().map(AsFd::as_fd).collect();
        let (started, master, connection) = self.launch(&request, &fds).await?;

        let pipes: io::Result<Vec<Pipe>> = ours.into_iter().chain(master).map(Pipe::new).collect();
        let mut pipes = pipes.or_fault(Code::LaunchFailed, no_pipe)?.into_iter();
        let input = pipes.next().ok_or_else(|| Fault::new(Code::LaunchFailed, no_pipe()))?;
        let output = pipes.next().unwrap_or_else(|| input.clone());
        Ok(Process {
            input: Some(input),
            output,
            errors: pipes.next(),
            id: started.process,
            connection,
        })
    }
}

impl Process {
    /// Copies the process's output until it exits, and returns its exit code.
    ///
    /// It does not wait for the pipes to close, since a background process may hold them for ever.
    pub async fn finish(
        &self,
        output: impl AsyncWrite + Unpin,
        errors: impl AsyncWrite + Unpin,
    ) -> io::Result<i32> {
        let (exited, seen) = tokio::sync::watch::channel(false);
        let wait = async {
            let reply = self.connection.reply().await;
            exited.send_replace(true);
            match reply? {
                (Reply::Exited(Exit { code: Some(code), .. }), _) => Ok(code),
                _ => Err(io::Error::other("the command's exit code was lost")),
            }
        };
        let errors = async {
            match &self.errors {
                Some(pipe) => pipe.copy(errors, seen.clone()).await,
                None => Ok(()),
            }
        };
        Ok(tokio::try_join!(wait, self.output.copy(output, seen.clone()), errors)?.0)
    }

    /// Kills the process and all of its process group.
    pub fn kill(&self) {
        if let (Some(_alive), Some(group)) = (self.id.open(), Pid::from_raw(self.id.pid)) {
            _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }
}

/// Our end of a process's pipe, or the master side of its terminal.
#[derive(Clone, Debug)]
pub struct Pipe(Arc<AsyncFd<OwnedFd>>);

/// More than a pipe holds, so that all that an exited process wrote comes within it.
const LAST_OUTPUT: usize = 1 << 20;

impl Pipe {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        Ok(Self(Arc::new(crate::sys::register(fd)?)))
    }

    /// Sets a terminal's size. Does nothing to a pipe.
    pub fn resize(&self, columns: u16, rows: u16) {
        let size = Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
        _ = rustix::termios::tcsetwinsize(self.0.get_ref(), size);
    }

    fn read_now(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match rustix::io::read(self.0.get_ref(), buffer) {
            // How a terminal says that its other side has closed.
            Err(Errno::IO) => Ok(0),
            other => Ok(other?),
        }
    }

    async fn copy(
        &self,
        mut to: impl AsyncWrite + Unpin,
        mut exited: tokio::sync::watch::Receiver<bool>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; 32 << 10];
        let (mut pipe, mut after_exit) = (self.clone(), 0);
        while after_exit < LAST_OUTPUT {
            let count = tokio::select! {
                biased;
                () = async { _ = exited.wait_for(|&exited| exited).await } => {
                    let count = self.read_now(&mut buffer).unwrap_or(0);
                    after_exit += count;
                    count
                }
                count = tokio::io::AsyncReadExt::read(&mut pipe, &mut buffer) => count?,
            };
            if count == 0 {
                break;
            }
            to.write_all(&buffer[..count]).await?;
            to.flush().await?;
        }
        Ok(())
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.0.poll_read_ready(cx))?;
            if let Ok(count) = ready.try_io(|_| self.read_now(buffer.initialize_unfilled())) {
                return Poll::Ready(count.map(|count| buffer.advance(count)));
            }
        }
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.0.poll_write_ready(cx))?;
            if let Ok(count) = ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                return Poll::Ready(count);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
