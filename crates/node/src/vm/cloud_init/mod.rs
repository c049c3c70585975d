//! What a pod tells its guest's cloud-init.

mod annotations;
mod script;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use berth_fault::{Code, Fault};
use berth_manifest::cloud_init::{KEY_PAIR, SOURCES, Source};
use berth_manifest::vm::{annotation, is_vm};
use berth_vm::seed::Seed;
use k8s_openapi::api::core::v1::Pod;

use self::annotations::{Annotations, Fetched};
use crate::container::environment;
use crate::pod::{Member, PodContext};
use crate::source::{DataKind, Event};

pub async fn seed(pod: &PodContext, member: &Member) -> Result<Seed, Fault> {
    let metadata = &pod.desired.pod.metadata;
    let mut sources = BTreeMap::new();
    for (key, volume) in SOURCES {
        let Some(value) = annotation(metadata, key).filter(|value| !value.is_empty()) else {
            continue;
        };
        let source = Source::parse(key, value).map_err(annotations::invalid)?;
        match fetch(pod, source, volume).await {
            Ok(fetched) => drop(sources.insert(key, fetched)),
            Err(fault) if key == KEY_PAIR => miss_key_pair(pod, &fault.summary),
            Err(fault) => return Err(fault.evidence(format!("{key} names it"))),
        }
    }
    let annotations = Annotations { metadata, sources };
    if annotations.key_pair().is_some_and(|keys| keys.is_empty()) {
        miss_key_pair(pod, "its Secret holds no SSH public key");
    }
    let script = script::write(&member.spec, &environment::resolve(pod, member).await?);
    Ok(Seed {
        kind: annotations.kind()?,
        // Not the pod's UID: to the guest on a persistent root, the next pod is the same machine.
        instance_id: format!("{}.{}", pod.key.name, pod.key.namespace),
        hostname: pod.hostname(),
        ssh_keys: annotations.ssh_keys()?,
        user_data: annotations.user_data(&script)?,
        vendor_data: Some(script::vendor_data(&script)),
        meta_data: annotations.meta_data()?,
    })
}

/// The objects that a VM's annotations name.
pub fn references(pod: &Pod) -> impl Iterator<Item = (DataKind, &str)> {
    SOURCES.into_iter().filter(|_| is_vm(pod)).filter_map(|(key, _)| {
        let source = Source::parse(key, annotation(&pod.metadata, key)?).ok()?;
        Some((kind(source), source.name))
    })
}

fn kind(source: Source) -> DataKind {
    if source.is_secret { DataKind::Secret } else { DataKind::ConfigMap }
}

async fn fetch(pod: &PodContext, source: Source<'_>, volume: &str) -> Result<Fetched, Fault> {
    let object = pod.inputs.key(kind(source), source.name);
    let data = pod.inputs.get(kind(source), source.name, Some(true)).await.map_err(|fault| {
        let fix = format!(
            "a node may read only what a pod's spec names: apply the pod with `berth apply`, or add \
            the volume {}",
            source.volume(volume)
        );
        let is_named = pod.desired.spec().volumes.iter().flatten().any(|it| it.name == volume);
        if is_named { fault } else { fault.fix(fix) }
    })?;
    let data = data.ok_or_else(|| {
        Fault::new(Code::ConfigMissing, format!("{object} not found"))
            .fix(format!("create it in the namespace {}", object.namespace))
    })?;
    let entries = data.values.iter().chain(&data.binary);
    Ok(Fetched {
        name: object.to_string(),
        key: source.key.map(String::from),
        entries: entries.map(|(key, bytes)| (key.clone(), bytes.to_vec())).collect(),
    })
}

fn miss_key_pair(pod: &PodContext, why: &str) {
    let message = format!("The VM starts without the key of its key pair: {why}");
    pod.announce(None, Event::warning("KeyPairMissing", message));
}
