//! What the node, the controller and the Ingress proxy share: they watch an API server, tell it of
//! faults, and accept connections.

mod election;
mod events;
mod listen;
mod mirror;
mod release;
mod slices;
mod watch;

pub use election::Election;
pub use events::{Warnings, warn};
pub use listen::{accept, accept_tls, serve_http1};
pub use mirror::{Mirror, Name};
pub use release::release_pod;
pub use slices::{Endpoint, SERVICE_LABEL, Slice, Slices};
pub use watch::{CALL_TIMEOUT, Change, changes, fault, patiently};
