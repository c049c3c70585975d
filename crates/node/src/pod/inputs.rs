//! The ConfigMaps and Secrets that a pod reads, followed for as long as it may need them.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use berth_fault::{Code, Fault};
use tokio::sync::watch;

use super::Desired;
use crate::source::{Data, DataKey, DataKind, Lookup, Source};

#[derive(Clone, Default)]
pub struct Inputs {
    namespace: String,
    followed: BTreeMap<DataKey, watch::Receiver<Lookup>>,
}

impl Inputs {
    /// Follows whatever `pod` names that is not followed yet.
    pub fn extend(&mut self, source: &dyn Source, pod: &Desired) {
        self.namespace = pod.namespace().into();
        for (kind, name) in references(pod) {
            self.followed.entry(self.key(kind, name)).or_insert_with_key(|key| source.follow(key));
        }
    }

    /// Reads whatever `pod` names once, with `read`.
    pub async fn read_once<F>(pod: &Desired, read: impl Fn(DataKey) -> F) -> Self
    where
        F: Future<Output = Lookup>,
    {
        let mut inputs = Self { namespace: pod.namespace().into(), ..Self::default() };
        for (kind, name) in references(pod) {
            if let Entry::Vacant(entry) = inputs.followed.entry(inputs.key(kind, name)) {
                let lookup = read(entry.key().clone()).await;
                entry.insert(watch::channel(lookup).1);
            }
        }
        inputs
    }

    pub fn are_needed_by(pod: &Desired) -> bool {
        !references(pod).is_empty()
    }

    pub fn key(&self, kind: DataKind, name: &str) -> DataKey {
        DataKey { kind, namespace: self.namespace.clone(), name: name.into() }
    }

    /// Waits until any of them changes.
    pub async fn changed(&mut self) {
        let changes = self.followed.values_mut().map(|receiver| {
            Box::pin(async {
                if receiver.changed().await.is_err() {
                    std::future::pending::<()>().await;
                }
            })
        });
        let never = Box::pin(std::future::pending());
        let changes = changes
            .map(futures::future::Either::Left)
            .chain([futures::future::Either::Right(never)]);
        futures::future::select_all(changes).await;
    }

    /// An object's data. `None` only if it is missing and `optional`.
    pub async fn get(
        &self,
        kind: DataKind,
        name: &str,
        optional: Option<bool>,
    ) -> Result<Option<Arc<Data>>, Fault> {
        let key = self.key(kind, name);
        let mut receiver = self.followed.get(&key).cloned();
        let lookup = match &mut receiver {
            Some(receiver) => receiver
                .wait_for(|lookup| *lookup != Lookup::Pending)
                .await
                .ok()
                .map(|seen| seen.clone()),
            None => None,
        };
        match lookup {
            Some(Lookup::Found(data)) => Ok(Some(data)),
            Some(Lookup::Failed(fault)) => Err(fault),
            _ if optional == Some(true) => Ok(None),
            _ => Err(Fault::new(Code::ConfigMissing, format!("{key} not found"))
                .evidence(format!(
                    "the pod needs it, and the namespace {} has none of that name",
                    key.namespace
                ))
                .fix(format!("create it in the namespace {}, or mark it optional", key.namespace))),
        }
    }

    pub fn missing_key(&self, kind: DataKind, name: &str, key: &str, data: &Data) -> Fault {
        let keys: Vec<&str> =
            data.values.keys().chain(data.binary.keys()).map(String::as_str).collect();
        Fault::new(
            Code::ConfigMissing,
            format!("couldn't find key {key} in {kind:?} {}/{name}", self.namespace),
        )
        .evidence(format!("its keys are [{}]", keys.join(" ")))
        .fix("add the key, correct its name, or mark it optional")
    }
}

fn references(pod: &Desired) -> Vec<(DataKind, &str)> {
    let (mut maps, mut secrets): (Vec<&String>, Vec<&String>) = Default::default();
    secrets.extend(pod.spec().image_pull_secrets.iter().flatten().map(|secret| &secret.name));
    for volume in pod.spec().volumes.iter().flatten() {
        maps.extend(volume.config_map.iter().map(|map| &map.name));
        secrets.extend(volume.secret.iter().flat_map(|secret| &secret.secret_name));
        for source in
            volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten())
        {
            maps.extend(source.config_map.iter().map(|map| &map.name));
            secrets.extend(source.secret.iter().map(|secret| &secret.name));
        }
    }
    for container in pod.members.iter().map(|member| &member.spec) {
        for source in container.env_from.iter().flatten() {
            maps.extend(source.config_map_ref.iter().map(|map| &map.name));
            secrets.extend(source.secret_ref.iter().map(|secret| &secret.name));
        }
        for source in
            container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref())
        {
            maps.extend(source.config_map_key_ref.iter().map(|map| &map.name));
            secrets.extend(source.secret_key_ref.iter().map(|secret| &secret.name));
        }
    }
    let maps = maps.into_iter().map(|name| (DataKind::ConfigMap, name.as_str()));
    maps.chain(secrets.into_iter().map(|name| (DataKind::Secret, name.as_str())))
        .chain(crate::vm::cloud_init::references(&pod.pod))
        .filter(|(_, name)| !name.is_empty())
        .collect()
}
