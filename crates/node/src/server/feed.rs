//! A container's log as it is written, for those who read it or attach to it.

use std::io;
use std::path::PathBuf;

use berth_runtime::Follower;
use berth_runtime::log::{Entry, Reader, Selection};

use crate::blocking;

pub async fn open(log: PathBuf, selection: Selection) -> io::Result<Reader> {
    blocking(move || Reader::open(&log, selection)).await
}

pub struct Feed<'a> {
    reader: Reader,
    follower: Option<Follower<'a>>,
    caught_up: bool,
}

impl<'a> Feed<'a> {
    /// With a `follower` the feed ends when the container does, and without one at the log's end.
    pub fn new(reader: Reader, follower: Option<Follower<'a>>) -> Self {
        Self { reader, follower, caught_up: false }
    }

    /// Passes the next few entries to `each`, which may be none. False when no more will come.
    pub async fn next(&mut self, each: impl FnMut(Entry<'_>)) -> io::Result<bool> {
        match &mut self.follower {
            _ if !self.caught_up => tokio::task::yield_now().await,
            None => return Ok(false),
            Some(follower) => {
                if !follower.grown().await {
                    self.follower = None;
                }
            }
        }
        // One small read, and mostly of what the keeper has only just written.
        self.caught_up = !self.reader.read(each)?;
        Ok(true)
    }
}
