//! Importing what `docker save`, skopeo and their kin write.

mod contents;
mod spool;

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Mutex;

use berth_fault::{Code, Fault};

use self::contents::Archived;
use self::spool::Spool;
use crate::layer::PARALLEL;
use crate::store::{Naming, Work};
use crate::{Image, Reference, Store};

impl Store {
    /// Imports a Docker or OCI archive for every tenant to use, and returns each name with its image.
    ///
    /// `name` replaces the names in the archive, which must then hold just one image.
    pub fn import(
        &self,
        archive: impl Read,
        name: Option<&Reference>,
    ) -> Result<Vec<(Reference, Image)>, Fault> {
        let work = Work::begin(self)?;
        let spool = Spool::fill(archive, &work)?;
        let mut images = contents::read(&spool)?;
        settle_names(&mut images, name)?;
        self.import_layers(&work, &spool, &images)?;

        let mut imported = Vec::new();
        for image in &images {
            for reference in &image.names {
                let naming =
                    Naming { reference: reference.clone(), tenant: None, manifest: image.manifest };
                imported.push((reference.clone(), work.add_image(&image.configuration, naming)?));
            }
        }
        Ok(imported)
    }

    fn import_layers(&self, work: &Work, spool: &Spool, images: &[Archived]) -> Result<(), Fault> {
        let layers = images.iter().flat_map(|image| &image.layers);
        let mut missing: BTreeMap<_, _> = layers.map(|layer| (layer.1.diff_id, layer)).collect();
        work.pin(&missing.keys().copied().collect::<Vec<_>>())?;
        missing.retain(|&diff_id, _| !self.has_layer(diff_id));

        let queue = Mutex::new(missing.into_values());
        let unpack = || {
            std::iter::from_fn(|| queue.lock().ok()?.next())
                .try_for_each(|(file, expected)| work.add_layer(spool.open(file)?, *expected))
        };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..PARALLEL).map(|_| scope.spawn(unpack)).collect();
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().expect("unpacking does not panic"))
        })
    }
}

/// Leaves every image with at least one name that it may have.
fn settle_names(images: &mut Vec<Archived>, name: Option<&Reference>) -> Result<(), Fault> {
    let invalid = |summary: String| Fault::new(Code::InvalidImageName, summary);
    let Some(first) = images.first().map(|image| image.configuration.id) else {
        return Err(crate::digest::corrupt("the archive holds no image"));
    };
    let several = images.iter().any(|image| image.configuration.id != first);
    let nameless = images.iter().any(|image| image.names.is_empty());
    if several && (nameless || name.is_some()) {
        return Err(invalid(
            "the archive holds several images, and each needs its own name".into(),
        )
        .fix("save them by their tags and leave out `--name`, or save one at a time"));
    }
    if let Some(name) = name {
        images.truncate(1);
        images[0].names = vec![name.clone()];
    }
    images.retain(|image| !image.names.is_empty());
    if images.is_empty() {
        return Err(invalid("the archive does not name its image".into())
            .fix("give it one with `--name`, such as `--name localhost/app:dev`"));
    }
    for image in images {
        for name in &image.names {
            if name.is_builtin() {
                return Err(invalid(format!("{name} is the name of the built-in image"))
                    .fix("choose another with `--name`"));
            }
            if name.digest().is_some() && name.digest() != image.manifest {
                return Err(invalid(format!(
                    "the archive's image does not have the digest in {name}"
                ))
                .fix("name it by a tag with `--name`"));
            }
        }
    }
    Ok(())
}
