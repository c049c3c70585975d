//! The upstream programs: from a folder that the user names, or from a cache of pinned packages.

mod cache;
mod download;
mod package;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use serde::{Deserialize, Serialize};

use crate::Progress;
pub use cache::Cache;

pub(crate) const ETCD: &str = "etcd";
pub(crate) const API_SERVER: &str = "kube-apiserver";
pub(crate) const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub(crate) const SCHEDULER: &str = "kube-scheduler";
pub(crate) const CONTROL_PLANE: [&str; 4] = [ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER];
const KUBECTL: &str = "kubectl";

/// Where to get the programs.
#[derive(Debug)]
pub enum Source {
    /// A folder of programs, or a prefix that has them in `bin`.
    Folder(PathBuf),
    Cache(Cache),
}

impl Source {
    pub(crate) async fn obtain(&self, progress: &dyn Fn(Progress)) -> Result<Programs, Fault> {
        match self {
            Self::Folder(folder) => Programs::find(folder),
            Self::Cache(cache) => cache.fetch(progress).await,
        }
    }
}

/// A folder that holds a whole control plane.
#[derive(Debug, Serialize, Deserialize)]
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

    pub(crate) fn kubectl(&self) -> Option<PathBuf> {
        Some(self.folder.join(KUBECTL)).filter(|path| is_program(path))
    }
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
