//! The runtime's side of the Container Network Interface, from version 0.3.1 to 1.1.
//!
//! [`Folders`] finds the [`Config`] and its plugins, and only reads. A [`Caller`] runs the plugins
//! for an [`Attachment`], each under a deadline, and turns whatever goes wrong into a fault that
//! gives the real cause. When to call is its owner's business.

mod answer;
mod attachment;
mod caller;
mod cause;
mod config;
mod folders;
mod process;
#[cfg(test)]
mod tests;
mod version;
mod watch;

pub use attachment::{Attachment, INTERFACE, Pod};
pub use caller::{Caller, OnStall, STALL};
pub use config::{Config, Plugin};
pub use folders::Folders;
pub use version::Version;
pub use watch::{Fingerprint, Watcher};
