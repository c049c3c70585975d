//! A node's root filesystem.
//!
//! Every part is first opened as a detached mount, then the root is switched, and only then are the
//! parts attached. So a symlink on the way to a mount point can never lead back to the real host.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use berth_state::host_tag;
use rustix::fs::{CWD, FileType, StatVfsMountFlags};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
    mount_change, mount_remount, move_mount, open_tree, unmount,
};

use super::needs::is_on_overlay;
use super::overlay::{overlay, unsupported};
use super::{HostSpec, mounts};

/// Where a node finds berth's executable, whichever filesystem that is on.
pub const BERTH_FOLDER: &str = "/run/berth/bin";

/// These start empty, even if the real host is a Kubernetes node itself.
const OWN_FOLDERS: [&str; 3] = ["/etc/cni/net.d", "/opt/cni/bin", "/var/lib/kubelet"];

/// These are often symlinks into `/run`, or mounts of their own, so their contents are copied.
const RESOLVER_FILES: [&str; 2] = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"];

/// Replaces the root of the calling thread, which must have a mount namespace of its own.
pub fn switch(spec: &HostSpec) -> Result<(), Fault> {
    let failed = |step: &str, path: &Path, error: io::Error| {
        Fault::new(Code::ClusterStartFailed, format!("cannot build the root of {}", spec.name))
            .evidence(format!("{step} {}: {error}", path.display()))
    };
    let top = Path::new("/");
    propagate(MountPropagationFlags::PRIVATE).map_err(|error| failed("isolating", top, error))?;

    let root = overlay(top, &spec.storage.join("root"))
        .map_err(|error| unsupported(&spec.storage).caused_by(&error))?;
    let open = |parts: Vec<(PathBuf, Part)>| {
        let open = |(point, part): (PathBuf, Part)| match part.open(&point) {
            Ok(mount) => Ok((point, mount)),
            Err(error) => Err(failed("preparing", part.source().unwrap_or(&point), error)),
        };
        parts.into_iter().map(open).collect::<Result<Vec<_>, _>>()
    };
    let attach = |parts: Vec<(PathBuf, Detached)>| {
        parts.into_iter().try_for_each(|(point, mount)| {
            mount.attach(&point).map_err(|error| failed("mounting", &point, error))
        })
    };
    let planning = |error| failed("planning the mounts of", top, error);
    let points = mounts::points(berth_runtime::Mount::all().map_err(planning)?);
    let own = open(own_parts(spec, &points).map_err(planning)?)?;
    let shared = open(shared_parts(spec, &points).map_err(planning)?)?;
    let files = files(spec);

    pivot(&root, &spec.storage).map_err(|error| failed("switching", top, error))?;
    attach(own)?;
    // Before any volume is there, through which they could reach the real host's /etc.
    for (path, contents) in files {
        replace(path, &contents).map_err(|error| failed("writing", path, error))?;
    }
    attach(shared)?;
    // As under systemd, for volumes that propagate. The peer groups are new, so none is the host's.
    propagate(MountPropagationFlags::SHARED).map_err(|error| failed("sharing", top, error))
}

/// What is mounted at one point of a node's root.
enum Part {
    /// The real host's folder, with changes kept in this storage.
    Overlay(PathBuf),
    /// The real host's folder and every mount beneath it.
    Tree,
    Bind(PathBuf),
    ReadOnly(PathBuf),
    /// A new tmpfs with this mode.
    Memory(&'static str),
    /// A new sysfs, which shows the node's own links.
    Sysfs,
}

/// The parts that make the node a machine of its own, in the order of mounting.
fn own_parts(spec: &HostSpec, points: &BTreeSet<PathBuf>) -> io::Result<Vec<(PathBuf, Part)>> {
    let is_own = |point: &Path| {
        point.starts_with(&spec.state) || OWN_FOLDERS.iter().any(|own| point.starts_with(own))
    };
    let mut parts = Vec::new();
    for point in points {
        if mounts::is_system(point) && !is_own(point) && point.is_dir() {
            parts.push((point.clone(), Part::Overlay(spec.storage.join(host_tag(point)))));
        }
    }
    for folder in OWN_FOLDERS {
        let storage = spec.storage.join("own").join(folder.trim_start_matches('/'));
        fs::create_dir_all(&storage)?;
        parts.push((folder.into(), Part::Bind(storage)));
    }
    parts.extend([
        ("/proc".into(), Part::Tree),
        ("/sys".into(), Part::Sysfs),
        ("/sys/fs/cgroup".into(), Part::Tree),
        ("/dev".into(), Part::Tree),
        ("/dev/shm".into(), Part::Memory("1777")),
        ("/run".into(), Part::Memory("755")),
        (BERTH_FOLDER.into(), Part::ReadOnly(spec.berth_folder.clone())),
    ]);
    Ok(parts)
}

/// The parts through which a write reaches the real host, in the order of mounting.
fn shared_parts(spec: &HostSpec, points: &BTreeSet<PathBuf>) -> io::Result<Vec<(PathBuf, Part)>> {
    let mut parts = Vec::new();
    for volume in &spec.volumes {
        // Each mount by itself, since making one read-only leaves those beneath it writable.
        let part = if volume.read_only { Part::ReadOnly } else { Part::Bind };
        parts.push((volume.node.clone(), part(volume.host.clone())));
        for point in points.iter().filter(|&point| *point != volume.host && point.exists()) {
            if let Ok(within) = point.strip_prefix(&volume.host) {
                parts.push((volume.node.join(within), part(point.clone())));
            }
        }
    }
    parts.sort_by(|(one, _), (other, _)| one.cmp(other));

    // A disk given to the images, say, or to this node. Other mounts belong to pods of `berth run`.
    let is_given = |point: &&PathBuf| {
        let holds_node = spec.node_folder.starts_with(point);
        point
            .parent()
            .is_some_and(|it| it == spec.state || holds_node && it.starts_with(&spec.state))
    };
    let disks = points.iter().filter(is_given);
    let state = std::iter::once(&spec.state).chain(disks);
    parts.extend(state.map(|point| (point.clone(), Part::Bind(point.clone()))));
    // It holds the containers' upper layers.
    if is_on_overlay(&spec.node_folder) {
        let storage = spec.storage.join("runtime");
        fs::create_dir_all(&storage)?;
        parts.push((spec.node_folder.join("runtime"), Part::Bind(storage)));
    }
    Ok(parts)
}

/// A mount that is not yet in any tree.
struct Detached {
    mount: OwnedFd,
    read_only: bool,
}

impl Part {
    fn source(&self) -> Option<&Path> {
        match self {
            Self::Bind(source) | Self::ReadOnly(source) => Some(source),
            _ => None,
        }
    }

    fn open(&self, point: &Path) -> io::Result<Detached> {
        let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let (mount, read_only) = match self {
            Self::Overlay(storage) => match overlay(point, storage) {
                Ok(mount) => (mount, false),
                // FAT and some network filesystems cannot be a lower layer.
                Err(_) => (open_tree(CWD, point, clone)?, true),
            },
            Self::Tree => (open_tree(CWD, point, clone | OpenTreeFlags::AT_RECURSIVE)?, false),
            Self::Bind(source) => (open_tree(CWD, source, clone)?, false),
            Self::ReadOnly(source) => (open_tree(CWD, source, clone)?, true),
            Self::Memory(mode) => (new_filesystem("tmpfs", &[("mode", mode)])?, false),
            Self::Sysfs => {
                let flags = rustix::fs::statvfs(point)?.f_flag;
                (new_filesystem("sysfs", &[])?, flags.contains(StatVfsMountFlags::RDONLY))
            }
        };
        Ok(Detached { mount, read_only })
    }
}

impl Detached {
    fn attach(self, point: &Path) -> io::Result<()> {
        if FileType::from_raw_mode(rustix::fs::fstat(&self.mount)?.st_mode).is_dir() {
            fs::create_dir_all(point)?;
        } else if !point.exists() {
            replace(point, b"")?;
        }
        attach(&self.mount, point)?;
        if self.read_only {
            mount_remount(point, MountFlags::BIND | MountFlags::RDONLY, "")?;
        }
        Ok(())
    }
}

fn new_filesystem(kind: &str, options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(option, value) in options {
        fsconfig_set_string(&context, option, value)?;
    }
    fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NODEV;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

fn attach(mount: &OwnedFd, point: &Path) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(move_mount(mount, "", CWD, point, flags)?)
}

/// Makes `root` the root, by way of the folder `staging`, and lets go of the real host's mounts.
fn pivot(root: &OwnedFd, staging: &Path) -> io::Result<()> {
    attach(root, staging)?;
    rustix::process::fchdir(root)?;
    // With both arguments the same, the old root ends up on top of the new one.
    rustix::process::pivot_root(".", ".")?;
    unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

fn propagate(kind: MountPropagationFlags) -> io::Result<()> {
    Ok(mount_change("/", kind | MountPropagationFlags::REC)?)
}

/// The files that say who the node is and how it resolves names.
fn files(HostSpec { name, address, .. }: &HostSpec) -> Vec<(&'static Path, Vec<u8>)> {
    let mut hosts = fs::read("/etc/hosts").unwrap_or_else(|_| b"127.0.0.1\tlocalhost".into());
    hosts.extend(format!("\n{address}\t{name}\n").bytes());
    let own = [("/etc/hosts", hosts), ("/etc/hostname", format!("{name}\n").into_bytes())];
    let copied = RESOLVER_FILES.into_iter().filter_map(|path| Some((path, fs::read(path).ok()?)));
    own.into_iter().chain(copied).map(|(path, contents)| (Path::new(path), contents)).collect()
}

fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    berth_state::write_atomic(path, contents, 0o644, berth_state::Durability::Volatile)
}
