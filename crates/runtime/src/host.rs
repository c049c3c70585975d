//! Can this host run containers? Each answer comes from trying, as root, and leaves nothing behind.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use berth_fault::{Code, Fault};
use rustix::mount::{FsOpenFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use crate::bundle::Folder;
use crate::launch::root::{Root, overlay_is_missing};
use crate::{Cgroup, ContainerId, sys};

/// The newest system calls that berth relies on, and the release of Linux that brought each.
const SYSTEM_CALLS: [(libc::c_long, &str, &str); 6] = [
    (libc::SYS_mount_setattr, "mount_setattr", "5.12"),
    (libc::SYS_close_range, "close_range", "5.9"),
    (libc::SYS_openat2, "openat2", "5.6"),
    (libc::SYS_clone3, "clone3", "5.3"),
    (libc::SYS_pidfd_open, "pidfd_open", "5.3"),
    (libc::SYS_open_tree, "open_tree", "5.2"),
];

/// Each kind by its name in `/proc`, with the kernel's build option for it.
const NAMESPACES: [(UnshareFlags, &str, &str); 6] = [
    (UnshareFlags::NEWNS, "mnt", "CONFIG_NAMESPACES"),
    (UnshareFlags::NEWNET, "net", "CONFIG_NET_NS"),
    (UnshareFlags::NEWUTS, "uts", "CONFIG_UTS_NS"),
    (UnshareFlags::NEWIPC, "ipc", "CONFIG_IPC_NS"),
    (UnshareFlags::NEWCGROUP, "cgroup", "CONFIG_CGROUPS"),
    (UnshareFlags::NEWPID, "pid", "CONFIG_PID_NS"),
];

/// What the kernel lacks of all that a container needs, causes first.
pub fn kernel() -> Vec<Fault> {
    let calls = SYSTEM_CALLS.iter().filter(|(number, ..)| !sys::is_implemented(*number));
    let mut faults: Vec<_> = calls.map(|(_, name, since)| no_system_call(name, since)).collect();
    faults.extend(apart(namespaces).and_then(|found| found.err()));
    let overlay = rustix::mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC);
    if overlay.err() == Some(rustix::io::Errno::NODEV) {
        faults.push(overlay_is_missing());
    }
    faults.extend(Cgroup::check_host().err());
    faults
}

fn no_system_call(name: &str, since: &str) -> Fault {
    let uname = rustix::system::uname();
    Fault::new(Code::KernelFeatureMissing, format!("the kernel lacks the system call {name}"))
        .evidence("calling it fails with ENOSYS")
        .evidence(format!("it came with Linux {since}, and this is {}", uname.release().to_string_lossy()))
        .fix("boot Linux 5.12 or later; on such a kernel, lift the seccomp filter that berth runs under")
}

fn namespaces() -> Result<(), Fault> {
    for (flag, name, option) in NAMESPACES {
        let Err(error) = sys::unshare(flag) else { continue };
        let (code, fix) = match error.raw_os_error() {
            Some(libc::EPERM) => (
                Code::NotRoot,
                "run berth as root, with CAP_SYS_ADMIN; in a container, run it privileged".into(),
            ),
            Some(libc::ENOSPC) => {
                (Code::KernelFeatureMissing, format!("raise the sysctl user.max_{name}_namespaces"))
            }
            Some(libc::EINVAL) => {
                (Code::KernelFeatureMissing, format!("boot a kernel that is built with {option}"))
            }
            // A passing shortage says nothing of the kernel.
            _ => continue,
        };
        let summary = format!("the kernel gives berth no {name} namespace");
        return Err(Fault::new(code, summary).caused_by(&error).fix(fix));
    }
    Ok(())
}

/// Mounts a container's root from `folder` as the launcher does, and writes to it. A full disk is
/// no fault here: it passes, and the node has another condition for it.
pub fn overlay(folder: &Path) -> Result<(), Fault> {
    // Named as a container, so that a node sweeps it up after a crash.
    let trial = Folder::at(folder.join(ContainerId::random().as_str()));
    let (lower, root) = (trial.path().join("lower"), trial.path().join(Folder::ROOT));
    let unwritable = |error: io::Error| match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Ok(()),
        _ => Err(Fault::new(Code::StateUnusable, format!("cannot write in {}", folder.display()))
            .caused_by(&error)
            .fix("mount its filesystem read-write; `dmesg` shows whether the disk has failed")),
    };
    let made = trial.create_root().and_then(|()| fs::create_dir(&lower));
    let mount = || {
        Root::mount(&trial, std::slice::from_ref(&lower))?;
        let written = File::create(root.join("file")).map(drop);
        _ = rustix::mount::unmount(&root, UnmountFlags::DETACH);
        written.or_else(unwritable)
    };
    let outcome = made.map_or_else(unwritable, |()| apart(mount).unwrap_or(Ok(())));
    let outcome = outcome.or_else(|fault| if is_full(folder) { Ok(()) } else { Err(fault) });
    _ = berth_state::remove_tree(trial.path());
    outcome
}

fn is_full(folder: &Path) -> bool {
    let is_spent = |all: u64, free: u64| all > 0 && free < 16;
    rustix::fs::statvfs(folder).is_ok_and(|disk| {
        is_spent(disk.f_blocks, disk.f_bavail) || is_spent(disk.f_files, disk.f_favail)
    })
}

/// Runs `work` on a thread that takes its namespaces away with it. `None` if there is no thread.
pub(crate) fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, work).ok()?.join().ok()
    })
}

#[cfg(test)]
mod tests {
    use berth_rig::{scratch, sealed, sh};

    use super::*;

    #[test]
    fn names_what_the_host_lacks_and_leaves_nothing() {
        sealed(|| {
            let folder = scratch();
            assert_eq!((kernel(), overlay(&folder)), (Vec::new(), Ok(())));
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

            let within = |script: &str| sh(&format!("cd {}; {script}", folder.display()));
            within(
                "mkdir lower upper work stacked locked full; mount -t tmpfs -o ro tmpfs locked
                mount -t tmpfs -o nr_inodes=3 tmpfs full
                mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay stacked",
            );
            let fault = overlay(&folder.join("stacked")).unwrap_err();
            assert_eq!(fault.code, Code::OverlayUnsupportedOnDataDir, "{fault}");
            assert!(fault.to_string().contains("stacked is on overlay"), "{fault}");
            assert_eq!(overlay(&folder.join("locked")).unwrap_err().code, Code::StateUnusable);
            assert_eq!(overlay(&folder.join("full")), Ok(()));
            within("umount stacked locked full");

            sh("mount -t tmpfs tmpfs /sys/fs/cgroup");
            let faults = kernel();
            sh("umount /sys/fs/cgroup");
            assert!(matches!(&faults[..], [it] if it.code == Code::CgroupUnusable), "{faults:?}");
        });
    }
}
