//! Level-triggered epoll, with a typed token for each descriptor.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use rustix::buffer::spare_capacity;
use rustix::event::epoll;
use rustix::io::Errno;

use crate::log::Stream;

/// Names a connection, a launch or a container. Never reused, so a late event finds nothing.
pub type Key = u64;

#[derive(Clone, Copy, Debug)]
pub enum Token {
    Listener,
    Children,
    Caller(Key),
    Report(Key),
    Output(Key, Stream),
    /// The pidfd of a container that an earlier keeper started.
    Adopted(Key),
}

#[derive(Clone)]
pub struct Poller(Rc<Shared>);

struct Shared {
    epoll: OwnedFd,
    tokens: RefCell<HashMap<u64, Token>>,
}

fn slot(fd: BorrowedFd<'_>) -> u64 {
    std::os::fd::AsRawFd::as_raw_fd(&fd).cast_unsigned().into()
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self(Rc::new(Shared { epoll, tokens: RefCell::default() })))
    }

    pub fn watch(&self, fd: OwnedFd, token: Token) -> io::Result<Watched> {
        let slot = slot(fd.as_fd());
        epoll::add(&self.0.epoll, &fd, epoll::EventData::new_u64(slot), epoll::EventFlags::IN)?;
        self.0.tokens.borrow_mut().insert(slot, token);
        Ok(Watched { fd: Some(fd), poller: self.clone() })
    }

    /// Waits until some descriptors are readable.
    pub fn wait(&self) -> io::Result<Vec<Token>> {
        let mut events = Vec::with_capacity(64);
        match epoll::wait(&self.0.epoll, spare_capacity(&mut events), None) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let tokens = self.0.tokens.borrow();
        Ok(events.iter().filter_map(|event| tokens.get(&event.data.u64()).copied()).collect())
    }
}

/// A descriptor that the poller watches until this is dropped. Closing it would not be enough:
/// epoll goes on reporting while any child or client holds a copy.
pub struct Watched {
    fd: Option<OwnedFd>,
    poller: Poller,
}

impl Watched {
    pub fn into_fd(mut self) -> OwnedFd {
        self.forget().expect("only drop and into_fd take the descriptor")
    }

    fn forget(&mut self) -> Option<OwnedFd> {
        let fd = self.fd.take()?;
        _ = epoll::delete(&self.poller.0.epoll, &fd);
        self.poller.0.tokens.borrow_mut().remove(&slot(fd.as_fd()));
        Some(fd)
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().expect("only drop and into_fd take the descriptor").as_fd()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.forget();
    }
}
