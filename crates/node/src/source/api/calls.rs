//! The node's requests and watches.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_daemon::Change;
use futures::StreamExt;
use futures::stream::BoxStream;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

/// Each request in flight is a TLS connection, and a burst of pods must not open one each.
const CALLS_AT_ONCE: usize = 8;

pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

pub struct Calls {
    pub client: Client,
    turns: Semaphore,
    last_ended: Mutex<Instant>,
    reunions: watch::Sender<()>,
}

impl Calls {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            turns: Semaphore::new(CALLS_AT_ONCE),
            last_ended: Mutex::new(Instant::now()),
            reunions: watch::Sender::default(),
        }
    }

    /// The objects that match `fields`, and then each change to them, for ever.
    pub fn changes<K>(&self, api: Api<K>, fields: &str) -> BoxStream<'static, Change<K>>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
    {
        let (fields, reunions) = (fields.to_owned(), self.reunions.clone());
        let until_reunion = move || {
            let mut reunions = reunions.subscribe();
            berth_daemon::changes(api.clone(), &fields)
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
        let answer = self.make_in_lull(request).await;
        *self.last_ended() = Instant::now();
        answer
    }

    /// For a call that nothing waits for, and so does not end a lull.
    pub async fn make_in_lull<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> kube::Result<T> {
        let _turn = self.turns.acquire().await;
        berth_daemon::patiently(request).await
    }

    pub fn is_idle_for(&self, lull: Duration) -> bool {
        self.turns.available_permits() == CALLS_AT_ONCE && self.last_ended().elapsed() >= lull
    }

    fn last_ended(&self) -> MutexGuard<'_, Instant> {
        self.last_ended.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
