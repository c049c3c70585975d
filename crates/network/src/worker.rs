//! A thread for netlink requests.
//!
//! The kernel serves a request inside `sendmsg`, under a lock that the whole machine shares, so even
//! a non-blocking socket can stall its caller for tens of milliseconds. No request is made on the
//! caller's runtime. Jobs run in order and to their end, whether or not anyone still waits: an undo
//! never overtakes the cancelled work that it undoes.

use std::pin::Pin;

use berth_fault::{Code, Fault};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};

use crate::netlink::Attempt;

/// nftables names the thread behind each change, and this name is how repair knows our own.
pub(crate) const THREAD_NAME: &str = "berth-netlink";

type Job = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The thread ends when every clone is dropped and its jobs are done.
#[derive(Clone, Debug)]
pub(crate) struct Worker(mpsc::UnboundedSender<Job>);

impl Worker {
    pub fn start() -> Result<Self, Fault> {
        let (sender, mut jobs) = mpsc::unbounded_channel::<Job>();
        let serve = move || match runtime() {
            Ok(runtime) => runtime.block_on(async {
                while let Some(job) = jobs.recv().await {
                    job.await;
                }
            }),
            Err(fault) => tracing::error!("{fault}"),
        };
        std::thread::Builder::new()
            .name(THREAD_NAME.into())
            .spawn(serve)
            .to(|| "start the netlink thread")?;
        Ok(Self(sender))
    }

    /// Queues `job` at once, and returns a future for its result.
    pub fn run<T, J>(&self, job: J) -> impl Future<Output = Result<T, Fault>> + use<T, J>
    where
        T: Send + 'static,
        J: Future<Output = Result<T, Fault>> + Send + 'static,
    {
        let (reply, result) = oneshot::channel();
        // If the thread is gone, `reply` is dropped here and the wait below reports it.
        let _ = self.0.send(Box::pin(async move {
            let _ = reply.send(job.await);
        }));
        async move {
            result.await.unwrap_or_else(|_| {
                Err(Fault::new(Code::NetworkSetupFailed, "the netlink thread has stopped")
                    .fix("read berth's log for the cause, and start it again"))
            })
        }
    }
}

pub(crate) fn runtime() -> Result<Runtime, Fault> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().build().to(|| "start an event loop for netlink")
}
