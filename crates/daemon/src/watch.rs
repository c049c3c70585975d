//! Watches and requests, and the faults that come of them.

use std::time::Duration;

use berth_fault::{Code, Fault};
use futures::{Stream, StreamExt};
use kube::runtime::watcher;
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

pub const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub enum Change<K> {
    All(Vec<K>),
    Put(K),
    Gone(K),
    Failed(Fault),
}

/// Lists, then watches, for ever. After a failure it pauses for longer each time, though briefly at
/// first: the Node authorizer learns of a new pod a moment after the node does.
pub fn changes<K>(api: Api<K>, fields: &str) -> impl Stream<Item = Change<K>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    const FIRST_PAUSE: Duration = Duration::from_millis(2);
    let events = watcher(api, watcher::Config::default().fields(fields)).boxed();
    futures::stream::unfold((events, Duration::ZERO), |(mut events, mut pause)| async move {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        let mut listed = Vec::new();
        let change = loop {
            match events.next().await? {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(object)) => listed.push(object),
                Ok(watcher::Event::InitDone) => break Change::All(listed),
                Ok(watcher::Event::Apply(object)) => break Change::Put(object),
                Ok(watcher::Event::Delete(object)) => break Change::Gone(object),
                Err(error) => {
                    let what = format!("watch {}", K::plural(&()));
                    break Change::Failed(match &error {
                        watcher::Error::InitialListFailed(error)
                        | watcher::Error::WatchStartFailed(error) => fault(&what, error),
                        _ => Fault::new(Code::ApiUnreachable, format!("cannot {what}"))
                            .caused_by(&error),
                    });
                }
            }
        };
        pause = match change {
            Change::Failed(_) => (pause * 2).clamp(FIRST_PAUSE, Duration::from_secs(2)),
            _ => Duration::ZERO,
        };
        Some((change, (events, pause)))
    })
}

/// kube would wait for ever on an API server that has stopped answering.
pub async fn patiently<T>(request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, request)
        .await
        .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
}

pub fn fault(what: &str, error: &kube::Error) -> Fault {
    let summary = format!("cannot {what}");
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
            Fault::new(Code::ApiForbidden, summary).evidence(&status.message)
        }
        kube::Error::Api(status) => {
            Fault::new(Code::ApiUnreachable, summary).evidence(&status.message)
        }
        _ => Fault::new(Code::ApiUnreachable, summary).caused_by(error),
    }
}
