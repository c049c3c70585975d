//! What every command starts from: the state folder, and the user behind `sudo`.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_image::{Keychain, PullOptions, Registries, Store};
use rustix::fs::Mode;

pub struct Context {
    state_dir: PathBuf,
}

impl Context {
    pub fn new(state_dir: &Path) -> Result<Self, Fault> {
        let absolute = std::path::absolute(state_dir)
            .or_fault(Code::StateUnusable, || "cannot find the state folder")?;
        Ok(Self { state_dir: resolve(&absolute) })
    }

    /// Also creates the state folder, which others may enter to reach their kubeconfig.
    pub fn require_root(&self) -> Result<(), Fault> {
        if !rustix::process::geteuid().is_root() {
            return Err(Fault::new(Code::NotRoot, "this command needs root: run it with sudo"));
        }
        // Pods and other users read some of what berth writes, whatever the caller's umask is.
        rustix::process::umask(Mode::from_raw_mode(0o022));
        (DirBuilder::new().recursive(true).mode(0o755).create(&self.state_dir)).map_err(|error| {
            Fault::new(Code::StateUnusable, format!("cannot create {}", self.state_dir.display()))
                .caused_by(&error)
                .fix("set BERTH_STATE_DIR to a folder on a writable disk")
        })
    }

    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    pub fn images(&self) -> Result<Store, Fault> {
        berth_cluster::back_images(&self.state_dir);
        Store::open(&self.state_dir.join("images"))
    }

    /// For the operator's own pulls.
    pub fn pull_options(&self) -> Result<PullOptions, Fault> {
        Ok(PullOptions {
            keychain: Keychain::from_file(&self.docker_config())?,
            registries: Registries::load(&self.registries_file())?,
            ..PullOptions::default()
        })
    }

    pub fn registries_file(&self) -> PathBuf {
        self.state_dir.join("registries.yaml")
    }

    /// The user and group that ran `sudo`.
    pub fn invoker(&self) -> Option<(u32, u32)> {
        let id = |name| std::env::var(name).ok()?.parse().ok();
        id("SUDO_UID").zip(id("SUDO_GID")).filter(|_| rustix::process::geteuid().is_root())
    }

    /// Under `sudo` it is the invoking user's.
    pub fn home(&self) -> PathBuf {
        let home = self.invoker().and_then(|(user, _)| home_of(user)).or_else(std::env::home_dir);
        let home = home.unwrap_or_else(|| "/root".into());
        std::path::absolute(&home).unwrap_or(home)
    }

    /// Under `sudo` it is the invoking user's, since that is who ran `docker login`.
    pub fn docker_config(&self) -> PathBuf {
        let folder = std::env::var_os("DOCKER_CONFIG")
            .filter(|folder| !folder.is_empty())
            .map(PathBuf::from);
        let folder = folder.unwrap_or_else(|| self.home().join(".docker"));
        std::path::absolute(&folder).unwrap_or(folder).join("config.json")
    }
}

/// One spelling for one folder, even before it exists: its path names what berth adds to the host.
fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolve(parent).join(name),
        _ => path.into(),
    })
}

/// Through `getent`, because a directory service is out of a static executable's reach.
fn home_of(user: u32) -> Option<PathBuf> {
    let entry =
        std::process::Command::new("getent").args(["passwd", &user.to_string()]).output().ok()?;
    String::from_utf8(entry.stdout).ok()?.split(':').nth(5).map(PathBuf::from)
}
