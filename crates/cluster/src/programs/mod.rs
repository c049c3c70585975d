//! The upstream programs: from a folder that the user names, a cache of pinned packages,
//! Kubernetes' own images, or an archive.

mod archive;
mod cache;
mod download;
mod images;
mod package;
mod versions;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use serde::{Deserialize, Serialize};

use crate::Progress;
use crate::files::{self, OrCannot, PUBLIC};
pub use archive::Archive;
pub use cache::Cache;
pub use images::{Images, Release};
pub use versions::Versions;

pub(crate) const ETCD: &str = "etcd";
pub(crate) const API_SERVER: &str = "kube-apiserver";
pub(crate) const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub(crate) const SCHEDULER: &str = "kube-scheduler";
pub(crate) const CONTROL_PLANE: [&str; 4] = [ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER];
const KUBECTL: &str = "kubectl";
const ETCDCTL: &str = "etcdctl";
const ETCDUTL: &str = "etcdutl";
/// Those that a control plane can run without.
const TOOLS: [&str; 3] = [KUBECTL, ETCDCTL, ETCDUTL];

/// Where to get the programs.
pub enum Source {
    /// A folder of programs, or a prefix that has them in `bin`.
    Folder(PathBuf),
    Cache(Cache),
    Images(Box<Images>),
    Archive(Archive),
}

impl Source {
    pub async fn obtain(&self, progress: &dyn Fn(Progress)) -> Result<Programs, Fault> {
        match self {
            Self::Folder(folder) => Programs::find(folder),
            Self::Cache(cache) => cache.fetch(progress).await,
            Self::Images(images) => images.fetch(progress).await,
            Self::Archive(archive) => archive.unpack(progress),
        }
    }
}

/// A folder that holds a whole control plane.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Programs {
    folder: PathBuf,
}

impl Programs {
    fn find(given: &Path) -> Result<Self, Fault> {
        let given = std::path::absolute(given).unwrap_or_else(|_| given.into());
        let bin = given.join("bin");
        let folder = if bin.is_dir() && !is_program(&given.join(API_SERVER)) { bin } else { given };
        let programs = Self { folder };
        programs.check().map_err(|fault| {
            fault.fix("add them, or unset BERTH_CONTROL_PLANE_DIR to have berth download them")
        })?;
        Ok(programs)
    }

    pub(crate) fn at(folder: &Path) -> Self {
        Self { folder: folder.into() }
    }

    pub(crate) fn check(&self) -> Result<(), Fault> {
        let Self { folder } = self;
        let missing: Vec<_> =
            CONTROL_PLANE.into_iter().filter(|name| !is_program(&folder.join(name))).collect();
        if missing.is_empty() {
            return Ok(());
        }
        Err(Fault::new(Code::ControlPlaneMissing, "the control plane's folder lacks programs")
            .evidence(format!("{} has no executable {}", folder.display(), missing.join(", ")))
            .fix("put them back; `berth cluster download` refills a cache"))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn kubectl(&self) -> Option<PathBuf> {
        self.tool(KUBECTL)
    }

    /// What restores a snapshot, and whether it is etcdutl, which etcd has had since 3.5.
    pub(crate) fn restorer(&self) -> Option<(PathBuf, bool)> {
        (self.tool(ETCDUTL).map(|tool| (tool, true))).or_else(|| Some((self.tool(ETCDCTL)?, false)))
    }

    fn tool(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder.join(name)).filter(|path| is_program(path))
    }
}

/// Has `fill` write into a folder aside, and then moves that to `folder`.
fn install(
    folder: &Path,
    fill: impl FnOnce(&Path) -> Result<(), Fault>,
) -> Result<Programs, Fault> {
    let name = folder.file_name().unwrap_or_default().display();
    let staging = &folder.with_file_name(format!(".{name}.partial"));
    files::remove(staging)?;
    files::make_folder(staging, PUBLIC)?;
    fill(staging)
        // After a power cut, an empty file would pass for a program.
        .and_then(|()| files::sync(staging))
        .and_then(|()| files::remove(folder))
        .and_then(|()| std::fs::rename(staging, folder).or_cannot("create", folder))
        .inspect_err(|_| drop(files::remove(staging)))?;
    Ok(Programs { folder: folder.into() })
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};

    use super::*;

    #[test]
    fn finds_programs_in_a_folder_or_a_prefix() {
        let prefix = tempfile::tempdir().unwrap();
        let bin = prefix.path().join("bin");
        fs::create_dir(&bin).unwrap();
        for name in [ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER] {
            fs::write(bin.join(name), "").unwrap();
            fs::set_permissions(bin.join(name), Permissions::from_mode(0o755)).unwrap();
        }
        assert_eq!(Programs::find(&bin).unwrap().folder(), bin);
        assert_eq!(Programs::find(prefix.path()).unwrap().folder(), bin);
        assert_eq!(Programs::find(&bin).unwrap().kubectl(), None);

        fs::remove_file(bin.join(ETCD)).unwrap();
        fs::set_permissions(bin.join(SCHEDULER), Permissions::from_mode(0o644)).unwrap();
        let fault = Programs::find(prefix.path()).unwrap_err();
        assert!(fault.evidence[0].ends_with("has no executable etcd, kube-scheduler"), "{fault}");
    }
}
