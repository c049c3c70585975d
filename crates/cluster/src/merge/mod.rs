//! Adding a cluster to a user's own kubeconfig, and taking it out again.

mod config;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_fault::{Code, Fault};
use berth_state::{Durability, Record};
use serde::{Deserialize, Serialize};

use crate::Cluster;
use crate::files::{self, OrCannot, Owner, bad_record};
use config::Config;

const LOCK_PATIENCE: Duration = Duration::from_secs(5);
/// As many as the kernel follows.
const MOST_SYMLINKS: usize = 40;

/// What it takes to undo a merge.
#[derive(Serialize, Deserialize)]
struct Merged {
    path: PathBuf,
    /// The context, cluster and user that were added.
    name: String,
    server: String,
    /// The file as it was, if there was one.
    original: Option<Vec<u8>>,
    /// The context to go back to.
    previous: Option<String>,
}

impl Record for Merged {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

/// Refuses a kubeconfig that a merge could not keep whole.
pub fn check(path: &Path) -> Result<(), Fault> {
    read(path).map(drop)
}

impl Cluster {
    pub(crate) fn merge_kubeconfig(&self, path: &Path, owner: Owner) -> Result<(), Fault> {
        let (_, ours) = read(&self.home.kubeconfig_file())?;
        let name = ours.current_context().unwrap_or_default().to_owned();
        let server = ours.server(&name).unwrap_or_default().to_owned();
        path.parent().map_or(Ok(()), |folder| files::make_folder_for(folder, owner))?;
        let _lock = KubectlLock::take(path)?;
        let (original, mut config) = read(path)?;
        let previous = config.current_context().map(String::from);
        config.add(&ours, &name);
        // First, so that no crash leaves a merge that nothing knows of.
        let merged = Merged { path: path.into(), name, server, original, previous };
        merged.save(&self.merge_record()).map_err(bad_record)?;
        write(path, config.text().as_bytes(), owner)
    }

    /// Keeps whatever else has been changed since the merge.
    pub(crate) fn unmerge_kubeconfig(&self) -> Result<(), Fault> {
        let Some(merged) = self.merged()?.filter(|merged| merged.path.exists()) else {
            return Ok(());
        };
        let Merged { path, name, server, original, previous } = merged;
        let _lock = KubectlLock::take(&path)?;
        let (_, mut config) = read(&path)?;
        // A cluster of the same name, in another state folder, has taken our place.
        if config.server(&name).is_some_and(|theirs| theirs != server) {
            return Ok(());
        }
        let before = parse(&path, original.as_deref().unwrap_or_default())?;
        config.withdraw(&name, &before, previous.as_deref());
        match original {
            _ if !config.says_the_same_as(&before) => write(&path, config.text().as_bytes(), None),
            Some(original) => write(&path, &original, None),
            None => files::remove(&target(&path)),
        }?;

        // Those that would have gone back to this cluster go back to where it would have.
        for other in Self::list(self.state())? {
            let Ok(Some(mut theirs)) = other.merged() else { continue };
            if theirs.path == path && theirs.previous.as_ref() == Some(&name) {
                theirs.previous.clone_from(&previous);
                theirs.save(&other.merge_record()).map_err(bad_record)?;
            }
        }
        Ok(())
    }

    fn merged(&self) -> Result<Option<Merged>, Fault> {
        Ok(Merged::load(&self.merge_record()).map_err(bad_record)?.map(|stored| stored.value))
    }

    fn merge_record(&self) -> PathBuf {
        self.folder().join("merged.json")
    }
}

/// The file's bytes, if it exists, and what they say.
fn read(path: &Path) -> Result<(Option<Vec<u8>>, Config), Fault> {
    let bytes = match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Ok(file) if !file.is_file() => return Err(unusable(path, "it is not a file".into())),
        _ => Some(fs::read(path).or_cannot("read", path)?),
    };
    let config = parse(path, bytes.as_deref().unwrap_or_default())?;
    Ok((bytes, config))
}

fn parse(path: &Path, bytes: &[u8]) -> Result<Config, Fault> {
    Config::parse(&path.to_string_lossy(), bytes).map_err(|error| unusable(path, error.to_string()))
}

fn unusable(path: &Path, why: String) -> Fault {
    let summary = format!("cannot edit {}, so it is left as it is", path.display());
    Fault::new(Code::KubeconfigUnusable, summary).evidence(why).fix("repair it, or move it away")
}

/// Replaces the file, with its mode and owner. A new one is private to `owner`.
fn write(path: &Path, bytes: &[u8], owner: Owner) -> Result<(), Fault> {
    let path = target(path);
    let (mode, owner) = match path.metadata() {
        Ok(old) => (old.mode(), Some((old.uid(), old.gid()))),
        Err(_) => (0o600, owner),
    };
    // Finished under another name, so that the user never finds it missing or unreadable.
    let staged = path.with_added_extension("berth");
    berth_state::write_atomic(&staged, bytes, 0o600, Durability::Durable)
        .or_cannot("write", &path)?;
    let finish = || {
        files::give(&staged, owner)?;
        (fs::set_permissions(&staged, Permissions::from_mode(mode)))
            .and_then(|()| fs::rename(&staged, &path))
            .or_cannot("replace", &path)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&staged)))
}

/// Where the symlinks at `path` end, even if nothing is there yet.
fn target(path: &Path) -> PathBuf {
    let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), next).take(MOST_SYMLINKS);
    chain.last().expect("it starts with one")
}

/// kubectl makes `FILE.lock` while it edits `FILE`.
struct KubectlLock(PathBuf);

impl KubectlLock {
    fn take(kubeconfig: &Path) -> Result<Self, Fault> {
        let (path, began) = (kubeconfig.with_added_extension("lock"), Instant::now());
        loop {
            match File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => return made.or_cannot("create", &path).map(|_| Self(path)),
            }
            if began.elapsed() > LOCK_PATIENCE {
                return Err(unusable(kubeconfig, format!("{} exists", path.display()))
                    .fix("remove that lock, if no kubectl is running"));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for KubectlLock {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}
