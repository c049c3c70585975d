//! Keeps a pod's record up to date: in memory before every step, and on disk when a reboot would
//! lose something.

use std::hash::{BuildHasher, RandomState};

use berth_fault::{Code, Fault, OrFault};
use berth_state::Record;

use super::{Desired, Observed, PodFolder};
use crate::blocking;

#[derive(Default)]
pub struct Recorder {
    /// A hash of what was last written, which saves each pod a second copy of its state.
    written: Option<u64>,
    hasher: RandomState,
    is_on_disk: bool,
}

impl Recorder {
    /// Records what the steps that are about to begin may make.
    pub async fn note(&mut self, folder: &PodFolder, observed: &Observed) -> Result<(), Fault> {
        let bytes = serde_json::to_vec(observed).unwrap_or_default();
        let hash = Some(self.hasher.hash_one(bytes));
        if hash == self.written {
            return Ok(());
        }
        let unwritable = || "cannot write the pod's record";
        // It is by their folders on disk that the next daemon finds the pods.
        if self.written.is_none() {
            let path = folder.path().to_owned();
            let made = blocking(move || std::fs::create_dir_all(path)).await;
            made.or_fault(Code::StateUnusable, unwritable)?;
        }
        observed.save(&folder.record().memory).or_fault(Code::StateUnusable, unwritable)?;
        (self.written, self.is_on_disk) = (hash, false);
        Ok(())
    }

    /// Copies the record to disk, if it tells what has run or may not run. No start waits for this,
    /// and a disk that refuses is asked again at the next turn.
    pub async fn keep(&mut self, folder: &PodFolder, desired: &Desired, observed: &Observed) {
        let containers = || observed.containers.values();
        let has_history = observed.verdict.is_some() || containers().any(|it| it.run.is_some());
        let is_passing =
            desired.deletion.is_some() || containers().any(|it| it.launching.is_some());
        if has_history && !is_passing && !self.is_on_disk {
            let (observed, path) = (observed.clone(), folder.record().disk.clone());
            self.is_on_disk = blocking(move || observed.ensure(&path)).await.is_ok();
        }
    }
}
