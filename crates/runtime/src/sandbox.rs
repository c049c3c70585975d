//! The namespaces that a pod's containers share, pinned by bind mount so that no process holds them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use rustix::thread::UnshareFlags;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Namespace {
    Network,
    Ipc,
    Uts,
}

impl Namespace {
    const ALL: [Self; 3] = [Self::Network, Self::Ipc, Self::Uts];

    fn name(self) -> &'static str {
        match self {
            Self::Network => "net",
            Self::Ipc => "ipc",
            Self::Uts => "uts",
        }
    }

    fn flag(self) -> UnshareFlags {
        match self {
            Self::Network => UnshareFlags::NEWNET,
            Self::Ipc => UnshareFlags::NEWIPC,
            Self::Uts => UnshareFlags::NEWUTS,
        }
    }
}

/// A folder of pinned namespaces.
#[derive(Clone, Debug)]
pub struct Sandbox(PathBuf);

impl Sandbox {
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub fn path(&self, namespace: Namespace) -> PathBuf {
        self.0.join(namespace.name())
    }

    /// Makes and pins new `namespaces`, in place of any that a failed attempt left.
    pub fn create(&self, namespaces: &[Namespace], hostname: &str) -> io::Result<()> {
        self.remove()?;
        fs::create_dir_all(&self.0)?;
        let pin = || {
            crate::sys::unshare(namespaces.iter().map(|namespace| namespace.flag()).collect())?;
            if namespaces.contains(&Namespace::Uts) {
                rustix::system::sethostname(hostname.as_bytes())?;
            }
            for &namespace in namespaces {
                File::create(self.path(namespace))?;
                let source = format!("/proc/thread-self/ns/{}", namespace.name());
                rustix::mount::mount_bind(source, self.path(namespace))?;
            }
            Ok(())
        };
        // On a thread that then ends, so that no other work ever runs in the pod's namespaces.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, pin)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Whether all of `namespaces` are still pinned.
    pub fn holds(&self, namespaces: &[Namespace]) -> bool {
        namespaces.iter().all(|&namespace| is_mount(&self.path(namespace)))
    }

    /// Unpins the namespaces. Can be repeated.
    pub fn remove(&self) -> io::Result<()> {
        // Unlinking a mount point detaches it in every other mount namespace too.
        Namespace::ALL.iter().try_for_each(|&namespace| unmount(&self.path(namespace)))?;
        berth_state::remove_tree(&self.0)
    }
}

/// Whether something is mounted at `path`.
pub fn is_mount(path: &Path) -> bool {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(CWD, path, flags, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Detaches all that is mounted at `path`. Succeeds if nothing is.
pub fn unmount(path: &Path) -> io::Result<()> {
    loop {
        match rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}
