//! The node: it takes pods from a source, runs them, and reports back.
//!
//! A [`source`] hands each pod to the [`Node`], which gives it a task of its own (`pod::worker`).
//! Every event wakes that task to call the pure `pod::plan` and carry out its steps.

mod admission;
mod ailments;
mod container;
mod counters;
pub mod elsewhere;
mod eviction;
mod host;
mod key;
mod network;
mod node;
mod pod;
mod pods;
mod pressure;
mod resources;
mod server;
mod share;
pub mod source;
mod stats;
mod tenancy;
mod tenant;
mod trim;
mod view;
mod vm;
mod volume;

pub use berth_dns::Name as DomainName;
pub use eviction::{EvictionPolicy, Thresholds};
pub use key::TenantName;
pub use network::Delegation;
pub use network::cni::CniSettings;
pub use network::dns::DnsSettings;
pub use node::{Node, NodeFolder, Settings};
pub use server::LogOptions;
pub use vm::NO_EXEC;

/// Runs work that may wait on the disk or the kernel, so that it holds up no other pod.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) => match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            // The daemon is exiting.
            Err(_) => std::future::pending().await,
        },
    }
}
