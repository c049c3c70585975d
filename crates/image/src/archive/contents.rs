//! Which images an archive holds, by Docker's `manifest.json` or OCI's `index.json`.

use berth_fault::Fault;
use serde::Deserialize;

use super::spool::{Spool, blob_name};
use crate::digest::corrupt;
use crate::layer::Expected;
use crate::manifest::{self, Configuration, Descriptor, Document, parse_json};
use crate::{Digest, Reference, limits};

/// An image in an archive.
pub struct Archived {
    pub names: Vec<Reference>,
    pub manifest: Option<Digest>,
    pub configuration: Configuration,
    /// The file that holds each layer.
    pub layers: Vec<(String, Expected)>,
}

pub fn read(spool: &Spool) -> Result<Vec<Archived>, Fault> {
    if spool.has("manifest.json") {
        // Newer archives have both. `docker load` goes by this one, so it is the one to trust,
        // but only the other knows the digest that a registry would give the image.
        let mut images = read_docker(spool)?;
        let twins = read_oci(spool).unwrap_or_default();
        for image in &mut images {
            let twin = twins.iter().find(|twin| twin.configuration.id == image.configuration.id);
            image.manifest = twin.and_then(|twin| twin.manifest);
        }
        Ok(images)
    } else if spool.has("index.json") {
        read_oci(spool)
    } else {
        Err(corrupt("this is not an image archive")
            .evidence("it has neither manifest.json nor index.json")
            .fix("make one with `docker save`, not `docker export`, or with `skopeo copy`"))
    }
}

fn read_docker(spool: &Spool) -> Result<Vec<Archived>, Fault> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Entry {
        config: String,
        repo_tags: Option<Vec<String>>,
        layers: Option<Vec<String>>,
    }
    let read = |entry: Entry| {
        let files = entry.layers.unwrap_or_default();
        let configuration = Configuration::parse(&spool.document(&entry.config)?, files.len())?;
        if let Some(digest) = digest_in_name(&entry.config) {
            digest.verify(configuration.id, &entry.config)?;
        }
        let expected =
            configuration.diff_ids.iter().map(|&diff_id| Expected { blob: None, diff_id });
        let layers = files.into_iter().zip(expected).collect();
        let names =
            entry.repo_tags.iter().flatten().map(|tag| tag.parse()).collect::<Result<_, _>>();
        Ok(Archived { names: names?, manifest: None, configuration, layers })
    };
    let entries: Vec<Entry> = parse_json(&spool.document("manifest.json")?, "manifest.json")?;
    entries.into_iter().map(read).collect()
}

/// The digest in `HEX.json`, `blobs/sha256/HEX` or `sha256:HEX`.
fn digest_in_name(name: &str) -> Option<Digest> {
    let hex = name.rsplit(['/', ':']).next()?.trim_end_matches(".json");
    format!("sha256:{hex}").parse().ok()
}

fn read_oci(spool: &Spool) -> Result<Vec<Archived>, Fault> {
    let Document::Index(index) = Document::parse(&spool.document("index.json")?)? else {
        return Err(corrupt("index.json is not an index"));
    };
    // Entries that share a name, or have none, are one image built for several platforms, unless
    // they state no platform.
    let mut groups: Vec<(Option<Reference>, Vec<Descriptor>)> = Vec::new();
    for entry in index {
        let name = name_of(&entry);
        match groups.iter_mut().find(|(other, _)| *other == name && entry.platform.is_some()) {
            Some((_, group)) => group.push(entry),
            None => groups.push((name, vec![entry])),
        }
    }
    groups.into_iter().map(|(name, group)| read_oci_image(spool, name, &group)).collect()
}

fn read_oci_image(
    spool: &Spool,
    name: Option<Reference>,
    entries: &[Descriptor],
) -> Result<Archived, Fault> {
    let top = manifest::select(entries)?.digest;
    let mut digest = top;
    for _ in 0..=limits::INDEX_DEPTH {
        match Document::parse(&spool.blob(digest)?)? {
            Document::Index(index) => digest = manifest::select(&index)?.digest,
            Document::Manifest(manifest) => {
                let bytes = spool.blob(manifest.config.digest)?;
                let configuration = Configuration::parse(&bytes, manifest.layers.len())?;
                let layer = |(blob, &diff_id): (&Descriptor, _)| {
                    (blob_name(blob.digest), Expected { blob: Some(blob.digest), diff_id })
                };
                let layers =
                    manifest.layers.iter().zip(&configuration.diff_ids).map(layer).collect();
                let names = name.into_iter().collect();
                return Ok(Archived { names, manifest: Some(top), configuration, layers });
            }
        }
    }
    Err(limits::exceeded("the image", limits::INDEX_DEPTH, "nested indexes"))
}

fn name_of(entry: &Descriptor) -> Option<Reference> {
    let annotations = entry.annotations.as_ref()?;
    // Many tools put only a tag in OCI's own annotation.
    let full = annotations
        .get("org.opencontainers.image.ref.name")
        .filter(|name| name.contains([':', '/']));
    annotations.get("io.containerd.image.name").or(full)?.parse().ok()
}
