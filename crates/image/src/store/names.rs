//! Names: which image a reference means, and to whom.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_fault::{Code, Fault};
use berth_state::{Durability, Record, RecordError};
use oci_spec::image::Config;
use serde::{Deserialize, Serialize};

use super::{Image, OrUnusable, Store, remove_file, sync_folder};
use crate::{Digest, Reference};

/// One line of [`Store::list`].
#[derive(Clone, Debug)]
pub struct Listed {
    pub reference: Reference,
    /// Who pulled it. `None` for an imported image, which every tenant may use.
    pub tenant: Option<String>,
    /// When the name last came to mean this image.
    pub added: SystemTime,
    pub image: Image,
}

/// The name to give a new image.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Naming {
    pub reference: Reference,
    pub tenant: Option<String>,
    /// The digest of the index or manifest that the reference led to.
    pub manifest: Option<Digest>,
}

/// A name's record. It holds the whole image, so that finding one takes a single read.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Name {
    pub naming: Naming,
    pub added: SystemTime,
    pub id: Digest,
    pub config: Config,
    /// Layers and grafts as they are stacked, lowest first.
    pub layers: Vec<Digest>,
    /// Layers that are covered, and kept only so that the next pull need not fetch them.
    pub covered: Vec<Digest>,
    pub size: u64,
}

impl Record for Name {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

impl Name {
    /// Whether a tag's record and a digest's record stand for the same pull or import.
    fn is_twin_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.naming, &other.naming);
        (ours.manifest, &ours.tenant, ours.reference.name())
            == (theirs.manifest, &theirs.tenant, theirs.reference.name())
            && self.is_tag() != other.is_tag()
    }

    pub fn is_tag(&self) -> bool {
        self.naming.reference.digest().is_none()
    }
}

impl Store {
    /// The image that `reference` means to `tenant`: the one it pulled or the one that was
    /// imported, whichever is newer.
    pub fn find(&self, tenant: &str, reference: &Reference) -> Result<Option<Image>, Fault> {
        Ok(self.newest(Some(tenant), reference)?.map(|name| self.image(name)))
    }

    pub(crate) fn find_imported(&self, reference: &Reference) -> Result<Option<Image>, Fault> {
        Ok(self.newest(None, reference)?.map(|name| self.image(name)))
    }

    /// Every name, sorted. An image's digest has a line only if none of its tags is left.
    pub fn list(&self) -> Result<Vec<Listed>, Fault> {
        let names = self.names()?;
        let mut listed: Vec<_> = names
            .iter()
            .filter(|name| name.is_tag() || !names.iter().any(|tag| tag.is_twin_of(name)))
            .map(|name| Listed {
                reference: name.naming.reference.clone(),
                tenant: name.naming.tenant.clone(),
                added: name.added,
                image: self.image(name.clone()),
            })
            .collect();
        listed.sort_by(|a, b| (&a.reference, &a.tenant).cmp(&(&b.reference, &b.tenant)));
        Ok(listed)
    }

    /// When a name last came, went or moved.
    pub fn last_change(&self) -> Option<SystemTime> {
        self.path("names").metadata().ok()?.modified().ok()
    }

    /// Removes a name for every tenant, then the layers that nothing uses any more. A digest
    /// takes its tags with it, and the last tag takes its digest.
    pub fn remove(&self, reference: &Reference) -> Result<(), Fault> {
        let lock = self.exclusive()?;
        let wanted = reference.effective();
        let (named, others): (Vec<_>, Vec<_>) =
            self.names()?.into_iter().partition(|name| name.naming.reference == wanted);
        if named.is_empty() {
            return Err(Fault::new(Code::ImageNotFound, format!("the store has no {reference}"))
                .fix("see what it has with `berth image list`"));
        }
        let twins = others.iter().filter(|other| {
            named.iter().any(|name| name.is_twin_of(other))
                && (other.is_tag() || !others.iter().any(|tag| tag.is_twin_of(other)))
        });
        named.iter().chain(twins).try_for_each(|name| self.forget(name))?;
        drop(lock);
        self.collect()
    }

    /// Records `name` under its tag and its digest. The caller has pinned its layers.
    pub(super) fn record(&self, name: Name) -> Result<Image, Fault> {
        let Naming { reference, tenant, manifest } = &name.naming;
        let tenant = tenant.as_deref();
        let by_digest = manifest.map(|digest| reference.at(digest));
        let mut replaced = false;
        let lock = self.claiming()?;
        for reference in by_digest.into_iter().chain([reference.effective()]) {
            let naming = Naming { reference, ..name.naming.clone() };
            let path = self.name_path(tenant, &naming.reference);
            // A pod that always pulls should not wait for the disk to learn nothing new. An import
            // is always written, since it must become newer than every tenant's pull.
            let current = self.newest(tenant, &naming.reference)?;
            if tenant.is_some()
                && current.is_some_and(|old| old.naming == naming && old.id == name.id)
            {
                continue;
            }
            replaced |= load(&path)?.is_some_and(|old| old.id != name.id);
            Name { naming, ..name.clone() }.save(&path).or_unusable(&path)?;
        }
        drop(lock);
        if replaced && let Err(fault) = self.collect() {
            tracing::warn!("cannot collect the layers of a replaced image: {fault}");
        }
        Ok(self.image(name))
    }

    /// Removes the record of `name`, and leaves its layers. The caller has the exclusive lock.
    pub(super) fn forget(&self, name: &Name) -> Result<(), Fault> {
        remove_file(&self.name_path(name.naming.tenant.as_deref(), &name.naming.reference))
    }

    pub(super) fn names(&self) -> Result<Vec<Name>, Fault> {
        self.entries("names")?.iter().filter_map(|path| load(path).transpose()).collect()
    }

    /// Makes removed names stay removed, so that none can come back without its layers.
    pub(super) fn sync_names(&self) -> Result<(), Fault> {
        sync_folder(&self.path("names"))
    }

    fn newest(&self, tenant: Option<&str>, reference: &Reference) -> Result<Option<Name>, Fault> {
        let reference = reference.effective();
        let imported = load(&self.name_path(None, &reference))?;
        let pulled = match tenant {
            Some(_) => load(&self.name_path(tenant, &reference))?,
            None => None,
        };
        let is_whole = |name: &Name| name.layers.iter().all(|&key| self.has_layer(key));
        Ok([imported, pulled].into_iter().flatten().filter(is_whole).max_by_key(|name| name.added))
    }

    /// Hashed, because a reference can be longer than a file name.
    fn name_path(&self, tenant: Option<&str>, reference: &Reference) -> PathBuf {
        let key = match tenant {
            Some(tenant) => format!("{reference} {tenant}"),
            None => reference.to_string(),
        };
        self.path("names").join(Digest::of(key.as_bytes()).hex())
    }

    fn image(&self, name: Name) -> Image {
        let Naming { reference, manifest, tenant } = name.naming;
        let mut layers: Vec<_> = name.layers.iter().map(|&key| self.layer_root(key)).collect();
        if layers.is_empty() {
            layers.push(self.path("empty"));
        }
        let repo_digest = manifest.map(|digest| reference.at(digest).to_string());
        Image {
            id: name.id,
            repo_digest,
            config: name.config,
            layers,
            size: name.size,
            pulled: tenant.is_some(),
        }
    }
}

/// A damaged record counts as absent, so that the next pull mends it.
fn load(path: &Path) -> Result<Option<Name>, Fault> {
    match Name::load(path) {
        Err(RecordError::Damaged { .. }) => Ok(None),
        other => Ok(other.or_unusable(path)?.map(|stored| stored.value)),
    }
}
