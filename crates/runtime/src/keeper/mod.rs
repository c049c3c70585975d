//! The keeper: one small, single-threaded process that forks every container of a node, writes
//! their logs and records their exits.
//!
//! It never waits on anything but its poller. All that it knows is also in files, so a new keeper
//! adopts the containers of a dead one, and loses only their exit codes, terminals and inputs.

mod container;
mod launching;
mod poller;
mod program;

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_state::Lock;
use rustix::net::{SocketAddrUnix, SocketFlags};
use rustix::process::{WaitOptions, WaitStatus};

use self::container::Container;
use self::launching::{Launching, Outcome, Purpose};
use self::poller::{Key, Poller, Token, Watched};
pub use self::program::LOG;
pub(crate) use self::program::{allow_all_descriptors, command, guarded_executable};
use crate::bundle::{Folder, Run};
use crate::protocol::{self, Build, Reply, Request};
use crate::sys::{self, OneThread};
use crate::{ContainerId, Exit};

/// Keeps the containers under `folder`, for ever, unless another keeper does. The process must have
/// one thread.
pub fn run(folder: &Path) -> io::Result<()> {
    let inputs = program::settle()?;
    let Some(_lock) = take_charge(folder)? else { return Ok(()) };
    let poller = Poller::new()?;
    let mut keeper = Keeper {
        one_thread: OneThread::check()?,
        folder: folder.into(),
        listener: poller.watch(listen(folder)?, Token::Listener)?,
        child_signals: poller.watch(sys::child_signals()?, Token::Children)?,
        poller,
        last_key: 0,
        callers: HashMap::new(),
        launches: HashMap::new(),
        containers: HashMap::new(),
        commands: HashMap::new(),
    };
    keeper.adopt(inputs);
    program::announce_ready()?;
    loop {
        for token in keeper.poller.wait()? {
            keeper.handle(token);
        }
    }
}

/// Whoever holds the lock is either dying, or about to listen.
fn take_charge(folder: &Path) -> io::Result<Option<Lock>> {
    loop {
        let lock = Lock::try_exclusive(&folder.join("keeper.lock"))?;
        if lock.is_some() || protocol::connect(folder).is_ok() {
            return Ok(lock);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn listen(folder: &Path) -> io::Result<OwnedFd> {
    let folder = berth_state::Folder::open(folder)?;
    let path = folder.short_path(protocol::SOCKET);
    _ = std::fs::remove_file(&path);
    let socket = protocol::socket()?;
    rustix::io::ioctl_fionbio(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}

struct Keeper {
    one_thread: OneThread,
    folder: PathBuf,
    poller: Poller,
    listener: Watched,
    child_signals: Watched,
    last_key: Key,
    /// Connections that have yet to make their request.
    callers: HashMap<Key, Watched>,
    launches: HashMap<Key, Launching>,
    containers: HashMap<Key, Container>,
    /// Exec'd processes by pid, with the connection that waits for each.
    commands: HashMap<i32, OwnedFd>,
}

/// Replies to a client. One that has gone, or does not read, is its own problem.
fn tell(client: impl AsFd, reply: &Reply) {
    _ = protocol::send(client, reply, &[]);
}

impl Keeper {
    fn new_key(&mut self) -> Key {
        self.last_key += 1;
        self.last_key
    }

    fn adopt(&mut self, mut inputs: HashMap<ContainerId, OwnedFd>) {
        for id in Folder::ids(&self.folder) {
            let (key, folder) = (self.new_key(), Folder::of(&self.folder, &id));
            let input = inputs.remove(&id);
            match Container::adopt(id, folder, input, &self.poller, key) {
                Ok(container) => {
                    self.containers.extend(container.map(|container| (key, container)))
                }
                Err(error) => tracing::warn!("cannot adopt a container: {error}"),
            }
        }
        self.reap();
    }

    fn handle(&mut self, token: Token) {
        match token {
            Token::Listener => self.accept(),
            Token::Children => self.reap(),
            Token::Caller(key) => self.hear(key),
            Token::Report(key) => self.hear_report(key),
            Token::Output(key, stream) => {
                if let Some(container) = self.containers.get_mut(&key) {
                    container.copy_output(stream);
                }
            }
            Token::Adopted(key) => {
                // After an upgrade it is still our child, and has a status to collect.
                self.reap();
                if let Some(container) = self.containers.remove(&key) {
                    container.exited(None);
                }
            }
        }
    }

    fn accept(&mut self) {
        let key = self.new_key();
        let accepted = rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC);
        match accepted
            .map_err(io::Error::from)
            .and_then(|fd| self.poller.watch(fd, Token::Caller(key)))
        {
            Ok(caller) => drop(self.callers.insert(key, caller)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                // Out of descriptors. The listener stays readable, so this would spin.
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }

    fn hear(&mut self, key: Key) {
        let Some(client) = self.callers.remove(&key).map(Watched::into_fd) else { return };
        match protocol::receive(&client) {
            Ok((request, fds)) => self.serve(request, fds, client),
            Err(error) => {
                let fault = Fault::new(Code::KeeperUnreachable, "the keeper cannot read a request");
                tell(client, &Reply::Failed(fault.caused_by(&error)));
            }
        }
    }

    fn serve(&mut self, request: Request, mut fds: Vec<OwnedFd>, client: OwnedFd) {
        match request {
            Request::Hello => tell(client, &Build::current().map_or(Reply::Absent, Reply::Hello)),
            Request::Upgrade => {
                let inputs = self.containers.values_mut().filter_map(Container::hand_over);
                let error = fds.pop().map(|new| program::replace(new, &self.folder, inputs));
                tracing::error!("cannot upgrade: {error:?}");
            }
            Request::Start(id) => {
                if let Some(client) = self.report_start(&id, client) {
                    let folder = Folder::of(&self.folder, &id);
                    self.launch(client, |one, poller, key| {
                        Launching::container(one, poller, key, id, folder, fds.pop())
                    });
                }
            }
            Request::Find(id) => {
                if let Some(client) = self.report_start(&id, client) {
                    tell(client, &Reply::Absent);
                }
            }
            Request::Wait(id) | Request::Follow(id) if self.container(&id).is_none() => {
                let exit = Folder::of(&self.folder, &id).run().and_then(|run| run.exit);
                tell(client, &Reply::Exited(exit.unwrap_or_else(Exit::lost)));
            }
            Request::Wait(id) => self.with_container(&id, client, Container::add_waiter),
            Request::Follow(id) => self.with_container(&id, client, Container::add_follower),
            Request::Input(id) => self.with_container(&id, client, Container::lend_input),
            Request::Exec { container: id, command, terminal } => match self.container(&id) {
                Some(container) => {
                    let target = container.target(command, terminal);
                    self.launch(client, |one, poller, key| {
                        Launching::command(one, poller, key, target, fds)
                    });
                }
                None => tell(client, &Reply::Absent),
            },
        }
    }

    fn container(&mut self, id: &ContainerId) -> Option<&mut Container> {
        self.containers.values_mut().find(|container| container.id == *id)
    }

    fn with_container(
        &mut self,
        id: &ContainerId,
        client: OwnedFd,
        act: fn(&mut Container, OwnedFd),
    ) {
        match self.container(id) {
            Some(container) => act(container, client),
            None => tell(client, &Reply::Absent),
        }
    }

    /// Tells `client` how the container's start went, or gives it back if there was none.
    fn report_start(&mut self, id: &ContainerId, client: OwnedFd) -> Option<OwnedFd> {
        if let Some(launch) = self.launches.values_mut().find(|launch| launch.is_of(id)) {
            launch.clients.push(client);
        } else if let Some(Run { started, .. }) = Folder::of(&self.folder, id).run() {
            tell(client, &Reply::Started(started));
        } else {
            return Some(client);
        }
        None
    }

    fn launch(
        &mut self,
        client: OwnedFd,
        fork: impl FnOnce(OneThread, &Poller, Key) -> io::Result<Launching>,
    ) {
        let key = self.new_key();
        match fork(self.one_thread, &self.poller, key) {
            Ok(mut launch) => {
                launch.clients.push(client);
                self.launches.insert(key, launch);
            }
            Err(error) => {
                tell(
                    client,
                    &Reply::Failed(crate::launch::failed("cannot create the process", &error)),
                );
            }
        }
    }

    fn hear_report(&mut self, key: Key) {
        if !self.launches.get_mut(&key).is_some_and(Launching::read_reports) {
            return;
        }
        let Some(launch) = self.launches.remove(&key) else { return };
        let Some(Outcome { purpose, started, terminal, ended, mut clients }) = launch.conclude()
        else {
            return;
        };
        let reply = Reply::Started(started);
        match purpose {
            Purpose::Container(prepared) => {
                self.containers
                    .insert(key, Container::new(*prepared, started, terminal, &self.poller, key));
                clients.iter().for_each(|client| tell(client, &reply));
            }
            Purpose::Command => {
                let Some(client) = clients.pop() else { return };
                _ = protocol::send(
                    &client,
                    &reply,
                    &Vec::from_iter(terminal.as_ref().map(AsFd::as_fd)),
                );
                self.commands.insert(started.process.pid, client);
            }
        }
        if let Some(code) = ended {
            self.ended(started.process.pid, code);
        }
    }

    fn reap(&mut self) {
        while rustix::io::read(&self.child_signals, &mut [0; 1024]).is_ok() {}
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            self.ended(pid.as_raw_pid(), exit_code(status));
        }
    }

    fn ended(&mut self, pid: i32, code: i32) {
        if let Some(client) = self.commands.remove(&pid) {
            return tell(client, &Reply::Exited(Exit { code: Some(code), ..Exit::lost() }));
        }
        match self.containers.extract_if(|_, container| container.is_child(pid)).next() {
            Some((_, container)) => container.exited(Some(code)),
            // A launch may not have told us yet which process it has become.
            None => self.launches.values_mut().for_each(|launch| launch.ended.push((pid, code))),
        }
    }
}

fn exit_code(status: WaitStatus) -> i32 {
    status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0))
}
