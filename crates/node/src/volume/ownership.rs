//! Who owns a volume's files: the pod's `fsGroup`, if it has one.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::pod::PodContext;

pub fn fs_group(pod: &PodContext) -> Option<u32> {
    pod.desired.security().fs_group?.try_into().ok()
}

/// The user that every container runs as, if the pod says so.
pub fn sole_user(pod: &PodContext) -> Option<u32> {
    let mut users =
        pod.desired.members.iter().filter(|member| member.role != crate::pod::Role::Ephemeral).map(
            |member| {
                let own =
                    member.spec.security_context.as_ref().and_then(|security| security.run_as_user);
                own.or(pod.desired.security().run_as_user)
            },
        );
    let first = users.next()??;
    users.all(|user| user == Some(first)).then_some(first)?.try_into().ok()
}

/// Gives the pod's `fsGroup` the use of all beneath `root`, as its `fsGroupChangePolicy` says.
pub fn apply(pod: &PodContext, root: &Path, is_in_use: impl Fn() -> bool) -> Result<(), Fault> {
    let Some(group) = fs_group(pod).filter(|_| !is_in_use()) else { return Ok(()) };
    let policy = pod.desired.security().fs_group_change_policy.as_deref();
    let is_done = root.metadata().is_ok_and(|found| is_shared(&found, group));
    if policy == Some("OnRootMismatch") && is_done {
        return Ok(());
    }
    share_tree(root, group)
        .or_fault(Code::VolumeSetupFailed, || {
            format!("cannot give {} to the fsGroup {group}", root.display())
        })
        .map_err(|fault| {
            fault.fix("make the volume writable by root, or remove securityContext.fsGroup")
        })
}

/// Someone may be swapping names for symlinks meanwhile, so each entry is opened beneath `root`
/// through no link and no mount, and changed by its descriptor. `root` comes last, so that
/// `OnRootMismatch` repeats a change that was cut short.
fn share_tree(root: &Path, group: u32) -> io::Result<()> {
    let root = File::open(root)?;
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let mut pending = vec![PathBuf::from(".")];
    while let Some(path) = pending.pop() {
        let entry = match rustix::fs::openat2(&root, &path, flags, Mode::empty(), within) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV) => continue,
            opened => File::from(opened?),
        };
        if entry.metadata()?.is_dir() {
            for child in fs::read_dir(by_descriptor(&entry))? {
                pending.push(path.join(child?.file_name()));
            }
        }
        if path != Path::new(".") {
            share(&entry, group)?;
        }
    }
    share(&root, group)
}

fn share(entry: &File, group: u32) -> io::Result<()> {
    let found = entry.metadata()?;
    if is_shared(&found, group) {
        return Ok(());
    }
    rustix::fs::chownat(entry, "", None, Some(Gid::from_raw(group)), AtFlags::EMPTY_PATH)?;
    if found.is_symlink() {
        return Ok(());
    }
    fs::set_permissions(by_descriptor(entry), Permissions::from_mode(shared_mode(&found)))
}

fn is_shared(found: &Metadata, group: u32) -> bool {
    found.gid() == group && found.mode() == shared_mode(found)
}

/// New files in a folder inherit its group.
fn shared_mode(found: &Metadata) -> u32 {
    found.mode() | if found.is_dir() { 0o2770 } else { 0o660 }
}

/// An `O_PATH` descriptor can be neither listed nor given a mode, but this name for it can.
fn by_descriptor(entry: &File) -> PathBuf {
    format!("/proc/self/fd/{}", entry.as_raw_fd()).into()
}
