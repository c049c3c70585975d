//! What the host offers: QEMU, and perhaps KVM.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};

pub const KVM: &str = "/dev/kvm";

const PROGRAM: &str = "qemu-system-x86_64";

/// Where Red Hat's distributions keep it.
const HIDDEN_PROGRAM: &str = "/usr/libexec/qemu-kvm";

const INSTALL: &str = "install QEMU 6.0 or later on the node: the package is qemu-system-x86 on \
    Debian and Ubuntu, and qemu-kvm on Fedora and RHEL";

/// The host's QEMU.
#[derive(Clone, Debug)]
pub struct Qemu(PathBuf);

impl Qemu {
    /// `search` finds a program by its name.
    pub fn find(search: impl Fn(&str) -> Option<PathBuf>) -> Result<Self, Fault> {
        if !cfg!(target_arch = "x86_64") {
            return Err(Fault::new(Code::QemuUnusable, "berth runs VMs only on x86-64 nodes")
                .fix("give the pod the nodeSelector kubernetes.io/arch: amd64"));
        }
        let found = search(PROGRAM).unwrap_or_else(|| HIDDEN_PROGRAM.into());
        found.canonicalize().map(Self).map_err(|_| {
            Fault::new(Code::QemuMissing, "this node has no QEMU, which a VM needs")
                .evidence(format!("{PROGRAM} is not on berth's PATH"))
                .fix(INSTALL)
        })
    }

    pub fn program(&self) -> &Path {
        &self.0
    }

    /// All of the host's files that it needs: programs, libraries and firmware.
    pub fn installation(&self) -> Vec<PathBuf> {
        const SYSTEM: [&str; 7] =
            ["/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store", "/gnu/store"];
        let mut paths = Vec::from(SYSTEM.map(PathBuf::from));
        if !SYSTEM.iter().any(|system| self.0.starts_with(system)) {
            let prefix = self.0.ancestors().nth(2).unwrap_or(Path::new("/"));
            paths.extend(["lib", "lib64", "share"].map(|part| prefix.join(part)));
            paths.push(self.0.clone());
        }
        paths.retain(|path| path.exists());
        paths
    }

    /// Why it ended before it had built the machine, from what it `said`. Blocks on the disk.
    pub fn explain(&self, said: &str) -> Fault {
        if let Some(fault) = berth_fault::program::explain_helper(&self.0) {
            return Fault { code: Code::QemuUnusable, ..fault };
        }
        let has = |words: &[&str]| words.iter().any(|word| said.contains(word));
        let (code, summary, fix) = if has(&["could not load PC BIOS", "failed to find romfile"]) {
            (
                Code::QemuMissing,
                "QEMU's firmware is missing",
                "install SeaBIOS: the package seabios",
            )
        } else if has(&["cannot set up guest memory"]) {
            let fix = "give the pod less memory, or free some on the node";
            (Code::VmMemoryTooSmall, "the node cannot give the guest its memory", fix)
        } else if has(&["\"write\" lock", "Failed to lock byte"]) {
            let fix = "stop the other VM that has this volume";
            (Code::VmDiskUnusable, "one of the VM's disks is in use", fix)
        } else if has(&["-blockdev"]) {
            let fix = "replace the disk, or repair it with qemu-img check";
            (Code::VmDiskUnusable, "QEMU cannot open one of the VM's disks", fix)
        } else {
            (Code::QemuUnusable, "QEMU cannot run on this node", INSTALL)
        };
        Fault::new(code, summary).evidence(format!("{}: {said}", self.0.display())).fix(fix)
    }
}

/// Why KVM cannot be had, as far as can be told without trying it.
pub fn check_kvm() -> Result<(), String> {
    // The device can be there without the CPU's help, and then it runs no ordinary guest.
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    if !cpus.split_whitespace().any(|flag| matches!(flag, "vmx" | "svm")) {
        return Err("the node's CPU shows neither vmx nor svm".into());
    }
    let opened = File::options().read(true).write(true).open(KVM);
    opened.map(drop).map_err(|error| format!("cannot open {KVM}: {error}"))
}
