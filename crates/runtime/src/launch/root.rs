//! The container's root: an overlay of its image, and every path beneath it.

use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use oci_spec::runtime::{Linux, LinuxDevice, LinuxDeviceType, Spec};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{self, MountAttrFlags, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::users::Users;
use super::{Step, blank, mounts};
use crate::bundle::Folder;
use crate::sys;

pub const PROC_MAGIC: u32 = 0x9fa0;

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Name, major and minor of the devices that the OCI specification gives every container.
const DEVICES: [(&str, u32, u32); 6] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
];

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

pub fn is_on(fd: BorrowedFd<'_>, magic: u32) -> bool {
    fs::fstatfs(fd).is_ok_and(|found| u32::try_from(found.f_type) == Ok(magic))
}

pub fn is_folder(fd: BorrowedFd<'_>) -> io::Result<bool> {
    Ok(FileType::from_raw_mode(fs::fstat(fd)?.st_mode) == FileType::Directory)
}

pub struct Root(OwnedFd);

impl Root {
    /// Mounts the overlay in a copy of the caller's mount namespace, at the folder's `ROOT`.
    pub fn mount(folder: &Folder, layers: &[PathBuf]) -> Result<Self, Fault> {
        Self::mount_from(None, folder, layers, None)
    }

    /// Mounts the overlay in a new mount namespace, so that it ends with the container. That is a
    /// copy of `blank`, or else of the caller's.
    pub fn mount_from(
        blank: Option<BorrowedFd<'_>>,
        folder: &Folder,
        layers: &[PathBuf],
        users: Option<&Users>,
    ) -> Result<Self, Fault> {
        let take = |path: &Path| mounts::alone(path).step(&format!("open {}", path.display()));
        let lower = layers.iter().rev().map(|layer| take(layer)).collect::<Result<Vec<_>, _>>()?;
        let disk = take(folder.disk())?;
        let open = |from: BorrowedFd<'_>, path: &Path| {
            fs::openat(from, path, HANDLE, Mode::empty()).step(&format!("open {}", path.display()))
        };
        let upper = open(disk.as_fd(), Folder::UPPER.as_ref())?;
        let work = open(disk.as_fd(), Folder::WORK.as_ref())?;
        let descriptors = open(CWD, "/proc/self/fd".as_ref())?;
        if let Some(users) = users {
            for layer in &lower {
                users.map(layer.as_fd()).step("map the ids of the image")?;
            }
            // It is the container's root folder.
            let (owner, group) = (Uid::from_raw(users.ids.first), Gid::from_raw(users.ids.first));
            fs::chownat(&upper, "", Some(owner), Some(group), AtFlags::EMPTY_PATH)
                .step("give the container's root to the pod's")?;
        }

        let target = leave_host(blank, folder).step("create a mount namespace")?;
        rustix::process::umask(Mode::empty());
        // Before Linux 6.15 an overlay takes no detached layer, so they are piled up beneath it.
        for part in lower.iter().chain([&disk]) {
            mounts::place(part, &open(CWD, &target)?).step("attach the image")?;
        }
        // Named by descriptor number, since the options must fit a page and cannot hold a comma.
        let number = |fd: &OwnedFd| fd.as_raw_fd().to_string();
        let lower_numbers = lower.iter().map(number).collect::<Vec<_>>().join(":");
        // Without `volatile`, unmounting would sync the whole filesystem beneath it.
        let options = format!(
            "lowerdir={lower_numbers},upperdir={},workdir={},index=off,volatile",
            number(&upper),
            number(&work)
        );
        let options = CString::new(options).step("write the overlay's options")?;

        rustix::process::fchdir(descriptors).step("enter /proc/self/fd")?;
        mount::mount("overlay", &target, "overlay", MountFlags::empty(), &*options)
            .map_err(|error| no_overlay(folder.disk(), disk.as_fd(), error))?;
        let root = open(CWD, &target)?;
        // An overlay that cannot use its work folder falls back to being read-only.
        if fs::fstatvfs(&root).is_ok_and(|it| it.f_flag.contains(fs::StatVfsMountFlags::RDONLY)) {
            let summary = format!("cannot write in {}", folder.disk().display());
            return Err(Fault::new(Code::StateUnusable, summary)
                .evidence("the container's root was mounted read-only"));
        }
        Ok(Self(root))
    }

    /// Whether `fd` is the root folder itself.
    pub fn is(&self, fd: BorrowedFd<'_>) -> io::Result<bool> {
        let (root, other) = (fs::fstat(&self.0)?, fs::fstat(fd)?);
        Ok((root.st_dev, root.st_ino) == (other.st_dev, other.st_ino))
    }

    /// Opens `path` as if the root were `/`, whatever symlinks it passes through.
    pub fn open(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        self.resolve(path, ResolveFlags::NO_MAGICLINKS)
    }

    pub fn resolve(&self, path: &Path, restriction: ResolveFlags) -> rustix::io::Result<OwnedFd> {
        loop {
            match fs::openat2(
                &self.0,
                path,
                HANDLE,
                Mode::empty(),
                ResolveFlags::IN_ROOT | restriction,
            ) {
                // A rename or mount anywhere on the host interrupts a walk through "..".
                Err(Errno::AGAIN) => {}
                other => return other,
            }
        }
    }

    /// Opens `path`, first creating it and its parents if they are missing.
    pub fn open_or_create(&self, path: &Path, folder: bool) -> io::Result<OwnedFd> {
        let mut path = Path::new("/").join(path);
        // One turn for each dangling symlink, as /etc/resolv.conf often is.
        for _ in 0..40 {
            let (Some(parent), Some(name), Err(Errno::NOENT)) =
                (path.parent(), path.file_name(), self.open(&path))
            else {
                break;
            };
            let within = self.open_or_create(parent, true)?;
            if let Ok(target) = fs::readlinkat(&within, name, Vec::new()) {
                path = parent.join(OsString::from_vec(target.into_bytes()));
                continue;
            }
            let made = match folder {
                true => fs::mkdirat(&within, name, Mode::from_raw_mode(0o755)),
                false => {
                    fs::mknodat(&within, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
                }
            };
            if made != Err(Errno::EXIST) {
                made?;
            }
        }
        Ok(self.open(&path)?)
    }

    /// Adds what comes after the mounts: devices, and the paths that are hidden or locked.
    pub fn furnish(&self, spec: &Spec, linux: &Linux, working_folder: &Path) -> Result<(), Fault> {
        if !mounts::binds(spec, "/dev") {
            self.make_devices(linux.devices().as_deref().unwrap_or_default())
                .step("create devices")?;
        }
        self.open_or_create(working_folder, true)
            .step(&format!("create the working directory {}", working_folder.display()))?;
        for path in linux.readonly_paths().iter().flatten() {
            self.cover(path, mounts::read_only_copy).step(&format!("make {path} read-only"))?;
        }
        for path in linux.masked_paths().iter().flatten() {
            self.cover(path, mounts::mask).step(&format!("mask {path}"))?;
        }
        Ok(())
    }

    fn make_devices(&self, extra: &[LinuxDevice]) -> io::Result<()> {
        let dev = self.open(Path::new("/dev"))?;
        // A volume may already stand at any of these names.
        let tolerate = |made| if made == Err(Errno::EXIST) { Ok(()) } else { made };
        for (name, major, minor) in DEVICES {
            let mode = Mode::from_raw_mode(0o666);
            tolerate(fs::mknodat(
                &dev,
                name,
                FileType::CharacterDevice,
                mode,
                fs::makedev(major, minor),
            ))?;
        }
        for (name, target) in DEVICE_LINKS {
            tolerate(fs::symlinkat(target, &dev, name))?;
        }
        if self.open(Path::new("/proc/kcore")).is_ok() {
            tolerate(fs::symlinkat("/proc/kcore", &dev, "core"))?;
        }
        for device in extra {
            let (Some(parent), Some(name)) = (device.path().parent(), device.path().file_name())
            else {
                continue;
            };
            let within = self.open_or_create(parent, true)?;
            let kind = if device.typ() == LinuxDeviceType::B {
                FileType::BlockDevice
            } else {
                FileType::CharacterDevice
            };
            let [major, minor] =
                [device.major(), device.minor()].map(|part| u32::try_from(part).unwrap_or(0));
            let mode = Mode::from_raw_mode(device.file_mode().unwrap_or(0o600));
            let (owner, group) = (device.uid().map(Uid::from_raw), device.gid().map(Gid::from_raw));
            tolerate(fs::mknodat(&within, name, kind, mode, fs::makedev(major, minor)).and_then(
                |()| fs::chownat(&within, name, owner, group, AtFlags::SYMLINK_NOFOLLOW),
            ))?;
        }
        Ok(())
    }

    /// Mounts `make(target)` over `path`, if there is such a path.
    fn cover(&self, path: &str, make: fn(BorrowedFd<'_>) -> io::Result<OwnedFd>) -> io::Result<()> {
        match self.open(Path::new(path)) {
            Err(Errno::NOENT) => Ok(()),
            target => {
                let target = target?;
                mounts::place(&make(target.as_fd())?, &target)
            }
        }
    }

    /// Makes this the process's root, and lets go of the host's.
    pub fn enter(self, spec: &Spec) -> Result<(), Fault> {
        // The old root ends up stacked on the new one, which saves making a folder for it.
        rustix::process::fchdir(&self.0)
            .and_then(|()| rustix::process::pivot_root(".", "."))
            .and_then(|()| mount::unmount(".", UnmountFlags::DETACH))
            .and_then(|()| rustix::process::chdir("/"))
            .step("pivot to the container's root")?;
        if spec.root().as_ref().and_then(|root| root.readonly()) == Some(true) {
            sys::mount_setattr(
                self.0.as_fd(),
                MountAttrFlags::MOUNT_ATTR_RDONLY,
                MountPropagationFlags::empty(),
                false,
            )
            .step("make the root read-only")?;
        }
        Ok(())
    }
}

/// Returns where the root is to be mounted.
fn leave_host(blank: Option<BorrowedFd<'_>>, folder: &Folder) -> io::Result<PathBuf> {
    if let Some(blank) = blank {
        rustix::thread::move_into_link_name_space(blank, Some(LinkNameSpaceType::Mount))?;
    }
    sys::unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    Ok(blank.map_or_else(|| folder.path().join(Folder::ROOT), |_| blank::STAGE.into()))
}

pub fn overlay_is_missing() -> Fault {
    Fault::new(Code::KernelFeatureMissing, "the kernel has no overlay filesystem")
        .evidence("mounting one fails with ENODEV")
        .fix("run `modprobe overlay`, or boot a kernel that is built with CONFIG_OVERLAY_FS")
}

/// `folder` is the container's, and `opened` leads to it.
fn no_overlay(folder: &Path, opened: BorrowedFd<'_>, error: Errno) -> Fault {
    match error {
        Errno::NODEV => return overlay_is_missing(),
        Errno::NOSPC | Errno::DQUOT => return super::failed("cannot mount the root", &error),
        _ => {}
    }
    let folder = folder.parent().unwrap_or(folder);
    let magic = fs::fstatfs(opened).map_or(0, |found| found.f_type);
    let filesystem = match magic {
        0x794c_7630 => "overlay".into(),
        0x6969 => "NFS".into(),
        0x6573_5546 => "FUSE".into(),
        0x2fc1_2fc1 => "ZFS".into(),
        0x4d44 | 0x2011_bab0 => "FAT".into(),
        0xf15f => "eCryptfs".into(),
        other => format!("a filesystem of type {other:#x}"),
    };
    Fault::new(
        Code::OverlayUnsupportedOnDataDir,
        "the state folder cannot back the overlay that is a container's root",
    )
    .evidence(format!("mounting one fails with: {error}"))
    .evidence(format!("{} is on {filesystem}", folder.display()))
    .fix("mount ext4, XFS or Btrfs there, or set BERTH_STATE_DIR to a folder on one of them")
}
