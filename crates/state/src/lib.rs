//! What every crate needs to be crash-only: versioned records, locks, process identities and a
//! way to remove a folder that can never reach into a mount.

mod folder;
mod lock;
mod process;
mod record;
mod twin;

use std::path::Path;

pub use folder::{Folder, remove_tree};
pub use lock::Lock;
pub use process::ProcessId;
pub use record::{
    Durability, Record, RecordError, Stored, boot_id, remove_unfinished, unfinished, write_atomic,
};
pub use twin::Twin;

/// Eight hex digits that stand for `path` in names that the whole host shares, such as cgroups,
/// links and firewall tables, so that two state folders never meet.
pub fn host_tag(path: &Path) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, path.as_os_str().as_encoded_bytes());
    hex::encode(&digest.as_ref()[..4])
}

/// `N` random bytes from the kernel.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes)
        .expect("getrandom works on every supported kernel");
    bytes
}
