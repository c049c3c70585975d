//! The launcher's side of a pod's user namespace.
//!
//! The container's root is built with the host's capabilities, and the namespace is entered last.
//! So devices and the kernel's filesystems are made as for any container, and the kernel then locks
//! every mount: not even CAP_SYS_ADMIN in the pod can lift a mask or a read-only flag.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use berth_fault::{Code, Fault};
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use rustix::thread::UnshareFlags;

use super::Step;
use crate::{IdRange, sys};

pub struct Users {
    namespace: File,
    pub ids: IdRange,
}

impl Users {
    /// If the container has a user namespace, takes the ids of its root.
    pub fn assume(spec: &Spec) -> Result<Option<Self>, Fault> {
        let mut namespaces = super::namespaces(spec).iter();
        let Some(namespace) = namespaces.find(|each| each.typ() == LinuxNamespaceType::User) else {
            return Ok(None);
        };
        let mapping = super::parts(spec)?.1.uid_mappings().iter().flatten().next();
        let (path, mapping) = namespace.path().as_ref().zip(mapping).ok_or_else(|| {
            Fault::new(Code::LaunchFailed, "the spec's user namespace has no path or no mapping")
        })?;
        let namespace = File::open(path).step("open the pod's user namespace")?;
        let ids = IdRange { first: mapping.host_id() };
        ids.act_as_root().step("become the pod's root")?;
        Ok(Some(Self { namespace, ids }))
    }

    /// Makes a detached mount show the ids on its disk as the pod's own.
    pub fn map(&self, tree: BorrowedFd<'_>) -> io::Result<()> {
        sys::idmap(tree, self.namespace.as_fd()).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidInput => io::Error::other(
                "hostUsers: false needs idmapped mounts, which this filesystem lacks on this kernel",
            ),
            _ => error,
        })
    }

    /// Gives up the host's capabilities for the namespace's.
    pub fn enter(self) -> Result<(), Fault> {
        rustix::thread::move_into_link_name_space(self.namespace.as_fd(), None)
            .step("enter the pod's user namespace")?;
        // Copies that the pod owns, so that its capabilities count in them.
        sys::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP)
            .step("hand the mounts to the pod's user namespace")
    }
}
