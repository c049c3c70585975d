//! The daemon's side of the keeper. It starts a keeper when there is none, and outlives any one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_fault::{Code, Fault, OrFault};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};

use crate::bundle::Folder;
use crate::launch::blank;
use crate::protocol::{self, Build, Reply, Request};
use crate::{Bundle, Cgroup, ContainerId, Exit, Pipe, Started, host, keeper};

/// A keeper that is not back by then has died, and the next request starts another.
const UPGRADE_PATIENCE: Duration = Duration::from_secs(10);

/// The containers of one node.
#[derive(Debug)]
pub struct Runtime {
    folder: PathBuf,
    /// Where a new keeper goes, locked while one starts. A visitor never starts one.
    keeper_cgroup: Option<tokio::sync::Mutex<Cgroup>>,
    /// Lent to each launch. Without it a launch is only slower.
    blank: Option<OwnedFd>,
}

impl Runtime {
    /// Takes charge of the containers under `folder`, starting or upgrading their keeper.
    /// `memory` is a folder on a tmpfs, for what need not outlive them.
    pub async fn open(folder: &Path, memory: &Path, keeper_cgroup: Cgroup) -> Result<Self, Fault> {
        Folder::keep_bundles_in(folder, memory)
            .or_fault(Code::StateUnusable, || format!("cannot write in {}", folder.display()))?;
        let blank = host::apart(blank::make).and_then(Result::ok);
        let runtime =
            Self { folder: folder.into(), keeper_cgroup: Some(keeper_cgroup.into()), blank };
        keeper::allow_all_descriptors().map_err(|error| runtime.unreachable(&error))?;
        runtime.match_keeper().await.map_err(|error| runtime.unreachable(&error))?;
        Ok(runtime)
    }

    /// Reaches the containers under `folder` while another process is in charge of them.
    pub fn visit(folder: &Path) -> Self {
        Self { folder: folder.into(), keeper_cgroup: None, blank: None }
    }

    /// The launcher is part of the keeper, so an older keeper would ignore what is new in a spec.
    async fn match_keeper(&self) -> io::Result<()> {
        let ours = Build::current()?;
        if self.keeper_build().await?.as_ref() == Some(&ours) {
            return Ok(());
        }
        let executable = keeper::guarded_executable()?;
        // There is no reply: the exec closes the connection.
        _ = self.ask(&Request::Upgrade, &[executable.as_fd()]).await?.reply().await;

        // Its socket is closed for a moment. A keeper started then could take its place, and would
        // not be the containers' parent.
        let (visitor, deadline) = (Self::visit(&self.folder), Instant::now() + UPGRADE_PATIENCE);
        while Instant::now() < deadline {
            match visitor.keeper_build().await {
                Ok(Some(theirs)) if theirs == ours => break,
                Ok(Some(_)) => {
                    return Err(io::Error::other("it is of another build, and failed to upgrade"));
                }
                _ => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
        Ok(())
    }

    async fn keeper_build(&self) -> io::Result<Option<Build>> {
        Ok(match self.ask(&Request::Hello, &[]).await?.reply().await {
            Ok((Reply::Hello(build), _)) => Some(build),
            _ => None,
        })
    }

    /// Writes a container's bundle and makes its cgroup. Blocks on the disk.
    pub fn create(&self, id: &ContainerId, bundle: Bundle) -> Result<(), Fault> {
        Folder::of(&self.folder, id).create(bundle)
    }

    /// Kills what is left of a container and removes all but its log. Blocks; can be repeated.
    pub fn remove(&self, id: &ContainerId) -> io::Result<()> {
        Folder::of(&self.folder, id).remove()
    }

    /// Why a container that has exited with `code` never got to run its program, if that is so.
    /// Blocks on the disk.
    pub fn explain_exit(&self, id: &ContainerId, code: i32) -> Option<Fault> {
        crate::autopsy::explain(&Folder::of(&self.folder, id), code)
    }

    /// The folder that holds what a container has written to its root.
    pub fn writable_layer(&self, id: &ContainerId) -> PathBuf {
        Folder::of(&self.folder, id).disk().join(Folder::UPPER)
    }

    /// Where a runtime in `folder` keeps what containers write to their roots.
    pub fn containers_folder(folder: &Path) -> PathBuf {
        Folder::parent(folder)
    }

    /// Every container that was created and not removed.
    pub fn containers(&self) -> Vec<ContainerId> {
        Folder::ids(&self.folder)
    }

    /// Starts a created container, and returns once its own program runs.
    pub async fn start(&self, id: &ContainerId) -> Result<Started, Fault> {
        let request = Request::Start(id.clone());
        let blank = Vec::from_iter(self.blank.as_ref().map(AsFd::as_fd));
        match self.launch(&request, &blank).await {
            // The next keeper knows whether the one that has died had started it.
            Err(fault) if fault.code == Code::KeeperUnreachable => {
                self.launch(&request, &blank).await
            }
            launched => launched,
        }
        .map(|(started, ..)| started)
    }

    pub(crate) async fn launch(
        &self,
        request: &Request,
        fds: &[BorrowedFd<'_>],
    ) -> Result<(Started, Vec<OwnedFd>, Connection), Fault> {
        let connection = self.ask(request, fds).await.map_err(|error| self.unreachable(&error))?;
        match connection.reply().await.map_err(|error| self.unreachable(&error))? {
            (Reply::Started(started), fds) => Ok((started, fds, connection)),
            (Reply::Failed(fault), _) => Err(fault),
            _ => Err(Fault::new(Code::LaunchFailed, "the container is not running")),
        }
    }

    /// When a container started, or `None` if it never did.
    pub async fn find(&self, id: &ContainerId) -> Option<Started> {
        match self.insist(&Request::Find(id.clone())).await {
            Reply::Started(started) => Some(started),
            _ => None,
        }
    }

    /// When a container started, as far as its record tells. It asks no keeper.
    pub fn find_now(&self, id: &ContainerId) -> Option<Started> {
        Folder::of(&self.folder, id).run().map(|run| run.started)
    }

    /// Waits for a container to exit, across any number of keepers.
    pub async fn wait(&self, id: &ContainerId) -> Exit {
        match self.insist(&Request::Wait(id.clone())).await {
            Reply::Exited(exit) => exit,
            _ => Exit::lost(),
        }
    }

    /// Tells when a container's log grows.
    pub fn follow(&self, id: &ContainerId) -> Follower<'_> {
        Follower { runtime: self, id: id.clone(), connection: None }
    }

    /// A running container's standard input or terminal, if it has one.
    pub async fn input(&self, id: &ContainerId) -> Result<Option<Pipe>, Fault> {
        let take = async {
            let (_, mut fds) = self.ask(&Request::Input(id.clone()), &[]).await?.reply().await?;
            fds.pop().map(Pipe::new).transpose()
        };
        take.await.map_err(|error| self.unreachable(&error))
    }

    /// Repeats a request until some keeper answers it.
    async fn insist(&self, request: &Request) -> Reply {
        loop {
            match self.ask(request, &[]).await {
                Ok(connection) => match connection.reply().await {
                    Ok((reply, _)) => return reply,
                    Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
                },
                Err(error) => {
                    tracing::warn!("{}", self.unreachable(&error));
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn ask(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<Connection> {
        let connect = || protocol::connect(&self.folder);
        let socket = match (connect(), &self.keeper_cgroup) {
            (Err(_), Some(cgroup)) => {
                let cgroup = cgroup.lock().await;
                match connect() {
                    Err(_) => self.start_keeper(&cgroup).await.and_then(|()| connect())?,
                    connected => connected?,
                }
            }
            (connected, _) => connected?,
        };
        protocol::send(&socket, request, fds)?;
        Ok(Connection(crate::sys::register(socket)?))
    }

    async fn start_keeper(&self, cgroup: &Cgroup) -> io::Result<()> {
        cgroup.create()?;
        let mut command = keeper::command(&self.folder)?;
        cgroup.hold(&mut command)?;
        let mut keeper = tokio::process::Command::from(command).spawn()?;
        // It closes its output once it listens, or finds that another does.
        if let Some(mut output) = keeper.stdout.take() {
            output.read_to_end(&mut Vec::new()).await?;
        }
        tokio::spawn(async move { keeper.wait().await });
        Ok(())
    }

    fn unreachable(&self, error: &io::Error) -> Fault {
        Fault::new(Code::KeeperUnreachable, "cannot reach the process that keeps containers")
            .caused_by(error)
            .fix(format!("read {}", self.folder.join(keeper::LOG).display()))
    }
}

/// One request's replies.
#[derive(Debug)]
pub(crate) struct Connection(AsyncFd<OwnedFd>);

impl Connection {
    pub async fn reply(&self) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, |socket| protocol::receive(socket)).await
    }
}

/// Waits for a container's log to grow.
#[derive(Debug)]
pub struct Follower<'a> {
    runtime: &'a Runtime,
    id: ContainerId,
    connection: Option<Connection>,
}

impl Follower<'_> {
    /// Returns true when there may be more to read, and false once the log is complete.
    pub async fn grown(&mut self) -> bool {
        loop {
            let connection = match self.connection.take() {
                Some(connection) => connection,
                None => match self.runtime.ask(&Request::Follow(self.id.clone()), &[]).await {
                    Ok(connection) => connection,
                    Err(_) => return false,
                },
            };
            match connection.reply().await {
                Ok((Reply::Wrote, _)) => {
                    self.connection = Some(connection);
                    return true;
                }
                Ok(_) => return false,
                Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    }
}
