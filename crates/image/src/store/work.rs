//! One pull or import: a scratch folder, pins on the layers that it needs, and the steps that move
//! its results into the store.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use berth_fault::Fault;
use berth_state::{Record, remove_tree};

use super::collect::Lease;
use super::names::Name;
use super::{Image, Naming, OrUnusable, Store, sync_folder};
use crate::Digest;
use crate::layer::{self, Expected, Graft, Summary};
use crate::manifest::Configuration;

pub(super) const PINS: &str = "pins";
const SUMMARY: &str = "summary";

/// Removes its folder when dropped. If the process dies first, the next [`Store::open`] does.
pub struct Work {
    store: Store,
    folder: PathBuf,
    pins: Mutex<Vec<Digest>>,
    _locked: File,
}

impl Work {
    pub fn begin(store: &Store) -> Result<Self, Fault> {
        let folder = store.path("work").join(random_name());
        let _claiming = store.claiming()?;
        let locked = fs::create_dir(&folder)
            .and_then(|()| File::open(&folder))
            .and_then(|file| file.lock().map(|()| file))
            .or_unusable(&folder)?;
        Ok(Self { store: store.clone(), folder, pins: Mutex::default(), _locked: locked })
    }

    /// A path in the scratch folder that nothing else uses.
    pub fn scratch_path(&self) -> PathBuf {
        self.folder.join(random_name())
    }

    /// Keeps layers from collection. Only after this does it mean anything that the store has one.
    pub fn pin(&self, keys: &[Digest]) -> Result<(), Fault> {
        let mut pins = self.pins.lock().unwrap_or_else(PoisonError::into_inner);
        pins.extend(keys);
        let path = self.folder.join(PINS);
        let _claiming = self.store.claiming()?;
        Lease(pins.clone()).save(&path).or_unusable(&path)
    }

    /// Unpacks and verifies a pinned layer, and adds it to the store.
    pub fn add_layer(&self, blob: impl Read, expected: Expected) -> Result<(), Fault> {
        self.publish(expected.diff_id, |root| layer::unpack(blob, expected, root))
    }

    /// Stacks the layers of an image, which the store must have, and records its name.
    pub fn add_image(&self, image: &Configuration, naming: Naming) -> Result<Image, Fault> {
        let (mut layers, mut size) = (Vec::new(), 0);
        let mut chain = Digest::of(b"");
        for (position, &diff_id) in image.diff_ids.iter().enumerate() {
            let summary = self.summary(diff_id)?;
            // A graft depends on every layer beneath it, so its key does too. The text that is
            // hashed is no tar, so no layer has the same key.
            chain = Digest::of(format!("{chain} {diff_id}").as_bytes());
            let grafted = self.add_graft(chain, diff_id, &summary, &layers)?;
            if summary.hides_lower_layers {
                layers.clear();
            }
            // overlayfs refuses a folder twice, and the upper copy covers all of the lower.
            layers.retain(|&key| key != diff_id);
            layers.push(diff_id);
            layers.extend(grafted.then_some(chain));
            if !image.diff_ids[..position].contains(&diff_id) {
                size += summary.size;
            }
        }
        let covered = image.diff_ids.iter().filter(|key| !layers.contains(key)).copied().collect();
        let (id, config, added) = (image.id, image.config.clone(), SystemTime::now());
        self.store.record(Name { naming, added, id, config, layers, covered, size })
    }

    /// Makes the graft that a layer needs on top of `lower`, and says whether it needs one.
    fn add_graft(
        &self,
        key: Digest,
        diff_id: Digest,
        summary: &Summary,
        lower: &[Digest],
    ) -> Result<bool, Fault> {
        let fault = |error| layer::explain(error, &format!("layer {}", diff_id.short()));
        let lower: Vec<_> = lower.iter().map(|&key| self.store.layer_root(key)).collect();
        let root = self.store.layer_root(diff_id);
        let Some(graft) = Graft::plan(&root, summary, &lower).map_err(fault)? else {
            return Ok(false);
        };
        self.pin(&[key])?;
        if !self.store.has_layer(key) {
            self.publish(key, |root| graft.write(root).map_err(fault))?;
        }
        Ok(true)
    }

    fn summary(&self, key: Digest) -> Result<Summary, Fault> {
        let path = self.store.layer(key).join(SUMMARY);
        let stored = Summary::load(&path).or_unusable(&path)?;
        Ok(stored.ok_or(io::Error::from(io::ErrorKind::NotFound)).or_unusable(&path)?.value)
    }

    /// Has `fill` make a layer's root aside, puts it on disk, and only then gives it its name.
    pub fn publish(
        &self,
        key: Digest,
        fill: impl FnOnce(&Path) -> Result<Summary, Fault>,
    ) -> Result<(), Fault> {
        let staged = self.scratch_path();
        let root = staged.join("root");
        fs::create_dir(&staged).or_unusable(&staged)?;
        let outcome = fill(&root).and_then(|summary| {
            layer::sync_tree(&root).or_unusable(&root)?;
            summary.save(&staged.join(SUMMARY)).or_unusable(&staged)?;
            match fs::rename(&staged, self.store.layer(key)) {
                // Another process was faster, and its copy is the same.
                Err(_) if self.store.has_layer(key) => {}
                other => other.or_unusable(&self.store.layer(key))?,
            }
            sync_folder(&self.store.path("layers"))
        });
        // Removed on this thread, because the last owner of `self` may be an async task.
        discard(&staged);
        outcome
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        discard(&self.folder);
    }
}

pub(super) fn discard(path: &Path) {
    if let Err(error) = remove_tree(path) {
        tracing::warn!("cannot remove {}: {error}", path.display());
    }
}

fn random_name() -> String {
    hex::encode(berth_state::random::<8>())
}
