//! The store: layers, the names that lead to them, and the leases that keep them.
//!
//! ```text
//! layers/HEX/root   an unpacked layer, by diff ID; it is on disk and verified before it appears
//! names/HEX         one name of one image, with all that a container needs to know of it
//! leases/HOLDER     the layers that one container uses
//! work/RANDOM/      one pull or import under way, locked by its process
//! empty/            the one layer of an image that has none
//! lock              shared to add a claim on layers, exclusive to collect them
//! ```
//!
//! Readers take no lock, because everything appears by rename.

mod collect;
mod names;
mod reclaim;
mod tenants;
mod work;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use berth_fault::{Code, Fault};
use berth_state::Lock;
use oci_spec::image::Config;

pub use names::Listed;
pub(crate) use names::Naming;
pub(crate) use work::Work;

use crate::Digest;

/// An image that is ready to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// The digest of its configuration.
    pub id: Digest,
    /// `name@sha256:...`, if it came with a manifest.
    pub repo_digest: Option<String>,
    pub config: Config,
    /// Lower folders for overlayfs, lowest first: at least one, and none twice.
    pub layers: Vec<PathBuf>,
    /// Bytes in its files, unpacked.
    pub size: u64,
    /// False for an image that was imported or built in, which no registry can update.
    pub pulled: bool,
}

/// The images of one state folder. Any number of processes may use it at once.
#[derive(Clone, Debug)]
pub struct Store(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    folder: PathBuf,
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

impl Store {
    /// Opens or creates the store, and removes what crashed processes left in it.
    pub fn open(folder: &Path) -> Result<Self, Fault> {
        let folder = create(folder).or_unusable(folder)?;
        let store = Self(Arc::new(Shared { folder, turns: Mutex::default() }));
        store.sweep()?;
        Ok(store)
    }

    pub fn folder(&self) -> &Path {
        &self.0.folder
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.folder.join(name)
    }

    /// The folder that holds the layer `key`: its root and its summary.
    fn layer(&self, key: Digest) -> PathBuf {
        self.path("layers").join(key.hex())
    }

    fn layer_root(&self, key: Digest) -> PathBuf {
        self.layer(key).join("root")
    }

    /// The inverse of [`Self::layer_root`].
    fn layer_key(root: &Path) -> Option<Digest> {
        format!("sha256:{}", root.parent()?.file_name()?.to_str()?).parse().ok()
    }

    pub(crate) fn has_layer(&self, key: Digest) -> bool {
        self.layer_root(key).exists()
    }

    /// Holds off collection. Anything that claims layers is written under this.
    fn claiming(&self) -> Result<Lock, Fault> {
        let path = self.path("lock");
        Lock::shared(&path).or_unusable(&path)
    }

    fn exclusive(&self) -> Result<Lock, Fault> {
        let path = self.path("lock");
        Lock::exclusive(&path).or_unusable(&path)
    }

    /// The entries of one of the store's folders, without half-written records.
    fn entries(&self, name: &str) -> Result<Vec<PathBuf>, Fault> {
        let folder = self.path(name);
        let mut paths = Vec::new();
        for entry in fs::read_dir(&folder).or_unusable(&folder)? {
            let entry = entry.or_unusable(&folder)?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                paths.push(entry.path());
            }
        }
        Ok(paths)
    }

    /// Waits until no other task of this process is busy with `job`.
    pub(crate) async fn turn(&self, job: String) -> tokio::sync::OwnedMutexGuard<()> {
        let turn = {
            let mut turns = self.0.turns.lock().unwrap_or_else(PoisonError::into_inner);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let turn = turns.get(&job).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(job, Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}

fn create(folder: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(folder.parent().unwrap_or(folder))?;
    for name in ["layers", "names", "leases", "work", "empty"] {
        DirBuilder::new().recursive(true).mode(0o700).create(folder.join(name))?;
    }
    // Layers hold setuid programs and devices, which no other user may reach.
    for (path, mode) in [(folder.to_owned(), 0o700), (folder.join("empty"), 0o755)] {
        if fs::metadata(&path)?.permissions().mode() & 0o7777 != mode {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
    }
    std::path::absolute(folder)
}

fn remove_file(path: &Path) -> Result<(), Fault> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.or_unusable(path),
    }
}

fn sync_folder(path: &Path) -> Result<(), Fault> {
    fs::File::open(path).and_then(|folder| folder.sync_all()).or_unusable(path)
}

/// Blames an error on the state folder.
pub(crate) trait OrUnusable<T> {
    fn or_unusable(self, path: &Path) -> Result<T, Fault>;
}

impl<T, E: std::error::Error> OrUnusable<T> for Result<T, E> {
    fn or_unusable(self, path: &Path) -> Result<T, Fault> {
        self.map_err(|error| {
            Fault::new(
                Code::StateUnusable,
                format!("the image store cannot use {}", path.display()),
            )
            .caused_by(&error)
            .fix("run as root, and check that the state folder's disk is writable and not full")
        })
    }
}
