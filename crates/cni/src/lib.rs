//! The runtime's side of the Container Network Interface, from version 0.3.1 to 1.1.
//!
//! [`Folders`] finds the [`Config`] and its plugins, and only reads.

mod config;
mod folders;
mod version;

pub use config::{Config, Plugin};
pub use folders::Folders;
pub use version::Version;
