//! Cluster DNS: the names of the Kubernetes DNS specification, and all others by forwarding.
//!
//! The caller keeps a [`Zone`] true, one object at a time. A [`Resolver`] answers from it and from
//! the upstream servers, and [`serve`] puts that on a pair of sockets. It all runs in one task, and
//! asks upstream from the network namespace of the thread that polls it.
//!
//! This crate reads no file and knows no Kubernetes types.

mod forward;
mod quota;
mod resolver;
mod server;
pub mod wire;
mod zone;

pub use forward::Forwarder;
pub use resolver::Resolver;
pub use server::serve;
pub use wire::Name;
pub use zone::{Endpoint, Port, Service, Slice, Target, Zone};
