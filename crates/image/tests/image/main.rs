//! The store against real tools: umoci and skopeo make the images, docker-registry serves them and
//! overlayfs mounts the result.

mod archives;
mod auth;
mod builtin;
mod disks;
mod fixtures;
mod guests;
mod layers;
mod pulls;
mod server;
mod store;
mod tenants;
mod transport;
