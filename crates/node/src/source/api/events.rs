//! Sends events, behind the calls that a pod is waiting for.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Api;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{Calls, fault};
use crate::key::PodKey;
use crate::source::Event;

const QUEUE: usize = 4096;

/// How many events are remembered, so that a repeat raises a count instead of making another.
const REMEMBERED: usize = 1024;

/// An event waits for a lull of this length in other calls.
const LULL: Duration = Duration::from_millis(20);

/// The longest that each kind waits for one. A pod's three normal events cost the API server as
/// much as its start does, so they let a burst pass, and warnings have a queue of their own.
const WARNING_PATIENCE: Duration = Duration::from_secs(1);
const NORMAL_PATIENCE: Duration = Duration::from_secs(20);

/// Events go one at a time, until they are this much later still. A busy API server gives each
/// request an equal turn, so one at a time could fall behind for good.
const LATE: Duration = Duration::from_secs(1);
const CATCHING_UP: usize = 6;

/// A repeat within this time is only counted, and goes out with a later one.
const REPEAT: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Occurrence {
    /// The node itself, if `None`.
    pod: Option<PodKey>,
    event: Event,
}

struct Sent {
    name: String,
    count: i32,
    at: Instant,
}

pub struct Events {
    warnings: mpsc::Sender<(Occurrence, Instant)>,
    normal: mpsc::Sender<(Occurrence, Instant)>,
}

impl Events {
    pub(super) fn start(calls: Arc<Calls>, node: String) -> Self {
        let [warnings, normal] = [WARNING_PATIENCE, NORMAL_PATIENCE].map(|patience| {
            let (queue, queued) = mpsc::channel(QUEUE);
            let (calls, node) = (calls.clone(), node.clone());
            tokio::spawn(Sender { calls, node, sent: Mutex::default() }.serve(queued, patience));
            queue
        });
        Self { warnings, normal }
    }

    pub fn about_pod(&self, pod: &PodKey, event: Event) {
        self.queue(Occurrence { pod: Some(pod.clone()), event });
    }

    pub fn about_node(&self, event: Event) {
        self.queue(Occurrence { pod: None, event });
    }

    fn queue(&self, occurrence: Occurrence) {
        let queue = if occurrence.event.warning { &self.warnings } else { &self.normal };
        _ = queue.try_send((occurrence, Instant::now()));
    }
}

struct Sender {
    calls: Arc<Calls>,
    node: String,
    sent: Mutex<HashMap<Occurrence, Sent>>,
}

impl Sender {
    async fn serve(self, mut queued: mpsc::Receiver<(Occurrence, Instant)>, patience: Duration) {
        let mut held = None;
        while let Some((first, at)) = match held.take() {
            None => queued.recv().await,
            next => next,
        } {
            tokio::time::sleep_until(at + LULL).await;
            let is_filling = |queued: &mpsc::Receiver<_>| queued.len() > QUEUE * 3 / 4;
            while !self.calls.is_idle_for(LULL) && at.elapsed() < patience && !is_filling(&queued) {
                tokio::time::sleep(LULL).await;
            }
            let mut batch = vec![(first, at)];
            let is_behind = at.elapsed() > patience + LATE || is_filling(&queued);
            while is_behind && batch.len() < CATCHING_UP && held.is_none() {
                match queued.try_recv() {
                    // A repeat must find the count of the one before it.
                    Ok(next) if batch.iter().any(|each| each.0 == next.0) => held = Some(next),
                    Ok(next) => batch.push(next),
                    Err(_) => break,
                }
            }
            let sends = batch.into_iter().map(|(occurrence, at)| self.send(occurrence, at));
            for error in join_all(sends).await.into_iter().filter_map(Result::err) {
                tracing::debug!("{}", fault("send an event", &error));
            }
        }
    }

    async fn send(&self, occurrence: Occurrence, at: Instant) -> kube::Result<()> {
        let namespace = occurrence.pod.as_ref().map_or("default", |pod| &pod.namespace);
        let events = Api::<core::Event>::namespaced(self.calls.client.clone(), namespace);
        let time = Timestamp::now() - at.elapsed();
        let earlier = match self.sent().get_mut(&occurrence) {
            Some(sent) => {
                sent.count += 1;
                if sent.count > 3 && at < sent.at + REPEAT {
                    return Ok(());
                }
                sent.at = Instant::now();
                Some((sent.name.clone(), sent.count))
            }
            None => None,
        };
        if let Some((name, count)) = earlier {
            let patch = Patch::Merge(json!({"count": count, "lastTimestamp": Time(time)}));
            // If it has expired meanwhile, it is made again.
            if self
                .calls
                .make_in_lull(events.patch(&name, &PatchParams::default(), &patch))
                .await
                .is_ok()
            {
                return Ok(());
            }
        }
        let event = self.describe(&occurrence, time);
        let create =
            async || self.calls.make_in_lull(events.create(&PostParams::default(), &event)).await;
        let created = match create().await {
            // A connection that has just broken. The name is the same, so it cannot be made twice.
            Err(kube::Error::Service(error)) if !error.is::<tokio::time::error::Elapsed>() => {
                create().await?
            }
            created => created?,
        };
        let mut sent = self.sent();
        if sent.len() >= REMEMBERED {
            sent.clear();
        }
        let name = created.metadata.name.unwrap_or_default();
        sent.insert(occurrence, Sent { name, count: 1, at: Instant::now() });
        Ok(())
    }

    fn sent(&self) -> MutexGuard<'_, HashMap<Occurrence, Sent>> {
        self.sent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn describe(&self, Occurrence { pod, event }: &Occurrence, at: Timestamp) -> core::Event {
        // kubectl finds a node's events by a uid that is its name.
        let (kind, name, uid) = pod
            .as_ref()
            .map_or(("Node", &self.node, &self.node), |pod| ("Pod", &pod.name, &pod.uid));
        let stem = name.get(..200).unwrap_or(name).trim_end_matches(['-', '.']);
        core::Event {
            metadata: ObjectMeta {
                name: Some(format!("{stem}.{:x}", at.as_nanosecond())),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some(kind.into()),
                namespace: pod.as_ref().map(|pod| pod.namespace.clone()),
                name: Some(name.clone()),
                uid: Some(uid.clone()),
                field_path: event.field.clone(),
                resource_version: None,
            },
            type_: Some(if event.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(event.reason.clone()),
            message: Some(event.message.clone()),
            count: Some(1),
            first_timestamp: Some(Time(at)),
            last_timestamp: Some(Time(at)),
            source: Some(EventSource {
                component: Some("kubelet".into()),
                host: Some(self.node.clone()),
            }),
            reporting_component: Some("kubelet".into()),
            reporting_instance: Some(self.node.clone()),
            ..core::Event::default()
        }
    }
}
