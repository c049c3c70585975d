//! Keys, user data and meta-data, from a pod's annotations and the objects that they name. Pure.
//!
//! No fault here quotes what it read, which may be a Secret's.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_fault::{Code, Fault};
use berth_manifest::cloud_init::*;
use berth_manifest::vm::annotation;
use berth_vm::seed::Kind;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Map, Value};

/// Virtlet replaces this, in a script, with commands that mount the volumes.
const MOUNT_SCRIPT: &str = "@virtlet-mount-script@";

/// How the forms of user data begin that are not a cloud-config, or not yet.
const OTHER_FORMS: [&str; 9] = [
    "#!",
    "#cloud-boothook",
    "#cloud-config-",
    "#include",
    "#part-handler",
    "## template:",
    "Content-Type:",
    "MIME-Version:",
    "From ",
];

/// Keys of an object that hold the whole user data. The second is KubeVirt's.
const WHOLE: [&str; 2] = ["user-data", "userdata"];

pub struct Fetched {
    pub name: String,
    /// The one that the annotation picks.
    pub key: Option<String>,
    pub entries: BTreeMap<String, Vec<u8>>,
}

impl Fetched {
    fn get(&self, key: &str) -> Result<&[u8], Fault> {
        self.entries.get(key).map(Vec::as_slice).ok_or_else(|| {
            let keys: Vec<_> = self.entries.keys().map(String::as_str).collect();
            Fault::new(Code::ConfigMissing, format!("couldn't find key {key} in {}", self.name))
                .evidence(format!("its keys are [{}]", keys.join(" ")))
                .fix("add the key, or name another after the object, as in secret/NAME/KEY")
        })
    }
}

pub struct Annotations<'a> {
    pub metadata: &'a ObjectMeta,
    /// By the annotation that names each.
    pub sources: BTreeMap<&'static str, Fetched>,
}

impl Annotations<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        annotation(self.metadata, key).filter(|value| !value.is_empty())
    }

    /// Untrimmed, since indentation and a last newline count.
    fn document(&self, key: &str) -> Option<&str> {
        self.get(key).and(self.metadata.annotations.as_ref()?.get(key).map(String::as_str))
    }

    /// The object that `key` names, unless `rival` is to replace what it holds.
    fn source(&self, key: &str, rival: &str) -> Option<&Fetched> {
        let is_replaced = self.get(OVERWRITE) == Some("true") && self.get(rival).is_some();
        self.sources.get(key).filter(|_| !is_replaced)
    }

    pub fn kind(&self) -> Result<Kind, Fault> {
        match self.get(IMAGE_TYPE).map(str::to_lowercase).as_deref() {
            None | Some("nocloud") => Ok(Kind::NoCloud),
            Some("configdrive") => Ok(Kind::ConfigDrive),
            Some(other) => {
                Err(invalid(format!("{IMAGE_TYPE} is {other:?}, and not nocloud or configdrive")))
            }
        }
    }

    /// Whatever in the key pair's Secret is a public key, and so never its private half.
    pub fn key_pair(&self) -> Option<Vec<String>> {
        let is_public = |line: &String| {
            line.contains(' ')
                && ["ssh-", "ecdsa-", "sk-"].iter().any(|kind| line.starts_with(kind))
        };
        let entries = self.sources.get(KEY_PAIR)?.entries.values();
        Some(entries.flat_map(|bytes| lines(bytes)).filter(is_public).collect())
    }

    pub fn ssh_keys(&self) -> Result<Vec<String>, Fault> {
        let mut keys = self.key_pair().unwrap_or_default();
        if let Some(source) = self.source(SSH_KEY_SOURCE, SSH_KEYS) {
            keys.extend(lines(source.get(source.key.as_deref().unwrap_or("authorized_keys"))?));
        }
        keys.extend(lines(self.get(SSH_KEYS).unwrap_or_default().as_bytes()));
        if keys.iter().any(|line| line.starts_with("-----BEGIN") && line.contains("PRIVATE")) {
            let summary = format!("{SSH_KEYS} or {SSH_KEY_SOURCE} holds a private key");
            return Err(
                invalid(summary).fix("give the public one, from the file that ends in .pub")
            );
        }
        Ok(keys)
    }

    pub fn meta_data(&self) -> Result<Map<String, Value>, Fault> {
        mapping(META_DATA, self.document(META_DATA).unwrap_or_default().as_bytes())
    }

    pub fn user_data(&self, mount_script: &str) -> Result<Vec<u8>, Fault> {
        let source = self.source(USER_DATA_SOURCE, USER_DATA);
        let whole = source.map(|source| self.whole(source)).transpose()?.flatten();
        let own = self.document(USER_DATA).map(|text| text.trim_start_matches('\n'));
        let verbatim = |bytes: &[u8]| match berth_manifest::text(bytes) {
            Some(text) => text.replace(MOUNT_SCRIPT, mount_script).replace("\r\n", "\n").into(),
            None => bytes.to_vec(),
        };
        if let Some(script) = self.document(SCRIPT).filter(|_| whole.is_none()) {
            return Ok(verbatim(script.trim_start().as_bytes()));
        }
        let parts: Vec<_> =
            [(USER_DATA_SOURCE, whole.as_deref()), (USER_DATA, own.map(str::as_bytes))]
                .into_iter()
                .filter_map(|(key, bytes)| Some((key, verbatim(bytes?))))
                .collect();
        let has_fields = source.is_some() && whole.is_none();
        if let Some((key, other)) = parts.iter().find(|(_, bytes)| !is_cloud_config(bytes)) {
            if has_fields || parts.len() > 1 {
                return Err(invalid(format!("{key} is no cloud-config, and so cannot be merged"))
                    .fix(format!("keep only one of {USER_DATA} and {USER_DATA_SOURCE}")));
            }
            return Ok(other.clone());
        }

        let mut config = Value::Object(Map::new());
        for (key, bytes) in source.filter(|_| has_fields).iter().flat_map(|it| &it.entries) {
            config[key] = yaml(&format!("the key {key} of {USER_DATA_SOURCE}"), bytes)?;
        }
        for (key, bytes) in &parts {
            merge(&mut config, mapping(key, bytes)?.into());
        }
        Ok(match &parts[..] {
            [] if !has_fields => Vec::new(),
            [(_, only)] if !has_fields && only.starts_with(b"#cloud-config") => only.clone(),
            [(_, only)] if !has_fields => [b"#cloud-config\n", &only[..]].concat(),
            _ => format!("#cloud-config\n{config:#}\n").into(),
        })
    }

    /// The user data, if `source` holds it under one key, and not a field under each.
    fn whole(&self, source: &Fetched) -> Result<Option<Vec<u8>>, Fault> {
        let usual = WHOLE.into_iter().find(|&key| source.entries.contains_key(key));
        let Some(key) = self.get(SOURCE_KEY).or(source.key.as_deref()).or(usual) else {
            return Ok(None);
        };
        let mut bytes = source.get(key)?.to_vec();
        match self.get(SOURCE_ENCODING) {
            None | Some("plain") => Ok(Some(bytes)),
            Some("base64") => {
                bytes.retain(|byte| !byte.is_ascii_whitespace());
                let wrong = |_| invalid(format!("the key {key} of {} is not base64", source.name));
                BASE64_STANDARD.decode(bytes).map(Some).map_err(wrong)
            }
            Some(other) => {
                Err(invalid(format!("{SOURCE_ENCODING} is {other:?}, and not plain or base64")))
            }
        }
    }
}

pub fn invalid(summary: String) -> Fault {
    Fault::new(Code::VmSettingInvalid, summary).fix("correct it, or remove the annotation")
}

fn lines(bytes: &[u8]) -> Vec<String> {
    let text = berth_manifest::text(bytes).unwrap_or_default();
    let lines = text.lines().map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}

/// With or without its first line. What is not text is compressed, and cloud-init's to read.
fn is_cloud_config(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| !OTHER_FORMS.iter().any(|form| text.starts_with(form)))
}

fn yaml(what: &str, bytes: &[u8]) -> Result<Value, Fault> {
    berth_manifest::parse_value("line", bytes)
        .map_err(|error| invalid(format!("{what} is not YAML")).evidence(error.to_string()))
}

fn mapping(what: &str, bytes: &[u8]) -> Result<Map<String, Value>, Fault> {
    match yaml(what, bytes)? {
        Value::Object(fields) => Ok(fields),
        Value::Null => Ok(Map::new()),
        _ => {
            Err(invalid(format!("{what} is neither lines of `key: value` nor a script with `#!`")))
        }
    }
}

/// Lists are joined and mappings merged. Of anything else, the later wins.
fn merge(earlier: &mut Value, later: Value) {
    match (earlier, later) {
        (Value::Array(earlier), Value::Array(later)) => earlier.extend(later),
        (Value::Object(earlier), Value::Object(later)) => {
            for (key, value) in later {
                merge(earlier.entry(key).or_insert(Value::Null), value);
            }
        }
        (earlier, later) => *earlier = later,
    }
}
