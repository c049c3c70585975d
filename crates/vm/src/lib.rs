//! Virtual machines: their disks, their cloud-init seeds, and the QEMU that runs them.
//!
//! This crate knows nothing of pods or Kubernetes.

pub mod disk;
pub mod seed;
