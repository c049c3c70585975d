//! Virtual machines: their disks, their cloud-init seeds, and the QEMU that runs them.
//!
//! This crate knows nothing of pods or Kubernetes.

mod dhcp;
pub mod disk;
mod drives;
mod host;
mod machine;
mod monitor;
pub mod seed;

pub use dhcp::Lease;
pub use host::{KVM, Qemu, check_kvm};
pub use machine::{Access, Bus, COMMAND_SOCKET, Drive, Machine, Medium, OVERHEAD, WATCH_SOCKET};
pub use monitor::{Monitor, State};
