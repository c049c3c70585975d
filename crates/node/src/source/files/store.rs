//! The objects that have been applied, as one durable record: a change is made whole or not at all.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use berth_fault::{Code, Fault, OrFault};
use berth_manifest::{Kind, Object, ObjectKey};
use berth_network::Ipv4Net;
use berth_state::{Durability, Record};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodStatus, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use serde::{Deserialize, Serialize};

use super::allocate;
use super::ports::HeldPorts;
use crate::node::NodeFolder;
use crate::source::{DataKey, DataKind, Lookup};

/// Namespace and name.
pub type PodName = (String, String);

pub type Outcomes = Result<Vec<(ObjectKey, Outcome)>, Fault>;

/// What became of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Created,
    Configured,
    Unchanged,
    Deleted,
    NotFound,
}

#[derive(Serialize, Deserialize)]
struct Objects(Vec<Object>);

impl Record for Objects {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

pub struct Store {
    path: PathBuf,
    objects: BTreeMap<ObjectKey, Object>,
    ports: HeldPorts,
}

/// The record exists only while there are objects.
pub fn path(folder: &NodeFolder) -> PathBuf {
    folder.path().join("objects.json")
}

impl Store {
    pub fn open(folder: &NodeFolder) -> Result<Self, Fault> {
        let path = path(folder);
        let stored = Objects::load(&path).map_err(|error| {
            Fault::new(Code::StateUnusable, "cannot read what was applied")
                .caused_by(&error)
                .fix(format!("restore {0}; or remove it, which deletes the pods", path.display()))
        })?;
        let objects = stored
            .into_iter()
            .flat_map(|stored| stored.value.0)
            .map(|object| (object.key(), object));
        Ok(Self { objects: objects.collect(), path, ports: HeldPorts::default() })
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.objects().filter_map(|object| match object {
            Object::Service(service) => Some(&**service),
            _ => None,
        })
    }

    /// Any ClusterIP, which shows the range that they were given from.
    pub fn service_address(&self) -> Option<Ipv4Addr> {
        self.services().flat_map(|service| &service.spec).find_map(allocate::address)
    }

    /// Takes back the Services' ports, and moves their addresses if `range` is a new one.
    pub fn settle_in(&mut self, range: Ipv4Net) -> Result<(), Fault> {
        let mut next = self.objects.clone();
        (services_mut(&mut next).into_iter().flat_map(|service| &mut service.spec))
            .for_each(|spec| allocate::renumber(spec, range));
        self.commit(next)
    }

    fn commit(&mut self, objects: BTreeMap<ObjectKey, Object>) -> Result<(), Fault> {
        let unwritable = || "cannot record what is applied";
        match objects.is_empty() {
            _ if objects == self.objects => {}
            true => {
                berth_state::remove_tree(&self.path).or_fault(Code::StateUnusable, unwritable)?
            }
            false => Objects(objects.values().cloned().collect())
                .save(&self.path)
                .or_fault(Code::StateUnusable, unwritable)?,
        }
        self.objects = objects;
        let specs = self.services().flat_map(|service| &service.spec);
        self.ports.keep(specs.flat_map(allocate::host_ports).collect());
        Ok(())
    }

    pub fn apply(&mut self, objects: Vec<Object>, only_new: bool, range: Ipv4Net) -> Outcomes {
        let (mut next, keys): (_, Vec<_>) =
            (self.objects.clone(), objects.iter().map(Object::key).collect());
        for mut object in objects {
            let key = object.key();
            let old = next.remove(&key);
            // Several runs may share a namespace.
            let is_shared = key.kind == Kind::Namespace
                && old
                    .as_ref()
                    .is_some_and(|old| old.metadata().labels == object.metadata().labels);
            if only_new && old.is_some() && !is_shared {
                return Err(Fault::new(Code::ObjectConflict, format!("{key} already exists")).fix(
                    "change it with berth apply -f, or first remove it with berth delete -f",
                ));
            }
            // A pod's spec cannot change under it, so a new spec makes a new pod.
            let kept = old.as_ref().filter(|old| !matches!((old, &object), (Object::Pod(old), Object::Pod(new)) if old.spec != new.spec));
            let metadata = object.metadata_mut();
            (metadata.uid, metadata.creation_timestamp) = match kept.map(Object::metadata) {
                Some(old) => (old.uid.clone(), old.creation_timestamp.clone()),
                None => (
                    Some(uid(berth_state::random())),
                    Timestamp::from_second(Timestamp::now().as_second()).ok().map(Time),
                ),
            };
            if let (Object::Service(new), Some(Object::Service(old))) = (&mut object, old) {
                allocate::inherit(new.spec.get_or_insert_default(), &old.spec.unwrap_or_default());
            }
            next.insert(key, object);
        }
        check_names(&next)?;
        allocate::allocate(services_mut(&mut next), range, |port| self.ports.rival(port))?;
        let outcome = |key| match self.objects.get(&key) {
            None => (key, Outcome::Created),
            old if old == next.get(&key) => (key, Outcome::Unchanged),
            Some(_) => (key, Outcome::Configured),
        };
        let outcomes = keys.into_iter().map(outcome).collect();
        self.commit(next)?;
        Ok(outcomes)
    }

    pub fn delete(&mut self, keys: &[ObjectKey]) -> Outcomes {
        let mut next = self.objects.clone();
        let outcomes = keys.iter().map(|key| {
            let is_implied = key.kind == Kind::Namespace
                && self.objects.keys().any(|other| other.namespace == key.name);
            let was_there = next.remove(key).is_some() || is_implied;
            (key.clone(), if was_there { Outcome::Deleted } else { Outcome::NotFound })
        });
        let outcomes = outcomes.collect();
        self.commit(next)?;
        Ok(outcomes)
    }

    pub fn lookup(&self, key: &DataKey) -> Lookup {
        let kind = match key.kind {
            DataKind::ConfigMap => Kind::ConfigMap,
            DataKind::Secret => Kind::Secret,
        };
        match self
            .objects
            .get(&ObjectKey { kind, namespace: key.namespace.clone(), name: key.name.clone() })
            .cloned()
        {
            Some(Object::ConfigMap(map)) => Lookup::Found(Arc::new((*map).into())),
            Some(Object::Secret(secret)) => Lookup::Found(Arc::new((*secret).into())),
            _ => Lookup::Missing,
        }
    }

    /// The pods that the objects call for, bound to `node`.
    pub fn pods(&self, node: &str) -> BTreeMap<PodName, Pod> {
        let bind = |mut pod: Pod| {
            pod.spec.get_or_insert_default().node_name = Some(node.into());
            pod.status = Some(PodStatus { phase: Some("Pending".into()), ..PodStatus::default() });
            (pod_name(&pod), pod)
        };
        self.objects.values().flat_map(pods_of).map(bind).collect()
    }
}

fn services_mut(objects: &mut BTreeMap<ObjectKey, Object>) -> Vec<&mut Service> {
    let services = objects.values_mut().filter_map(|object| match object {
        Object::Service(service) => Some(&mut **service),
        _ => None,
    });
    services.collect()
}

fn pod_name(pod: &Pod) -> PodName {
    (
        pod.metadata.namespace.clone().unwrap_or_default(),
        pod.metadata.name.clone().unwrap_or_default(),
    )
}

fn pods_of(object: &Object) -> Vec<Pod> {
    let mut pods = object.pods();
    let Object::Deployment(deployment) = object else { return pods };
    let owner = OwnerReference {
        api_version: "apps/v1".into(),
        kind: "Deployment".into(),
        name: object.key().name,
        uid: deployment.metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    for pod in &mut pods {
        // Derived, so that a restarted daemon knows the replicas again.
        let digest = ring::digest::digest(
            &ring::digest::SHA256,
            format!("{}/{}", owner.uid, pod_name(pod).1).as_bytes(),
        );
        pod.metadata.uid = digest.as_ref().first_chunk().copied().map(uid);
        pod.metadata.creation_timestamp = deployment.metadata.creation_timestamp.clone();
        pod.metadata.owner_references = Some(vec![owner.clone()]);
    }
    pods
}

fn check_names(objects: &BTreeMap<ObjectKey, Object>) -> Result<(), Fault> {
    let mut makers = BTreeMap::new();
    for (key, object) in objects {
        for name in pods_of(object).iter().map(pod_name) {
            if let Some(other) = makers.insert(name.clone(), key) {
                let summary = format!("{other} and {key} would both make a pod named {}", name.1);
                return Err(Fault::new(Code::ObjectConflict, summary).fix("rename one of them"));
            }
        }
    }
    Ok(())
}

/// Whether `pod` is one of `keys`, or a replica of one.
pub fn is_among(pod: &Pod, keys: &[ObjectKey]) -> bool {
    let (namespace, name) = pod_name(pod);
    let owner =
        pod.metadata.owner_references.iter().flatten().find(|owner| owner.kind == "Deployment");
    let (kind, name) =
        owner.map_or((Kind::Pod, name), |owner| (Kind::Deployment, owner.name.clone()));
    keys.contains(&ObjectKey { kind, namespace, name })
}

fn uid(bytes: [u8; 16]) -> String {
    [&bytes[..4], &bytes[4..6], &bytes[6..8], &bytes[8..10], &bytes[10..]]
        .map(hex::encode)
        .join("-")
}
