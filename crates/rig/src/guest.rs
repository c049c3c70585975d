//! Disks that boot, made by `scripts/build-test-guest`.

use std::path::PathBuf;

use crate::cached;

/// A guest that takes its network from DHCP and its host name and keys from a seed, has a writable
/// root, and powers off on the ACPI button.
#[derive(Clone, Copy, Debug)]
pub struct Guest {
    subject: &'static str,
    /// The name in its [`archive`](Self::archive).
    pub name: &'static str,
}

/// Busybox, in 128 MiB of memory. It serves `hello from HOSTNAME` on port 80 and SSH for root,
/// runs user data that is a script, prints [`READY`], and then has a shell on the serial console.
pub const SMALL: Guest = Guest { subject: "small", name: "localhost/guest-small:test" };

/// Debian with systemd, OpenSSH and cloud-init, whose user is `debian`.
pub const DEBIAN: Guest = Guest { subject: "debian", name: "localhost/guest-debian:test" };

/// The last line of the small guest's boot.
pub const READY: &str = "guest: ready";

impl Guest {
    /// Its qcow2 file.
    pub fn disk(self) -> PathBuf {
        self.file("qcow2")
    }

    /// An OCI archive with that file as a containerDisk.
    pub fn archive(self) -> PathBuf {
        self.file("tar")
    }

    fn file(self, extension: &str) -> PathBuf {
        let subject = self.subject;
        cached(&format!("guest-{subject}.{extension}"), &format!("build-test-guest {subject}"))
    }
}
