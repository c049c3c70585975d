//! Arktos's manifests, rewritten as plain Kubernetes, since an API server refuses their fields.
//!
//! What would make the pod something other than was asked for is an error. What only loses a
//! nicety is a warning.

mod machine;

use serde_json::{Map, Value};

use crate::cloud_init::{self, Source};
use crate::{Document, Error, Errors, FieldPath, network, quoted, vm};

/// The one tenant that always exists.
const SYSTEM: &str = "system";

const NIC_FIELDS: [&str; 6] = ["name", "tag", "subnetName", "ipAddress", "portId", "ipv6Enabled"];

#[derive(Debug, Default)]
pub struct Converted {
    pub documents: Vec<Document>,
    /// For each document, the tenant that it names.
    pub tenants: Vec<Option<String>>,
    /// What only a cluster that has tenants can honour.
    pub needs_tenants: Vec<Error>,
    pub warnings: Vec<Error>,
    /// Those whose Secrets are not among the documents.
    pub key_pairs: Vec<KeyPair>,
}

#[derive(Debug)]
pub struct KeyPair {
    pub namespace: Option<String>,
    pub name: String,
    /// What to say if there is no such Secret elsewhere either.
    pub warning: Error,
}

/// Also gives each VM the volumes that let a node read its keys and user data. All else stays.
pub fn convert(documents: Vec<Document>) -> Result<Converted, Errors> {
    let (mut converted, mut errors) = (Converted::default(), Errors::default());
    for mut document in documents {
        let mut value = std::mem::take(&mut document.value);
        converted.tenants.push(None);
        let mut rewrite =
            Rewrite { document: &document, errors: Errors::default(), converted: &mut converted };
        let renamed = rewrite.object(&mut value);
        errors.append(rewrite.errors);
        converted.documents.push(document.rewritten(value, renamed));
    }
    let Converted { documents, key_pairs, .. } = &mut converted;
    key_pairs.retain(|pair| {
        !documents.iter().map(|document| &document.value).any(|object| {
            object["kind"] == "Secret"
                && object["metadata"]["name"] == *pair.name
                && object["metadata"]["namespace"].as_str() == pair.namespace.as_deref()
        })
    });
    errors.or(converted)
}

struct Rewrite<'a> {
    document: &'a Document,
    errors: Errors,
    converted: &'a mut Converted,
}

/// A pod, or a template of one.
struct Pod<'a> {
    at: FieldPath,
    namespace: Option<String>,
    spec: &'a mut Map<String, Value>,
    annotations: Map<String, Value>,
}

impl Rewrite<'_> {
    fn refuse(&mut self, field: FieldPath, why: &str) {
        let message = format!("berth cannot honour this field: {why}");
        self.errors.push(self.document.error(field, message));
    }

    fn warn(&mut self, field: FieldPath, message: &str) {
        self.converted.warnings.push(self.document.error(field, message));
    }

    /// Returns the container that it made, and the field that it made it from.
    fn object(&mut self, object: &mut Value) -> Option<(FieldPath, FieldPath)> {
        self.metadata(object, &FieldPath::default());
        if object["apiVersion"] == "v1" && object["kind"] == "Tenant" {
            object["apiVersion"] = "tenancy.berth/v1".into();
            // Which of Arktos's own stores it is in.
            object
                .get_mut("spec")
                .and_then(Value::as_object_mut)
                .and_then(|spec| spec.remove("storageClusterId"));
        }
        let namespace = object["metadata"]["namespace"].as_str().map(String::from);
        let keys = template_keys(object)?;
        let at = keys.iter().fold(FieldPath::default(), |path, key| path.key(key));
        let template = keys.iter().try_fold(&mut *object, |value, key| value.get_mut(key))?;
        self.metadata(template, &at);

        let annotations = template["metadata"]["annotations"].as_object().cloned();
        let spec = template.get_mut("spec")?.as_object_mut()?;
        let mut pod = Pod { at, namespace, spec, annotations: annotations.unwrap_or_default() };
        self.network(&mut pod);
        pod.spec.remove("workloadInfo");
        let machine = pod.spec.remove("virtualMachine").filter(|machine| !machine.is_null());
        let spec_at = pod.at.key("spec");
        let renamed = machine.map(|machine| {
            self.machine(&mut pod, machine);
            (spec_at.key("containers").index(0), spec_at.key("virtualMachine"))
        });
        pod.name_sources();

        let annotations = pod.annotations;
        // A metadata of the wrong type is left for whoever validates it.
        let is_open = |value: &Value| value.is_object() || value.is_null();
        if !annotations.is_empty()
            && is_open(&template["metadata"])
            && is_open(&template["metadata"]["annotations"])
        {
            template["metadata"]["annotations"] = annotations.into();
        }
        if renamed.is_some() {
            object.as_object_mut()?.remove("status");
        }
        renamed
    }

    fn metadata(&mut self, object: &mut Value, at: &FieldPath) {
        let Some(Value::Object(metadata)) = object.get_mut("metadata") else { return };
        metadata.remove("hashKey");
        let at = at.join("metadata.tenant");
        match metadata.remove("tenant").filter(is_set) {
            None => {}
            Some(Value::String(tenant)) => {
                if tenant != SYSTEM {
                    self.need_tenants(at.clone());
                }
                let named = self
                    .converted
                    .tenants
                    .last_mut()
                    .map(|named| named.get_or_insert(tenant.clone()));
                if named.is_some_and(|named| *named != tenant) {
                    self.refuse(at, "a template is of the same tenant as its object");
                }
            }
            Some(_) => self.expect(at, "a string"),
        }
    }

    fn need_tenants(&mut self, field: FieldPath) {
        let message = "berth cannot honour this field here: it needs a tenant, which \
            `berth cluster create --tenants` makes";
        self.converted.needs_tenants.push(self.document.error(field, message));
    }

    /// Moves the value of `field` to the pod's annotation `key`.
    fn annotate(
        &mut self,
        annotations: &mut Map<String, Value>,
        key: &str,
        field: FieldPath,
        value: &Value,
    ) {
        if !value.is_string() {
            self.expect(field, "a string");
        } else if annotations.entry(key).or_insert(value.clone()) != value {
            self.refuse(field, &format!("the annotation {key} says otherwise"));
        } else {
            self.need_tenants(field);
        }
    }

    fn network(&mut self, pod: &mut Pod) {
        let at = pod.at.key("spec");
        if let Some(vpc) = pod.spec.remove("vpc").filter(|vpc| is_set(vpc) && vpc != "default") {
            self.annotate(&mut pod.annotations, network::VPC, at.key("vpc"), &vpc);
        }
        let nics = match pod.spec.remove("nics") {
            None | Some(Value::Null) => return,
            Some(Value::Array(nics)) if nics.iter().all(Value::is_object) => nics,
            Some(_) => return self.expect(at.key("nics"), "a list of mappings"),
        };
        if nics.len() > 1 {
            self.refuse(at.join("nics[1]"), "a pod has one interface");
        }
        for (field, value) in nics.first().and_then(Value::as_object).into_iter().flatten() {
            let at = at.join("nics[0]").key(field);
            match field.as_str() {
                field if !NIC_FIELDS.contains(&field) => self.unknown(at, field, NIC_FIELDS),
                _ if !is_set(value) => {}
                "name" if value == "eth0" => {}
                "name" => self.warn(at, "ignored: the pod's interface is eth0"),
                "tag" => self.warn(at, "ignored: an interface has no tags"),
                "ipv6Enabled" => self.refuse(at, "pods have only IPv4 addresses"),
                "subnetName" => self.annotate(&mut pod.annotations, network::SUBNET, at, value),
                "ipAddress" => self.annotate(&mut pod.annotations, network::ADDRESS, at, value),
                _ => self.refuse(at, "there are no ports to attach; name a subnet or an address"),
            }
        }
    }

    fn expect(&mut self, field: FieldPath, what: &str) {
        self.errors.push(self.document.error(field, format!("expected {what}")));
    }

    fn unknown<'a>(
        &mut self,
        at: FieldPath,
        field: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) {
        let message = format!("unknown field{}", crate::did_you_mean(field, known));
        self.errors.push(self.document.error(at, message));
    }

    fn note_key_pair(&mut self, pod: &Pod, field: FieldPath, name: &str) {
        let message = format!(
            "no Secret {} comes with it; unless one exists, the VM starts without that key",
            quoted(name)
        );
        let (namespace, warning) = (pod.namespace.clone(), self.document.error(field, message));
        self.converted.key_pairs.push(KeyPair { namespace, name: name.into(), warning });
    }
}

impl Pod<'_> {
    /// Adds a volume for each of [`cloud_init::SOURCES`] that a VM has.
    fn name_sources(&mut self) {
        let (key, virtlet) = vm::TARGET_RUNTIME;
        let has = |fields: &Map<_, Value>, key, text| fields.get(key).is_some_and(|it| it == text);
        if !has(self.spec, "runtimeClassName", vm::RUNTIME_CLASS)
            && !has(&self.annotations, key, virtlet)
        {
            return;
        }
        for (annotation, name) in cloud_init::SOURCES {
            let value = self.annotations.get(annotation).and_then(Value::as_str);
            if let Some(Ok(source)) = value.map(|value| Source::parse(annotation, value))
                && let Some(volumes) = list(self.spec, "volumes")
                && !volumes.iter().any(|volume| volume["name"] == name)
            {
                volumes.push(source.volume(name));
            }
        }
    }
}

/// The way from an object of one of Kubernetes' own kinds to its pod template.
fn template_keys(object: &Value) -> Option<&'static [&'static str]> {
    let version = object["apiVersion"].as_str().filter(|version| !version.contains('.'));
    Some(match version.and(object["kind"].as_str())? {
        "Pod" => &[],
        "PodTemplate" => &["template"],
        "CronJob" => &["spec", "jobTemplate", "spec", "template"],
        "Deployment"
        | "ReplicaSet"
        | "StatefulSet"
        | "DaemonSet"
        | "Job"
        | "ReplicationController" => &["spec", "template"],
        _ => return None,
    })
}

/// The list `key`, made if it is absent.
fn list<'a>(fields: &'a mut Map<String, Value>, key: &str) -> Option<&'a mut Vec<Value>> {
    let list = fields.entry(key).or_insert(Value::Null);
    if list.is_null() {
        *list = Value::Array(Vec::new());
    }
    list.as_array_mut()
}

/// Go does not tell a zero value from an absent one.
fn is_set(value: &Value) -> bool {
    !(value.is_null()
        || value == ""
        || value == false
        || value.as_array().is_some_and(Vec::is_empty))
}
