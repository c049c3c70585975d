//! The flags that say where a control plane's programs come from.

use std::path::PathBuf;

use berth_cluster::{Archive, Cache, Images, Release, Source};
use berth_fault::Fault;

use crate::config_file::Field;
use crate::{Context, Usage};

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "The control plane's programs")]
pub struct ProgramFlags {
    /// Use the etcd and Kubernetes programs in this folder, or in its bin, and download nothing
    #[arg(long, env = "BERTH_CONTROL_PLANE_DIR", value_name = "DIR")]
    control_plane_dir: Option<PathBuf>,
    /// Take them from Kubernetes' official images of this version, such as 1.34.3
    #[arg(long, value_name = "VERSION", value_parser = Release::parse_version)]
    kubernetes_version: Option<String>,
    /// A mirror of those images
    #[arg(long, value_name = "HOST/PATH")]
    image_repository: Option<String>,
    /// The tag of etcd's image [default: the one that goes with the version]
    #[arg(long, value_name = "TAG")]
    etcd_version: Option<String>,
    /// Take them, and any images, from a file that `berth archive` made
    #[arg(long, value_name = "FILE")]
    archive: Option<PathBuf>,
    #[command(flatten)]
    downloads: Downloads,
}

#[derive(Debug, Default, clap::Args)]
pub struct Downloads {
    /// Keep downloads here, instead of in the state folder
    #[arg(long, env = "BERTH_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Download from this mirror of the conda-forge channel
    #[arg(long, env = "BERTH_CONDA_CHANNEL", value_name = "URL", hide_env_values = true)]
    conda_channel: Option<String>,
}

impl ProgramFlags {
    pub const KEYS: [&str; 7] = [
        "controlPlaneDir",
        "kubernetesVersion",
        "imageRepository",
        "etcdVersion",
        "archive",
        "cacheDir",
        "condaChannel",
    ];

    pub fn read(top: &Field) -> Self {
        let text = |key| top.get(key).parse(|text| Ok(text.into()));
        Self {
            control_plane_dir: top.get("controlPlaneDir").path(),
            kubernetes_version: top.get("kubernetesVersion").parse(Release::parse_version),
            image_repository: text("imageRepository"),
            etcd_version: text("etcdVersion"),
            archive: top.get("archive").path(),
            downloads: Downloads {
                cache_dir: top.get("cacheDir").path(),
                conda_channel: text("condaChannel"),
            },
        }
    }

    /// These flags, and from `file` whatever they leave unsaid.
    pub fn or(self, file: Self) -> Self {
        Self {
            control_plane_dir: self.control_plane_dir.or(file.control_plane_dir),
            kubernetes_version: self.kubernetes_version.or(file.kubernetes_version),
            image_repository: self.image_repository.or(file.image_repository),
            etcd_version: self.etcd_version.or(file.etcd_version),
            archive: self.archive.or(file.archive),
            downloads: Downloads {
                cache_dir: self.downloads.cache_dir.or(file.downloads.cache_dir),
                conda_channel: self.downloads.conda_channel.or(file.downloads.conda_channel),
            },
        }
    }

    pub fn release(&self) -> Option<Release> {
        let release = Release {
            version: self.kubernetes_version.clone(),
            repository: self.image_repository.clone(),
            etcd: self.etcd_version.clone(),
        };
        Some(release).filter(|release| *release != Release::default())
    }

    pub fn source(&self, context: &Context) -> anyhow::Result<Source> {
        Ok(self.chosen(context)?.map_or_else(|| self.usual(None, context), Ok)?)
    }

    /// The folder comes last, since it may have been left in the environment.
    pub fn chosen(&self, context: &Context) -> anyhow::Result<Option<Source>> {
        Ok(match (&self.archive, self.release()) {
            (Some(_), Some(_)) => {
                Err(Usage("the programs come from an archive or from images: name one".into()))?
            }
            (Some(file), None) => {
                let cache = self.downloads.cache(context).folder;
                Some(Source::Archive(Archive {
                    file: file.clone(),
                    store: context.images()?,
                    cache,
                }))
            }
            (None, Some(release)) => Some(self.usual(Some(release), context)?),
            (None, None) => self.control_plane_dir.clone().map(Source::Folder),
        })
    }

    /// The images of `release`, or else the packages that berth pins for this CPU.
    pub fn usual(&self, release: Option<Release>, context: &Context) -> Result<Source, Fault> {
        let cache = self.downloads.cache(context);
        let release = match release {
            Some(release) => release,
            None if Cache::serves_this_cpu() => return Ok(Source::Cache(cache)),
            None => Release::default(),
        };
        let (store, pull) = (context.images()?, context.pull_options()?);
        Ok(Source::Images(Box::new(Images { release, store, pull, cache: cache.folder })))
    }
}

impl Downloads {
    pub fn cache(&self, context: &Context) -> Cache {
        let folder = self.cache_dir.clone().unwrap_or_else(|| context.state_dir().join("programs"));
        Cache { folder, mirror: self.conda_channel.clone() }
    }
}
