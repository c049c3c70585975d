//! The daemons' own logs. `BERTH_LOG` sets the level: error, warn, info or debug.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const ROTATE_AT: u64 = 4 << 20;

/// To standard error, which whoever started this process looks after.
pub fn init() {
    start(io::stderr);
}

/// For a process that nothing watches over, whose standard error is the file `log`. Once that is
/// large it becomes `log.1`, in place of the last such file.
pub fn init_bounded(log: PathBuf) {
    start(move || {
        let stderr = io::stderr();
        let _turn = stderr.lock();
        // The descriptor itself is replaced, so that a panic's message follows too.
        if let Ok(Some(new)) = rotate(&log, &stderr) {
            _ = rustix::stdio::dup2_stderr(new);
        }
        io::stderr()
    });
}

fn start(writer: impl Fn() -> io::Stderr + Send + Sync + 'static) {
    let level = std::env::var("BERTH_LOG").ok().and_then(|level| level.parse().ok());
    let own = Targets::new().with_target("berth", level.unwrap_or(LevelFilter::INFO));
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(writer)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(own).init();
}

/// The file to go on in, if `current` is full.
fn rotate(log: &Path, current: impl std::os::fd::AsFd) -> io::Result<Option<File>> {
    let open = rustix::fs::fstat(current)?;
    if open.st_size.unsigned_abs() < ROTATE_AT {
        return Ok(None);
    }
    // Someone may have deleted or moved it, which frees nothing while we write to it.
    if log.metadata().is_ok_and(|named| named.ino() == open.st_ino) {
        fs::rename(log, log.with_added_extension("1"))?;
    }
    File::options().create(true).append(true).open(log).map(Some)
}
