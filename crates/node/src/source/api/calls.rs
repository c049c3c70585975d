//! Requests and watches, and the faults that come of them.

use std::time::Duration;

use berth_fault::{Code, Fault};
use futures::StreamExt;
use futures::stream::BoxStream;
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};

/// Each request in flight is a TLS connection, and a burst of pods must not open one each.
const CALLS_AT_ONCE: usize = 8;

pub const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub enum Change<K> {
    All(Vec<K>),
    Put(K),
    Gone(K),
    Failed(Fault),
}

/// Lists, then watches, for ever. After a failure it pauses for longer each time, though briefly at
/// first: the Node authorizer learns of a new pod a moment after the node does.
fn list_and_watch<K>(api: Api<K>, config: watcher::Config) -> BoxStream<'static, Change<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    const FIRST_PAUSE: Duration = Duration::from_millis(2);
    let events = watcher(api, config).boxed();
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
    .boxed()
}

pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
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

pub struct Calls {
    pub client: Client,
    turns: Semaphore,
    reunions: watch::Sender<()>,
}

impl Calls {
    pub fn new(client: Client) -> Self {
        Self { client, turns: Semaphore::new(CALLS_AT_ONCE), reunions: watch::Sender::default() }
    }

    /// The objects that match `fields`, and then each change to them, for ever.
    pub fn changes<K>(&self, api: Api<K>, fields: &str) -> BoxStream<'static, Change<K>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
    {
        let (config, reunions) = (watcher::Config::default().fields(fields), self.reunions.clone());
        let until_reunion = move || {
            let mut reunions = reunions.subscribe();
            list_and_watch(api.clone(), config.clone())
                .take_until(async move { reunions.changed().await })
        };
        futures::stream::repeat_with(until_reunion).flatten().boxed()
    }

    /// The API server answers again after a silence, so every watch starts afresh. Its connection
    /// may be dead, or backed off, and would take minutes to show it.
    pub fn reunite(&self) {
        self.reunions.send_replace(());
    }

    pub async fn make<T>(&self, request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
        let _turn = self.turns.acquire().await;
        tokio::time::timeout(CALL_TIMEOUT, request)
            .await
            .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
    }

    pub fn is_idle(&self) -> bool {
        self.turns.available_permits() == CALLS_AT_ONCE
    }
}
