//! Clusters on an upstream control plane: local ones, whose nodes are sets of namespaces, and those
//! of real [machines](Machine).
//!
//! [`Cluster::create`] writes what lasts (certificate authorities and a record) and starts one
//! [supervisor](Cluster::supervise), which builds all that a reboot ends: cgroups, the network, the
//! nodes' namespaces and the processes. [`Cluster::start`] starts another on what has lasted.
//! [`Cluster::stop`] and [`Cluster::delete`] need the help of none of them.

mod api;
mod choices;
mod cluster;
mod create;
mod delete;
mod drain;
mod export;
mod files;
mod host;
mod layout;
mod machine;
mod merge;
mod name;
mod pki;
mod power;
mod process;
mod programs;
mod ranges;
mod resize;
mod settings;
mod sockets;
mod spec;
mod supervisor;
mod sys;

use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use serde::{Deserialize, Serialize};

pub use api::serving_certificate;
pub use cluster::{Cluster, State, Summary};
pub use create::CreateOptions;
pub use delete::ReleaseLeases;
pub use host::back_images;
pub use machine::{
    AuthorityHash, Entry, Invitation, Machine, Outcome, Plan, ServerKey, ServiceProxy, Token,
    Wishes,
};
pub use name::ClusterName;
pub use power::STOP_GRACE;
pub use programs::{Archive, Cache, Images, Programs, Release, Source};
pub use ranges::RangeKind;
pub use settings::{
    Argument, MOST_NODES, NetworkSettings, NodeSettings, Port, Scoped, Settings, Volume,
};

/// What berth's nodes need in any cluster, as YAML.
pub const MANIFESTS: &str = include_str!("manifests.yaml");

/// The administrator's kubeconfig of the local cluster `name`.
pub fn kubeconfig_path(state: &Path, name: &str) -> Result<PathBuf, Fault> {
    let name = name.parse().map_err(|reason| Fault::new(Code::ClusterNotFound, reason))?;
    Cluster::at(state, name)?.kubeconfig()
}

/// How far a slow operation has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    /// A phase begins, and the one before it is complete.
    Phase(String),
    /// The current phase has transferred `done` of `total` bytes.
    Bytes { done: u64, total: u64 },
    /// Something that the user should know, and that stops nothing.
    Warning(String),
}

/// Completes when an operation should be given up, with the reason, such as "interrupted".
pub trait Interrupt: Future<Output = String> {}

impl<F: Future<Output = String>> Interrupt for F {}
