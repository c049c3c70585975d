//! Takes documents through the API server's steps: decode strictly, default, validate.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};

use k8s_openapi::ByteString;
use serde_json::Value;

use crate::replicas::spell;
use crate::shape::{Shape, conform};
use crate::validate::validate;
use crate::{Document, Error, Errors, Kind, Located, Object, Origin, defaults};

/// What `kubectl get -o yaml` prints in `metadata` that only a server may set.
const SERVER_SET: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// The objects in `documents`, in order, each as the API server would store it.
pub fn objects(
    documents: &[Document],
    default_namespace: &str,
) -> Result<Vec<Located<Object>>, Errors> {
    let mut objects = Vec::new();
    let mut errors = Errors::default();
    let mut seen = HashMap::<_, &Origin>::new();
    for document in documents {
        match object(document, default_namespace) {
            Ok(value) => match seen.entry(value.key()) {
                Entry::Occupied(first) => errors.push(document.error(
                    ["metadata", "name"].into(),
                    format!("{} is already given at {}", first.key(), first.get()),
                )),
                Entry::Vacant(slot) => {
                    slot.insert(&document.origin);
                    objects.push(Located { value, origin: document.origin.clone() });
                }
            },
            Err(more) => errors.append(more),
        }
    }
    errors.or(objects)
}

fn object(document: &Document, default_namespace: &str) -> Result<Object, Errors> {
    let kind = Kind::of(document)?;
    let shape = Shape::of(kind);
    let (mut value, malformed) = conform(&without_server_fields(document, shape), shape, document);
    identify(&mut value["metadata"], kind, default_namespace);
    defaults::apply(&mut value, shape);
    let value = validate(&value, shape, document, malformed).or(value)?;
    let mut object = Object::from_value(kind, value)
        .map_err(|error| Error::at(document.origin.clone(), error.to_string()))?;

    if let Object::Secret(secret) = &mut object {
        for (key, text) in secret.string_data.take().unwrap_or_default() {
            secret.data.get_or_insert_default().insert(key, ByteString(text.into_bytes()));
        }
    }
    Ok(object)
}

/// These go before any check, so that what a newer server has added to them does no harm.
fn without_server_fields(document: &Document, shape: &Shape) -> Value {
    let mut value = document.value.clone();
    if let Some(object) = value.as_object_mut().filter(|_| shape.field("status").is_some()) {
        object.remove("status");
    }
    if let Some(Value::Object(metadata)) = value.get_mut("metadata") {
        metadata.retain(|field, _| !SERVER_SET.contains(&field.as_str()));
    }
    value
}

fn identify(metadata: &mut Value, kind: Kind, default_namespace: &str) {
    if kind == Kind::Namespace {
        metadata.as_object_mut().map(|fields| fields.remove("namespace"));
    } else if metadata["namespace"].is_null() {
        metadata["namespace"] = default_namespace.into();
    }
    if let (None, Some(prefix)) = (metadata.get("name"), metadata["generateName"].as_str()) {
        // Cut as upstream does, so that the name fits a hostname.
        let name = format!("{prefix:.58}{}", spell(RandomState::new().hash_one(()), 5));
        metadata["name"] = name.into();
    }
}
