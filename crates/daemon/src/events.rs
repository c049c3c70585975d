//! Faults, as Warning events on the objects that they concern.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_fault::Fault;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube::runtime::events::{Event, EventType, Recorder};
use tokio::task::JoinSet;

use crate::{Name, patiently};

/// The API server keeps an event for an hour.
const REMINDER: Duration = Duration::from_secs(30 * 60);
const RETRY: Duration = Duration::from_secs(10);

/// Logs `fault`, and says whether its event was stored.
pub async fn warn(
    events: &Recorder,
    object: &ObjectReference,
    reason: &str,
    fault: &Fault,
) -> bool {
    tracing::warn!("{fault}");
    let mut note = fault.to_string();
    // The API server refuses a longer one.
    note.truncate(note.floor_char_boundary(1024));
    let (type_, reason, action) = (EventType::Warning, reason.into(), "Reconcile".into());
    let event = Event { type_, reason, action, note: Some(note), secondary: None };
    patiently(events.publish(&event, object)).await.is_ok()
}

/// The faults that objects have now. Each has an event for as long as it lasts.
pub struct Warnings {
    client: Client,
    reporter: &'static str,
    standing: BTreeMap<Name, Standing>,
}

struct Standing {
    object: ObjectReference,
    /// Each with the task that reports it, which ends when it is dropped.
    faults: Vec<(Fault, JoinSet<()>)>,
}

impl Warnings {
    pub fn new(client: Client, reporter: &'static str) -> Self {
        Self { client, reporter, standing: BTreeMap::new() }
    }

    /// Replaces the faults of `object`. Only those that are new make a new event.
    pub fn set(&mut self, name: &Name, object: &ObjectReference, faults: Vec<Fault>) {
        let old = self.standing.remove(name).filter(|old| old.object == *object);
        let mut reported = old.map(|old| old.faults).unwrap_or_default();
        reported.retain(|(fault, _)| faults.contains(fault));
        for fault in faults {
            if reported.iter().all(|(known, _)| *known != fault) {
                reported.push((fault.clone(), self.report(object.clone(), fault)));
            }
        }
        if !reported.is_empty() {
            let standing = Standing { object: object.clone(), faults: reported };
            self.standing.insert(name.clone(), standing);
        }
    }

    pub fn clear(&mut self, name: &Name) {
        self.standing.remove(name);
    }

    fn report(&self, object: ObjectReference, fault: Fault) -> JoinSet<()> {
        // Its own, since a recorder takes all events with one reason for repeats of the first.
        let events = Recorder::new(self.client.clone(), self.reporter.into());
        let mut task = JoinSet::new();
        task.spawn(async move {
            loop {
                let is_stored = warn(&events, &object, fault.code.reason(), &fault).await;
                tokio::time::sleep(if is_stored { REMINDER } else { RETRY }).await;
            }
        });
        task
    }
}
