//! The cache of downloaded programs. Whatever has its final name in it is whole and verified.
//!
//! ```text
//! CACHE/RELEASE/              the programs
//! CACHE/packages/PLATFORM/    their packages, laid out as a channel, so it can serve as a mirror
//! ```

use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use rattler_conda_types::ChannelConfig;

use super::download::{download, is_intact};
use super::package::Release;
use super::{Programs, is_program};
use crate::Progress;
use crate::files::{self, FolderLock, OrCannot, PUBLIC};

#[derive(Debug)]
pub struct Cache {
    pub folder: PathBuf,
    /// The URL of a mirror of the conda-forge channel.
    pub mirror: Option<String>,
}

impl Cache {
    pub fn serves_this_cpu() -> bool {
        Release::for_cpu(std::env::consts::ARCH).is_ok()
    }

    /// Returns the pinned programs, downloading what the cache lacks.
    pub async fn fetch(&self, progress: &dyn Fn(Progress)) -> Result<Programs, Fault> {
        let release = Release::for_cpu(std::env::consts::ARCH)?;
        let cache = std::path::absolute(&self.folder).or_cannot("find", &self.folder)?;
        let folder = cache.join(release.name);
        if is_complete(release, &folder) {
            return Ok(Programs { folder });
        }
        let lock = match FolderLock::try_take(&cache, PUBLIC)? {
            Some(lock) => lock,
            None => {
                progress(Progress::Phase("Waiting for another download".into()));
                FolderLock::take(&cache, PUBLIC).await?
            }
        };
        if is_complete(release, &folder) {
            return Ok(Programs { folder });
        }

        let packages = cache.join("packages").join(release.platform);
        files::make_folder(&packages, PUBLIC)?;
        for package in release.packages {
            let path = packages.join(package.file);
            if !is_intact(package, &path) {
                progress(Progress::Phase(format!("Downloading {}", package.file)));
                let url = format!("{}/{}/{}", self.channel(), release.platform, package.file);
                download(package, &url, &path, progress).await?;
            }
        }

        progress(Progress::Phase("Unpacking the control plane".into()));
        let install = move || {
            // The lock goes along, since this thread outlives a cancelled caller.
            let _lock = lock;
            super::install(&folder, |staging| unpack(release, &packages, staging))
        };
        tokio::task::spawn_blocking(install).await.expect("unpacking does not panic")
    }

    fn channel(&self) -> String {
        match &self.mirror {
            Some(mirror) => mirror.trim_end_matches('/').into(),
            None => {
                let server = ChannelConfig::default_with_root_dir(PathBuf::new()).channel_alias;
                format!("{}/conda-forge", server.as_str().trim_end_matches('/'))
            }
        }
    }
}

fn is_complete(release: &Release, folder: &Path) -> bool {
    let mut programs = release.packages.iter().flat_map(|package| package.programs);
    programs.all(|program| is_program(&folder.join(program)))
}

/// Unpacks every package at once.
fn unpack(release: &Release, packages: &Path, folder: &Path) -> Result<(), Fault> {
    std::thread::scope(|scope| {
        let threads = release.packages.iter().map(|package| {
            scope.spawn(|| {
                (package.unpack(&packages.join(package.file), folder))
                    .or_fault(Code::ControlPlaneMissing, || {
                        format!("cannot unpack {}", package.file)
                    })
            })
        });
        let threads: Vec<_> = threads.collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("unpacking does not panic"))
    })
}
