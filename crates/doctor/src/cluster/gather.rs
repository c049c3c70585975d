//! Reads a snapshot from the API server, with whatever rights the user has. It only gets and lists,
//! and never reads a Secret.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::time::Duration;

use futures::{AsyncReadExt, StreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{ListParams, LogParams};
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::{LOG_LINES, Log, Scope, Snapshot, trouble};

const PAGE: u32 = 500;
const AT_ONCE: usize = 8;
const CALL_PATIENCE: Duration = Duration::from_secs(15);
/// A log comes from its node, which may be the very thing that is down.
const LOG_PATIENCE: Duration = Duration::from_secs(5);
const MAX_LOG: u64 = 1 << 20;

/// Why something could not be read.
#[derive(Debug)]
pub enum Unread {
    /// The API server answered, with this.
    Refused(String),
    Unanswered(String),
}

impl From<kube::Error> for Unread {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code < 500 => Self::Refused(status.message),
            kube::Error::Api(status) => Self::Unanswered(status.message),
            kube::Error::Auth(error) => Self::Refused(berth_fault::chain(&error)),
            error => Self::Unanswered(berth_fault::chain(&error)),
        }
    }
}

/// Fails only if not even the pods in `scope` can be read. All else that is missing is a gap.
pub async fn gather(client: &Client, scope: &Scope) -> Result<Snapshot, Unread> {
    let home = scope.namespace().unwrap_or(client.default_namespace());
    let mut snapshot = pods(client, scope, home).await?;
    let nodes = list(Api::all(client.clone())).await;
    snapshot.nodes = snapshot.note("nodes", nodes);

    let unwell = snapshot.pods.iter().filter(|pod| trouble::of(pod, snapshot.now).is_some());
    let namespaces: BTreeSet<String> = unwell.filter_map(ResourceExt::namespace).collect();
    let reads = stream::iter(namespaces).map(async |namespace| {
        let events = list(Api::<Event>::namespaced(client.clone(), &namespace)).await;
        (events, list(Api::namespaced(client.clone(), &namespace)).await, namespace)
    });
    for (events, claims, namespace) in reads.buffered(AT_ONCE).collect::<Vec<_>>().await {
        let events = snapshot.note("events", events);
        snapshot.add_events(events.unwrap_or_default());
        let claims = snapshot.note("claims", claims);
        snapshot.claims.extend(claims.map(|claims| (namespace, claims)));
    }

    let reads = stream::iter(snapshot.wanted_logs(scope));
    let reads = reads.map(async |log| (read_log(client, &log).await, log));
    for (text, log) in reads.buffered(AT_ONCE).collect::<Vec<_>>().await {
        if let Some(text) = snapshot.note("logs", text) {
            snapshot.add_log(log, &text);
        }
    }
    // They only explain what a log complains of.
    if !snapshot.logs.is_empty() {
        // Both from the same namespaces, or a Service would seem to have no endpoints.
        let endpoints = async |namespace| {
            let services = list(api(client, namespace)).await?;
            Ok((services, list(api(client, namespace)).await?))
        };
        let found = match endpoints(None).await {
            Err(Unread::Refused(_)) => endpoints(Some(home)).await,
            found => found,
        };
        if let Some((services, slices)) = snapshot.note("endpoints", found) {
            (snapshot.services, snapshot.slices) = (services, Some(slices));
        }
    }
    Ok(snapshot)
}

/// Those of every namespace, since a cause may lie in any; or else as many as the user may read.
async fn pods(client: &Client, scope: &Scope, home: &str) -> Result<Snapshot, Unread> {
    let refusal = match list(api(client, None)).await {
        Ok(pods) => return Ok(Snapshot { has_every_pod: true, ..Snapshot::new(pods) }),
        Err(refusal @ Unread::Refused(_)) => refusal,
        Err(silence) => return Err(silence),
    };
    let own = api::<Pod>(client, Some(home));
    let pods = match (list(own.clone()).await, scope) {
        (Err(Unread::Refused(_)), Scope::Pod { name, .. }) => {
            Vec::from_iter(within(CALL_PATIENCE, own.get_opt(name)).await?)
        }
        (pods, _) => pods?,
    };
    let mut snapshot = Snapshot::new(pods);
    snapshot.note::<()>(&format!("pods outside the namespace {home}"), Err(refusal));
    Ok(snapshot)
}

fn api<K>(client: &Client, namespace: Option<&str>) -> Api<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    namespace.map_or_else(|| Api::all(client.clone()), |it| Api::namespaced(client.clone(), it))
}

async fn list<K: Resource + Clone + Debug + DeserializeOwned>(
    api: Api<K>,
) -> Result<Vec<K>, Unread> {
    let (mut all, mut params) = (Vec::new(), ListParams::default().limit(PAGE));
    loop {
        let mut page = within(CALL_PATIENCE, api.list(&params)).await?;
        page.items.iter_mut().for_each(|item| item.meta_mut().managed_fields = None);
        all.append(&mut page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

async fn read_log(client: &Client, log: &Log) -> Result<Vec<u8>, Unread> {
    let params = LogParams {
        container: Some(log.container.clone()),
        previous: log.previous,
        tail_lines: Some(LOG_LINES.into()),
        ..LogParams::default()
    };
    let (pods, mut text) = (api::<Pod>(client, Some(&log.namespace)), Vec::new());
    let read = async {
        let stream = pods.log_stream(&log.pod, &params).await?;
        std::pin::pin!(stream)
            .take(MAX_LOG)
            .read_to_end(&mut text)
            .await
            .map_err(kube::Error::ReadEvents)
    };
    within(LOG_PATIENCE, read).await?;
    Ok(text)
}

async fn within<T>(
    patience: Duration,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Unread> {
    let silence = |_| Unread::Unanswered(format!("no answer in {} s", patience.as_secs()));
    Ok(tokio::time::timeout(patience, call).await.map_err(silence)??)
}

impl Snapshot {
    /// Keeps the first reason why `what` could not be read.
    fn note<T>(&mut self, what: &str, read: Result<T, Unread>) -> Option<T> {
        let start = format!("cannot read {what}: ");
        if let Err(Unread::Refused(why) | Unread::Unanswered(why)) = &read
            && !self.gaps.iter().any(|gap| gap.starts_with(&start))
        {
            self.gaps.push(format!("{start}{why}"));
        }
        read.ok()
    }
}
