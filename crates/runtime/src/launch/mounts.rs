//! The spec's mounts. Each is built detached, with its flags already set, and then moved onto a
//! descriptor, so it is never reachable half made and no path is resolved twice.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use berth_fault::Fault;
use oci_spec::runtime::{Mount, Spec};
use rustix::fs::{CWD, Mode, ResolveFlags};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags,
};

use super::Step;
use super::root::{PROC_MAGIC, Root, is_folder, is_on};
use super::users::Users;
use crate::{Cgroup, sys};

const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE.union(OpenTreeFlags::OPEN_TREE_CLOEXEC);

/// A mount that is not attached yet.
pub struct Detached {
    tree: OwnedFd,
    destination: PathBuf,
    /// An image must not move the kernel's own filesystems by a symlink: masks would miss them.
    exact: bool,
}

/// The OCI options of a mount, sorted by who takes them.
struct Options {
    flags: MountAttrFlags,
    propagation: MountPropagationFlags,
    /// Whether `flags` also apply to the mounts beneath a bind's source.
    recursive_flags: bool,
    for_filesystem: Vec<String>,
}

impl Options {
    fn parse<'a>(options: impl IntoIterator<Item = &'a str>) -> Self {
        let mut parsed = Self {
            flags: MountAttrFlags::empty(),
            propagation: MountPropagationFlags::PRIVATE,
            recursive_flags: false,
            for_filesystem: Vec::new(),
        };
        for option in options {
            match option {
                "ro" => parsed.flags |= MountAttrFlags::MOUNT_ATTR_RDONLY,
                "rro" => {
                    parsed.flags |= MountAttrFlags::MOUNT_ATTR_RDONLY;
                    parsed.recursive_flags = true;
                }
                "nosuid" => parsed.flags |= MountAttrFlags::MOUNT_ATTR_NOSUID,
                "nodev" => parsed.flags |= MountAttrFlags::MOUNT_ATTR_NODEV,
                "noexec" => parsed.flags |= MountAttrFlags::MOUNT_ATTR_NOEXEC,
                "strictatime" => parsed.flags |= MountAttrFlags::MOUNT_ATTR_STRICTATIME,
                "rslave" => parsed.propagation = MountPropagationFlags::DOWNSTREAM,
                "rshared" => parsed.propagation = MountPropagationFlags::SHARED,
                "rw" | "relatime" | "rprivate" | "rbind" => {}
                other => parsed.for_filesystem.push(other.into()),
            }
        }
        parsed
    }

    fn of(mount: &Mount) -> Self {
        Self::parse(mount.options().iter().flatten().map(String::as_str))
    }

    /// The kernel reads `gid=` as the mounter numbers groups, and the spec means the pod's.
    fn map_group(&mut self, users: &Users) {
        for option in &mut self.for_filesystem {
            if let Some(group) = option.strip_prefix("gid=").and_then(|id| id.parse().ok()) {
                *option = format!("gid={}", users.ids.on_host(group));
            }
        }
    }
}

/// Whether a volume takes the place of `destination`.
pub fn binds(spec: &Spec, destination: &str) -> bool {
    let mut mounts = spec.mounts().iter().flatten();
    mounts.any(|mount| {
        mount.destination() == Path::new(destination) && mount.typ().as_deref() == Some("bind")
    })
}

/// Builds every mount of the spec. The caller has already joined the container's other namespaces,
/// which is what `proc`, `sysfs`, `mqueue` and `cgroup2` take their contents from.
pub fn prepare(
    spec: &Spec,
    cgroup: &Cgroup,
    users: Option<&Users>,
) -> Result<Vec<Detached>, Fault> {
    let mut prepared = Vec::new();
    for mount in spec.mounts().iter().flatten() {
        let (kind, mut options) = (mount.typ().as_deref().unwrap_or("bind"), Options::of(mount));
        if let Some(users) = users {
            options.map_group(users);
        }
        let destination = mount.destination().clone();
        let step = format!("prepare the mount at {}", destination.display());
        let tree = match (kind, cgroup) {
            ("bind", _) => bind(mount.source().as_deref().unwrap_or(Path::new("")), &options)
                .and_then(|tree| {
                    users.map_or(Ok(()), |users| users.map(tree.as_fd())).map(|()| tree)
                }),
            ("cgroup", Cgroup::V1(hierarchies)) => {
                prepared.extend(cgroup_v1(hierarchies, &destination, &options).step(&step)?);
                continue;
            }
            ("cgroup", Cgroup::V2(_)) => filesystem("cgroup2", &options),
            (kind, _) => filesystem(kind, &options),
        };
        prepared.push(Detached { tree: tree.step(&step)?, destination, exact: kind != "bind" });
    }
    Ok(prepared)
}

/// The spec's binds alone, read-only and with no propagation, for a look at a container's files.
pub fn volumes_to_read(spec: &Spec) -> io::Result<Vec<Detached>> {
    let binds = spec.mounts().iter().flatten().filter(|it| it.typ().as_deref() == Some("bind"));
    let detach = |mount: &Mount| {
        let mut options = Options::parse(["ro"]);
        options.flags |= Options::of(mount).flags;
        let tree = bind(mount.source().as_deref().unwrap_or(Path::new("")), &options)?;
        Ok(Detached { tree, destination: mount.destination().clone(), exact: false })
    };
    binds.map(detach).collect()
}

pub fn attach(root: &Root, mounts: Vec<Detached>) -> Result<(), Fault> {
    for Detached { tree, destination, exact } in mounts {
        let attach = || {
            let target = root.open_or_create(&destination, is_folder(tree.as_fd())?)?;
            if exact {
                root.resolve(&destination, ResolveFlags::NO_SYMLINKS)
                    .map_err(|_| io::Error::other("the image has a symlink there"))?;
            }
            if is_on(target.as_fd(), PROC_MAGIC) {
                return Err(io::Error::other("that path leads into /proc"));
            }
            if is_folder(tree.as_fd())? != is_folder(target.as_fd())? {
                return Err(io::Error::other("one is a directory and the other is a file"));
            }
            if root.is(target.as_fd())? {
                return Err(io::Error::other("that path leads to the container's root"));
            }
            place(&tree, &target)
        };
        attach().step(&format!("mount at {}", destination.display()))?;
    }
    Ok(())
}

pub fn place(tree: &OwnedFd, target: &OwnedFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", target, "", flags)?)
}

fn bind(source: &Path, options: &Options) -> io::Result<OwnedFd> {
    let tree = mount::open_tree(CWD, source, CLONE | OpenTreeFlags::AT_RECURSIVE)?;
    sys::mount_setattr(tree.as_fd(), MountAttrFlags::empty(), options.propagation, true)?;
    sys::mount_setattr(
        tree.as_fd(),
        options.flags,
        MountPropagationFlags::empty(),
        options.recursive_flags,
    )?;
    Ok(tree)
}

fn filesystem(kind: &str, options: &Options) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", kind)?;
    for option in &options.for_filesystem {
        match option.split_once('=') {
            Some((key, value)) => mount::fsconfig_set_string(&context, key, value)?,
            None => mount::fsconfig_set_flag(&context, option.as_str())?,
        }
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, options.flags)?)
}

/// A tmpfs that shows the container's own folder of each hierarchy, under the usual names.
fn cgroup_v1(
    hierarchies: &[crate::cgroup::Hierarchy],
    destination: &Path,
    options: &Options,
) -> io::Result<Vec<Detached>> {
    let holder = filesystem("tmpfs", &Options::parse(["nosuid", "nodev", "noexec", "mode=755"]))?;
    let mut mounts = Vec::new();
    for hierarchy in hierarchies {
        let name = hierarchy.controllers.join(",");
        rustix::fs::mkdirat(&holder, &name, Mode::from_raw_mode(0o755))?;
        for alias in hierarchy.controllers.iter().filter(|&alias| *alias != name) {
            rustix::fs::symlinkat(&name, &holder, alias)?;
        }
        mounts.push(Detached {
            tree: bind(&hierarchy.folder, options)?,
            destination: destination.join(name),
            exact: true,
        });
    }
    sys::mount_setattr(holder.as_fd(), options.flags, MountPropagationFlags::empty(), false)?;
    mounts.insert(0, Detached { tree: holder, destination: destination.into(), exact: true });
    Ok(mounts)
}

/// Puts `cgroup` where the tree of cgroups was, in the caller's own mount namespace.
pub fn replace_cgroups(cgroup: &Cgroup) -> io::Result<()> {
    let (top, options) = (Path::new("/sys/fs/cgroup"), Options::parse([]));
    let mounts = match cgroup {
        Cgroup::V1(hierarchies) => cgroup_v1(hierarchies, top, &options)?,
        Cgroup::V2(folder) => {
            vec![Detached { tree: bind(folder, &options)?, destination: top.into(), exact: true }]
        }
    };
    crate::unmount(top)?;
    mounts.into_iter().try_for_each(|Detached { tree, destination, .. }| {
        Ok(mount::move_mount(tree, "", CWD, destination, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    })
}

/// A detached copy of a folder, which passes no mount back to the original.
pub fn alone(folder: &Path) -> io::Result<OwnedFd> {
    bind(folder, &Options::parse([]))
}

pub fn read_only_copy(target: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let tree = mount::open_tree(
        target,
        "",
        CLONE | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE,
    )?;
    sys::mount_setattr(
        tree.as_fd(),
        MountAttrFlags::MOUNT_ATTR_RDONLY,
        MountPropagationFlags::empty(),
        true,
    )?;
    Ok(tree)
}

/// Something empty to stand over `target`.
pub fn mask(target: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    match is_folder(target)? {
        true => filesystem("tmpfs", &Options::parse(["ro"])),
        // Our own, because a volume could have put anything at the container's (CVE-2025-31133).
        // Read-only, so that the container cannot change its mode; it still takes writes.
        false => bind(Path::new("/dev/null"), &Options::parse(["ro"])),
    }
}
