//! What is mounted in a container: the kernel's filesystems, the pod's files and its volumes.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use k8s_openapi::api::core::v1::VolumeMount;
use oci_spec::runtime::Mount;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, OpenTreeFlags};

use super::environment::Environment;
use super::privileges::is_privileged;
use crate::pod::{Member, PodContext};
use crate::volume::Volumes;

fn mount(kind: &str, source: &Path, destination: &str, options: &str) -> Mount {
    let mut mount = Mount::default();
    mount.set_typ(Some(kind.into())).set_source(Some(source.into()));
    mount.set_destination(Path::new("/").join(destination));
    mount.set_options(Some(options.split(',').map(String::from).collect()));
    mount
}

/// The mounts, parents before children, and the subPaths that must be pinned before they are made.
pub fn resolve(
    pod: &PodContext,
    member: &Member,
    volumes: &Volumes,
    environment: &Environment,
) -> Result<(Vec<Mount>, Vec<SubPath>), Fault> {
    let (mut own, mut sub_paths) = (Vec::new(), Vec::new());
    for (index, wanted) in member.spec.volume_mounts.iter().flatten().enumerate() {
        let volume = volumes.get(&wanted.name).ok_or_else(|| {
            Fault::new(Code::VolumeSetupFailed, format!("the pod has no volume {:?}", wanted.name))
        })?;
        let source = match relative_path(wanted, environment)? {
            Some(beneath) => {
                let pin = pod.folder.sub_path(member.name(), index);
                sub_paths.push(SubPath { volume: volume.path.clone(), beneath, pin: pin.clone() });
                pin
            }
            None => volume.path.clone(),
        };
        let access = match (
            wanted.read_only == Some(true) || volume.read_only,
            wanted.recursive_read_only.as_deref(),
        ) {
            (true, Some("Enabled" | "IfPossible")) => "rro",
            (true, _) => "ro",
            (false, _) => "rw",
        };
        let propagation = match wanted.mount_propagation.as_deref() {
            Some("HostToContainer") => "rslave",
            Some("Bidirectional") => "rshared",
            _ => "rprivate",
        };
        own.push(mount(
            "bind",
            &source,
            &wanted.mount_path,
            &format!("rbind,{propagation},{access}"),
        ));
    }
    if let Some(path) =
        member.spec.termination_message_path.as_deref().filter(|path| !path.is_empty())
    {
        own.push(mount(
            "bind",
            &pod.folder.termination_message(member.name()),
            path,
            "rbind,rprivate,rw",
        ));
    }

    let mut mounts = standard(pod, member);
    let is_own = |path: &Path| own.iter().any(|mount| mount.destination() == path);
    // A volume at /dev brings its own /dev/pts, and one at /sys/fs its own cgroups. Were it
    // Bidirectional, as Calico's is, what we mounted on top would cover the host's too.
    let is_replaced = |path: &Path| {
        let is_kernels = |above: &&Path| above.starts_with("/dev") || above.starts_with("/sys");
        is_own(path) || path.ancestors().filter(is_kernels).any(is_own)
    };
    mounts.retain(|mount| !is_replaced(mount.destination()));
    mounts.extend(own);
    mounts.sort_by_key(|mount| mount.destination().components().count());
    Ok((mounts, sub_paths))
}

fn standard(pod: &PodContext, member: &Member) -> Vec<Mount> {
    let kernel =
        |kind: &str, destination, options: &str| mount(kind, Path::new(kind), destination, options);
    let sys = if is_privileged(&member.spec) { "rw" } else { "ro" };
    let read_only = member
        .spec
        .security_context
        .as_ref()
        .and_then(|security| security.read_only_root_filesystem);
    let etc = if read_only == Some(true) { "rbind,rprivate,ro" } else { "rbind,rprivate,rw" };
    let shared_memory = match pod.desired.spec().host_ipc {
        Some(true) => "/dev/shm".into(),
        _ => pod.folder.shared_memory(),
    };
    vec![
        kernel("proc", "/proc", "nosuid,noexec,nodev"),
        kernel("tmpfs", "/dev", "nosuid,strictatime,mode=755,size=65536k"),
        kernel("devpts", "/dev/pts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        kernel("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
        kernel("sysfs", "/sys", &format!("nosuid,noexec,nodev,{sys}")),
        kernel("cgroup", "/sys/fs/cgroup", &format!("nosuid,noexec,nodev,relatime,{sys}")),
        mount("bind", &shared_memory, "/dev/shm", "rbind,rprivate,rw"),
        mount("bind", &pod.folder.etc("hosts"), "/etc/hosts", "rbind,rprivate,rw"),
        mount("bind", &pod.folder.etc("hostname"), "/etc/hostname", etc),
        mount("bind", &pod.folder.etc("resolv.conf"), "/etc/resolv.conf", etc),
    ]
}

fn relative_path(mount: &VolumeMount, environment: &Environment) -> Result<Option<PathBuf>, Fault> {
    let refuse = |path: &str, why: &str| {
        let summary = format!("the subPath {path:?} of the volume {:?} {why}", mount.name);
        Err(Fault::new(Code::VolumeSetupFailed, summary)
            .fix("correct the subPath, or the variables that it uses"))
    };
    let path = match mount.sub_path_expr.as_deref().filter(|expression| !expression.is_empty()) {
        Some(expression) => {
            let mut names =
                expression.split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
            if let Some(name) =
                names.find(|&name| environment.0.get(name).is_none_or(String::is_empty))
            {
                return refuse(expression, &format!("is missing value for {name}"));
            }
            environment.expand(expression)
        }
        None => mount.sub_path.clone().unwrap_or_default(),
    };
    if Path::new(&path).is_absolute() {
        return refuse(&path, "must not be an absolute path");
    }
    if Path::new(&path).components().any(|part| part == Component::ParentDir) {
        return refuse(&path, "must not contain '..'");
    }
    Ok((!path.is_empty()).then(|| path.into()))
}

/// A path beneath a volume. A container that shares the volume can swap any part of it for a
/// symlink, so it is opened by descriptor and mounted where no container can reach (CVE-2021-25741).
pub struct SubPath {
    volume: PathBuf,
    beneath: PathBuf,
    pin: PathBuf,
}

impl SubPath {
    /// Done afresh for each run, since an update may have replaced the file behind the last pin.
    pub fn pin(&self) -> Result<(), Fault> {
        self.try_pin()
            .or_fault(Code::VolumeSetupFailed, || {
                format!("cannot use the subPath {}", self.beneath.display())
            })
            .map_err(|fault| {
                fault
                    .fix("name a path that stays inside the volume, through no link that leaves it")
            })
    }

    fn try_pin(&self) -> io::Result<()> {
        let source = self.open().map_err(|error| match error {
            Errno::XDEV => io::Error::other("a symlink leads out of the volume"),
            error => error.into(),
        })?;
        berth_runtime::unmount(&self.pin)?;
        berth_state::remove_tree(&self.pin)?;
        fs::create_dir_all(self.pin.parent().unwrap_or(&self.pin))?;
        match FileType::from_raw_mode(rustix::fs::fstat(&source)?.st_mode) {
            FileType::Directory => fs::create_dir(&self.pin)?,
            _ => drop(File::create(&self.pin)?),
        }
        let clone = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH;
        let tree = rustix::mount::open_tree(&source, "", clone)?;
        Ok(rustix::mount::move_mount(
            tree,
            "",
            CWD,
            &self.pin,
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
        )?)
    }

    /// Missing folders are made with the volume's own mode, as the kubelet makes them.
    fn open(&self) -> rustix::io::Result<OwnedFd> {
        let handle = OFlags::PATH | OFlags::CLOEXEC;
        let volume = rustix::fs::open(&self.volume, handle, Mode::empty())?;
        let mode = Mode::from_raw_mode(rustix::fs::fstat(&volume)?.st_mode);
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
        let (mut path, mut here) = (PathBuf::new(), rustix::io::dup(&volume)?);
        for name in self.beneath.components() {
            path.push(name);
            here = match rustix::fs::openat2(&volume, &path, handle, Mode::empty(), within) {
                Err(Errno::NOENT) => {
                    rustix::fs::mkdirat(&here, name.as_os_str(), mode)?;
                    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    let made = rustix::fs::openat(&here, name.as_os_str(), flags, Mode::empty())?;
                    rustix::fs::fchmod(&made, mode)?;
                    made
                }
                opened => opened?,
            };
        }
        Ok(here)
    }
}
