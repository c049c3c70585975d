//! ConfigMaps and Secrets. No message here shows a value.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};

use super::field::Field;
use super::format::DATA_KEY;
use crate::limits;
use crate::shape::Shape;

pub(super) fn config_map(config_map: &Field) {
    let (text, binary) = (config_map.get("data"), config_map.get("binaryData"));
    for (key, entry) in text.set_fields().chain(binary.set_fields()) {
        entry.check_text(key, DATA_KEY);
    }
    for (key, entry) in binary.set_fields() {
        if text.get(key).is_set() {
            entry.refuse("the key is also in data");
        }
    }
    contents(&binary, &text);
}

pub(super) fn secret(secret: &Field) {
    let (binary, text) = (secret.get("data"), secret.get("stringData"));
    for (key, entry) in binary.set_fields().chain(text.set_fields()) {
        // Without its space, `{password:hunter2}` is all key.
        if !DATA_KEY.accepts(key) {
            entry.refuse_unnamed(format!("this key must be {}", DATA_KEY.description));
        }
    }
    let contents = contents(&binary, &text);
    let kind = secret.get("type");
    let needs_one_of = |keys: &[&str]| {
        if !keys.iter().any(|key| contents.contains_key(key)) {
            kind.refuse(format!("this type needs the key {}", keys.join(" or ")));
        }
    };
    let needs_json = |key| {
        needs_one_of(&[key]);
        let parsed = contents.get(key).map(|json| serde_json::from_slice::<Map<_, Value>>(json));
        if let Some(Err(_)) = parsed {
            kind.refuse(format!("this type needs a JSON object in the key {key}"));
        }
    };
    match kind.text().and_then(|kind| kind.strip_prefix("kubernetes.io/")) {
        Some("dockerconfigjson") => needs_json(".dockerconfigjson"),
        Some("dockercfg") => needs_json(".dockercfg"),
        Some("basic-auth") => needs_one_of(&["username", "password"]),
        Some("ssh-auth") => needs_one_of(&["ssh-privatekey"]),
        Some("tls") => ["tls.crt", "tls.key"].iter().for_each(|key| needs_one_of(&[key])),
        _ => {}
    }
}

/// The bytes of each key, text overriding binary, checked against the size limit.
fn contents<'a>(binary: &Field<'a>, text: &Field<'a>) -> BTreeMap<&'a str, Vec<u8>> {
    let bytes = |entry: Field| {
        let text = entry.text().unwrap_or_default();
        match entry.shape {
            Shape::Base64 => BASE64_STANDARD.decode(text).unwrap_or_default(),
            _ => text.into(),
        }
    };
    let entries = binary.set_fields().chain(text.set_fields());
    let contents: BTreeMap<_, _> = entries.map(|(key, entry)| (key, bytes(entry))).collect();
    let size: usize = contents.values().map(Vec::len).sum();
    if size > limits::DATA_BYTES {
        let limit = limits::DATA_BYTES >> 20;
        let field = if text.is_set() { text } else { binary };
        field.refuse(format!("{size} bytes in all is more than the limit of {limit} MiB"));
    }
    contents
}
