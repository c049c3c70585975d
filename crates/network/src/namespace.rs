//! Handles to network namespaces.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use berth_fault::Fault;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::netlink::{self, Attempt};
use crate::worker;

/// A network namespace, which lives at least as long as any clone of this handle.
#[derive(Clone, Debug)]
pub struct Namespace {
    descriptor: Arc<OwnedFd>,
    /// Where it was opened from.
    path: Option<Arc<Path>>,
}

/// A way back to a namespace. If a path pins the namespace, this does not keep it alive.
pub(crate) enum Bookmark {
    Path(Arc<Path>),
    Held(Namespace),
}

impl Bookmark {
    /// `None` once the path pins nothing.
    pub fn open(&self) -> Option<Namespace> {
        const NSFS_MAGIC: rustix::fs::FsWord = 0x6e73_6673;
        match self {
            Self::Held(namespace) => Some(namespace.clone()),
            Self::Path(path) => Namespace::open(path).ok().filter(|namespace| {
                rustix::fs::fstatfs(namespace).is_ok_and(|found| found.f_type == NSFS_MAGIC)
            }),
        }
    }
}

impl Namespace {
    /// The calling thread's namespace.
    pub fn current() -> Result<Self, Fault> {
        Ok(Self { path: None, ..Self::open("/proc/thread-self/ns/net")? })
    }

    /// The namespace that `path` pins, or a process's `ns/net`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Fault> {
        let path = path.as_ref();
        let file = File::open(path).to(|| format!("open the namespace {}", path.display()))?;
        Ok(Self { path: Some(path.into()), ..OwnedFd::from(file).into() })
    }

    pub(crate) fn bookmark(&self) -> Bookmark {
        self.path.clone().map_or_else(|| Bookmark::Held(self.clone()), Bookmark::Path)
    }

    /// A new namespace with its loopback up. Nothing pins it: it ends with its last user.
    pub fn create() -> Result<Self, Fault> {
        let what = || "create a network namespace";
        on_a_thread(|| {
            unshare().to(what)?;
            let namespace = Self::current()?;
            worker::runtime()?.block_on(async {
                let links = netlink::links(&namespace)?;
                links.set_link_up_by_index(netlink::LOOPBACK).await.to(what)
            })?;
            Ok(namespace)
        })
        .to(what)?
    }

    /// Runs `work` on a thread in this namespace and waits for it. A socket made there stays in the
    /// namespace wherever it is used afterwards.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        on_a_thread(|| self.enter().map(|()| work()))?
    }

    /// Moves the calling thread here. It does not allocate, so a child may call it before `exec`.
    pub fn enter(&self) -> io::Result<()> {
        let kind = Some(LinkNameSpaceType::Network);
        Ok(rustix::thread::move_into_link_name_space(self.as_fd(), kind)?)
    }
}

impl From<OwnedFd> for Namespace {
    fn from(descriptor: OwnedFd) -> Self {
        Self { descriptor: Arc::new(descriptor), path: None }
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// A thread that ends after `work` cannot be left in the wrong namespace.
fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

#[allow(unsafe_code)]
fn unshare() -> io::Result<()> {
    // SAFETY: only `FILES` is unsound, by splitting the descriptor table that threads share.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}
