//! Makes room on a disk that is short of it, by removing images that can be pulled again.

use std::collections::BTreeMap;
use std::fs;
use std::time::SystemTime;

use berth_fault::Fault;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};

use super::Store;
use super::names::Name;
use crate::{Digest, Reference};

impl Store {
    /// Removes pulled images that no container holds, least recently used first, until `enough`
    /// says so. Returns a name of each.
    pub fn reclaim(&self, enough: impl Fn() -> bool) -> Result<Vec<Reference>, Fault> {
        // Layers whose last lease outlived their name.
        self.collect()?;
        let mut removed = Vec::new();
        while !enough()
            && let Some(reference) = self.forget_stalest()?
        {
            self.collect()?;
            removed.push(reference);
        }
        Ok(removed)
    }

    /// Removes every name of one image: its tags, and the digest that stays when a tag moves on.
    fn forget_stalest(&self) -> Result<Option<Reference>, Fault> {
        let _lock = self.exclusive()?;
        let (pulled, imported): (Vec<_>, Vec<_>) =
            self.names()?.into_iter().partition(|name| name.naming.tenant.is_some());
        let mut kept = self.leased()?;
        kept.extend(imported.iter().flat_map(|name| &name.layers));

        let mut images = BTreeMap::<_, Vec<Name>>::new();
        for name in pulled {
            if !name.layers.iter().all(|layer| kept.contains(layer)) {
                images.entry(name.id.hex()).or_default().push(name);
            }
        }
        let last_use = |names: &Vec<Name>| names.iter().map(|name| self.last_use(name)).max();
        let names = images.into_values().min_by_key(last_use).unwrap_or_default();
        names.iter().try_for_each(|name| self.forget(name))?;
        Ok(names.into_iter().max_by_key(Name::is_tag).map(|name| name.naming.reference))
    }

    /// An image's last use is kept as the time of its top layer's folder, which costs no write.
    pub(super) fn note_use(&self, layers: &[Digest]) {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        let times = Timestamps { last_access: now, last_modification: now };
        if let Some(&top) = layers.last() {
            _ = rustix::fs::utimensat(CWD, self.layer(top), &times, AtFlags::empty());
        }
    }

    fn last_use(&self, name: &Name) -> SystemTime {
        let top = name.layers.last().and_then(|&top| fs::metadata(self.layer(top)).ok());
        top.and_then(|top| top.modified().ok()).map_or(name.added, |used| used.max(name.added))
    }
}
