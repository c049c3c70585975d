//! The JSON documents of an image: indexes, manifests and configurations.
//!
//! Docker's formats and OCI's differ only in media types, so one set of types reads both, and takes
//! only the fields that we use.

use std::collections::BTreeMap;

use berth_fault::Fault;
use oci_spec::image::Config;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::corrupt;
use crate::platform::Platform;
use crate::{Digest, limits};

/// The media types that [`Document`] reads, as an `Accept` header.
pub const ACCEPT: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

pub struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

/// What a tag or a digest leads to.
pub enum Document {
    Index(Vec<Descriptor>),
    Manifest(Manifest),
}

impl Document {
    pub fn parse(bytes: &[u8]) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            schema_version: u32,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match parse_json(bytes, "the manifest")? {
            Fields { schema_version: 1, .. } => {
                Err(corrupt("the image has Docker's retired schema 1 format")
                    .fix("convert it with `skopeo copy --format v2s2`"))
            }
            Fields { manifests, config: None, layers: None, .. } => {
                Ok(Self::Index(manifests.unwrap_or_default()))
            }
            Fields { manifests: None, config: Some(config), layers, .. } => {
                let kind = &config.media_type;
                if kind.starts_with("application/vnd.") && !kind.contains(".image.") {
                    return Err(corrupt("the name leads to an artifact, not to an image")
                        .evidence(format!("its configuration is {kind}"))
                        .fix("name a container image"));
                }
                Ok(Self::Manifest(Manifest { config, layers: layers.unwrap_or_default() }))
            }
            _ => Err(corrupt("the manifest is neither an index nor an image")),
        }
    }
}

/// The entry of an index that suits this machine best.
pub fn select(index: &[Descriptor]) -> Result<&Descriptor, Fault> {
    let host = Platform::host();
    let distance = |entry: &Descriptor| entry.platform.clone().unwrap_or_default().distance_here();
    index
        .iter()
        .filter_map(|entry| Some((distance(entry)?, entry)))
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, entry)| entry)
        .ok_or_else(|| host.mismatch(index.iter().filter_map(|entry| entry.platform.as_ref())))
}

/// An image's configuration, checked to be for this machine.
#[derive(Clone)]
pub struct Configuration {
    pub id: Digest,
    pub config: Config,
    /// The digest of each layer's plain tar, lowest first.
    pub diff_ids: Vec<Digest>,
}

impl Configuration {
    /// Reads the configuration of an image whose manifest lists `layers` layers.
    pub fn parse(bytes: &[u8], layers: usize) -> Result<Self, Fault> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(flatten)]
            platform: Platform,
            config: Option<Config>,
            rootfs: RootFs,
        }
        #[derive(Deserialize)]
        struct RootFs {
            diff_ids: Option<Vec<Digest>>,
        }
        let fields: Fields = parse_json(bytes, "the image's configuration")?;
        let diff_ids = fields.rootfs.diff_ids.unwrap_or_default();
        if fields.platform.distance_here().is_none() {
            return Err(Platform::host().mismatch([&fields.platform]));
        }
        if diff_ids.len() != layers {
            return Err(corrupt("the image's manifest and configuration disagree")
                .evidence(format!("one lists {layers} layers, the other {}", diff_ids.len())));
        }
        if layers > limits::LAYERS {
            return Err(limits::exceeded("the image", limits::LAYERS, "layers"));
        }
        Ok(Self { id: Digest::of(bytes), config: fields.config.unwrap_or_default(), diff_ids })
    }
}

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T, Fault> {
    serde_json::from_slice(bytes)
        .map_err(|error| corrupt(format!("{what} cannot be read")).caused_by(&error))
}

#[cfg(test)]
mod tests {
    use berth_fault::Code;
    use serde_json::{Value, json};

    use super::*;

    fn refusal(document: Value) -> String {
        Document::parse(document.to_string().as_bytes()).err().unwrap().summary
    }

    #[test]
    fn what_is_not_an_image_is_named() {
        let blob = |kind| json!({"mediaType": kind, "digest": Digest::of(b""), "size": 0});
        let chart = blob("application/vnd.cncf.helm.config.v1+json");
        assert!(refusal(json!({"schemaVersion": 2, "config": chart})).contains("artifact"));
        assert!(refusal(json!({"schemaVersion": 1, "fsLayers": []})).contains("schema 1"));
        let both = json!({"schemaVersion": 2, "config": blob(""), "manifests": []});
        assert!(refusal(both).contains("neither"));
    }

    #[test]
    fn layers_are_counted() {
        let parse = |listed: usize, layers| {
            let config = json!({"rootfs": {"diff_ids": vec![Digest::of(b""); listed]}});
            Configuration::parse(config.to_string().as_bytes(), layers).err().map(|f| f.code)
        };
        assert_eq!(parse(limits::LAYERS, limits::LAYERS), None);
        assert_eq!(parse(limits::LAYERS + 1, limits::LAYERS + 1), Some(Code::ImageTooLarge));
        assert_eq!(parse(2, 3), Some(Code::ImageCorrupt));
    }
}
