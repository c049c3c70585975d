//! End-to-end tests: the real binary and the real kubectl, each test on a sealed host of its own.

mod cluster_lifecycle;
mod download;
mod host;
mod kube;
mod streams;
