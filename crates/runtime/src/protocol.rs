//! What clients and the keeper say to each other: JSON packets, with descriptors beside them.
//!
//! A connection carries one request and its replies, so nothing is multiplexed, and a closed
//! connection tells either side that the other has gone.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use berth_fault::Fault;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{ContainerId, Exit, Started};

pub const SOCKET: &str = "keeper.sock";

/// `Hello` and `Upgrade` never change, so any daemon can bring any keeper to its own version.
pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Hello,
    /// Become the executable whose descriptor comes with this.
    Upgrade,
    /// Replies `Started` or `Failed`. Asking again joins the first attempt.
    Start(ContainerId),
    /// Replies `Started`, `Failed` or `Absent`, once any launch in progress is over.
    Find(ContainerId),
    /// Replies `Exited`, in time.
    Wait(ContainerId),
    /// Replies `Wrote` at once and whenever the log grows, and at last `Exited`.
    Follow(ContainerId),
    /// Replies `Input` with the container's standard input or terminal, or `Absent`.
    Input(ContainerId),
    /// Comes with three descriptors, unless `terminal`. Replies `Started`, with the terminal if
    /// one was asked for, then `Exited`; or `Failed`.
    Exec {
        container: ContainerId,
        command: Vec<String>,
        terminal: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Hello(Build),
    Started(Started),
    Failed(Fault),
    Absent,
    Wrote,
    Input,
    Exited(Exit),
}

/// Tells one build of berth from another.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    protocol: u32,
    size: u64,
    modified: (i64, i64),
}

impl Build {
    pub fn current() -> io::Result<Self> {
        use std::os::unix::fs::MetadataExt;
        let file = std::fs::metadata("/proc/self/exe")?;
        Ok(Self {
            protocol: VERSION,
            size: file.size(),
            modified: (file.mtime(), file.mtime_nsec()),
        })
    }
}

const MAX_DESCRIPTORS: usize = 3;

pub fn socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Connects to the keeper of `folder`.
pub fn connect(folder: &Path) -> io::Result<OwnedFd> {
    let folder = berth_state::Folder::open(folder)?;
    let socket = socket()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(folder.short_path(SOCKET))?)?;
    Ok(socket)
}

pub fn socket_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Sends one message, without ever waiting for the reader.
pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let bytes = serde_json::to_vec(message)?;
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, flags)?;
    Ok(())
}

/// Takes one message. Fails with `WouldBlock` if none is waiting, and `UnexpectedEof` at the end.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let peek = RecvFlags::DONTWAIT | RecvFlags::PEEK | RecvFlags::TRUNC;
    let (_, length) = rustix::net::recv(&socket, &mut [0_u8; 0], peek)?;
    if length == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut bytes = vec![0; length];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            fds.extend(received);
        }
    }
    Ok((serde_json::from_slice(&bytes)?, fds))
}
