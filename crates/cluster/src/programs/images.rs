//! The programs out of Kubernetes' official images, for this machine's CPU.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use berth_image::{Image, PullOptions, Reference, Store};
use berth_manifest::quoted;
use serde::{Deserialize, Serialize};

use super::{API_SERVER, CONTROLLER_MANAGER, ETCD, ETCDCTL, ETCDUTL, KUBECTL, Programs, SCHEDULER};
use crate::Progress;
use crate::files::{FolderLock, OrCannot, PUBLIC};

const OFFICIAL: &str = "registry.k8s.io";
const USUAL_VERSION: &str = "1.34.3";

/// Earlier releases lack ServiceCIDRs, by which a node learns the service range.
const OLDEST_MINOR: u32 = 33;

/// Which images.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    /// As in `1.34.3`, if not the usual one.
    pub version: Option<String>,
    /// What the images' names begin with, if not the official registry.
    pub repository: Option<String>,
    /// etcd's tag, if not the one that goes with `version`.
    pub etcd: Option<String>,
}

impl Release {
    /// `new`, and from `old` whatever that leaves unsaid.
    pub(crate) fn merge(new: Option<&Self>, old: Option<&Self>) -> Option<Self> {
        let (new, old) = (new.or(old)?.clone(), old.cloned().unwrap_or_default());
        Some(Self {
            version: new.version.or(old.version),
            repository: new.repository.or(old.repository),
            etcd: new.etcd.or(old.etcd),
        })
    }

    fn version(&self) -> &str {
        self.version.as_deref().unwrap_or(USUAL_VERSION)
    }

    /// With or without its `v`.
    pub fn parse_version(text: &str) -> Result<String, String> {
        let version = text.strip_prefix('v').unwrap_or(text);
        match minor(version) {
            Some(OLDEST_MINOR..) => Ok(version.into()),
            Some(_) => {
                Err(format!("berth needs Kubernetes 1.{OLDEST_MINOR} or later, not {version}"))
            }
            None => Err(format!("{} is not a whole version, such as 1.34.3", quoted(text))),
        }
    }

    /// Each image, and the programs to take from it. The first of those must be there.
    fn images(&self) -> Result<Vec<(Reference, Vec<&'static str>)>, Fault> {
        let usual = if minor(self.version()) == Some(33) { "3.5.21-0" } else { "3.6.4-0" };
        let etcd = (self.etcd.as_deref().unwrap_or(usual).into(), vec![ETCD, ETCDCTL, ETCDUTL]);
        let own = [API_SERVER, CONTROLLER_MANAGER, SCHEDULER, KUBECTL];
        let own = own.map(|name| (format!("v{}", self.version()), vec![name]));
        let repository = self.repository.as_deref().unwrap_or(OFFICIAL).trim_end_matches('/');
        let image = |(tag, programs): (String, Vec<&'static str>)| {
            let name = format!("{repository}/{}:{tag}", programs[0]);
            let invalid = |why| {
                Fault::new(Code::InvalidImageName, format!("cannot pull {name}"))
                    .evidence(format!("{why}"))
            };
            Ok((name.parse().map_err(invalid)?, programs))
        };
        own.into_iter().chain([etcd]).map(image).collect()
    }
}

fn minor(version: &str) -> Option<u32> {
    let (numbers, _suffix) = version.split_once('-').unwrap_or((version, ""));
    let numbers: Vec<u32> = numbers.split('.').map(str::parse).collect::<Result<_, _>>().ok()?;
    matches!(numbers[..], [1, _, _]).then(|| numbers[1])
}

pub struct Images {
    pub release: Release,
    pub store: Store,
    pub pull: PullOptions,
    /// Where to keep the programs.
    pub cache: PathBuf,
}

impl Images {
    /// Pulls only the images that the store lacks, so imported ones need no registry.
    pub(super) async fn fetch(&self, progress: &dyn Fn(Progress)) -> Result<Programs, Fault> {
        let images = self.release.images()?;
        let cache = std::path::absolute(&self.cache).or_cannot("find", &self.cache)?;
        let names: String = images.iter().map(|(reference, _)| reference.to_string()).collect();
        let origin = berth_state::host_tag(Path::new(&names));
        let folder = cache.join(format!("kubernetes-{}-{origin}", self.release.version()));
        let _lock = FolderLock::take(&cache, PUBLIC).await?;
        if let Ok(programs) = Programs::find(&folder) {
            return Ok(programs);
        }
        let mut files = Vec::new();
        for (reference, programs) in images {
            let image = match self.store.find(berth_tenancy::SYSTEM, &reference)? {
                Some(image) => image,
                None => {
                    progress(Progress::Phase(format!("Pulling {reference}")));
                    self.store.pull(berth_tenancy::SYSTEM, &reference, &self.pull).await?
                }
            };
            if find(&image, programs[0]).is_none() {
                let summary = format!("{reference} has no /usr/local/bin/{}", programs[0]);
                return Err(Fault::new(Code::ControlPlaneMissing, summary)
                    .fix("name a repository that mirrors Kubernetes' official images"));
            }
            files.extend(programs.into_iter().filter_map(|name| Some((name, find(&image, name)?))));
        }
        super::install(&folder, |staging| {
            files.iter().try_for_each(|(name, file)| {
                let copy = staging.join(name);
                fs::copy(file, &copy)
                    .and_then(|_| fs::set_permissions(&copy, Permissions::from_mode(PUBLIC)))
                    .or_cannot("write", &copy)
            })
        })
    }
}

/// A link may lead to another file of the same layer, and never out of it.
fn find(image: &Image, program: &str) -> Option<PathBuf> {
    let places = ["usr/local/bin", "bin"].map(|folder| Path::new(folder).join(program));
    let mut candidates =
        places.iter().flat_map(|place| image.layers.iter().rev().map(move |layer| (layer, place)));
    candidates.find_map(|(layer, place)| {
        let (layer, file) = (layer.canonicalize().ok()?, layer.join(place).canonicalize().ok()?);
        (file.starts_with(layer) && file.is_file()).then_some(file)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_names_five_images() {
        let version = Release::parse_version("v1.34.3").ok();
        let release = Release { version, repository: Some("mirror.test/k8s/".into()), etcd: None };
        let images = release.images().unwrap();
        assert_eq!(images[0].0.to_string(), "mirror.test/k8s/kube-apiserver:v1.34.3");
        assert_eq!(images[4].0.to_string(), "mirror.test/k8s/etcd:3.6.4-0");
        assert!(Release::parse_version("1.34").unwrap_err().contains("not a whole version"));
        assert!(Release::parse_version("1.30.0").unwrap_err().contains("1.33 or later"));
        let climbing = Release { version: Some("1.34.3-/../x".into()), ..release };
        assert_eq!(climbing.images().unwrap_err().code, Code::InvalidImageName);
    }
}
