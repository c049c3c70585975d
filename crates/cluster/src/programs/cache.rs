//! The cache of downloaded programs. Whatever has its final name in it is whole and verified.
//!
//! ```text
//! CACHE/RELEASE/              the programs
//! CACHE/packages/PLATFORM/    their packages, laid out as a channel, so it can serve as a mirror
//! ```

use std::fs;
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
        let target = folder.clone();
        let unpack = move || {
            // The lock goes along, since this thread outlives a cancelled caller.
            let _lock = lock;
            install(release, &packages, &target)
        };
        tokio::task::spawn_blocking(unpack).await.expect("unpacking does not panic")?;
        Ok(Programs { folder })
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

/// Unpacks every package at once, aside, and then moves the result to `folder`.
fn install(release: &Release, packages: &Path, folder: &Path) -> Result<(), Fault> {
    let staging = &folder.with_file_name(format!(".{}.partial", release.name));
    files::remove(staging)?;
    files::make_folder(staging, PUBLIC)?;
    let unpacked = std::thread::scope(|scope| {
        let threads = release.packages.iter().map(|package| {
            scope.spawn(|| {
                (package.unpack(&packages.join(package.file), staging))
                    .or_fault(Code::ControlPlaneMissing, || {
                        format!("cannot unpack {}", package.file)
                    })
            })
        });
        let threads: Vec<_> = threads.collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("unpacking does not panic"))
    });
    unpacked
        .and_then(|()| files::remove(folder))
        .and_then(|()| fs::rename(staging, folder).or_cannot("create", folder))
        .inspect_err(|_| drop(files::remove(staging)))
}
