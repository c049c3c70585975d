//! The namespaces that a pod's containers share, pinned by bind mount so that no process holds them.

mod init;
mod sysctl;
mod users;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use berth_state::{Lock, Record};
use rustix::thread::UnshareFlags;

use self::init::Init;
pub use self::users::IdRange;
use crate::{Cgroup, is_mount, unmount};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Namespace {
    User,
    Network,
    Ipc,
    Uts,
    Pid,
}

impl Namespace {
    const ALL: [Self; 5] = [Self::User, Self::Network, Self::Ipc, Self::Uts, Self::Pid];

    fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Network => "net",
            Self::Ipc => "ipc",
            Self::Uts => "uts",
            Self::Pid => "pid",
        }
    }

    fn flag(self) -> UnshareFlags {
        match self {
            Self::User => UnshareFlags::NEWUSER,
            Self::Network => UnshareFlags::NEWNET,
            Self::Ipc => UnshareFlags::NEWIPC,
            Self::Uts => UnshareFlags::NEWUTS,
            Self::Pid => UnshareFlags::NEWPID,
        }
    }
}

/// What a new sandbox has.
#[derive(Debug)]
pub struct Layout<'a> {
    /// Any of the network, IPC and UTS namespaces.
    pub namespaces: &'a [Namespace],
    /// The ids of a user namespace that is to own them.
    pub ids: Option<IdRange>,
    pub hostname: &'a str,
    /// Each must belong to one of `namespaces`.
    pub sysctls: BTreeMap<String, &'a str>,
}

/// The user and group of the init, which are those of the stock node's.
const INIT_USER: u32 = 65535;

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

    /// Makes and pins new namespaces, in place of any that a failed attempt left.
    pub fn create(&self, layout: &Layout<'_>) -> io::Result<()> {
        let Layout { namespaces, ids, hostname, ref sysctls } = *layout;
        self.remove()?;
        fs::create_dir_all(&self.0)?;
        let flags = namespaces.iter().map(|namespace| namespace.flag()).collect();
        on_a_thread(|| {
            if let Some(ids) = ids {
                ids.create_namespaces(flags, |made| {
                    self.pin(made, &[Namespace::User]).and_then(|()| self.pin(made, namespaces))
                })?;
                self.enter(namespaces)?;
                // Only their owner's root may write an IPC namespace's sysctls.
                ids.act_as_root()?;
            } else {
                crate::sys::unshare(flags)?;
                self.pin(Path::new("/proc/thread-self/ns"), namespaces)?;
            }
            if namespaces.contains(&Namespace::Uts) {
                rustix::system::sethostname(hostname.as_bytes())?;
            }
            sysctls.iter().try_for_each(|(name, value)| sysctl::set(name, value, ids))
        })
    }

    /// Sets one sysctl of the network namespace, which the users `ids` own if the host's do not.
    pub fn set_network_sysctl(
        &self,
        name: &str,
        value: &str,
        ids: Option<IdRange>,
    ) -> io::Result<()> {
        on_a_thread(|| {
            self.enter(&[Namespace::Network]).and_then(|()| sysctl::set(name, value, ids))
        })
    }

    /// Makes sure of a PID namespace for the containers to share. One ends with its init, which
    /// runs in `cgroup`, so call this before each launch.
    pub fn share_processes(&self, cgroup: &Cgroup, ids: Option<IdRange>) -> io::Result<()> {
        let _turn = Lock::exclusive(&self.0.join("init.lock"))?;
        match Init::load_live(&self.init_record()) {
            Some(init) if init.is_alive() => return Ok(()),
            Some(init) => init.stop(),
            None => {}
        }
        let init = on_a_thread(|| {
            // Or /proc/1/net would show the host's.
            let others = [Namespace::Network, Namespace::Ipc, Namespace::Uts].into_iter();
            self.enter(&Vec::from_iter(others.filter(|&each| self.holds(&[each]))))?;
            Init::start(cgroup, ids.map_or(INIT_USER, |ids| ids.on_host(INIT_USER)))
        })?;
        unmount(&self.path(Namespace::Pid))
            .and_then(|()| self.pin(format!("/proc/{}/ns", init.0.pid).as_ref(), &[Namespace::Pid]))
            .and_then(|()| init.save(&self.init_record()).map_err(io::Error::other))
            .inspect_err(|_| init.stop())
    }

    fn init_record(&self) -> PathBuf {
        self.0.join("init.json")
    }

    /// `source` is the `ns` folder of a process that is in them.
    fn pin(&self, source: &Path, namespaces: &[Namespace]) -> io::Result<()> {
        namespaces.iter().try_for_each(|&namespace| {
            File::create(self.path(namespace))?;
            Ok(rustix::mount::mount_bind(source.join(namespace.name()), self.path(namespace))?)
        })
    }

    fn enter(&self, namespaces: &[Namespace]) -> io::Result<()> {
        namespaces.iter().try_for_each(|&namespace| {
            let pinned = File::open(self.path(namespace))?;
            Ok(rustix::thread::move_into_link_name_space(pinned.as_fd(), None)?)
        })
    }

    /// Whether all of `namespaces` are still pinned.
    pub fn holds(&self, namespaces: &[Namespace]) -> bool {
        namespaces.iter().all(|&namespace| is_mount(&self.path(namespace)))
    }

    /// Ends the init and unpins the namespaces. Can be repeated.
    pub fn remove(&self) -> io::Result<()> {
        Init::load_live(&self.init_record()).inspect(Init::stop);
        // Unlinking a mount point detaches it in every other mount namespace too.
        Namespace::ALL.iter().try_for_each(|&namespace| unmount(&self.path(namespace)))?;
        berth_state::remove_tree(&self.0)
    }
}

/// On a thread that then ends, so that no other work ever runs in the pod's namespaces.
fn on_a_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
