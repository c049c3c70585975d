//! Registries, archives and the layer store.
//!
//! An image enters a [`Store`] by [`pull`](Store::pull), [`import`](Store::import) or
//! [`builtin`](Store::builtin), and leaves it as an [`Image`]: a configuration and the folders that
//! overlayfs stacks into a root. This crate knows nothing of pods or Kubernetes.

mod archive;
mod bridge;
mod builtin;
mod digest;
mod disk;
mod layer;
pub mod limits;
mod manifest;
mod platform;
mod pull;
mod reference;
mod registry;
mod store;

pub use builtin::BUILTIN;
pub use digest::Digest;
pub use disk::{DiskCheck, peek};
pub use pull::{Progress, PullOptions};
pub use reference::Reference;
pub use registry::{Guest, Keychain, Registries, tls_provider};
pub use store::{Image, Listed, Store};
