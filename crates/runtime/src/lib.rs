//! Runs containers: the keeper, the launcher, cgroups and logs. It knows nothing of Kubernetes.
//!
//! The node daemon writes a [`Bundle`] and asks the keeper, through a [`Runtime`], to start it. The
//! keeper forks, and the child (`launch`) turns itself into the container. The keeper then copies
//! its output to a [`log`] and records its exit, whether or not the daemon is alive.

mod autopsy;
mod bundle;
mod cgroup;
mod client;
mod exec;
pub mod host;
pub mod keeper;
mod launch;
pub mod log;
mod mounts;
mod protocol;
mod sandbox;
pub mod seccomp;
mod sys;

pub use bundle::{Bundle, ContainerId, Exit, Input, Started};
pub use cgroup::{Cgroup, MemoryUse};
pub use client::{Follower, Runtime};
pub use exec::{Pipe, Process};
pub use mounts::{Mount, is_mount, unmount};
pub use sandbox::{IdRange, Layout, Namespace, Sandbox};
pub use sys::{
    detach, forbid_writes, register, return_free_memory, shun_name_service_plugins, signal_numbered,
};
