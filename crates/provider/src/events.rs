//! Faults, as Warning events. They are of the core API, since a node may write no others.

use std::hash::{DefaultHasher, Hash, Hasher};

use berth_daemon::patiently;
use berth_fault::Fault;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::ObjectMeta;
use kube::{Api, Client};

/// The event's name follows from its words, so one that is said again, even by another process,
/// stays one event.
pub async fn warn(client: &Client, object: ObjectReference, fault: &Fault) -> Result<(), Fault> {
    let (message, mut hasher) = (fault.to_string(), DefaultHasher::new());
    (&object.uid, &message).hash(&mut hasher);
    let events = Api::namespaced(client.clone(), object.namespace.as_deref().unwrap_or("default"));
    let now = Some(Time(Timestamp::now()));
    let name = format!("{}.{:016x}", object.uid.as_deref().unwrap_or_default(), hasher.finish());
    tracing::warn!("{}: {message}", object.name.as_deref().unwrap_or_default());
    let event = Event {
        metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
        involved_object: object,
        type_: Some("Warning".into()),
        reason: Some(fault.code.reason().into()),
        message: Some(message),
        source: Some(EventSource { component: Some("berth".into()), host: None }),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    };
    match patiently(events.create(&<_>::default(), &event)).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        stored => stored.map(drop).map_err(|error| berth_daemon::fault("store an event", &error)),
    }
}
