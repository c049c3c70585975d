//! A plugin as a process: its output, within bounds, and what it is doing when it does not end.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, ChildStdout, Command};

/// How much of the end of each stream is kept.
const KEPT: usize = 1 << 20;

/// How long the pipes may stay open after the exit. A daemon that the plugin started holds them.
const LINGER: Duration = Duration::from_millis(100);

const MOST_SHOWN: usize = 8;

/// Dropping it before it has exited kills its whole process group.
pub struct Process {
    child: Child,
    pub stdout: Stream<ChildStdout>,
    pub stderr: Stream<ChildStderr>,
}

pub struct Stream<P> {
    pipe: Option<P>,
    bytes: Vec<u8>,
}

impl Process {
    pub fn start(mut command: Command, input: Vec<u8>) -> io::Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.process_group(0).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            tokio::spawn(async move { stdin.write_all(&input).await });
        }
        let (stdout, stderr) = (Stream::of(child.stdout.take()), Stream::of(child.stderr.take()));
        Ok(Self { child, stdout, stderr })
    }

    /// Can be cancelled and called again.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        let Self { child, stdout, stderr } = self;
        let mut read = std::pin::pin!(async { tokio::join!(stdout.read(), stderr.read()) });
        tokio::select! {
            _ = &mut read => child.wait().await,
            status = child.wait() => {
                _ = tokio::time::timeout(LINGER, read).await;
                status
            }
        }
    }

    /// What `/proc` shows of it: the programs that it waits for, and the addresses that it dials.
    pub fn doings(&self) -> Vec<String> {
        let Some(leader) = self.pid() else { return Vec::new() };
        let mut doings = Vec::new();
        for pid in processes().filter(|&pid| group_of(pid) == Some(leader)).take(MOST_SHOWN) {
            if let Some(name) = read(pid, "comm").filter(|_| pid != leader) {
                doings.push(format!("it is waiting for the program {}", name.trim()));
            }
            doings.extend(dialled(pid).iter().map(|to| format!("it is trying to connect to {to}")));
        }
        doings.dedup();
        doings
    }

    /// `None` once it has been reaped, so that its group cannot be another's.
    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.child.id()?.cast_signed())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(group) = self.pid() {
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl<P: AsyncRead + Unpin> Stream<P> {
    fn of(pipe: Option<P>) -> Self {
        Self { pipe, bytes: Vec::new() }
    }

    async fn read(&mut self) {
        while let Some(pipe) = &mut self.pipe {
            if !matches!(pipe.read_buf(&mut self.bytes).await, Ok(1..)) {
                self.pipe = None;
            }
            if self.bytes.len() > 2 * KEPT {
                self.bytes.drain(..KEPT);
            }
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

/// Kills each process that has `variable`, a `NAME=VALUE`, in its environment.
pub fn kill_marked(variable: &str) {
    for pid in processes() {
        let environment =
            fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
        if environment.split(|&byte| byte == 0).any(|each| each == variable.as_bytes()) {
            _ = kill_process(pid, Signal::KILL);
        }
    }
}

fn processes() -> impl Iterator<Item = Pid> {
    entries("/proc").filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

fn group_of(pid: Pid) -> Option<Pid> {
    // The second field is the program's name, which may hold anything.
    let stat = read(pid, "stat")?;
    let group: i32 = stat.rsplit(')').next()?.split_whitespace().nth(2)?.parse().ok()?;
    // A process that is being reaped shows -1, which is no `Pid`.
    Pid::from_raw(group.max(0))
}

fn entries(folder: &str) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn read(pid: Pid, file: &str) -> Option<String> {
    fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_pid())).ok()
}

/// Where the process has sent a SYN that is not yet answered.
fn dialled(pid: Pid) -> Vec<SocketAddrV4> {
    const SYN_SENT: &str = "02";
    let links = entries(&format!("/proc/{}/fd", pid.as_raw_pid()))
        .flat_map(|entry| entry.path().read_link());
    let links: Vec<_> = links.map(|link| link.into_os_string()).collect();
    let parse = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let &[_, _, remote, SYN_SENT, _, _, _, _, _, inode, ..] = &fields[..] else { return None };
        let (address, port) = remote.split_once(':')?;
        let address = Ipv4Addr::from(u32::from_str_radix(address, 16).ok()?.to_ne_bytes());
        let remote = SocketAddrV4::new(address, u16::from_str_radix(port, 16).ok()?);
        links.contains(&format!("socket:[{inode}]").into()).then_some(remote)
    };
    read(pid, "net/tcp").unwrap_or_default().lines().filter_map(parse).collect()
}
