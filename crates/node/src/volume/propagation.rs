//! What `mountPropagation` needs of the mount that a volume is on. On a private mount the kernel
//! takes the setting, and then passes nothing on.

use std::io;
use std::path::Path;

use berth_fault::{Code, Fault, OrFault};
use berth_runtime::Mount;
use k8s_openapi::api::core::v1::VolumeMount;
use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::mount::MountPropagationFlags;

/// Each one includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Nothing,
    HostToContainer,
    Bidirectional,
}

impl Need {
    pub fn of<'a>(mounts: impl Iterator<Item = &'a VolumeMount>) -> Self {
        let each = mounts.map(|mount| match mount.mount_propagation.as_deref() {
            Some("HostToContainer") => Self::HostToContainer,
            Some("Bidirectional") => Self::Bidirectional,
            _ => Self::Nothing,
        });
        each.max().unwrap_or(Self::Nothing)
    }

    /// For a folder of the pod's own: makes it a shared mount, if the host's is not enough.
    pub fn provide(self, folder: &Path) -> io::Result<()> {
        if self.unmet_by(folder)?.is_none() {
            return Ok(());
        }
        if !berth_runtime::is_mount(folder) {
            rustix::mount::mount_bind(folder, folder)?;
        }
        Ok(rustix::mount::mount_change(folder, MountPropagationFlags::SHARED)?)
    }

    /// For any path. The host's mounts are not berth's to change.
    pub fn check(self, path: &Path) -> Result<(), Fault> {
        let shown = path.display();
        let unmet = (self.unmet_by(path))
            .or_fault(Code::VolumeSetupFailed, || format!("cannot find the mount of {shown}"))?;
        let Some(point) = unmet else { return Ok(()) };
        let summary = format!("mountPropagation {self:?} needs a shared mount");
        Err(Fault::new(Code::VolumeSetupFailed, summary)
            .evidence(format!("{shown} is on {point}, which is not shared"))
            .fix(format!("on the node, run: mount --make-rshared {point}")))
    }

    /// The mount point that `path` is under, if that mount falls short.
    fn unmet_by(self, path: &Path) -> io::Result<Option<String>> {
        if self == Self::Nothing {
            return Ok(None);
        }
        let id = rustix::fs::statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
        let mount = Mount::all()?.into_iter().find(|mount| mount.id == id);
        let mount = mount.ok_or(io::ErrorKind::NotFound)?;
        Ok((offer(&mount) < self).then(|| mount.point.display().to_string()))
    }
}

/// The most that a mount can do.
fn offer(mount: &Mount) -> Need {
    let offers = mount.tags.iter().map(|tag| match tag.split(':').next() {
        Some("shared") => Need::Bidirectional,
        Some("master") => Need::HostToContainer,
        _ => Need::Nothing,
    });
    offers.max().unwrap_or(Need::Nothing)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_offers_what_its_tags_say() {
        let table = "21 1 8:1 / / rw shared:1 master:4 - ext4 /dev/sda1 rw\n\
            2 21 0:5 / /private rw - tmpfs shared:9 rw\n\
            3 21 0:6 / /follows rw master:2 - tmpfs tmpfs rw\n";
        let offers = Vec::from_iter(Mount::parse_table(table.as_bytes()).iter().map(offer));
        assert_eq!(offers, [Need::Bidirectional, Need::Nothing, Need::HostToContainer]);
    }
}
