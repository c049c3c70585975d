//! Leases, and the removal of whatever no name, lease or running pull claims.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use berth_state::{Durability, Record, RecordError, remove_unfinished, unfinished};
use serde::{Deserialize, Serialize};

use super::work::{PINS, Work, discard};
use super::{Image, OrUnusable, Store, remove_file};
use crate::Digest;

/// Layers in use. A reboot ends every use, so it need not reach the disk.
#[derive(Serialize, Deserialize)]
pub(super) struct Lease(pub Vec<Digest>);

impl Record for Lease {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

impl Store {
    /// Keeps the layers of `image` until `holder` is released or the host reboots, in place of
    /// whatever it held. Fails with `ImageNotFound` if they were collected since it was found.
    pub fn lease(&self, holder: &str, image: &Image) -> Result<(), Fault> {
        let path = self.lease_path(holder)?;
        let _claiming = self.claiming()?;
        if !image.layers.iter().all(|root| root.exists()) {
            let summary = format!("image {} has just been removed", image.id.short());
            return Err(Fault::new(Code::ImageNotFound, summary).fix("pull or import it again"));
        }
        let keys: Vec<_> = image.layers.iter().filter_map(|root| Self::layer_key(root)).collect();
        self.note_use(&keys);
        Lease(keys).save(&path).or_unusable(&path)
    }

    /// Ends a lease, if there is one. Its layers stay until the next collection.
    pub fn release(&self, holder: &str) -> Result<(), Fault> {
        self.end_lease(&self.lease_path(holder)?)
    }

    fn end_lease(&self, path: &Path) -> Result<(), Fault> {
        if let Some(Lease(layers)) = Lease::load_live(path) {
            self.note_use(&layers);
        }
        remove_file(path)
    }

    /// Ends every lease whose holder starts with `prefix`.
    pub fn release_prefix(&self, prefix: &str) -> Result<(), Fault> {
        self.entries("leases")?
            .iter()
            .filter(|path| {
                path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
            })
            .map(|path| self.end_lease(path))
            .fold(Ok(()), Result::and)
    }

    /// Removes the layers that have no name and no lease.
    pub fn collect(&self) -> Result<(), Fault> {
        // Layers only move under the lock. They are deleted as `trash` is dropped, so that no
        // container's start waits for that.
        let trash = Work::begin(self)?;
        self.sync_names()?;
        let _lock = self.exclusive()?;
        let mut claimed = self.leased()?;
        for name in self.names()? {
            claimed.extend(name.layers.into_iter().chain(name.covered));
        }
        let claimed: HashSet<_> = claimed.into_iter().map(|key| self.layer(key)).collect();
        for layer in self.entries("layers")?.iter().filter(|layer| !claimed.contains(*layer)) {
            fs::rename(layer, trash.scratch_path()).or_unusable(layer)?;
        }
        Ok(())
    }

    /// The layers that containers and running pulls hold. The caller has the exclusive lock.
    pub(super) fn leased(&self) -> Result<HashSet<Digest>, Fault> {
        let mut leased = HashSet::new();
        let pins = self.entries("work")?.into_iter().map(|work| work.join(PINS));
        for path in self.entries("leases")?.into_iter().chain(pins) {
            match Lease::load(&path) {
                Ok(Some(lease)) if lease.this_boot => leased.extend(lease.value.0),
                // A power cut can leave an empty file. Any other failure may hide a live lease.
                Ok(Some(_)) | Err(RecordError::Damaged { .. }) => remove_file(&path)?,
                other => drop(other.or_unusable(&path)?),
            }
        }
        Ok(leased)
    }

    /// Removes the work folders and the half-written records of processes that have died.
    pub(super) fn sweep(&self) -> Result<(), Fault> {
        let records = ["leases", "names"].map(|name| self.path(name));
        let is_whole = |folder: &PathBuf| unfinished(folder).next().is_none();
        if self.entries("work")?.is_empty() && records.iter().all(is_whole) {
            return Ok(());
        }
        // Under the lock no record is being written, and no folder is between its creation and its
        // owner's taking it.
        let lock = self.exclusive()?;
        records.iter().for_each(|folder| remove_unfinished(folder));
        let take = |path: PathBuf| {
            let folder = File::open(&path).ok()?;
            folder.try_lock().ok().map(|()| (path, folder))
        };
        let abandoned: Vec<_> = self.entries("work")?.into_iter().filter_map(take).collect();
        drop(lock);
        for (path, _held) in abandoned {
            discard(&path);
        }
        Ok(())
    }

    fn lease_path(&self, holder: &str) -> Result<PathBuf, Fault> {
        if holder.is_empty() || holder.starts_with('.') || holder.contains('/') {
            return Err(Fault::new(Code::StateUnusable, format!("{holder:?} cannot name a lease")));
        }
        Ok(self.path("leases").join(holder))
    }
}
