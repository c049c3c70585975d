use std::collections::BTreeMap;
use std::process::Command;

use berth_manifest::cloud_init::*;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::annotations::{Annotations, Fetched};
use super::script;
use crate::container::environment::Environment;

/// Has `read` look at these annotations, where `source` is an object with these `entries`.
fn with<T>(
    annotations: Value,
    (source, entries): (&'static str, &[(&str, &[u8])]),
    read: impl Fn(&Annotations) -> Result<T, berth_fault::Fault>,
) -> Result<T, String> {
    let metadata: ObjectMeta = serde_json::from_value(json!({"annotations": annotations})).unwrap();
    let entries = entries.iter().map(|&(key, bytes)| (key.into(), bytes.into())).collect();
    let sources = BTreeMap::from([(source, Fetched { name: "it".into(), key: None, entries })]);
    read(&Annotations { metadata: &metadata, sources }).map_err(|fault| fault.to_string())
}

fn user_data(annotations: Value, entries: &[(&str, &[u8])]) -> Result<String, String> {
    let source = if entries.is_empty() { "" } else { USER_DATA_SOURCE };
    let bytes = with(annotations, (source, entries), |it| it.user_data("#!/bin/sh\nmount"));
    bytes.map(|bytes| String::from_utf8_lossy(&bytes).into())
}

#[test]
fn keys_come_from_the_annotation_and_its_objects() {
    let keys = |annotations, source| with(annotations, source, |it| it.ssh_keys());
    let saved: &[(_, &[u8])] = &[("authorized_keys", b"\xef\xbb\xbfssh-rsa A\r\n\r\n# old\r\n")];
    let own = json!({SSH_KEYS: " ssh-rsa B me\n"});
    assert_eq!(keys(own, (SSH_KEY_SOURCE, saved)).unwrap(), ["ssh-rsa A", "ssh-rsa B me"]);
    let replacing = json!({SSH_KEYS: "ssh-rsa B", OVERWRITE: "true"});
    assert_eq!(keys(replacing, (SSH_KEY_SOURCE, saved)).unwrap(), ["ssh-rsa B"]);

    let private = "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2";
    let pair: &[(_, &[u8])] = &[("id", private.as_bytes()), ("id.pub", b"ssh-rsa C")];
    assert_eq!(keys(json!({}), (KEY_PAIR, pair)).unwrap(), ["ssh-rsa C"]);
    assert!(keys(json!({}), (SSH_KEY_SOURCE, pair)).unwrap_err().contains("[id id.pub]"));
    let refusal = keys(json!({SSH_KEYS: private}), ("", &[])).unwrap_err();
    assert!(refusal.contains("a private key") && !refusal.contains("hunter2"));
}

#[test]
fn user_data_of_one_origin_stays_as_it_is_written() {
    let script: &[(_, &[u8])] = &[("boot", b"IyEv\nYmluL3No")];
    for (annotations, entries, expected) in [
        (json!({}), &[][..], ""),
        (json!({USER_DATA: "  a: 1\n  b: 0644\n"}), &[], "#cloud-config\n  a: 1\n  b: 0644\n"),
        (json!({USER_DATA: "#cloud-config\na: 1"}), &[], "#cloud-config\na: 1"),
        (json!({USER_DATA: "#!/bin/sh\n: ["}), &[], "#!/bin/sh\n: ["),
        (json!({SCRIPT: "@virtlet-mount-script@", USER_DATA: "a: 1"}), &[], "#!/bin/sh\nmount"),
        (json!({SOURCE_KEY: "boot", SOURCE_ENCODING: "base64"}), script, "#!/bin/sh"),
        (json!({}), &[("userdata", b"\xff\xfe#\0!\0\r\0\n\0")], "#!\n"),
        (json!({}), &[("user-data", b"\x1f\x8b\r\n")], "\x1f\u{fffd}\r\n"),
    ] {
        assert_eq!(user_data(annotations, entries).as_deref(), Ok(expected));
    }
}

#[test]
fn user_data_of_two_origins_is_merged() {
    let own = "runcmd: [b]\nntp: {enabled: yes}\nlocale: de";
    let fields: &[(_, &[u8])] = &[("runcmd", b"- a"), ("ntp", b"pools: []"), ("locale", b"en")];
    let merged = user_data(json!({USER_DATA: own}), fields).unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(merged.strip_prefix("#cloud-config\n").unwrap()).unwrap(),
        json!({"runcmd": ["a", "b"], "ntp": {"enabled": true, "pools": []}, "locale": "de"})
    );
    let replaced = user_data(json!({USER_DATA: own, OVERWRITE: "true"}), fields);
    assert_eq!(replaced, Ok(format!("#cloud-config\n{own}")));
}

#[test]
fn user_data_that_no_guest_could_use_is_named() {
    let script: &[(_, &[u8])] = &[("user-data", b"#!/bin/sh")];
    for (annotations, entries, named) in [
        (json!({USER_DATA: "a: 1\nb: ["}), &[][..], "is not YAML. Evidence: line:2"),
        (json!({USER_DATA: "echo hello"}), &[], "nor a script with `#!`"),
        (json!({USER_DATA: "a: 1"}), script, "cannot be merged"),
        (json!({SOURCE_KEY: "other"}), script, "couldn't find key other"),
        (json!({SOURCE_ENCODING: "base64"}), script, "is not base64"),
        (json!({SOURCE_ENCODING: "hex"}), script, "not plain or base64"),
    ] {
        let refusal = user_data(annotations, entries).unwrap_err();
        assert!(refusal.contains(named), "{refusal}");
    }
}

#[test]
fn what_a_pod_says_stays_text_in_the_script() {
    let text = "it's $(false) `false`\n\"; false";
    let container = json!({"name": "vm", "volumeMounts": [{"name": "v", "mountPath": text}]});
    let environment = Environment([("A".into(), text.into())].into());
    let script = script::write(&serde_json::from_value(container).unwrap(), &environment);
    let calls = script.strip_prefix(include_str!("functions.sh")).unwrap();
    let echo = r#"berth_write() { printf %s "$2"; }; berth_mount() { printf %s "$2"; }"#;
    let output = Command::new("sh").args(["-ec", &format!("{echo}\n{calls}")]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("A={text}\n{text}"));
}
