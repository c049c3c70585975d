//! The pinned conda-forge packages, and how to take programs out of one.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use berth_fault::{Code, Fault};

use super::{API_SERVER, CONTROLLER_MANAGER, ETCD, ETCDCTL, KUBECTL, SCHEDULER};
use crate::files::PUBLIC;

/// The packages for one CPU. Their programs are static, so their dependencies are not needed.
#[derive(Debug)]
pub struct Release {
    /// The programs' folder in the cache. It must change whenever a package does.
    pub name: &'static str,
    /// The channel's folder for this CPU.
    pub platform: &'static str,
    pub packages: &'static [Package],
}

#[derive(Debug)]
pub struct Package {
    pub file: &'static str,
    pub size: u64,
    pub sha256: &'static str,
    pub programs: &'static [&'static str],
}

const X86_64: Release = Release {
    name: "kubernetes-1.34.3-linux-64",
    platform: "linux-64",
    packages: &[
        Package {
            file: "etcd-3.4.16-ha8f183a_0.tar.bz2",
            size: 23_939_076,
            sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
            programs: &[ETCD, ETCDCTL],
        },
        Package {
            file: "kubernetes-server-1.34.3-h6950dcc_0.conda",
            size: 62_080_794,
            sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
            programs: &[API_SERVER, CONTROLLER_MANAGER, SCHEDULER],
        },
        Package {
            file: "kubernetes-client-1.34.3-h6950dcc_0.conda",
            size: 26_335_888,
            sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
            programs: &[KUBECTL],
        },
    ],
};

impl Release {
    pub fn for_cpu(cpu: &str) -> Result<&'static Self, Fault> {
        match cpu {
            "x86_64" => Ok(&X86_64),
            _ => Err(Fault::new(
                Code::ControlPlaneMissing,
                format!("berth has no pinned control plane for {cpu}"),
            )
            .fix(
                "take it from Kubernetes' images with --kubernetes-version 1.34.3, or name a \
                 folder of programs with --control-plane-dir",
            )),
        }
    }
}

impl Package {
    /// Copies this package's programs from its verified `archive` into `folder`.
    pub fn unpack(&self, archive: &Path, folder: &Path) -> io::Result<()> {
        let archive = File::open(archive)?;
        // The newer format is a zip of two tars, one of files and one of metadata.
        let Some(stem) = self.file.strip_suffix(".conda") else {
            return self.copy_programs(bzip2::read::MultiBzDecoder::new(archive), folder);
        };
        let mut zip = zip::ZipArchive::new(archive)?;
        let files = zip.by_name(&format!("pkg-{stem}.tar.zst"))?;
        self.copy_programs(zstd::Decoder::new(files)?, folder)
    }

    fn copy_programs(&self, tar: impl Read, folder: &Path) -> io::Result<()> {
        let mut wanted = self.programs.to_vec();
        let mut tar = tar::Archive::new(tar);
        for entry in tar.entries()? {
            let mut entry = entry?;
            let path = entry.path()?;
            let is_it = |name: &&str| path == Path::new("bin").join(name);
            let Some(position) = wanted.iter().position(is_it) else { continue };
            let mut program = File::create(folder.join(wanted.swap_remove(position)))?;
            io::copy(&mut entry, &mut program)?;
            program.set_permissions(Permissions::from_mode(PUBLIC))?;
            program.sync_all()?;
            if wanted.is_empty() {
                return Ok(());
            }
        }
        Err(io::Error::other(format!("it has no {}", wanted.join(", "))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_cpu_is_told_to_bring_its_own_programs() {
        let fault = Release::for_cpu("riscv64").unwrap_err();
        assert_eq!(fault.summary, "berth has no pinned control plane for riscv64");
        assert!(fault.fix.unwrap().contains("--control-plane-dir"));
    }
}
