//! How a starting pod waits for a task to put into the kernel all that the node has seen.

use std::sync::{Mutex, PoisonError};

use berth_fault::Fault;
use tokio::sync::{Notify, oneshot};

type Waiter = oneshot::Sender<Result<(), Fault>>;

#[derive(Default)]
pub struct Barrier {
    waiting: Mutex<Vec<Waiter>>,
    wake: Notify,
}

/// The pods that were waiting when the task began to look for changes.
pub struct Round(Vec<Waiter>);

impl Barrier {
    /// Waits for the end of a round that began after this call.
    pub async fn pass(&self) -> Result<(), Fault> {
        loop {
            let (waiter, outcome) = oneshot::channel();
            self.waiting.lock().unwrap_or_else(PoisonError::into_inner).push(waiter);
            self.wake.notify_one();
            // A round that is dropped unfinished has proved nothing.
            if let Ok(outcome) = outcome.await {
                return outcome;
            }
        }
    }

    /// For the task: waits until a pod wants a round.
    pub async fn requested(&self) {
        self.wake.notified().await;
    }

    pub fn begin(&self) -> Round {
        Round(std::mem::take(&mut self.waiting.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl Round {
    pub fn finish(self, outcome: &Result<(), Fault>) {
        self.0.into_iter().for_each(|waiter| _ = waiter.send(outcome.clone()));
    }
}
