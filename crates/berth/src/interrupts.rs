//! The signals that ask a command to stop, for one that has something to clean up first.

use std::time::Duration;

use berth_cluster::Interrupt;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Ctrl-C, `kill`, and a terminal that has closed.
pub struct Interrupts([Signal; 3]);

impl Interrupts {
    pub fn catch() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    pub async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

/// Completes on one of those signals, or after `timeout`. From this call on, none of them ends the
/// process.
pub fn interrupt(timeout: Option<Duration>) -> impl Interrupt {
    let mut interrupts = Interrupts::catch().expect("these signals can be caught");
    let limit = timeout.unwrap_or(Duration::MAX);
    let expiry = tokio::time::sleep(limit);
    async move {
        tokio::select! {
            () = interrupts.next() => String::from("interrupted"),
            () = expiry => format!("timed out after {limit:?}"),
        }
    }
}
