//! The pulling half of the OCI distribution protocol, and the settings and credentials for it.
//!
//! It sits straight on an HTTP client, because a useful fault needs each status and TLS error as
//! it came, and a node needs bounded responses, resumed downloads and mirrors under a path.

mod auth;
pub mod client;
mod failure;
mod guard;
mod helper;
mod keychain;
mod session;
mod settings;

pub use self::client::tls_provider;
pub use failure::Failure;
pub use guard::{Guest, is_barred};
pub use keychain::{Credential, Keychain};
pub use session::Session;
pub use settings::{Endpoint, Registries};
