//! Between a download, which is a task, and the store, whose every step blocks.

use std::io;

use berth_fault::{Code, Fault};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio_util::io::{StreamReader, SyncIoBridge};

/// Carries chunks from a task to a reader that blocks.
pub fn pipe() -> (mpsc::Sender<Bytes>, impl io::Read + Send + use<>) {
    let (sender, mut receiver) = mpsc::channel(16);
    let chunks = stream::poll_fn(move |context| receiver.poll_recv(context));
    (sender, SyncIoBridge::new(StreamReader::new(chunks.map(io::Result::Ok))))
}

/// Runs `job` off the async threads, which serve every other pod.
pub async fn blocking<T: Send + 'static>(
    job: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    match tokio::task::spawn_blocking(job).await.map_err(|error| error.try_into_panic()) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(Fault::new(Code::RegistryUnreachable, "berth stopped during the pull")),
    }
}
