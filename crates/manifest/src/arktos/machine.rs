//! `spec.virtualMachine`, as a container and annotations.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value, json};

use super::{Pod, Rewrite, is_set, list};
use crate::cloud_init::{KEY_PAIR, SCRIPT, SSH_KEYS, USER_DATA};
use crate::validate::format::DNS_SUBDOMAIN;
use crate::vm::{POWER, Power, RUNTIME_CLASS};
use crate::{FieldPath, quoted};

/// These mean the same in a container.
const SHARED: [&str; 6] =
    ["name", "image", "imagePullPolicy", "resources", "volumeMounts", "volumeDevices"];

const TEXTS: [&str; 7] = [
    "keyPairName",
    "publicKey",
    "userData",
    "cloudInitUserDataScript",
    "bootVolume",
    "shutdownBehavior",
    "powerSpec",
];

const OTHERS: [&str; 3] = ["resizePolicy", "resourcesAllocated", "trustedImageCertificate"];

impl Rewrite<'_> {
    pub(super) fn machine(&mut self, pod: &mut Pod, machine: Value) {
        let (spec_at, at) = (pod.at.key("spec"), pod.at.join("spec.virtualMachine"));
        let Value::Object(mut machine) = machine else { return self.expect(at, "a mapping") };
        if pod.spec.get("containers").is_some_and(is_set) {
            self.refuse(spec_at.key("containers"), "a pod with a virtualMachine has no containers");
        }
        let class = pod.spec.insert("runtimeClassName".into(), RUNTIME_CLASS.into());
        if class.is_some_and(|class| is_set(&class) && class != RUNTIME_CLASS) {
            self.refuse(spec_at.key("runtimeClassName"), "a VM's class is \"vm\"");
        }

        // `kubectl attach -it` asks for these two.
        let mut container = Map::from_iter(["stdin", "tty"].map(|key| (key.into(), true.into())));
        container.extend(SHARED.iter().filter_map(|&field| machine.remove_entry(field)));
        for (field, value) in &machine {
            let at = at.key(field);
            match (field.as_str(), value) {
                (field, _) if !TEXTS.contains(&field) && !OTHERS.contains(&field) => {
                    self.unknown(at, field, SHARED.into_iter().chain(TEXTS).chain(OTHERS));
                }
                (_, value) if !is_set(value) => {}
                // Only a server sets it.
                ("resourcesAllocated", _) => {}
                ("resizePolicy", policies) => self.resize_policy(&mut container, at, policies),
                ("trustedImageCertificate", _) => {
                    self.refuse(
                        at,
                        "no signature is checked; end the image in @sha256:DIGEST instead",
                    );
                }
                ("bootVolume", Value::String(name)) => {
                    let root = json!({"name": name, "devicePath": "/"});
                    if let Some(devices) = list(&mut container, "volumeDevices")
                        && !devices.contains(&root)
                    {
                        devices.push(root);
                    }
                }
                (field, Value::String(text)) => self.text(pod, at, field, text),
                _ => self.expect(at, "a string"),
            }
        }
        if machine.get("userData").is_some_and(is_set) && pod.annotations.contains_key(SCRIPT) {
            self.warn(at.key("userData"), "ignored: the script takes the place of all user data");
        }
        pod.spec.insert("containers".into(), json!([container]));
    }

    fn text(&mut self, pod: &mut Pod, at: FieldPath, field: &str, text: &str) {
        let (annotation, value) = match (field, text) {
            ("shutdownBehavior", _) => return self.shutdown_behavior(pod, at, text),
            ("powerSpec", "Running") => return,
            ("powerSpec", "Paused") => (POWER, Power::Paused.name().into()),
            ("powerSpec", "Shutdown") => (POWER, Power::Stopped.name().into()),
            ("powerSpec", "Suspended") => {
                return self.refuse(at, "a VM cannot be suspended to disk; use Paused or Shutdown");
            }
            ("powerSpec", _) => return self.expect(at, "Running, Paused or Shutdown"),
            ("keyPairName", _) if !DNS_SUBDOMAIN.accepts(text) => {
                let why = format!(
                    "no Secret can be called {}, so the VM starts without that key",
                    quoted(text)
                );
                return self.warn(at, &why);
            }
            ("keyPairName", _) => {
                self.note_key_pair(pod, at, text);
                (KEY_PAIR, text.into())
            }
            ("publicKey", _) => match pod.annotations.get(SSH_KEYS).and_then(Value::as_str) {
                Some(others) => (SSH_KEYS, format!("{}\n{text}", others.trim_end())),
                None => (SSH_KEYS, text.into()),
            },
            // Arktos itself decodes it twice, so some manifests have it encoded twice.
            ("userData", _) => match decode(text) {
                Some(data) => (USER_DATA, decode(&data).unwrap_or(data)),
                None => return self.expect(at, "text in base64, not compressed"),
            },
            _ => (SCRIPT, text.into()),
        };
        pod.annotations.insert(annotation.into(), value.into());
    }

    /// What follows a guest's own power-off is up to the restart policy.
    fn shutdown_behavior(&mut self, pod: &mut Pod, at: FieldPath, behavior: &str) {
        let wanted = match behavior {
            "stop" => "OnFailure",
            "terminate" => "Never",
            _ => return self.expect(at, "stop or terminate"),
        };
        // In a template, the default is the only policy that its controller takes.
        if pod.at == FieldPath::default() {
            pod.spec.entry("restartPolicy").or_insert(wanted.into());
        }
        if pod.spec.get("restartPolicy").is_none_or(|policy| policy == "Always") {
            let why = "under the restart policy Always, a guest that powers off starts again";
            match behavior {
                // Arktos writes this into every pod that it stores.
                "stop" => self.warn(at, &format!("ignored: {why}")),
                _ => self.refuse(at, why),
            }
        }
    }

    fn resize_policy(
        &mut self,
        container: &mut Map<String, Value>,
        at: FieldPath,
        policies: &Value,
    ) {
        let Some(policies) = policies.as_array() else { return self.expect(at, "a list") };
        for (index, policy) in policies.iter().enumerate() {
            let at = at.index(index).key("policy");
            match policy["policy"].as_str() {
                Some("RestartContainer") => {
                    list(container, "resizePolicy").into_iter().for_each(|all| {
                        let resource = &policy["resourceName"];
                        all.push(
                            json!({"resourceName": resource, "restartPolicy": "RestartContainer"}),
                        );
                    })
                }
                Some("NoRestart") => {
                    self.warn(at, "ignored: a guest sees a new size only once it restarts")
                }
                _ => self.expect(at, "NoRestart or RestartContainer"),
            }
        }
    }
}

fn decode(text: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok()?).ok()
}
