//! Notices a network being installed, repaired or replaced.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::{Config, Folders};

/// An installer that has written one file is about to write the next.
const SETTLE: Duration = Duration::from_millis(50);

/// Wakes when something in the folders may have changed.
pub struct Watcher {
    notices: Option<pipe::Receiver>,
    has_heard: bool,
}

impl Watcher {
    /// With the user's inotify instances used up, it never wakes.
    pub fn new() -> Self {
        let notices = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok();
        let notices =
            notices.and_then(|notices| pipe::Receiver::from_owned_fd_unchecked(notices).ok());
        Self { notices, has_heard: false }
    }

    /// Call it before each look. A folder that is not there yet is watched from above.
    pub fn follow(&self, folders: &Folders) {
        let Some(notices) = &self.notices else { return };
        let arrivals = WatchFlags::CREATE | WatchFlags::MOVE | WatchFlags::MOVE_SELF;
        let changes = WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB | WatchFlags::DELETE;
        for folder in folders.programs.iter().chain([&folders.config]) {
            let watch = |path: &Path| inotify::add_watch(notices, path, arrivals | changes).is_ok();
            folder.ancestors().any(watch);
        }
    }

    /// Loses no change if it is cancelled.
    pub async fn changed(&mut self) {
        match &mut self.notices {
            _ if self.has_heard => {}
            Some(notices) => _ = notices.read(&mut vec![0; 64 << 10]).await,
            None => std::future::pending().await,
        }
        self.has_heard = true;
        tokio::time::sleep(SETTLE).await;
        self.has_heard = false;
    }
}

impl Default for Watcher {
    fn default() -> Self {
        Self::new()
    }
}

/// Differs once any of a network's programs has been written, replaced or made executable.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint(Vec<Option<(u64, i64, i64)>>);

impl Fingerprint {
    pub fn of(folders: &Folders, config: &Config) -> Self {
        let stamp = |kind| {
            let file = folders.find(kind).ok()?.metadata().ok()?;
            Some((file.ino(), file.ctime(), file.ctime_nsec()))
        };
        Self(config.programs().into_iter().map(stamp).collect())
    }
}
